//! Probes, and events that do not come through the layer.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;
use tower_webhook::inbox::{Import, ImportError, InboxStore, Status};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Delivery, verify};
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::flaky::{Fault, Flaky};
use crate::support::rig::{Rig, take};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_stall_is_not_a_backlog_and_neither_affects_readiness() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    let stalled_after_a_while = async || {
        sleep(Duration::from_secs(100)).await;
        rig.inbox.check_ready().await.unwrap();
        rig.inbox.is_stalled(Duration::from_secs(60)).await.unwrap()
    };
    assert!(!stalled_after_a_while().await, "there is nothing to do");
    for n in 0..100 {
        rig.deliver(&n.to_string()).await;
    }
    assert!(stalled_after_a_while().await, "no worker runs");
    let slow = start(rig.worker(|_, _| take(20)).concurrency(1));
    assert!(!stalled_after_a_while().await, "the backlog moves");
    slow.stop().await;
    let _hung = start(rig.worker(|_, _| take(3600)));
    assert!(stalled_after_a_while().await, "every handler hangs");

    for fault in [Fault::Down, Fault::Hangs] {
        store.set(fault);
        rig.inbox.check_ready().await.unwrap_err();
    }
}

crate::on_stores!([memory, sqlite, postgres]: imports_and_deliveries_count_as_one);

async fn imports_and_deliveries_count_as_one(store: impl InboxStore) {
    let inbox = Inbox::new("test", store.clone());
    inbox.check_ready().await.unwrap();
    for provider in [Provider::stripe(), Provider::slack(), Provider::github()] {
        let signer = Signer::generate(provider.clone()).unwrap();
        let app = inbox_app(&inbox, WebhookLayer::new(signer.secrets().clone()));
        let [first, second] = ["1", "2"].map(|n| {
            let id = format!("{provider}-{n}");
            let request =
                signer.clone().id(&id).sign("/hook", r#"{"installation":{"id":7}}"#).unwrap();
            let import = Import::new(provider.clone(), body_of(&request));
            (request, if provider.name() == "github" { import.id(id) } else { import })
        });
        assert_eq!(send(&app, first.0).await.body, FIRST_TIME);
        assert_eq!(inbox.import([first.1, second.1]).await.unwrap(), 1);
        assert_eq!(send(&app, second.0).await.body, DUPLICATE);
    }
    for (id, arrival) in [("stripe-1", "verified and stored"), ("stripe-2", "imported")] {
        let detail = store.detail(find(&store, id).await.unwrap().number).await.unwrap().unwrap();
        assert_eq!(detail.timeline()[0].what, arrival);
    }

    let stripe = |json: &'static str| Import::new(Provider::stripe(), json);
    let no_id = inbox.import([stripe(r#"{"id":"fine"}"#), stripe("{}")]).await;
    assert!(matches!(no_id, Err(ImportError::NoId { position: 2 })));
    assert!(matches!(inbox.import([stripe("[]")]).await, Err(ImportError::NotJson { .. })));
    assert_eq!(count(&store, Status::Received).await, 6, "a bad event imports nothing");
}

#[tokio::test]
async fn an_import_can_carry_the_header_that_the_key_is_read_from() {
    let by_header =
        |event: &VerifiedWebhook| Some(event.headers().get("x-order")?.to_str().ok()?.into());
    let inbox = Inbox::new("test", MemoryStore::new()).key(by_header);
    send(&inbox_app(&inbox, layer()), with_header(delivery("1", "{}"), "x-order", "7")).await;
    let import = Import::new(Provider::standard(), "{}").id("1");
    let import = import.header("x-order".parse().unwrap(), 7.into());
    assert_eq!(inbox.import([import]).await.unwrap(), 0);
}

#[tokio::test]
async fn the_result_of_plain_verification_goes_into_an_inbox() {
    let (inbox, request, secrets) =
        (Inbox::new("test", MemoryStore::new()), delivery("1", "{}"), secrets());
    let delivery =
        Delivery { method: request.method(), url: "", headers: request.headers(), body: b"{}" };
    let webhook = verify(delivery, &secrets, SystemTime::now()).unwrap().to_webhook();
    assert!(inbox.accept(webhook.clone()).await.unwrap() && !inbox.accept(webhook).await.unwrap());
    assert_eq!(send(&inbox_app(&inbox, layer()), request).await.body, DUPLICATE);
}
