//! The demo under load, while its processes and its database are killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use crate::support::process::*;
use crate::support::servers::{Server, SqliteFile, free_port};
use crate::support::*;

const ORDERS: usize = 5;

struct Fleet {
    database: String,
    ports: Vec<u16>,
    replicas: Vec<Process>,
}

impl Fleet {
    async fn start(database: &str, size: usize) -> Self {
        let ports: Vec<u16> = (0..size).map(|_| free_port()).collect();
        let mut fleet = Self { database: database.to_owned(), ports, replicas: Vec::new() };
        fleet.replicas = (0..size).map(|n| fleet.spawn(n)).collect();
        for replica in &fleet.replicas {
            replica.url().await;
        }
        fleet
    }

    fn spawn(&self, n: usize) -> Process {
        Process::spawn(demo(&self.database).env("PORT", self.ports[n].to_string()))
    }

    fn urls(&self) -> Vec<String> {
        self.ports.iter().map(|port| format!("http://127.0.0.1:{port}/webhooks/payments")).collect()
    }

    async fn kill_and_restart(&mut self, n: usize) {
        assert!(self.replicas[n].exited().is_none(), "a replica stopped by itself");
        // Dropping it sends SIGKILL.
        drop(self.replicas.remove(n));
        self.replicas.insert(n, self.spawn(n));
        self.replicas[n].url().await;
    }
}

/// Senders that repeat some events, and retry each until it gets a 200.
struct Load {
    stop: Arc<AtomicBool>,
    senders: JoinSet<[i64; ORDERS]>,
}

impl Load {
    fn start(urls: &[String]) -> Self {
        let (stop, mut senders) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for sender in 0..8 {
            let (stop, urls) = (Arc::clone(&stop), urls.to_vec());
            senders.spawn(async move {
                let mut totals = [0; ORDERS];
                for n in (0..2000).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let (order, amount) = (fastrand::usize(..ORDERS), fastrand::i64(1..1_000_000));
                    let (id, event) =
                        (format!("{sender}-{n}"), payment(&order.to_string(), amount));
                    for _ in 0..fastrand::u8(1..3) {
                        until_acknowledged(&urls, &id, &event).await;
                    }
                    totals[order] += amount;
                    sleep(ms(15)).await;
                }
                totals
            });
        }
        Self { stop, senders }
    }

    /// Call it right after the last fault.
    async fn settles_exactly(self, url: &str) {
        let last_fault = Instant::now();
        self.stop.store(true, Ordering::Relaxed);
        let totals = self.senders.join_all().await;
        let sent: Vec<i64> =
            (0..ORDERS).map(|order| totals.iter().map(|sender| sender[order]).sum()).collect();
        assert!(sent.iter().all(|total| *total > 0), "there was no load");

        // Wait out the leases even if the sums are right already: a rerun could still double one.
        sleep(Duration::from_secs(35).saturating_sub(last_fault.elapsed())).await;
        for (id, sent) in sent.into_iter().enumerate() {
            assert_eq!(order(url, &id.to_string()).await.unwrap()["captured"], sent, "order {id}");
        }
    }
}

async fn until_acknowledged(urls: &[String], id: &str, event: &serde_json::Value) {
    for _ in 0..3000 {
        let reply = post(&urls[fastrand::usize(..urls.len())], id, event).await;
        if reply.is_some_and(|reply| reply.status == 200) {
            return;
        }
        sleep(ms(10)).await;
    }
    panic!("{id} was never acknowledged");
}

async fn sqlite_under(kills: usize) {
    let file = SqliteFile::new();
    let mut fleet = Fleet::start(&file.url, 1).await;
    let load = Load::start(&fleet.urls());
    for _ in 0..kills {
        sleep(ms(fastrand::u64(50..500))).await;
        fleet.kill_and_restart(0).await;
    }
    load.settles_exactly(&fleet.urls()[0]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_loses_and_doubles_nothing_under_kill_9() {
    sqlite_under(8).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the long form"]
async fn sqlite_loses_and_doubles_nothing_under_100_kills() {
    sqlite_under(100).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn three_replicas_lose_and_double_nothing_under_kills_and_database_crashes() {
    let server = Server::new("postgres");
    let mut fleet = Fleet::start(&server.url(), 3).await;
    let load = Load::start(&fleet.urls());
    for kill in 1..=20 {
        sleep(ms(fastrand::u64(50..600))).await;
        fleet.kill_and_restart(fastrand::usize(..3)).await;
        if kill % 10 == 0 {
            block_in_place(|| server.crash());
            sleep(ms(500)).await;
            block_in_place(|| server.start());
        }
    }
    load.settles_exactly(&fleet.urls()[0]).await;
}

#[cfg(target_os = "linux")]
fn cpu_ticks(process: &Process) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_outage_gives_503_and_ends_by_itself() {
    let server = Server::new("postgres");
    let fleet = Fleet::start(&server.url(), 1).await;
    let url = &fleet.urls()[0];
    assert_eq!(post(url, "before", &payment("o", 1)).await.unwrap().status, 200);
    eventually("the first payment", async || order(url, "o").await).await;

    block_in_place(|| server.crash());
    let ticks = cpu_ticks(&fleet.replicas[0]);
    for _ in 0..2 {
        let asked = Instant::now();
        let copies =
            (0..10).map(async |_| post(url, "during", &payment("o", 10)).await.unwrap().status);
        assert_eq!(futures_util::future::join_all(copies).await, [503; 10]);
        assert!(asked.elapsed() < Duration::from_secs(5));
    }
    assert!(cpu_ticks(&fleet.replicas[0]) - ticks < 100, "the demo spins");

    block_in_place(|| server.start());
    // It may be a duplicate: a commit that outlasted its 503 can land once the server is back.
    assert_eq!(post(url, "during", &payment("o", 10)).await.unwrap().status, 200);
    eventually("the worker", async || {
        order(url, "o").await.filter(|order| order["captured"] == 11)
    })
    .await;
}
