//! When a worker does what, on tokio's paused clock.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower_webhook::VerifiedWebhook;
use tower_webhook::inbox::store::{Change, Queue, State, StateStore};
use tower_webhook::inbox::{Attempt, Failure, InboxQuery, InboxStore, Status};
use tower_webhook::store::MemoryStore;

use crate::support::flaky::{Fault, Flaky};
use crate::support::rig::{Rig, succeed, take};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn retries_back_off_and_end_after_25_attempts() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let _worker = start(rig.worker(|_, _| async { Err("no")? }));
    sleep(Duration::from_secs(5 * 24 * 3600)).await;

    assert_eq!((settled(&store, "1", Status::Dead).await.attempts, rig.runs.count()), (25, 25));
    for (n, gap) in rig.gaps().into_iter().enumerate() {
        let planned = (5.0 * 2_f64.powi(n as i32)).min(21_600.0);
        assert!(
            (planned * 0.8..=planned * 1.2 + 1.01).contains(&gap),
            "retry {n} came after {gap} s"
        );
    }
    assert!(rig.gaps()[13..].iter().any(|gap| (gap - 21_600.0).abs() > 60.0), "there is jitter");
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_ask_for_a_delay_or_give_up() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let _worker = start(rig.worker(|_, attempt| async move {
        Err(match attempt {
            1 => Failure::retry_after(Duration::from_secs(100), "rate limited"),
            _ => Failure::permanent("x".repeat(5000)),
        })
    }));
    sleep(Duration::from_secs(1000)).await;
    assert!(matches!(rig.gaps()[..], [100.0..=101.0]), "{:?}", rig.gaps());
    assert_eq!(settled(&store, "1", Status::Dead).await.note.unwrap().len(), 2048);
}

#[tokio::test(start_paused = true)]
async fn a_long_handler_keeps_its_lease_and_a_crashed_one_loses_it() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let first = start(rig.worker(|_, _| take(290)));
    rig.runs.reaches(1).await;
    let _second = start(rig.worker(succeed));
    sleep(Duration::from_secs(200)).await;
    assert_eq!(rig.runs.count(), 1);

    drop(first);
    sleep(Duration::from_secs(32)).await;
    assert_eq!(
        find(&store, "1").await.map(|event| (event.status, event.attempts)),
        Some((Status::Processed, 2))
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_stopped_before_another_worker_can_take_over() {
    let store = Flaky::new(MemoryStore::new());
    let (rig, finished) = (Rig::new(&store), Seen::new());
    rig.deliver("1").await;
    let record = finished.clone();
    let _worker = start(rig.worker(move |_, attempt| {
        let record = record.clone();
        async move { take(35).await.inspect(|_| _ = record.push(attempt)) }
    }));
    rig.runs.reaches(1).await;
    store.set(Fault::Down);
    sleep(Duration::from_secs(60)).await;
    store.set(Fault::None);
    sleep(Duration::from_secs(40)).await;
    assert_eq!(finished.count(), 1);
    assert_eq!(rig.runs.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_handler_outlives_an_outage_that_is_shorter_than_its_lease() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let _worker = start(rig.worker(|_, _| take(60)));
    rig.runs.reaches(1).await;
    store.set(Fault::Down);
    sleep(Duration::from_secs(25)).await;
    store.set(Fault::None);
    sleep(Duration::from_secs(35)).await;
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
}

#[tokio::test(start_paused = true)]
async fn a_result_is_recorded_once_the_store_is_back() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let _worker = start(rig.worker(|_, _| take(1)));
    rig.runs.reaches(1).await;
    store.set(Fault::Down);
    sleep(Duration::from_secs(10)).await;
    store.set(Fault::None);
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
}

#[tokio::test(start_paused = true)]
async fn no_more_handlers_run_than_allowed() {
    let rig = Rig::new(&MemoryStore::new());
    for n in 0..10 {
        rig.deliver(&n.to_string()).await;
    }
    let _worker = start(rig.worker(|_, _| take(10)).concurrency(4));
    for started in [4, 8, 10] {
        sleep(ms(9000)).await;
        assert_eq!(rig.runs.count(), started);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_event_starts_at_once_and_an_idle_worker_only_polls() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed));
    sleep(ms(9500)).await;
    assert_eq!(store.claims.count(), 10, "once a second");

    let delivered = Instant::now();
    rig.deliver("1").await;
    rig.runs.reaches(1).await;
    assert_eq!(rig.runs.all()[0].2, delivered);
}

#[tokio::test(start_paused = true)]
async fn events_that_crashed_twice_run_one_at_a_time_beside_the_rest() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    for id in ["1", "2", "3"] {
        rig.deliver(id).await;
    }
    for state in store.states(&[1, 2, 3]).await.unwrap() {
        let state = State { crashes: 2, queue: Some(Queue::Suspect), ..state };
        let change = Change { due_in: Some(ms(0)), ..Change::new(0, state) };
        store.apply(&[change]).await.unwrap();
    }
    rig.deliver("innocent").await;

    let _worker = start(rig.worker(|_, _| take(10)).poll_interval(Duration::from_secs(3600)));
    rig.runs.reaches(4).await;
    assert_eq!(rig.gaps(), [0.0, 10.0, 10.0]);
}

#[tokio::test(start_paused = true)]
async fn waiting_on_request_spends_no_attempts_and_ends_after_a_week() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    for id in ["patient", "hopeless"] {
        rig.deliver(id).await;
    }
    let worker = rig.worker(|id, attempt| async move {
        match attempt > 60 && id == "patient" {
            true => Ok("done"),
            false => Err(Failure::retry_after(Duration::from_secs(3600), "rate limited")),
        }
    });
    let _worker = start(worker.poll_interval(Duration::from_secs(60)));
    sleep(Duration::from_secs(8 * 24 * 3600)).await;

    assert_eq!(settled(&store, "patient", Status::Processed).await.attempts, 61);
    let dead = settled(&store, "hopeless", Status::Dead).await;
    assert_eq!(dead.attempts, 7 * 24 + 1);
    assert_eq!(dead.note.unwrap(), "gave up after waiting for 604800s in all: rate limited");
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_cannot_be_opened_costs_no_attempt() {
    let store = Flaky::new(MemoryStore::new());
    let (rig, breaker) = (Rig::new(&store), store.clone());
    rig.deliver("1").await;
    let worker = rig.inbox.worker(move |_: VerifiedWebhook, mut attempt: Attempt<_>| {
        let breaker = breaker.clone();
        async move {
            breaker.set(if attempt.number() < 4 { Fault::Down } else { Fault::None });
            let opened = attempt.transaction().await.map(drop);
            breaker.set(Fault::None);
            Ok(opened?)
        }
    });
    let _worker = start(worker.max_attempts(1));
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 4);
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_answer_is_lost_costs_neither_a_lease_nor_a_crash() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    store.set(Fault::LosesAnswers);
    let _worker = start(rig.worker(succeed));
    let started = Instant::now();
    settled(&store, "1", Status::Processing).await;
    store.set(Fault::None);
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
    assert!(started.elapsed() < Duration::from_secs(3));
}

#[tokio::test(start_paused = true)]
async fn shutdown_ends_within_30_seconds_when_the_store_hangs() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let worker = start(rig.worker(|_, _| take(3600)).lease(Duration::from_secs(600)));
    rig.runs.reaches(1).await;
    store.set(Fault::Hangs);
    sleep(ms(1500)).await;
    let asked = Instant::now();
    worker.stop().await;
    assert_eq!(asked.elapsed(), ms(29_500));
}

#[tokio::test(start_paused = true)]
async fn large_bodies_run_a_few_at_a_time_beside_the_small() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    let app = inbox_app(&rig.inbox, layer().body_limit(32 << 20));
    let body = format!("\"{}\"", "x".repeat(25 << 20));
    for id in ["1", "2", "3"] {
        assert_eq!(send(&app, delivery(id, &body)).await.status, 200);
    }
    rig.deliver("small").await;
    let _worker = start(rig.worker(|_, _| take(10)));
    rig.runs.reaches(4).await;
    assert_eq!(rig.gaps(), [0.0, 0.0, 10.0]);
    assert_eq!(rig.runs.all()[3].1, 1, "waiting for room costs no attempt");
    assert!(rig.runs.all()[3].0.body() == body.as_bytes());
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_jumps_ahead_prunes_nothing_and_takes_no_lease() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("done").await;
    let _worker = start(rig.worker(succeed));
    settled(&store, "done", Status::Processed).await;
    // A worker in another process holds this one.
    let other = tower_webhook::Inbox::new("test", store.clone());
    send(&inbox_app(&other, layer()), delivery("held", "{}")).await;
    assert_eq!(store.claim(claim_request(1, ms(30_000))).await.unwrap().len(), 1);

    *store.clock_ahead.lock().unwrap() = Duration::from_secs(40 * 24 * 3600);
    sleep(Duration::from_secs(20)).await;
    assert_eq!(find(&store, "held").await.unwrap().status, Status::Processing);
    sleep(Duration::from_secs(600)).await;
    assert!(!find(&store, "done").await.unwrap().pruned);
}

#[tokio::test(start_paused = true)]
async fn the_timeline_tells_what_happened_and_what_comes_next() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    store.claim(claim_request(1, ms(1))).await.unwrap();
    let _worker =
        start(rig.worker(|_, attempt| async move {
            if attempt == 2 { Err("no")? } else { take(1).await }
        }));

    let past = ["verified and stored", "attempt 1 lost its worker", "attempt 2 failed: no"];
    for (status, last) in [
        (Status::Failed, "attempt 3 is due"),
        (Status::Processing, "attempt 3 is running"),
        (Status::Processed, "processed in attempt 3: done"),
    ] {
        let number = settled(&store, "1", status).await.number;
        let steps = store.detail(number).await.unwrap().unwrap().timeline().into_iter();
        let said: Vec<String> = steps
            .map(|step| {
                step.note.map_or(step.what.clone(), |note| format!("{}: {note}", step.what))
            })
            .collect();
        assert_eq!(said, [&past[..], &[last]].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_cannot_be_recorded_is_given_up_with_its_lease() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let worker = start(rig.worker(|_, _| take(1)));
    rig.runs.reaches(1).await;
    store.set(Fault::Down);
    sleep(Duration::from_secs(40)).await;
    let asked = Instant::now();
    worker.stop().await;
    assert_eq!(asked.elapsed(), Duration::ZERO, "nothing is left to wait for");
}

#[tokio::test(start_paused = true)]
async fn pruning_keeps_its_pace_on_a_busy_store() {
    let store = Flaky::new(MemoryStore::new());
    let rig = Rig::new(&store);
    for n in 0..1000 {
        rig.deliver(&n.to_string()).await;
    }
    store.discard(&Vec::from_iter(1..=1000)).await.unwrap();

    store.set(Fault::Slow);
    let _pruner = start(rig.worker(succeed).retention(Duration::ZERO));
    // Each batch takes 20 ms, and a rest of 30 follows it.
    sleep(ms(25)).await;
    for left in [750, 500, 250, 0] {
        assert_eq!(count(&store, Status::Discarded).await, left);
        sleep(ms(50)).await;
    }
}
