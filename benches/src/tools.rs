//! The dashboard and the command, each beside the least that would do its job.

use std::process::{Command, Stdio};
use std::time::Instant;

use axum::Router;
use axum::body::{Body, to_bytes};
use tower::ServiceExt;
use tower_webhook::Inbox;
use tower_webhook::dashboard::{self, Access};
use tower_webhook::inbox::{Filter, InboxQuery};
use tower_webhook::testing::Signer;

use crate::accept::intake;
use crate::databases::{Database, Postgres, Sqlite};
use crate::http::wire;
use crate::inputs::{SECRET, order, secrets, sign};
use crate::measure::{interleave, load, size, table};
use crate::scale::seeded;

pub async fn run() {
    table(
        "The dashboard and the command, on 1.1 million events, in ms",
        "store | operation | the store's query | dashboard page | command",
    );
    run_on::<Sqlite>().await;
    run_on::<Postgres>().await;

    table(
        "`events replay --dry-run` on 100,000 of 1.1 million events, in seconds",
        "store | by status | by status and type | by type alone, which skips a million",
    );
    replay::<Sqlite>().await;
    replay::<Postgres>().await;

    table(
        "`tower-webhook verify`, in ms",
        "body | authentic | diagnosing a wrong secret | `openssl dgst -hmac`",
    );
    let folder = tempfile::tempdir_in("target").unwrap();
    for bytes in [2 << 10, 25 << 20] {
        let [good, bad] = ["good", "bad"].map(|name| format!("{}/{name}", folder.path().display()));
        let (body, forger) =
            (order(bytes), Signer::generate(secrets().provider().clone()).unwrap());
        std::fs::write(&good, wire(&sign(&Signer::new(&secrets()), &body))).unwrap();
        std::fs::write(&bad, wire(&sign(&forger, &body))).unwrap();
        let [authentic, wrong, openssl] = interleave(5, async |n| match n {
            0 | 1 => {
                let arguments = ["verify", "--provider", "standard", [&good, &bad][n]];
                time_process(Command::new(COMMAND).args(arguments), n as i32)
            }
            _ => time_process(Command::new("openssl").args(["dgst", "-hmac", "key", &good]), 0),
        })
        .await;
        println!("| {} | {authentic:.1} | {wrong:.1} | {openssl:.1} |", size(bytes));
    }
}

const COMMAND: &str = "target/release/tower-webhook";

#[derive(Clone, Copy)]
enum Query {
    Stats,
    List,
    Detail(i64),
}

async fn run_on<D: Database>() {
    let (database, store) = seeded::<D>(1_100_000).await;
    let pages: Router = dashboard::router(store.clone(), Access::check(|_| async { true }));
    let mut operations = vec![
        ("overview".to_owned(), Query::Stats, "/".to_owned(), "stats".to_owned()),
        ("list".into(), Query::List, "/events".into(), "list".into()),
    ];
    for bytes in [2 << 10, 2 << 20] {
        let request = sign(&Signer::new(&secrets()), &order(bytes));
        load(&intake(&Inbox::new("bench", store.clone())), 1, vec![request]).await;
        let event = store.list(&Filter::default()).await.unwrap().remove(0);
        operations.push((
            format!("show an event of {}", size(bytes)),
            Query::Detail(event.number),
            format!("/events/{}", event.number),
            format!("show --body {}", event.id),
        ));
    }

    for (name, query, path, action) in operations {
        let [query, page, command] = interleave(11, async |n| {
            let started = Instant::now();
            match (n, query) {
                (0, Query::Stats) => drop(store.stats().await.unwrap()),
                (0, Query::List) => drop(store.list(&Filter::default()).await.unwrap()),
                (0, Query::Detail(number)) => drop(store.detail(number).await.unwrap()),
                (1, _) => {
                    let request = http::Request::get(&path).body(Body::empty()).unwrap();
                    let response = pages.clone().oneshot(request).await.unwrap();
                    assert_eq!(response.status(), 200);
                    to_bytes(response.into_body(), usize::MAX).await.unwrap();
                }
                _ => {
                    let mut command = Command::new(COMMAND);
                    command.arg("events").args(action.split(' '));
                    time_process(command.env("DATABASE_URL", database.url()), 0);
                }
            }
            started.elapsed().as_secs_f64() * 1e3
        })
        .await;
        println!("| {} | {name} | {query:.1} | {page:.1} | {command:.1} |", D::NAME);
    }
}

async fn replay<D: Database>() {
    let (database, _) = seeded::<D>(1_100_000).await;
    let filters = ["--status failed", "--status failed --type order.paid", "--type order.paid"];
    let [status, both, by_type] = filters.map(|filter| {
        let mut command = Command::new(COMMAND);
        command.args(["events", "replay", "--dry-run"]).args(filter.split(' '));
        time_process(command.env("DATABASE_URL", database.url()), 0) / 1e3
    });
    println!("| {} | {status:.1} | {both:.1} | {by_type:.1} |", D::NAME);
}

/// In milliseconds, from its start to its exit.
fn time_process(command: &mut Command, code: i32) -> f64 {
    let started = Instant::now();
    let status = command
        .env("WEBHOOK_SECRETS", SECRET)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .unwrap();
    assert_eq!(status.code(), Some(code));
    started.elapsed().as_secs_f64() * 1e3
}
