//! Makes a pause wait for the claims that are in progress.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::database::Database;
use crate::store::StoreError;
use crate::store::sql::Sql;
use crate::store::sql::rows::Columns;

/// Longer than the `statement_timeout` of a claim.
const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Waits for the transactions that are writing to the states now. Call it after a pause has
/// committed. A statement locks the table before it takes its snapshot, so any other claim sees the
/// pause, and claims need no lock of their own.
pub(super) async fn wait_for_claims(database: &Database) -> Result<(), StoreError> {
    const WRITERS: &str = "SELECT virtualtransaction FROM pg_locks
        WHERE relation = 'webhook_inbox_states'::regclass AND mode = 'RowExclusiveLock' AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let list_writers = async || -> Result<Vec<String>, StoreError> {
        database.read(WRITERS.to_owned(), &[]).await?.iter().map(|row| row.text(0)).collect()
    };
    let (deadline, mut remaining) = (Instant::now() + TIMEOUT, list_writers().await?);
    while !remaining.is_empty() {
        if Instant::now() >= deadline {
            return Err(StoreError::new(format!(
                "the endpoint is paused, but a transaction that may be claiming events is still \
                 open after {TIMEOUT:?}; look for it in `pg_stat_activity`"
            )));
        }
        sleep(POLL_INTERVAL).await;
        let current = list_writers().await?;
        remaining.retain(|transaction| current.contains(transaction));
    }
    Ok(())
}
