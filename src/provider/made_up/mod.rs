//! Keys that stand in for providers' own in tests. They are public, and are trusted only by the
//! secrets that [`Signer::generate`](crate::testing::Signer::generate) makes.

use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
};

#[cfg(feature = "fetch")]
use crate::secrets::{KeyCache, Secrets};

/// A certificate for the RSA key, with the name that PayPal's has.
pub(crate) const RSA_CERTIFICATE: &str = include_str!("rsa.pem");
/// The P-256 key's certificate, an intermediate and a root, with the extensions that Apple's have.
pub(super) const CHAIN: &str = include_str!("chain.pem");

const VALID: &str = "the keys are constant, and a test signs with each";

pub(crate) fn sign_rs256(message: &[u8]) -> Vec<u8> {
    let key = RsaKeyPair::from_pkcs8(include_bytes!("rsa-key.der")).expect(VALID);
    let mut signature = vec![0; key.public().modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).expect(VALID);
    signature
}

/// The RSA key's public half, as a DER `SubjectPublicKeyInfo`.
pub(crate) fn rsa_public_key() -> Vec<u8> {
    let der = super::certificate::from_pem(RSA_CERTIFICATE.as_bytes()).concat();
    x509_parser::parse_x509_certificate(&der).expect(VALID).1.public_key().raw.to_vec()
}

pub(super) fn sign_es256(message: &[u8]) -> Vec<u8> {
    p256().sign(&SystemRandom::new(), message).expect(VALID).as_ref().to_vec()
}

fn p256() -> EcdsaKeyPair {
    let der = include_bytes!("p256-key.der");
    EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, der, &SystemRandom::new())
        .expect(VALID)
}

#[cfg(feature = "fetch")]
pub(super) fn jwt_header() -> serde_json::Value {
    serde_json::json!({ "alg": "ES256", "kid": "made-up", "typ": "JWT" })
}

#[cfg(feature = "fetch")]
pub(super) fn jwk() -> serde_json::Value {
    let key = p256();
    let (x, y) = ring::signature::KeyPair::public_key(&key).as_ref()[1..].split_at(32);
    let [x, y] = [x, y].map(|half| super::Encoding::Base64Url.encode(half));
    serde_json::json!({ "kid": "made-up", "kty": "EC", "crv": "P-256", "x": x, "y": y })
}

/// Makes `secrets` find `document` at `url`, and connect to nothing.
#[cfg(feature = "fetch")]
pub(super) fn serving(secrets: Secrets, url: &str, document: impl ToString) -> Secrets {
    secrets.with_key_cache(KeyCache::offline([(url, document.to_string())]))
}
