//! Handlers' writes, on either database.

use futures_util::FutureExt;
use sqlx::{Connection, Executor, Row};
use tower_webhook::Inbox;
use tower_webhook::inbox::InboxStore;
use tower_webhook::store::{PostgresStore, SqliteStore};

use super::*;

/// A store with a table of effects.
pub trait Effects: InboxStore {
    /// A statement that runs for minutes.
    const ENDLESS: &str;

    fn run(
        connection: &mut Self::Connection,
        sql: &'static str,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn execute(&self, sql: &'static str) -> impl Future<Output = ()> + Send;

    async fn effects(&self) -> i64;

    /// Adds an effect in a nested transaction, which it then commits or drops.
    fn add_nested(
        connection: &mut Self::Connection,
        keep: bool,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    /// Drops a nested `begin()` that has started and not finished.
    fn cancel_nested(connection: &mut Self::Connection) -> impl Future<Output = ()> + Send;

    fn add(connection: &mut Self::Connection) -> impl Future<Output = sqlx::Result<()>> + Send {
        Self::run(connection, "INSERT INTO effects VALUES (1)")
    }
}

macro_rules! effects {
    ($store:ty, $endless:expr) => {
        impl Effects for $store {
            const ENDLESS: &str = $endless;

            async fn add_nested(connection: &mut Self::Connection, keep: bool) -> sqlx::Result<()> {
                let mut nested = connection.begin().await?;
                Self::add(&mut nested).await?;
                if keep { nested.commit().await } else { Ok(()) }
            }

            async fn cancel_nested(connection: &mut Self::Connection) {
                // An answer can come before the first poll ends.
                while let Some(nested) = connection.begin().now_or_never() {
                    drop(nested);
                }
            }

            async fn run(connection: &mut Self::Connection, sql: &'static str) -> sqlx::Result<()> {
                connection.execute(sql).await.map(drop)
            }

            async fn execute(&self, sql: &'static str) {
                self.pool().execute(sql).await.unwrap();
            }

            async fn effects(&self) -> i64 {
                self.pool()
                    .execute("CREATE TABLE IF NOT EXISTS effects (n INTEGER)")
                    .await
                    .unwrap();
                self.pool().fetch_one("SELECT count(*) FROM effects").await.unwrap().get(0)
            }
        }
    };
}
effects!(
    SqliteStore,
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e10) SELECT max(i) FROM n"
);
effects!(PostgresStore, "SELECT pg_sleep(300)");

pub async fn inbox_with_event<S: Effects>(store: &S) -> Inbox<S> {
    assert_eq!(store.effects().await, 0);
    let inbox = Inbox::new("test", store.clone());
    assert_eq!(send(&inbox_app(&inbox, layer()), delivery("1", "{}")).await.status, 200);
    inbox
}
