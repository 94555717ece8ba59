use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Executor, Row};
use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, InboxStore, Status};
use tower_webhook::store::SqliteStore;
use tower_webhook::{DedupLayer, Inbox, VerifiedWebhook};

use crate::support::effects::{Effects, inbox_with_event};
use crate::support::servers::SqliteFile;
use crate::support::*;

/// Four workers in back-to-back transactions, each of which counts itself in `done`.
fn busy_workers(store: &SqliteStore, done: &Seen<()>) -> Running {
    let done = done.clone();
    let worker = Inbox::new("busy", store.clone()).worker(
        move |_: VerifiedWebhook, mut attempt: Attempt<SqliteStore>| {
            let done = done.clone();
            async move {
                SqliteStore::add(attempt.transaction().await?).await?;
                sleep(ms(20)).await;
                done.push(());
                Ok(())
            }
        },
    );
    start(worker.concurrency(4))
}

/// The most transactions that ended while any one answer was awaited. A count, unlike a time,
/// does not depend on the machine's speed.
async fn transactions_per_answer(intake: SqliteStore, workers: SqliteStore) -> usize {
    workers.effects().await;
    let backlog = inbox_app(&Inbox::new("busy", intake.clone()), layer());
    join_all((0..1000).map(|n| send(&backlog, delivery(&n.to_string(), "{}")))).await;
    let done = Seen::new();
    let _workers = busy_workers(&workers, &done);

    let (app, mut most) = (inbox_app(&Inbox::new("test", intake), layer()), 0);
    for n in 0..15 {
        done.reaches(done.count() + 1).await;
        let before = done.count();
        assert_eq!(send(&app, delivery(&n.to_string(), "{}")).await.status, 200);
        most = most.max(done.count() - before);
    }
    most
}

#[tokio::test]
async fn busy_workers_delay_an_answer_by_one_transaction() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    assert!(transactions_per_answer(store.clone(), store).await <= 2);
}

#[tokio::test]
async fn busy_workers_of_another_process_let_intake_in() {
    let file = SqliteFile::new();
    let most = transactions_per_answer(file.connect().await, file.connect().await).await;
    assert!(most <= 20, "an answer waited for {most} transactions");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_beside_writing_workers_meets_no_lock_error() {
    let file = SqliteFile::new();
    let stores = [file.connect().await, file.connect().await];
    stores[0].effects().await;
    let _workers = stores.each_ref().map(|store| busy_workers(store, &Seen::new()));
    let apps =
        stores.each_ref().map(|store| inbox_app(&Inbox::new("busy", store.clone()), layer()));
    for reply in
        join_all((0..100).map(|n| send(&apps[n % 2], delivery(&n.to_string(), "{}")))).await
    {
        assert_eq!(reply.answer(), (200, FIRST_TIME));
    }
    eventually("all", async || (count(&stores[0], Status::Processed).await == 100).then_some(()))
        .await;
    assert_eq!(stores[0].effects().await, 100);
    assert_eq!(
        stores[0]
            .pool()
            .fetch_all("SELECT 1 FROM webhook_history WHERE status <> 'processed'")
            .await
            .unwrap()
            .len(),
        0
    );
}

#[tokio::test]
async fn a_transaction_has_a_time_limit_and_an_error_that_says_so() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let inbox = Inbox::new("test", store.clone());
    let _worker =
        start(inbox.worker(async |webhook: VerifiedWebhook, mut attempt: Attempt<SqliteStore>| {
            let (before, inside) =
                if webhook.id() == "slow inside" { (0, 60_000) } else { (2500, 0) };
            sleep(ms(before)).await;
            attempt.transaction().await?;
            sleep(ms(inside)).await;
            Ok(())
        }));
    let app = inbox_app(&inbox, layer());
    for id in ["slow inside", "slow before"] {
        assert_eq!(send(&app, delivery(id, "{}")).await.status, 200);
    }
    assert!(
        settled(&store, "slow inside", Status::Failed)
            .await
            .note
            .unwrap()
            .contains("only write lock")
    );
    assert_eq!(settled(&store, "slow before", Status::Processed).await.attempts, 1);
}

#[tokio::test]
async fn commits_are_durable_whatever_the_pool_says() {
    let file = SqliteFile::new();
    let options: SqliteConnectOptions = file.url.parse().unwrap();
    let pool = SqlitePoolOptions::new()
        .after_connect(|connection, _| {
            Box::pin(async { connection.execute("PRAGMA synchronous = NORMAL").await.map(drop) })
        })
        .connect_with(options.create_if_missing(true).synchronous(SqliteSynchronous::Normal));
    let store = SqliteStore::from_pool(pool.await.unwrap()).await.unwrap();
    let mut transaction = begin(&store).await;
    assert_eq!(transaction.fetch_one("PRAGMA synchronous").await.unwrap().get::<i64, _>(0), 2);
    assert_eq!(
        transaction.fetch_one("PRAGMA journal_mode").await.unwrap().get::<&str, _>(0),
        "wal"
    );
}

#[tokio::test]
async fn a_pool_whose_checkpoints_are_unsafe_is_refused() {
    let file = SqliteFile::new();
    let options: SqliteConnectOptions = file.url.parse().unwrap();
    let options = options.create_if_missing(true).synchronous(SqliteSynchronous::Off);
    let pool = SqlitePoolOptions::new().connect_with(options).await.unwrap();
    let error = SqliteStore::from_pool(pool).await.unwrap_err().to_string();
    assert!(error.contains("use `synchronous=NORMAL`"), "{error}");
}

#[tokio::test]
async fn a_write_that_made_sqlite_roll_back_commits_nothing_after_it() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: Attempt<SqliteStore>| {
            let is_first = attempt.number() == 1;
            let transaction = attempt.transaction().await?;
            SqliteStore::add(transaction).await?;
            let conflict =
                transaction.execute("INSERT OR ROLLBACK INTO webhook_schema VALUES (1)").await;
            // An error that the handler returns is worth a retry. One that it swallows is not.
            if is_first {
                conflict?;
            }
            SqliteStore::add(transaction).await.ok();
            Ok(())
        },
    );
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));
    assert_eq!((settled(&store, "1", Status::Dead).await.attempts, store.effects().await), (2, 0));
}

#[tokio::test]
async fn busy_workers_let_the_applications_own_writes_in() {
    let file = SqliteFile::new();
    let (store, done) = (file.connect().await, Seen::new());
    store.effects().await;
    let backlog = inbox_app(&Inbox::new("busy", store.clone()), layer());
    join_all((0..1000).map(|n| send(&backlog, delivery(&n.to_string(), "{}")))).await;
    let _workers = busy_workers(&store, &done);

    let mut waits = Vec::new();
    for _ in 0..20 {
        done.reaches(done.count() + 1).await;
        sleep(ms(fastrand::u64(..60))).await;
        let before = done.count();
        store.execute("INSERT INTO effects VALUES (0)").await;
        waits.push(done.count() - before);
    }
    waits.sort_unstable();
    assert!(waits[15] <= 4, "writes waited for this many transactions of 20 ms: {waits:?}");
}

#[tokio::test]
async fn a_full_disk_gives_503_loses_nothing_and_recovers() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    // SQLite reports this limit as it reports a full disk.
    let allow = async |sql: &'static str| {
        let mut transaction = begin(&store).await;
        transaction.execute(sql).await.unwrap();
        store.rollback(transaction).await.unwrap();
    };
    allow("PRAGMA max_page_count = 100").await;

    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    let body = format!("\"{}\"", "x".repeat(20_000));
    let replies = join_all((0..40).map(|n| send(&app, delivery(&n.to_string(), &body)))).await;
    assert!(
        replies.iter().any(|reply| reply.status == 200)
            && replies.iter().any(|reply| reply.status == 503)
    );

    allow("PRAGMA max_page_count = 100000").await;
    for (n, first) in replies.iter().enumerate() {
        let expected = if first.status == 200 { DUPLICATE } else { FIRST_TIME };
        assert_eq!(send(&app, delivery(&n.to_string(), &body)).await.answer(), (200, expected));
    }
}

#[tokio::test]
async fn opening_explains_what_is_wrong() {
    let file = SqliteFile::new();
    let error = |result: Result<SqliteStore, tower_webhook::store::StoreError>| {
        result.unwrap_err().to_string()
    };
    assert!(error(SqliteStore::open(&file.url).await).contains("no such file"));
    assert_eq!(std::fs::read_dir(file.folder.path()).unwrap().count(), 0);
    assert!(
        error(SqliteStore::connect(&format!("{}/deeper.db", file.url)).await)
            .contains("its folder")
    );
    std::fs::write(file.folder.path().join("test.db"), "").unwrap();
    assert!(error(SqliteStore::open(&file.url).await).contains("no webhook tables"));

    let stores = join_all((0..8).map(|_| file.connect())).await;
    SqliteStore::open(&format!(" {}\n", file.url)).await.unwrap();
    stores[0].pool().execute("INSERT INTO webhook_schema VALUES (99)").await.unwrap();
    assert!(error(SqliteStore::connect(&file.url).await).contains("newer than this release"));
    // That migration says that this release can keep running.
    stores[0].pool().execute("INSERT INTO webhook_compatibility VALUES (99, 2)").await.unwrap();
    file.connect().await;
}

#[test]
fn a_store_may_outlive_its_runtime() {
    let file = SqliteFile::new();
    let store = tokio::runtime::Runtime::new().unwrap().block_on(file.connect());
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(store))).is_ok());
}

#[tokio::test]
async fn expired_dedup_keys_are_swept() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let expired = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)
        INSERT INTO webhook_marks SELECT randomblob(16), 0, TRUE, i FROM n";
    store.pool().execute(expired).await.unwrap();
    let route = axum::routing::post(|| async {})
        .route_layer((layer(), DedupLayer::new("a", store.clone())));
    send(&axum::Router::new().route("/hook", route), delivery("1", "{}")).await;
    let left = async || store.pool().fetch_all("SELECT 1 FROM webhook_marks").await.unwrap().len();
    eventually("the sweep", async || (left().await == 1).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pruning_a_large_backlog_spares_intake_and_the_unfinished() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let old = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200002)
        INSERT INTO webhook_inbox_events (id_hash, key, endpoint, provider, id, received_at, headers, body)
        SELECT i, randomblob(16), 'test', 'standard', i, 0, '', x'7b7d' FROM n;
        INSERT INTO webhook_inbox_states (number, endpoint, status, updated_at)
        SELECT number, endpoint, iif(number = 1, 'dead', 'processed'), 0 FROM webhook_inbox_events;
        UPDATE webhook_inbox_states SET status = 'failed', queue = 'delayed', due_at = 9000000000000 WHERE number = 2;
        INSERT INTO webhook_counts VALUES ('test', -1, 0, 0, 200002)";
    store.pool().execute(old).await.unwrap();

    let _worker =
        start(Inbox::new("test", store.clone()).worker(|_: VerifiedWebhook, _| async { Ok(()) }));
    let app = inbox_app(&Inbox::new("live", store.clone()), layer());
    let (started, mut answers) = (Instant::now(), 0);
    while count(&store, Status::Processed).await > 0 {
        assert_eq!(
            send(&app, delivery(&answers.to_string(), "{}")).await.answer(),
            (200, FIRST_TIME)
        );
        answers += 1;
        assert!(started.elapsed() < Duration::from_secs(300), "pruning does not end");
        sleep(ms(5)).await;
    }
    assert!(answers > 200, "intake got in only {answers} times between 800 batches");
    assert_eq!((count(&store, Status::Dead).await, count(&store, Status::Failed).await), (1, 1));
}
