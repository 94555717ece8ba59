//! Databases for tests. Those that need a server are ignored unless `.ci/run` runs them.

use std::process::Command;

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use tempfile::TempDir;
use tower_webhook::store::{PostgresStore, SqliteStore};

pub struct SqliteFile {
    pub url: String,
    pub folder: TempDir,
}

impl SqliteFile {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: format!("sqlite://{}/test.db", folder.path().display()), folder }
    }

    pub async fn connect(&self) -> SqliteStore {
        SqliteStore::connect(&self.url).await.unwrap()
    }
}

pub fn server_url(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; see CONTRIBUTING.md"))
}

/// A new, empty database on the shared server.
pub async fn postgres_url() -> String {
    let server = server_url("TEST_POSTGRES_URL");
    let name = format!("test_{:016x}", fastrand::u64(..));
    let mut admin = PgConnection::connect(&server).await.unwrap();
    admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    format!("{}/{name}", server.rsplit_once('/').unwrap().0)
}

pub async fn postgres() -> PostgresStore {
    PostgresStore::connect(&postgres_url().await).await.unwrap()
}

/// A server of a test's own, which it may crash.
pub struct Server {
    kind: &'static str,
    pub folder: TempDir,
    pub port: u16,
    behind: u16,
}

impl Server {
    pub fn new(kind: &'static str) -> Self {
        Self::in_front_of(kind, 0)
    }

    pub fn in_front_of(kind: &'static str, behind: u16) -> Self {
        let server = Self { kind, folder: tempfile::tempdir().unwrap(), port: free_port(), behind };
        server.start();
        server
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// The URL of a proxy in front of this server.
    pub fn url_at(&self, port: u16) -> String {
        match self.kind {
            "redis" => format!("redis://127.0.0.1:{port}"),
            "redis-tls" => format!("rediss://127.0.0.1:{port}"),
            _ => format!("postgres://postgres@127.0.0.1:{port}/postgres"),
        }
    }

    pub fn start(&self) {
        assert!(self.control("start"), "{} did not start", self.kind);
    }

    pub fn crash(&self) {
        assert!(self.control("stop"), "{} did not stop", self.kind);
    }

    fn control(&self, action: &str) -> bool {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/server"));
        command.args([action, self.kind]).arg(self.folder.path());
        command.args([self.port.to_string(), self.behind.to_string()]).status().unwrap().success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.control("stop");
    }
}

/// Below the range that the system hands out, so that it stays free while its server is down.
pub fn free_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(15_000..30_000)).find(is_free).unwrap()
}

/// Makes a test of an `async fn(store)` for each store named.
#[macro_export]
macro_rules! on_stores {
    ($stores:tt: $($test:ident),+ $(,)?) => { $($crate::on_stores!(@test $test $stores);)+ };
    (@test $test:ident [$($store:ident),+]) => { mod $test { $($crate::on_stores!(@$store $test);)+ } };
    (@memory $test:ident) => {
        #[tokio::test]
        async fn memory() {
            super::$test(tower_webhook::store::MemoryStore::new()).await;
        }
    };
    (@sqlite $test:ident) => {
        #[tokio::test]
        async fn sqlite() {
            let file = $crate::support::servers::SqliteFile::new();
            super::$test(file.connect().await).await;
        }
    };
    (@postgres $test:ident) => {
        #[tokio::test]
        #[ignore = "needs PostgreSQL"]
        async fn postgres() {
            super::$test($crate::support::servers::postgres().await).await;
        }
    };
    (@redis $test:ident) => {
        #[tokio::test]
        #[ignore = "needs Redis"]
        async fn redis() {
            let server = $crate::support::servers::Server::new("redis");
            super::$test(tower_webhook::store::RedisStore::connect(&server.url()).await.unwrap()).await;
        }
    };
}
