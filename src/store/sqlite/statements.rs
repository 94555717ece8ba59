//! The inbox's frequent statements. A batch travels as one JSON array, so that one prepared
//! statement serves every size.

use std::sync::LazyLock;

use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Arguments, AssertSqlSafe, SqlSafeStr, SqlStr};

use super::{Database, add_rows, arguments};
use crate::inbox::StoredEvent;
use crate::inbox::store::{Change, Claim, ClaimRequest, Lease};
use crate::store::sql::rows::{Columns, EVENT, STATE};
use crate::store::sql::work::{
    CLAIM_ORDERS, CLAIMABLE, build_unhandled_type, claimed, erasures, is_not_paused, next_lanes,
    pass_turns,
};
use crate::store::sql::{bigint, id_hashes, origin_columns};
use crate::store::{HOUR, StoreError, millis, to_unix};

const NOW: &str = now!();

pub(super) type Statement = (SqlStr, SqliteArguments);

/// The triggers of the writer's connection. They are temporary, so they ship with the code.
///
/// sqlx wakes our task for each statement and each row, and inserting with four statements made
/// intake a sixth slower. SQLite would reuse the highest number once that event is pruned.
pub(super) static TRIGGERS: LazyLock<String> = LazyLock::new(|| {
    let turn = pass_turns::<Database>("(SELECT new.order_key AS k)");
    format!(
        "CREATE TEMP TRIGGER webhook_on_insert AFTER INSERT ON main.webhook_inbox_events BEGIN
            INSERT INTO webhook_inbox_states (number, endpoint, lane, order_key, queue, due_at, updated_at)
            VALUES (new.number, new.endpoint, new.lane, new.order_key,
                iif(new.order_key IS NULL, 'ready', 'parked'), new.received_at, new.received_at);
            INSERT INTO webhook_counts
            VALUES (new.endpoint, new.received_at / {HOUR} % 24, new.received_at / {HOUR}, 1, 1)
            ON CONFLICT DO UPDATE SET arrived = iif(hour = excluded.hour, arrived + 1, 1),
                hour = excluded.hour, stored = stored + 1;
        END;
        CREATE TEMP TRIGGER webhook_on_park AFTER INSERT ON main.webhook_inbox_states
        WHEN new.order_key IS NOT NULL BEGIN {turn}; END;
        CREATE TEMP TRIGGER webhook_on_delete AFTER DELETE ON main.webhook_inbox_events BEGIN
            UPDATE webhook_numbers SET highest_pruned = old.number WHERE highest_pruned < old.number;
        END"
    )
});

/// Returns one row: a blob with 16 bytes of key and 8 of number for each new event, and whether
/// they were claimed.
pub(super) fn insert(
    events: &[StoredEvent],
    claim: Option<Claim>,
) -> Result<Statement, StoreError> {
    static SQL: LazyLock<[String; 2]> = LazyLock::new(|| {
        let new = "FROM webhook_inbox_events WHERE number <= last_insert_rowid()
            ORDER BY number DESC LIMIT changes()";
        let insert = |is_claimed: &str| {
            format!(
                "{};
                SELECT unhex(coalesce(group_concat(hex(key) || printf('%016x', number), ''), '')),
                    {is_claimed}
                FROM (SELECT key, number {new})",
                insert_where("TRUE", "?1", "?2")
            )
        };
        let may_claim = is_not_paused("?3");
        let with_claim = format!(
            "{}; UPDATE webhook_inbox_states SET {} WHERE {may_claim} AND number IN (SELECT number {new})",
            insert(&may_claim),
            claimed::<Database>("?4", "?5")
        );
        [insert("FALSE"), with_claim]
    });
    let mut arguments = SqliteArguments::default();
    add_events(&mut arguments, events.iter())?;
    if let Some(Claim { token, lease }) = claim {
        arguments.add(events.first().map(|event| &event.endpoint)).map_err(StoreError::new)?;
        arguments.add(token).map_err(StoreError::new)?;
        arguments.add(millis(lease)).map_err(StoreError::new)?;
    }
    Ok((SQL[usize::from(claim.is_some())].as_str().into_sql_str(), arguments))
}

/// Parses each row of the argument `rows` once, and not once for each field.
fn batch(rows: &str) -> String {
    format!(
        "WITH batch (position, value) AS MATERIALIZED (SELECT key, jsonb(value) FROM json_each({rows}))"
    )
}

/// `rows` and `bodies` are the placeholders for the arguments of [`add_events`].
fn insert_where(condition: &str, rows: &str, bodies: &str) -> String {
    let batch = batch(rows);
    format!(
            "{batch} INSERT INTO webhook_inbox_events (number, id_hash, alias_hash, key, endpoint,
                tenant, provider, id, business_key, event_type, order_key, signed_at, headers, body,
                received_at, lane, parent, imported)
            SELECT (SELECT highest_pruned + 1 FROM webhook_numbers WHERE highest_pruned >
                    (SELECT coalesce(max(number), 0) FROM webhook_inbox_events)) + position,
                value ->> 0, value ->> 1, unhex(value ->> 2), value ->> 3, value ->> 4, value ->> 5,
                value ->> 6, value ->> 7, value ->> 8, value ->> 9, value ->> 10, value ->> 11,
                coalesce(substr({bodies}, value ->> 12, value ->> 13), x''), {NOW},
                value ->> '$[15][0]', value ->> '$[15][1][0]', value ->> '$[15][1][1]'
            FROM batch WHERE {condition} AND (value ->> 14 IS NULL OR NOT EXISTS (
                SELECT 1 FROM webhook_inbox_events WHERE id_hash = value ->> 0
                    AND key = unhex(value ->> 14) AND body IN (x'', substr({bodies}, value ->> 12, value ->> 13))))
            ON CONFLICT (id_hash, key) DO NOTHING"
        )
}

/// Adds the rows, and then all the bodies end to end.
fn add_events<'a>(
    arguments: &mut SqliteArguments,
    events: impl Iterator<Item = &'a StoredEvent> + Clone,
) -> Result<(), StoreError> {
    let mut bodies = Vec::with_capacity(events.clone().map(|event| event.body.len()).sum());
    add_rows(
        arguments,
        events.map(|event| {
            let (id_hash, alias_hash) = id_hashes(event);
            let start = bodies.len() + 1;
            bodies.extend_from_slice(&event.body);
            (
                id_hash,
                alias_hash,
                const_hex::encode(event.key.as_bytes()),
                &event.endpoint,
                &event.tenant,
                &event.provider,
                &event.id,
                &event.business_key,
                &event.event_type,
                event.order_key,
                event.signed_at.map(to_unix),
                &event.headers,
                start,
                event.body.len(),
                event.former_key.map(|key| const_hex::encode(key.as_bytes())),
                (&event.lane, origin_columns(event)),
            )
        }),
    )?;
    arguments.add(bodies).map_err(StoreError::new)
}

pub(super) fn claim(request: ClaimRequest<'_>) -> Result<Statement, StoreError> {
    static SQL: LazyLock<[String; 2]> = LazyLock::new(|| CLAIM_ORDERS.map(build_sql));
    fn build_sql(order: &str) -> String {
        let claimed = claimed::<Database>("?4", "?5");
        let skipped = "SELECT value ->> 0, value ->> 1 FROM json_each($10)";
        let lanes = next_lanes(skipped, &is_not_paused("$1"));
        format!(
            "WITH {lanes} UPDATE webhook_inbox_states SET {claimed}
            WHERE number IN (
                SELECT s.number FROM lanes CROSS JOIN webhook_inbox_states s WHERE s.number IN (
                    SELECT number FROM webhook_inbox_states INDEXED BY webhook_states_queue
                    WHERE endpoint = ?1 AND queue = ?2 AND {CLAIMABLE} AND lane = lanes.lane
                    ORDER BY {order}
                    LIMIT (SELECT size FROM claim_size) / (SELECT count(*) FROM lanes)));
            SELECT {STATE}, length(e.body), {EVENT}, iif(length(e.body) <= ?6, e.body, x'')
            FROM webhook_inbox_states s INDEXED BY webhook_states_status
            CROSS JOIN webhook_inbox_events e
            WHERE s.endpoint = ?1 AND s.status = 'processing' AND s.token = ?4 AND e.number = s.number"
        )
        // SQLite plans a statement anew for each value of a bare parameter, but not of an
        // expression.
        .replace(['$', '?'], "+?")
    }

    let ClaimRequest { endpoint, queue, after_lane, skip_lanes, limit, token, lease, .. } = request;
    let mut arguments = arguments(&[endpoint, queue.as_str()])?;
    for number in [bigint(limit), token, millis(lease), bigint(request.largest_body)] {
        arguments.add(number).map_err(StoreError::new)?;
    }
    arguments.add(after_lane).map_err(StoreError::new)?;
    for count in [request.background_limit.min(limit), limit.saturating_add(skip_lanes.len())] {
        arguments.add(bigint(count)).map_err(StoreError::new)?;
    }
    add_rows(&mut arguments, skip_lanes.iter().map(|range| [&range.start, &range.end]))?;
    Ok((SQL[usize::from(request.is_newest_first)].as_str().into_sql_str(), arguments))
}

/// Returns the number and the token of each lease that it extends.
pub(super) fn renew(leases: &[Lease], length: i64) -> Result<Statement, StoreError> {
    const SQL: &str = concat!(
        "UPDATE webhook_inbox_states SET due_at = ",
        now!(),
        " + (value ->> 2), updated_at = ",
        now!(),
        " FROM json_each(?1) WHERE number = value ->> 0 AND token = value ->> 1
        RETURNING number, token"
    );
    let rows = leases.iter().map(|lease| (lease.number, lease.token, length));
    let mut arguments = SqliteArguments::default();
    add_rows(&mut arguments, rows).map(|()| (SQL.into_sql_str(), arguments))
}

/// Its last row is for [`applied`].
pub(super) fn apply(changes: &[Change]) -> Result<Statement, StoreError> {
    static SQL: LazyLock<[[String; 2]; 2]> = LazyLock::new(|| {
        let applies = "s.number = value ->> 0 AND s.token = value ->> 1 AND value ->> '$[15][0]' =
            EXISTS (SELECT 1 FROM webhook_completions c WHERE c.number = s.number AND c.token = s.token)";
        let unhandled_type = build_unhandled_type("value ->> 3", "value ->> 10");
        let batch = batch("?1");
        let changed = "FROM json_each(?1) j CROSS JOIN webhook_inbox_states
            WHERE number = j.value ->> 0 AND token = j.value ->> 2";
        let statements = format!(
            "{batch} INSERT INTO webhook_history (number, at, attempt, status, note)
            SELECT s.number, {NOW}, value ->> '$[14][0]', value ->> '$[14][1]', value ->> '$[14][2]'
            FROM batch CROSS JOIN webhook_inbox_states s WHERE value ->> 14 IS NOT NULL AND {applies};

            {batch} UPDATE webhook_inbox_states AS s SET token = value ->> 2, status = value ->> 3,
                queue = value ->> 4, attempts = value ->> 6, failures = value ->> 7,
                crashes = value ->> 8, waited = value ->> 9, note = value ->> 10,
                replayed = value ->> 11, needs_force = value ->> 12,
                due_at = coalesce({NOW} + (value ->> 13), iif(value ->> 3 = 'processing', due_at, NULL)),
                lane = value ->> '$[15][1]', isolated = value ->> '$[15][2]',
                notify_at = {NOW} + (value ->> '$[15][3]'), unhandled_type = {unhandled_type},
                updated_at = {NOW}
            FROM batch WHERE {applies};

            DELETE FROM webhook_completions
            WHERE (number, token) IN (SELECT value ->> 0, value ->> 1 FROM json_each(?1)
                WHERE value ->> 3 = 'processed');

            SELECT json_group_array(number) {changed}"
        );
        let turns = pass_turns::<Database>("(SELECT DISTINCT value ->> 5 AS k FROM json_each(?1))");
        let has_parent = format!("value ->> '$[15][1][0]' IN (SELECT number {changed})");
        let follow_ups = insert_where(&has_parent, "?2", "?3");
        [statements.clone(), format!("{statements}; {turns}")]
            .map(|sql| [sql.clone(), format!("{sql}; {follow_ups}")])
    });

    let rows = changes.iter().map(|change| {
        let Change { expected_token, expects_completion, state, due_in, entry, .. } = change;
        (
            state.number,
            expected_token,
            state.token,
            state.status.as_str(),
            state.queue.map(|queue| queue.as_str()),
            state.order_key,
            state.attempts,
            state.failures,
            state.crashes,
            millis(state.waited),
            &state.note,
            state.replayed,
            state.needs_force,
            due_in.map(millis),
            entry.as_ref().map(|entry| (entry.attempt, entry.status.as_str(), &entry.note)),
            (expects_completion, &state.lane, state.is_isolated, change.notify_in.map(millis)),
        )
    });
    let mut arguments = SqliteArguments::default();
    add_rows(&mut arguments, rows)?;
    let has_keys = changes.iter().any(|change| change.state.order_key.is_some());
    let has_follow_ups = changes.iter().any(|change| !change.follow_ups.is_empty());
    if has_follow_ups {
        add_events(&mut arguments, changes.iter().flat_map(|change| &change.follow_ups))?;
    }
    let sql = SQL[usize::from(has_keys)][usize::from(has_follow_ups)].as_str();
    let sql = match erasures::<Database>(changes) {
        // The pragma makes SQLite overwrite the space that it frees. It then stays on, because
        // turning it off could undo the application's own setting.
        Some(erasures) => {
            AssertSqlSafe(format!("PRAGMA secure_delete = ON; {sql}; {erasures}")).into_sql_str()
        }
        None => sql.into_sql_str(),
    };
    Ok((sql, arguments))
}

/// The numbers of the events that [`apply`] changed.
pub(super) fn applied(rows: &[SqliteRow]) -> Result<Vec<i64>, StoreError> {
    let numbers = rows.last().map(|row| row.text(0)).transpose()?.unwrap_or_default();
    serde_json::from_str(&numbers).map_err(StoreError::new)
}
