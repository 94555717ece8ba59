//! Senders that sign with a JSON Web Token.

use std::time::{Duration, SystemTime};

use ctutils::CtEq;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::jws::{self, Jws};
use super::{Algorithm, Draft, Encoding, Hash, Proof, SignError, Source, Unverified, Verifier};
#[cfg(feature = "fetch")]
use super::{jwk::Jwk, made_up};
use crate::secrets::Key;
#[cfg(feature = "fetch")]
use crate::secrets::Secrets;
use crate::verify::VerifyError;

const SECOND: Duration = Duration::from_secs(1);
/// How far the sender's clock may be behind ours, and ahead of it.
const LEEWAY_AFTER: Duration = Duration::from_secs(30);
const LEEWAY_BEFORE: Duration = Duration::from_secs(300);

/// A [`Verifier`] for senders that sign with a JWT.
///
/// It checks `exp`, `nbf` and `iat` where the token has them. If the provider has a
/// [tolerance](super::ProviderBuilder::tolerance), as it has by default, `iat` is required and must
/// be within it. The key decides the algorithm, never the token.
///
/// ```
/// use tower_webhook::provider::{Binding, Encoding, Jwt, JwtKeys, Source};
/// use tower_webhook::Provider;
///
/// let token = Source::header("authorization").prefix("Bearer ");
/// let jwt = Jwt::new(token, JwtKeys::Secret, Binding::BodyHash("sha256", Encoding::Hex));
/// let acme = Provider::builder("acme").verifier(jwt.claim("iss", ["acme"])).id(Source::json("/id")).build()?;
/// # Ok::<(), tower_webhook::provider::ProviderError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Jwt {
    token: Source,
    keys: JwtKeys,
    binding: Binding,
    /// Each claim's allowed values. With none, any will do.
    claims: Vec<(&'static str, Vec<Value>)>,
    url_claim: Option<&'static str>,
}

/// What a [`Jwt`] is signed with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum JwtKeys {
    /// HS256, keyed with the secret's text.
    Secret,
    /// The RSA, ECDSA and Ed25519 keys in the JWKS at this `https://` URL.
    #[cfg(feature = "fetch")]
    Jwks(String),
}

/// How a [`Jwt`] vouches for the event.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Binding {
    /// This claim holds the SHA-256 of the body.
    BodyHash(&'static str, Encoding),
    /// The token's claims are the event.
    Claims,
    /// It does not. Whoever holds a token can send any body until the token expires.
    DangerUnsignedBody,
}

impl Jwt {
    /// `token` says where in a request the token is.
    pub fn new(token: Source, keys: JwtKeys, binding: Binding) -> Self {
        Self { token, keys, binding, claims: Vec::new(), url_claim: None }
    }

    /// The claim must be one of `allowed`, or an array that holds one.
    pub fn claim(
        mut self,
        name: &'static str,
        allowed: impl IntoIterator<Item = impl Into<Value>>,
    ) -> Self {
        let allowed: Vec<Value> = allowed.into_iter().map(Into::into).collect();
        // An empty list allows nothing, and `null` never matches.
        self.claims.push((name, if allowed.is_empty() { vec![Value::Null] } else { allowed }));
        self
    }

    /// The claim must be present.
    pub fn require(mut self, name: &'static str) -> Self {
        self.claims.push((name, Vec::new()));
        self
    }

    /// The claim must be the URL that was called. See
    /// [`WebhookLayer::public_url`](crate::WebhookLayer::public_url).
    pub fn url_claim(self, name: &'static str) -> Self {
        Self { url_claim: Some(name), ..self }
    }

    /// All the checks that need no key, so that a stranger's request rarely causes a fetch.
    pub(super) fn check_claims(
        &self,
        request: Unverified<'_>,
        jws: &Jws<'_>,
    ) -> Result<Proof, VerifyError> {
        for (name, allowed) in &self.claims {
            let raw = jws.claims.raw(name).filter(|raw| *raw != "null");
            let raw = raw.ok_or_else(|| VerifyError::missing(name))?;
            let is_allowed = || match serde_json::from_str(raw) {
                Ok(Value::Array(all)) => all.iter().any(|v| !v.is_null() && allowed.contains(v)),
                value => value.is_ok_and(|value| allowed.contains(&value)),
            };
            if !allowed.is_empty() && !is_allowed() {
                return Err(VerifyError::wrong_receiver(name));
            }
        }
        if self.url_claim.is_some_and(|name| jws.claims.text(name).as_deref() != Some(request.url))
        {
            return Err(VerifyError::no_match_for(Some(request.url)));
        }

        let mut proof = Proof::assert_authentic();
        match self.binding {
            Binding::BodyHash(name, encoding) => {
                let hash = jws.claims.text(name).ok_or_else(|| VerifyError::missing(name))?;
                if encoding.decode(&hash, &mut [0; 48]) != Some(&Sha256::digest(request.body)[..]) {
                    return Err(VerifyError::Malformed("the body does not match the token's hash"));
                }
            }
            Binding::Claims => proof = proof.event(jws.claims.0.text().to_owned()),
            Binding::DangerUnsignedBody => {}
        }
        proof.signed_at = check_times(request, jws)?;
        Ok(proof)
    }

    pub(super) fn token<'a>(
        &self,
        request: Unverified<'a>,
    ) -> Result<std::borrow::Cow<'a, str>, VerifyError> {
        let missing =
            || VerifyError::missing_signature(request.provider(), &self.token, request.headers());
        self.token.read(request.view).ok_or_else(missing)
    }

    /// Writes a token whose claims pass [`check_claims`](Self::check_claims).
    pub(super) fn write(
        &self,
        draft: &mut Draft,
        header: &Value,
        sign: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> Result<(), SignError> {
        let now = draft.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let mut claims = Map::from_iter([("iat".into(), json!(now))]);
        for (name, allowed) in &self.claims {
            let value =
                if *name == "exp" { Some(json!(now + 300)) } else { allowed.first().cloned() };
            claims.extend(value.map(|value| ((*name).to_owned(), value)));
        }
        claims.extend(self.url_claim.map(|name| (name.to_owned(), json!(draft.url))));
        match self.binding {
            Binding::BodyHash(name, encoding) => {
                claims.insert(name.into(), json!(encoding.encode(&Sha256::digest(&draft.body))));
            }
            Binding::Claims => {
                claims.append(&mut serde_json::from_slice(&draft.body).map_err(SignError::new)?);
            }
            Binding::DangerUnsignedBody => {}
        }
        let token = jws::write(header, Value::from(claims).to_string().as_bytes(), sign);
        draft.put(&self.token, &token)
    }
}

/// Returns the time of issue.
fn check_times(request: Unverified<'_>, jws: &Jws<'_>) -> Result<Option<SystemTime>, VerifyError> {
    let (issued, now) = (jws.claims.time("iat", SECOND)?, request.now);
    if let Some(expiry) = jws.claims.time("exp", SECOND)?.filter(|expiry| *expiry < now) {
        VerifyError::check_time(expiry, now, LEEWAY_AFTER)?;
    }
    let start = jws.claims.time("nbf", SECOND)?.max(issued);
    if let Some(start) = start.filter(|start| *start > now) {
        VerifyError::check_time(start, now, LEEWAY_BEFORE)?;
    }
    // A layer's tolerance has no effect where the provider signs no time of issue.
    if request.provider().0.tolerance.is_some() && issued.is_none() {
        return Err(VerifyError::missing("iat"));
    }
    issued.map(|issued| request.check_time(issued).map(|()| issued)).transpose()
}

fn hs256(secret: &[u8]) -> Option<Key> {
    Key::new(Algorithm::Hmac(Hash::Sha256), secret).ok()
}

impl Verifier for Jwt {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let token = self.token(request)?;
        let jws = Jws::parse(&token)?;
        let (header, proof) = (jws.decode_header()?, self.check_claims(request, &jws)?);
        let algorithm = header.text("alg").unwrap_or_default();
        match &self.keys {
            JwtKeys::Secret if algorithm == "HS256" => {
                let verifies = |key: Key| {
                    key.sign(&[jws.signed.into()])
                        .is_some_and(|ours| ours.ct_eq(&jws.signature).into())
                };
                let found =
                    request.secrets().find(|(_, secret)| hs256(secret).is_some_and(verifies));
                Ok(proof.secret_position(found.ok_or_else(VerifyError::no_match)?.0))
            }
            JwtKeys::Secret => Err(VerifyError::Malformed("the token's algorithm is not HS256")),
            #[cfg(feature = "fetch")]
            JwtKeys::Jwks(url) => {
                let id = header.text("kid").ok_or_else(|| VerifyError::missing("kid"))?;
                let has_key = |keys: &Vec<Jwk>| keys.iter().any(|key| key.id == id);
                let keys = request.keys().get(url, None, Jwk::parse_set, has_key).await?;
                let verifies = |key: &Jwk| key.id == id && key.verifies(&algorithm, &jws);
                keys.iter().any(verifies).then_some(proof).ok_or_else(VerifyError::no_match)
            }
        }
    }

    fn needs_secret(&self) -> bool {
        matches!(self.keys, JwtKeys::Secret)
    }

    fn reads_url(&self) -> bool {
        self.url_claim.is_some()
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        match &self.keys {
            JwtKeys::Secret => {
                self.write(draft, &json!({ "alg": "HS256", "typ": "JWT" }), |text| {
                    hs256(secret).and_then(|key| key.sign(&[text.into()])).unwrap_or_default()
                })
            }
            #[cfg(feature = "fetch")]
            JwtKeys::Jwks(_) => self.write(draft, &made_up::jwt_header(), made_up::sign_es256),
        }
    }

    #[cfg(feature = "fetch")]
    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Ok(match &self.keys {
            JwtKeys::Secret => secrets,
            JwtKeys::Jwks(url) => {
                made_up::serving(secrets, url, json!({ "keys": [made_up::jwk()] }))
            }
        })
    }
}
