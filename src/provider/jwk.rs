//! Public keys in JSON.

use ring::signature::{
    ECDSA_P384_SHA384_FIXED, ED25519, RSA_PKCS1_2048_8192_SHA256, RSA_PKCS1_2048_8192_SHA384,
    RSA_PKCS1_2048_8192_SHA512, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey,
    VerificationAlgorithm,
};
use serde_json::Value;

use super::Encoding::Base64Url;
use super::certificate::ES256;
use super::jws::Jws;

/// A key, and the one algorithm that it is for.
pub(super) struct Jwk {
    pub(super) id: String,
    algorithm: &'static str,
    key: Material,
}

enum Material {
    Rsa(&'static RsaParameters, RsaPublicKeyComponents<Vec<u8>>),
    Point(&'static dyn VerificationAlgorithm, Vec<u8>),
}

impl Jwk {
    /// Leaves out the keys that are not for signatures, or of a kind that we do not know.
    pub(super) fn parse_set(json: &[u8]) -> Option<Vec<Self>> {
        let set: Value = serde_json::from_slice(json).ok()?;
        Some(set["keys"].as_array()?.iter().filter_map(Self::parse).collect())
    }

    pub(super) fn parse(jwk: &Value) -> Option<Self> {
        let bytes = |name: &str| Base64Url.decode_to_vec(jwk[name].as_str()?);
        let point = || Some([vec![4], bytes("x")?, bytes("y")?].concat());
        let rsa = |parameters: &'static RsaParameters| {
            // Some encoders put a zero in front, which ring refuses.
            let n = bytes("n")?.into_iter().skip_while(|byte| *byte == 0).collect();
            Some(Material::Rsa(parameters, RsaPublicKeyComponents { n, e: bytes("e")? }))
        };
        let (algorithm, key) =
            match (jwk["kty"].as_str()?, jwk["crv"].as_str(), jwk["alg"].as_str()) {
                _ if jwk["use"].as_str().is_some_and(|purpose| purpose != "sig") => return None,
                ("RSA", _, None | Some("RS256")) => ("RS256", rsa(&RSA_PKCS1_2048_8192_SHA256)?),
                ("RSA", _, Some("RS384")) => ("RS384", rsa(&RSA_PKCS1_2048_8192_SHA384)?),
                ("RSA", _, Some("RS512")) => ("RS512", rsa(&RSA_PKCS1_2048_8192_SHA512)?),
                ("EC", Some("P-256"), _) => ("ES256", Material::Point(ES256, point()?)),
                ("EC", Some("P-384"), _) => {
                    ("ES384", Material::Point(&ECDSA_P384_SHA384_FIXED, point()?))
                }
                ("OKP", Some("Ed25519"), _) => ("EdDSA", Material::Point(&ED25519, bytes("x")?)),
                _ => return None,
            };
        Some(Self { id: jwk["kid"].as_str()?.to_owned(), algorithm, key })
    }

    /// `algorithm` is the one that the token names.
    pub(super) fn verifies(&self, algorithm: &str, jws: &Jws<'_>) -> bool {
        let checked = match &self.key {
            Material::Rsa(parameters, key) => key.verify(parameters, jws.signed, &jws.signature),
            Material::Point(kind, key) => {
                UnparsedPublicKey::new(*kind, key).verify(jws.signed, &jws.signature)
            }
        };
        checked.is_ok() && algorithm.replace("Ed25519", "EdDSA") == self.algorithm
    }
}
