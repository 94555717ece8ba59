//! The workers' statements that are the same on both databases.

use std::time::{Duration, SystemTime};

use super::rows::{self, COMPLETION, COMPLETION_COLUMNS, Columns, STATE, STATE_COLUMNS};
use super::{Sql, bigint, list};
use crate::inbox::store::{
    BACKGROUND_PREFIXES, Change, Lease, Overdue, OverdueRequest, Retention, State, UNHANDLED_NOTE,
    WorkerRecord,
};
use crate::store::{StoreError, from_unix, millis, to_unix};

/// How far in the future a row must have been written to show that the clock was set back.
const CLOCK_TOLERANCE: i64 = 5000;

pub(crate) async fn states(database: &impl Sql, numbers: &[i64]) -> Result<Vec<State>, StoreError> {
    if numbers.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT {STATE}, {COMPLETION} FROM webhook_inbox_states s WHERE s.number IN ({})",
        list(numbers)
    );
    database.read_for_work(sql, &[]).await?.iter().map(rows::state_with_completion).collect()
}

pub(crate) async fn now<D: Sql>(database: &D) -> Result<SystemTime, StoreError> {
    let row = database.read_for_work(format!("SELECT {}", D::NOW), &[]).await?.pop();
    Ok(from_unix(row.ok_or_else(|| StoreError::new("the database gave no time"))?.int(0)?))
}

/// Each part walks one index.
pub(crate) async fn overdue<D: Sql>(
    database: &D,
    request: OverdueRequest<'_>,
) -> Result<Vec<Overdue>, StoreError> {
    let (now, limit) = (to_unix(request.now), bigint(request.limit));
    let future = format!("updated_at > {} + {CLOCK_TOLERANCE}", D::NOW);
    let lost = match request.tokens {
        [] => String::new(),
        tokens => format!("OR token IN ({})", list(tokens)),
    };
    let (mut texts, mut not_skipped) = (vec![request.endpoint], String::new());
    for range in request.skip_lanes {
        not_skipped +=
            &format!(" AND NOT (lane >= ${} AND lane < ${})", texts.len() + 1, texts.len() + 2);
        texts.extend([range.start.as_str(), &range.end]);
    }
    let parts = [
        format!("status = 'processing' AND (due_at <= {now} OR {future} {lost}) LIMIT {limit}"),
        format!("queue = 'delayed' AND due_at <= {now} ORDER BY due_at LIMIT {limit}"),
        format!("queue = 'delayed' AND {future} ORDER BY updated_at LIMIT {limit}"),
        format!(
            "queue = 'suspect' AND {CLAIMABLE} AND {} {not_skipped}
            ORDER BY lane, due_at, number LIMIT 1",
            is_not_paused("$1")
        ),
    ];
    let parts = parts.map(|part| {
        format!(
            "SELECT {STATE}, {COMPLETION}, s.due_at,
                (SELECT id FROM webhook_inbox_events e WHERE e.number = s.number),
                (SELECT event_type FROM webhook_inbox_events e WHERE e.number = s.number)
            FROM (SELECT * FROM webhook_inbox_states WHERE endpoint = $1 AND {part}) s"
        )
    });
    let found = database.read_for_work(parts.join(" UNION ALL "), &texts).await?;
    let overdue = |row: &D::Row| {
        let state = rows::state_with_completion(row)?;
        let next = STATE_COLUMNS + COMPLETION_COLUMNS;
        let (due_at, id) = (from_unix(row.int(next)?), row.text(next + 1)?);
        Ok(Overdue { state, due_at, id, event_type: row.maybe_text(next + 2)? })
    };
    found.iter().map(overdue).collect()
}

/// The condition of the index on queues, which a query must repeat in order to use it.
pub(crate) const CLAIMABLE: &str = "(queue = 'ready' OR queue = 'suspect')";

/// The order of a lane's events in a claim, indexed by `ClaimRequest::is_newest_first`.
pub(crate) const CLAIM_ORDERS: [&str; 2] = ["due_at, number", "due_at DESC, number DESC"];

/// Tests that the endpoint is not paused. Each statement that claims has this test in it.
pub(crate) fn is_not_paused(endpoint: &str) -> String {
    format!("(SELECT p.paused_at FROM webhook_endpoints p WHERE p.endpoint = {endpoint}) IS NULL")
}

/// Statements to run after `changes` in their transaction, if any of those erases its event. The
/// new token shows that a change was applied.
pub(crate) fn erasures<D: Sql>(changes: &[Change]) -> Option<String> {
    let erased = || changes.iter().map(|change| &change.state).filter(|state| state.erased);
    erased().next()?;
    let (numbers, tokens) = (list(erased().map(|s| &s.number)), list(erased().map(|s| &s.token)));
    let applied = D::among(&format!(
        "SELECT number FROM webhook_inbox_states WHERE number IN ({numbers}) AND token + 0 IN ({tokens})"
    ));
    Some(format!(
        "UPDATE webhook_inbox_events SET headers = '', body = {} WHERE number {applied};
        UPDATE webhook_history SET note = NULL WHERE number {applied};
        UPDATE webhook_inbox_states SET pruned = TRUE, erased = TRUE WHERE number {applied}",
        D::NO_BYTES
    ))
}

/// The assignments that a claim makes, given the placeholders of its token and its lease.
pub(crate) fn claimed<D: Sql>(token: &str, lease: &str) -> String {
    format!(
        "status = 'processing', queue = NULL, attempts = attempts + 1, token = {token},
        isolated = FALSE, due_at = {now} + {lease}, updated_at = {now}",
        now = D::NOW
    )
}

/// For each order key `k` in the table `keys`, makes the first parked event ready, unless another
/// has the turn. No other transaction may be changing the events of these keys.
///
/// The holder of the turn has the newest entry in its index, so the search starts at that end.
pub(crate) fn pass_turns<D: Sql>(keys: &str) -> String {
    let next = format!(
        "SELECT (SELECT number FROM webhook_inbox_states
                WHERE order_key = k AND queue = 'parked' ORDER BY due_at, number LIMIT 1)
            FROM {keys}
            WHERE (SELECT 1 FROM webhook_inbox_states WHERE order_key = k
                AND (status = 'processing' OR queue = 'ready' OR queue = 'suspect')
                ORDER BY updated_at DESC LIMIT 1) IS NULL"
    );
    format!("UPDATE webhook_inbox_states SET queue = 'ready' WHERE number {}", D::among(&next))
}

pub(crate) async fn claim_dead_notices<D: Sql>(
    database: &D,
    endpoint: &str,
    lease: Duration,
    limit: usize,
) -> Result<Vec<i64>, StoreError> {
    // `|| ''` keeps the planner from preferring the index on statuses.
    let due = D::among(&format!(
        "SELECT number FROM webhook_inbox_states
        WHERE endpoint = $1 AND notify_at <= {} AND status || '' = 'dead'
        ORDER BY notify_at LIMIT {} {}",
        D::NOW,
        bigint(limit),
        D::SKIP_LOCKED,
    ));
    let sql = format!(
        "UPDATE webhook_inbox_states SET notify_at = {} + {} WHERE number {due} RETURNING number",
        D::NOW,
        millis(lease),
    );
    database.write_for_work(sql, &[endpoint]).await?.iter().map(|row| row.int(0)).collect()
}

pub(crate) async fn remove_dead_notice(
    database: &impl Sql,
    event: Lease,
) -> Result<(), StoreError> {
    let Lease { number, token } = event;
    let sql = format!(
        "UPDATE webhook_inbox_states SET notify_at = NULL WHERE number = {number} AND token = {token}"
    );
    database.write(sql, &[]).await.map(drop)
}

/// The value of the column `unhandled_type` for the state `s`, given its new status and note.
pub(crate) fn build_unhandled_type(status: &str, note: &str) -> String {
    format!(
        "CASE WHEN {status} = 'processed' AND {note} = '{UNHANDLED_NOTE}' THEN
            (SELECT coalesce(e.event_type, '') FROM webhook_inbox_events e WHERE e.number = s.number) END"
    )
}

/// Defines the tables `lanes` and `claim_size`, for a claim from endpoint `$1`'s queue `$2`.
///
/// `claim_size` is `$3`, or `$8` if there is a background lane among the next `$3`. `lanes` has that
/// many of the lanes after `$7` that have an event and pass the test `condition`. `skipped` is a
/// query for the start and the end of each range of lanes to leave out.
///
/// Each step is one lookup in the index, however long the lanes or the skipped ranges are. `$9`
/// bounds the number of steps.
pub(crate) fn next_lanes(skipped: &str, condition: &str) -> String {
    let select_first = |bound: &str| {
        format!(
            "(SELECT lane FROM webhook_inbox_states
            WHERE endpoint = $1 AND queue = $2 AND {CLAIMABLE} {bound} ORDER BY lane LIMIT 1)"
        )
    };
    let select_range_end = |lane: &str| {
        format!("(SELECT max(high) FROM skipped WHERE {lane} >= low AND {lane} < high)")
    };
    let (start, after) = (select_first(""), select_first("AND lane > $7"));
    // No lane contains NUL, so appending U+0001 gives the next possible name.
    let next = select_first(&format!(
        "AND lane >= coalesce({}, previous.lane || '\u{1}')",
        select_range_end("previous.lane")
    ));
    let is_background = BACKGROUND_PREFIXES
        .map(|prefix| format!("substr(lane, 1, {}) = '{prefix}'", prefix.len()))
        .join(" OR ");
    format!(
        "RECURSIVE skipped (low, high) AS MATERIALIZED ({skipped}), later (lane, steps) AS (
            SELECT {after}, 1 UNION ALL
            SELECT {next}, steps + 1 FROM later previous WHERE lane IS NOT NULL AND steps < $9
        ), earlier (lane, steps) AS (
            SELECT {start}, 1 UNION ALL
            SELECT {next}, steps + 1 FROM earlier previous WHERE lane < $7 AND steps < $9
        ), candidates AS MATERIALIZED (
            SELECT lane FROM (
                SELECT lane FROM later WHERE lane IS NOT NULL
                UNION ALL SELECT lane FROM earlier WHERE lane <= $7
            ) in_turn WHERE {} IS NULL AND {condition} LIMIT $3
        ), claim_size (size) AS MATERIALIZED (
            SELECT CASE WHEN count(*) > 0 THEN $8 ELSE $3 END FROM candidates WHERE {is_background}
        ), lanes AS MATERIALIZED (SELECT lane FROM candidates LIMIT (SELECT size FROM claim_size))",
        select_range_end("in_turn.lane"),
    )
}

pub(crate) async fn prune<D: Sql>(
    database: &D,
    endpoint: &str,
    retention: Retention,
    now: SystemTime,
    limit: usize,
) -> Result<usize, StoreError> {
    let chosen = |pruned: bool, age: Duration| {
        format!(
            "SELECT number FROM webhook_inbox_states
            WHERE due_at IS NULL AND status <> 'dead'
                AND endpoint = $1 AND pruned = {pruned} AND updated_at <= {}
            ORDER BY updated_at LIMIT {} {}",
            to_unix(now) - millis(age),
            bigint(limit),
            D::SKIP_LOCKED,
        )
    };
    let on_chosen =
        |statement: &str| format!("{statement} WHERE number {}", D::among("SELECT * FROM chosen"));

    let erase_bodies = [
        on_chosen(&format!("UPDATE webhook_inbox_events SET headers = '', body = {}", D::NO_BYTES)),
        on_chosen("UPDATE webhook_inbox_states SET pruned = TRUE, token = ~token"),
    ];
    let erase_events = [
        "INSERT INTO webhook_counts AS c SELECT $1, -1, 0, 0, -count(*) FROM chosen HAVING count(*) > 0
        ON CONFLICT (endpoint, slot) DO UPDATE SET stored = c.stored + excluded.stored".into(),
        on_chosen("DELETE FROM webhook_inbox_events"),
        on_chosen("DELETE FROM webhook_history"),
        on_chosen("DELETE FROM webhook_completions"),
        on_chosen("DELETE FROM webhook_inbox_states"),
    ];
    let steps = [
        D::for_chosen(&chosen(false, retention.bodies.min(retention.keys)), &erase_bodies),
        D::for_chosen(&chosen(true, retention.keys), &erase_events),
    ];
    let mut erased = 0;
    for sql in steps {
        erased += database.write(sql, &[endpoint]).await?.len();
    }
    if erased < limit {
        let cutoff = to_unix(now) - millis(WorkerRecord::LIFETIME);
        let sql =
            format!("DELETE FROM webhook_workers WHERE endpoint = $1 AND renewed_at < {cutoff}");
        database.write(sql, &[endpoint]).await?;
    }
    Ok(erased)
}
