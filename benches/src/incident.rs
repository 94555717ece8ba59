//! An operator's long operations on 1.1 million events of 2 KiB, of which 100,000 are dead.

use std::time::Instant;

use tower_webhook::Inbox;
use tower_webhook::inbox::{Action, Bulk, Filter, InboxQuery, Status};

use crate::accept::intake;
use crate::databases::{Database, Postgres, Sqlite};
use crate::inputs::{deliveries, order};
use crate::measure::{interleave, load, table};
use crate::scale::seeded_with;

pub async fn run() {
    table("An incident, on 1.1 million events of 2 KiB", "store | operation | figure");
    run_on::<Sqlite>().await;
    run_on::<Postgres>().await;
}

async fn run_on<D: Database>() {
    let (database, store) = seeded_with::<D>(1_100_000, &order(2048)).await;
    let kill = "UPDATE webhook_inbox_states SET status = 'dead', queue = NULL, due_at = NULL,
        note = 'order ord_' || number || ' is unknown' WHERE status = 'failed'";
    database.execute(kill).await;
    if !D::IS_SQLITE {
        database.execute("VACUUM ANALYZE").await;
    }
    let row =
        |operation: &str, figure: String| println!("| {} | {operation} | {figure} |", D::NAME);
    let since = |started: Instant| format!("{:.2} s", started.elapsed().as_secs_f64());
    let all = Filter::default;

    let started = Instant::now();
    assert_eq!(store.dead_causes(&all()).await.unwrap().len(), 2);
    row("dead events by cause", since(started));
    for (name, filter) in [
        ("type", Filter { event_type: Some("order.paid".into()), ..all() }),
        ("tenant", Filter { tenant: Some("acme".into()), ..all() }),
    ] {
        let started = Instant::now();
        store.count(&filter).await.unwrap();
        row(&format!("count by {name}"), since(started));
    }

    let absent = Filter { containing: Some("ada@example.com".into()), ..all() };
    let started = Instant::now();
    assert!(store.list(&absent).await.unwrap().is_empty());
    row("search every body", since(started));
    let finds = if D::IS_SQLITE { "instr(body, x'616461')" } else { "position('ada' IN body)" };
    let started = Instant::now();
    database.execute(&format!("SELECT count(*) FROM webhook_inbox_events WHERE {finds} > 0")).await;
    row("one case-sensitive SQL scan", since(started));

    let app = intake(&Inbox::new("bench", store.clone()));
    for senders in [1, 64] {
        let [quiet, searching] = interleave(5, async |n| {
            let requests = deliveries(1000 + senders * 100);
            tokio::select! {
                result = load(&app, senders, requests) => (result.per_second, result.p99_ms),
                _ = store.list(&absent), if n == 1 => panic!("the search ended before the load"),
            }
        })
        .await;
        let (rate, p99) = (searching.0 / quiet.0, (searching.1, quiet.1));
        let figure = format!("{rate:.2}x the rate; p99 {:.1} ms, against {:.1}", p99.0, p99.1);
        row(&format!("intake from {senders} during a search"), figure);
    }

    for (action, status) in [
        (Action::Discard, Status::Dead),
        (Action::Replay, Status::Discarded),
        (Action::Erase, Status::Received),
    ] {
        let filter = Filter { status: Some(status), before: Some(1_100_001), ..all() };
        let (started, mut bulk) = (Instant::now(), Bulk::new(action, filter));
        let expected = bulk.preview(&store).await.unwrap().changed;
        let counting = since(started);
        while bulk.next_batch(&store).await.unwrap().is_some() {}
        assert_eq!(bulk.progress().changed, expected);
        row(&format!("{action:?} {expected}"), format!("{}, counting {counting}", since(started)));
    }
}
