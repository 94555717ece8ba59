use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Environment, header, joined, required};
use crate::provider::jwk::Jwk;
use crate::provider::jws::Jws;
use crate::provider::{
    Binding, Draft, Encoding, Jwt, JwtKeys, Proof, Provider, ProviderError, SignError, Source,
    Unverified, Verifier, made_up,
};
use crate::secrets::Secrets;
use crate::verify::VerifyError;

impl Provider {
    /// Plaid. The secret is your API secret, with which the keys are fetched.
    ///
    /// **Nothing names the receiver**, so check in the handler that `item_id` is yours. Different
    /// events can have the same body, so the id is the hash of the body and the time of signing. A
    /// retry that is signed anew therefore runs again.
    ///
    /// # Errors
    ///
    /// If `client_id` is blank.
    pub fn plaid(client_id: &str, environment: Environment) -> Result<Self, ProviderError> {
        let host = environment.name().to_lowercase();
        let url = format!("https://{host}.plaid.com/webhook_verification_key/get");
        let hash = Binding::BodyHash("request_body_sha256", Encoding::Hex);
        let jwt = Jwt::new(header("plaid-verification"), JwtKeys::Jwks(url.clone()), hash);
        Self::builder("plaid")
            .verifier(Plaid { jwt, url, client_id: required("client_id", client_id)? })
            .no_id()
            .event_type(Source::computed(|view| joined(view, "/webhook_type", "/webhook_code")))
            .generated_secrets()
            .refuse_with_401()
            .build()
    }
}

struct Plaid {
    jwt: Jwt,
    url: String,
    client_id: String,
}

/// The key, and the second since 1970 at which it expired.
fn parse_key(answer: &[u8]) -> Option<(Jwk, Option<u64>)> {
    let answer: Value = serde_json::from_slice(answer).ok()?;
    Some((Jwk::parse(&answer["key"])?, answer["key"]["expired_at"].as_u64()))
}

impl Verifier for Plaid {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let token = self.jwt.token(request)?;
        let jws = Jws::parse(&token)?;
        let (header, proof) = (jws.decode_header()?, self.jwt.check_claims(request, &jws)?);
        let id = header.text("kid").filter(|id| id.len() <= 100);
        let (Some("ES256"), Some(id)) = (header.text("alg").as_deref(), id) else {
            return Err(VerifyError::Malformed(
                "the token's algorithm is not ES256, or it names no key",
            ));
        };

        let secret = request.secrets().next().map(|(_, secret)| String::from_utf8_lossy(secret));
        let question = json!({ "client_id": self.client_id, "secret": secret, "key_id": id });
        let found = request.keys().get(&self.url, Some(question.to_string()), parse_key, |_| true);
        let (key, expired_at) = &*found.await?;
        let now = request.now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        if expired_at.is_some_and(|at| Duration::from_secs(at) <= now) {
            return Err(VerifyError::Malformed("the token's key has expired"));
        } else if key.id != id || !key.verifies("ES256", &jws) {
            return Err(VerifyError::no_match());
        }
        let time = jws.claims.raw("iat").unwrap_or_default();
        let hash = Sha256::new().chain_update(time).chain_update("\n").chain_update(request.body());
        Ok(proof.id(const_hex::encode(hash.finalize())))
    }

    fn needs_secret(&self) -> bool {
        true
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        self.jwt.sign(draft, secret)
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Ok(made_up::serving(secrets, &self.url, json!({ "key": made_up::jwk() })))
    }
}
