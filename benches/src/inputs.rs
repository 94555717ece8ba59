//! Secrets, bodies and signed requests.

use bytes::Bytes;
use http_body_util::Full;
use serde::Deserialize;
use serde_json::{Value, json};
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, Secrets, WebhookLayer};

pub const SECRET: &str = "whsec_YmVuY2htYXJrLXNlY3JldC1vZi0zMi1ieXRlcyEhISE=";
pub const KEY: &[u8] = b"benchmark-secret-of-32-bytes!!!!";

pub type Signed = http::Request<Full<Bytes>>;

#[derive(Deserialize)]
#[allow(dead_code, reason = "parsing it is the work that is measured")]
pub struct Order {
    r#type: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[allow(dead_code, reason = "parsing it is the work that is measured")]
struct Item {
    sku: String,
    description: String,
    quantity: u32,
    amount: u64,
}

pub fn secrets() -> Secrets {
    Secrets::new(Provider::standard(), [SECRET]).unwrap()
}

pub fn layer() -> WebhookLayer {
    WebhookLayer::new(secrets()).body_limit(32 << 20)
}

/// An [`Order`] of exactly `bytes` bytes, with random values.
pub fn order(bytes: usize) -> String {
    let word =
        |length: usize| -> String { (0..length).map(|_| fastrand::alphanumeric()).collect() };
    let item = |_| json!({ "sku": word(14), "description": word(24), "quantity": fastrand::u8(1..10), "amount": fastrand::u32(10_000..100_000) });
    let items: Vec<Value> = (0..bytes.saturating_sub(80) / 100).map(item).collect();
    let mut text = json!({ "type": "order.paid", "items": items }).to_string();
    text.pop();
    format!(r#"{text},"note":"{}"}}"#, word(bytes - text.len() - 11))
}

/// With a new, random id, and the headers that a sender and a proxy usually add.
pub fn sign(signer: &Signer, body: &str) -> Signed {
    let signer = signer.clone().header("user-agent", "Sender/1.0").header("accept", "*/*");
    let signer = signer.header("x-forwarded-for", "192.0.2.1");
    let request =
        signer.header("content-length", &body.len().to_string()).sign("/hook", body).unwrap();
    // A fresh copy of the body, as it would come off the socket.
    request.map(|body| Full::new(Bytes::copy_from_slice(&body.into_inner().unwrap())))
}

pub fn deliveries(count: usize) -> Vec<Signed> {
    deliveries_of(&orders(2048), count)
}

pub fn deliveries_of(bodies: &[String], count: usize) -> Vec<Signed> {
    let signer = Signer::new(&secrets());
    bodies.iter().cycle().take(count).map(|body| sign(&signer, body)).collect()
}

pub fn orders(bytes: usize) -> Vec<String> {
    (0..16).map(|_| order(bytes)).collect()
}

pub fn body_of(request: &Signed) -> Bytes {
    request.body().clone().into_inner().unwrap()
}

/// GitHub's own examples, from the npm package `@octokit/webhooks-examples`.
pub fn github_payloads() -> Vec<String> {
    let index = std::fs::read(std::env::var("BENCH_PAYLOADS").unwrap()).unwrap();
    let kinds: Vec<Value> = serde_json::from_slice(&index).unwrap();
    kinds
        .iter()
        .flat_map(|kind| kind["examples"].as_array().unwrap())
        .map(Value::to_string)
        .collect()
}
