//! Failovers to a standby, and databases that were copied.

use sqlx::{Connection, Executor, PgConnection, Row};
use tokio::sync::Semaphore;
use tower_webhook::inbox::{Attempt, Failure, Status};
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, VerifiedWebhook};
use tracing::instrument::WithSubscriber;

use crate::support::effects::{Effects, inbox_with_event};
use crate::support::log::Log;
use crate::support::proxy::Proxy;
use crate::support::servers::{Server, postgres_url};
use crate::support::*;

async fn wait_for_row(url: &str, sql: &'static str) {
    let query = async || PgConnection::connect(url).await.ok()?.fetch_optional(sql).await.ok()?;
    eventually(sql, query).await;
}

async fn set_system_setting(url: &str, statement: &'static str) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    connection.execute(statement).await.unwrap();
    connection.execute("SELECT pg_reload_conf()").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_event_runs_again_if_a_failover_loses_its_commit() {
    let primary = Server::new("postgres");
    let proxy = Proxy::to(primary.port).await;
    let store = PostgresStore::connect(&primary.url_at(proxy.port)).await.unwrap();
    let inbox = inbox_with_event(&store).await;
    let standby = Server::in_front_of("standby", primary.port);

    let (gate, runs) = (&*Box::leak(Box::new(Semaphore::new(0))), Seen::new());
    let handler =
        async move |_: VerifiedWebhook, mut attempt: Attempt<PostgresStore>, runs: Seen<()>| {
            drop(gate.acquire().await?);
            runs.push(());
            Ok::<_, Failure>(PostgresStore::add(attempt.transaction().await?).await?)
        };
    let _worker = start(inbox.handlers(runs.clone()).on("*", handler).worker());

    // The standby gets the claim, and not the handler's commit.
    wait_for_row(&standby.url(), "SELECT FROM webhook_inbox_states WHERE status = 'processing'")
        .await;
    set_system_setting(&standby.url(), "ALTER SYSTEM SET primary_conninfo = ''").await;
    wait_for_row(&primary.url(), "SELECT WHERE NOT EXISTS (SELECT FROM pg_stat_replication)").await;
    // This lock keeps the worker from recording the success on the primary.
    let mut blocker = PgConnection::connect(&primary.url()).await.unwrap();
    blocker.execute("BEGIN; LOCK webhook_history").await.unwrap();
    gate.add_permits(1);
    wait_for_row(&primary.url(), "SELECT FROM effects").await;

    wait_for_row(&standby.url(), "SELECT WHERE pg_promote()").await;
    proxy.redirect(standby.port);
    tokio::task::block_in_place(|| primary.crash());
    let promoted = PostgresStore::connect(&standby.url()).await.unwrap();
    let event = settled(&promoted, "1", Status::Processed).await;
    assert_eq!((promoted.effects().await, runs.count(), event.attempts), (1, 2, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_duplicate_is_not_acknowledged_before_a_synchronous_standby_has_it() {
    let primary = Server::new("postgres");
    let store = PostgresStore::connect(&primary.url()).await.unwrap();
    let app = inbox_app(&inbox_with_event(&store).await, layer());
    set_system_setting(&primary.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    let is_refused = async || {
        let reply = send(&app, delivery(&fastrand::u64(..).to_string(), "{}")).await;
        (reply.status == 503).then_some(())
    };
    eventually("commits to wait for a standby", is_refused).await;
    assert_eq!(send(&app, delivery("1", "{}")).await.refusal(), (503, "store-failed"));

    let _standby = Server::in_front_of("standby", primary.port);
    let is_acknowledged =
        async || (send(&app, delivery("1", "{}")).await.body == DUPLICATE).then_some(());
    eventually("the standby", is_acknowledged).await;
    assert_eq!(count(&store, Status::Processed).await, 0, "a duplicate is not counted");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connecting_warns_if_no_standby_is_synchronous() {
    let (primary, log) = (Server::new("postgres"), Log::default());
    let is_warning_logged = async || {
        PostgresStore::connect(&primary.url()).with_subscriber(log.subscriber()).await.unwrap();
        log.take().contains("has no synchronous standby")
    };
    assert!(!is_warning_logged().await);
    let _standby = Server::in_front_of("standby", primary.port);
    wait_for_row(&primary.url(), "SELECT FROM pg_stat_replication").await;
    assert!(is_warning_logged().await);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_sequence_that_is_behind_the_stored_events_is_advanced() {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    drop(inbox_with_event(&store).await);
    store.execute("ALTER SEQUENCE webhook_events_number_seq RESTART").await;

    let copy = PostgresStore::connect(&url).await.unwrap();
    let next = copy.pool().fetch_one("SELECT nextval('webhook_events_number_seq')").await.unwrap();
    assert_eq!(next.get::<i64, _>(0), 2);
    let app = inbox_app(&Inbox::new("test", copy), layer());
    assert_eq!(send(&app, delivery("2", "{}")).await.answer(), (200, FIRST_TIME));
}
