//! Reads and writes the three parts of a JSON Web Signature.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::Encoding::Base64Url;
use crate::payload::json::{self, Document};
use crate::verify::VerifyError;

/// Apple's header, with three certificates, has about 4 KiB.
const LONGEST_HEADER: usize = 16 << 10;

const MALFORMED: VerifyError = VerifyError::Malformed("the token is not a well-formed JWT");

/// Nothing in it has been verified.
pub(super) struct Jws<'t> {
    /// Still encoded.
    pub(super) header: &'t str,
    /// What the signature covers.
    pub(super) signed: &'t [u8],
    pub(super) claims: Object,
    pub(super) signature: Vec<u8>,
}

pub(super) struct Object(pub(super) Document<'static>);

impl<'t> Jws<'t> {
    pub(super) fn parse(token: &'t str) -> Result<Self, VerifyError> {
        let (signed, signature) = token.trim().rsplit_once('.').ok_or(MALFORMED)?;
        let (header, claims) = signed.split_once('.').ok_or(MALFORMED)?;
        let signature = Base64Url.decode_to_vec(signature).ok_or(MALFORMED)?;
        if header.len() > LONGEST_HEADER {
            return Err(VerifyError::Malformed("the token's header is longer than 16 KiB"));
        }
        Ok(Self { header, signed: signed.as_bytes(), claims: Object::decode(claims)?, signature })
    }

    /// A `crit` member names extensions that we would have to understand.
    pub(super) fn decode_header(&self) -> Result<Object, VerifyError> {
        let header = Object::decode(self.header)?;
        match header.raw("crit") {
            Some(_) => Err(VerifyError::Malformed("the token has a `crit` header")),
            None => Ok(header),
        }
    }
}

pub(super) fn write(header: &Value, claims: &[u8], sign: impl FnOnce(&[u8]) -> Vec<u8>) -> String {
    let [header, claims] = [header.to_string().as_bytes(), claims].map(|p| Base64Url.encode(p));
    let signed = format!("{header}.{claims}");
    format!("{signed}.{}", Base64Url.encode(&sign(signed.as_bytes())))
}

impl Object {
    fn decode(part: &str) -> Result<Self, VerifyError> {
        let bytes = Base64Url.decode_to_vec(part).ok_or(MALFORMED)?;
        Document::scan(bytes.into()).map(Self).ok_or(MALFORMED)
    }

    pub(super) fn raw(&self, name: &str) -> Option<&str> {
        self.0.member(name)
    }

    /// `None` unless the member is a string.
    pub(super) fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        json::string(self.raw(name)?)
    }

    /// Reads a number of `unit`s since 1970.
    pub(super) fn time(
        &self,
        name: &str,
        unit: Duration,
    ) -> Result<Option<SystemTime>, VerifyError> {
        let parse = |raw: &str| {
            let since = Duration::try_from_secs_f64(raw.parse::<f64>().ok()? * unit.as_secs_f64());
            SystemTime::UNIX_EPOCH.checked_add(since.ok()?)
        };
        let malformed = VerifyError::Malformed("a time in the token is not a valid number");
        self.raw(name).map(|raw| parse(raw).ok_or(malformed)).transpose()
    }
}
