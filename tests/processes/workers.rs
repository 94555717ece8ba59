//! Events accepted here, and worked on by other processes that die or freeze.

use sqlx::{Executor, Row};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tower_webhook::inbox::{InboxStore, Status};
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, testing};

use crate::support::process::{Process, example};
use crate::support::servers::{SqliteFile, postgres_url};
use crate::support::*;

async fn accept(store: &impl InboxStore, id: &str) {
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    assert_eq!(send(&app, delivery(id, "{}")).await.status, 200);
}

/// Stands in for an outside service. A call hangs until the test answers it.
struct StandIn(TcpListener);

impl StandIn {
    async fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    fn worker(&self, database: &str) -> Process {
        let address = self.0.local_addr().unwrap().to_string();
        Process::spawn(
            example("test-worker").env("DATABASE_URL", database).env("EFFECT_ADDRESS", address),
        )
    }

    async fn call(&self) -> (String, TcpStream) {
        let (mut stream, _) =
            tokio::time::timeout(ms(30_000), self.0.accept()).await.unwrap().unwrap();
        let mut key = String::new();
        BufReader::new(&mut stream).read_line(&mut key).await.unwrap();
        (key, stream)
    }
}

#[tokio::test]
async fn a_crash_after_an_outside_effect_repeats_it_with_the_same_key() {
    let (file, service) = (SqliteFile::new(), StandIn::new().await);
    let store = file.connect().await;
    accept(&store, "1").await;

    let worker = service.worker(&file.url);
    let (first, _unanswered) = service.call().await;
    drop(worker);

    let _worker = service.worker(&file.url);
    let (second, mut stream) = service.call().await;
    stream.write_u8(1).await.unwrap();
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 2);
    assert_eq!((first.trim().len(), &first), (36, &second));
}

/// Restarts a worker until `events` are processed or dead, and returns how often it crashed.
async fn crashes_until_finished(file: &SqliteFile, events: u64) -> usize {
    let store = file.connect().await;
    let spawn = || Process::spawn(example("test-worker").env("DATABASE_URL", &file.url));
    let (mut worker, mut crashes) = (spawn(), 0);
    for _ in 0..6000 {
        if count(&store, Status::Processed).await + count(&store, Status::Dead).await == events {
            return crashes;
        } else if worker.exited().is_some() {
            (worker, crashes) = (spawn(), crashes + 1);
        }
        sleep(ms(10)).await;
    }
    panic!("the events were not finished after {crashes} crashes");
}

#[tokio::test]
async fn an_event_that_kills_the_process_dies_alone() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let other = inbox_app(&Inbox::new("other", store.clone()), layer());
    assert_eq!(send(&other, delivery("slow neighbour", "{}")).await.status, 200);
    for id in ["a", "poison", "slow"] {
        accept(&store, id).await;
    }
    assert_eq!(crashes_until_finished(&file, 4).await, 4);
    assert_eq!(count(&store, Status::Processed).await, 3);
    assert!(settled(&store, "poison", Status::Dead).await.note.unwrap().contains("crashing"));
}

#[tokio::test]
async fn the_attempt_that_could_make_an_event_dead_runs_with_no_other() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let other = inbox_app(&Inbox::new("other", store.clone()), layer());
    accept(&store, "slow").await;
    let unlucky = "UPDATE webhook_inbox_states SET crashes = 3, queue = 'suspect'";
    store.pool().execute(unlucky).await.unwrap();

    let mut worker = Process::spawn(example("test-worker").env("DATABASE_URL", &file.url));
    settled(&store, "slow", Status::Processing).await;
    assert_eq!(send(&other, delivery("poison", "{}")).await.status, 200);
    worker.exit().await;
    assert_eq!(find(&store, "slow").await.unwrap().status, Status::Processed);
}

#[tokio::test]
async fn shared_commits_with_faulty_handlers_lose_and_double_nothing_under_kill_9() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    store.pool().execute(faults::TABLES).await.unwrap();
    let types = faults::mixture(1500, &mut fastrand::Rng::new());
    let events = types.into_iter().map(|name| testing::event("{}").event_type(name));
    Inbox::new("test", store.clone()).import(events).await.unwrap();

    let spawn =
        || Process::spawn(example("test-worker").env("DATABASE_URL", &file.url).env("FAULTS", "1"));
    let scalar =
        async |sql: &'static str| store.pool().fetch_one(sql).await.unwrap().get::<i64, _>(0);
    for kill in 1..=6 {
        let _worker = spawn();
        let has_gone_on = async || scalar("SELECT count(*) FROM bookings").await > kill * 200;
        eventually("more bookings", async || has_gone_on().await.then_some(())).await;
    }
    let _worker = spawn();
    all_processed(&store, 1500).await;
    for sql in [
        "SELECT count(*) FROM bookings",
        "SELECT count(DISTINCT id) FROM bookings JOIN webhook_inbox_events USING (id) WHERE event_type = 'good'",
        "SELECT count(*) FROM webhook_inbox_events WHERE event_type = 'receipt'",
    ] {
        assert_eq!(scalar(sql).await, 1500, "{sql}");
    }
    assert!(scalar("SELECT count(*) FROM webhook_history WHERE status = 'processing'").await > 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_frozen_worker_neither_commits_nor_blocks() {
    let (url, service) = (postgres_url().await, StandIn::new().await);
    let store = PostgresStore::connect(&url).await.unwrap();
    store.pool().execute("CREATE TABLE counter AS SELECT 0 AS n").await.unwrap();
    accept(&store, "1").await;

    // It has updated the counter, and holds that row's lock.
    let mut frozen = service.worker(&url);
    let (_, mut first_call) = service.call().await;
    frozen.signal("STOP");
    first_call.write_u8(1).await.unwrap();

    let second = service.worker(&url);
    service.call().await.1.write_u8(1).await.unwrap();
    settled(&store, "1", Status::Processed).await;

    // By the time that the old worker has run a later event, it has finished with the first.
    drop(second);
    frozen.signal("CONT");
    accept(&store, "2").await;
    service.call().await.1.write_u8(1).await.unwrap();
    all_processed(&store, 2).await;
    assert_eq!(store.pool().fetch_one("SELECT n FROM counter").await.unwrap().get::<i32, _>(0), 2);
    assert!(frozen.exited().is_none());
}
