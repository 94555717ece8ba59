//! Properties that every preset has.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tower_webhook::inbox::Status;
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Delivery, verify};
use tower_webhook::{Inbox, Provider, Secrets, WebhookLayer};

use crate::batches::adyen;
use crate::support::*;

fn verifies(request: &Signed, secrets: &Secrets, now: SystemTime) -> bool {
    let (url, body) = (request.uri().to_string(), body_of(request));
    verify(
        Delivery { method: request.method(), url: &url, headers: request.headers(), body: &body },
        secrets,
        now,
    )
    .is_ok()
}

/// The range of each value in `body` that a provider signs. Most sign all of it.
fn signed_bytes(provider: &str, body: &[u8]) -> Vec<usize> {
    let text = str::from_utf8(body).unwrap();
    let keys: &[&str] = match provider {
        "adyen" => &["pspReference", "merchantReference", "eventCode", "success", "currency"],
        "mailgun" => &["timestamp", "token"],
        "chargebee" | "postmark" | "revenuecat" | "telegram" | "msgraph" | "mercadopago" => &[],
        _ => return (0..body.len()).collect(),
    };
    let value = |key: &&str| {
        let start = text.find(&format!("\"{key}\":\"")).unwrap() + key.len() + 4;
        start..start + text[start..].find('"').unwrap()
    };
    keys.iter().flat_map(value).collect()
}

/// The headers, other than the signature, that a provider signs.
fn signed_headers(provider: &str) -> &'static [&'static str] {
    match provider {
        "standard" | "polar" | "gitlab" => &["webhook-id", "webhook-timestamp"],
        "twitch" => &["twitch-eventsub-message-id", "twitch-eventsub-message-timestamp"],
        "slack" => &["x-slack-request-timestamp"],
        "discord" => &["x-signature-timestamp"],
        "sendgrid" => &["x-twilio-email-event-webhook-timestamp"],
        "zoom" => &["x-zm-request-timestamp"],
        "hubspot" => &["x-hubspot-request-timestamp"],
        "airwallex" => &["x-timestamp"],
        "revolut" => &["revolut-request-timestamp"],
        "zendesk" => &["x-zendesk-webhook-signature-timestamp"],
        "mux" => &["mux-signature"],
        "workos" => &["workos-signature"],
        "mercadopago" => &["x-signature"],
        "qstash" => &["upstash-signature"],
        "stripe" => &["stripe-signature"],
        "paddle" => &["paddle-signature"],
        _ => &[],
    }
}

#[test]
fn what_is_signed_verifies_and_any_change_to_it_does_not() {
    let mut random = fastrand::Rng::with_seed(27);
    for provider in Provider::presets() {
        let name = provider.name();
        for round in 0..3 {
            let now = unix(random.u64(1_000_000_000..4_000_000_000));
            let mut word =
                || -> String { (0..random.usize(1..9)).map(|_| random.alphanumeric()).collect() };
            let body = match name {
                "adyen" => adyen(&[json!({
                    "pspReference": word(), "merchantReference": word(), "eventCode": word(),
                    "success": "true", "amount": { "currency": word(), "value": 1 },
                })]),
                "msgraph" => json!({ "value": [{ word(): word() }] }).to_string(),
                "twilio" | "github" | "slack" if round == 0 => format!("A={}&B={}", word(), word()),
                _ => json!({ word(): word(), "t": "ñ雪\n" }).to_string(),
            };
            let signer = Signer::generate(provider.clone()).unwrap().at(now);
            let request = signer.sign(&format!("https://example.com/{}", word()), body).unwrap();
            let passes = |request: &Signed| verifies(request, signer.secrets(), now);
            assert!(passes(&request), "{name}");
            assert!(
                !verifies(&request, Signer::generate(provider.clone()).unwrap().secrets(), now),
                "{name}"
            );

            let body = body_of(&request);
            for place in signed_bytes(name, &body) {
                let mut changed = body.to_vec();
                changed[place] ^= 1 << random.u8(0..8);
                assert!(
                    !passes(&request.clone().map(|_| changed.into())),
                    "{name}: byte {place} of {body:?}"
                );
            }
            for header in signed_headers(name) {
                let value = request.headers()[*header].as_bytes();
                for place in 0..value.len() {
                    let mut changed = value.to_vec();
                    changed[place] ^= 1;
                    assert!(
                        !passes(&with_header(
                            request.clone(),
                            header,
                            str::from_utf8(&changed).unwrap()
                        )),
                        "{name}: {header}"
                    );
                }
            }
            let mut moved = request.clone();
            *moved.uri_mut() =
                request.uri().to_string().replace("example", "exanple").parse().unwrap();
            assert_eq!(
                !passes(&moved),
                ["twilio", "square", "hubspot", "qstash"].contains(&name),
                "{name}"
            );
        }
    }
}

/// Event `n` as its provider sends it on its `attempt`th try. Where there is an id, the bodies of
/// different events differ only by it, or not at all.
fn attempt(signer: &Signer, n: u32, attempt: u32, now: SystemTime) -> Signed {
    let (signer, id) = (signer.clone().at(now), format!("event-{n}"));
    let (signer, body) = match signer.secrets().provider().name() {
        "hubspot" => (
            signer,
            json!([{ "eventId": 7, "attemptNumber": attempt, "propertyName": id }]).to_string(),
        ),
        "sendgrid" => {
            (signer, Value::from(vec![json!({ "sg_event_id": id }); attempt as usize]).to_string())
        }
        "adyen" => {
            let item = json!({ "pspReference": "P", "eventCode": "AUTHORISATION", "success": (n == 1).to_string(), "eventDate": attempt });
            (signer, adyen(&[item]))
        }
        "zoom" | "meta" | "lemonsqueezy" | "discord" => {
            (signer, json!({ "event": { "time": n } }).to_string())
        }
        "paystack" | "postmark" | "revolut" | "netlify" | "vonage" => {
            (signer, json!({ "timestamp": n }).to_string())
        }
        "docusign" => {
            (signer, json!({ "generatedDateTime": n, "retryCount": attempt }).to_string())
        }
        "xero" => {
            (signer, json!({ "events": [{ "eventDateUtc": n }], "entropy": attempt }).to_string())
        }
        "gocardless" | "line" => {
            (signer.id(id), json!({ "events": [{ "attempt": attempt }] }).to_string())
        }
        "msgraph" => {
            (signer, json!({ "value": [{ "resourceData": { "@odata.etag": n } }] }).to_string())
        }
        "twilio" => (signer.id(id), "MessageSid=SM1".to_owned()),
        _ => (signer.id(id), json!({ "attempt": attempt }).to_string()),
    };
    signer.sign("/hook", body).unwrap()
}

#[tokio::test]
async fn a_retry_is_a_duplicate_and_different_events_are_not() {
    // Nothing tells these providers' retries from their new events.
    for provider in Provider::presets()
        .filter(|provider| !["sentry", "dropbox", "woocommerce"].contains(&provider.name()))
    {
        let (signer, store) = (Signer::generate(provider.clone()).unwrap(), MemoryStore::new());
        let inbox = Inbox::new("test", store.clone());
        for (event, tries, stored) in [(1, 1, 1), (1, 2, 1), (2, 1, 2), (2, 2, 2), (1, 3, 2)] {
            let now = unix(1_800_000_000) + Duration::from_secs(3600) * tries;
            let app =
                inbox_app(&inbox, WebhookLayer::new(signer.secrets().clone()).clock(move || now));
            let reply = send(&app, attempt(&signer, event, tries, now)).await;
            assert!(reply.status < 300, "{provider}: {reply:?}");
            assert_eq!(
                count(&store, Status::Received).await,
                stored,
                "{provider}: event {event}, try {tries}"
            );
        }
    }
}

#[tokio::test]
async fn a_twilio_message_id_is_not_a_delivery_id() {
    let (signer, store) = (Signer::generate(Provider::twilio()).unwrap(), MemoryStore::new());
    let app =
        inbox_app(&Inbox::new("test", store.clone()), WebhookLayer::new(signer.secrets().clone()));
    for (target, status, stored) in [
        ("/hook", "sent", 1),
        ("/hook", "delivered", 2),
        ("/hook", "delivered", 2),
        ("/hook?x", "sent", 3),
    ] {
        let mut request =
            signer.sign(target, format!("MessageSid=SM1&MessageStatus={status}")).unwrap();
        request.headers_mut().remove("i-twilio-idempotency-token");
        send(&app, request).await;
        assert_eq!(count(&store, Status::Received).await, stored);
    }
}

#[tokio::test]
async fn the_secret_picks_the_algorithm() {
    let layer = |provider: Provider, secret: &str| {
        recording(WebhookLayer::new(Secrets::new(provider, [secret]).unwrap())).0
    };
    let token =
        Signer::new(&Secrets::new(Provider::gitlab(), ["plain"]).unwrap()).sign("/", "{}").unwrap();
    assert_eq!(send(&layer(Provider::gitlab(), "plain"), token.clone()).await.status, 200);
    let mixed_up = with_header(token, "x-gitlab-token", SECRET);
    let refusal = send(&layer(Provider::gitlab(), SECRET), mixed_up).await.rejection.unwrap();
    assert!(refusal.to_string().contains(r#"not the "Secret token""#), "{refusal}");

    // Anyone knows a public key, so it must never serve as an HMAC's.
    let public = crate::vectors::Vector::all()
        .into_iter()
        .find(|vector| vector.secret.starts_with("whpk_"))
        .unwrap()
        .secret;
    let forger = Signer::new(
        &Secrets::new(Provider::standard(), [public.replace("whpk_", "whsec_")]).unwrap(),
    );
    assert_eq!(
        send(&layer(Provider::standard(), &public), forger.sign("/", "{}").unwrap()).await.status,
        400
    );
}

#[tokio::test]
async fn linear_reads_the_top_level_timestamp() {
    let signer = Signer::generate(Provider::linear()).unwrap();
    let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()).clock(|| unix(30_000)));
    for body in [r#"{"data":{"webhookTimestamp":30000000}}"#, r#"{"webhookTimestamp" : 0}"#, "{}"] {
        for (seconds, status) in [(29_935, 200), (26_400, 200), (4800, 200), (1199, 400)] {
            assert_eq!(
                send(&app, signer.clone().at(unix(seconds)).sign("/", body).unwrap()).await.status,
                status,
                "{body}"
            );
        }
    }
}

#[tokio::test]
async fn digits_cannot_move_from_mailguns_timestamp_to_its_token() {
    let signer = Signer::generate(Provider::mailgun()).unwrap().id("token").at(unix(1_700_000_009));
    let (app, request) =
        (recording(WebhookLayer::new(signer.secrets().clone())).0, signer.sign("/", "{}").unwrap());
    let shifted = str::from_utf8(&body_of(&request))
        .unwrap()
        .replace("1700000009", "170000000")
        .replace(r#":"token""#, r#":"9token""#);
    assert_eq!(send(&app, request.clone()).await.status, 200);
    assert_eq!(send(&app, request.map(|_| shifted)).await.refusal(), (400, "malformed"));
}

#[tokio::test]
async fn the_unsigned_content_type_does_not_change_an_id() {
    let signer = Signer::generate(Provider::slack()).unwrap();
    let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
    let request = signer.sign("/", "command=%2Fpay&trigger_id=1.2").unwrap();
    send(&app, request.clone()).await;
    send(&app, with_header(request, "content-type", "application/json")).await;
    assert_eq!(seen.all()[0].id(), seen.all()[1].id());
}

fn public_key_vector() -> crate::vectors::Vector {
    let mut vectors = crate::vectors::Vector::all().into_iter();
    vectors.find(|vector| vector.secret.starts_with("whpk_")).unwrap()
}

#[tokio::test]
async fn only_eight_signatures_are_tried_with_a_public_key() {
    let vector = public_key_vector();
    let (now, request) = (unix(vector.now), vector.request());
    let (app, _) = recording(WebhookLayer::new(vector.secrets()).clock(move || now));
    for (wrong, status) in [(7, 200), (8, 400)] {
        let list =
            "v1a,AAAA ".repeat(wrong) + request.headers()["webhook-signature"].to_str().unwrap();
        assert_eq!(
            send(&app, with_header(request.clone(), "webhook-signature", &list)).await.status,
            status
        );
    }
}

#[tokio::test]
async fn of_several_schemes_the_one_that_got_furthest_gives_the_cause() {
    let vector = public_key_vector();
    // The request has no signature for the first secret's scheme.
    let secrets = Secrets::new(Provider::standard(), [SECRET, &vector.secret]).unwrap();
    for (late, cause) in [(0, "no-match"), (301, "clock-skew")] {
        let now = unix(vector.now + late);
        let (app, _) = recording(WebhookLayer::new(secrets.clone()).clock(move || now));
        let changed: Signed = vector.request().map(|_| "{}".into());
        assert_eq!(send(&app, changed).await.refusal(), (400, cause));
    }
}

#[test]
fn the_signer_refuses_a_form_whose_json_would_hide_its_signature() {
    let signer = Signer::generate(Provider::mailgun()).unwrap();
    signer.sign("/", r#"payload={"a":1}"#).unwrap();
    signer.sign("/", r#"payload={"signature":{"timestamp":"1"}}"#).unwrap_err();
}
