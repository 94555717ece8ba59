use tower_webhook::store::RedisStore;
use tracing::instrument::WithSubscriber;

use crate::support::log::Log;
use crate::support::servers::Server;

#[tokio::test]
#[ignore = "needs Redis"]
async fn connecting_warns_of_a_server_that_forgets() {
    let (server, log) = (Server::new("redis"), Log::default());
    let said = async || {
        RedisStore::connect(&server.url()).with_subscriber(log.subscriber()).await.unwrap();
        log.take()
    };
    assert!(!said().await.contains("WARN"));

    let mut admin = redis::Client::open(server.url()).unwrap();
    let settings = ["SET", "maxmemory-policy", "volatile-lru", "appendonly", "no"];
    redis::cmd("CONFIG").arg(&settings).exec(&mut admin).unwrap();
    let text = said().await;
    assert!(text.contains("noeviction") && text.contains("appendonly yes"), "{text}");
}
