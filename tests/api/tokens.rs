//! JSON Web Tokens that are made here, and not by the crate's own signer.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{self as sig, EcdsaKeyPair, KeyPair, RsaKeyPair, RsaPublicKeyComponents};
use serde_json::{Value, json};
use tower_webhook::provider::{Binding, Jwt, JwtKeys, Source};
use tower_webhook::secrets::KeyCache;
use tower_webhook::{Provider, Secrets, VerifiedWebhook, WebhookLayer};

use crate::support::*;

const JWKS: &str = "https://example.com/jwks.json";

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn token(header: Value, claims: Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
    format!("{signed}.{}", encode(sign(signed.as_bytes())))
}

fn hs256(text: &[u8]) -> Vec<u8> {
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"the old secret");
    ring::hmac::sign(&key, text).as_ref().to_vec()
}

/// The key that `Signer` uses.
fn rsa_key() -> RsaKeyPair {
    RsaKeyPair::from_pkcs8(include_bytes!("../../src/provider/made_up/rsa-key.der")).unwrap()
}

pub(crate) fn sign_rsa(padding: &'static dyn sig::RsaEncoding, text: &[u8]) -> Vec<u8> {
    let mut signature = vec![0; rsa_key().public().modulus_len()];
    rsa_key().sign(padding, &SystemRandom::new(), text, &mut signature).unwrap();
    signature
}

fn provider(keys: JwtKeys) -> Provider {
    let jwt = Jwt::new(Source::header("token"), keys, Binding::Claims).claim("aud", ["us"]);
    Provider::builder("test").verifier(jwt).no_tolerance().no_id().build().unwrap()
}

/// The event that a handler gets, if it gets one.
async fn deliver(secrets: Secrets, token: String) -> Option<VerifiedWebhook> {
    let (app, seen) = recording(WebhookLayer::new(secrets));
    let request = http::Request::post("/").header("content-type", "application/json");
    send(&app, request.header("token", token).body("{}".to_owned()).unwrap()).await;
    seen.all().pop()
}

async fn deliver_hs256(header: Value, claims: Value) -> Option<VerifiedWebhook> {
    let secrets = Secrets::new(provider(JwtKeys::Secret), ["the new secret", "the old secret"]);
    deliver(secrets.unwrap(), token(header, claims, hs256)).await
}

#[tokio::test]
async fn a_list_of_audiences_must_include_ours() {
    for (audience, is_ours) in [
        (json!(["them", "us"]), true),
        (json!(["them"]), false),
        (json!([null]), false),
        (json!([]), false),
    ] {
        let event = deliver_hs256(json!({ "alg": "HS256" }), json!({ "aud": audience })).await;
        assert_eq!(event.is_some(), is_ours, "{audience}");
    }
}

#[tokio::test]
async fn a_header_must_name_its_algorithm_and_be_short() {
    let deliver = async |algorithm: &str, padding: usize| {
        let header = json!({ "alg": algorithm, "x": "x".repeat(padding) });
        deliver_hs256(header, json!({ "aud": "us" })).await
    };
    assert_eq!(deliver("HS256", 12_000).await.unwrap().secret_position(), Some(2));
    assert!(deliver("HS256", 13_000).await.is_none());
    assert!(deliver("none", 0).await.is_none());
}

#[tokio::test]
async fn published_keys_work_for_each_algorithm_and_only_for_signatures() {
    let check = async |algorithm: &str, key: &Value, sign: &dyn Fn(&[u8]) -> Vec<u8>| {
        for (purpose, is_accepted) in [("sig", true), ("enc", false)] {
            let mut key = key.clone();
            (key["kid"], key["alg"], key["use"]) = (json!("1"), json!(algorithm), json!(purpose));
            let cache = KeyCache::offline([(JWKS, json!({ "keys": [key] }).to_string())]);
            let secrets = Secrets::none(provider(JwtKeys::Jwks(JWKS.into()))).unwrap();
            let header = json!({ "alg": algorithm, "kid": "1" });
            let token = token(header, json!({ "aud": "us" }), sign);
            let event = deliver(secrets.with_key_cache(cache), token).await;
            assert_eq!(event.is_some(), is_accepted, "{algorithm} for {purpose}");
        }
    };

    let RsaPublicKeyComponents::<Vec<u8>> { n, e } = rsa_key().public().into();
    let key = json!({ "kty": "RSA", "n": encode(n), "e": encode(e) });
    for (algorithm, padding) in [
        ("RS256", &sig::RSA_PKCS1_SHA256),
        ("RS384", &sig::RSA_PKCS1_SHA384),
        ("RS512", &sig::RSA_PKCS1_SHA512),
    ] {
        check(algorithm, &key, &|text| sign_rsa(padding, text)).await;
    }

    let (curve, random) = (&sig::ECDSA_P384_SHA384_FIXED_SIGNING, SystemRandom::new());
    let pair = EcdsaKeyPair::generate_pkcs8(curve, &random).unwrap();
    let pair = EcdsaKeyPair::from_pkcs8(curve, pair.as_ref(), &random).unwrap();
    let (x, y) = pair.public_key().as_ref()[1..].split_at(48);
    let key = json!({ "kty": "EC", "crv": "P-384", "x": encode(x), "y": encode(y) });
    check("ES384", &key, &|text| pair.sign(&random, text).unwrap().as_ref().to_vec()).await;
}
