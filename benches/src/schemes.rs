//! Schemes with public keys and tokens, beside the least that checks their signatures.

use std::hint::black_box;

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use hmac::{Hmac, KeyInit, Mac};
use ring::rand::SystemRandom;
use ring::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair, UnparsedPublicKey};
use sha2::{Digest, Sha256};
use tower_webhook::provider::{AppStore, Environment};
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, WebhookLayer};

use crate::http::verify_only;
use crate::inputs::{KEY, order};
use crate::measure::{interleave, table, time, time_requests};

#[derive(Clone, Copy)]
enum Check {
    Rsa,
    Ecdsa,
    Hmac,
}

pub async fn run() {
    table(
        "Public keys and tokens through the layer, at 2 KiB, with the key cached",
        "provider | signature | ours, µs | × the bare check of the signature and the body's hash",
    );
    let (random, body) = (SystemRandom::new(), order(2048).replacen('{', r#"{"event_id":"1","#, 1));
    let rsa =
        RsaKeyPair::from_pkcs8(include_bytes!("../../src/provider/made_up/rsa-key.der")).unwrap();
    let mut by_rsa = vec![0; 256];
    rsa.sign(&signature::RSA_PKCS1_SHA256, &random, body.as_bytes(), &mut by_rsa).unwrap();
    let ecdsa = include_bytes!("../../src/provider/made_up/p256-key.der");
    let ecdsa =
        EcdsaKeyPair::from_pkcs8(&signature::ECDSA_P256_SHA256_FIXED_SIGNING, ecdsa, &random)
            .unwrap();
    let by_ecdsa = ecdsa.sign(&random, body.as_bytes()).unwrap();
    let (mac, claims) = (Hmac::<Sha256>::new_from_slice(KEY).unwrap(), BASE64_URL.encode([0; 120]));
    let bare = |check: Check| match check {
        Check::Rsa => {
            UnparsedPublicKey::new(&signature::RSA_PKCS1_2048_8192_SHA256, rsa.public_key())
                .verify(body.as_bytes(), &by_rsa)
                .unwrap()
        }
        Check::Ecdsa => {
            UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, ecdsa.public_key())
                .verify(body.as_bytes(), by_ecdsa.as_ref())
                .unwrap()
        }
        Check::Hmac => {
            _ = black_box((
                Sha256::digest(black_box(&body)),
                mac.clone().chain_update(&claims).finalize(),
            ))
        }
    };

    for (provider, check) in [
        (Provider::paypal("1"), Check::Rsa),
        (Provider::sns(["arn:aws:sns:us-east-1:1:a"]), Check::Rsa),
        (Provider::wise(["1"]), Check::Rsa),
        (AppStore::production("a.b", 1).map(Provider::appstore), Check::Ecdsa),
        (Provider::pubsub("a", "b"), Check::Ecdsa),
        (Provider::plaid("1", Environment::Sandbox), Check::Ecdsa),
        (Provider::kinde("a.kinde.com"), Check::Ecdsa),
        (Ok(Provider::netlify()), Check::Hmac),
    ] {
        let signer = Signer::generate(provider.unwrap()).unwrap();
        let app = verify_only(WebhookLayer::new(signer.secrets().clone()));
        let request = signer.sign("/hook", &body).unwrap();
        let [ours, floor] = interleave(15, async |n| match n {
            0 => time_requests(&app, 200, |_| request.clone().map(Body::new)).await,
            _ => time(200, || bare(check)),
        })
        .await;
        let kind = ["RSA-2048", "ECDSA P-256", "HS256"][check as usize];
        println!(
            "| `{}` | {kind} | {ours:.1} | {:.2} |",
            signer.secrets().provider(),
            ours / floor
        );
    }
}
