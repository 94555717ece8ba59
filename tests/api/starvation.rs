//! Work that hangs, fails or piles up must not stop other work, or use unbounded memory.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Barrier;
use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, Failure, InboxStore, Status};
use tower_webhook::store::{MemoryStore, PostgresStore, SqliteStore};
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::flaky::{Fault, Flaky};
use crate::support::rig::{Rig, succeed};
use crate::support::servers::SqliteFile;
use crate::support::*;

crate::on_stores!([memory, sqlite, postgres]:
    hung_follow_ups_leave_slots_for_deliveries_and_other_follow_ups,
    a_first_attempt_does_not_wait_behind_retries,
    a_new_event_does_not_wait_behind_a_backlog_that_fails,
);

async fn hung_follow_ups_leave_slots_for_deliveries_and_other_follow_ups<S: InboxStore>(store: S) {
    let (inbox, hung) = (Inbox::new("test", store.clone()), Seen::new());
    let book = async |_: VerifiedWebhook, mut attempt: Attempt<S>, _| {
        attempt.transaction().await?;
        attempt.follow_up("mail", &())?;
        Ok::<_, Failure>(attempt.follow_up("sync", &())?)
    };
    let hang = async |(): (), mut attempt: Attempt<S>, hung: Seen<()>| {
        hung.push(());
        // On SQLite, a transaction that hangs holds the only write lock.
        if std::any::type_name::<S>() == std::any::type_name::<PostgresStore>() {
            attempt.transaction().await?;
        }
        std::future::pending::<Result<(), Failure>>().await
    };
    // These complete only if eight run at once.
    let barrier = Arc::new(Barrier::new(8));
    let wait_for_others = move |_: VerifiedWebhook, _, _| {
        let barrier = barrier.clone();
        async move { anyhow::Ok(_ = barrier.wait().await) }
    };
    let handlers = inbox.handlers(hung.clone()).on("*", book).on("parallel", wait_for_others);
    let handlers = handlers.on_follow_up("mail", hang);
    let _worker =
        start(handlers.on_follow_up("sync", async |(): (), _, _| anyhow::Ok(())).worker());

    inbox.import((0..300).map(|n| event("{}").tenant(&(n % 50).to_string()))).await.unwrap();
    all_processed(&store, 600).await;
    inbox.import((0..8).map(|_| event("{}").event_type("parallel"))).await.unwrap();
    all_processed(&store, 608).await;
    assert_eq!(hung.count(), 20);
}

#[tokio::test(start_paused = true)]
async fn many_kinds_of_hung_follow_ups_take_three_quarters_of_the_slots() {
    let store = MemoryStore::new();
    let (inbox, names) = (Inbox::new("test", store.clone()), ["a", "b", "c", "d", "e", "f"]);
    let book = move |_: VerifiedWebhook, attempt: Attempt<MemoryStore>, ()| async move {
        names.iter().try_for_each(|name| attempt.follow_up(name, &()))
    };
    let hang = async |(): (), _, ()| std::future::pending::<anyhow::Result<()>>().await;
    let handlers = inbox.handlers(()).on("*", book);
    let _worker =
        start(names.iter().fold(handlers, |all, name| all.on_follow_up(name, hang)).worker());
    inbox.import((0..300).map(|_| event("{}"))).await.unwrap();
    all_processed(&store, 300).await;
    assert_eq!(count(&store, Status::Processing).await, 24);
}

async fn a_first_attempt_does_not_wait_behind_retries(store: impl InboxStore) {
    let rig = Rig::new(&store);
    rig.inbox.import((0..200).map(|_| event("{}"))).await.unwrap();
    let worker = rig.worker(|id, attempt| async move {
        match attempt {
            _ if id == "new" => Ok("done"),
            1 => Err("the dependency is down")?,
            _ => std::future::pending().await,
        }
    });
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));
    rig.runs.reaches(216).await;
    rig.deliver("new").await;
    settled(&store, "new", Status::Processed).await;
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_wait_behind_the_hung_retries_of_another_tenant() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.inbox.import((0..100).map(|_| event("{}").tenant("hangs"))).await.unwrap();
    let _worker = start(rig.worker(|id, attempt| async move {
        match attempt {
            1 => Err("the dependency is down")?,
            _ if id == "other" => Ok("done"),
            _ => std::future::pending().await,
        }
    }));
    rig.runs.reaches(116).await;
    rig.deliver("other").await;
    settled(&store, "other", Status::Processed).await;
    assert_eq!(count(&store, Status::Processing).await, 16);
}

async fn a_new_event_does_not_wait_behind_a_backlog_that_fails(store: impl InboxStore) {
    let rig = Rig::new(&store);
    rig.inbox.import((0..2000).map(|_| event("{}"))).await.unwrap();
    rig.deliver("new").await;
    let worker = rig.worker(|id, _| async move {
        sleep(ms(10)).await;
        if id == "new" { Ok("done") } else { Err("a bug")? }
    });
    let _worker = start(worker);
    settled(&store, "new", Status::Processed).await;
    let position = rig.runs.all().iter().position(|run| run.0.id() == "new").unwrap();
    assert!((32..1000).contains(&position), "it was attempt number {position}");
}

#[tokio::test]
async fn on_sqlite_an_inbox_does_not_wait_behind_the_slow_transactions_of_another() {
    let file = SqliteFile::new();
    let (store, started) = (file.connect().await, Seen::new());
    let start_worker = |inbox: &Inbox<SqliteStore>, duration: Duration| {
        let handler = move |_: VerifiedWebhook,
                            mut attempt: Attempt<SqliteStore>,
                            started: Seen<Duration>| async move {
            attempt.transaction().await?;
            started.push(duration);
            sleep(duration).await;
            anyhow::Ok(())
        };
        start(inbox.handlers(started.clone()).on("*", handler).worker())
    };
    let (slow, quick) = (Inbox::new("slow", store.clone()), Inbox::new("quick", store.clone()));
    slow.import((0..32).map(|n| event("{}").tenant(&n.to_string()))).await.unwrap();
    let _workers = [start_worker(&slow, ms(300)), start_worker(&quick, Duration::ZERO)];
    started.reaches(1).await;

    quick.import((0..8).map(|_| event("{}"))).await.unwrap();
    let count_runs = |duration: Duration| started.all().iter().filter(|d| **d == duration).count();
    eventually("the quick events", async || (count_runs(Duration::ZERO) == 8).then_some(())).await;
    assert!(count_runs(ms(300)) < 16, "{:?}", started.all());
}

#[tokio::test(start_paused = true)]
async fn a_worker_stops_claiming_while_its_results_wait_for_the_store() {
    for (follow_up_count, expected_most) in [(100, 50), (0, 600)] {
        let store = Flaky::new(MemoryStore::new());
        let (inbox, runs) = (Inbox::new("test", store.clone()), Seen::new());
        inbox.import((0..2000).map(|_| event("{}"))).await.unwrap();
        let fan_out = move |_: VerifiedWebhook, attempt: Attempt<_>, runs: Seen<()>| async move {
            runs.push(());
            (0..follow_up_count).try_for_each(|_| attempt.follow_up("mail", &()))
        };
        store.set(Fault::AppliesHang);
        let _worker = start(inbox.handlers(runs.clone()).on("*", fan_out).worker());
        sleep(ms(10_000)).await;
        assert!((32..=expected_most).contains(&runs.count()), "{} handlers ran", runs.count());
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_waits_for_the_store_keeps_its_lease() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    store.set(Fault::AppliesHang);
    let _worker = start(rig.worker(succeed).lease(ms(3000)));
    rig.deliver("1").await;
    sleep(ms(10_000)).await;
    let event = find(&store, "1").await.unwrap();
    let now = tower_webhook::inbox::store::StateStore::now(&store).await.unwrap();
    assert!(event.status == Status::Processing && event.due_at > Some(now), "{event:?}");
}
