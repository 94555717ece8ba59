//! Durable answers.

use std::sync::Arc;

use axum::Router;
use axum::routing::post_service;
use tokio::sync::Notify;
use tower_webhook::Inbox;
use tower_webhook::inbox::InboxStore;

use crate::databases::{Database, Postgres, Sqlite};
use crate::http::by_hand;
use crate::inputs::{deliveries_of, github_payloads, layer, orders};
use crate::measure::{interleave, load, table};

pub async fn run() {
    table(
        "Durable answers",
        "store | body | senders | ours, a second | × one insert per request | our p99, ms | its p99, ms",
    );
    run_on::<Sqlite>().await;
    run_on::<Postgres>().await;
}

async fn run_on<D: Database>() {
    for (name, bodies, senders, requests) in [
        ("2 KiB", orders(2 << 10), 64, 6000),
        ("2 KiB", orders(2 << 10), 1, 2000),
        ("200 B", orders(200), 64, 6000),
        ("GitHub's examples", github_payloads(), 64, 2000),
        ("1 MiB", orders(1 << 20), 8, 64),
    ] {
        let (own, theirs) = (D::create().await, D::create().await);
        let apps =
            [intake(&Inbox::new("bench", own.store().await)), plain_intake(&theirs, None).await];
        let run = async |n: usize| load(&apps[n], senders, deliveries_of(&bodies, requests)).await;
        let [ours, theirs] = interleave(5, run).await;
        assert_eq!(ours.failed, 0);
        println!(
            "| {} | {name} | {senders} | {:.0} | {:.2} | {:.1} | {:.1} |",
            D::NAME,
            ours.per_second,
            ours.per_second / theirs.per_second,
            ours.p99_ms,
            theirs.p99_ms
        );
    }
}

pub fn intake<S: InboxStore>(inbox: &Inbox<S>) -> Router {
    Router::new().route("/hook", post_service(inbox.clone()).route_layer(layer())).with_state(())
}

/// One committed insert for each request. With `workers` to wake, it adds the index that they need.
pub async fn plain_intake<D: Database>(database: &D, workers: Option<Arc<Notify>>) -> Router {
    let (number, blob) =
        if D::IS_SQLITE { ("INTEGER PRIMARY KEY", "BLOB") } else { ("bigserial", "bytea") };
    let table = format!(
        "CREATE TABLE events (n {number}, id TEXT NOT NULL UNIQUE, body {blob}, state TEXT DEFAULT 'new')"
    );
    database.execute(&table).await;
    if workers.is_some() {
        database.execute("CREATE INDEX waiting ON events (n) WHERE state = 'new'").await;
    }
    let database = database.clone();
    by_hand(move |id, body| {
        let (database, id, workers) = (database.clone(), id.to_owned(), workers.clone());
        let insert = "INSERT INTO events (id, body) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        async move {
            let stored = database.query(insert, &id, Some(&body)).await.is_some();
            workers.inspect(|workers| workers.notify_one());
            stored
        }
    })
}
