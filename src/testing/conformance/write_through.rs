//! Lets the inbox suite write on a handler's connection, whose type it knows nothing about.

use crate::inbox::InboxStore;
use crate::store::{MemoryStore, StoreError};

/// What [`check_inbox_store`](super::check_inbox_store) needs in order to check that a handler's
/// writes commit together with the event's success, and never without it.
pub trait WriteThrough: InboxStore {
    /// Records any retention for `endpoint` as `StateStore::update_endpoint` would, but on
    /// `connection`. Returns `false` if the store has no database that handlers can write to.
    fn write_retention(
        connection: &mut Self::Connection,
        endpoint: &str,
    ) -> impl Future<Output = Result<bool, StoreError>>;
}

impl WriteThrough for MemoryStore {
    async fn write_retention((): &mut (), _: &str) -> Result<bool, StoreError> {
        Ok(false)
    }
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
macro_rules! with_sql {
    ($store:ty) => {
        impl WriteThrough for $store {
            async fn write_retention(
                connection: &mut Self::Connection,
                endpoint: &str,
            ) -> Result<bool, StoreError> {
                let sql = "INSERT INTO webhook_endpoints (endpoint, body_retention, key_retention) \
                    VALUES ($1, 0, 0)";
                sqlx::query(sql).bind(endpoint).execute(connection).await?;
                Ok(true)
            }
        }
    };
}

#[cfg(feature = "sqlite")]
with_sql!(crate::store::SqliteStore);
#[cfg(feature = "postgres")]
with_sql!(crate::store::PostgresStore);
