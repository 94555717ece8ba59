//! Searching, pausing, erasing and acting in bulk, through the library.

use std::time::Duration;

use tokio::sync::Semaphore;
use tower_webhook::inbox::{
    Action, Attempt, Bulk, Failure, Filter, Import, InboxQuery, InboxStore, Skip, Status,
};
use tower_webhook::store::{MemoryStore, SqliteStore};
use tower_webhook::{Inbox, Provider, VerifiedWebhook};

use crate::support::effects::{Effects, inbox_with_event};
use crate::support::rig::{Rig, succeed};
use crate::support::servers::SqliteFile;
use crate::support::*;

crate::on_stores!([sqlite, postgres]: a_long_search_goes_in_steps_and_misses_nothing, erasing_a_running_event_rolls_its_handler_back);
crate::on_stores!([memory, sqlite, postgres]: a_pause_stops_a_worker_that_is_waiting_for_intake, a_bulk_action_keeps_to_what_was_counted);

async fn a_long_search_goes_in_steps_and_misses_nothing(store: impl Effects) {
    // The wanted events lie at and beside the ends of the steps.
    let wanted: Vec<i64> = vec![12_000, 11_001, 11_000, 7001, 7000, 5001, 5000, 1001, 1000, 1];
    let event = |n: i64| {
        let who = if wanted.contains(&n) { "ada" } else { "bob" };
        Import::new(Provider::standard(), format!(r#"{{"type":"t","to":"{who}"}}"#))
            .id(n.to_string())
            .tenant(who)
    };
    Inbox::new("test", store.clone()).import((1..=12_000).map(event)).await.unwrap();
    store.execute("UPDATE webhook_inbox_events SET received_at = number * 1000").await;

    let ada = Filter { containing: Some("ada".into()), ..Filter::default() };
    let first = store.page(&ada).await.unwrap();
    assert_eq!((first.items.len(), first.next.unwrap().before), (2, Some(11_001)));

    let by_tenant = Filter { tenant: Some("ada".into()), ..Filter::default() };
    for filter in [
        Filter { endpoint: Some("test".into()), ..ada.clone() },
        Filter { event_type: Some("t".into()), ..by_tenant.clone() },
        Filter { status: Some(Status::Received), ..by_tenant.clone() },
        by_tenant,
        ada,
    ] {
        for after in [None, Some(0)] {
            let within =
                Filter { since: Some(unix(5001)), until: Some(unix(11_000)), ..filter.clone() };
            for (filter, expected) in [(filter.clone(), &wanted[..]), (within, &wanted[3..6])] {
                let filter = Filter { after, ..filter };
                let found = store.list(&filter).await.unwrap();
                assert_eq!(Vec::from_iter(found.iter().map(|e| e.number)), expected, "{filter:?}");
                assert_eq!(
                    store.count(&filter).await.unwrap(),
                    expected.len() as u64,
                    "{filter:?}"
                );
            }
        }
    }
}

async fn a_bulk_action_keeps_to_what_was_counted(store: impl InboxStore) {
    let inbox = Inbox::new("test", store.clone());
    let event = |n: u32| Import::new(Provider::standard(), "{}").id(n.to_string());
    inbox.import((1..=1200).map(event)).await.unwrap();
    store.discard(&[1]).await.unwrap();

    let mut bulk =
        Bulk::new(Action::Discard, Filter { endpoint: Some("test".into()), ..Filter::default() });
    let preview = bulk.preview(&store).await.unwrap();
    assert_eq!((preview.changed, preview.skipped), (1199, 1));
    assert_eq!(preview.reason, Some(Skip::Status(Status::Discarded)));
    inbox.import([event(1201)]).await.unwrap();
    store.replay(&[1]).await.unwrap();

    assert_eq!(
        bulk.next_batch(&store).await.unwrap().unwrap().last().unwrap().id,
        "2",
        "oldest first"
    );
    while bulk.next_batch(&store).await.unwrap().is_some() {}
    assert_eq!((bulk.progress().changed, count(&store, Status::Received).await), (1199, 2));
}

#[tokio::test]
async fn an_erasure_by_status_spares_events_that_reach_it_after_the_count() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    for id in ["1", "2"] {
        rig.deliver(id).await;
    }
    store.discard(&[1]).await.unwrap();
    let discarded = Filter { status: Some(Status::Discarded), ..Filter::default() };
    let of_endpoint = Filter { endpoint: Some("test".into()), ..Filter::default() };
    let mut bulks = [discarded, of_endpoint].map(|filter| Bulk::new(Action::Erase, filter));
    for bulk in &mut bulks {
        bulk.preview(&store).await.unwrap();
    }
    store.discard(&[2]).await.unwrap();
    rig.deliver("3").await;

    for (mut bulk, id) in bulks.into_iter().zip(["1", "2"]) {
        let erased = bulk.next_batch(&store).await.unwrap().unwrap();
        assert_eq!(Vec::from_iter(erased.iter().map(|event| &event.id)), [id]);
    }
}

/// An idle worker lets intake claim for it, and with this poll interval it never asks the store.
async fn a_pause_stops_a_worker_that_is_waiting_for_intake(store: impl InboxStore) {
    let rig = Rig::new(&store);
    let worker = start(rig.worker(succeed).poll_interval(Duration::from_secs(600)));
    for id in ["1", "2", "3"] {
        rig.deliver(id).await;
        settled(&store, id, Status::Processed).await;
    }
    store.pause("test").await.unwrap();
    rig.deliver("4").await;
    worker.stop().await;
    let waiting = find(&store, "4").await.unwrap();
    assert_eq!((waiting.status, waiting.token, rig.runs.count()), (Status::Received, 0, 3));

    let _restarted = start(rig.worker(succeed).poll_interval(ms(5)));
    store.resume("test").await.unwrap();
    all_processed(&store, 4).await;
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_no_stall() {
    let store = MemoryStore::new();
    let (rig, minute) = (Rig::new(&store), Duration::from_secs(60));
    rig.deliver("1").await;
    store.pause("test").await.unwrap();
    tokio::time::sleep(minute * 10).await;
    assert!(!rig.inbox.is_stalled(minute).await.unwrap());
    store.resume("test").await.unwrap();
    assert!(!rig.inbox.is_stalled(minute).await.unwrap(), "workers get time to start");
    tokio::time::sleep(minute).await;
    assert!(rig.inbox.is_stalled(minute).await.unwrap());
}

async fn erasing_a_running_event_rolls_its_handler_back<S: Effects>(store: S) {
    let (inbox, erased) = (inbox_with_event(&store).await, std::sync::Arc::new(Semaphore::new(0)));
    let handler =
        async |_: VerifiedWebhook, mut attempt: Attempt<S>, erased: std::sync::Arc<Semaphore>| {
            drop(erased.acquire().await?);
            S::add(attempt.transaction().await?).await?;
            attempt.follow_up("receipt", &"ada@example.com")?;
            Ok::<_, Failure>("ada@example.com")
        };
    let worker = start(inbox.handlers(erased.clone()).on("*", handler).worker());
    let number = settled(&store, "1", Status::Processing).await.number;
    assert_eq!(store.erase(&[number]).await.unwrap(), [number]);
    erased.add_permits(1);
    worker.stop().await;

    let all = store.list(&Filter::default()).await.unwrap();
    assert_eq!((all.len(), all[0].status, &all[0].note), (1, Status::Discarded, &None));
    assert_eq!(store.effects().await, 0);
}

#[tokio::test]
async fn an_erased_body_is_not_left_in_a_sqlite_files_free_pages() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let body = serde_json::json!(vec!["ada@example.com"; 5000]).to_string();
    send(&inbox_app(&Inbox::new("test", store.clone()), layer()), delivery("1", body)).await;
    let is_in_file = async || {
        store.execute("SELECT * FROM webhook_schema; PRAGMA wal_checkpoint(TRUNCATE)").await;
        let bytes = std::fs::read(file.folder.path().join("test.db")).unwrap();
        String::from_utf8_lossy(&bytes).contains("ada@example.com")
    };
    assert!(is_in_file().await);
    store.erase(&[1]).await.unwrap();
    assert!(!is_in_file().await);
}

crate::on_stores!([memory, sqlite, postgres]: an_erased_event_holds_its_order_key_until_its_handler_ends);

async fn an_erased_event_holds_its_order_key_until_its_handler_ends(store: impl InboxStore) {
    let inbox = Inbox::new("test", store.clone()).one_at_a_time(|_| Some("customer".into()));
    let rig = Rig { app: inbox_app(&inbox, layer()), inbox, runs: Seen::new() };
    let gate = &*Box::leak(Box::new(Semaphore::new(0)));
    let _worker =
        start(rig.worker(move |_, _| async move { Ok(gate.acquire().await.map(|_| "done")?) }));
    rig.deliver("first").await;
    rig.deliver("second").await;
    rig.runs.reaches(1).await;

    store.erase(&[find(&store, "first").await.unwrap().number]).await.unwrap();
    assert!(store.claim(claim_request(1, ms(30_000))).await.unwrap().is_empty());
    assert_eq!(rig.runs.count(), 1);
    gate.add_permits(1);
    let finish = settled(&store, "second", Status::Processed);
    tokio::time::timeout(ms(20_000), finish)
        .await
        .expect("the key is free before the lease expires");
    let first = find(&store, "first").await.unwrap();
    assert_eq!((first.status, first.note), (Status::Discarded, None));
}

#[tokio::test]
async fn on_sqlite_an_erased_event_does_not_undo_the_commit_that_it_shares() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let (inbox, runs, gate) =
        (inbox_with_event(&store).await, Seen::new(), &*Box::leak(Box::new(Semaphore::new(0))));
    inbox.import((0..19).map(|_| tower_webhook::testing::event("{}"))).await.unwrap();
    let handler =
        async move |_: VerifiedWebhook, mut attempt: Attempt<SqliteStore>, runs: Seen<()>| {
            runs.push(());
            drop(gate.acquire().await?);
            Ok::<_, Failure>(SqliteStore::add(attempt.transaction().await?).await?)
        };
    let _worker = start(inbox.handlers(runs.clone()).on("*", handler).worker());
    runs.reaches(20).await;
    store.erase(&[2, 7, 12, 17]).await.unwrap();
    gate.add_permits(20);
    all_processed(&store, 16).await;
    assert_eq!((runs.count(), store.effects().await), (20, 16));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_pause_waits_for_a_claim_that_is_in_progress() {
    let store = crate::support::servers::postgres().await;
    drop(inbox_with_event(&store).await);
    store
        .execute(
            "CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END';
        CREATE TRIGGER delay AFTER UPDATE ON webhook_inbox_states EXECUTE FUNCTION delay()",
        )
        .await;
    let pause = async {
        let sql = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
        eventually("the claim", async || {
            sqlx::query(sql).fetch_optional(store.pool()).await.unwrap()
        })
        .await;
        store.pause("test").await.unwrap();
        find(&store, "1").await.unwrap().status
    };
    let (claimed, status) = tokio::join!(store.claim(claim_request(1, ms(30_000))), pause);
    assert_eq!((claimed.unwrap().len(), status), (1, Status::Processing));
}
