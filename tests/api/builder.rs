use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use http::{Request, StatusCode};
use tower_webhook::inbox::Status;
use tower_webhook::provider::{Encoding, Hash, ProviderBuilder, Source, TimeFormat};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, Provider, Secrets, WebhookLayer};

use crate::support::*;

fn acme() -> ProviderBuilder {
    Provider::builder("acme").signature(Source::header("X-Acme").prefix("sha512="), Encoding::Hex)
}

#[tokio::test]
async fn a_described_provider_verifies_signs_and_answers() {
    let provider = acme()
        .hash(Hash::Sha512)
        .encoded_key("key_", Encoding::Hex)
        .timestamp(Source::header("X-Time"), TimeFormat::Rfc3339)
        .tolerance(Duration::from_secs(10))
        .signs("{method} {timestamp}\n{body}")
        .batch("/a~1b")
        .id(Source::json("/meta/id"))
        .event_type(Source::query("kind"))
        .refuse_with_401()
        .answer(StatusCode::ACCEPTED, "text/plain", "thanks");
    let secrets = Secrets::new(provider.build().unwrap(), ["key_6B6579"]).unwrap();
    let store = MemoryStore::new();
    let app = inbox_app(
        &Inbox::new("acme", store.clone()),
        WebhookLayer::new(secrets.clone()).clock(|| unix(5)),
    );

    let (time, body) =
        ("1970-01-01T01:00:00+01:00", r#"{"a/b":[{"meta":{"id":1}},{"meta":{"id":2}}]}"#);
    let mac = Hmac::<sha2::Sha512>::new_from_slice(b"key")
        .unwrap()
        .chain_update(format!("POST {time}\n{body}"));
    let by_hand =
        Request::post("/hook").header("content-type", "application/json").header("x-time", time);
    let by_hand = by_hand
        .header("x-acme", format!("sha512={}", const_hex::encode(mac.finalize().into_bytes())));
    assert_eq!(send(&app, by_hand.body(body.to_owned()).unwrap()).await.answer(), (202, "thanks"));
    assert_eq!(settled(&store, "2", Status::Received).await.event_type, None);

    let signer = Signer::new(&secrets).id("3").event_type("ping");
    assert_eq!(
        send(&app, signer.clone().at(unix(15)).sign("/hook", r#"{"a/b":[{}]}"#).unwrap())
            .await
            .status,
        202
    );
    assert_eq!(settled(&store, "3", Status::Received).await.event_type.as_deref(), Some("ping"));
    assert_eq!(
        send(&app, signer.at(unix(16)).sign("/hook", body).unwrap()).await.refusal(),
        (401, "clock-skew")
    );
}

#[test]
fn an_unsafe_or_incomplete_description_is_refused() {
    let timed = || acme().timestamp(Source::header("x-time"), TimeFormat::Seconds);
    for (builder, said) in [
        (Provider::builder("acme"), ".signature("),
        (timed().signs("{timestamp}"), "must include `{body}`"),
        (timed(), "unsigned timestamp"),
        (acme(), "say what identifies an event"),
        (acme().signs("{id}.{body}"), "needs `.id("),
        (acme().signs("{ts}.{body}"), "unknown placeholder"),
        (acme().signs("{body"), "unclosed"),
        (acme().id(Source::header("no spaces")), "not a header name"),
        (acme().id(Source::json("id")), "must start with `/`"),
        (acme().batch("").id(Source::header("x-id")), "in each item"),
        (acme().batch("events"), "not a JSON pointer"),
        (acme().answer(StatusCode::GONE, "text/plain", ""), "2xx"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(said), "{message}");
    }
}

#[test]
fn presets_are_found_by_name() {
    assert_eq!(Provider::presets().count(), 55);
    for preset in Provider::presets() {
        assert_eq!(
            format!(" {}\n", preset.name().to_uppercase()).parse::<Provider>().unwrap().name(),
            preset.name()
        );
    }
    assert_eq!("Lemon Squeezy".parse::<Provider>().unwrap().name(), "lemonsqueezy");
    assert!("stipe".parse::<Provider>().unwrap_err().to_string().contains("stripe"));
}
