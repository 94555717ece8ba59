//! A program with no TLS stack must not connect in plain text by accident.

use sqlx::PgPool;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tower_webhook::store::{PostgresStore, RedisStore};

/// Returns the error, and whether any bytes were sent. The host `0.0.0.0` leads to our listener on
/// loopback, but the store takes it for another machine.
async fn connect(host: &str, query: &str, from_pool: bool) -> (String, bool) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app@{host}:{}/app{query}", listener.local_addr().unwrap().port());
    let store = async {
        match from_pool {
            true => PostgresStore::from_pool(PgPool::connect_lazy(&url).unwrap()).await,
            false => PostgresStore::connect(&url).await,
        }
    };
    let server = async { listener.accept().await.unwrap().0.read_u8().await.is_ok() };
    let (store, has_spoken) = tokio::join!(store, server);
    (store.unwrap_err().to_string(), has_spoken)
}

#[tokio::test]
async fn postgres_says_what_to_enable_and_sends_nothing() {
    for (host, query, from_pool) in [
        ("0.0.0.0", "", false),
        ("0.0.0.0", "", true),
        ("0.0.0.0", "?sslmode=allow", false),
        ("127.0.0.1", "?sslmode=verify-full", false),
    ] {
        let (error, has_spoken) = connect(host, query, from_pool).await;
        assert!(error.contains("`tls-rustls-aws-lc-rs`") && !has_spoken, "{host}{query}: {error}");
    }
}

#[tokio::test]
async fn postgres_connects_on_loopback_or_when_told_to() {
    for (host, query) in [("127.0.0.1", ""), ("localhost", ""), ("0.0.0.0", "?sslmode=disable")] {
        assert!(connect(host, query, false).await.1, "{host}{query}");
    }
}

#[tokio::test]
async fn redis_says_what_to_enable() {
    let error = RedisStore::connect("rediss://127.0.0.1:1").await.unwrap_err().to_string();
    assert!(error.contains("`tokio-rustls-comp`"), "{error}");
}

#[tokio::test]
async fn fetching_a_key_says_what_to_enable() {
    let keys = tower_webhook::secrets::KeyCache::default();
    let error = keys.get("https://127.0.0.1:1/", None, |_| Some(()), |()| true).await.unwrap_err();
    assert!(error.to_string().contains("add `reqwest`"), "{error}");
}
