//! Handlers as people write them, on PostgreSQL.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool, Row};
use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, Failure, Isolation, Status, Worker};
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::{Effects, inbox_with_event};
use crate::support::servers::{Server, postgres, postgres_url};
use crate::support::*;

type PgAttempt = Attempt<PostgresStore>;

async fn inbox_with(store: &PostgresStore, endpoint: &str, events: usize) -> Inbox<PostgresStore> {
    store.effects().await;
    let inbox = Inbox::new(endpoint, store.clone());
    let app = inbox_app(&inbox, layer());
    let ids = (0..events).map(|n| format!("{endpoint}-{n}"));
    for reply in join_all(ids.map(|id| send(&app, delivery(&id, "{}")))).await {
        assert_eq!(reply.status, 200);
    }
    inbox
}

/// Runs `sql` in each event's transaction. Any failure makes the event dead.
fn running(inbox: &Inbox<PostgresStore>, sql: &str) -> Worker<PostgresStore> {
    let sql = sql.to_owned();
    let worker = inbox.worker(move |_: VerifiedWebhook, mut attempt: PgAttempt| {
        let sql = AssertSqlSafe(sql.clone());
        async move { Ok(attempt.transaction().await?.execute(sql).await.map(drop)?) }
    });
    worker.max_attempts(1)
}

async fn scalar(store: &PostgresStore, sql: &'static str) -> i64 {
    store.pool().fetch_one(sql).await.unwrap().get(0)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn handlers_can_query_the_pool_while_they_hold_their_transactions() {
    let store = postgres().await;
    let pool = store.pool().clone();
    let worker = inbox_with(&store, "a", 200).await.worker(
        move |_: VerifiedWebhook, mut attempt: PgAttempt| {
            let pool = pool.clone();
            async move {
                PostgresStore::add(attempt.transaction().await?).await?;
                pool.execute("SELECT pg_sleep(0.01)").await?;
                Ok(())
            }
        },
    );
    let _worker = start(worker.max_attempts(1));
    all_processed(&store, 200).await;
    assert_eq!(store.effects().await, 200);
    assert_eq!(scalar(&store, "SELECT count(*) FROM webhook_completions").await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn hung_handlers_take_a_bounded_share_and_leave_another_inbox_its_own() {
    let (store, holding) = (postgres().await, Seen::new());
    let record = holding.clone();
    let hung = inbox_with(&store, "hung", 40).await.worker(
        move |_: VerifiedWebhook, mut attempt: PgAttempt| {
            let record = record.clone();
            async move {
                attempt.transaction().await?;
                record.push(());
                std::future::pending::<Result<(), Failure>>().await
            }
        },
    );
    let _hung = start(hung);
    holding.reaches(10).await;
    let _other = start(running(&inbox_with(&store, "other", 40).await, "SELECT 1"));
    all_processed(&store, 40).await;

    join_all((0..20).map(|_| store.pool().execute("SELECT pg_sleep(0.05)"))).await;
    let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()";
    assert!(scalar(&store, open).await <= 30);
    assert_eq!(holding.count(), 10);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_wait_for_a_connection_does_not_count_towards_the_time_limit() {
    let store = postgres().await.transaction_connections(0);
    let worker = running(&inbox_with(&store, "a", 20).await, "SELECT pg_sleep(0.2)");
    let _worker = start(worker.time_limit(ms(2000)));
    all_processed(&store, 20).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_may_set_its_search_path_and_role() {
    let (store, role) = (postgres().await, format!("tenant_{:x}", fastrand::u64(..)));
    let setup = format!(
        "CREATE ROLE {role}; CREATE SCHEMA shop AUTHORIZATION {role};
        CREATE TABLE shop.ledger (who text); ALTER TABLE shop.ledger OWNER TO {role}"
    );
    store.pool().execute(AssertSqlSafe(setup)).await.unwrap();
    let sql = format!(
        "SET LOCAL search_path = shop; SET LOCAL ROLE {role}; INSERT INTO ledger VALUES (current_user)"
    );
    let _worker = start(running(&inbox_with(&store, "a", 20).await, &sql));
    all_processed(&store, 20).await;
    assert_eq!(
        scalar(&store, "SELECT count(*) FROM shop.ledger WHERE who LIKE 'tenant%'").await,
        20
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_serializable_default_fails_no_handler() {
    let url =
        format!("{}?options[default_transaction_isolation]=serializable", postgres_url().await);
    let store = PostgresStore::connect(&url).await.unwrap();
    let sql = "INSERT INTO effects SELECT 1 WHERE current_setting('transaction_isolation') = 'serializable'";
    let _worker = start(running(&inbox_with(&store, "a", 0).await, sql));
    drop(inbox_with(&store, "a", 2000).await);
    all_processed(&store, 2000).await;
    assert_eq!(store.effects().await, 2000);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_snapshot_may_span_renewals_but_not_a_takeover() {
    let store = postgres().await;
    let pool = store.pool().clone();
    let worker = inbox_with(&store, "a", 2).await.worker(
        move |webhook: VerifiedWebhook, mut attempt: PgAttempt| {
            let pool = pool.clone();
            async move {
                attempt.transaction_with(Isolation::RepeatableRead).await?;
                assert!(attempt.transaction_with(Isolation::Serializable).await.is_err());
                let transaction = attempt.transaction().await?;
                PostgresStore::add(transaction).await?;
                let level =
                    transaction.fetch_one("SHOW transaction_isolation").await?.get::<String, _>(0);
                if webhook.id() == "a-0" {
                    transaction.execute("SELECT pg_sleep(2)").await?;
                } else {
                    let steal =
                        "UPDATE webhook_inbox_states SET token = 1, status = 'dead', due_at = NULL
                        WHERE number = (SELECT number FROM webhook_inbox_events WHERE id = 'a-1')";
                    pool.execute(steal).await?;
                }
                Ok(level)
            }
        },
    );
    let _worker = start(worker.lease(ms(1500)).max_attempts(1));
    assert_eq!(settled(&store, "a-0", Status::Processed).await.note.unwrap(), "repeatable read");
    assert_eq!(store.effects().await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_swallowed_error_is_named_as_the_cause() {
    let store = postgres().await;
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: PgAttempt| {
            let transaction = attempt.transaction().await?;
            PostgresStore::add(transaction).await?;
            transaction.execute("INSERT INTO webhook_schema VALUES (1)").await.unwrap_err();
            Ok(())
        },
    );
    let _worker = start(worker);
    let note = settled(&store, "1", Status::Failed).await.note.unwrap();
    assert!(note.contains("an earlier statement") && note.contains("ON CONFLICT"), "{note}");
    assert_eq!(store.effects().await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_is_under_way_beats_the_lapse_of_its_lease() {
    let store = postgres().await;
    let inbox = inbox_with_event(&store).await;
    // This holds up the commit after the completion row is written.
    let slow_commit = "CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_sleep(1.5); RETURN NULL; END $$;
        CREATE TRIGGER linger AFTER INSERT ON webhook_completions
            FOR EACH ROW EXECUTE FUNCTION linger()";
    store.execute(slow_commit).await;
    let first = start(running(&inbox, "INSERT INTO effects VALUES (1)"));
    let sleeping = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'PgSleep'";
    eventually("the commit", async || (scalar(&store, sleeping).await == 1).then_some(())).await;

    drop(first);
    store.execute("UPDATE webhook_inbox_states SET due_at = 0").await;
    sleep(ms(50)).await;
    let _second = start(running(&inbox, "INSERT INTO effects VALUES (1)").poll_interval(ms(5)));
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
    assert_eq!(store.effects().await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_whose_transaction_the_server_ended_is_stopped_and_told_why() {
    let store = postgres().await;
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: PgAttempt| {
            attempt.transaction().await?;
            sleep(Duration::from_secs(3600)).await;
            Ok(())
        },
    );
    let _worker = start(worker.lease(ms(2000)));
    assert!(settled(&store, "1", Status::Failed).await.note.unwrap().contains("sat idle"));
}

async fn handlers_work_through(kind: &'static str) {
    let postgres = Server::new("postgres");
    let pooler = Server::in_front_of(kind, postgres.port);
    let store = PostgresStore::connect(&pooler.url()).await.unwrap();
    let worker = inbox_with(&store, "a", 300).await.worker(
        async |_: VerifiedWebhook, mut attempt: PgAttempt| {
            let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(1);
            insert.execute(attempt.transaction().await?).await?;
            if attempt.number() == 1 { Err("on purpose")? } else { Ok(()) }
        },
    );
    let _worker = start(worker.max_attempts(2).backoff(ms(1), ms(1)).poll_interval(ms(20)));
    all_processed(&store, 300).await;
    assert_eq!(store.effects().await, 300);
    for _ in 0..8 {
        let leaked =
            "SELECT count(*) FROM pg_settings WHERE source = 'session' AND name LIKE 'enable%'";
        assert_eq!(scalar(&store, leaked).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn handlers_work_through_pgbouncer() {
    handlers_work_through("pgbouncer").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer 1.21"]
async fn handlers_work_through_a_recent_pgbouncer() {
    handlers_work_through("pgbouncer-prepared").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_statement_is_interrupted_though_the_pool_sets_a_role() {
    let (url, role) = (postgres_url().await, format!("app_{:x}", fastrand::u64(..)));
    let admin = PgPool::connect(&url).await.unwrap();
    let setup = format!("CREATE ROLE {role}; GRANT ALL ON SCHEMA public TO {role}");
    admin.execute(AssertSqlSafe(setup)).await.unwrap();
    let pool = PgPoolOptions::new().after_connect(move |connection, _| {
        let sql = AssertSqlSafe(format!("SET ROLE {role}"));
        Box::pin(async { connection.execute(sql).await.map(drop) })
    });
    let store = PostgresStore::from_pool(pool.connect(&url).await.unwrap()).await.unwrap();

    let worker = running(&inbox_with(&store, "a", 1).await, PostgresStore::ENDLESS);
    let _worker = start(worker.time_limit(ms(500)));
    settled(&store, "a-0", Status::Dead).await;
    let sleeping = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    assert_eq!(admin.fetch_all(sleeping).await.unwrap().len(), 0);
}
