//! Workers that empty a full inbox.

use std::time::Instant;

use sqlx::{Connection, Executor, PgConnection};
use tokio::sync::mpsc::unbounded_channel;
use tower_webhook::inbox::InboxStore;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::accept::intake;
use crate::databases::{Database, Postgres};
use crate::inputs::deliveries;
use crate::measure::{interleave, load, table};

pub async fn run() {
    const EVENTS: usize = 100_000;
    table(
        "Draining 100,000 events on PostgreSQL, with a handler that does nothing",
        "a second | while another connection holds an old snapshot | × the rate",
    );
    let [free, held] = interleave(1, async |n| {
        let database = Postgres::create().await;
        let inbox = Inbox::new("bench", database.store().await);
        assert_eq!(load(&intake(&inbox), 64, deliveries(EVENTS)).await.failed, 0);
        let mut other = PgConnection::connect(database.url()).await.unwrap();
        if n == 1 {
            other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
        }
        drain_rate(&inbox, EVENTS).await
    })
    .await;
    println!("| {free:.0} | {held:.0} | {:.2} |", held / free);
}

/// Events a second, from the worker's start until it has recorded the last result.
pub async fn drain_rate<S: InboxStore>(inbox: &Inbox<S>, events: usize) -> f64 {
    let (ran, mut runs) = unbounded_channel();
    let worker = inbox
        .worker(move |_: VerifiedWebhook, _| std::future::ready(ran.send(()).map_err(Into::into)));
    let started = Instant::now();
    let all_ran = async move {
        for _ in 0..events {
            runs.recv().await;
        }
    };
    tokio::spawn(worker.run(all_ran)).await.unwrap();
    events as f64 / started.elapsed().as_secs_f64()
}
