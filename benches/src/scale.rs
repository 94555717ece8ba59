//! A store with a million finished events and 100,000 that wait for a retry, beside a small one.

use std::time::{Instant, SystemTime};

use tower_webhook::Inbox;
use tower_webhook::inbox::{Filter, InboxQuery, Status};

use crate::accept::intake;
use crate::databases::{Database, Postgres, Sqlite};
use crate::drain::drain_rate;
use crate::inputs::deliveries;
use crate::measure::{interleave, load, table};

pub async fn run() {
    table(
        "With a million finished events and 100,000 waiting",
        "store | operation | large store | × the time on a small one",
    );
    run_on::<Sqlite>().await;
    run_on::<Postgres>().await;
}

/// One event in eleven waits for a retry. The 50 oldest are dead, and of a rare type.
pub async fn seeded<D: Database>(events: usize) -> (D, D::Store) {
    seeded_with(events, &"x".repeat(200)).await
}

pub async fn seeded_with<D: Database>(events: usize, body: &str) -> (D, D::Store) {
    let database = D::create().await;
    let store = database.store().await;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let (hash, key, body) = match D::IS_SQLITE {
        true => ("random()", "randomblob(16)", format!("CAST('{body}' AS BLOB)")),
        false => {
            ("hashint8extended(i, 0)", "decode(md5(i::text), 'hex')", format!("'{body}'::bytea"))
        }
    };
    let status = "CASE WHEN number <= 50 THEN 'dead' WHEN number % 11 = 0 THEN 'failed' ELSE 'processed' END";
    let due_at = format!("CASE WHEN number > 50 AND number % 11 = 0 THEN {now} + 86400000 END");
    let sql = format!(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {events})
        INSERT INTO webhook_inbox_events (id_hash, key, endpoint, provider, id, event_type, received_at, headers, body)
        SELECT {hash}, {key}, 'bench', 'standard', 'old_' || i, CASE WHEN i <= 50 THEN 'rare' ELSE 'order.paid' END,
            {now}, '', {body} FROM n;
        INSERT INTO webhook_inbox_states (number, endpoint, needs_force, status, queue, due_at, updated_at)
        SELECT number, endpoint, {status} = 'processed', {status}, CASE WHEN {status} = 'failed' THEN 'delayed' END, {due_at}, {now}
        FROM webhook_inbox_events;
        INSERT INTO webhook_history (number, at, attempt, status)
        SELECT number, updated_at, 1, status FROM webhook_inbox_states;
        INSERT INTO webhook_counts VALUES ('bench', -1, 0, 0, {events})"
    );
    database.execute(&sql).await;
    for upkeep in if D::IS_SQLITE {
        &["PRAGMA wal_checkpoint(TRUNCATE)"][..]
    } else {
        &["VACUUM ANALYZE", "CHECKPOINT"]
    } {
        database.execute(upkeep).await;
    }
    (database, store)
}

async fn run_on<D: Database>() {
    const EVENTS: usize = 6000;
    let ((_large, large), (_small, small), empty) =
        (seeded::<D>(1_100_000).await, seeded::<D>(10_000).await, D::create().await);
    let row = |operation: &str, figure: String, ratio: f64| {
        println!("| {} | {operation} | {figure} | {ratio:.2} |", D::NAME)
    };

    let inboxes = [large.clone(), empty.store().await].map(|store| Inbox::new("bench", store));
    let [full, empty] = interleave(5, async |n| {
        load(&intake(&inboxes[n]), 64, deliveries(EVENTS)).await.per_second
    })
    .await;
    row("accept, against an empty store", format!("{full:.0} a second"), empty / full);
    let [full, empty] = interleave(5, async |n| drain_rate(&inboxes[n], EVENTS - 500).await).await;
    row("claim and complete, against an empty store", format!("{full:.0} a second"), empty / full);

    let (long, short) = (D::create().await, D::create().await);
    let on_one_key = |store| Inbox::new("bench", store).one_at_a_time(|_| Some("key".into()));
    let inboxes = [long.store().await, short.store().await].map(on_one_key);
    load(&intake(&inboxes[0]), 64, deliveries(100_000)).await;
    let [long, short] =
        interleave(3, async |n| load(&intake(&inboxes[n]), 64, deliveries(2000)).await.per_second)
            .await;
    row("accept behind 100,000 on one key", format!("{long:.0} a second"), short / long);
    let [long, short] = interleave(3, async |n| drain_rate(&inboxes[n], 1000).await).await;
    row("claim and complete with 100,000 on one key", format!("{long:.0} a second"), short / long);

    let stores = [large, small];
    let request = deliveries(1).remove(0);
    let id = request.headers()["webhook-id"].to_str().unwrap().to_owned();
    for store in &stores {
        load(&intake(&Inbox::new("bench", store.clone())), 1, vec![request.clone()]).await;
    }
    let all = Filter::default;
    for (name, filter) in [
        ("list", all()),
        ("list dead", Filter { status: Some(Status::Dead), ..all() }),
        ("list an endpoint", Filter { endpoint: Some("bench".into()), ..all() }),
        ("list a rare type", Filter { event_type: Some("rare".into()), ..all() }),
        ("search by id", Filter { id: Some(id), ..all() }),
    ] {
        let [large, small] = interleave(21, async |n| {
            let started = Instant::now();
            assert!(!stores[n].list(&filter).await.unwrap().is_empty());
            started.elapsed().as_secs_f64() * 1e3
        })
        .await;
        row(&format!("{name}, against 10,000 events"), format!("{large:.2} ms"), large / small);
    }
    let started = Instant::now();
    stores[0].stats().await.unwrap();
    println!("| {} | overview | {:.0} ms | |", D::NAME, started.elapsed().as_secs_f64() * 1e3);
}
