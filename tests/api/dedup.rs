use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tower_webhook::dedup::{DedupStore, Mark, Marked};
use tower_webhook::store::{MemoryStore, RedisStore, StoreError};
use tower_webhook::testing::Signer;
use tower_webhook::{DedupLayer, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::flaky::{Fault, Flaky};
use crate::support::servers::{Server, SqliteFile};
use crate::support::*;

/// `handler` gets the number of its run, from 1.
fn app<S: DedupStore, F: Future<Output = StatusCode> + Send + 'static>(
    dedup: DedupLayer<S>,
    runs: &Seen<VerifiedWebhook>,
    handler: impl Fn(usize) -> F + Clone + Send + Sync + 'static,
) -> Router {
    let runs = runs.clone();
    let route = post(move |webhook: VerifiedWebhook| handler(runs.push(webhook)));
    Router::new().route("/hook", route.route_layer((layer(), dedup)))
}

async fn created(_: usize) -> StatusCode {
    StatusCode::CREATED
}

fn spawn(app: &Router, id: &'static str) -> tokio::task::JoinHandle<Reply> {
    let app = app.clone();
    tokio::spawn(async move { send(&app, delivery(id, "{}")).await })
}

crate::on_stores!([memory, sqlite, postgres, redis]:
    copies_run_once_across_replicas,
    a_failure_leaves_the_event_for_the_retry,
);

async fn copies_run_once_across_replicas(store: impl DedupStore + Clone) {
    let runs = Seen::new();
    let replica = |endpoint| app(DedupLayer::new(endpoint, store.clone()), &runs, created);
    let replicas = [replica("a"), replica("a")];
    let replies = join_all((0..20).map(|n| send(&replicas[n % 2], delivery("d1", "{}")))).await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 201).count(), 1);
    for reply in replies.iter().filter(|reply| reply.status != 201) {
        assert!(
            reply.answer() == (200, DUPLICATE) || reply.refusal() == (503, "in-flight"),
            "{reply:?}"
        );
    }
    assert_eq!(send(&replica("a"), delivery("d1", "{}")).await.answer(), (200, DUPLICATE));
    assert_eq!(runs.count(), 1);
    assert_eq!(send(&replica("b"), delivery("d1", "{}")).await.status, 201, "another endpoint");
    assert_ne!(runs.all()[0].idempotency_key(), runs.all()[1].idempotency_key());
}

async fn a_failure_leaves_the_event_for_the_retry(store: impl DedupStore) {
    let (runs, gate) = (Seen::new(), &*Box::leak(Box::new(Semaphore::new(0))));
    let app = app(DedupLayer::new("a", store), &runs, move |run| async move {
        match run {
            1 => gate.acquire().await.map(|_| StatusCode::BAD_GATEWAY).unwrap(),
            2 => panic!("on purpose"),
            3 => StatusCode::FOUND,
            _ => StatusCode::OK,
        }
    });
    let first = spawn(&app, "1");
    runs.reaches(1).await;
    let overlap = send(&app, delivery("1", "{}")).await;
    assert_eq!(
        (overlap.refusal(), overlap.headers.contains_key("retry-after")),
        ((503, "in-flight"), true)
    );
    gate.add_permits(1);
    assert_eq!(first.await.unwrap().status, 502);

    assert_eq!(send(&app, delivery("1", "{}")).await.refusal(), (500, "handler-panicked"));
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 302);
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, ""));
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
    assert!(runs.all().iter().all(|run| run.idempotency_key() == runs.all()[0].idempotency_key()));
}

#[tokio::test(start_paused = true)]
async fn another_replica_is_refused_for_as_long_as_the_handler_runs() {
    let (store, runs) = (MemoryStore::new(), Seen::new());
    let [first, second] = [store.clone(), store]
        .map(|store| app(DedupLayer::new("a", store), &runs, |_| std::future::pending()));
    let _running = spawn(&first, "1");
    sleep(Duration::from_secs(200)).await;
    assert_eq!(send(&second, delivery("1", "{}")).await.refusal(), (503, "in-flight"));
}

#[tokio::test]
async fn keys_outlive_a_restart() {
    let (file, runs) = (SqliteFile::new(), Seen::new());
    for status in [201, 200] {
        let app = app(DedupLayer::new("a", file.connect().await), &runs, created);
        assert_eq!(send(&app, delivery("1", "{}")).await.status, status);
    }
}

#[tokio::test]
async fn a_sender_that_hangs_up_cancels_nothing() {
    let (runs, finished) = (Seen::new(), Seen::new());
    let (dedup, record) = (DedupLayer::new("a", MemoryStore::new()), finished.clone());
    let app = app(dedup.clone(), &runs, move |_| {
        let record = record.clone();
        async move {
            sleep(ms(300)).await;
            record.push(());
            StatusCode::OK
        }
    });
    let mut socket = tokio::net::TcpStream::connect(serve(app.clone()).await).await.unwrap();
    socket.write_all(&wire(&delivery("1", "{}"))).await.unwrap();
    runs.reaches(1).await;
    drop(socket);

    dedup.finished().await;
    assert_eq!(finished.count(), 1);
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_stopped_at_its_time_limit() {
    let runs = Seen::new();
    let app = app(DedupLayer::new("a", MemoryStore::new()), &runs, |run| async move {
        sleep(Duration::from_secs(if run == 1 { 301 } else { 299 })).await;
        StatusCode::CREATED
    });
    assert_eq!(send(&app, delivery("1", "{}")).await.refusal(), (503, "handler-timeout"));
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 201);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_lets_nothing_through() {
    let (runs, store) = (Seen::new(), Flaky::new(MemoryStore::new()));
    let app = app(DedupLayer::new("a", store.clone()), &runs, created);
    for fault in [Fault::Down, Fault::Hangs] {
        store.set(fault);
        let asked = tokio::time::Instant::now();
        assert_eq!(send(&app, delivery("1", "{}")).await.refusal(), (503, "store-failed"));
        assert!(asked.elapsed() < Duration::from_secs(5));
    }
    assert_eq!(runs.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_success_stands_and_is_recorded_once_the_store_is_back() {
    let (runs, store) = (Seen::new(), Flaky::new(MemoryStore::new()));
    let breaker = store.clone();
    let app = app(DedupLayer::new("a", store.clone()), &runs, move |run| {
        breaker.set(Fault::Down);
        created(run)
    });
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 201);
    sleep(Duration::from_secs(60)).await;
    store.set(Fault::None);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(send(&app, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_lost_its_lease_cannot_settle() {
    let (runs, shared) = (Seen::new(), MemoryStore::new());
    let cut_off = Flaky::new(shared.clone());
    let after = |seconds, status| {
        move |_| async move {
            sleep(Duration::from_secs(seconds)).await;
            status
        }
    };
    let old = spawn(
        &app(DedupLayer::new("a", cut_off.clone()), &runs, after(40, StatusCode::BAD_GATEWAY)),
        "1",
    );
    runs.reaches(1).await;
    cut_off.set(Fault::Down);
    sleep(Duration::from_secs(31)).await;

    let app = app(DedupLayer::new("a", shared), &runs, after(60, StatusCode::CREATED));
    let new = spawn(&app, "1");
    runs.reaches(2).await;
    cut_off.set(Fault::None);
    assert_eq!(old.await.unwrap().status, 502);
    assert_eq!(send(&app, delivery("1", "{}")).await.refusal(), (503, "in-flight"));
    assert_eq!(new.await.unwrap().status, 201);
}

#[tokio::test(start_paused = true)]
async fn keys_live_for_31_days() {
    let app = app(DedupLayer::new("a", MemoryStore::new()), &Seen::new(), created);
    for (hours, status) in [(0, 201), (31 * 24 - 1, 200), (2, 201)] {
        tokio::time::advance(Duration::from_secs(hours * 3600)).await;
        assert_eq!(send(&app, delivery("1", "{}")).await.status, status);
    }
}

#[tokio::test]
async fn a_full_memory_store_forgets_its_oldest_finished_key() {
    let app = app(DedupLayer::new("a", MemoryStore::with_key_limit(3)), &Seen::new(), created);
    for (id, status) in
        [("1", 201), ("2", 201), ("3", 201), ("1", 200), ("4", 201), ("2", 200), ("1", 201)]
    {
        assert_eq!(send(&app, delivery(id, "{}")).await.status, status, "{id}");
    }
}

#[tokio::test]
async fn different_events_are_never_merged() {
    let (runs, store) = (Seen::new(), MemoryStore::new());
    for (endpoint, id, body) in
        [("a:b", "c", "{}"), ("a", "b:c", "{}"), ("a", "", "[1]"), ("a", "", "[2]")]
    {
        let app = app(DedupLayer::new(endpoint, store.clone()), &runs, created);
        assert_eq!(send(&app, delivery(id, body)).await.status, 201);
        let repeat = if id.is_empty() { 201 } else { 200 };
        assert_eq!(send(&app, delivery(id, body)).await.status, repeat);
    }

    let stripe = Signer::generate(Provider::stripe()).unwrap();
    let layers = (WebhookLayer::new(stripe.secrets().clone()), DedupLayer::new("s", store));
    let app = Router::new().route("/", post(|| created(0)).route_layer(layers));
    for id in ["9007199254740992", "9007199254740993", "null", "\"\"", "{}", "[]"] {
        let request = stripe.sign("/", format!(r#"{{"id":{id}}}"#)).unwrap();
        assert_eq!(send(&app, request).await.status, 201, "{id}");
    }
}

#[tokio::test]
async fn a_business_key_replaces_the_id() {
    let key = |webhook: &VerifiedWebhook| webhook.event_type().map(|name| name.replace('-', ""));
    let app = app(DedupLayer::new("a", MemoryStore::new()).key(key), &Seen::new(), created);
    for (id, body, status) in [
        ("1", r#"{"type":"x"}"#, 201),
        ("2", r#"{"type":"x"}"#, 200),
        ("x", "{}", 201),
        ("3", r#"{"type":"-"}"#, 201),
        ("4", r#"{"type":"-"}"#, 201),
    ] {
        assert_eq!(send(&app, delivery(id, body)).await.status, status, "{id}");
    }
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_reconnects_and_remembers() {
    let server = Server::new("redis");
    let app = app(
        DedupLayer::new("a", RedisStore::connect(&server.url()).await.unwrap()),
        &Seen::new(),
        created,
    );
    assert_eq!(send(&app, delivery("1", "{}")).await.status, 201);
    server.crash();
    for _ in 0..3 {
        assert_eq!(send(&app, delivery("2", "{}")).await.refusal(), (503, "store-failed"));
    }
    server.start();
    let answered =
        async || Some(send(&app, delivery("1", "{}")).await).filter(|reply| reply.status != 503);
    assert_eq!(eventually("Redis to be back", answered).await.answer(), (200, DUPLICATE));
    assert_eq!(send(&app, delivery("2", "{}")).await.status, 201);
}

#[tokio::test(start_paused = true)]
async fn a_success_is_recorded_though_a_retry_had_taken_its_key_and_failed() {
    let (memory, runs) = (MemoryStore::new(), Seen::new());
    let cut_off = Flaky::new(memory.clone());
    let after = |seconds: u64, status: StatusCode| {
        move |_| async move {
            sleep(Duration::from_secs(seconds)).await;
            status
        }
    };
    let succeeds = app(DedupLayer::new("a", cut_off.clone()), &runs, after(45, StatusCode::OK));
    let fails = app(DedupLayer::new("a", memory), &runs, after(10, StatusCode::BAD_GATEWAY));

    let first = spawn(&succeeds, "1");
    runs.reaches(1).await;
    cut_off.set(Fault::Down);
    sleep(Duration::from_secs(40)).await;
    cut_off.set(Fault::None);
    assert_eq!(send(&fails, delivery("1", "{}")).await.status, 502);
    assert_eq!(first.await.unwrap().status, 200);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(send(&fails, delivery("1", "{}")).await.answer(), (200, DUPLICATE));
}

#[tokio::test(start_paused = true)]
async fn a_slow_renewal_does_not_undo_a_release() {
    struct SlowRenewals(MemoryStore);
    impl DedupStore for SlowRenewals {
        async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
            self.0.mark(mark).await
        }

        async fn renew(&self, mark: Mark) -> Result<Marked, StoreError> {
            sleep(Duration::from_secs(3)).await;
            self.0.mark(mark).await
        }
    }

    let dedup = DedupLayer::new("a", SlowRenewals(MemoryStore::new()));
    let app = app(dedup, &Seen::new(), |_| async {
        sleep(Duration::from_secs(11)).await;
        StatusCode::BAD_GATEWAY
    });
    for _ in 0..2 {
        assert_eq!(send(&app, delivery("1", "{}")).await.status, 502);
        sleep(Duration::from_secs(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_changes_nothing_for_the_handler() {
    tokio::task_local!(static OUTER: u8);
    let (runs, views) = (Seen::new(), Seen::new());
    let record = views.clone();
    let app = app(DedupLayer::new("a", MemoryStore::new()), &runs, move |_| {
        let record = record.clone();
        async move {
            for _ in 0..2 {
                record.push((tokio::task::try_id(), OUTER.try_get().ok()));
                sleep(ms(10)).await;
            }
            StatusCode::OK
        }
    });
    let request = OUTER.scope(1, send(&app, delivery("1", "{}")));
    tokio::time::timeout(ms(5), request).await.unwrap_err();
    views.reaches(2).await;
    assert_eq!(views.all()[0], views.all()[1]);
}

#[tokio::test(start_paused = true)]
async fn shutdown_does_not_wait_for_a_store_that_is_down() {
    for fault in [Fault::Down, Fault::Hangs] {
        let store = Flaky::new(MemoryStore::new());
        let dedup = DedupLayer::new("a", store.clone());
        let app = app(dedup.clone(), &Seen::new(), move |run| {
            store.set(fault);
            created(run)
        });
        assert_eq!(send(&app, delivery("1", "{}")).await.status, 201);
        let started_at = tokio::time::Instant::now();
        dedup.finished().await;
        assert_eq!(started_at.elapsed(), ms(4500));
    }
}
