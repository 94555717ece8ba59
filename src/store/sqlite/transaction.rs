//! A handler's turn on the write connection.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use sqlx::SqliteConnection;
use tokio::sync::oneshot;

use super::connection::WriteConnection;
use super::writer::interrupted;
use crate::inbox::Failure;
use crate::inbox::store::{Change, Interruption, TransactionError};

/// How long a handler may hold up every other write.
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// The transaction of a handler on a [`SqliteStore`](super::SqliteStore). Handlers see only the
/// connection inside it.
pub struct SqliteTransaction {
    // First, so that it closes before the writer goes on.
    pub(super) connection: WriteConnection,
    back: oneshot::Sender<(WriteConnection, Ending)>,
}

/// How a handler ended. It is told the result once its group has committed.
pub(super) struct Ending {
    /// `None` if the handler failed.
    pub(super) success: Option<Change>,
    pub(super) reply: oneshot::Sender<Result<(), TransactionError>>,
}

impl SqliteTransaction {
    /// The receiver gets the connection back, unless the transaction is dropped.
    pub(super) fn lend(
        connection: WriteConnection,
    ) -> (Self, oneshot::Receiver<(WriteConnection, Ending)>) {
        // The worker's timer should come first, since it gives the better message.
        connection.start_watching(TIME_LIMIT + TIME_LIMIT / 8);
        let (back, returned) = oneshot::channel();
        (Self { connection, back }, returned)
    }

    pub(super) fn time_limit() -> Interruption {
        let overdue = tokio::time::Instant::now() + TIME_LIMIT;
        Box::pin(async move {
            tokio::time::sleep_until(overdue).await;
            Failure::from(format!(
                "the handler held its transaction, and with it the database's only write lock, for \
                 {TIME_LIMIT:?}; do slow work before `transaction()`, and write only through it"
            ))
        })
    }

    /// Keeps the handler's writes if there is a `success`, and otherwise undoes them.
    pub(super) async fn end(self, success: Option<Change>) -> Result<(), TransactionError> {
        let (reply, result) = oneshot::channel();
        self.back.send((self.connection, Ending { success, reply })).ok();
        result.await.unwrap_or_else(|_| Err(interrupted().into()))
    }
}

impl Deref for SqliteTransaction {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.connection.inner
    }
}

impl DerefMut for SqliteTransaction {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.connection.inner
    }
}

impl fmt::Debug for SqliteTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteTransaction").finish_non_exhaustive()
    }
}
