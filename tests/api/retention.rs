//! Which retention applies when workers have different settings.

use std::time::Duration;

use tokio::time::sleep;
use tower_webhook::inbox::{Failure, InboxStore, Status};
use tower_webhook::store::MemoryStore;

use crate::support::effects::Effects;
use crate::support::log::Log;
use crate::support::rig::{Rig, succeed};
use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);

crate::on_stores!([memory, sqlite, postgres]: a_first_retention_applies_at_once_and_a_shorter_one_once_confirmed);
crate::on_stores!([sqlite, postgres]: a_default_does_not_replace_a_recorded_retention);

async fn a_first_retention_applies_at_once_and_a_shorter_one_once_confirmed(
    store: impl InboxStore,
) {
    let (rig, log) = (Rig::new(&store), Log::default());
    let _log = tracing::subscriber::set_default(log.subscriber());
    let create_worker = || {
        let handler = |id: String, _| async move {
            if id == "dead" { Err(Failure::permanent("no")) } else { Ok("done") }
        };
        rig.worker(handler).poll_interval(ms(10))
    };
    let first = start(create_worker().body_retention(ms(50)));
    rig.deliver("dead").await;
    rig.deliver("done").await;
    eventually("the body to go", async || find(&store, "done").await.filter(|e| e.pruned)).await;
    first.stop().await;

    let second = start(create_worker().retention(ms(50)));
    log.wait_for_line("shorter than the recorded").await;
    assert!(find(&store, "done").await.is_some());
    store.confirm_retention("test").await.unwrap();
    eventually("the key to go", async || find(&store, "done").await.is_none().then_some(())).await;
    assert!(!settled(&store, "dead", Status::Dead).await.pruned);
    second.stop().await;
    assert_eq!(store.endpoint("test").await.unwrap().retention.unwrap().keys, DAY * 31);
}

async fn a_default_does_not_replace_a_recorded_retention(store: impl Effects) {
    let rig = Rig::new(&store);
    let first = start(rig.worker(succeed).retention(DAY * 365));
    rig.deliver("1").await;
    settled(&store, "1", Status::Processed).await;
    eventually("the retention", async || store.endpoint("test").await.unwrap().retention).await;
    first.stop().await;
    // 40 days.
    store.execute("UPDATE webhook_inbox_states SET updated_at = updated_at - 3456000000").await;

    let second = start(rig.worker(succeed));
    let is_pruned = async || find(&store, "1").await.is_none_or(|e| e.pruned).then_some(());
    eventually("the body to go", is_pruned).await;
    second.stop().await;
    assert_eq!(store.endpoint("test").await.unwrap().retention.unwrap().keys, DAY * 365);
    assert_eq!(send(&rig.app, delivery("1", "{}")).await.body, DUPLICATE);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_retention_applies_after_a_day_and_ends_with_its_worker() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    let start_worker = |retention: Option<Duration>| {
        let worker = rig.worker(succeed).poll_interval(ms(60_000));
        start(retention.into_iter().fold(worker, |worker, period| worker.retention(period)))
    };
    let is_stored_after = async |id: &str, duration: Duration| {
        rig.deliver(id).await;
        sleep(duration).await;
        find(&store, id).await.is_some()
    };
    let _default = start_worker(None);
    sleep(ms(1000)).await;

    let short = start_worker(Some(HOUR));
    assert!(is_stored_after("early", HOUR * 23).await);
    short.stop().await;
    let restarted = start_worker(Some(HOUR));
    assert!(!is_stored_after("after a day", HOUR * 2).await, "a restart does not reset the day");

    let longer = start_worker(Some(DAY * 10));
    assert!(is_stored_after("disputed", HOUR * 2).await, "a live worker's longer setting wins");
    longer.stop().await;
    sleep(HOUR / 2).await;
    assert!(find(&store, "disputed").await.is_some(), "that worker may be restarting");
    restarted.stop().await;
    assert!(is_stored_after("late", DAY * 2).await);
}
