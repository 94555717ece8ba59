//! One group of events does not hold up another.

use serde_json::json;
use tower_webhook::inbox::{Attempt, Failure, InboxStore, Status};
use tower_webhook::store::{MemoryStore, PostgresStore};
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::*;

async fn fill<S: InboxStore>(inbox: &Inbox<S>, tenant: &str, events: usize) {
    let events = (0..events).map(|n| event("{}").tenant(tenant).id(format!("{tenant}-{n}")));
    inbox.import(events).await.unwrap();
}

crate::on_stores!([memory, sqlite, postgres]: tenants_take_turns, a_lane_goes_on_while_all_handlers_hang);

async fn tenants_take_turns(store: impl InboxStore) {
    let (inbox, order) = (Inbox::new("test", store), Seen::new());
    for (tenant, events) in [("a", 1000), ("b", 2), ("c", 1)] {
        fill(&inbox, tenant, events).await;
    }
    let record = async |event: VerifiedWebhook, _, order: Seen<String>| {
        anyhow::Ok(_ = order.push(event.id().to_owned()))
    };
    let _worker = start(inbox.handlers(order.clone()).on("*", record).worker().concurrency(1));
    order.reaches(7).await;
    assert_eq!(order.all()[..7], ["a-0", "b-0", "c-0", "a-1", "b-1", "a-2", "a-3"]);
}

async fn a_lane_goes_on_while_all_handlers_hang<S: InboxStore>(store: S) {
    let (inbox, hung) = (Inbox::new("test", store.clone()), Seen::new());
    fill(&inbox, "hangs", 1000).await;
    let handler = async |event: VerifiedWebhook, mut attempt: Attempt<S>, hung: Seen<()>| {
        let hangs = event.tenant() == Some("hangs");
        if hangs {
            hung.push(());
        }
        // On SQLite, a transaction that hangs holds the only write lock.
        if !hangs || std::any::type_name::<S>() == std::any::type_name::<PostgresStore>() {
            attempt.transaction().await?;
        }
        if hangs { std::future::pending().await } else { Ok::<_, Failure>(()) }
    };
    let _worker = start(inbox.handlers(hung.clone()).on("*", handler).worker());
    hung.reaches(32).await;
    fill(&inbox, "other", 50).await;
    tokio::time::timeout(ms(20_000), all_processed(&store, 50)).await.unwrap();
    assert_eq!(hung.count(), 32, "a lane that has handlers running gets no spare slot");
}

#[tokio::test(start_paused = true)]
async fn slow_types_and_follow_ups_have_lanes_of_their_own() {
    let store = MemoryStore::new();
    let inbox = Inbox::new("test", store.clone()).lane(|event| event.event_type().map(Into::into));
    let hang = async |(): (), _, ()| std::future::pending::<anyhow::Result<()>>().await;
    let handlers = inbox
        .handlers(())
        .on("report", async |_: VerifiedWebhook, _, ()| {
            std::future::pending::<anyhow::Result<()>>().await
        })
        .on("paid", async |_: VerifiedWebhook, attempt: Attempt<_>, ()| {
            attempt.follow_up("mail", &())
        })
        .on_follow_up("mail", hang);
    let _worker = start(handlers.worker());
    for event_type in ["report", "paid"] {
        inbox.import((0..100).map(|_| event(json!({ "type": event_type })))).await.unwrap();
        tokio::time::sleep(ms(1000)).await;
    }
    assert_eq!(count(&store, Status::Processed).await, 100);
}
