//! One commit for all that is waiting: first handlers' transactions, one after another and each
//! under a savepoint, and then the store's own writes. Nobody is answered before the commit.
//!
//! A savepoint does not fully isolate a handler. `ROLLBACK`, `INSERT OR ROLLBACK` and an
//! interrupted write undo the whole group, and a deferred constraint fails its commit. The store's
//! writes are then redone at once, and the other handlers run again, each alone.

use std::time::{Duration, Instant};

use sqlx::error::ErrorKind;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Connection};

use super::connection::{WriteConnection, lasting};
use super::transaction::Ending;
use super::writer::{Write, Writer};
use super::{SqliteTransaction, statements};
use crate::inbox::store::{Change, TransactionError};
use crate::runtime::lock;
use crate::store::{StoreError, stale};

/// How long to wait for another process to finish writing.
const BUSY_LIMIT: Duration = Duration::from_secs(10);
/// After this no more handlers join a group, since intake is waiting for its commit.
const HANDLERS_LIMIT: Duration = Duration::from_millis(10);

/// The handlers that have run in the open transaction.
struct Group<'a> {
    writer: &'a Writer,
    endings: Vec<(i64, Ending)>,
    is_exclusive: bool,
}

pub(super) async fn commit_what_waits(writer: &Writer, slot: &mut Option<WriteConnection>) {
    // A handler that blocks could stall this task while it holds the write lock, and so keep leases
    // from being renewed. A transaction is therefore left open only for handlers.
    let lone_write = {
        let mut queue = lock(&writer.queue);
        if queue.handlers.find_next(false).is_none() { queue.writes.pop_front() } else { None }
    };
    if let Some(write) = lone_write {
        return write_alone(writer, slot, write).await;
    }
    let connection = match begin(writer, slot).await {
        Ok(connection) => connection,
        Err(error) => return lock(&writer.queue).fail_all(&error.into()),
    };

    let mut group = Group { writer, endings: Vec::new(), is_exclusive: false };
    let is_intact = group.run_handlers(connection, slot).await;
    let mut writes = Vec::from(std::mem::take(&mut lock(&writer.queue).writes));
    writes.retain(|write| !write.reply.is_closed());
    let is_committed = match slot {
        Some(connection) if is_intact => group.commit(connection, &mut writes).await,
        _ => false,
    };
    if !is_committed {
        reset(slot).await;
        group.hand_back();
    }
    for write in writes {
        write_alone(writer, slot, write).await;
    }
}

async fn begin(
    writer: &Writer,
    slot: &mut Option<WriteConnection>,
) -> sqlx::Result<WriteConnection> {
    let mut connection = writer.connection(slot).await?;
    let sql = "BEGIN IMMEDIATE; SAVEPOINT webhook_handler";
    connection.run_when_free(sql, Default::default(), lasting(BUSY_LIMIT)).await.map(|_| connection)
}

/// Takes one round trip to the connection's thread.
async fn write_alone(writer: &Writer, slot: &mut Option<WriteConnection>, write: Write) {
    let Write { statement: (sql, arguments), reply, .. } = write;
    if reply.is_closed() {
        return;
    }
    let sql = AssertSqlSafe(format!("BEGIN IMMEDIATE; {}; COMMIT", sql.as_str()));
    let has_time = lasting(BUSY_LIMIT);
    let result = async {
        let connection = writer.connection(slot).await?;
        let is_wanted = || has_time() && !reply.is_closed();
        slot.insert(connection).run_when_free(sql, arguments, is_wanted).await
    };
    let result = result.await;
    if result.is_err() {
        reset(slot).await;
    }
    reply.send(result.map_err(Into::into)).ok();
}

async fn reset(slot: &mut Option<WriteConnection>) {
    if let Some(connection) = slot
        && !connection.reset().await
    {
        *slot = None;
    }
}

impl Group<'_> {
    /// Leaves the connection in `slot`, and returns whether the transaction is still intact.
    async fn run_handlers(
        &mut self,
        mut connection: WriteConnection,
        slot: &mut Option<WriteConnection>,
    ) -> bool {
        let (has_time, mut is_intact) = (lasting(HANDLERS_LIMIT), true);
        while is_intact && !self.is_exclusive && (self.endings.is_empty() || has_time()) {
            let next = lock(&self.writer.queue).pop_handler(self.endings.is_empty());
            let Some(handler) = next else { break };
            let lent_at = Instant::now();
            let (transaction, returned) = SqliteTransaction::lend(connection);
            if let Err(Ok(unwanted)) = handler.reply.send(Ok(transaction)) {
                connection = unwanted.connection;
                connection.stop_watching();
                continue;
            }
            let returned = returned.await;
            lock(&self.writer.queue).handlers.record_duration(handler.shares, lent_at.elapsed());
            let Ok((back, ending)) = returned else { return false };
            (connection, self.is_exclusive) = (back, handler.runs_alone);

            let result = match &ending.success {
                Some(success) => keep(&mut connection, success).await,
                None => undo(&mut connection).await.map(|()| Savepoint::Settled),
            };
            is_intact = result.is_ok();
            match result {
                Ok(Savepoint::Settled) => self.endings.push((handler.event, ending)),
                Ok(Savepoint::Stale) => _ = ending.reply.send(Err(stale().into())),
                Err(error) => _ = ending.reply.send(Err(error)),
            }
        }
        *slot = Some(connection);
        is_intact
    }

    /// Answers and removes the handlers and the writes that it commits. If it fails, it answers
    /// only a handler that is known to be the cause.
    async fn commit(&mut self, connection: &mut WriteConnection, writes: &mut Vec<Write>) -> bool {
        let shared = if self.is_exclusive { &[] } else { &writes[..] };
        match self.send(connection, shared).await {
            Ok(results) => {
                for (write, rows) in writes.drain(..results.len()).zip(results) {
                    write.reply.send(Ok(rows)).ok();
                }
                self.endings.drain(..).for_each(|(_, ending)| _ = ending.reply.send(Ok(())));
                true
            }
            Err(error) => {
                let is_alone = self.endings.len() == 1 && shared.is_empty();
                if let Some((_, ending)) = self.endings.pop_if(|_| is_alone) {
                    ending.reply.send(Err(error.into())).ok();
                }
                false
            }
        }
    }

    async fn send(
        &self,
        connection: &mut WriteConnection,
        writes: &[Write],
    ) -> Result<Vec<Vec<SqliteRow>>, StoreError> {
        let successes: Vec<Change> =
            self.endings.iter().filter_map(|(_, ending)| ending.success.clone()).collect();
        // Under a savepoint, SQLite would copy each page before it changes it.
        let mut prefix = "RELEASE webhook_handler;";
        let mut run = async |(sql, arguments): statements::Statement| {
            let sql = AssertSqlSafe(format!("{}{}", std::mem::take(&mut prefix), sql.as_str()));
            sqlx::query_with(sql, arguments).fetch_all(&mut connection.inner).await
        };
        if !successes.is_empty() {
            let rows = run(statements::apply(&successes)?).await?;
            if statements::applied(&rows)?.len() < successes.len() {
                return Err(stale());
            }
        }
        let mut results = Vec::with_capacity(writes.len());
        for write in writes {
            results.push(run(write.statement.clone()).await?);
        }
        Ok(connection.execute("COMMIT").await.map(|()| results)?)
    }

    fn hand_back(self) {
        let mut queue = lock(&self.writer.queue);
        for (event, ending) in self.endings {
            queue.remember_undone(event);
            ending.reply.send(Err(TransactionError::Undone)).ok();
        }
    }
}

/// What became of a handler's savepoint, in a transaction that is still intact.
enum Savepoint {
    /// It was released or rolled back, as the handler's result requires.
    Settled,
    /// It was rolled back, because the event no longer has the attempt's token.
    Stale,
}

/// Takes the connection back from a handler that succeeded. The statement also waits for any whose
/// future the handler dropped.
async fn keep(
    connection: &mut WriteConnection,
    success: &Change,
) -> Result<Savepoint, TransactionError> {
    // The insert violates a constraint if the token is stale, which stops the statements after it.
    const RELEASE: &str = "INSERT INTO webhook_completions (number) SELECT NULL
        WHERE NOT EXISTS (SELECT 1 FROM webhook_inbox_states WHERE number = ?1 AND token = ?2);
        RELEASE webhook_handler; SAVEPOINT webhook_handler";
    let release = sqlx::query(RELEASE).bind(success.state.number).bind(success.expected_token);
    let result = release.execute(&mut connection.inner).await;
    let watch = connection.stop_watching();
    if watch.tried_to_commit || watch.rolled_back {
        return Err(TransactionError::Ended);
    }
    let savepoint = match result {
        Err(sqlx::Error::Database(error)) if error.kind() == ErrorKind::NotNullViolation => {
            connection.execute("ROLLBACK TO webhook_handler").await.map(|()| Savepoint::Stale)
        }
        result => result.map(|_| Savepoint::Settled),
    };
    Ok(savepoint.map_err(StoreError::from)?)
}

/// Takes the connection back from a handler that failed. SQLite itself rolls back on some errors,
/// such as a full disk, so a rollback does not show that the handler did wrong.
async fn undo(connection: &mut WriteConnection) -> Result<(), TransactionError> {
    connection.interrupt();
    connection.inner.ping().await.ok();
    let watch = connection.stop_watching();
    if watch.tried_to_commit {
        return Err(TransactionError::Ended);
    }
    if watch.rolled_back || !connection.inner.is_in_transaction() {
        return Err(StoreError::new("the transaction was rolled back").into());
    }
    Ok(connection.execute("ROLLBACK TO webhook_handler").await.map_err(StoreError::from)?)
}
