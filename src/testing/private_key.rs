//! The sender's half of a key pair.

use crate::provider::Algorithm;
use crate::secrets::Message;

#[derive(Clone)]
pub(super) enum PrivateKey {
    #[cfg(feature = "public-key")]
    Ed25519(ed25519_dalek::SigningKey),
    #[cfg(feature = "public-key")]
    EcdsaP256(p256::ecdsa::SigningKey),
    /// Making an RSA key is slow, so there is one for all tests.
    #[cfg(feature = "public-key")]
    Rsa,
}

#[cfg(feature = "public-key")]
impl PrivateKey {
    /// The key, and its public half as the provider would show it before encoding.
    pub(super) fn from_seed(algorithm: Algorithm, seed: &[u8; 32]) -> Option<(Self, Vec<u8>)> {
        use p256::pkcs8::EncodePublicKey;

        match algorithm {
            Algorithm::Ed25519 => {
                let key = ed25519_dalek::SigningKey::from_bytes(seed);
                let public = key.verifying_key().to_bytes().to_vec();
                Some((Self::Ed25519(key), public))
            }
            Algorithm::EcdsaP256 => {
                let key = p256::ecdsa::SigningKey::from_slice(seed).ok()?;
                let public = key.verifying_key().to_public_key_der().ok()?.into_vec();
                Some((Self::EcdsaP256(key), public))
            }
            Algorithm::RsaSha256 => Some((Self::Rsa, crate::provider::made_up::rsa_public_key())),
            Algorithm::Hmac(_) | Algorithm::Token | Algorithm::Basic => None,
        }
    }

    pub(super) fn sign(&self, message: &Message<'_>) -> Vec<u8> {
        match self {
            Self::Rsa => crate::provider::made_up::sign_rs256(&message.concat()),
            Self::Ed25519(key) => {
                ed25519_dalek::Signer::sign(key, &message.concat()).to_bytes().to_vec()
            }
            Self::EcdsaP256(key) => {
                let signature: p256::ecdsa::Signature =
                    p256::ecdsa::signature::Signer::sign(key, &message.concat());
                signature.to_der().as_bytes().to_vec()
            }
        }
    }
}

#[cfg(not(feature = "public-key"))]
impl PrivateKey {
    pub(super) fn from_seed(_: Algorithm, _: &[u8; 32]) -> Option<(Self, Vec<u8>)> {
        None
    }

    pub(super) fn sign(&self, _: &Message<'_>) -> Vec<u8> {
        match *self {}
    }
}
