//! The write connection, with hooks that keep a handler from committing on it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow};
use sqlx::{Connection, Executor, SqlSafeStr, SqlStr, SqliteConnection, SqlitePool};

use crate::runtime::lock;

/// Closing it rolls back.
pub(super) struct WriteConnection {
    pub(super) inner: SqliteConnection,
    watch: Arc<Mutex<Watch>>,
}

/// What the hooks have seen since a handler got the connection.
#[derive(Default)]
pub(super) struct Watch {
    /// While a handler has the connection: the time from which its statements are interrupted.
    deadline: Option<Instant>,
    pub(super) tried_to_commit: bool,
    pub(super) rolled_back: bool,
}

impl WriteConnection {
    /// Opens a connection with the options and the hooks of the application's pool.
    pub(super) async fn open(application: &SqlitePool) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::clone(&application.connect_options())
            // Without it, fsync on macOS stops at the drive's cache.
            .pragma("fullfsync", "ON")
            .pragma("temp_store", "MEMORY")
            // Rarer checkpoints write a busy index page once instead of many times.
            .pragma("wal_autocheckpoint", "8000")
            .pragma("journal_size_limit", "67108864")
            .pragma("cache_size", "-8000");
        let opener = application.options().clone().min_connections(0).connect_lazy_with(options);
        let mut inner = opener.acquire().await?.detach();
        // The application's hooks may have set these otherwise. SQLite's busy handler backs off to
        // 100 ms and would miss short gaps, so `run_when_free` retries by itself.
        inner.execute("PRAGMA synchronous = FULL; PRAGMA busy_timeout = 2").await?;
        // Leaking this makes sqlx believe that a transaction is always open on the connection, so
        // that a handler's `begin()` makes a savepoint.
        std::mem::forget(inner.begin().await?);
        inner.execute("ROLLBACK").await?;

        let watch: Arc<Mutex<Watch>> = Arc::default();
        let [on_commit, on_rollback, on_progress] = [(); 3].map(|()| Arc::clone(&watch));
        let mut handle = inner.lock_handle().await?;
        // After a rollback each of a handler's writes would commit alone. This refuses those too.
        handle.set_commit_hook(move || {
            let mut watch = lock(&on_commit);
            watch.tried_to_commit = true;
            watch.deadline.is_none()
        });
        handle.set_rollback_hook(move || lock(&on_rollback).rolled_back = true);
        handle.set_progress_handler(1000, move || {
            lock(&on_progress).deadline.is_none_or(|deadline| Instant::now() < deadline)
        });
        drop(handle);
        Ok(Self { inner, watch })
    }

    /// Runs SQL that takes no arguments, and keeps it prepared.
    pub(super) async fn execute(&mut self, sql: &'static str) -> sqlx::Result<()> {
        sqlx::query(sql).execute(&mut self.inner).await.map(drop)
    }

    /// Runs SQL that takes the write lock. While another process holds the lock, it tries again for
    /// as long as `is_wanted`. It reads every row, since a commit can fail after the last.
    pub(super) async fn run_when_free(
        &mut self,
        sql: impl SqlSafeStr,
        arguments: SqliteArguments,
        is_wanted: impl Fn() -> bool,
    ) -> sqlx::Result<Vec<SqliteRow>> {
        let sql: SqlStr = sql.into_sql_str();
        loop {
            let query = sqlx::query_with(sql.clone(), arguments.clone());
            match query.fetch_all(&mut self.inner).await {
                Err(error) if wait_if_busy(&error).await && is_wanted() => _ = self.reset().await,
                result => return result,
            }
        }
    }

    /// Rolls back, and returns whether the connection can be used again.
    pub(super) async fn reset(&mut self) -> bool {
        // This fails if SQLite has rolled back by itself, which is as good.
        self.inner.execute("ROLLBACK").await.ok();
        self.inner.is_in_transaction() && self.inner.ping().await.is_ok()
    }

    /// Refuses commits from now on, and interrupts statements after `limit`.
    pub(super) fn start_watching(&self, limit: Duration) {
        *lock(&self.watch) = Watch { deadline: Some(Instant::now() + limit), ..Watch::default() };
    }

    pub(super) fn stop_watching(&self) -> Watch {
        std::mem::take(&mut *lock(&self.watch))
    }

    pub(super) fn interrupt(&self) {
        lock(&self.watch).deadline = Some(Instant::now());
    }
}

impl Drop for WriteConnection {
    fn drop(&mut self) {
        self.interrupt();
    }
}

/// Returns whether another connection was writing.
async fn wait_if_busy(error: &sqlx::Error) -> bool {
    const SQLITE_BUSY: i32 = 5;
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
    let is_busy = code.is_some_and(|code| code & 0xff == SQLITE_BUSY);
    // A few kinds of contention bypass the busy handler, and would make the caller spin.
    if is_busy && code != Some(SQLITE_BUSY) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    is_busy
}

/// True until `limit` has passed.
pub(super) fn lasting(limit: Duration) -> impl Fn() -> bool {
    let since = Instant::now();
    move || since.elapsed() < limit
}
