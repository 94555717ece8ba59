//! Interleaved rounds, medians and tables.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use tokio::task::JoinSet;
use tower::Service;

use crate::inputs::Signed;

/// Runs each of `N` contenders in turn, `rounds` times after a warm-up, and takes each one's
/// median.
pub async fn interleave<const N: usize, T: PartialOrd>(
    rounds: usize,
    mut run: impl AsyncFnMut(usize) -> T,
) -> [T; N] {
    let mut results: [Vec<T>; N] = std::array::from_fn(|_| Vec::new());
    for round in 0..=rounds {
        for turn in 0..N {
            let contender = (turn + round) % N;
            let result = run(contender).await;
            results[contender].extend((round > 0).then_some(result));
        }
    }
    results.map(|mut results| {
        results.sort_by(|a, b| a.partial_cmp(b).unwrap());
        results.swap_remove(rounds / 2)
    })
}

/// Microseconds per call.
pub fn time(calls: usize, mut call: impl FnMut()) -> f64 {
    let started = Instant::now();
    (0..calls).for_each(|_| call());
    started.elapsed().as_secs_f64() * 1e6 / calls as f64
}

/// Microseconds per request, one after another. Building the requests is not counted.
pub async fn time_requests(
    app: &Router,
    calls: usize,
    request: impl Fn(usize) -> http::Request<Body>,
) -> f64 {
    let (mut app, mut spent) = (app.clone(), Duration::ZERO);
    for first in (0..calls).step_by(32) {
        let requests: Vec<_> = (first..calls.min(first + 32)).map(&request).collect();
        let started = Instant::now();
        for request in requests {
            assert_eq!(app.call(request).await.unwrap().status(), 200);
        }
        spent += started.elapsed();
    }
    spent.as_secs_f64() * 1e6 / calls as f64
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Throughput {
    pub per_second: f64,
    pub p99_ms: f64,
    /// Requests that got no 200.
    pub failed: usize,
}

/// Each sender takes its next request when it has the answer to its last.
pub async fn load(app: &Router, senders: usize, requests: Vec<Signed>) -> Throughput {
    let total = requests.len();
    let mut queues: Vec<Vec<Signed>> = (0..senders).map(|_| Vec::new()).collect();
    let shared = Arc::new(Mutex::new(Vec::new()));
    // Shared, so that a sender who is starved holds up only itself. Requests that take
    // microseconds would measure this lock, so with few senders each has its own queue.
    if senders > 8 {
        *shared.lock().unwrap() = requests;
    } else {
        requests.into_iter().enumerate().for_each(|(n, request)| queues[n % senders].push(request));
    }

    let (started, mut tasks) = (Instant::now(), JoinSet::new());
    for mut own in queues {
        let (mut app, shared) = (app.clone(), Arc::clone(&shared));
        tasks.spawn(async move {
            let mut waits = Vec::new();
            while let Some(request) = own.pop().or_else(|| shared.lock().unwrap().pop()) {
                let asked = Instant::now();
                if app.call(request).await.unwrap().status() == 200 {
                    waits.push(asked.elapsed());
                }
            }
            waits
        });
    }
    let waits = tasks.join_all().await.concat();
    let per_second = waits.len() as f64 / started.elapsed().as_secs_f64();
    Throughput { per_second, failed: total - waits.len(), p99_ms: p99_ms(waits) }
}

pub fn p99_ms(mut waits: Vec<Duration>) -> f64 {
    waits.sort_unstable();
    waits[waits.len() * 99 / 100].as_secs_f64() * 1e3
}

pub fn table(title: &str, columns: &str) {
    println!("\n### {title}\n\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}

pub fn size(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}

/// A field of a process's status, in MiB.
pub fn memory(process: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
}
