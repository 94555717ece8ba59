//! The statements that claim events: by a full scan of the queue, or from a [cursor](super::cursor).

use std::sync::LazyLock;
use std::time::Duration;

use sqlx::Row;
use sqlx::postgres::PgRow;

use super::cursor::{ClaimCursors, CursorClaim, Positions};
use super::database::{DURABLE, Database, Plan, Statement};
use crate::inbox::store::{ClaimRequest, Claimed, Queue};
use crate::store::sql::bigint;
use crate::store::sql::rows::{self, Columns, EVENT, STATE};
use crate::store::sql::work::{CLAIM_ORDERS, CLAIMABLE, claimed, is_not_paused, next_lanes};
use crate::store::{StoreError, millis};

const MOST_LOCKED_LANES: usize = 16;

/// What a claim's statement returned.
#[derive(Default)]
struct ClaimResult {
    events: Vec<Claimed>,
    /// How far the events reach in each lane, without those that were claimed by number.
    positions: Positions,
    /// How long the server took to choose them.
    scan_duration: Duration,
}

pub(super) async fn claim(
    database: &Database,
    cursors: &ClaimCursors,
    request: ClaimRequest<'_>,
) -> Result<Vec<Claimed>, StoreError> {
    let (endpoint, plan) = (request.endpoint, || Plan { only_once: true, ..Plan::default() });
    if request.queue != Queue::Ready || request.is_newest_first {
        let rows = database.work.run(plan(), || build_full_scan(request)).await?;
        return Ok(read_result(rows, &[])?.events);
    }
    while let Some(claim) = cursors.plan_claim(request) {
        if claim.positions.is_empty() && claim.successors.is_empty() {
            return Ok(Vec::new());
        }
        let rows = database.work.run(plan(), || build_cursor_claim(request, &claim)).await?;
        let ClaimResult { events, positions, .. } = read_result(rows, &claim.successors)?;
        cursors.advance(endpoint, &claim, positions);
        if !events.is_empty() {
            return Ok(events);
        }
    }

    let resume_after = cursors.start_full_scan(endpoint);
    let after_lane = resume_after.as_deref().unwrap_or(request.after_lane);
    let request = ClaimRequest { after_lane, ..request };
    let rows = database.work.run(plan(), || build_full_scan(request)).await?;
    let ClaimResult { events, positions, scan_duration } = read_result(rows, &[])?;
    // Lanes up to `after_lane` come after the others, because the scan wraps around.
    let last_lane = positions.keys().max_by_key(|lane| (lane.as_str() <= after_lane, *lane));
    let is_partial = positions.len() >= request.limit.min(request.background_limit);
    let resume_after = last_lane.filter(|_| is_partial).cloned();
    cursors.finish_full_scan(endpoint, scan_duration, positions, resume_after);
    Ok(events)
}

fn read_result(rows: Vec<PgRow>, claimed_by_number: &[i64]) -> Result<ClaimResult, StoreError> {
    let mut result = ClaimResult::default();
    for row in rows {
        result.scan_duration = Duration::from_micros(row.int(row.len() - 1)?.unsigned_abs());
        let Some(due_at) = row.maybe_int(row.len() - 2)? else { continue };
        let event = rows::claimed(row)?;
        if !claimed_by_number.contains(&event.state.number) {
            let position = (due_at, event.state.number);
            let reached = result.positions.entry(event.state.lane.clone()).or_insert(position);
            *reached = position.max(*reached);
        }
        result.events.push(event);
    }
    Ok(result)
}

fn build_full_scan(request: ClaimRequest<'_>) -> Statement {
    static SQL: LazyLock<[String; 2]> = LazyLock::new(|| {
        // A claim of one event looks at one lane, which must not be one whose events are all locked.
        let is_unlocked = format!(
            "($3 > 1 OR (SELECT 1 FROM webhook_inbox_states own
                WHERE endpoint = $1 AND queue = $2 AND {CLAIMABLE} AND own.lane = in_turn.lane
                ORDER BY due_at, number LIMIT 1 FOR UPDATE SKIP LOCKED) IS NOT NULL)"
        );
        let skipped = r#"SELECT unnest($10) COLLATE "C", unnest($11) COLLATE "C""#;
        let share = "(SELECT size FROM claim_size) / (SELECT count(*) FROM lanes)";
        let lanes = next_lanes(skipped, &is_unlocked);
        CLAIM_ORDERS.map(|order| build_claim_sql(&lanes, &select_shares("", order, share)))
    });
    let ClaimRequest { limit, skip_lanes, .. } = request;
    let (starts, ends): (Vec<&String>, Vec<&String>) =
        skip_lanes.iter().map(|range| (&range.start, &range.end)).unzip();
    bind_request(&SQL[usize::from(request.is_newest_first)], request, limit)
        .bind(request.after_lane)
        .bind(bigint(request.background_limit.min(limit)))
        .bind(bigint(limit.saturating_add(skip_lanes.len() + MOST_LOCKED_LANES)))
        .bind(starts)
        .bind(ends)
}

/// `|| ''` makes the planner look each successor up by its number.
fn build_cursor_claim(request: ClaimRequest<'_>, claim: &CursorClaim) -> Statement {
    static SQL: LazyLock<String> = LazyLock::new(|| {
        let shares = select_shares(
            "AND (due_at, number) > (last_due_at, last_number)",
            CLAIM_ORDERS[0],
            "$3",
        );
        build_claim_sql(
            "lanes (lane, last_due_at, last_number) AS (SELECT unnest($7), unnest($8), unnest($9))",
            &format!(
                "{shares} UNION ALL SELECT * FROM (SELECT number, due_at FROM webhook_inbox_states
                    WHERE number = ANY ($10) AND queue || '' = $2 FOR UPDATE SKIP LOCKED) successors"
            ),
        )
    });
    let (lanes, (due_times, numbers)): (Vec<&String>, (Vec<i64>, Vec<i64>)) =
        claim.positions.iter().map(|(lane, position)| (lane, *position)).unzip();
    bind_request(&SQL, request, claim.share)
        .bind(lanes)
        .bind(due_times)
        .bind(numbers)
        .bind(&claim.successors)
}

/// Selects the first `share` events from each of the table `lanes`.
fn select_shares(condition: &str, order: &str, share: &str) -> String {
    format!(
        "SELECT number, due_at FROM lanes, LATERAL (
            SELECT number, due_at FROM webhook_inbox_states
            WHERE endpoint = $1 AND queue = $2 AND {CLAIMABLE} AND lane = lanes.lane {condition}
            ORDER BY {order} LIMIT {share} FOR UPDATE SKIP LOCKED) share"
    )
}

/// Claims the events that `select` gives. Each row ends with the event's former due time and the
/// duration of the search in microseconds. If there are no events, one row has only the duration.
///
/// `OFFSET 0` makes the planner look each event up by its number.
fn build_claim_sql(tables: &str, select: &str) -> String {
    let (claimed, may_claim) = (claimed::<Database>("$4", "$5"), is_not_paused("$1"));
    format!(
        "WITH {tables}, started AS MATERIALIZED (SELECT clock_timestamp() AS at), chosen AS MATERIALIZED (
            SELECT array_agg(number) AS numbers, array_agg(due_at) AS due_times,
                (date_part('epoch', clock_timestamp() - (SELECT at FROM started)) * 1e6)::bigint AS duration
            FROM ({select}) found WHERE (SELECT at FROM started) IS NOT NULL AND {may_claim}
        ), s AS (
            UPDATE webhook_inbox_states SET {claimed}
            WHERE number = ANY ((SELECT numbers FROM chosen)::bigint[]) RETURNING *)
        SELECT {STATE}, octet_length(e.body)::bigint, {EVENT},
            CASE WHEN octet_length(e.body) <= $6 THEN e.body ELSE '' END,
            due_times[array_position(numbers, s.number)], duration
        FROM chosen LEFT JOIN (s CROSS JOIN LATERAL
            (SELECT * FROM webhook_inbox_events WHERE number = s.number OFFSET 0) e) ON TRUE
        WHERE {DURABLE}"
    )
}

fn bind_request(sql: &'static str, request: ClaimRequest<'_>, limit: usize) -> Statement {
    sqlx::query(sql)
        .bind(request.endpoint)
        .bind(request.queue.as_str())
        .bind(bigint(limit))
        .bind(request.token)
        .bind(millis(request.lease))
        .bind(bigint(request.largest_body))
}
