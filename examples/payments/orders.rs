//! The `orders` table.
//!
//! The demo runs on both SQLite and PostgreSQL, so a macro gives both kinds of connection the same
//! functions. An application with one database would write plain functions, as `examples/stripe`
//! does.

use serde::Serialize;
use sqlx::{Executor, PgConnection, SqliteConnection};

#[derive(Serialize)]
pub(crate) struct Order {
    id: String,
    status: String,
    version: i64,
    captured: i64,
}

/// The check keeps SQLite from turning a sum that overflows into a float.
const CREATE_TABLE: &str = "CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, status TEXT NOT NULL, version BIGINT NOT NULL,
    captured BIGINT NOT NULL CHECK (captured = CAST(captured AS BIGINT)))";

/// Events arrive in any order, so only a newer version may change the status.
const SET_STATUS: &str = "INSERT INTO orders VALUES ($1, $2, $3, 0)
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, version = excluded.version
    WHERE excluded.version > orders.version";

/// This is not idempotent: only the inbox keeps a payment from counting twice.
const CAPTURE: &str = "INSERT INTO orders VALUES ($1, 'new', 0, $2)
    ON CONFLICT (id) DO UPDATE SET captured = orders.captured + excluded.captured";

const FIND: &str = "SELECT id, status, version, captured FROM orders WHERE id = $1";

pub(crate) trait Orders: Send {
    fn create_table(&mut self) -> impl Future<Output = sqlx::Result<()>> + Send;

    /// Returns whether `version` was newer than the order's.
    fn set_status(
        &mut self,
        id: &str,
        status: &str,
        version: i64,
    ) -> impl Future<Output = sqlx::Result<bool>> + Send;

    fn capture(&mut self, id: &str, amount: i64) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn find(&mut self, id: &str) -> impl Future<Output = sqlx::Result<Option<Order>>> + Send;
}

macro_rules! impl_orders {
    ($connection:ty) => {
        impl Orders for $connection {
            async fn create_table(&mut self) -> sqlx::Result<()> {
                // Of replicas that race to create it, the losers fail once.
                if self.execute(CREATE_TABLE).await.is_err() {
                    self.execute(CREATE_TABLE).await?;
                }
                Ok(())
            }

            async fn set_status(
                &mut self,
                id: &str,
                status: &str,
                version: i64,
            ) -> sqlx::Result<bool> {
                let query = sqlx::query(SET_STATUS).bind(id).bind(status).bind(version);
                Ok(query.execute(self).await?.rows_affected() > 0)
            }

            async fn capture(&mut self, id: &str, amount: i64) -> sqlx::Result<()> {
                sqlx::query(CAPTURE).bind(id).bind(amount).execute(self).await.map(drop)
            }

            async fn find(&mut self, id: &str) -> sqlx::Result<Option<Order>> {
                let row = sqlx::query_as(FIND).bind(id).fetch_optional(self).await?;
                Ok(row.map(|(id, status, version, captured)| Order {
                    id,
                    status,
                    version,
                    captured,
                }))
            }
        }
    };
}

impl_orders!(SqliteConnection);
impl_orders!(PgConnection);
