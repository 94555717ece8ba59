//! Whether one lane's flood holds up another, and what many lanes cost.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::unbounded_channel;
use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, Failure, InboxStore};
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::databases::{Database, Postgres, Sqlite};
use crate::drain::drain_rate;
use crate::measure::{interleave, table};

const WAITING: usize = 100_000;

pub async fn run() {
    table(
        "Lanes, with 100,000 events waiting",
        "store | another lane starts within, ms | if the first lane's handlers hang, ms | 10,000 lanes, × the time of one",
    );
    run_on::<Sqlite>().await;
    run_on::<Postgres>().await;
}

async fn run_on<D: Database>() {
    let (one, many) = (D::create().await, D::create().await);
    let inboxes = [one.store().await, many.store().await].map(|store| Inbox::new("bench", store));
    fill(&inboxes[0], (0..WAITING).map(|_| 0)).await;
    fill(&inboxes[1], (0..WAITING).map(|n| n % 10_000)).await;

    let [one, many] = interleave(5, async |n| drain_rate(&inboxes[n], 5000).await).await;
    fill(&inboxes[0], (0..35_000).map(|_| 0)).await;
    let busy = longest_wait::<D>(&inboxes[0], Duration::from_millis(40)).await;
    let hanging = longest_wait::<D>(&inboxes[0], Duration::from_secs(3600)).await;
    println!("| {} | {busy:.0} | {hanging:.0} | {:.2} |", D::NAME, one / many);
}

async fn fill<S: InboxStore>(inbox: &Inbox<S>, lanes: impl Iterator<Item = usize>) {
    inbox.import(lanes.map(|lane| event("{}").tenant(&lane.to_string()))).await.unwrap();
}

/// The longest of 20 waits, in milliseconds, from storing an event to its handler's transaction.
async fn longest_wait<D: Database>(inbox: &Inbox<D::Store>, first_lane_takes: Duration) -> f64 {
    let (started, mut starts) = unbounded_channel();
    let worker = inbox.worker(move |event: VerifiedWebhook, mut attempt: Attempt<D::Store>| {
        let (started, is_first_lane) = (started.clone(), event.tenant() == Some("0"));
        async move {
            if !(is_first_lane && D::IS_SQLITE) {
                attempt.transaction().await?;
            }
            match is_first_lane {
                true => sleep(first_lane_takes).await,
                false => started.send(())?,
            }
            Ok::<(), Failure>(())
        }
    });
    let worker = tokio::spawn(worker.run(std::future::pending()));
    let mut longest = Duration::ZERO;
    for _ in 0..20 {
        sleep(Duration::from_millis(100)).await;
        let stored = Instant::now();
        fill(inbox, [1].into_iter()).await;
        starts.recv().await;
        longest = longest.max(stored.elapsed());
    }
    worker.abort();
    longest.as_secs_f64() * 1e3
}
