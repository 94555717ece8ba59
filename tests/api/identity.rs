//! Which deliveries are the same event.

use std::time::Duration;

use axum::Router;
use axum::routing::post;
use sha2::{Digest, Sha256};
use tower_webhook::dedup::{DedupStore, Mark};
use tower_webhook::inbox::store::Origin;
use tower_webhook::inbox::{InboxStore, Status, StoredEvent};
use tower_webhook::provider::{Encoding, ProviderBuilder, Source};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::verify::EventKey;
use tower_webhook::{DedupLayer, Inbox, Provider, WebhookLayer};

use crate::support::*;

/// How many events these deliveries are, to an inbox and to a dedup layer alike.
async fn events<S: InboxStore + DedupStore>(
    store: S,
    signer: &Signer,
    requests: &[Signed],
) -> usize {
    let (layer, runs) = (WebhookLayer::new(signer.secrets().clone()), Seen::new());
    let record = runs.clone();
    let handler = post(move || async move { _ = record.push(()) });
    let dedup = handler.route_layer((layer.clone(), DedupLayer::new("test", store.clone())));
    let before = count(&store, Status::Received).await;
    for app in
        [Router::new().route("/hook", dedup), inbox_app(&Inbox::new("test", store.clone()), layer)]
    {
        for request in requests {
            assert!(send(&app, request.clone()).await.status < 300);
        }
    }
    assert_eq!(count(&store, Status::Received).await - before, runs.count() as u64);
    runs.count()
}

fn github(signer: &Signer, installation: u8) -> Signed {
    let body = format!(r#"{{"installation":{{"id":{installation}}}}}"#);
    signer.clone().id("g1").sign("/hook", body).unwrap()
}

#[tokio::test]
async fn apps_that_share_an_id_are_told_apart() {
    let signer = Signer::generate(Provider::github()).unwrap();
    let plain_hook = signer.clone().id("g1").sign("/hook", "{}").unwrap();
    let requests = [10, 20, 10, 20].map(|installation| github(&signer, installation));
    let requests =
        [std::slice::from_ref(&plain_hook), &requests, std::slice::from_ref(&plain_hook)];
    assert_eq!(events(MemoryStore::new(), &signer, &requests.concat()).await, 3);

    let signer = Signer::generate(Provider::slack()).unwrap();
    let event = |app| signer.sign("/hook", format!(r#"{{"event_id":"Ev1","api_app_id":"{app}"}}"#));
    let requests = ["A0", "A1", "A0", "A1"].map(|app| event(app).unwrap());
    assert_eq!(events(MemoryStore::new(), &signer, &requests).await, 2);
}

crate::on_stores!([memory, sqlite, postgres]: a_key_of_format_1_still_catches_its_repeat);

async fn a_key_of_format_1_still_catches_its_repeat(store: impl InboxStore + DedupStore) {
    // The recipe in docs/stores.md, for the endpoint `test` and the id `g1`.
    let parts = b"\x04\0\0\0test\xff\xff\xff\xff\x02\0\0\0g1\xff\xff\xff\xff";
    let key = EventKey::from_bytes(Sha256::digest(parts)[..16].try_into().unwrap());
    let signer = Signer::generate(Provider::github()).unwrap();
    let old = StoredEvent {
        key,
        former_key: None,
        endpoint: "test".into(),
        tenant: None,
        provider: "github".into(),
        id: "g1".into(),
        business_key: None,
        event_type: None,
        order_key: None,
        origin: Origin::Delivery,
        lane: String::new(),
        signed_at: None,
        headers: String::new(),
        body: body_of(&github(&signer, 10)),
    };
    store.insert(&[old], None).await.unwrap();
    store
        .mark(Mark { key, token: 1, done: true, lifetime: Duration::from_secs(600) })
        .await
        .unwrap();
    assert_eq!(events(store, &signer, &[github(&signer, 10), github(&signer, 10)]).await, 0);
}

#[tokio::test]
async fn a_hash_identifies_only_a_body_with_an_id_or_a_time() {
    let acme = |choose: fn(ProviderBuilder) -> ProviderBuilder| {
        let builder = Provider::builder("acme").signature(Source::header("x-acme"), Encoding::Hex);
        choose(builder).build().unwrap()
    };
    for (provider, body, expected) in [
        (Provider::sentry(), r#"{"action":"resolved","data":{"issue":{"id":"7"}}}"#, 2),
        (
            Provider::meta(),
            r#"{"entry":[{"changes":[{"value":{"errors":[{"code":130429}]}}]}]}"#,
            2,
        ),
        (Provider::meta(), r#"{"entry":[{"id":"1","time":1700000000}]}"#, 1),
        (
            Provider::meta(),
            r#"{"entry":[{"changes":[{"value":{"statuses":[{"timestamp":"1"}]}}]}]}"#,
            1,
        ),
        (Provider::slack(), "payload=%7B%22type%22%3A%22block_suggestion%22%7D", 2),
        (Provider::slack(), "payload=%7B%22trigger_id%22%3A%221.2%22%7D", 1),
        (Provider::slack(), "command=%2Fdeploy&trigger_id=1.2", 1),
        (Provider::twilio(), "CallSid=CA1&Digits=1", 2),
        (Provider::hubspot(), r#"{"objectId":1}"#, 2),
        (Provider::stripe(), r#"{"type":"no id"}"#, 2),
        (Provider::zoom(), r#"{"event":"meeting.started","event_ts":1}"#, 1),
        (acme(ProviderBuilder::hash_as_id), "{}", 1),
        (acme(ProviderBuilder::no_id), "{}", 2),
    ] {
        let signer = Signer::generate(provider).unwrap();
        let mut request = signer.sign("/hook", body).unwrap();
        request.headers_mut().remove("i-twilio-idempotency-token");
        let found = events(MemoryStore::new(), &signer, &[request.clone(), request]).await;
        assert_eq!(found, expected, "{body}");
    }
}

#[tokio::test]
async fn twilio_event_streams_are_batches() {
    let (signer, store) = (Signer::generate(Provider::twilio()).unwrap(), MemoryStore::new());
    let layer = WebhookLayer::new(signer.secrets().clone()).event_types(["t"]);
    let app = inbox_app(&Inbox::new("test", store.clone()), layer);
    for body in
        [r#"[{"id":"EZ1","type":"t"}]"#, r#"[{"id":"EZ1","type":"t"},{"id":"EZ2","type":"t"}]"#]
    {
        assert_eq!(send(&app, signer.sign("/hook", body).unwrap()).await.status, 200);
    }
    assert_eq!(count(&store, Status::Received).await, 2);
    assert_eq!(find(&store, "EZ2").await.unwrap().event_type.as_deref(), Some("t"));

    // Outside a batch, `id` may name anything.
    let requests = [(); 2].map(|()| signer.sign("/hook", r#"{"id":"resource"}"#).unwrap());
    assert_eq!(events(MemoryStore::new(), &signer, &requests).await, 2);
}
