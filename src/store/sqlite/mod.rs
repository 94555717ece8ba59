/// SQLite's clock, in milliseconds since 1970.
macro_rules! now {
    () => {
        "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)"
    };
}

mod connection;
mod dedup;
mod group;
mod handler_queue;
mod inbox;
mod statements;
mod transaction;
mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow};
use sqlx::{Arguments, AssertSqlSafe, SqlSafeStr, Sqlite, SqliteConnection, SqlitePool};

use self::connection::{WriteConnection, lasting};
pub use self::transaction::SqliteTransaction;
use self::writer::Writer;
use super::StoreError;
use super::sql::marks::MarkWriters;
use super::sql::schema::{self, Setup};
use super::sql::{Rows, Sql, SqlStore};

const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
];

/// Dedup keys and inboxes in a SQLite file, which several processes on one machine may share.
///
/// It puts the file in WAL mode, and commits with `synchronous=FULL` on a connection of its own.
/// Its tables all start with `webhook_`, so yours can live beside them; that is what lets a
/// handler's writes commit with the event.
///
/// ```
/// use tower_webhook::{Inbox, store::SqliteStore};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let url = format!("sqlite://{}/app.db", folder.path().display());
/// let store = SqliteStore::connect(&url).await?; // "sqlite://app.db"
/// sqlx::query("CREATE TABLE IF NOT EXISTS orders (id TEXT)").execute(store.pool()).await?;
/// let inbox = Inbox::new("payments", store);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteStore {
    database: Database,
    dedup: MarkWriters<Database>,
}

pub(crate) type Database = Arc<Connections>;

pub(crate) struct Connections {
    application: SqlitePool,
    writer: Arc<Writer>,
    /// Used only from the lease thread.
    renewer: Arc<Writer>,
    queries: SqlitePool,
    work: SqlitePool,
}

impl SqliteStore {
    /// Opens a URL such as `sqlite://webhooks.db`, creating the file and the tables if need be.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened or written, or a newer release has migrated it.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::new(pool(url, Setup::Migrate).await?, Setup::Migrate).await
    }

    /// Like [`connect`](Self::connect), but creates and migrates nothing.
    ///
    /// # Errors
    ///
    /// Also if the file or the tables do not exist.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        Self::new(pool(url, Setup::MustExist).await?, Setup::MustExist).await
    }

    /// Uses the database of the application's pool, creating the tables if need be.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), and if the pool has `synchronous=OFF`, with which its
    /// checkpoints could lose the store's commits in a power failure.
    pub async fn from_pool(pool: SqlitePool) -> Result<Self, StoreError> {
        Self::new(pool, Setup::Migrate).await
    }

    /// A pool for your own queries. In a handler, write through its transaction instead.
    ///
    /// A store that is busy writing pauses to let this pool's writes in.
    pub fn pool(&self) -> &SqlitePool {
        &self.database.application
    }

    async fn new(application: SqlitePool, setup: Setup) -> Result<Self, StoreError> {
        enable_full_fsync(&application).await?;
        let is_outdated = {
            let mut connection = application.acquire().await?;
            check_safety(&mut connection).await?;
            !pending(&mut connection, setup).await?.is_empty()
        };
        let first = prepare(&application, is_outdated.then_some(setup)).await?;

        let readers = || {
            let options = application.options().clone().max_connections(2).min_connections(0);
            options.connect_lazy_with(Arc::unwrap_or_clone(application.connect_options()))
        };
        let (queries, work) = (readers(), readers());
        let writer = Writer::new(&application, &statements::TRIGGERS, None);
        // An open connection also keeps a database in memory alive.
        let renewer = Writer::new(&application, "", Some(first));
        let database = Arc::new(Connections { application, writer, renewer, queries, work });
        Ok(Self { dedup: MarkWriters::new(&database).await?, database })
    }
}

async fn pool(url: &str, setup: Setup) -> Result<SqlitePool, StoreError> {
    let options: SqliteConnectOptions = url.trim().parse()?;
    let options = options.create_if_missing(setup == Setup::Migrate);
    let path = options.get_filename().to_owned();
    SqlitePool::connect_with(options).await.map_err(|error| {
        let hint = match (setup, path.exists()) {
            (_, true) => error.to_string(),
            (Setup::Migrate, false) => "its folder does not exist, or cannot be written".to_owned(),
            (Setup::MustExist, false) => "there is no such file".to_owned(),
        };
        StoreError::new(format!("cannot open {path:?}: {hint}"))
    })
}

/// Any connection can run a checkpoint. On macOS, one that stops at the drive's cache could undo the
/// store's commits in a power failure.
async fn enable_full_fsync(pool: &SqlitePool) -> sqlx::Result<()> {
    let options = Arc::unwrap_or_clone(pool.connect_options());
    pool.set_connect_options(options.pragma("checkpoint_fullfsync", "ON"));
    let idle: Vec<PoolConnection<Sqlite>> = std::iter::from_fn(|| pool.try_acquire()).collect();
    for mut connection in idle {
        sqlx::raw_sql("PRAGMA checkpoint_fullfsync = ON").execute(&mut *connection).await?;
    }
    Ok(())
}

impl Connections {
    /// A checkpoint cannot reset the WAL while any connection has a read transaction open.
    fn warn_if_wal_is_large(&self) {
        const MAX_WAL_BYTES: u64 = 256 << 20;
        let mut path = self.application.connect_options().get_filename().as_os_str().to_owned();
        path.push("-wal");
        let wal_bytes = std::fs::metadata(path).map_or(0, |file| file.len());
        if wal_bytes > MAX_WAL_BYTES {
            tracing::warn!(
                wal_bytes,
                "the WAL file keeps growing; look for a long read transaction, such as a backup"
            );
        }
    }
}

async fn prepare(
    application: &SqlitePool,
    migrate: Option<Setup>,
) -> Result<WriteConnection, StoreError> {
    // Another process may be migrating a large database.
    let (mut connection, has_time) =
        (WriteConnection::open(application).await?, lasting(Duration::from_secs(120)));
    connection.run_when_free("PRAGMA journal_mode = WAL", Default::default(), &has_time).await?;
    let Some(setup) = migrate else { return Ok(connection) };
    connection.run_when_free("BEGIN IMMEDIATE", Default::default(), &has_time).await?;
    // That process may have got there first.
    for migration in pending(&mut connection.inner, setup).await? {
        sqlx::raw_sql(*migration).execute(&mut connection.inner).await?;
    }
    Ok(connection.execute("COMMIT").await.map(|()| connection)?)
}

async fn check_safety(connection: &mut SqliteConnection) -> Result<(), StoreError> {
    let sql = "SELECT sqlite_version(), synchronous FROM pragma_synchronous";
    let (version, synchronous): (String, i64) = sqlx::query_as(sql).fetch_one(connection).await?;
    if !is_safe_version(&version) {
        return Err(StoreError::new(format!(
            "SQLite {version} can corrupt a WAL database that two connections write to, and 3.51.3 \
             or later is needed; run `cargo update libsqlite3-sys`, and upgrade any dependency \
             that holds it below 0.37, such as sqlx 0.8"
        )));
    }
    if synchronous == 0 {
        return Err(StoreError::new(
            "the pool has `synchronous=OFF`, so its checkpoints could lose acknowledged events in \
             a power failure; use `synchronous=NORMAL`, which in WAL mode is nearly as fast",
        ));
    }
    Ok(())
}

/// Whether it has the fix for <https://sqlite.org/wal.html#walresetbug>.
fn is_safe_version(version: &str) -> bool {
    let parts: Vec<u32> = version.split('.').filter_map(|part| part.parse().ok()).collect();
    parts[..] >= [3, 51, 3][..] || matches!(parts[..], [3, 50, (7..)])
}

async fn pending(
    connection: &mut SqliteConnection,
    setup: Setup,
) -> Result<&'static [&'static str], StoreError> {
    let exists = "SELECT count(*) > 0 FROM sqlite_schema WHERE name = 'webhook_schema'";
    let version = match sqlx::query_scalar(exists).fetch_one(&mut *connection).await? {
        true => sqlx::query_scalar(schema::VERSION).fetch_one(&mut *connection).await?,
        false => 0,
    };
    let oldest_version = sqlx::query_scalar(schema::OLDEST_VERSION).fetch_one(connection);
    schema::pending(MIGRATIONS, version, setup, oldest_version).await
}

impl SqlStore for SqliteStore {
    type Database = Database;

    fn database(&self) -> &Database {
        &self.database
    }
}

impl Sql for Database {
    type Row = SqliteRow;

    const NOW: &str = now!();
    /// There is only one writer.
    const SKIP_LOCKED: &str = "";
    const KEY_SHARE: &str = "";
    const NO_BYTES: &str = "x''";
    const LOWERED_BODY: &str = "CAST(lower(e.body) AS BLOB)";

    fn finds(hex: &str) -> String {
        format!("instr(lowered, x'{hex}') > 0")
    }

    fn text_from_hex(hex: &str) -> String {
        format!("CAST(x'{hex}' AS TEXT)")
    }

    fn among(select: &str) -> String {
        format!("IN ({select})")
    }

    /// Under the write lock, `select` gives the same rows each time.
    fn for_chosen(select: &str, statements: &[String]) -> String {
        let statements = statements.iter().map(|sql| format!("WITH chosen AS ({select}) {sql}"));
        format!("{} RETURNING 1", statements.collect::<Vec<_>>().join(";"))
    }

    async fn read(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        read(&self.queries, sql, texts).await
    }

    async fn write_for_work(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.writer.run((AssertSqlSafe(sql).into_sql_str(), arguments(texts)?)).await
    }

    async fn write_for_lease(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.renewer.run((AssertSqlSafe(sql).into_sql_str(), arguments(texts)?)).await
    }

    async fn read_for_work(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        read(&self.work, sql, texts).await
    }

    async fn write(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.writer.run_upkeep((AssertSqlSafe(sql).into_sql_str(), arguments(texts)?)).await
    }
}

async fn read(pool: &SqlitePool, sql: String, texts: &[&str]) -> Rows<Database> {
    let query = sqlx::query_with(AssertSqlSafe(sql), arguments(texts)?);
    Ok(query.persistent(false).fetch_all(pool).await?)
}

fn arguments(texts: &[&str]) -> Result<SqliteArguments, StoreError> {
    let mut arguments = SqliteArguments::default();
    for text in texts {
        arguments.add(*text).map_err(StoreError::new)?;
    }
    Ok(arguments)
}

/// A batch travels as one JSON array, so that one prepared statement serves every size.
fn add_rows(
    arguments: &mut SqliteArguments,
    rows: impl Iterator<Item = impl serde_core::Serialize>,
) -> Result<(), StoreError> {
    let json = serde_json::to_string(&rows.collect::<Vec<_>>()).map_err(StoreError::new)?;
    arguments.add(json).map_err(StoreError::new)
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_that_can_corrupt_a_wal_are_refused() {
        let versions = ["3.46.0", "3.50.6", "3.50.7", "3.51.2", "3.51.3", "3.100.0"];
        assert_eq!(versions.map(super::is_safe_version), [false, false, true, false, true, true]);
    }
}
