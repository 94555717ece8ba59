//! Key material, ready to use.

use std::borrow::Cow;

use ctutils::CtEq;
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};

use super::SecretProblem;
use crate::provider::{Algorithm, Encoding, Hash};

/// Room for the longest signature other than RSA's, a DER-encoded ECDSA one of 72 bytes.
const LONGEST_SIGNATURE: usize = 96;

/// Each try with a public key costs a pass over the body, so only this many are made.
#[cfg(feature = "public-key")]
const PUBLIC_KEY_TRIES: usize = 8;

pub(crate) type Message<'a> = [Cow<'a, [u8]>];

/// HMACs are keyed here, once, and cloned for each request.
#[derive(Clone)]
pub(crate) enum Key {
    Sha1(Hmac<Sha1>),
    Sha256(Hmac<Sha256>),
    Sha512(Box<Hmac<Sha512>>),
    Token(Vec<u8>),
    #[cfg(feature = "public-key")]
    Ed25519(ed25519_dalek::VerifyingKey),
    #[cfg(feature = "public-key")]
    EcdsaP256(p256::ecdsa::VerifyingKey),
    /// In PKCS #1.
    #[cfg(feature = "public-key")]
    Rsa(Vec<u8>),
}

impl Key {
    pub(crate) fn new(algorithm: Algorithm, bytes: &[u8]) -> Result<Self, SecretProblem> {
        if bytes.is_empty() {
            return Err(SecretProblem::Empty);
        }
        let key = match algorithm {
            Algorithm::Hmac(Hash::Sha1) => Hmac::new_from_slice(bytes).ok().map(Self::Sha1),
            Algorithm::Hmac(Hash::Sha256) => Hmac::new_from_slice(bytes).ok().map(Self::Sha256),
            Algorithm::Hmac(Hash::Sha512) => {
                Hmac::new_from_slice(bytes).ok().map(Box::new).map(Self::Sha512)
            }
            Algorithm::Token => Some(Self::Token(bytes.to_vec())),
            Algorithm::Basic if !bytes.contains(&b':') => {
                return Err(SecretProblem::NotCredentials);
            }
            Algorithm::Basic => Some(Self::Token(Encoding::Base64.encode(bytes).into())),
            #[cfg(feature = "public-key")]
            Algorithm::RsaSha256 => rsa_key(bytes).map(Self::Rsa),
            #[cfg(feature = "public-key")]
            Algorithm::Ed25519 => ed25519_dalek::VerifyingKey::try_from(bytes)
                .ok()
                .filter(|key| !key.is_weak())
                .map(Self::Ed25519),
            #[cfg(feature = "public-key")]
            Algorithm::EcdsaP256 => {
                p256::pkcs8::DecodePublicKey::from_public_key_der(bytes).ok().map(Self::EcdsaP256)
            }
            #[cfg(not(feature = "public-key"))]
            Algorithm::Ed25519 | Algorithm::EcdsaP256 | Algorithm::RsaSha256 => {
                return Err(SecretProblem::NeedsFeature);
            }
        };
        key.ok_or(SecretProblem::NotAPublicKey)
    }

    /// Whether any of `signatures` is this key's for `message`.
    pub(crate) fn verifies<'s>(
        &self,
        message: &Message<'_>,
        encoding: Encoding,
        mut signatures: impl Iterator<Item = &'s str>,
    ) -> bool {
        match self {
            Self::Sha1(mac) => any_equals(&digest(mac, message), encoding, signatures),
            Self::Sha256(mac) => any_equals(&digest(mac, message), encoding, signatures),
            Self::Sha512(mac) => any_equals(&digest(&**mac, message), encoding, signatures),
            Self::Token(token) => signatures.any(|sent| same_token(token, sent.as_bytes())),
            #[cfg(feature = "public-key")]
            Self::Ed25519(key) => {
                let message = message.concat();
                any_decoded(encoding, signatures.take(PUBLIC_KEY_TRIES), |signature| {
                    let signature = ed25519_dalek::Signature::from_slice(signature);
                    signature.and_then(|signature| key.verify_strict(&message, &signature)).is_ok()
                })
            }
            #[cfg(feature = "public-key")]
            Self::Rsa(key) => {
                use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
                let (key, message) =
                    (UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key), message.concat());
                let mut signatures = signatures
                    .take(PUBLIC_KEY_TRIES)
                    .filter_map(|text| encoding.decode_to_vec(text));
                signatures.any(|signature| key.verify(&message, &signature).is_ok())
            }
            #[cfg(feature = "public-key")]
            Self::EcdsaP256(key) => {
                use p256::ecdsa::signature::hazmat::PrehashVerifier;
                let hash = message.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
                any_decoded(encoding, signatures.take(PUBLIC_KEY_TRIES), |signature| {
                    let signature = p256::ecdsa::Signature::from_der(signature);
                    signature.and_then(|signature| key.verify_prehash(&hash, &signature)).is_ok()
                })
            }
        }
    }

    /// `None` for a public key, which cannot sign.
    pub(crate) fn sign(&self, message: &Message<'_>) -> Option<Vec<u8>> {
        match self {
            Self::Sha1(mac) => Some(digest(mac, message).to_vec()),
            Self::Sha256(mac) => Some(digest(mac, message).to_vec()),
            Self::Sha512(mac) => Some(digest(&**mac, message).to_vec()),
            Self::Token(token) => Some(token.clone()),
            #[cfg(feature = "public-key")]
            Self::Ed25519(_) | Self::EcdsaP256(_) | Self::Rsa(_) => None,
        }
    }
}

#[cfg(feature = "public-key")]
fn rsa_key(der: &[u8]) -> Option<Vec<u8>> {
    use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
    let (_, info) = SubjectPublicKeyInfo::from_der(der).ok()?;
    let is_fit = matches!(info.parsed(), Ok(x509_parser::public_key::PublicKey::RSA(key)) if key.modulus.len() >= 256);
    is_fit.then(|| info.subject_public_key.data.to_vec())
}

/// Compares hashes, so that the time taken does not give the length away.
pub(crate) fn same_token(ours: &[u8], theirs: &[u8]) -> bool {
    Sha256::digest(ours).as_slice().ct_eq(Sha256::digest(theirs).as_slice()).into()
}

fn digest<M: Mac + Clone>(keyed: &M, message: &Message<'_>) -> hmac::digest::Output<M> {
    let mut mac = keyed.clone();
    for piece in message {
        mac.update(piece);
    }
    mac.finalize().into_bytes()
}

fn any_equals<'s>(
    expected: &[u8],
    encoding: Encoding,
    signatures: impl Iterator<Item = &'s str>,
) -> bool {
    any_decoded(encoding, signatures, |signature| expected.ct_eq(signature).into())
}

fn any_decoded<'s>(
    encoding: Encoding,
    mut signatures: impl Iterator<Item = &'s str>,
    is_right: impl Fn(&[u8]) -> bool,
) -> bool {
    let mut buffer = [0; LONGEST_SIGNATURE];
    signatures.any(|text| encoding.decode(text, &mut buffer).is_some_and(&is_right))
}
