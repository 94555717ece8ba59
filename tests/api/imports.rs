//! Imports in a process whose inbox differs from the one that receives deliveries.

use tower_webhook::inbox::{Import, InboxStore, Status};
use tower_webhook::secrets::{Tenant, UnverifiedRequest};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::{Signer, event};
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::rig::{Rig, succeed};
use crate::support::*;

crate::on_stores!([memory, sqlite, postgres]:
    an_import_needs_the_rules_of_the_receiver,
    an_import_needs_a_tenant_if_deliveries_have_one,
);

fn read_type(event: &VerifiedWebhook) -> Option<String> {
    event.event_type().map(Into::into)
}

async fn import_one(inbox: Inbox<impl InboxStore>, import: Import) -> Result<usize, String> {
    inbox.import([import]).await.map_err(|error| error.to_string())
}

async fn an_import_needs_the_rules_of_the_receiver(store: impl InboxStore) {
    let create_inbox = || Inbox::new("test", store.clone());
    let receiver = create_inbox().key(read_type).one_at_a_time(read_type).lane(read_type);
    let body = r#"{"type":"order-7"}"#;
    assert_eq!(send(&inbox_app(&receiver, layer()), delivery("1", body)).await.body, FIRST_TIME);

    for (inbox, rule) in [
        (create_inbox(), "`Inbox::key`"),
        (create_inbox().key(read_type), "`Inbox::one_at_a_time`"),
        (create_inbox().key(read_type).one_at_a_time(read_type), "`Inbox::lane`"),
    ] {
        let error = import_one(inbox, event(body).id("1")).await.unwrap_err();
        assert!(error.contains(rule), "{error}");
    }
    assert_eq!(import_one(receiver, event(body).id("1")).await, Ok(0));
    assert_eq!(count(&store, Status::Received).await, 1);
    assert_eq!(import_one(create_inbox(), event("{}").without_rules()).await, Ok(1));
}

async fn an_import_needs_a_tenant_if_deliveries_have_one(store: impl InboxStore) {
    let find_tenant =
        async |_: UnverifiedRequest| Ok::<_, std::io::Error>(Some(Tenant::new("acme", secrets())));
    let inbox = Inbox::new("test", store.clone());
    let app = inbox_app(&inbox, WebhookLayer::per_tenant(Provider::standard(), find_tenant));
    assert_eq!(send(&app, delivery("1", "{}")).await.body, FIRST_TIME);
    let error = import_one(inbox.clone(), event("{}").id("1")).await.unwrap_err();
    assert!(error.contains("has no tenant"), "{error}");
    assert_eq!(import_one(inbox, event("{}").id("1").tenant("acme")).await, Ok(0));
}

#[tokio::test]
async fn before_the_first_delivery_an_import_needs_the_rules_of_the_worker() {
    let store = MemoryStore::new();
    let inbox = Inbox::new("test", store.clone()).key(read_type);
    let _worker = start(Rig { inbox, ..Rig::new(&store) }.worker(succeed));
    eventually("the worker", async || store.endpoint("test").await.unwrap().retention).await;
    let error = import_one(Inbox::new("test", store), event("{}")).await.unwrap_err();
    assert!(error.contains("`Inbox::key`"), "{error}");
}

#[tokio::test]
async fn a_pubsub_import_needs_its_subscription() {
    let provider = Provider::pubsub("https://example.com/hook", "push@example.com").unwrap();
    let inbox = Inbox::new("test", MemoryStore::new());
    let import = Import::new(provider.clone(), "{}").id("1");
    let error = import_one(inbox.clone(), import.clone()).await.unwrap_err();
    assert!(error.contains("has no id scope"), "{error}");

    let signer = Signer::generate(provider).unwrap();
    let app = inbox_app(&inbox, WebhookLayer::new(signer.secrets().clone()));
    let body = r#"{"subscription":"projects/p/subscriptions/s","message":{"messageId":"1","data":"e30="}}"#;
    // The token does not cover the body.
    let request = signer.sign("/hook", "{}").unwrap().map(|_| http_body_util::Full::from(body));
    assert_eq!(send(&app, request).await.body, FIRST_TIME);
    assert_eq!(import_one(inbox, import.id_scope("projects/p/subscriptions/s")).await, Ok(0));
}
