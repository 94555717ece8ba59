mod checks;
mod claim;
mod connections;
mod cursor;
mod database;
mod dedup;
mod health;
mod inbox;
mod pause;
mod route;
mod setup;
mod statements;
mod transaction;

use std::fmt;
use std::sync::Arc;

use sqlx::PgPool;

use self::connections::Connector;
use self::cursor::ClaimCursors;
use self::database::{Database, Pools};
use self::health::Health;
use self::route::Route;
pub use self::transaction::PostgresTransaction;
use self::transaction::Transactions;
use super::StoreError;
use super::sql::SqlStore;
use super::sql::marks::MarkWriters;
use super::sql::schema::Setup;

/// How many batches of inserts or marks are committed at once.
const COMMITTERS: usize = 2;

/// Dedup keys and inboxes in PostgreSQL 12 or later, for any number of replicas.
///
/// Its tables all start with `webhook_`, and go in the first schema of the search path.
///
/// Beside the [pool](Self::pool), a store opens up to 8 connections for its own statements, 10 that
/// handlers' transactions share, and 2 more for the handlers of each inbox. With the pool that
/// [`connect`](Self::connect) makes, that is at most 28 for a replica with one inbox.
///
/// This crate chooses no TLS stack. Enable one of sqlx's, such as `tls-rustls-aws-lc-rs`.
///
/// It keeps one connection each open for new events, claims and lease renewals. It closes the others
/// when they have been idle for 10 s, and replaces any that reaches the pool's `max_lifetime`.
///
/// It also works [behind PgBouncer](crate::manual::deploying#use-pgbouncer) in transaction mode.
///
/// ```no_run
/// use tower_webhook::{Inbox, store::PostgresStore};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = PostgresStore::connect("postgres://app@db.example.com/app?sslmode=verify-full").await?;
/// let inbox = Inbox::new("payments", store);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    database: Database,
    transactions: Arc<Transactions>,
    cursors: Arc<ClaimCursors>,
    dedup: MarkWriters<Database>,
    /// Whether the store made the application's pool, and so may configure and close it.
    owns_pool: bool,
}

impl PostgresStore {
    /// The SQL of each migration, in order, for teams that apply schema changes themselves. Each
    /// records its own version, so a store that finds them applied needs no right to alter tables.
    pub const MIGRATIONS: &[&str] = &[
        include_str!("migrations/1.sql"),
        include_str!("migrations/2.sql"),
        include_str!("migrations/3.sql"),
    ];

    /// Connects to a `postgres://` URL, and creates or migrates the tables if need be. Replicas
    /// may do so at the same moment. The pool has up to 8 connections.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached or migrated, is read-only, or was migrated by a newer
    /// release. Also if the program has no TLS stack, unless the server is on this machine or the
    /// URL says `sslmode=disable`.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::from_url(url, Setup::Migrate).await
    }

    /// Like [`connect`](Self::connect), but creates and migrates nothing, and accepts a read-only
    /// server.
    ///
    /// # Errors
    ///
    /// Also if the tables do not exist.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        Self::from_url(url, Setup::MustExist).await
    }

    /// Opens the store's connections with the options and the `after_connect` hook of the
    /// application's pool, and creates or migrates the tables if need be. The store's
    /// commits are durable even where `synchronous_commit` is off.
    ///
    /// After each handler, its connection's settings are reset to those that the hook left.
    /// PostgreSQL cannot list custom settings such as `app.region`, so give those to
    /// `PgConnectOptions::options` and not to the hook.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn from_pool(pool: PgPool) -> Result<Self, StoreError> {
        setup::check_encryption(&pool.connect_options()).await?;
        Box::pin(Self::new(pool, Arc::default(), Setup::Migrate, false)).await
    }

    /// How many connections the transactions of all handlers share. A handler that finds none free
    /// waits, at no cost to its attempts or its time limit. It applies to all clones of the store.
    /// Default: 10.
    #[must_use]
    pub fn transaction_connections(self, connections: usize) -> Self {
        self.transactions.resize(connections.min(1 << 16));
        self
    }

    /// A pool for your own queries. Neither the store nor handlers' transactions take from it.
    pub fn pool(&self) -> &PgPool {
        &self.database.connector.application
    }

    /// Closes the store's connections, for all clones of it. Later calls on the store fail, so stop
    /// the server and the workers first. A connection that is in use is closed when it is released.
    ///
    /// It also closes the [pool](Self::pool), unless that was given to [`from_pool`](Self::from_pool).
    pub async fn close(&self) {
        tokio::join!(self.database.close(), self.transactions.close());
        if self.owns_pool {
            self.pool().close().await;
        }
    }

    async fn from_url(url: &str, setup: Setup) -> Result<Self, StoreError> {
        let health = Arc::default();
        let pool = Box::pin(setup::pool(url, &health)).await?;
        Box::pin(Self::new(pool, health, setup, true)).await
    }

    async fn new(
        pool: PgPool,
        health: Arc<Health>,
        setup: Setup,
        owns_pool: bool,
    ) -> Result<Self, StoreError> {
        let mut connector =
            Connector { application: pool.clone(), health, caches_statements: true };
        let route = Route::detect(&connector).await;
        connector.caches_statements = route != Route::PlainPooler;
        if owns_pool && !connector.caches_statements {
            let options = Arc::unwrap_or_clone(pool.connect_options());
            pool.set_connect_options(options.statement_cache_capacity(0));
        }

        let schema = setup::prepare(&pool, setup).await?;
        let database = Pools::new(connector, route).await?;
        if setup == Setup::Migrate {
            checks::check_database(&pool, route).await?;
            database.reserve_connections().await;
        }
        Ok(Self {
            transactions: Transactions::new(&database, schema),
            cursors: Arc::default(),
            dedup: MarkWriters::new(&database).await?,
            database,
            owns_pool,
        })
    }
}

impl SqlStore for PostgresStore {
    type Database = Database;

    fn database(&self) -> &Database {
        &self.database
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
