//! What a released format stored must open in every later release. Never regenerate these samples.
//!
//! Each holds the inbox `test`, with one event under each status's name and two that share an order
//! key, and the finished dedup key `seen`. Those of format 2 also hold the inbox `paused`, with an
//! event in each of the states that are new in that format.

use std::time::Duration;

use axum::Router;
use axum::routing::post;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, SqliteConnection};
use tower_webhook::dedup::DedupStore;
use tower_webhook::inbox::{Failure, Filter, InboxStore, Status};
use tower_webhook::store::{PostgresStore, SqliteStore};
use tower_webhook::{DedupLayer, Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::servers::{SqliteFile, postgres_url};
use crate::support::*;

async fn finishes_its_work(store: impl InboxStore + DedupStore) {
    for status in Status::ALL {
        assert_eq!(find(&store, status.as_str()).await.unwrap().status, status);
    }
    let (inbox, seen) = (Inbox::new("test", store.clone()), Seen::new());
    assert_eq!(
        send(&inbox_app(&inbox, layer()), delivery("processed", "{}")).await.body,
        DUPLICATE
    );
    let dedup = post(|| async {}).route_layer((layer(), DedupLayer::new("test", store.clone())));
    assert_eq!(
        send(&Router::new().route("/hook", dedup), delivery("seen", "{}")).await.body,
        DUPLICATE
    );

    let dead = store.detail(find(&store, "dead").await.unwrap().number).await.unwrap().unwrap();
    assert_eq!(dead.history[0].note.as_deref(), Some("gave up"));
    store.replay(&[dead.summary.number]).await.unwrap();

    let record = seen.clone();
    let worker = inbox.worker(move |webhook: VerifiedWebhook<serde_json::Value>, _| {
        assert_eq!(
            (webhook["name"].as_str(), webhook.event_type()),
            (Some(webhook.id()), Some("ñ"))
        );
        assert_eq!(webhook.headers()["webhook-id"], webhook.id());
        record.push(webhook.id().to_owned());
        async { Ok(()) }
    });
    let _worker = start(worker.body_retention(Duration::MAX).retention(Duration::MAX));
    let done = Filter {
        endpoint: Some("test".into()),
        status: Some(Status::Processed),
        ..Filter::default()
    };
    eventually("all work", async || (store.count(&done).await.unwrap() == 7).then_some(())).await;
    let mut ran = seen.all();
    ran.sort();
    assert_eq!(ran, ["dead", "failed", "key holder", "key waiter", "processing", "received"]);
}

async fn keeps_the_states_of_format_2(store: impl InboxStore + DedupStore) {
    let import = Inbox::new("test", store.clone())
        .import([tower_webhook::testing::event("{}")])
        .await
        .unwrap_err();
    assert!(import.to_string().contains("`Inbox::one_at_a_time`"), "{import}");
    finishes_its_work(store.clone()).await;
    assert!(store.endpoint("paused").await.unwrap().is_paused);
    let (pruned, erased) =
        (find(&store, "pruned").await.unwrap(), find(&store, "erased").await.unwrap());
    assert!(pruned.pruned && !pruned.erased && pruned.needs_force && erased.erased);
    let parent = find(&store, "parent").await.unwrap();
    let follow_up = store.follow_ups(&[parent.number]).await.unwrap().remove(0);
    assert_eq!((follow_up.status, follow_up.tenant.as_deref()), (Status::Dead, Some("acme")));
    store.replay(&[follow_up.number]).await.unwrap();

    let (inbox, seen) = (Inbox::new("paused", store.clone()), Seen::new());
    let record = async |id: String, seen: Seen<String>| Ok::<_, Failure>(_ = seen.push(id));
    let handlers = inbox
        .handlers(seen.clone())
        .on("*", move |event: VerifiedWebhook, _, seen| record(event.id().to_owned(), seen))
        .on_follow_up("receipt", move |n: u8, _, seen| record(format!("receipt {n}"), seen));
    store.resume("paused").await.unwrap();
    let _worker = start(handlers.worker().body_retention(Duration::MAX).retention(Duration::MAX));
    all_processed(&store, 13).await;
    let mut ran = seen.all();
    ran.sort();
    assert_eq!(
        ran,
        ["receipt 1", "receipt 2", "suspect"],
        "a committed handler does not run again"
    );
    assert_eq!(find(&store, "committed").await.unwrap().note.as_deref(), Some("booked"));
}

/// Events in the shapes that format 1 left, each under a name that says whether it has ever
/// succeeded. Its triggers write their history.
fn more_events(is_sqlite: bool) -> String {
    let shapes = [
        ("succeeded once", &["processing", "processed", "received", "processing", "dead"][..]),
        (
            "succeeded late",
            &["processing", "failed", "processing", "processed", "received", "discarded"],
        ),
        ("only failed", &["processing", "failed", "received", "processing", "dead"]),
        ("only discarded", &["discarded", "received", "processing", "dead"]),
    ];
    let mut sql = "CREATE VIEW report AS SELECT * FROM webhook_states;".to_owned();
    for (number, (id, statuses)) in (100..).zip(shapes) {
        let key = format!("{number:032}");
        let (key, body) =
            if is_sqlite { (format!("x'{key}'"), "x''") } else { (format!("'\\x{key}'"), "''") };
        sql += &format!(
            "INSERT INTO webhook_events (number, id_hash, key, endpoint, provider, id, received_at, headers, body)
            VALUES ({number}, 0, {key}, 'old', 'standard', '{id}', 0, '', {body});"
        );
        if !is_sqlite {
            sql += &format!(
                "INSERT INTO webhook_states (number, endpoint, due_at, updated_at) VALUES ({number}, 'old', 0, 0);"
            );
        }
        for status in statuses {
            let (attempts, due_at) = match *status {
                "processing" => ("attempts + 1", "0"),
                "received" => ("0", "0"),
                "failed" => ("attempts", "0"),
                _ => ("attempts", "NULL"),
            };
            sql += &format!(
                "UPDATE webhook_states SET status = '{status}', attempts = {attempts}, due_at = {due_at}
                WHERE number = {number};"
            );
        }
    }
    sql
}

async fn knows_what_has_succeeded(store: impl Effects) {
    for event in store.states(&[100, 101, 102, 103]).await.unwrap() {
        assert_eq!((event.needs_force, event.replayed), (event.number < 102, true), "{event:?}");
    }
    let processed = find(&store, "processed").await.unwrap();
    let last = store.detail(processed.number).await.unwrap().unwrap().history.pop().unwrap();
    assert!(processed.needs_force && !find(&store, "dead").await.unwrap().needs_force);
    assert_eq!(
        (last.status, last.at, last.note),
        (Status::Processed, processed.updated_at, processed.note)
    );
    store.execute("SELECT * FROM report").await;
}

/// With this table in its way, the migration fails near its end.
const OBSTACLE: &str = "CREATE TABLE webhook_compatibility (n bigint)";
const STILL_FORMAT_1: &str = "SELECT parked FROM webhook_states; DROP TABLE webhook_compatibility";

fn sample(format: u32, name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/format-{format}/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn sqlite_sample(format: u32) -> SqliteFile {
    let (file, sample) = (SqliteFile::new(), sample(format, "sqlite.db"));
    std::fs::write(file.folder.path().join("test.db"), sample).unwrap();
    file
}

async fn postgres_sample(format: u32) -> (String, PgConnection) {
    let url = postgres_url().await;
    let mut loader = PgConnection::connect(&url).await.unwrap();
    loader
        .execute(AssertSqlSafe(String::from_utf8(sample(format, "postgres.sql")).unwrap()))
        .await
        .unwrap();
    let connection = PgConnection::connect(&url).await.unwrap();
    (url, connection)
}

#[tokio::test]
async fn format_1_on_sqlite() {
    finishes_its_work(sqlite_sample(1).connect().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn format_1_on_postgres() {
    finishes_its_work(PostgresStore::connect(&postgres_sample(1).await.0).await.unwrap()).await;
}

#[tokio::test]
async fn format_2_on_sqlite() {
    keeps_the_states_of_format_2(sqlite_sample(2).connect().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn format_2_on_postgres() {
    keeps_the_states_of_format_2(
        PostgresStore::connect(&postgres_sample(2).await.0).await.unwrap(),
    )
    .await;
}

#[tokio::test]
async fn sqlite_migrates_whole_or_not_at_all_and_stops_old_processes() {
    let file = sqlite_sample(1);
    let mut old = SqliteConnection::connect(&file.url).await.unwrap();
    old.execute(AssertSqlSafe(more_events(true) + OBSTACLE)).await.unwrap();
    let refusal = SqliteStore::open(&file.url).await.unwrap_err().to_string();
    assert!(refusal.contains("start the upgraded application first"), "{refusal}");
    SqliteStore::connect(&file.url).await.unwrap_err();
    old.execute(STILL_FORMAT_1).await.unwrap();

    // An old worker has this prepared.
    let complete = "SELECT 1; UPDATE webhook_states SET note = note WHERE status = 'processing'";
    sqlx::query(complete).execute(&mut old).await.unwrap();

    knows_what_has_succeeded(file.connect().await).await;
    let refusal = sqlx::query(complete).execute(&mut old).await.unwrap_err().to_string();
    assert!(refusal.contains("stop this process"), "{refusal}");
    old.execute("DELETE FROM webhook_events WHERE FALSE").await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_migrates_whole_or_not_at_all_and_stops_old_processes() {
    let (url, mut old) = postgres_sample(1).await;
    old.execute(AssertSqlSafe(more_events(false) + OBSTACLE)).await.unwrap();
    PostgresStore::connect(&url).await.unwrap_err();
    old.execute(STILL_FORMAT_1).await.unwrap();

    knows_what_has_succeeded(PostgresStore::connect(&url).await.unwrap()).await;
    old.execute("DELETE FROM webhook_events WHERE FALSE").await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_migration_that_waits_for_a_long_reader_does_not_shut_old_processes_out() {
    let (url, mut reader) = postgres_sample(1).await;
    reader.execute("BEGIN; SELECT FROM webhook_states").await.unwrap();
    let mut old = PgConnection::connect(&url).await.unwrap();
    let meanwhile = async {
        for _ in 0..10 {
            tokio::time::sleep(ms(200)).await;
            old.execute("SET lock_timeout = '10s'; SELECT FROM webhook_events").await.unwrap();
        }
        reader.execute("COMMIT").await.unwrap();
    };
    let impatient = format!("{url}?options[statement_timeout]=300");
    let (store, ()) = tokio::join!(PostgresStore::connect(&impatient), meanwhile);
    finishes_its_work(store.unwrap()).await;
}

crate::on_stores!([sqlite, postgres]: the_current_format_lets_format_2_keep_running);

async fn the_current_format_lets_format_2_keep_running(store: impl Effects) {
    let inbox = Inbox::new("test", store.clone());
    inbox.import([tower_webhook::testing::event("{}").event_type("refund")]).await.unwrap();
    // A format 2 process checks this row, writes these tables by position, and sets no new column.
    store.execute(
        "INSERT INTO webhook_counts SELECT 'test', -1, 0, 0, 0 FROM webhook_compatibility
            WHERE version = 3 AND oldest_version = 2;
        INSERT INTO webhook_completions VALUES ((SELECT -slot FROM webhook_counts WHERE slot < 0), 7, NULL, NULL);
        UPDATE webhook_inbox_states SET status = 'processed', queue = NULL, due_at = NULL, note = 'unhandled'",
    ).await;
    assert_eq!(store.stats().await.unwrap()[0].unhandled["refund"], 1);
}
