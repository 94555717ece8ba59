//! From a URL to tables that are ready for use.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, Executor, PgConnection, PgPool, Row};
use tokio::time::sleep;

use super::connections::{IDLE_TIMEOUT, PING_TIMEOUT};
use super::health::{Health, has_code};
use super::{PostgresStore, checks};
use crate::runtime::{store_within, within};
use crate::store::StoreError;
use crate::store::sql::schema::{self, Setup};

const POOL_SIZE: u32 = 8;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);

/// How long to keep asking for the locks that a migration needs.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// The pool for the application's own queries.
pub(super) async fn pool(url: &str, health: &Arc<Health>) -> Result<PgPool, StoreError> {
    let options: PgConnectOptions = url.trim().parse()?;
    // PgBouncer refuses this parameter, and its default has been enough since version 12.
    let options = options.extra_float_digits(None);
    check_encryption(&options).await?;
    // A pool would retry for 30 s and then report only a timeout, not the cause.
    store_within(CONNECT_LIMIT, async { Ok(options.connect().await?.close().await?) }).await?;

    // The pool's own pings have no time limit, and it would keep connections to a former primary.
    let health = Arc::clone(health);
    let pool = PgPoolOptions::new().max_connections(POOL_SIZE).idle_timeout(IDLE_TIMEOUT);
    let pool = pool.test_before_acquire(false);
    let pool = pool.after_release(|connection, _| Box::pin(ping(connection)));
    let pool = pool.before_acquire(move |connection, about| {
        let is_stale =
            Instant::now().checked_sub(about.age).is_none_or(|at| health.failed_since(at));
        Box::pin(async move { if is_stale { Ok(false) } else { ping(connection).await } })
    });
    Ok(pool.connect_lazy_with(options))
}

async fn ping(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let answer = within(PING_TIMEOUT, connection.ping()).await;
    answer.unwrap_or_else(|| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()))?;
    Ok(true)
}

/// Without a TLS stack, sqlx would quietly connect in plain text under the default `sslmode`.
pub(super) async fn check_encryption(options: &PgConnectOptions) -> Result<(), StoreError> {
    let host = options.get_host().trim_matches(['[', ']']);
    let is_local = options.get_socket().is_some()
        || host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    match options.get_ssl_mode() {
        PgSslMode::Disable => return Ok(()),
        PgSslMode::Allow | PgSslMode::Prefer if is_local => return Ok(()),
        _ => {}
    }
    // sqlx tells whether it has a stack only by refusing to require one.
    match within(CONNECT_LIMIT, options.clone().ssl_mode(PgSslMode::Require).connect()).await {
        Some(Err(sqlx::Error::Tls(error))) if error.to_string().contains("built without TLS") => {
            Err(StoreError::new(
                "this program has no TLS support for PostgreSQL; enable one of sqlx's TLS features, \
                 such as `tls-rustls-aws-lc-rs`, or add `sslmode=disable` to the URL to connect \
                 without encryption",
            ))
        }
        Some(Ok(connection)) => Ok(connection.close().await?),
        _ => Ok(()),
    }
}

/// Returns the schema that holds the tables, as a quoted identifier.
pub(super) async fn prepare(pool: &PgPool, setup: Setup) -> Result<String, StoreError> {
    let mut connection = pool.acquire().await?;
    let read_only = connection.fetch_one("SHOW transaction_read_only").await?;
    if setup == Setup::Migrate && read_only.try_get::<&str, _>(0)? == "on" {
        return Err(StoreError::new(
            "the server is read-only; connect to the primary, or use `open` if you only read",
        ));
    }

    let give_up = Instant::now() + LOCK_PATIENCE;
    while let Err(error) = migrate(&mut connection, setup).await? {
        if !has_code(&error, &["55P03", "40P01"]) {
            return Err(error.into());
        } else if Instant::now() >= give_up {
            return Err(StoreError::new(format!(
                "could not lock the tables for {LOCK_PATIENCE:?} in order to migrate them; look in \
                 `pg_stat_activity` for a long transaction or a backup"
            )));
        }
        // Whoever queued behind our request for the locks gets on meanwhile.
        sleep(Duration::from_millis(500)).await;
    }
    let schema = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'webhook_schema'::regclass";
    Ok(connection.fetch_one(schema).await?.try_get(0)?)
}

/// The inner error is that of a migration's SQL.
async fn migrate(
    connection: &mut PgConnection,
    setup: Setup,
) -> Result<sqlx::Result<()>, StoreError> {
    // A notice such as "drop cascades to 6 other objects" would alarm whoever reads the log.
    const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; \
        SET LOCAL lock_timeout = 0; SET LOCAL client_min_messages = warning";
    let mut transaction = connection.begin_with(BEGIN).await?;
    if !pending(&mut transaction, setup).await?.is_empty() {
        // The number spells "webhook". Whoever waited here finds the work done.
        transaction.execute("SELECT pg_advisory_xact_lock(33606995561901931)").await?;
        let migrations = pending(&mut transaction, setup).await?;
        for migration in migrations {
            if let Err(error) = transaction.execute(*migration).await {
                transaction.rollback().await.ok();
                return Ok(Err(error));
            }
        }
        if !migrations.is_empty() {
            let are_tables_new = migrations.len() == PostgresStore::MIGRATIONS.len();
            checks::revoke_default_privileges(&mut transaction, are_tables_new).await?;
        }
    }
    Ok(transaction.commit().await)
}

async fn pending(
    connection: &mut PgConnection,
    setup: Setup,
) -> Result<&'static [&'static str], StoreError> {
    // This asks `pg_class` itself, since `to_regclass` may answer from a cache older than our lock.
    let table = "SELECT 1 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relname = 'webhook_schema' AND n.nspname = ANY (current_schemas(FALSE))";
    let version = match connection.fetch_all(table).await?.is_empty() {
        true => 0,
        false => connection.fetch_one(schema::VERSION).await?.try_get(0)?,
    };
    let oldest_version = async { connection.fetch_one(schema::OLDEST_VERSION).await?.try_get(0) };
    schema::pending(PostgresStore::MIGRATIONS, version, setup, oldest_version).await
}
