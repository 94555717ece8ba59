//! X.509 certificates.

use std::time::{Duration, SystemTime};

use ring::signature::{self as ring_signature, UnparsedPublicKey, VerificationAlgorithm};
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::verify::VerifyError;

/// What we check of an X.509 certificate.
#[derive(Clone)]
pub(super) struct Certificate {
    key: Vec<u8>,
    pub(super) valid_from: SystemTime,
    pub(super) valid_until: SystemTime,
    #[cfg(feature = "fetch")]
    pub(super) common_name: String,
    pub(super) extensions: Vec<String>,
}

impl Certificate {
    pub(super) fn from_der(der: &[u8]) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(der).ok()?;
        let time = |seconds: i64| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().unwrap_or(0)))
        };
        #[cfg(feature = "fetch")]
        let name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        Some(Self {
            key: parsed.public_key().subject_public_key.data.to_vec(),
            valid_from: time(parsed.validity().not_before.timestamp())?,
            valid_until: time(parsed.validity().not_after.timestamp())?,
            #[cfg(feature = "fetch")]
            common_name: name.unwrap_or_default().to_owned(),
            extensions: parsed.extensions().iter().map(|e| e.oid.to_id_string()).collect(),
        })
    }

    /// The first in a file.
    #[cfg(feature = "fetch")]
    pub(super) fn from_pem(pem: &[u8]) -> Option<Self> {
        Self::from_der(from_pem(pem).first()?)
    }

    /// Checks the certificate's dates at `time`, and then the signature.
    pub(super) fn verify(
        &self,
        algorithm: &'static dyn VerificationAlgorithm,
        message: &[u8],
        signature: &[u8],
        time: SystemTime,
    ) -> Result<(), VerifyError> {
        if !(self.valid_from..=self.valid_until).contains(&time) {
            return Err(VerifyError::Malformed("the certificate has expired, or is not valid yet"));
        }
        let key = UnparsedPublicKey::new(algorithm, &self.key);
        key.verify(message, signature).map_err(|_| VerifyError::no_match())
    }
}

/// The DER of each block.
pub(super) fn from_pem(pem: &[u8]) -> Vec<Vec<u8>> {
    Pem::iter_from_buffer(pem).map_while(|block| Some(block.ok()?.contents)).collect()
}

pub(super) static ES256: &dyn VerificationAlgorithm = &ring_signature::ECDSA_P256_SHA256_FIXED;
