//! When the PostgreSQL store opens, keeps and closes its connections.

use std::collections::BTreeSet;
use std::time::Duration;

use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool};
use tower_webhook::inbox::{Attempt, Failure, InboxQuery};
use tower_webhook::store::PostgresStore;
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::rig::Rig;
use crate::support::servers::{postgres, postgres_url};
use crate::support::*;

/// A database that is owned by a role of its own, whose sessions a test can list.
struct Database {
    url: String,
    role: String,
    admin: PgPool,
}

impl Database {
    async fn create(connection_limit: i32) -> Self {
        let (url, role) = (postgres_url().await, format!("app_{:x}", fastrand::u64(..)));
        let admin = PgPool::connect(&url).await.unwrap();
        let sql = format!(
            "CREATE ROLE {role} LOGIN CONNECTION LIMIT {connection_limit};
            GRANT ALL ON SCHEMA public TO {role}"
        );
        admin.execute(AssertSqlSafe(sql)).await.unwrap();
        Self { url: url.replace("//postgres@", &format!("//{role}@")), role, admin }
    }

    async fn list_sessions(&self) -> BTreeSet<i32> {
        let query = sqlx::query_scalar("SELECT pid FROM pg_stat_activity WHERE usename = $1");
        query.bind(&self.role).fetch_all(&self.admin).await.unwrap().into_iter().collect()
    }

    async fn wait_for_sessions(&self, predicate: impl Fn(&BTreeSet<i32>) -> bool) -> BTreeSet<i32> {
        eventually("the sessions", async || Some(self.list_sessions().await).filter(&predicate))
            .await
    }
}

async fn hold_transaction(
    _: VerifiedWebhook,
    mut attempt: Attempt<PostgresStore>,
) -> Result<(), Failure> {
    Ok(attempt.transaction().await?.execute("SELECT pg_sleep(0.2)").await.map(drop)?)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn idle_connections_are_closed_except_three_and_close_ends_those() {
    let database = Database::create(-1).await;
    let store = PostgresStore::connect(&database.url).await.unwrap();
    let inbox = Inbox::new("test", store.clone());
    inbox.import((0..30).map(|_| event("{}"))).await.unwrap();
    let worker = start(inbox.worker(hold_transaction));
    all_processed(&store, 30).await;
    worker.stop().await;
    assert!(database.list_sessions().await.len() > 10);

    database.wait_for_sessions(|sessions| sessions.len() == 3).await;
    store.close().await;
    database.wait_for_sessions(BTreeSet::is_empty).await;
    let error = store.stats().await.unwrap_err().to_string();
    assert!(error.contains("closed"), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connections_are_replaced_at_the_maximum_lifetime_of_the_pool() {
    let database = Database::create(-1).await;
    let pool = PgPoolOptions::new().max_lifetime(ms(1500)).connect(&database.url).await.unwrap();
    let store = PostgresStore::from_pool(pool).await.unwrap();
    let rig = Rig::new(&store);
    rig.deliver("before").await;
    let first = database.list_sessions().await;
    database
        .wait_for_sessions(|sessions| sessions.len() >= 3 && sessions.is_disjoint(&first))
        .await;
    rig.deliver("after").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn intake_and_lease_renewal_work_at_the_connection_limit() {
    let database = Database::create(16).await;
    let (store, other) =
        (PostgresStore::connect(&database.url).await, PostgresStore::connect(&database.url).await);
    let (rig, receiver) = (Rig::new(&store.unwrap()), Rig::new(&other.unwrap()));
    let mut held = Vec::new();
    // At the limit, the server refuses the connection at once.
    while let Ok(connection) = PgConnection::connect(&database.url).await {
        held.push(connection);
    }
    assert!(!held.is_empty());

    let worker = rig.worker(async |_, _| {
        tokio::time::sleep(Duration::from_secs(4)).await;
        Ok("done")
    });
    let _worker = start(worker.lease(ms(2000)));
    let ids: Vec<String> = (0..20).map(|index| index.to_string()).collect();
    futures_util::future::join_all(ids.iter().map(|id| receiver.deliver(id))).await;
    let sql = "SELECT FROM webhook_inbox_states WHERE status = 'processed' HAVING count(*) = 20";
    eventually("all events", async || database.admin.fetch_optional(sql).await.unwrap()).await;
    assert_eq!(rig.runs.count(), 20);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_connection_is_kept_after_an_sql_error() {
    let store = postgres().await;
    let sql = "ALTER TABLE webhook_inbox_events
        ADD CHECK (id <> 'refused'), ADD session int DEFAULT pg_backend_pid()";
    store.execute(sql).await;
    // With an order key, the insert runs in a transaction that the error aborts.
    let keyed = Inbox::new("keyed", store.clone()).one_at_a_time(|_| Some("key".into()));
    for inbox in [keyed, Inbox::new("plain", store.clone())] {
        inbox.import([event("{}")]).await.unwrap();
        inbox.import([event("{}").id("refused")]).await.unwrap_err();
        inbox.import([event("{}")]).await.unwrap();
    }
    let sql = "SELECT count(*), count(DISTINCT session) FROM webhook_inbox_events";
    let counts: (i64, i64) = sqlx::query_as(sql).fetch_one(store.pool()).await.unwrap();
    assert_eq!(counts, (4, 1));
}
