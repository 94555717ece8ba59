use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::{Barrier, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower_webhook::inbox::{Attempt, Failure, InboxStore, Status};
use tower_webhook::store::MemoryStore;
use tower_webhook::{Inbox, VerifiedWebhook, WebhookLayer};

use crate::support::flaky::{Fault, Flaky};
use crate::support::log::Log;
use crate::support::rig::{Rig, succeed, take};
use crate::support::*;

crate::on_stores!([memory, sqlite, postgres]:
    the_answer_comes_before_slow_work_ends,
    an_event_waits_for_a_worker_of_its_own_endpoint,
    a_failed_event_is_kept_and_then_processed,
    a_body_that_does_not_fit_is_dead_until_replayed,
    events_of_one_key_never_overlap,
    shutdown_finishes_some_and_hands_back_the_rest,
    an_event_that_ever_succeeded_always_needs_force,
);

async fn the_answer_comes_before_slow_work_ends(store: impl InboxStore) {
    let (rig, gate) = (Rig::new(&store), &*Box::leak(Box::new(Semaphore::new(0))));
    let worker =
        rig.worker(move |_, _| async move { Ok(gate.acquire().await.map(|_| "applied")?) });
    // With no polling, only the wake-up in this process can start the handler.
    let _worker = start(worker.poll_interval(Duration::MAX));
    sleep(ms(50)).await;
    rig.deliver("1").await;
    rig.deliver("1").await;
    settled(&store, "1", Status::Processing).await;
    gate.add_permits(1);
    assert_eq!(settled(&store, "1", Status::Processed).await.note.as_deref(), Some("applied"));
    rig.deliver("1").await;
    rig.deliver("2").await;
    settled(&store, "2", Status::Processed).await;
    assert_eq!(rig.runs.count(), 2);
}

async fn an_event_waits_for_a_worker_of_its_own_endpoint(store: impl InboxStore) {
    let two_hours_ago = std::time::SystemTime::now() - Duration::from_secs(7200);
    let secrets = secrets();
    let app = inbox_app(
        &Inbox::new("test", store.clone()),
        WebhookLayer::new(secrets.clone()).clock(move || two_hours_ago),
    );
    let request = signer().id("1").at(two_hours_ago).sign("/hook", r#"{"type":"t"}"#).unwrap();
    assert_eq!(send(&app, request).await.status, 200);
    secrets.replace([OTHER_SECRET]).unwrap();

    // Events are claimed oldest first, so this worker has passed over the first one.
    let other = Inbox::new("other", store.clone());
    send(&inbox_app(&other, layer()), delivery("later", "{}")).await;
    let _other = start(other.worker(|_: VerifiedWebhook, _| async { Ok(()) }));
    settled(&store, "later", Status::Processed).await;
    assert_eq!(find(&store, "1").await.unwrap().status, Status::Received);

    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    settled(&store, "1", Status::Processed).await;
    let webhook = &rig.runs.all()[0].0;
    assert_eq!((webhook.provider(), webhook.event_type()), ("standard", Some("t")));
    assert_eq!(webhook.headers()["webhook-id"], "1");
    assert!(two_hours_ago.duration_since(webhook.timestamp().unwrap()).unwrap() < ms(1000));
}

async fn a_failed_event_is_kept_and_then_processed(store: impl InboxStore) {
    let rig = Rig::new(&store);
    let worker = rig.worker(|_, attempt| async move {
        match attempt {
            1 => Err(std::io::Error::other("mail server\0down"))?,
            2 => panic!("on purpose"),
            3 => take(3600).await,
            _ => Ok("sent"),
        }
    });
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)).time_limit(ms(50)));
    rig.deliver("1").await;

    let summary = settled(&store, "1", Status::Processed).await;
    assert_eq!((summary.attempts, summary.note.as_deref()), (4, Some("sent")));
    let history = store.detail(summary.number).await.unwrap().unwrap().history;
    assert_eq!(
        history.iter().map(|entry| entry.note.as_deref().unwrap()).collect::<Vec<_>>(),
        [
            "mail server\u{fffd}down",
            "the handler panicked: on purpose",
            "the handler passed its time limit of 50ms",
            "sent",
        ],
    );
    let keys: HashSet<String> = rig.runs.all().iter().map(|run| run.0.idempotency_key()).collect();
    assert_eq!(keys.len(), 1);
}

async fn a_body_that_does_not_fit_is_dead_until_replayed(store: impl InboxStore) {
    #[derive(Deserialize)]
    enum Method {
        Card,
    }
    #[derive(Deserialize)]
    struct Payment {
        method: Method,
    }
    let rig = Rig::new(&store);
    let old = start(rig.inbox.worker(|payment: VerifiedWebhook<Payment>, _| async move {
        let Method::Card = payment.method;
        Ok(())
    }));
    assert_eq!(send(&rig.app, delivery("1", r#"{"method":"Wallet"}"#)).await.status, 200);
    let dead = settled(&store, "1", Status::Dead).await;
    assert_eq!(dead.attempts, 1);
    assert_eq!(
        dead.note.unwrap(),
        "the body does not fit the handler's type at `method`: unknown variant, expected `Card`"
    );
    old.stop().await;

    let _new = start(rig.worker(succeed).poll_interval(ms(5)));
    assert_eq!(store.replay(&[dead.number]).await.unwrap(), [dead.number]);
    settled(&store, "1", Status::Processed).await;
    store.replay_repeating_effects(&[dead.number]).await.unwrap();
    rig.runs.reaches(2).await;
    assert_eq!(rig.runs.all()[0].0.idempotency_key(), rig.runs.all()[1].0.idempotency_key());
}

async fn events_of_one_key_never_overlap(store: impl InboxStore) {
    let key = |webhook: &VerifiedWebhook| webhook.event_type().map(str::to_owned);
    let app = inbox_app(&Inbox::new("test", store.clone()).one_at_a_time(key), layer());
    for n in 0..60 {
        send(&app, delivery(&n.to_string(), format!(r#"{{"type":"order-{}"}}"#, n % 3))).await;
    }

    let (running, overlaps) = (Arc::new(Mutex::new(HashSet::new())), Seen::new());
    let all_keys_run = Arc::new(Barrier::new(3));
    let state = (running, overlaps.clone(), all_keys_run);
    let _workers = [(); 3].map(|()| {
        let state = state.clone();
        let worker =
            Inbox::new("test", store.clone()).worker(move |webhook: VerifiedWebhook, _| {
                let ((running, overlaps, all_keys_run), key) = (state.clone(), key(&webhook));
                async move {
                    if !running.lock().unwrap().insert(key.clone()) {
                        overlaps.push(webhook.id().to_owned());
                    }
                    // No handler ends until each of the three keys has one running.
                    all_keys_run.wait().await;
                    running.lock().unwrap().remove(&key);
                    if webhook.id() == "0" { Err("keeps failing")? } else { Ok(()) }
                }
            });
        start(worker.backoff(ms(3_600_000), ms(3_600_000)))
    });
    all_processed(&store, 59).await;
    assert_eq!(overlaps.all(), [""; 0]);
}

async fn shutdown_finishes_some_and_hands_back_the_rest(store: impl InboxStore) {
    let rig = Rig::new(&store);
    for id in ["quick", "slow", "unclaimed"] {
        rig.deliver(id).await;
    }
    // One handler ends when the shutdown begins, and the other never does.
    let shutdown = CancellationToken::new();
    let begun = shutdown.clone();
    let worker = rig.worker(move |id, _| {
        let begun = begun.clone();
        async move {
            begun.cancelled().await;
            take(if id == "quick" { 0 } else { 3600 }).await
        }
    });
    let worker = worker.concurrency(2).grace(ms(1000)).run(shutdown.cancelled());
    tokio::join!(worker, async {
        rig.runs.reaches(2).await;
        shutdown.cancel();
    });

    for (id, status, attempts) in [
        ("quick", Status::Processed, 1),
        ("slow", Status::Received, 0),
        ("unclaimed", Status::Received, 0),
    ] {
        let summary = find(&store, id).await.unwrap();
        assert_eq!((summary.status, summary.attempts), (status, attempts), "{id}");
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_delivery_whose_sender_hung_up() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    store.set(Fault::Slow);
    tokio::time::timeout(ms(1), rig.deliver("1")).await.unwrap_err();
    rig.worker(succeed).run(async {}).await;
    assert!(find(&store, "1").await.is_some());
}

async fn an_event_that_ever_succeeded_always_needs_force<S: InboxStore>(store: S) {
    let (rig, replays) = (Rig::new(&store), Seen::new());
    let record = replays.clone();
    let worker =
        rig.inbox.worker(move |_: VerifiedWebhook, attempt: Attempt<S>| {
            let run = record.push(attempt.is_replay());
            async move {
                if run == 2 { Err(Failure::permanent("no")) } else { Ok(format!("run {run}")) }
            }
        });
    let _worker = start(worker.poll_interval(ms(5)));
    rig.deliver("1").await;
    let number = [settled(&store, "1", Status::Processed).await.number];

    assert_eq!(store.replay_repeating_effects(&number).await.unwrap(), number);
    assert!(settled(&store, "1", Status::Dead).await.needs_force);
    assert!(store.replay(&number).await.unwrap().is_empty());
    store.discard(&number).await.unwrap();
    assert!(store.replay(&number).await.unwrap().is_empty());
    assert_eq!(store.replay_repeating_effects(&number).await.unwrap(), number);
    settled(&store, "1", Status::Processed).await;

    let history = store.detail(number[0]).await.unwrap().unwrap().history.into_iter();
    let successes = history.filter(|entry| entry.status == Status::Processed);
    assert_eq!(successes.filter_map(|entry| entry.note).collect::<Vec<_>>(), ["run 1", "run 3"]);
    assert_eq!(replays.all(), [false, true, true]);
}

#[test]
fn a_failure_tells_each_cause_once() {
    #[derive(Debug, thiserror::Error)]
    #[error("{0}")]
    struct Chain(&'static str, #[source] Option<Box<Chain>>);

    let chain = |text, cause| Chain(text, Some(Box::new(cause)));
    let error = chain("no mail", chain("smtp: refused", Chain("refused", None)));
    assert_eq!(Failure::from(error).to_string(), "no mail: smtp: refused");
}

#[tokio::test]
async fn the_idempotency_key_is_the_same_in_every_release() {
    let rig = Rig::new(&MemoryStore::new());
    let _worker = start(rig.worker(succeed));
    rig.deliver("msg_1").await;
    rig.runs.reaches(1).await;
    assert_eq!(rig.runs.all()[0].0.idempotency_key(), "6ee02060-c89e-8085-9da1-9aa51d348d4c");
}

#[tokio::test]
async fn a_json_log_has_the_plain_id() {
    let (store, log) = (MemoryStore::new(), Log::default());
    let _log = tracing::subscriber::set_default(log.json());
    let rig = Rig::new(&store);
    let worker = start(rig.worker(succeed));
    send(&rig.app, delivery("evt_1", r#"{"type":"paid\n\u001b[2J"}"#)).await;
    rig.runs.reaches(1).await;
    worker.stop().await;

    let lines: Vec<serde_json::Value> =
        log.take().lines().map(|line| line.parse().unwrap()).collect();
    let spans = lines.iter().map(|line| &line["span"]).filter(|span| span["id"] == "evt_1");
    let mut types: Vec<_> =
        spans.map(|span| (span["name"].as_str(), span["event_type"].as_str())).collect();
    types.dedup();
    let escaped = Some(r"paid\n\u{1b}[2J");
    assert!(
        types.contains(&(Some("delivery"), escaped)) && types.contains(&(Some("attempt"), escaped))
    );
    assert!(lines.iter().any(|line| line["fields"]["note"] == "done"));
}
