//! Accepting.

use std::time::Duration;

use futures_util::future::join_all;
use tower_webhook::inbox::{Filter, InboxQuery, InboxStore, Status};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::flaky::{Fault, Flaky};
use crate::support::*;

crate::on_stores!([memory, sqlite, postgres]:
    an_event_is_stored_byte_for_byte_before_the_answer,
    copies_are_stored_once_across_replicas,
    odd_ids_and_types_are_stored,
    a_lost_answer_leads_to_a_duplicate,
);

async fn an_event_is_stored_byte_for_byte_before_the_answer(store: impl InboxStore) {
    let inbox = Inbox::new("test", store.clone()).keep_header("x-wanted".parse().unwrap());
    let body = "{\"z\":\"\\u001F\\/\\u0000\",  \"a\":1.50,\"type\":\"t\"}\r\n";
    let signer = signer().id("1").header("authorization", "Basic x").header("x-wanted", "yes");
    let reply = send(&inbox_app(&inbox, layer()), signer.sign("/hook", body).unwrap()).await;
    assert_eq!(reply.answer(), (200, FIRST_TIME));

    let summary = find(&store, "1").await.unwrap();
    assert_eq!((summary.status, summary.event_type.as_deref()), (Status::Received, Some("t")));
    let event = store.detail(summary.number).await.unwrap().unwrap().event;
    assert_eq!(event.body, body);
    let mut names: Vec<&str> =
        event.headers.lines().map(|line| line.split_once(':').unwrap().0).collect();
    names.sort_unstable();
    assert_eq!(names, ["content-type", "webhook-id", "webhook-timestamp", "x-wanted"]);
}

async fn copies_are_stored_once_across_replicas(store: impl InboxStore) {
    let replica = |endpoint| inbox_app(&Inbox::new(endpoint, store.clone()), layer());
    let replicas = [replica("a"), replica("a")];
    let replies = join_all((0..20).map(|n| send(&replicas[n % 2], delivery("d1", "{}")))).await;
    let count = |body| replies.iter().filter(|reply| reply.answer() == (200, body)).count();
    assert_eq!((count(FIRST_TIME), count(DUPLICATE)), (1, 19));
    assert_eq!(send(&replica("b"), delivery("d1", "{}")).await.answer(), (200, FIRST_TIME));
}

async fn odd_ids_and_types_are_stored(store: impl InboxStore) {
    let stripe = Signer::generate(Provider::stripe()).unwrap();
    let app =
        inbox_app(&Inbox::new("test", store.clone()), WebhookLayer::new(stripe.secrets().clone()));
    let long: String = std::iter::repeat_with(fastrand::alphanumeric).take(100_000).collect();
    for id in ["a\0b", "a\u{fffd}b", "'; DROP TABLE webhook_events; --", &long] {
        let request = stripe.clone().id(id).event_type(id).sign("/hook", "{}").unwrap();
        assert_eq!(send(&app, request.clone()).await.answer(), (200, FIRST_TIME));
        assert_eq!(send(&app, request).await.answer(), (200, DUPLICATE));
    }
    assert_eq!(find(&store, &long).await.unwrap().event_type.unwrap(), long[..256]);
}

async fn a_lost_answer_leads_to_a_duplicate(store: impl InboxStore) {
    let store = Flaky::new(store);
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    store.set(Fault::LosesAnswers);
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 503);
    store.set(Fault::None);
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
    assert_eq!(count(&store, Status::Received).await, 1);
}

#[tokio::test]
async fn what_is_not_json_is_not_stored() {
    let store = MemoryStore::new();
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    let bodies: [&[u8]; 5] = [b"", b"nope", b"{\"a\":", b"{\"a\":\"\xff\"}", b"<xml/>"];
    for body in bodies {
        assert_eq!(
            send(&app, delivery("1", body)).await.answer(),
            (400, r#"{"error":"Body is not valid JSON"}"#)
        );
    }
    assert!(store.list(&Filter::default()).await.unwrap().is_empty());

    let shopify =
        Signer::generate(Provider::shopify()).unwrap().header("content-type", "application/xml");
    let app = inbox_app(&Inbox::new("test", store), WebhookLayer::new(shopify.secrets().clone()));
    assert_eq!(send(&app, shopify.sign("/hook", "<order/>").unwrap()).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_acknowledges_nothing_and_recovers() {
    let store = Flaky::new(MemoryStore::new());
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    for fault in [Fault::Down, Fault::Panics, Fault::Hangs] {
        store.set(fault);
        let asked = tokio::time::Instant::now();
        for reply in join_all(["1", "2", "3"].map(|id| send(&app, delivery(id, "{}")))).await {
            assert_eq!(
                (reply.refusal(), reply.headers.contains_key("retry-after")),
                ((503, "store-failed"), true)
            );
        }
        assert!(asked.elapsed() < Duration::from_secs(5));
    }
    store.set(Fault::None);
    tokio::time::sleep(Duration::from_secs(15)).await;
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, FIRST_TIME));
}

#[tokio::test]
async fn it_mounts_as_a_handler_too() {
    let store = MemoryStore::new();
    let route = axum::routing::post(Inbox::new("test", store.clone())).route_layer(layer());
    let app = axum::Router::new().route("/hook", route);
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, FIRST_TIME));
    assert_eq!(count(&store, Status::Received).await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_event_is_stored_though_its_sender_hangs_up() {
    let store = Flaky::new(MemoryStore::new());
    store.set(Fault::Slow);
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    for id in ["committing", "queued"] {
        tokio::time::timeout(ms(1), send(&app, delivery(id, "{}"))).await.unwrap_err();
    }
    settled(&store, "queued", Status::Received).await;
}

#[tokio::test]
async fn a_business_key_replaces_the_id() {
    let store = MemoryStore::new();
    let inbox = Inbox::new("test", store.clone())
        .key(|webhook: &VerifiedWebhook| webhook.event_type().map(Into::into));
    let app = inbox_app(&inbox, layer());
    assert_eq!(send(&app, delivery("1", r#"{"type":"k"}"#)).await.body, FIRST_TIME);
    assert_eq!(send(&app, delivery("2", r#"{"type":"k"}"#)).await.body, DUPLICATE);
    assert_eq!(find(&store, "k").await.unwrap().id, "1");
}
