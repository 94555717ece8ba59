//! Servers and networks that fail without saying so, with default settings.

use std::time::Duration;

use axum::Router;
use axum::routing::post;
use futures_util::future::join_all;
use sqlx::{Connection, Executor, PgConnection, Row};
use tokio::time::{Instant, sleep, timeout};
use tower_webhook::inbox::{Attempt, Filter, InboxQuery, Status};
use tower_webhook::store::{PostgresStore, RedisStore};
use tower_webhook::{DedupLayer, Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::proxy::Proxy;
use crate::support::rig::{Rig, succeed};
use crate::support::servers::{Server, postgres_url};
use crate::support::*;

async fn intake_is_back(app: &Router) {
    let is_back = async || (send(app, delivery("after", "{}")).await.status < 300).then_some(());
    timeout(Duration::from_secs(20), eventually("intake", is_back)).await.unwrap();
}

/// Each handler takes the lock on one row, and also queries the pool.
fn counting(inbox: &Inbox<PostgresStore>, store: &PostgresStore) -> Running {
    let pool = store.pool().clone();
    start(inbox.worker(move |_: VerifiedWebhook, mut attempt: Attempt<PostgresStore>| {
        let pool = pool.clone();
        async move {
            let sql = "UPDATE effects SET n = n + 1; SELECT pg_sleep(0.01)";
            attempt.transaction().await?.execute(sql).await?;
            pool.execute("UPDATE effects SET n = 0 WHERE FALSE").await?;
            Ok(())
        }
    }))
}

async fn connect(url: &str) -> PostgresStore {
    let store = PostgresStore::connect(url).await.unwrap();
    store.execute("CREATE TABLE IF NOT EXISTS effects AS SELECT 0 AS n").await;
    store
}

async fn counted(store: &PostgresStore, events: u64, since: Instant) {
    let done = async || (count(store, Status::Processed).await == events).then_some(());
    within(Duration::from_secs(60) - since.elapsed(), "all work", done).await;
    let counter = store.pool().fetch_one("SELECT n FROM effects").await.unwrap();
    assert_eq!(counter.get::<i32, _>(0), events as i32);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_recovers_from_connections_that_go_silent() {
    let server = Server::new("postgres");
    let proxy = Proxy::to(server.port).await;
    let (store, observer) =
        (connect(&server.url_at(proxy.port)).await, connect(&server.url()).await);
    let inbox = Inbox::new("test", store.clone());
    let app = inbox_app(&inbox, layer());
    join_all((0..200).map(|n| send(&app, delivery(&n.to_string(), "{}")))).await;
    let _worker = counting(&inbox, &store);
    eventually("work", async || (count(&observer, Status::Processed).await > 20).then_some(()))
        .await;

    proxy.silence();
    let silenced = Instant::now();
    intake_is_back(&app).await;
    counted(&observer, 201, silenced).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_leaves_a_server_that_has_become_read_only() {
    let (old, new) = (Server::new("postgres"), Server::new("postgres"));
    let (proxy, observer) = (Proxy::to(old.port).await, connect(&new.url()).await);
    let store = connect(&old.url_at(proxy.port)).await;
    let inbox = Inbox::new("test", store.clone());
    let (app, _worker) = (inbox_app(&inbox, layer()), counting(&inbox, &store));
    join_all((0..20).map(|n| send(&app, delivery(&n.to_string(), "{}")))).await;
    all_processed(&store, 20).await;

    store.execute("ALTER SYSTEM SET default_transaction_read_only = on").await;
    store.execute("SELECT pg_reload_conf()").await;
    let refusal = async || PostgresStore::connect(&old.url()).await.err();
    assert!(eventually("the reload", refusal).await.to_string().contains("read-only"));
    PostgresStore::open(&old.url()).await.unwrap();

    proxy.redirect(new.port);
    assert_eq!(send(&app, delivery("after", "{}")).await.answer(), (200, FIRST_TIME));
    counted(&observer, 1, Instant::now()).await;
    assert_eq!(find(&observer, "after").await.unwrap().attempts, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_large_body_crosses_a_slow_link() {
    let server = Server::new("postgres");
    let proxy = Proxy::to(server.port).await;
    let store = PostgresStore::connect(&server.url_at(proxy.port)).await.unwrap();
    let rig = Rig::new(&store);
    let body = format!("\"{}\"", "0123456789".repeat(180_000));
    assert_eq!(send(&rig.app, delivery("large", &body)).await.status, 200);
    rig.deliver("small").await;

    // That is 18 s for the body, which is more than any one statement may take.
    proxy.throttle(100_000);
    let _worker = start(rig.worker(succeed));
    settled(&store, "small", Status::Processed).await;
    assert_eq!(rig.runs.count(), 1);
    assert_eq!(settled(&store, "large", Status::Processed).await.attempts, 1);
    assert!(rig.runs.all()[1].0.body() == body.as_bytes());
}

/// Runs `sql` in a transaction that stays open.
async fn holding(url: &str, sql: &'static str) -> PgConnection {
    let mut connection = PgConnection::connect(url).await.unwrap();
    connection.execute("BEGIN").await.unwrap();
    connection.execute(sql).await.unwrap();
    connection
}

async fn waiting_for_locks(store: &PostgresStore) -> i64 {
    let sql = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    store.pool().fetch_one(sql).await.unwrap().get(0)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_table_lock_piles_up_no_server_processes() {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    let lock = holding(&url, "LOCK webhook_inbox_states").await;

    let (locked, mut most) = (Instant::now(), 0);
    while locked.elapsed() < Duration::from_secs(35) {
        let impatient = async |id| timeout(ms(500), send(&rig.app, delivery(id, "{}"))).await;
        let _ = tokio::join!(impatient("1"), impatient("2"), timeout(ms(100), store.stats()));
        most = most.max(waiting_for_locks(&store).await);
    }
    assert!((1..=6).contains(&most), "{most} server processes waited");
    drop(lock);
    rig.deliver("after").await;
    settled(&store, "after", Status::Processed).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn slow_reads_leave_intake_and_workers_their_connections() {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let number = store.list(&Filter::default()).await.unwrap()[0].number;
    // A page of one event reads this table, and neither intake nor a claim does.
    let _lock = holding(&url, "LOCK webhook_history").await;
    for _ in 0..20 {
        let store = store.clone();
        tokio::spawn(async move { store.detail(number).await });
    }
    eventually("the reads", async || (waiting_for_locks(&store).await > 0).then_some(())).await;
    sleep(ms(200)).await;

    rig.deliver("2").await;
    let _worker = start(rig.worker(succeed));
    timeout(Duration::from_secs(10), rig.runs.reaches(2)).await.unwrap();
}

async fn deduplicating(url: &str) -> Router {
    let dedup = DedupLayer::new("a", RedisStore::connect(url).await.unwrap());
    let app = Router::new().route("/hook", post(|| async {}).route_layer((layer(), dedup)));
    assert_eq!(send(&app, delivery("before", "{}")).await.status, 200);
    app
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_recovers_from_a_connection_that_goes_silent() {
    let server = Server::new("redis");
    let proxy = Proxy::to(server.port).await;
    let app = deduplicating(&server.url_at(proxy.port)).await;
    proxy.silence();
    intake_is_back(&app).await;
    assert_eq!(send(&app, delivery("before", "{}")).await.answer(), (200, DUPLICATE));
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_leaves_a_server_that_has_become_a_replica() {
    let (old, new) = (Server::new("redis"), Server::new("redis"));
    let proxy = Proxy::to(old.port).await;
    let app = deduplicating(&old.url_at(proxy.port)).await;
    let mut admin = redis::Client::open(old.url()).unwrap();
    redis::cmd("REPLICAOF").arg("127.0.0.1").arg(new.port).exec(&mut admin).unwrap();
    proxy.redirect(new.port);
    assert_eq!(send(&app, delivery("after", "{}")).await.status, 200);
}
