//! The queue in front of a store, and the commits that requests share.

use std::time::Duration;

use futures_util::future::join_all;
use tower_webhook::Inbox;
use tower_webhook::store::MemoryStore;

use crate::support::flaky::{Fault, Flaky};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn waiting_requests_share_a_commit_and_a_lone_one_waits_for_nothing() {
    let store = Flaky::new(MemoryStore::new());
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    let asked = tokio::time::Instant::now();
    send(&app, delivery("lone", "{}")).await;
    assert_eq!(asked.elapsed(), Duration::ZERO);

    store.set(Fault::Slow);
    join_all((0..100).map(|n| send(&app, delivery(&n.to_string(), "{}")))).await;
    assert_eq!(store.inserts.all().iter().sum::<usize>(), 101);
    assert!(store.inserts.count() <= 3, "{:?}", store.inserts.all());
}

#[tokio::test]
async fn one_bad_row_fails_only_itself() {
    let store = Flaky::new(MemoryStore::new());
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    let replies = join_all(["1", "bad-row", "2"].map(|id| send(&app, delivery(id, "{}")))).await;
    assert_eq!(replies.iter().map(|reply| reply.status).collect::<Vec<_>>(), [200, 503, 200]);
    assert_eq!(store.inserts.all()[0], 3);
}

/// With the store hung, `fitting` requests wait for it, and the next is refused at once.
async fn the_queue_holds(fitting: usize, request: Signed) {
    let store = Flaky::new(MemoryStore::new());
    store.set(Fault::Hangs);
    let app = inbox_app(&Inbox::new("test", store), layer().buffer_budget(1 << 30));
    let enqueue = async |count: usize| {
        for _ in 0..count {
            let (app, request) = (app.clone(), request.clone());
            tokio::spawn(async move { send(&app, request).await });
        }
        tokio::time::sleep(ms(1)).await;
    };
    // The first is being committed, and no longer in the queue.
    enqueue(1).await;
    enqueue(fitting - 1).await;
    let mut last = Box::pin(send(&app, request.clone()));
    assert!(tokio::time::timeout(ms(1), &mut last).await.is_err(), "the last that fits waits");
    let refused = tokio::time::timeout(ms(1), send(&app, request.clone())).await.unwrap();
    assert_eq!(refused.refusal(), (503, "store-failed"));
}

#[tokio::test(start_paused = true)]
async fn the_queue_holds_10_000_requests() {
    the_queue_holds(10_000, delivery("1", "{}")).await;
}

#[tokio::test(start_paused = true)]
async fn the_queue_holds_256_mib() {
    the_queue_holds(128, two_mib()).await;
}

/// With its stored headers, which count too.
fn two_mib() -> Signed {
    let headers = "content-type: application/json\nwebhook-id: 1\nwebhook-timestamp: 1700000000\n";
    delivery("1", format!("\"{}\"", "x".repeat((2 << 20) - headers.len() - 2)))
}

#[tokio::test(start_paused = true)]
async fn a_commit_takes_up_to_512_events_or_8_mib_and_frees_their_room() {
    for (request, at_once, rounds, largest) in
        [(delivery("1", "{}"), 1100, 1, 512), (two_mib(), 10, 14, 4)]
    {
        let store = Flaky::new(MemoryStore::new());
        store.set(Fault::Slow);
        let app = inbox_app(&Inbox::new("test", store.clone()), layer());
        for _ in 0..rounds {
            let replies = join_all((0..at_once).map(|_| send(&app, request.clone()))).await;
            assert!(replies.iter().all(|reply| reply.status == 200));
        }
        assert_eq!(store.inserts.all().into_iter().max(), Some(largest));
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_can_wait_for_the_commit_of_a_sender_that_hung_up() {
    let store = Flaky::new(MemoryStore::new());
    store.set(Fault::Slow);
    let inbox = Inbox::new("test", store.clone());
    let app = inbox_app(&inbox, layer());
    tokio::time::timeout(ms(1), send(&app, delivery("1", "{}"))).await.unwrap_err();
    inbox.finished().await;
    assert!(find(&store, "1").await.is_some());
}
