//! Draining a backlog while another session holds an old snapshot.

use sqlx::{Connection, Executor, PgConnection};
use tower_webhook::inbox::Status;
use tower_webhook::store::PostgresStore;
use tower_webhook::testing::event;
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::rig::{Rig, succeed};
use crate::support::servers::postgres_url;
use crate::support::*;

const FINISHED_COUNT: usize = 40_000;
const DRAINED_COUNT: usize = 2000;

/// Leaves the index entries that `FINISHED_COUNT` events would, and returns the snapshot's session.
async fn create_dead_entries(
    url: &str,
    store: &PostgresStore,
    inbox: &Inbox<PostgresStore>,
    tenant_count: usize,
) -> PgConnection {
    let create_event = |index: usize| {
        event("{}").tenant(&(index % tenant_count).to_string()).event_type((index % 10).to_string())
    };
    inbox.import((0..FINISHED_COUNT).map(create_event)).await.unwrap();
    let mut snapshot = PgConnection::connect(url).await.unwrap();
    snapshot.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    store
        .execute(
            "UPDATE webhook_inbox_states SET queue = 'ready' WHERE queue = 'parked';
        UPDATE webhook_inbox_states SET status = 'processed', queue = NULL, due_at = NULL",
        )
        .await;
    inbox.import((0..DRAINED_COUNT).map(create_event)).await.unwrap();
    snapshot
}

/// How many entries of the queue's indexes the worker reads for each event.
async fn count_reads_per_event(tenant_count: usize, has_order_keys: bool) -> usize {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    let read_key = move |event: &VerifiedWebhook| {
        event.event_type().filter(|_| has_order_keys).map(Into::into)
    };
    let inbox = Inbox::new("test", store.clone()).one_at_a_time(read_key);
    let _snapshot = create_dead_entries(&url, &store, &inbox, tenant_count).await;
    store.close().await;
    let before = count_index_reads(&url).await;

    let store = PostgresStore::connect(&url).await.unwrap();
    let rig = Rig::new(&store);
    let worker = start(rig.worker(succeed));
    let is_drained = async || (rig.runs.count() == DRAINED_COUNT).then_some(());
    within(ms(120_000), "the backlog", is_drained).await;
    worker.stop().await;
    store.close().await;
    (count_index_reads(&url).await - before) / DRAINED_COUNT
}

/// A session reports its statistics when it ends.
async fn count_index_reads(url: &str) -> usize {
    let read = async || {
        let sql = "SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes
            WHERE indexrelname IN ('webhook_states_queue', 'webhook_states_parked', 'webhook_states_turn')
            HAVING (SELECT count(*) FROM pg_stat_activity
                WHERE datname = current_database() AND backend_type = 'client backend') = 2";
        let mut connection = PgConnection::connect(url).await.unwrap();
        sqlx::query_scalar::<_, i64>(sql).fetch_optional(&mut connection).await.unwrap()
    };
    eventually("the store's sessions to end", read).await as usize
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn claims_for_many_tenants_skip_dead_index_entries() {
    // Each tenant has 400 dead entries, and without a cursor each claim reads them twice.
    let read_count = count_reads_per_event(100, false).await;
    assert!(read_count < 200, "{read_count} entries were read for each event");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn order_keys_are_passed_on_without_reading_dead_index_entries() {
    // Each key has 4,000 dead entries in each of three indexes.
    let read_count = count_reads_per_event(1, true).await;
    assert!(read_count < 2000, "{read_count} entries were read for each event");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_event_that_a_cursor_hides_starts_without_waiting_for_a_poll() {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    let rig = Rig::new(&store);
    let _snapshot = create_dead_entries(&url, &store, &rig.inbox, 1).await;
    let _worker = start(rig.worker(succeed).poll_interval(std::time::Duration::MAX));
    rig.runs.reaches(DRAINED_COUNT).await;
    for tenant in ["a", "b", "c"] {
        // A body of this size is not handed to the worker directly.
        let body = serde_json::json!({ "text": "x".repeat(200_000) });
        rig.inbox.import([event(body).id(tenant).tenant(tenant)]).await.unwrap();
        settled(&store, tenant, Status::Processed).await;
    }
}
