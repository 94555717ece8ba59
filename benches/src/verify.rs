//! Verification alone.

use std::hint::black_box;
use std::time::SystemTime;

use axum::body::Body;
use hmac::Mac;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Delivery, verify};
use tower_webhook::{Provider, Secrets, WebhookLayer};

use crate::inputs::{SECRET, body_of, order, secrets, sign};
use crate::measure::{interleave, size, table, time, time_requests};
use crate::{floor, http};

pub async fn run() {
    table(
        "Verification alone",
        "body | ours, µs | × one bare HMAC | × hand-written | `standardwebhooks` takes | `webhook-verify` takes",
    );
    let (secrets, reference) = (secrets(), standardwebhooks::Webhook::new(SECRET).unwrap());
    let other = webhook_verify::Secret::new(SECRET.to_owned());
    for bytes in [200, 2 << 10, 20 << 10, 1 << 20] {
        let request = sign(&Signer::new(&secrets), &order(bytes));
        let (headers, body) = (request.headers(), &*body_of(&request));
        let [id, timestamp] =
            ["webhook-id", "webhook-timestamp"].map(|name| headers[name].as_bytes());
        let calls = (4 << 20) / (bytes + 1000);
        let [ours, bare, by_hand, reference, other] =
            interleave(41, async |contender| match contender {
                0 => time(calls, || {
                    let delivery = Delivery {
                        method: request.method(),
                        url: "",
                        headers,
                        body: black_box(body),
                    };
                    verify(delivery, &secrets, SystemTime::now()).unwrap();
                }),
                1 => time(calls, || {
                    _ = black_box(floor::mac(id, timestamp, black_box(body)).finalize())
                }),
                2 => time(calls, || _ = floor::verify(headers, black_box(body)).unwrap()),
                3 => time(calls, || reference.verify(black_box(body), headers).unwrap()),
                _ => time(calls, || {
                    let provider = webhook_verify::Provider::StandardWebhooks;
                    webhook_verify::verify(
                        provider,
                        headers,
                        black_box(body),
                        &other,
                        Default::default(),
                    )
                    .unwrap();
                }),
            })
            .await;
        println!(
            "| {} | {ours:.2} | {:.2} | {:.2} | {:.1}x | {:.2}x |",
            size(bytes),
            ours / bare,
            ours / by_hand,
            reference / ours,
            other / ours
        );
    }

    // These use public keys, or do not sign the raw body.
    let others = ["discord", "sendgrid", "twilio", "adyen", "mailgun", "mercadopago", "msgraph"];
    let mut ratios: Vec<(f64, Provider)> = Vec::new();
    for provider in Provider::presets().filter(|p| !others.contains(&p.name())) {
        let contenders = [Provider::standard(), provider.clone()].map(|provider| {
            let secrets: Secrets = Signer::generate(provider).unwrap().secrets().clone();
            (
                sign(&Signer::new(&secrets), &order(2048)),
                http::verify_only(WebhookLayer::new(secrets)),
            )
        });
        let [standard, preset] = interleave(15, async |n| {
            time_requests(&contenders[n].1, 1000, |_| contenders[n].0.clone().map(Body::new)).await
        })
        .await;
        ratios.push((preset / standard, provider));
    }
    ratios.sort_by(|a, b| b.0.total_cmp(&a.0));
    let slowest: Vec<String> =
        ratios[..3].iter().map(|(ratio, name)| format!("`{name}` {ratio:.2}x")).collect();
    println!(
        "\nThe slowest HMAC presets through the layer at 2 KiB, against `standard`: {}.",
        slowest.join(", ")
    );
}
