//! New databases, each with our store and a default sqlx pool for the hand-written version.

use std::str::FromStr;
use std::time::Duration;

use riverqueue::migrate::{PostgresMigrator, SqliteMigrator};
use riverqueue::{Client, ClientBuilder, WorkContext};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Executor, PgPool, Row, SqlitePool};
use tempfile::TempDir;
use tower_webhook::dedup::DedupStore;
use tower_webhook::inbox::InboxStore;
use tower_webhook::store::{PostgresStore, SqliteStore};

use crate::receivers::account;

pub trait Database: Clone + Send + Sync + 'static {
    type Store: InboxStore + DedupStore;
    const NAME: &str;
    const IS_SQLITE: bool;

    async fn create() -> Self;
    fn url(&self) -> &str;
    async fn store(&self) -> Self::Store;
    async fn execute(&self, sql: &str);
    async fn mebibytes(&self) -> f64;

    /// Runs one statement on the default pool, with `$1` and, if there is a body, `$2`. Returns
    /// the first column of its rows, or `None` if it failed.
    fn query(
        &self,
        sql: &'static str,
        id: &str,
        body: Option<&[u8]>,
    ) -> impl Future<Output = Option<Vec<String>>> + Send;

    /// A handler's one write, which upserts one of 500 rows.
    fn book(
        connection: &mut <Self::Store as InboxStore>::Connection,
        id: &str,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    async fn booked(&self) -> i64;

    /// Takes the next event of the hand-written inbox.
    fn claim(&self) -> impl Future<Output = sqlx::Result<Option<(String, Vec<u8>)>>> + Send;

    fn book_and_complete(&self, id: &str) -> impl Future<Output = sqlx::Result<()>> + Send;

    async fn river(&self) -> ClientBuilder;

    fn book_and_complete_job(
        &self,
        id: &str,
        job: &WorkContext,
    ) -> impl Future<Output = Result<(), riverqueue::Error>> + Send;
}

macro_rules! on_the_pool {
    ($size:literal, $lock:literal, $migrator:ident, $begin:ident) => {
        fn url(&self) -> &str {
            &self.url
        }

        async fn book(
            connection: &mut <Self::Store as InboxStore>::Connection,
            id: &str,
        ) -> sqlx::Result<()> {
            let sql = "INSERT INTO totals VALUES ($1, 1) ON CONFLICT (account) DO UPDATE SET n = totals.n + 1";
            sqlx::query(sql).bind(account(id)).execute(connection).await.map(drop)
        }

        async fn booked(&self) -> i64 {
            let sql = "SELECT CAST(coalesce(sum(n), 0) AS BIGINT) FROM totals";
            sqlx::query_scalar(sql).fetch_one(&self.pool).await.unwrap()
        }

        async fn claim(&self) -> sqlx::Result<Option<(String, Vec<u8>)>> {
            let sql = concat!(
                "UPDATE events SET state = 'running' WHERE n = (SELECT n FROM events WHERE state = 'new' ORDER BY n LIMIT 1 ",
                $lock,
                ") RETURNING id, body"
            );
            Ok(sqlx::query_as(sql).fetch_all(&self.pool).await?.pop())
        }

        async fn book_and_complete(&self, id: &str) -> sqlx::Result<()> {
            let mut transaction = self.pool.begin().await?;
            Self::book(&mut transaction, id).await?;
            let complete = sqlx::query("UPDATE events SET state = 'done' WHERE id = $1").bind(id);
            complete.execute(&mut *transaction).await?;
            transaction.commit().await
        }

        async fn river(&self) -> ClientBuilder {
            $migrator::new(self.pool.clone()).migrate_up().await.unwrap();
            Client::builder(self.pool.clone())
        }

        async fn book_and_complete_job(
            &self,
            id: &str,
            job: &WorkContext,
        ) -> Result<(), riverqueue::Error> {
            let mut transaction = riverqueue::database::$begin(&self.pool).await?;
            Self::book(&mut transaction, id).await?;
            job.job_complete_tx(&mut transaction).await?;
            Ok(transaction.commit().await?)
        }

        async fn execute(&self, sql: &str) {
            self.pool.execute(AssertSqlSafe(sql)).await.unwrap();
        }

        async fn mebibytes(&self) -> f64 {
            self.pool.fetch_one($size).await.unwrap().get::<i64, _>(0) as f64 / f64::from(1 << 20)
        }

        async fn query(
            &self,
            sql: &'static str,
            id: &str,
            body: Option<&[u8]>,
        ) -> Option<Vec<String>> {
            let query = body
                .into_iter()
                .fold(sqlx::query_scalar(sql).bind(id), |query, body| query.bind(body));
            query.fetch_all(&self.pool).await.ok()
        }
    };
}

#[derive(Clone)]
pub struct Sqlite {
    pool: SqlitePool,
    url: String,
    _folder: std::sync::Arc<TempDir>,
}

impl Database for Sqlite {
    type Store = SqliteStore;
    const NAME: &str = "SQLite";
    const IS_SQLITE: bool = true;

    async fn create() -> Self {
        let folder = tempfile::tempdir_in("target").unwrap();
        let url = format!("sqlite://{}/bench.db", folder.path().display());
        let options = SqliteConnectOptions::from_str(&url).unwrap().create_if_missing(true);
        let options =
            options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full);
        Self { pool: SqlitePool::connect_with(options).await.unwrap(), url, _folder: folder.into() }
    }

    async fn store(&self) -> SqliteStore {
        SqliteStore::connect(&self.url).await.unwrap()
    }

    on_the_pool!(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
        "",
        SqliteMigrator,
        begin_sqlite_write
    );
}

#[derive(Clone)]
pub struct Postgres {
    pool: PgPool,
    url: String,
}

impl Database for Postgres {
    type Store = PostgresStore;
    const NAME: &str = "PostgreSQL";
    const IS_SQLITE: bool = false;

    async fn create() -> Self {
        let (server, name) =
            (std::env::var("BENCH_POSTGRES").unwrap(), format!("bench_{}", fastrand::u32(..)));
        let admin = PgPool::connect(&format!("{server}/postgres")).await.unwrap();
        admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
        let url = format!("{server}/{name}?sslmode=disable");
        Self { pool: PgPool::connect(&url).await.unwrap(), url }
    }

    async fn store(&self) -> PostgresStore {
        PostgresStore::connect(&self.url).await.unwrap()
    }

    on_the_pool!(
        "SELECT pg_database_size(current_database())",
        "FOR UPDATE SKIP LOCKED",
        PostgresMigrator,
        begin_postgres
    );
}

impl Postgres {
    /// The same database, with `delay` added to each round trip.
    pub async fn behind(self, delay: Duration) -> Self {
        let options = self.pool.connect_options();
        let server = format!("{}:{}", options.get_host(), options.get_port());
        let url = self.url.replace(&server, &crate::latency::proxy(&server, delay));
        Self { pool: PgPool::connect(&url).await.unwrap(), url }
    }
}
