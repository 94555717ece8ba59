use tower_webhook::store::{MemoryStore, PostgresStore, RedisStore};
use tower_webhook::testing::{check_dedup_store, check_inbox_store};

use crate::support::servers::{Server, SqliteFile, postgres_url, server_url};

#[tokio::test]
async fn memory() {
    let store = MemoryStore::new();
    check_dedup_store(&store, &store).await;
    check_inbox_store(&store, &store).await;
}

#[tokio::test]
async fn sqlite() {
    let file = SqliteFile::new();
    let (a, b) = tokio::join!(file.connect(), file.connect());
    check_dedup_store(&a, &b).await;
    check_inbox_store(&a, &b).await;
}

#[tokio::test]
async fn sqlite_in_memory() {
    let store = tower_webhook::store::SqliteStore::connect("sqlite::memory:").await.unwrap();
    check_dedup_store(&store, &store).await;
    check_inbox_store(&store, &store).await;
}

async fn check_postgres(url: &str) {
    let (a, b) =
        tokio::try_join!(PostgresStore::connect(url), PostgresStore::connect(url)).unwrap();
    check_dedup_store(&a, &b).await;
    check_inbox_store(&a, &b).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    check_postgres(&postgres_url().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn postgres_through_pgbouncer() {
    let postgres = Server::new("postgres");
    let pooler = Server::in_front_of("pgbouncer", postgres.port);
    check_postgres(&format!("{}?statement-cache-capacity=0", pooler.url())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer 1.21"]
async fn postgres_through_a_recent_pgbouncer() {
    let postgres = Server::new("postgres");
    let pooler = Server::in_front_of("pgbouncer-prepared", postgres.port);
    check_postgres(&pooler.url()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_over_tls() {
    check_postgres(&format!("{}?sslmode=require", postgres_url().await)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_over_a_unix_socket() {
    let server = Server::new("postgres");
    let (folder, port) = (server.folder.path().display(), server.port);
    check_postgres(&format!("postgres:///postgres?host={folder}&port={port}&user=postgres")).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_over_tls() {
    let server = Server::new("redis-tls");
    let untrusted = RedisStore::connect(&server.url()).await.unwrap_err().to_string();
    assert!(untrusted.contains("certificate"), "{untrusted}");
    let store = RedisStore::connect(&format!("{}/#insecure", server.url())).await.unwrap();
    check_dedup_store(&store, &store).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis() {
    let url = server_url("TEST_REDIS_URL");
    let (a, b) = tokio::try_join!(RedisStore::connect(&url), RedisStore::connect(&url)).unwrap();
    check_dedup_store(&a, &b).await;
}
