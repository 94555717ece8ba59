//! One way in which a provider signs. Verifying, signing and diagnosing all read this.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::engine::general_purpose::{
    STANDARD_PAD_INDIFFERENT as BASE64, URL_SAFE_NO_PAD_INDIFFERENT as BASE64_URL,
};
use http::HeaderMap;

use super::{Draft, SignError, Source};
use crate::payload::View;

/// The hash function inside an HMAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hash {
    /// SHA-1.
    Sha1,
    /// SHA-256.
    Sha256,
    /// SHA-512.
    Sha512,
}

/// How bytes are written as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// Hexadecimal, read in either letter case.
    Hex,
    /// Standard base64, read with or without padding.
    Base64,
    /// URL-safe base64, read with or without padding.
    Base64Url,
}

/// How a timestamp is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeFormat {
    /// Seconds since 1970, in 1 to 12 digits.
    Seconds,
    /// Milliseconds since 1970, in 1 to 15 digits.
    Milliseconds,
    /// As in `2026-09-28T17:40:36.487Z`.
    Rfc3339,
}

#[derive(Clone, Debug)]
pub(crate) struct Scheme {
    pub(crate) algorithm: Algorithm,
    /// How a secret's text becomes the key. `None` uses the text itself.
    pub(crate) key_encoding: Option<Encoding>,
    /// Dropped from a secret before it is decoded.
    pub(crate) key_prefix: &'static str,
    /// A secret with `key_prefix` is for this scheme alone, and no other secret is.
    pub(crate) chosen_by_prefix: bool,
    pub(crate) signature: Source,
    pub(crate) encoding: Encoding,
    pub(crate) message: Vec<Part>,
    pub(crate) timestamp: Option<(Source, TimeFormat)>,
    /// Lets the request choose among schemes of equal standing.
    pub(crate) applies: Option<fn(&HeaderMap) -> bool>,
    /// The spellings of the URL that the sender may have signed, the likeliest first.
    pub(crate) urls: Option<fn(&str) -> Vec<String>>,
    /// Each item of the batch carries a signature of its own.
    pub(crate) per_item: bool,
    pub(crate) before_signing: Option<Prepare>,
}

/// How a request shows that it is authentic. For a public key, the secret is that key, and the
/// feature `public-key` is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// An HMAC.
    Hmac(Hash),
    /// Ed25519, with a key of 32 bytes.
    Ed25519,
    /// ECDSA on P-256 with SHA-256. The signature is in DER, and the key is a DER or PEM public
    /// key.
    EcdsaP256,
    /// RSA PKCS #1 v1.5 with SHA-256. The key is a DER or PEM public key of at least 2,048 bits.
    RsaSha256,
    /// The request carries the secret itself. See [`token`](super::ProviderBuilder::token).
    Token,
    /// The same in base64. See [`basic_credentials`](super::ProviderBuilder::basic_credentials).
    Basic,
}

impl Algorithm {
    pub(crate) fn sends_secret(self) -> bool {
        matches!(self, Self::Token | Self::Basic)
    }
}

/// A piece of the signed message.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    Text(String),
    Body,
    Method,
    Url,
    Timestamp,
    Id(Source),
    Header(Source),
    Computed(Compute),
}

type Prepare = fn(&mut Draft) -> Result<(), SignError>;

/// The error says what is wrong with the request.
pub(crate) type Compute = for<'v> fn(&'v View<'_>) -> Result<Cow<'v, [u8]>, &'static str>;

/// Why the signed message cannot be put together.
pub(crate) enum Gap<'a> {
    Missing(&'a Source),
    Malformed(&'static str),
}

impl Scheme {
    pub(crate) fn applies_to(&self, headers: &HeaderMap) -> bool {
        self.applies.is_none_or(|applies| applies(headers))
    }

    pub(crate) fn signs_url(&self) -> bool {
        self.message.iter().any(|part| matches!(part, Part::Url))
    }

    /// Whether nothing separates the timestamp from the value after it.
    pub(crate) fn timestamp_runs_on(&self) -> bool {
        self.message.windows(2).any(|pair| {
            matches!(pair, [Part::Timestamp, Part::Body | Part::Id(_) | Part::Header(_)])
        })
    }

    /// Whether the headers hold all that [`message`](Self::message) reads.
    pub(crate) fn message_is_in_headers(&self) -> bool {
        self.message.iter().all(|part| match part {
            Part::Id(source) | Part::Header(source) => source.is_in_headers(),
            Part::Computed(_) => false,
            Part::Text(_) | Part::Body | Part::Method | Part::Url | Part::Timestamp => true,
        })
    }

    /// The signed message in pieces, with gaps for [`complete`](Self::complete) to fill.
    pub(crate) fn message<'v>(
        &'v self,
        view: &'v View<'_>,
        timestamp: Cow<'v, str>,
    ) -> Result<Vec<Cow<'v, [u8]>>, Gap<'v>> {
        let mut pieces = Vec::with_capacity(self.message.len());
        for part in &self.message {
            pieces.push(match part {
                Part::Text(text) => text.as_bytes().into(),
                Part::Body | Part::Method | Part::Url => Cow::default(),
                Part::Timestamp => bytes(timestamp.clone()),
                Part::Id(source) | Part::Header(source) => {
                    bytes(source.read(view).ok_or(Gap::Missing(source))?)
                }
                Part::Computed(compute) => compute(view).map_err(Gap::Malformed)?,
            });
        }
        Ok(pieces)
    }

    /// Adds the method, the URL and the body, without copying them.
    pub(crate) fn complete<'v, 'r: 'v>(
        &self,
        pieces: &mut [Cow<'v, [u8]>],
        request: &View<'r>,
        url: &'v str,
    ) {
        for (part, piece) in self.message.iter().zip(pieces) {
            match part {
                Part::Body => *piece = request.body.into(),
                Part::Method => *piece = request.method.as_str().as_bytes().into(),
                Part::Url => *piece = url.as_bytes().into(),
                _ => {}
            }
        }
    }
}

fn bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

impl Encoding {
    pub(crate) fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Hex => const_hex::encode(bytes),
            Self::Base64 => BASE64.encode(bytes),
            Self::Base64Url => BASE64_URL.encode(bytes),
        }
    }

    /// `None` if `text` is not in this encoding, or does not fit `buffer`.
    pub(crate) fn decode<'b>(self, text: &str, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
        let length = match self {
            Self::Hex => {
                const_hex::decode_to_slice(text, buffer.get_mut(..text.len() / 2)?).ok()?;
                text.len() / 2
            }
            Self::Base64 => BASE64.decode_slice(text, buffer).ok()?,
            Self::Base64Url => BASE64_URL.decode_slice(text, buffer).ok()?,
        };
        buffer.get(..length)
    }

    pub(crate) fn decode_to_vec(self, text: &str) -> Option<Vec<u8>> {
        let mut bytes = vec![0; text.len() + 3];
        let length = self.decode(text, &mut bytes)?.len();
        bytes.truncate(length);
        Some(bytes)
    }
}

impl TimeFormat {
    /// The time since 1970.
    pub(crate) fn parse(self, text: &str) -> Option<Duration> {
        let digits = |most: usize| -> Option<u64> {
            let push = |number: u64, byte: u8| {
                Some(number * 10 + u64::from(char::from(byte).to_digit(10)?))
            };
            (1..=most).contains(&text.len()).then(|| text.bytes().try_fold(0, push))?
        };
        match self {
            Self::Seconds => digits(12).map(Duration::from_secs),
            Self::Milliseconds => digits(15).map(Duration::from_millis),
            Self::Rfc3339 => text.parse::<jiff::Timestamp>().ok()?.as_duration().try_into().ok(),
        }
    }

    #[cfg(feature = "fetch")]
    pub(crate) fn read(self, text: &str) -> Result<SystemTime, crate::verify::VerifyError> {
        let time = self.parse(text).and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since));
        time.ok_or(crate::verify::VerifyError::Malformed("the timestamp is malformed"))
    }

    /// How many digits a time has until the year 2286, if it is a number.
    pub(crate) fn digits(self) -> Option<usize> {
        match self {
            Self::Seconds => Some(10),
            Self::Milliseconds => Some(13),
            Self::Rfc3339 => None,
        }
    }

    pub(crate) fn format(self, time: SystemTime) -> String {
        let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        match self {
            Self::Seconds => elapsed.as_secs().to_string(),
            Self::Milliseconds => elapsed.as_millis().to_string(),
            Self::Rfc3339 => jiff::Timestamp::try_from(time).unwrap_or_default().to_string(),
        }
    }
}
