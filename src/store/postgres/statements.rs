//! The frequent statements. A batch travels as one array for each column.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::database::{DURABLE, NOW, Plan, Statement};
use crate::dedup::Mark;
use crate::inbox::store::{Change, Claim, Lease};
use crate::inbox::{Status, StoredEvent};
use crate::store::sql::work::{build_unhandled_type, erasures, is_not_paused, pass_turns};
use crate::store::sql::{id_hashes, list, origin_columns};
use crate::store::{HOUR, millis, to_unix};

/// Returns the key and number of each new event, and whether it was claimed. The events go in order
/// of key, or two replicas would deadlock. `$1` is their order of arrival, in which they are
/// numbered.
///
/// A commit that wrote nothing does not wait for synchronous standbys, and a duplicate's original
/// may not have reached them. So where there are any, a batch of duplicates also writes its count.
pub(super) fn insert(
    events: &[StoredEvent],
    claim: Option<Claim>,
) -> (Plan<'static>, impl Fn() -> Statement) {
    static SQL: LazyLock<String> = LazyLock::new(|| {
        let may_claim = is_not_paused("$5[1]");
        format!(
            "WITH claim AS MATERIALIZED (SELECT $19 AND {may_claim} AS is_claimed), inserted AS (
                INSERT INTO webhook_inbox_events (number, received_at, id_hash, alias_hash, key,
                    endpoint, tenant, provider, id, business_key, event_type, order_key, signed_at,
                    headers, body, parent, imported, lane)
                SELECT (ARRAY(SELECT nextval('webhook_events_number_seq') FROM unnest($1)))[rank],
                    (SELECT {NOW}), id_hash, alias_hash, key, endpoint, tenant, provider, id,
                    business_key, event_type, order_key, signed_at, headers, body, parent, imported, lane
                FROM (SELECT unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6),
                    unnest($7), unnest($8), unnest($9), unnest($10), unnest($11), unnest($12),
                    unnest($13), unnest($14), unnest($15), unnest($16), unnest($17), unnest($18)
                ) new (rank, id_hash, alias_hash, key, endpoint, tenant, provider, id, business_key,
                    event_type, order_key, signed_at, headers, body, former_key, parent, imported, lane)
                WHERE former_key IS NULL OR (SELECT 1 FROM webhook_inbox_events old
                    WHERE old.id_hash = new.id_hash AND old.key = new.former_key
                        AND old.body IN ('', new.body)) IS NULL
                ON CONFLICT (id_hash, key) DO NOTHING
                RETURNING number, key, endpoint, lane, order_key, received_at
            ), states AS (
                INSERT INTO webhook_inbox_states (number, endpoint, lane, order_key, status, queue,
                    attempts, token, due_at, updated_at)
                SELECT number, endpoint, lane, order_key,
                    CASE WHEN is_claimed THEN 'processing' ELSE 'received' END,
                    CASE WHEN is_claimed THEN NULL WHEN order_key IS NULL THEN 'ready' ELSE 'parked' END,
                    is_claimed::int, is_claimed::int * $20, received_at + is_claimed::int * $21, received_at
                FROM claim, inserted ORDER BY number
            ), counts AS (
                INSERT INTO webhook_counts AS c
                SELECT endpoint, {NOW} / {HOUR} % 24 * 8 + txid_current() % 8, {NOW} / {HOUR},
                    count(number), count(number)
                FROM (SELECT endpoint, number FROM inserted UNION ALL
                    SELECT $5[1], NULL WHERE $5[1] IS NOT NULL
                        AND current_setting('synchronous_standby_names') <> '' AND {DURABLE}) counted
                GROUP BY endpoint ORDER BY endpoint
                ON CONFLICT (endpoint, slot) DO UPDATE SET
                    arrived = excluded.arrived + CASE WHEN c.hour = excluded.hour THEN c.arrived ELSE 0 END,
                    hour = excluded.hour, stored = c.stored + excluded.stored
            )
            SELECT key, number, is_claimed FROM claim, inserted WHERE {DURABLE}"
        )
    });

    let mut sorted: Vec<(i32, &StoredEvent)> = (1..).zip(events).collect();
    sorted.sort_by_key(|(_, event)| event.key);
    let (ranks, events): (Vec<i32>, Vec<&StoredEvent>) = sorted.into_iter().unzip();
    let (ids, aliases): (Vec<i64>, Vec<Option<i64>>) =
        events.iter().map(|event| id_hashes(event)).unzip();
    let order_keys: BTreeSet<i64> = events.iter().filter_map(|event| event.order_key).collect();
    let plan = lock_order_keys(&order_keys, &order_keys);
    let plan = Plan { only_once: claim.is_some(), ..plan };
    let statement = move || {
        sqlx::query(SQL.as_str())
            .bind(&ranks)
            .bind(&ids)
            .bind(&aliases)
            .bind(column(&events, |event| event.key.as_bytes().as_slice()))
            .bind(column(&events, |event| event.endpoint.as_str()))
            .bind(column(&events, |event| event.tenant.as_deref()))
            .bind(column(&events, |event| event.provider.as_str()))
            .bind(column(&events, |event| event.id.as_str()))
            .bind(column(&events, |event| event.business_key.as_deref()))
            .bind(column(&events, |event| event.event_type.as_deref()))
            .bind(column(&events, |event| event.order_key))
            .bind(column(&events, |event| event.signed_at.map(to_unix)))
            .bind(column(&events, |event| event.headers.as_str()))
            .bind(column(&events, |event| &*event.body))
            .bind(column(&events, |event| event.former_key.map(|key| *key.as_bytes())))
            .bind(column(&events, |event| origin_columns(event).0))
            .bind(column(&events, |event| origin_columns(event).1))
            .bind(column(&events, |event| event.lane.as_str()))
            .bind(claim.is_some())
            .bind(claim.map_or(0, |claim| claim.token))
            .bind(claim.map_or(0, |claim| millis(claim.lease)))
    };
    (plan, statement)
}

/// Returns the number and the token of each lease that it extends. A row that is locked is about to
/// lose its token, and must not hold up the others.
pub(super) fn renew(leases: &[Lease], length: i64) -> Statement {
    static SQL: LazyLock<String> = LazyLock::new(|| {
        format!(
            "UPDATE webhook_inbox_states SET due_at = {NOW} + $3, updated_at = {NOW}
            WHERE {DURABLE} AND number = ANY (ARRAY(
                SELECT (SELECT number FROM webhook_inbox_states s
                    WHERE s.number = l.number AND s.token = l.token FOR NO KEY UPDATE SKIP LOCKED)
                FROM unnest($1, $2) l (number, token)))
            RETURNING number, token"
        )
    });
    sqlx::query(SQL.as_str())
        .bind(column(leases, |lease| lease.number))
        .bind(column(leases, |lease| lease.token))
        .bind(length)
}

/// Returns the number of each event that it changes. It indexes the arrays instead of joining them,
/// since a join could be planned from the wrong side while the table is still small.
///
/// If an event releases its order key, and no other change has that key, the same statement passes
/// the turn on. It then also returns the next event's number, endpoint and lane. The search for that
/// event starts after the finished one, and so skips the index entries that an old snapshot keeps.
pub(super) fn apply(changes: &[Change]) -> (Plan<'static>, impl Fn() -> Statement) {
    static SQL: LazyLock<String> = LazyLock::new(|| {
        let i = "array_position($1, s.number)";
        let unhandled_type = build_unhandled_type("$4[i]", "$10[i]");
        let select_parked = |bound: &str| {
            format!(
                "(SELECT number FROM webhook_inbox_states p
                WHERE p.order_key = changed.order_key AND queue = 'parked' {bound}
                ORDER BY due_at, number LIMIT 1)"
            )
        };
        let later = select_parked(
            "AND (due_at, number) > ((SELECT received_at FROM webhook_inbox_events e
                WHERE e.number = changed.number), changed.number)",
        );
        let any = select_parked("");
        format!(
            "WITH changed AS (
                UPDATE webhook_inbox_states s SET updated_at = {NOW},
                    (token, status, queue, attempts, failures, crashes, waited, note, replayed,
                        needs_force, due_at, lane, isolated, notify_at, unhandled_type) =
                    (SELECT $3[i], $4[i], $5[i], $6[i], $7[i], $8[i], $9[i], $10[i], $11[i], $12[i],
                        coalesce({NOW} + $13[i], CASE $4[i] WHEN 'processing' THEN s.due_at END),
                        $17[i], $18[i], {NOW} + $19[i], {unhandled_type}
                    FROM (SELECT {i} AS i OFFSET 0) position)
                WHERE number = ANY ($1) AND token = $2[{i}]
                    AND $20[{i}] = ((SELECT 1 FROM webhook_completions c
                        WHERE c.number = s.number AND c.token = s.token) IS NOT NULL)
                RETURNING number, order_key, updated_at, {i} AS i
            ), history AS (
                INSERT INTO webhook_history (number, at, attempt, status, note)
                SELECT number, updated_at, $14[i], $15[i], $16[i] FROM changed WHERE $15[i] IS NOT NULL
            ), completions AS (
                DELETE FROM webhook_completions WHERE number = ANY (ARRAY(SELECT number FROM changed))
            ), successors AS (
                UPDATE webhook_inbox_states SET queue = 'ready'
                WHERE number = ANY (ARRAY(SELECT coalesce({later}, {any}) FROM changed WHERE $21[i]))
                RETURNING number, endpoint, lane
            )
            SELECT number, NULL, NULL FROM changed WHERE {DURABLE}
            UNION ALL SELECT number, endpoint, lane FROM successors"
        )
    });

    let (mut order_keys, mut other_keys) = (BTreeSet::new(), BTreeSet::new());
    for change in changes {
        if let Some(key) = change.state.order_key
            && (!order_keys.insert(key) || !change.releases_order_key)
        {
            other_keys.insert(key);
        }
    }
    let mut plan = lock_order_keys(&order_keys, &other_keys);
    // A statement cannot see a completion that commits after it has begun. Locking the rows first
    // waits for those on their way, and keeps out any more. A success needs no such care.
    if changes.iter().any(|change| change.state.status != Status::Processed) {
        plan.before += &format!(
            "SELECT FROM webhook_inbox_states
            WHERE number = ANY ('{{{}}}') AND token + 0 = ANY ('{{{}}}') ORDER BY number FOR UPDATE",
            list(changes.iter().map(|change| &change.state.number)),
            list(changes.iter().map(|change| &change.expected_token)),
        );
    }
    plan.after.extend(erasures::<super::Database>(changes).map(|sql| format!("; {sql}")));
    let statement = move || {
        sqlx::query(SQL.as_str())
            .bind(column(changes, |c| c.state.number))
            .bind(column(changes, |c| c.expected_token))
            .bind(column(changes, |c| c.state.token))
            .bind(column(changes, |c| c.state.status.as_str()))
            .bind(column(changes, |c| c.state.queue.map(|queue| queue.as_str())))
            .bind(column(changes, |c| i64::from(c.state.attempts)))
            .bind(column(changes, |c| i64::from(c.state.failures)))
            .bind(column(changes, |c| i64::from(c.state.crashes)))
            .bind(column(changes, |c| millis(c.state.waited)))
            .bind(column(changes, |c| c.state.note.as_deref()))
            .bind(column(changes, |c| c.state.replayed))
            .bind(column(changes, |c| c.state.needs_force))
            .bind(column(changes, |c| c.due_in.map(millis)))
            .bind(column(changes, |c| c.entry.as_ref().map(|entry| i64::from(entry.attempt))))
            .bind(column(changes, |c| c.entry.as_ref().map(|entry| entry.status.as_str())))
            .bind(column(changes, |c| c.entry.as_ref().and_then(|entry| entry.note.as_deref())))
            .bind(column(changes, |c| c.state.lane.as_str()))
            .bind(column(changes, |c| c.state.is_isolated))
            .bind(column(changes, |c| c.notify_in.map(millis)))
            .bind(column(changes, |c| c.expects_completion))
            .bind(column(changes, |c| {
                c.state.order_key.is_some_and(|key| !other_keys.contains(&key))
            }))
    };
    (plan, statement)
}

/// Locks the order keys around a write, and passes on the turns of `keys_to_pass` afterwards. The
/// keys share 1,024 locks, since the server has room for only a few thousand.
fn lock_order_keys(order_keys: &BTreeSet<i64>, keys_to_pass: &BTreeSet<i64>) -> Plan<'static> {
    if order_keys.is_empty() {
        return Plan::default();
    }
    let locks: BTreeSet<i64> = order_keys.iter().map(|key| key & 1023).collect();
    Plan {
        // The first number spells "hook".
        before: format!(
            "SELECT count(pg_advisory_xact_lock(1752133483, l)) FROM unnest('{{{}}}'::int[]) l;",
            list(&locks)
        ),
        after: match list(keys_to_pass) {
            keys if keys.is_empty() => keys,
            keys => pass_turns::<super::Database>(&format!("unnest('{{{keys}}}'::bigint[]) k")),
        },
        ..Plan::default()
    }
}

/// A mark that may not be written rewrites the row as it is, so that it is returned too.
pub(super) fn write_marks(marks: &[Mark], ceiling: i64) -> Statement {
    static SQL: LazyLock<String> = LazyLock::new(|| {
        format!(
            "INSERT INTO webhook_marks AS held (key, token, done, expires_at)
            SELECT unnest($1), unnest($2), unnest($3), (SELECT {NOW}) + unnest($4) WHERE {DURABLE}
            ON CONFLICT (key) DO UPDATE SET (token, done, expires_at) = (
                SELECT CASE WHEN free THEN excluded.token ELSE held.token END,
                    CASE WHEN free THEN excluded.done ELSE held.done END,
                    CASE WHEN free THEN excluded.expires_at ELSE held.expires_at END
                FROM (SELECT CASE WHEN held.done THEN held.expires_at <= least({NOW}, $5)
                    ELSE held.token = excluded.token OR held.expires_at <= {NOW} END OFFSET 0) t (free))
            RETURNING key, token, done, (SELECT {NOW})"
        )
    });
    sqlx::query(SQL.as_str())
        .bind(column(marks, |mark| mark.key.as_bytes().as_slice()))
        .bind(column(marks, |mark| mark.token))
        .bind(column(marks, |mark| mark.done))
        .bind(column(marks, |mark| millis(mark.lifetime)))
        .bind(ceiling)
}

fn column<'a, Row, Value>(rows: &'a [Row], value: impl Fn(&'a Row) -> Value) -> Vec<Value> {
    rows.iter().map(value).collect()
}
