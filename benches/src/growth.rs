//! Awkward shapes for each parser, at one size and at eight times that. Linear time gives 8, and
//! quadratic time 64.

use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::routing::post_service;
use tower::ServiceExt;
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, WebhookLayer};

use crate::inputs::{Signed, body_of};
use crate::measure::{interleave, table};

/// A name, a provider, the status to expect, and a request with about `n` parts.
type Shape = (&'static str, &'static str, u16, fn(&Signer, usize) -> Signed);

const SHAPES: [Shape; 10] = [
    ("signatures in a header", "standard", 400, |signer, n| {
        let list = format!("v1,{}= ", "A".repeat(43)).repeat(n / 8);
        with_header(sign(signer, "{}"), "webhook-signature", &list)
    }),
    ("commas in a header", "stripe", 400, |signer, n| {
        with_header(sign(signer, "{}"), "stripe-signature", &format!("{}v1=0", ",".repeat(n * 6)))
    }),
    ("top-level keys, escaped", "stripe", 200, |signer, n| {
        sign(signer, &format!("{{{}}}", list(n, ",", |i| format!(r#""\u0069{i}":1"#))))
    }),
    ("nested arrays", "stripe", 200, |signer, n| {
        sign(signer, &format!("{}{}", "[".repeat(n * 8), "]".repeat(n * 8)))
    }),
    ("objects nested under the id's path", "pagerduty", 200, |signer, n| {
        sign(signer, &format!("{}1{}", r#"{"event":"#.repeat(n), "}".repeat(n)))
    }),
    ("items in a batch", "hubspot", 200, |signer, n| {
        sign(signer, &format!("[{}]", list(n, ",", |i| format!(r#"{{"eventId":{i}}}"#))))
    }),
    ("keys in a batch's item", "hubspot", 200, |signer, n| {
        sign(signer, &format!("[{{{}}}]", list(n, ",", |i| format!(r#""k{i}":1"#))))
    }),
    ("copies of a signed item", "adyen", 200, |signer, n| {
        let one = r#"{"notificationItems":[{"NotificationRequestItem":{"pspReference":"1"}}]}"#;
        let request = sign(signer, one);
        let mut body: serde_json::Value = serde_json::from_slice(&body_of(&request)).unwrap();
        body["notificationItems"] = vec![body["notificationItems"][0].clone(); n].into();
        request.map(|_| body.to_string().into())
    }),
    ("fields in a form", "twilio", 200, |signer, n| {
        sign(signer, &list(n, "&", |i| format!("f{}=1", n - i)))
    }),
    ("values of one field, forged", "twilio", 400, |signer, n| {
        sign(signer, "f=1").map(|_| list(n, "&", |i| format!("f={}", n - i)).into())
    }),
];

pub async fn run() {
    table(
        "Eight times the input, into an inbox in memory",
        "input | provider | ms | × the time of an eighth",
    );
    for (name, provider, status, make) in SHAPES {
        let signer = Signer::generate(provider.parse().unwrap()).unwrap();
        let requests = [1000, 8000].map(|n| make(&signer, n));
        let [small, large] = interleave(21, async |n| {
            let layer = WebhookLayer::new(signer.secrets().clone());
            let inbox = post_service(Inbox::new("bench", MemoryStore::new()));
            let app: Router = Router::new().route("/hook", inbox.route_layer(layer));
            let (request, started) = (requests[n].clone().map(Body::new), Instant::now());
            assert_eq!(app.oneshot(request).await.unwrap().status(), status, "{name}");
            started.elapsed().as_secs_f64() * 1e3
        })
        .await;
        println!("| {name} | `{provider}` | {large:.2} | {:.1} |", large / small);
    }
}

fn sign(signer: &Signer, body: &str) -> Signed {
    signer.sign("/hook", body).unwrap()
}

fn with_header(mut request: Signed, name: &'static str, value: &str) -> Signed {
    request.headers_mut().insert(name, value.parse().unwrap());
    request
}

fn list(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}
