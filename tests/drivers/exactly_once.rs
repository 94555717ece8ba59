//! Under `kill -9`, each event is booked once and has one follow-up, with any driver.

use std::process::{Child, Command};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor, PgPool, Row};
use tokio::time::sleep;
use tower_webhook::inbox::{InboxQuery, Status};
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, testing};

const EVENTS: i64 = 600;

struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

async fn books_exactly_once(driver: &str) {
    let server = std::env::var("TEST_POSTGRES_URL").expect("see CONTRIBUTING.md");
    let name = format!("test_{:016x}", fastrand::u64(..));
    let admin = PgPool::connect(&server).await.unwrap();
    admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    let url = format!("{}/{name}", server.rsplit_once('/').unwrap().0);
    let store = PostgresStore::connect(&url).await.unwrap();
    store
        .pool()
        .execute("CREATE TABLE bookings (id text); CREATE TABLE receipts (id text)")
        .await
        .unwrap();
    let events = (0..EVENTS).map(|_| testing::event(r#"{"type":"paid"}"#));
    Inbox::new("test", store.clone()).import(events).await.unwrap();

    let scalar =
        async |sql: &'static str| store.pool().fetch_one(sql).await.unwrap().get::<i64, _>(0);
    let spawn = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_booking-worker"));
        Worker(command.arg(driver).env("DATABASE_URL", &url).spawn().unwrap())
    };
    for kill in 1..=12 {
        let _worker = spawn();
        for _ in 0..6000 {
            if scalar("SELECT count(*) FROM bookings").await >= kill * EVENTS / 15 {
                break;
            }
            sleep(Duration::from_millis(5)).await;
        }
        let early = "SELECT count(*) FROM webhook_inbox_events f JOIN webhook_inbox_events p
            ON p.number = f.parent WHERE p.id NOT IN (SELECT id FROM bookings)";
        assert_eq!(scalar(early).await, 0, "a follow-up lacks its booking");
    }

    let _worker = spawn();
    for _ in 0..1200 {
        if store.stats().await.unwrap()[0].count(Status::Processed) == 2 * EVENTS as u64 {
            break;
        }
        sleep(Duration::from_millis(50)).await;
    }
    for sql in [
        "SELECT count(*) FROM bookings",
        "SELECT count(*) FROM receipts",
        "SELECT count(DISTINCT id) FROM bookings JOIN receipts USING (id)",
    ] {
        assert_eq!(scalar(sql).await, EVENTS, "{sql}");
    }
    let lapses = "SELECT count(*) FROM webhook_history WHERE status = 'processing'";
    assert!(scalar(lapses).await > 0, "no kill hit a running handler");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn sea_orm() {
    books_exactly_once("sea-orm").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn diesel_async() {
    books_exactly_once("diesel-async").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tokio_postgres() {
    books_exactly_once("tokio-postgres").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_workers_own_transaction() {
    books_exactly_once("sqlx").await;
}
