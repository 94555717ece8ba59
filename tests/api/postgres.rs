use futures_util::future::join_all;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool, Row};
use tower_webhook::inbox::store::Origin;
use tower_webhook::inbox::{Attempt, InboxStore, Status, StoredEvent};
use tower_webhook::store::PostgresStore;
use tower_webhook::testing::{check_dedup_store, check_inbox_store};
use tower_webhook::verify::EventKey;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::rig::{Rig, succeed};
use crate::support::servers::{Server, free_port, postgres_url};
use crate::support::*;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connecting_migrates_once_and_explains_failures() {
    let url = postgres_url().await;
    let error = async |url: &str| PostgresStore::open(url).await.unwrap_err().to_string();
    assert!(error(&url).await.contains("no webhook tables"));
    let closed = error(&format!("postgres://u:hunter2@127.0.0.1:{}/x", free_port())).await;
    assert!(closed.contains("refused") && !closed.contains("hunter2"), "{closed}");

    let stores: Vec<_> = join_all((0..8).map(|_| PostgresStore::connect(&url)))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    stores[0].pool().execute("INSERT INTO webhook_schema VALUES (99)").await.unwrap();
    assert!(error(&url).await.contains("newer than this release"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn it_speaks_tls() {
    let store =
        PostgresStore::connect(&format!("{}?sslmode=require", postgres_url().await)).await.unwrap();
    let row = store
        .pool()
        .fetch_one("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        .await
        .unwrap();
    assert!(row.get::<bool, _>(0));
    let untrusted =
        PostgresStore::connect(&format!("{}?sslmode=verify-full", postgres_url().await)).await;
    assert!(untrusted.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tables_made_by_hand_need_no_further_rights() {
    let (url, role) = (postgres_url().await, format!("app_{:x}", fastrand::u64(..)));
    let admin = PgPool::connect(&url).await.unwrap();
    let setup = format!(
        "CREATE SCHEMA hooks; SET LOCAL search_path = hooks; {}
        CREATE ROLE {role} LOGIN; ALTER ROLE {role} SET search_path = public, hooks;
        GRANT USAGE ON SCHEMA hooks TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA hooks TO {role};
        GRANT USAGE ON ALL SEQUENCES IN SCHEMA hooks TO {role}",
        PostgresStore::MIGRATIONS.concat()
    );
    admin.execute(AssertSqlSafe(setup)).await.unwrap();
    let store =
        PostgresStore::connect(&url.replace("//postgres@", &format!("//{role}@"))).await.unwrap();
    check_dedup_store(&store, &store).await;
    check_inbox_store(&store, &store).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn busy_handlers_do_not_starve_intake() {
    let pool =
        PgPoolOptions::new().max_connections(2).connect(&postgres_url().await).await.unwrap();
    let (inbox, holding) =
        (Inbox::new("test", PostgresStore::from_pool(pool).await.unwrap()), Seen::new());
    let record = holding.clone();
    let _worker =
        start(inbox.worker(move |_: VerifiedWebhook, mut attempt: Attempt<PostgresStore>| {
            let record = record.clone();
            async move {
                attempt.transaction().await?;
                record.push(());
                std::future::pending::<()>().await;
                Ok(())
            }
        }));
    let app = inbox_app(&inbox, layer());
    for n in 0..40 {
        assert_eq!(send(&app, delivery(&n.to_string(), "{}")).await.status, 200);
        holding.reaches(2.min(n + 1)).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_acknowledged_event_survives_a_crash_whatever_the_pool_says() {
    let server = Server::new("postgres");
    let url = format!("{}?options[synchronous_commit]=off", server.url());
    let store = PostgresStore::from_pool(PgPool::connect(&url).await.unwrap()).await.unwrap();
    // With these, what is not flushed at its commit stays in memory until the crash.
    for sql in
        ["ALTER SYSTEM SET wal_writer_delay = '10s'", "SELECT pg_reload_conf()", "CHECKPOINT"]
    {
        store.pool().execute(sql).await.unwrap();
    }
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    for n in 0..20 {
        assert_eq!(send(&app, delivery(&n.to_string(), "{}")).await.status, 200);
    }
    server.crash();
    server.start();
    assert_eq!(
        send(&app, delivery("after", "{}")).await.status,
        200,
        "stale connections cost no delivery"
    );
    assert_eq!(count(&store, Status::Received).await, 21);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_stricter_default_isolation_changes_nothing() {
    let url =
        format!("{}?options[default_transaction_isolation]=serializable", postgres_url().await);
    let store = PostgresStore::connect(&url).await.unwrap();
    check_dedup_store(&store, &store).await;
    let apps = [(); 4].map(|()| inbox_app(&Inbox::new("test", store.clone()), layer()));
    for n in 0..20 {
        let replies =
            join_all(apps.iter().map(|app| send(app, delivery(&n.to_string(), "{}")))).await;
        assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_pooler_that_loses_prepared_statements_needs_no_setting() {
    let (postgres, log) = (Server::new("postgres"), crate::support::log::Log::default());
    let _log = tracing::subscriber::set_default(log.subscriber());
    let pooler = Server::in_front_of("pgbouncer", postgres.port);
    let mut replicas = Vec::new();
    // More replicas than the pooler has servers, so that two would prepare the same name on one.
    for _ in 0..5 {
        let store = PostgresStore::connect(&pooler.url()).await.unwrap();
        replicas.push(inbox_app(&Inbox::new("test", store), layer()));
    }
    let replies = join_all(replicas.iter().map(|app| send(app, delivery("1", "{}")))).await;
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    assert!(log.take().contains("does not track prepared statements"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer 1.21"]
async fn statements_are_cached_behind_a_recent_pgbouncer() {
    let postgres = Server::new("postgres");
    let pooler = Server::in_front_of("pgbouncer-prepared", postgres.port);
    let store = PostgresStore::connect(&pooler.url()).await.unwrap();
    let mut transaction = begin(&store).await;
    sqlx::query("SELECT 1").execute(&mut *transaction).await.unwrap();
    assert_eq!(sqlx::Connection::cached_statements_size(&*transaction), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_long_queue_on_one_key_holds_up_no_other() {
    let url = format!("{}?options[statement_timeout]=1000", postgres_url().await);
    let store = PostgresStore::connect(&url).await.unwrap();
    let event = |n: u32, order_key: i64| StoredEvent {
        key: EventKey::from_bytes(u128::from(n).to_be_bytes()),
        former_key: None,
        endpoint: "test".into(),
        tenant: None,
        provider: "standard".into(),
        id: n.to_string(),
        business_key: None,
        event_type: None,
        order_key: Some(order_key),
        origin: Origin::Delivery,
        lane: String::new(),
        signed_at: None,
        headers: String::new(),
        body: "{}".into(),
    };
    for batch in 0..100 {
        let events: Vec<_> = (0..1000).map(|n| event(batch * 1000 + n, 1)).collect();
        store.insert(&events, None).await.unwrap();
    }
    store.insert(&[event(100_000, 2)], None).await.unwrap();

    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    rig.runs.reaches(100).await;
    let ids: Vec<u32> = rig.runs.all().iter().map(|run| run.0.id().parse().unwrap()).collect();
    assert!(ids[..3].contains(&100_000));
    assert!(ids.into_iter().filter(|id| *id != 100_000).take(99).eq(0..99));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_lane_whose_event_is_locked_holds_up_no_other() {
    let store = PostgresStore::connect(&postgres_url().await).await.unwrap();
    let events = ["a", "b"].map(|lane| tower_webhook::testing::event("{}").tenant(lane));
    Inbox::new("test", store.clone()).import(events).await.unwrap();
    let mut operator = store.pool().begin().await.unwrap();
    operator.execute("SELECT FROM webhook_inbox_states WHERE lane = 'a' FOR UPDATE").await.unwrap();
    let claimed = store.claim(claim_request(1, ms(60_000))).await.unwrap();
    assert_eq!(claimed.iter().map(|claimed| &claimed.event.lane).collect::<Vec<_>>(), ["b"]);
}
