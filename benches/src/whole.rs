//! The whole path, from the signed request to the committed effect.

use std::time::{Duration, Instant};

use tower::Service;

use crate::databases::{Database, Postgres, Sqlite};
use crate::inputs::deliveries;
use crate::measure::{Throughput, interleave, load, table};
use crate::receivers::{Feature, Receiver};

const COLUMNS: &str =
    "store | ours, a second | hand-written | River | × the faster peer | our p99 answer, ms";

pub async fn run() {
    let delay = std::env::var("SYNC_DELAY_MS").unwrap_or("0".into());
    table(&format!("The whole path, with {delay} ms added to each sync"), COLUMNS);
    compare(Sqlite::NAME, Sqlite::create).await;
    compare(Postgres::NAME, Postgres::create).await;
}

pub async fn with_latency() {
    table("The whole path, over a network", COLUMNS);
    for millis in [1, 5] {
        let create = async || Postgres::create().await.behind(Duration::from_millis(millis)).await;
        compare(&format!("PostgreSQL, {millis} ms away"), create).await;
    }
}

pub async fn one_sender() {
    table(
        "One sender, from the request to the committed effect, in ms",
        "store | ours | hand-written | River | × the hand-written time",
    );
    one_by_one::<Sqlite>().await;
    one_by_one::<Postgres>().await;
}

pub async fn with_features() {
    table(
        "The whole path, × the time of the plain one",
        "store | plain, a second | a follow-up for each event | 500 lanes | `one_at_a_time` on 500 keys",
    );
    features::<Sqlite>().await;
    features::<Postgres>().await;
}

pub async fn with_or_without_metrics() {
    let state = if cfg!(feature = "metrics") { "on" } else { "off" };
    table(
        &format!("The whole path a second, with the feature `metrics` {state}"),
        "SQLite | PostgreSQL",
    );
    let [sqlite, postgres] = interleave(3, async |n| match n {
        0 => throughput(receiver(0, Sqlite::create().await).await).await.per_second,
        _ => throughput(receiver(0, Postgres::create().await).await).await.per_second,
    })
    .await;
    println!("| {sqlite:.0} | {postgres:.0} |");
}

async fn receiver<D: Database>(contender: usize, database: D) -> Receiver<D> {
    match contender {
        0 => Receiver::ours(database, Feature::None).await,
        1 => Receiver::by_hand(database).await,
        _ => Receiver::river(database).await,
    }
}

/// Only one receiver runs at a time, since an idle River polls every 2 ms.
async fn compare<D: Database>(name: &str, create: impl AsyncFn() -> D) {
    let [ours, by_hand, river] =
        interleave(3, async |n| throughput(receiver(n, create().await).await).await).await;
    assert_eq!(ours.failed, 0);
    let [rate, by_hand, river] = [ours, by_hand, river].map(|result| result.per_second);
    println!(
        "| {name} | {rate:.0} | {by_hand:.0} | {river:.0} | {:.1} | {:.0} |",
        rate / by_hand.max(river),
        ours.p99_ms
    );
}

/// Two short bursts warm the receiver up, and size the one that counts to last about 2 s.
async fn throughput<D: Database>(mut receiver: Receiver<D>) -> Throughput {
    let first = burst(&mut receiver, 100).await;
    let warm_up = burst(&mut receiver, (first.per_second as usize / 2).max(100)).await;
    receiver.analyze().await;
    burst(&mut receiver, (warm_up.per_second as usize * 2).max(300)).await
}

async fn burst<D: Database>(receiver: &mut Receiver<D>, events: usize) -> Throughput {
    let (requests, started) = (deliveries(events), Instant::now());
    let answers = load(&receiver.app, 64, requests).await;
    let stored = events - answers.failed;
    receiver.await_bookings(stored).await;
    Throughput { per_second: stored as f64 / started.elapsed().as_secs_f64(), ..answers }
}

async fn one_by_one<D: Database>() {
    const EVENTS: usize = 400;
    let [ours, by_hand, river] = interleave(5, async |n| {
        let (mut receiver, mut times) = (receiver(n, D::create().await).await, Vec::new());
        for request in deliveries(EVENTS) {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let started = Instant::now();
            assert_eq!(receiver.app.call(request).await.unwrap().status(), 200);
            receiver.await_bookings(1).await;
            times.push(started.elapsed());
        }
        times.select_nth_unstable(EVENTS / 2).1.as_secs_f64() * 1e3
    })
    .await;
    println!("| {} | {ours:.2} | {by_hand:.2} | {river:.2} | {:.2} |", D::NAME, ours / by_hand);
}

async fn features<D: Database>() {
    let features = [Feature::None, Feature::FollowUp, Feature::Lanes, Feature::OneAtATime];
    let rates: [f64; 4] = interleave(3, async |n| {
        throughput(Receiver::ours(D::create().await, features[n]).await).await.per_second
    })
    .await;
    let [_, follow_up, lanes, keys] = rates.map(|rate| rates[0] / rate);
    println!("| {} | {:.0} | {follow_up:.2} | {lanes:.2} | {keys:.2} |", D::NAME, rates[0]);
}
