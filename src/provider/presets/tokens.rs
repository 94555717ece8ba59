//! Senders that sign with a JWT.

use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use super::{header, holds_any, json, preset, required};
use crate::payload::ANY;
use crate::provider::Binding::BodyHash;
use crate::provider::Encoding::{Base64, Base64Url, Hex};
use crate::provider::{Jwt, JwtKeys, Provider, ProviderError, Source};

impl Provider {
    /// FusionAuth with an RSA, ECDSA or EdDSA key from your instance's `/.well-known/jwks.json`. It
    /// needs [no secret](crate::Secrets::none). Signs the body, but no time.
    ///
    /// # Errors
    ///
    /// If the URL does not start with `https://`.
    #[cfg(feature = "fetch")]
    pub fn fusionauth(jwks_url: &str) -> Result<Self, ProviderError> {
        let keys = JwtKeys::Jwks(https("jwks_url", jwks_url)?);
        Self::fusionauth_hmac().to_builder().verifier(fusionauth_jwt(keys)).build()
    }

    /// FusionAuth with an HMAC key, whose text is the secret. Signs the body, but no time.
    pub fn fusionauth_hmac() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "fusionauth", |p| {
            p.verifier(fusionauth_jwt(JwtKeys::Secret))
                .no_tolerance()
                .id(json("/event/id"))
                .event_type(json("/event/type"))
                .refuse_with_401()
        })
    }

    /// Kinde, for the business at `domain`, such as `https://example.kinde.com`. It needs
    /// [no secret](crate::Secrets::none). The body is a token, and the handler gets its claims.
    ///
    /// # Errors
    ///
    /// If the domain is blank, or is not for HTTPS.
    #[cfg(feature = "fetch")]
    pub fn kinde(domain: &str) -> Result<Self, ProviderError> {
        let url =
            format!("{}/.well-known/jwks.json", https("domain", domain)?.trim_end_matches('/'));
        let jwt = Jwt::new(
            crate::provider::Source::body(),
            JwtKeys::Jwks(url),
            crate::provider::Binding::Claims,
        );
        Self::builder("kinde")
            // The same keys sign users' access tokens, which lack these.
            .verifier(jwt.require("event_id").require("type"))
            .no_tolerance()
            .id(json("/event_id"))
            .event_type(json("/type"))
            .content_types(&["application/jwt"])
            .refuse_with_401()
            .build()
    }

    /// LiveKit. The secret is the API secret that belongs to `api_key`. Signs a time and the body.
    ///
    /// # Errors
    ///
    /// If `api_key` is blank.
    pub fn livekit(api_key: &str) -> Result<Self, ProviderError> {
        let jwt = Jwt::new(header("authorization"), JwtKeys::Secret, BodyHash("sha256", Base64));
        Self::builder("livekit")
            .verifier(jwt.claim("iss", [required("api_key", api_key)?]).require("exp"))
            .no_tolerance()
            .id(json("/id"))
            .event_type(json("/event"))
            .refuse_with_401()
            .build()
    }

    /// Netlify's deploy notifications. Signs the body, but not the type or a time. The id is the
    /// hash of the type and the body, since `/id` names the deploy.
    pub fn netlify() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "netlify", |p| {
            p.verifier(
                Jwt::new(header("x-webhook-signature"), JwtKeys::Secret, BodyHash("sha256", Hex))
                    .claim("iss", ["netlify"]),
            )
            .no_tolerance()
            .id(Source::computed(|view| {
                let hash = Sha256::new()
                    .chain_update(&*view.header("x-netlify-event").unwrap_or_default());
                Some(const_hex::encode(
                    hash.chain_update("\n").chain_update(view.body()).finalize(),
                ))
            }))
            .event_type(header("x-netlify-event"))
            .refuse_with_401()
        })
    }

    /// Upstash QStash. Give both signing keys. Signs the URL, a time and the body, but not the id.
    /// Behind a proxy, set [`public_url`](crate::WebhookLayer::public_url).
    pub fn qstash() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "qstash", |p| {
            p.verifier(
                Jwt::new(header("upstash-signature"), JwtKeys::Secret, BodyHash("body", Base64Url))
                    .claim("iss", ["Upstash"])
                    .require("exp")
                    .url_claim("sub"),
            )
            .no_tolerance()
            .id(header("upstash-message-id"))
            .content_types(&[ANY])
            .body_limit(10 << 20)
            .refuse_with_401()
            .generated_secrets()
        })
    }

    /// Vonage's Messages and Voice APIs, set to POST. The secret is the signature secret. Signs the
    /// time and the body, but sets no tolerance.
    pub fn vonage() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "vonage", |p| {
            p.verifier(
                Jwt::new(
                    header("authorization").prefix("Bearer "),
                    JwtKeys::Secret,
                    BodyHash("payload_hash", Hex),
                )
                .claim("iss", ["Vonage"]),
            )
            .no_tolerance()
            .hash_as_id_if(|view| holds_any(view, &["/message_uuid", "/timestamp"]))
            .refuse_with_401()
        })
    }
}

fn fusionauth_jwt(keys: JwtKeys) -> Jwt {
    Jwt::new(header("x-fusionauth-signature-jwt"), keys, BodyHash("request_body_sha256", Base64))
}

/// A bare host gets `https://` in front.
#[cfg(feature = "fetch")]
fn https(name: &str, value: &str) -> Result<String, ProviderError> {
    let value = required(name, value)?;
    let (scheme, rest) = value.split_once("://").unwrap_or(("https", &value));
    let url = format!("https://{rest}");
    match scheme.eq_ignore_ascii_case("https") && url.parse::<http::Uri>().is_ok() {
        true => Ok(url),
        false => Err(ProviderError::Invalid(format!("`{name}` must be an https:// URL"))),
    }
}
