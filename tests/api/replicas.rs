//! Workers of one endpoint whose code differs, as in a rolling deploy.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, Failure, InboxQuery, InboxStore, Status, Worker};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::flaky::{Fault, Flaky};
use crate::support::log::Log;
use crate::support::*;

/// A worker with a handler for each pattern, which returns the pattern as its note.
fn create_worker<S: InboxStore>(inbox: &Inbox<S>, patterns: &[&'static str]) -> Worker<S> {
    let add_handler = |handlers: tower_webhook::inbox::Handlers<S, ()>, &pattern: &&'static str| {
        handlers.on(pattern, move |_: VerifiedWebhook, _, ()| async move { anyhow::Ok(pattern) })
    };
    patterns.iter().fold(inbox.handlers(()), add_handler).worker()
}

async fn deliver_type<S: InboxStore>(inbox: &Inbox<S>, id: &str, event_type: &str) {
    let request = delivery(id, json!({ "type": event_type }).to_string());
    assert_eq!(send(&inbox_app(inbox, layer()), request).await.status, 200);
}

async fn get_note(store: &impl InboxQuery, id: &str) -> String {
    settled(store, id, Status::Processed).await.note.unwrap()
}

crate::on_stores!([memory, sqlite, postgres]:
    an_old_replica_leaves_new_types_to_a_new_replica,
    a_follow_up_is_left_to_the_replica_that_handles_it,
);

async fn an_old_replica_leaves_new_types_to_a_new_replica(store: impl InboxStore) {
    let receiver = Inbox::new("test", store.clone());
    let _old = start(create_worker(&receiver, &["paid"]));
    deliver_type(&receiver, "warm-up", "paid").await;
    settled(&store, "warm-up", Status::Processed).await;

    let _new = start(create_worker(&Inbox::new("test", store.clone()), &["paid", "refund.*"]));
    for index in 0..40 {
        deliver_type(&receiver, &index.to_string(), "Refund.created").await;
    }
    deliver_type(&receiver, "unknown", "dispute").await;
    for index in 0..40 {
        let event = settled(&store, &index.to_string(), Status::Processed).await;
        assert_eq!((event.note.as_deref(), event.attempts), (Some("refund.*"), 1));
    }
    assert_eq!(get_note(&store, "unknown").await, "unhandled");
}

async fn a_follow_up_is_left_to_the_replica_that_handles_it<S: InboxStore>(store: S) {
    let book = async |_: VerifiedWebhook, attempt: Attempt<S>, ()| attempt.follow_up("mail", &());
    let (receiver, mailer) = (Inbox::new("test", store.clone()), Inbox::new("test", store.clone()));
    let _old = start(receiver.handlers(()).on("*", book).worker().max_attempts(1));
    let send_mail = async |(): (), _, ()| anyhow::Ok("sent");
    let _new = start(mailer.handlers(()).on_follow_up("mail", send_mail).worker());
    deliver_type(&receiver, "1", "paid").await;
    assert_eq!(get_note(&store, "1/mail/1").await, "sent");
}

#[tokio::test(start_paused = true)]
async fn events_wait_for_a_busy_replica_without_being_claimed_again() {
    let store = MemoryStore::new();
    let (receiver, other) = (Inbox::new("test", store.clone()), Inbox::new("test", store.clone()));
    let _old = start(create_worker(&receiver, &["paid"]));
    let new = start(create_worker(&other, &["refund"]).poll_interval(Duration::MAX));
    sleep(ms(100)).await;
    deliver_type(&receiver, "1", "refund").await;
    sleep(ms(2000)).await;
    let waiting = find(&store, "1").await.unwrap();
    assert_eq!((waiting.status, waiting.attempts), (Status::Received, 0));
    sleep(Duration::from_secs(600)).await;
    assert_eq!(find(&store, "1").await.unwrap(), waiting);

    new.stop().await;
    sleep(Duration::from_secs(20)).await;
    assert_eq!(find(&store, "1").await.unwrap(), waiting, "the replica may be restarting");
    assert_eq!(get_note(&store, "1").await, "unhandled");
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_the_store_does_not_make_replicas_look_stopped() {
    let shared = MemoryStore::new();
    let stores = [Flaky::new(shared.clone()), Flaky::new(shared.clone())];
    let [receiver, other] = stores.clone().map(|store| Inbox::new("test", store));
    let _old = start(create_worker(&receiver, &["paid"]));
    let _new = start(create_worker(&other, &["refund"]));
    sleep(ms(10_000)).await;
    stores.iter().for_each(|store| store.set(Fault::Down));
    sleep(Duration::from_secs(600)).await;

    let _restarted = start(create_worker(&receiver, &["paid"]));
    stores[0].set(Fault::None);
    deliver_type(&receiver, "1", "refund").await;
    sleep(ms(9000)).await;
    stores[1].set(Fault::None);
    assert_eq!(get_note(&shared, "1").await, "refund");
}

#[tokio::test(start_paused = true)]
async fn an_unhandled_type_is_logged_once_with_a_similar_pattern() {
    let (store, log) = (MemoryStore::new(), Log::default());
    let _log = tracing::subscriber::set_default(log.subscriber());
    let inbox = Inbox::new("test", store.clone());
    let _worker = start(create_worker(&inbox, &["invoice.payed", "custmer.*"]));
    for (id, name) in
        ["invoice.paid", "invoice.paid", "customer.created", "ping"].iter().enumerate()
    {
        deliver_type(&inbox, &id.to_string(), name).await;
        settled(&store, &id.to_string(), Status::Processed).await;
    }
    let text = log.take();
    let warnings = text.lines().filter(|line| line.contains("no worker has a handler"));
    let suggestions: Vec<_> = warnings.map(|line| line.split("similar_pattern=").nth(1)).collect();
    assert_eq!(suggestions, [Some(r#""invoice.payed""#), Some(r#""custmer.*""#), None]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_warns_of_a_mistyped_endpoint_and_of_a_rule_that_no_receiver_has() {
    let (store, log) = (MemoryStore::new(), Log::default());
    let _log = tracing::subscriber::set_default(log.subscriber());
    let _unrelated = start(create_worker(&Inbox::new("github", store.clone()), &["*"]));
    let _mistyped = start(create_worker(&Inbox::new("Payment", store.clone()), &["*"]));
    sleep(ms(5000)).await;
    deliver_type(&Inbox::new("payments", store.clone()), "1", "paid").await;
    let warning = log.wait_for_line("a similar name").await;
    assert!(warning.ends_with(r#"endpoint="Payment" similar_endpoint="payments""#), "{warning}");

    let keyed = Inbox::new("payments", store.clone()).one_at_a_time(|_| Some("key".into()));
    let _keyed = start(create_worker(&keyed, &["*"]));
    let warning = log.wait_for_line("no delivery has been stored with").await;
    assert!(warning.ends_with(r#"rule="one_at_a_time""#), "{warning}");
    assert!(!log.take().contains(r#"endpoint="github""#));
}

crate::on_stores!([sqlite, postgres]: another_replica_calls_on_dead_for_one_that_has_no_callback);

async fn another_replica_calls_on_dead_for_one_that_has_no_callback(store: impl InboxStore) {
    let (deaths, inbox) = (Seen::new(), Inbox::new("test", store.clone()));
    let record = deaths.clone();
    let fail = async |_: VerifiedWebhook, _| Err::<(), _>(Failure::permanent("declined"));
    let _failing = start(inbox.worker(fail));
    deliver_type(&inbox, "1", "paid").await;
    settled(&store, "1", Status::Dead).await;
    let _alerting = start(create_worker(&inbox, &["other"]).on_dead(move |event| {
        record.push((event.id, event.error));
        async {}
    }));
    deaths.reaches(1).await;
    assert_eq!(deaths.all(), [("1".to_owned(), "declined".to_owned())]);
}

#[test]
fn an_on_dead_call_that_a_crash_interrupts_is_repeated_once() {
    let (store, calls) = (MemoryStore::new(), Seen::new());
    // Dropping the runtime stops the callback's task too, as a crash would.
    let run_process = |hangs: bool, lifetime: Duration| {
        let (inbox, calls) = (Inbox::new("test", store.clone()), calls.clone());
        let fail = async |_: VerifiedWebhook, _| Err::<(), _>(Failure::permanent("declined"));
        let worker = inbox.worker(fail).on_dead(move |event| {
            calls.push(event.id);
            sleep(if hangs { Duration::MAX } else { Duration::ZERO })
        });
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap().block_on(async {
            inbox.import([event("{}").id("1")]).await.unwrap();
            let _worker = start(worker);
            sleep(lifetime).await;
        });
    };
    run_process(true, ms(1000));
    run_process(false, Duration::from_secs(600));
    assert_eq!(calls.all(), ["1", "1"]);
}
