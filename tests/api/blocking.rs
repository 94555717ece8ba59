//! Handlers that block their thread for longer than a lease.

use std::time::{Duration, SystemTime};

use axum::Router;
use axum::routing::post;
use tokio::time::sleep;
use tower_webhook::dedup::{DedupStore, Mark, Marked};
use tower_webhook::inbox::{InboxStore, Status};
use tower_webhook::store::StoreError;
use tower_webhook::{DedupLayer, VerifiedWebhook};

use crate::support::log::Log;
use crate::support::rig::Rig;
use crate::support::*;

const LEASE: Duration = Duration::from_millis(900);

// Each test has a runtime of one thread, so a handler blocks all of it.
crate::on_stores!([memory, sqlite, postgres]: two_workers_run_a_blocking_handler_once);
crate::on_stores!([sqlite, postgres]: events_that_wait_for_a_blocked_thread_keep_their_leases);
crate::on_stores!([memory, sqlite, postgres, redis]: dedup_runs_a_blocking_handler_once);
crate::on_stores!([sqlite, postgres, redis]: a_mark_is_renewed_while_every_thread_is_blocked);

async fn block() {
    std::thread::sleep(LEASE * 2);
    sleep(LEASE / 2).await;
}

async fn two_workers_run_a_blocking_handler_once(store: impl InboxStore) {
    let log = Log::default();
    let _log = tracing::subscriber::set_default(log.subscriber());
    let rigs = [Rig::new(&store), Rig::new(&store)];
    rigs[0].deliver("1").await;
    let _workers = rigs.each_ref().map(|rig| {
        let worker = rig.worker(async |_, _| {
            block().await;
            Ok("done")
        });
        start(worker.lease(LEASE).poll_interval(ms(5)))
    });
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
    assert_eq!(rigs[0].runs.count() + rigs[1].runs.count(), 1);
    let log = log.take();
    let warning = log.lines().find(|line| line.contains("a handler blocked its thread")).unwrap();
    assert!(warning.contains(r#"id="1""#), "{warning}");
}

async fn events_that_wait_for_a_blocked_thread_keep_their_leases(store: impl InboxStore) {
    let rig = Rig::new(&store);
    for id in ["blocks", "waits"] {
        rig.deliver(id).await;
    }
    let unblocked = Seen::new();
    let record = unblocked.clone();
    let worker = rig.worker(move |id, _| {
        if id == "blocks" {
            std::thread::sleep(LEASE * 2);
            record.push(SystemTime::now());
        }
        std::future::pending()
    });
    let worker = start(worker.lease(LEASE));
    unblocked.reaches(1).await;
    drop(worker);
    for id in ["blocks", "waits"] {
        assert!(find(&store, id).await.unwrap().due_at.unwrap() > unblocked.all()[0], "{id}");
    }
}

async fn dedup_runs_a_blocking_handler_once(store: impl DedupStore) {
    let (log, runs) = (Log::default(), Seen::new());
    let _log = tracing::subscriber::set_default(log.subscriber());
    let record = runs.clone();
    let handler = post(move |_: VerifiedWebhook| {
        record.push(());
        block()
    });
    let layers = (layer(), DedupLayer::new("a", store).lease(LEASE));
    let app = Router::new().route("/hook", handler.route_layer(layers));

    let retry = async {
        runs.reaches(1).await;
        send(&app, delivery("1", "{}")).await
    };
    let (first, retry) = tokio::join!(send(&app, delivery("1", "{}")), retry);
    assert_eq!((first.status, retry.refusal()), (200, (503, "in-flight")));
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
    assert_eq!(runs.count(), 1);
    assert!(log.take().contains("a handler blocked its thread"));
}

async fn a_mark_is_renewed_while_every_thread_is_blocked(store: impl DedupStore) {
    let answers = Seen::new();
    let spy = Spy(store, answers.clone());
    let layers = (layer(), DedupLayer::new("a", spy).lease(LEASE));
    let handler = post(move || async move {
        std::thread::sleep(LEASE * 2);
        assert!(answers.count() >= 2 && answers.all().iter().all(|a| *a == Marked::Written));
    });
    let app = Router::new().route("/hook", handler.route_layer(layers));
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 200);
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_redis_connector_renews_marks_while_every_thread_is_blocked() {
    let server = crate::support::servers::Server::new("redis");
    let client = redis::Client::open(server.url()).unwrap();
    let threads = Seen::new();
    let record = threads.clone();
    let store = tower_webhook::store::RedisStore::from_connector(move || {
        record.push(std::thread::current().name() == Some("webhook-leases"));
        let client = client.clone();
        async move { client.get_multiplexed_async_connection().await }
    });
    a_mark_is_renewed_while_every_thread_is_blocked(store).await;
    assert_eq!(threads.all(), [false, true], "one connection is opened on the lease thread");
}

/// Records the answers to renewals.
struct Spy<S>(S, Seen<Marked>);

impl<S: DedupStore> DedupStore for Spy<S> {
    const RENEW_ON_THREAD: bool = S::RENEW_ON_THREAD;

    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.0.mark(mark).await
    }

    async fn renew(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.0.renew(mark).await.inspect(|answer| _ = self.1.push(*answer))
    }
}
