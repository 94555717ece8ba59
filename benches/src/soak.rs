//! The payments demo on SQLite, in its own process, over loopback and logging at `info`.

use std::process::Stdio;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tower_webhook::inbox::{InboxQuery, Status};
use tower_webhook::store::SqliteStore;
use tower_webhook::testing::Signer;

use crate::databases::{Database, Sqlite};
use crate::inputs::{SECRET, secrets};
use crate::measure::{memory, p99_ms, table};

const COLUMNS: &str = "peak memory, MiB | database, MiB | p99, ms | backlog";

struct Demo {
    process: Child,
    url: String,
    signer: Signer,
    client: Client<HttpConnector, Full<Bytes>>,
    store: SqliteStore,
    database: Sqlite,
}

pub async fn steady() {
    let delay = std::env::var("SYNC_DELAY_MS").unwrap_or("0".into());
    table(
        &format!("The demo, with {delay} ms added to each sync"),
        &format!("arrivals | {COLUMNS}"),
    );
    for rate in [1000.0, 2000.0, 3000.0, 4000.0] {
        let row = Demo::start().await.at_rate(rate, Duration::from_secs(20)).await;
        println!("| {rate} a second for 20 s | {row} |");
    }
    let demo = Demo::start().await;
    let (rate, waits) = demo.peak(50_000).await;
    println!("| 64 senders, {rate:.0} a second | {} |", demo.row(waits).await);
}

pub async fn ten_minutes() {
    let demo = Demo::start().await;
    let rate = demo.peak(20_000).await.0 / 2.0;
    table(&format!("Ten minutes at {rate:.0} payments a second"), &format!("minute | {COLUMNS}"));
    for minute in 1..=10 {
        println!("| {minute} | {} |", demo.at_rate(rate, Duration::from_secs(60)).await);
    }
}

impl Demo {
    /// Retention is cut to half a minute, so that pruning runs too.
    async fn start() -> Self {
        let database = Sqlite::create().await;
        let mut process = Command::new("target/release/examples/payments")
            .envs([("DATABASE_URL", database.url()), ("WEBHOOK_SECRETS", SECRET)])
            .envs([("PORT", "0"), ("RETENTION_SECONDS", "30")])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let line =
            BufReader::new(process.stdout.take().unwrap()).lines().next_line().await.unwrap();
        let url = line.unwrap().replace("Webhook receiver: ", "");
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (signer, store) = (Signer::new(&secrets()), database.store().await);
        Self { process, url, signer, client, store, database }
    }

    fn pay(&self) -> impl Future<Output = Duration> + use<> {
        let data =
            serde_json::json!({ "order_id": fastrand::u16(..1000).to_string(), "amount": 1 });
        let event = serde_json::json!({ "type": "payment.captured", "data": data });
        let answer = self.client.request(self.signer.sign(&self.url, event.to_string()).unwrap());
        let asked = Instant::now();
        async move {
            let response = answer.await.unwrap();
            assert_eq!(response.status(), 200);
            response.collect().await.unwrap();
            asked.elapsed()
        }
    }

    /// Events a second until the last is processed, and how long each answer took.
    async fn peak(&self, events: usize) -> (f64, Vec<Duration>) {
        let (started, payments) = (Instant::now(), stream::repeat_with(|| self.pay()));
        let waits = payments.take(events).buffer_unordered(64).collect().await;
        while self.backlog().await > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        (events as f64 / started.elapsed().as_secs_f64(), waits)
    }

    /// Sends on a schedule, and not after the last answer, so that a stall shows in the p99.
    async fn at_rate(&self, rate: f64, length: Duration) -> String {
        let (started, mut sent, mut senders, mut waits) =
            (Instant::now(), 0.0, JoinSet::new(), Vec::new());
        while started.elapsed() < length {
            while sent < started.elapsed().as_secs_f64() * rate {
                senders.spawn(self.pay());
                sent += 1.0;
            }
            waits.extend(std::iter::from_fn(|| senders.try_join_next()).map(Result::unwrap));
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_secs_f64(1.0 / rate)));
        }
        waits.extend(senders.join_all().await);
        self.row(waits).await
    }

    async fn row(&self, waits: Vec<Duration>) -> String {
        let (backlog, peak) = (self.backlog().await, memory(self.process.id().unwrap(), "VmHWM"));
        let size = self.database.mebibytes().await;
        format!("{peak:.0} | {size:.0} | {:.0} | {backlog}", p99_ms(waits))
    }

    async fn backlog(&self) -> u64 {
        let stats = self.store.stats().await.unwrap().remove(0);
        [Status::Received, Status::Processing, Status::Failed].map(|s| stats.count(s)).iter().sum()
    }
}
