//! Handlers' transactions: their connections, the guard against a handler's own `COMMIT`, and the
//! completion row.

use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Row};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use super::connections::{Connections, InUse, Session};
use super::database::{DURABLE, Database, Plan, WORK_LIMIT, unprepared};
use super::health::{has_code, is_unusable};
use crate::inbox::store::{
    BeginRequest, Change, Completion, Interruption, Lease, TransactionError,
};
use crate::inbox::{Failure, Isolation};
use crate::runtime::{lock, within};
use crate::store::sql::{Sql, completion};
use crate::store::{StoreError, millis};

/// How many connections the handlers of all inboxes share, unless the application says otherwise.
const SHARED_CONNECTIONS: usize = 10;
/// How many more each inbox has for lanes that hold none.
const RESERVED_CONNECTIONS: usize = 2;

/// Stops a handler from committing. PostgreSQL runs the query of a `WITH HOLD` cursor at commit,
/// and this query fails. The worker closes the cursor before its own commit.
///
/// Closing it also reveals a transaction that was ended or aborted, which `COMMIT` does not report.
/// In an aborted transaction, the savepoint shows whether it is ours or one that the handler began.
const GUARD: &str = "DECLARE webhook_guard CURSOR WITH HOLD FOR \
    SELECT current_setting('a handler must not commit the transaction of its worker'); \
    SAVEPOINT webhook_guard";

const WATCH_INTERVAL: Duration = Duration::from_secs(5);
const COMMIT_LIMIT: Duration = Duration::from_secs(30);
/// A rollback that takes longer is waiting for one of the handler's statements.
const CANCEL_AFTER: Duration = Duration::from_millis(250);
const TERMINATE_AFTER: Duration = Duration::from_secs(2);

/// The transaction of a handler on a [`PostgresStore`](super::PostgresStore). Handlers see only the
/// connection inside it.
pub struct PostgresTransaction {
    held: InUse,
    backend: Backend,
    /// The role at the start, as a quoted identifier.
    role: String,
    _first_in_lane: Option<OwnedSemaphorePermit>,
}

/// Identifies a transaction to the server's other sessions, also behind a pooler.
#[derive(Clone, Copy)]
struct Backend {
    pid: i32,
    /// In microseconds since 1970.
    began_at: i64,
}

pub(super) struct Transactions {
    database: Database,
    connections: Arc<Connections>,
    /// How many permits `connections` has, in use or not.
    size: Mutex<usize>,
    reserves: Mutex<HashMap<String, Reserve>>,
    /// The schema of our tables, as a quoted identifier. A handler may change the search path.
    pub(super) schema: String,
}

/// Lets an inbox's lanes go on while other handlers hang on to the shared connections.
struct Reserve {
    connections: Arc<Semaphore>,
    /// One permit for each lane, which one of its transactions holds.
    lanes: HashMap<String, Arc<Semaphore>>,
}

impl Transactions {
    pub(super) fn new(database: &Database, schema: String) -> Arc<Self> {
        let connections = Connections::new(&database.connector, SHARED_CONNECTIONS, &[]);
        Arc::new(Self {
            database: database.clone(),
            connections,
            size: Mutex::new(SHARED_CONNECTIONS),
            reserves: Mutex::default(),
            schema,
        })
    }

    /// It cannot take away the connections that handlers hold at this moment.
    pub(super) fn resize(&self, wanted: usize) {
        let (mut size, permits) = (lock(&self.size), &self.connections.permits);
        permits.add_permits(wanted.saturating_sub(*size));
        *size = wanted.max(*size) - permits.forget_permits(size.saturating_sub(wanted));
    }

    pub(super) async fn close(&self) {
        self.connections.close().await;
    }

    pub(super) async fn begin(
        &self,
        request: BeginRequest<'_>,
    ) -> Result<(PostgresTransaction, Interruption), StoreError> {
        let isolation = match request.isolation {
            None => "",
            Some(Isolation::ReadCommitted) => "ISOLATION LEVEL READ COMMITTED",
            Some(Isolation::RepeatableRead) => "ISOLATION LEVEL REPEATABLE READ",
            Some(Isolation::Serializable) => "ISOLATION LEVEL SERIALIZABLE",
        };
        let idle = millis(request.lease).clamp(1, i32::MAX.into());
        let is_direct = self.database.route.is_direct();
        let access_mode = if is_direct { "READ WRITE" } else { "" };
        let sql = format!(
            "BEGIN {isolation} {access_mode}; {GUARD};
            SELECT pg_backend_pid(), (date_part('epoch', now()) * 1e6)::bigint,
                quote_ident(current_setting('role')), current_setting('transaction_read_only'),
                set_config('idle_in_transaction_session_timeout', '{idle}', TRUE), {DURABLE}"
        );

        let (mut permit, _first_in_lane) = self.permit(request).await?;
        loop {
            let mut held = self.connections.acquire(permit).await?;
            let begin = begin(&mut held.session, &sql, is_direct);
            let row = match self.database.connector.health.observe(WORK_LIMIT, begin).await {
                Err(error) if is_unusable(&error) && held.session.was_idle => {
                    permit = held.discard();
                    continue;
                }
                result => result?,
            };
            let backend = Backend { pid: row.try_get(0)?, began_at: row.try_get(1)? };
            let interruption = Box::pin(watch(self.database.clone(), backend, Instant::now()));
            return Ok((
                PostgresTransaction { held, backend, role: row.try_get(2)?, _first_in_lane },
                interruption,
            ));
        }
    }

    /// A lane that holds no connection may take one of its inbox's reserved ones.
    async fn permit(
        &self,
        request: BeginRequest<'_>,
    ) -> Result<(OwnedSemaphorePermit, Option<OwnedSemaphorePermit>), StoreError> {
        let (reserved, first_in_lane) = {
            let mut all = lock(&self.reserves);
            let reserve = all.entry(request.endpoint.into()).or_insert_with(|| Reserve {
                connections: Semaphore::new(RESERVED_CONNECTIONS).into(),
                lanes: HashMap::new(),
            });
            reserve.lanes.retain(|_, gate| Arc::strong_count(gate) > 1);
            let gate = reserve
                .lanes
                .entry(request.lane.into())
                .or_insert_with(|| Semaphore::new(1).into());
            (Arc::clone(&reserve.connections), Arc::clone(gate))
        };
        let from_reserve = async {
            let first = Arc::clone(&first_in_lane).acquire_owned().await?;
            reserved.acquire_owned().await.map(|permit| (permit, Some(first)))
        };
        let shared = tokio::select! {
            biased;
            permit = self.connections.permit() => permit?,
            permits = from_reserve => return permits.map_err(StoreError::new),
        };
        Ok((shared, first_in_lane.try_acquire_owned().ok()))
    }

    /// The completion, the commit and the reset of the session take one round trip. Deferred
    /// triggers run first, while the handler's role is still set.
    pub(super) async fn commit(
        &self,
        mut transaction: PostgresTransaction,
        success: &Change,
    ) -> Result<(), TransactionError> {
        let lease = Lease { number: success.state.number, token: success.expected_token };
        let done =
            Completion { note: success.state.note.clone(), follow_ups: success.follow_ups.clone() };
        let (role, completion) =
            (&transaction.role, completion::statement::<Database>(&self.schema, lease, &done));
        let reset = transaction.held.session.reset_sql.as_deref().unwrap_or_default();
        let sql = format!(
            "CLOSE webhook_guard; SET CONSTRAINTS ALL IMMEDIATE; SET ROLE {role}; {completion};
            COMMIT; {reset}"
        );
        let error = match within(COMMIT_LIMIT, transaction.execute(AssertSqlSafe(sql))).await {
            Some(Ok(_)) => {
                self.release(transaction);
                return Ok(());
            }
            Some(Err(error)) if was_ended(&error) => return Err(TransactionError::Ended),
            Some(Err(error)) if has_code(&error, &[ABORTED]) => TransactionError::Aborted,
            Some(Err(error)) => StoreError::from(error).into(),
            None => StoreError::new(format!("the commit got no answer in {COMMIT_LIMIT:?}")).into(),
        };
        // After any other error our own `COMMIT` may have ended the transaction.
        match (error, self.rollback(transaction).await) {
            (TransactionError::Aborted, Err(ended @ TransactionError::Ended)) => Err(ended),
            (error, _) => Err(error),
        }
    }

    pub(super) async fn rollback(
        &self,
        mut transaction: PostgresTransaction,
    ) -> Result<(), TransactionError> {
        let backend = transaction.backend;
        // sqlx answers a cancelled nested `begin()` with a full `ROLLBACK`. If that has not been
        // sent yet, as when it was the worker that stopped the handler, then nothing has escaped.
        if !transaction.is_in_transaction() {
            let is_open = backend.select(&self.database, "1").await;
            return if is_open { Ok(()) } else { Err(TransactionError::Ended) };
        }
        let mut is_signalled = false;
        let interrupt = async {
            sleep(CANCEL_AFTER).await;
            is_signalled = true;
            backend.select(&self.database, "pg_cancel_backend(pid)").await;
            sleep(TERMINATE_AFTER).await;
            backend.select(&self.database, "pg_terminate_backend(pid)").await;
        };
        let result = tokio::select! {
            biased;
            result = roll_back(&mut transaction) => result,
            () = interrupt => return Err(StoreError::new("the rollback got no answer").into()),
        };
        match result {
            Err(error) if was_ended(&error) => return Err(TransactionError::Ended),
            Err(error) => return Err(StoreError::from(error).into()),
            // Do not reuse the connection: the cancel signal could still hit the next handler.
            Ok(()) if is_signalled => {}
            Ok(()) => self.release(transaction),
        }
        Ok(())
    }

    fn release(&self, transaction: PostgresTransaction) {
        if transaction.is_in_transaction() {
            self.connections.release(transaction.held);
        }
    }
}

async fn begin(session: &mut Session, sql: &str, is_direct: bool) -> sqlx::Result<PgRow> {
    let connection = &mut session.connection;
    if session.reset_sql.is_none() {
        session.reset_sql = Some(prepare_session(connection, is_direct).await?);
    }
    let read_only = || std::io::Error::other("the server is read-only").into();
    let rows = match connection.fetch_all(AssertSqlSafe(sql)).await {
        // A standby refuses `READ WRITE` as an unsupported feature.
        Err(error) if has_code(&error, &["0A000"]) => return Err(read_only()),
        rows => rows?,
    };
    let row = rows.into_iter().next().ok_or(sqlx::Error::RowNotFound)?;
    if row.try_get::<&str, _>(3)? == "off" { Ok(row) } else { Err(read_only()) }
}

/// Prepares a new connection for handlers, and returns SQL that undoes a handler's `SET`s. That SQL
/// repeats the settings that the application's `after_connect` hook has made.
async fn prepare_session(connection: &mut PgConnection, is_direct: bool) -> sqlx::Result<String> {
    // The hook may have made a setting that its final role may not make, hence `SET ROLE NONE`.
    const RESTORE_SETTINGS: &str = "SELECT
            'SET ROLE NONE; SELECT '
            || string_agg(format('set_config(%L, %L, FALSE)', name, current_setting(name)), ', ')
            || format('; SET ROLE %I;', current_setting('role'))
        FROM pg_settings WHERE source = 'session'
            AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')";
    let restore: Option<String> = connection.fetch_one(RESTORE_SETTINGS).await?.try_get(0)?;
    // If a handler rolls back, its later writes must fail and not commit one by one. Behind a pooler
    // this setting would reach other clients.
    let read_only = if is_direct { "SET default_transaction_read_only = on" } else { "" };

    // sqlx now believes for good that a transaction is open, so a handler's `begin()` makes a
    // savepoint.
    std::mem::forget(connection.begin().await?);
    connection.execute(AssertSqlSafe(format!("ROLLBACK; {read_only}"))).await?;
    Ok(format!("RESET ALL; {} {read_only}", restore.unwrap_or_default()))
}

const ABORTED: &str = "25P02";

/// Whether the guard, a savepoint or the transaction itself was found missing.
fn was_ended(error: &sqlx::Error) -> bool {
    has_code(error, &["34000", "3B001", "25P01"])
}

async fn roll_back(connection: &mut PgConnection) -> sqlx::Result<()> {
    // This reads the answers to statements whose futures the handler dropped.
    while let Err(error) = connection.ping().await {
        if error.as_database_error().is_none() {
            return Err(error);
        }
    }
    connection.execute("ROLLBACK TO webhook_guard; ROLLBACK").await.map(drop)
}

/// A handler that waits on a silent connection would never learn that its transaction is gone.
async fn watch(database: Database, backend: Backend, began_at: Instant) -> Failure {
    let sql = format!("SELECT 1 FROM pg_stat_activity WHERE pid = {}", backend.pid);
    loop {
        sleep(WATCH_INTERVAL).await;
        // A pooler is also silent while it has no server connection to spare.
        if database.route.is_direct() && database.connector.health.has_timed_out_since(began_at) {
            let error = "the connections to the database have stopped answering";
            return Failure::retry_after(Duration::ZERO, error);
        }
        if database.read_for_work(sql.clone(), &[]).await.is_ok_and(|rows| rows.is_empty()) {
            return Failure::from(
                "the database has ended the handler's transaction, because it sat idle for a whole \
                 lease or its connection was lost; do slow work before `transaction()`",
            );
        }
    }
}

impl Backend {
    /// Evaluates `expression` if the transaction is still open, and returns whether it was.
    async fn select(self, database: &Database, expression: &str) -> bool {
        let Self { pid, began_at } = self;
        let sql = format!(
            "SELECT {expression} FROM pg_stat_activity
            WHERE pid = {pid} AND (date_part('epoch', xact_start) * 1e6)::bigint = {began_at}"
        );
        // A role that the application's hook has set may not see the login role's sessions.
        let plan = Plan { before: "SET LOCAL ROLE NONE".into(), ..Plan::default() };
        let rows = database.work.run(plan, unprepared(sql, &[])).await;
        rows.inspect_err(|error| tracing::warn!(%error, "could not reach the handler's session"))
            .is_ok_and(|rows| !rows.is_empty())
    }
}

impl Deref for PostgresTransaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.held.session.connection
    }
}

impl DerefMut for PostgresTransaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.held.session.connection
    }
}

impl fmt::Debug for PostgresTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresTransaction").finish_non_exhaustive()
    }
}
