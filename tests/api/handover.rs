//! Events that intake claims for an idle worker in the same process.

use tokio::time::sleep;
use tower_webhook::inbox::Status;
use tower_webhook::store::MemoryStore;

use crate::support::flaky::{Fault, Flaky};
use crate::support::rig::{Rig, succeed, take};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn an_idle_worker_runs_a_new_event_with_no_claim() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    sleep(ms(100)).await;
    let claims = store.claims.count();
    rig.deliver("1").await;
    rig.deliver("1").await;
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
    assert_eq!((store.claims.count(), rig.runs.count()), (claims, 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_event_does_not_pass_those_that_wait() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed).concurrency(1));
    sleep(ms(100)).await;
    // This one is too large to be handed over, and the claim for it is slow.
    store.set(Fault::Slow);
    let large = send(&rig.app, delivery("large", format!("\"{}\"", "x".repeat(200_000))));
    tokio::join!(large, async {
        sleep(ms(10)).await;
        rig.deliver("small").await
    });
    rig.runs.reaches(2).await;
    assert_eq!(rig.runs.all()[0].0.id(), "large");
}

#[tokio::test(start_paused = true)]
async fn an_event_whose_commit_gets_no_answer_is_handed_back_and_not_taken_for_a_crash() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    sleep(ms(100)).await;
    store.set(Fault::LosesAnswers);
    assert_eq!(send(&rig.app, delivery("1", "{}")).await.status, 503);
    store.set(Fault::None);
    sleep(ms(5000)).await;
    let event = find(&store, "1").await.unwrap();
    assert_eq!((event.status, event.attempts), (Status::Processed, 1));
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_such_events_and_then_takes_no_more() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    let worker = start(rig.worker(|_, _| take(3)));
    sleep(ms(100)).await;
    rig.deliver("before").await;
    rig.runs.reaches(1).await;
    worker.stop().await;
    rig.deliver("after").await;
    assert_eq!(find(&store, "before").await.unwrap().status, Status::Processed);
    assert_eq!(find(&store, "after").await.unwrap().status, Status::Received);
}
