//! On SQLite, handlers share commits. One that misbehaves must not harm its neighbours.

use std::collections::HashMap;

use sqlx::Executor;
use tower_webhook::inbox::{Attempt, Failure, Filter, InboxQuery, Status};
use tower_webhook::store::SqliteStore;
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::faults::{FAULTS, TABLES, book, mixture};
use crate::support::servers::SqliteFile;
use crate::support::*;

/// Runs each type of event once, beside a sender, and checks the books against the list.
async fn check(types: &[&str]) {
    let file = SqliteFile::new();
    let store = file.connect().await;
    store.execute(TABLES).await;
    let (inbox, receipts) = (Inbox::new("test", store.clone()), Seen::new());
    let events =
        types.iter().enumerate().map(|(n, name)| event("{}").id(n.to_string()).event_type(*name));
    inbox.import(events).await.unwrap();

    let handlers = inbox
        .handlers(receipts.clone())
        .on("*", |event, attempt, _| book(event, attempt))
        .on_follow_up("receipt", async |id: String, _, seen: Seen<String>| {
            anyhow::Ok(_ = seen.push(id))
        });
    let hour = ms(3_600_000);
    let worker = start(handlers.worker().time_limit(ms(1000)).backoff(hour, hour));
    let (app, mut sent) = (inbox_app(&Inbox::new("other", store.clone()), layer()), 0);
    let filter = Filter { endpoint: Some("test".into()), limit: 10_000, ..Filter::default() };
    let is_open = async || {
        let stats = store.stats().await.unwrap().pop().unwrap();
        stats.count(Status::Received) + stats.count(Status::Processing) > 0
    };
    while is_open().await {
        let reply = send(&app, delivery(&format!("other {sent}"), "{}")).await;
        assert_eq!(reply.answer(), (200, FIRST_TIME), "{types:?}");
        sent += 1;
        assert!(sent < 100_000, "the events are never finished");
    }
    worker.stop().await;

    let ends: HashMap<&str, Status> = FAULTS.into();
    let mut expected = Vec::new();
    for event in store.list(&filter).await.unwrap() {
        let name = event.event_type.as_deref().unwrap();
        let status = ends.get(name).copied().unwrap_or(Status::Processed);
        assert_eq!((event.status, event.attempts), (status, 1), "{event:?} among {types:?}");
        expected.extend((name == "good").then_some(event.id));
    }
    let bookings = sqlx::query_scalar("SELECT id FROM bookings").fetch_all(store.pool());
    for mut found in [bookings.await.unwrap(), receipts.all()] {
        found.sort();
        expected.sort();
        assert_eq!(found, expected, "{types:?}");
    }
    assert_eq!(count(&store, Status::Received).await, sent, "an acknowledged event is missing");
}

#[tokio::test]
async fn the_neighbours_of_a_faulty_handler_commit_once_and_lose_no_attempt() {
    for (fault, _) in FAULTS {
        check(&["good", "good", fault, "good", "good"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_groups_follow_the_model() {
    let seed = std::env::var("FUZZ_CASES").map_or(0, |cases| cases.parse().unwrap());
    let types = mixture(300, &mut fastrand::Rng::with_seed(seed));
    check(&types).await;
}

#[tokio::test]
async fn handlers_that_wait_together_share_a_commit() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    store.execute(TABLES).await;
    let inbox = Inbox::new("test", store.clone());
    inbox.import((0..200).map(|_| event("{}"))).await.unwrap();

    // A handler that shares a commit sees bookings that other connections do not.
    let handler = async |event: VerifiedWebhook,
                         mut attempt: Attempt<SqliteStore>,
                         state: (SqliteStore, Seen<bool>)| {
        let count = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM bookings");
        let inside = count().fetch_one(attempt.transaction().await?).await?;
        state.1.push(inside > count().fetch_one(state.0.pool()).await?);
        book(event, attempt).await
    };
    let shared = Seen::new();
    let _worker = start(inbox.handlers((store.clone(), shared.clone())).on("*", handler).worker());
    shared.reaches(200).await;
    assert!(shared.all().contains(&true));
}

#[tokio::test]
async fn a_failure_that_rests_on_undone_writes_is_not_recorded() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    store.execute(TABLES).await;
    let inbox = Inbox::new("test", store.clone());
    let ids = (0..20).flat_map(|n| [format!("guilty {n}"), format!("witness {n}")]);
    inbox.import(ids.map(|id| event("{}").id(id))).await.unwrap();

    let worker = inbox.worker(async |event: VerifiedWebhook, mut attempt: Attempt<SqliteStore>| {
        let transaction = attempt.transaction().await?;
        if event.id().starts_with("guilty") {
            transaction.execute("INSERT INTO children VALUES (1)").await?;
        } else if !transaction.fetch_all("SELECT * FROM children").await?.is_empty() {
            return Err(Failure::permanent("it saw a row that never commits"));
        }
        Ok(())
    });
    let _worker = start(worker);
    all_processed(&store, 20).await;
}
