//! The query API, for both databases.

use std::cmp::Reverse;

use super::rows::{self, Columns, EVENT, SUMMARY, SUMMARY_COLUMNS};
use super::search::{IS_UNHANDLED, Window, direction};
use super::{Sql, SqlStore, bigint, list};
use crate::inbox::store::Group;
use crate::inbox::{Detail, Filter, InboxQuery, Page, Stats, Status, Summary};
use crate::store::{HOUR, StoreError, from_unix, hourly_slot};

impl<S: SqlStore> InboxQuery for S {
    async fn page(&self, filter: &Filter) -> Result<Page<Summary>, StoreError> {
        let window = Window::for_list(self.database(), filter).await?;
        let (mut items, mut end) = (Vec::new(), window.end);
        // Causes are compared here and not in SQL, so more rows must be read than are returned.
        let read_limit = filter.limit.max(if filter.cause.is_some() { 500 } else { 0 });
        for scan in &window.scans {
            let (matching, texts) = scan.matching::<S::Database>(true);
            let (order, direction, limit) = (scan.number(), direction(filter), bigint(read_limit));
            let sql =
                format!("SELECT {SUMMARY} {matching} ORDER BY {order} {direction} LIMIT {limit}");
            for row in self.database().read(sql, &texts).await? {
                items.push(rows::summary(&row)?);
            }
        }
        window.yield_to_intake(self.database()).await?;
        let sign = if filter.after.is_some() { 1 } else { -1 };
        items.sort_unstable_by_key(|event| sign * event.number);
        let mut keep_first = |items: &mut Vec<Summary>, count: usize| {
            if items.len() >= count {
                items.truncate(count);
                end = items.last().map(|last| last.number);
            }
        };
        keep_first(&mut items, read_limit);
        items.dedup_by_key(|event| event.number);
        items.retain(|event| filter.allows_cause(event.status, event.note.as_deref()));
        keep_first(&mut items, filter.limit);
        items.sort_unstable_by_key(|event| Reverse(event.number));
        Ok(Page { items, next: end.map(|number| filter.past(number)) })
    }

    async fn groups(&self, filter: &Filter) -> Result<Page<Group>, StoreError> {
        let window = Window::for_count(self.database(), filter).await?;
        let mut items = Vec::new();
        for scan in &window.scans {
            let (matching, texts) = scan.matching::<S::Database>(false);
            let sql = format!(
                "SELECT s.status, s.pruned, s.erased, s.needs_force,
                    CASE s.status WHEN 'dead' THEN s.note END, count(*)
                {matching} GROUP BY 1, 2, 3, 4, 5"
            );
            for row in self.database().read(sql, &texts).await? {
                items.push(rows::group(&row)?);
            }
        }
        items.retain(|group| filter.allows_cause(group.status, group.error.as_deref()));
        window.yield_to_intake(self.database()).await?;
        Ok(Page { items, next: window.end.map(|number| filter.past(number)) })
    }

    async fn follow_ups(&self, numbers: &[i64]) -> Result<Vec<Summary>, StoreError> {
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT {SUMMARY} FROM webhook_inbox_events e CROSS JOIN webhook_inbox_states s
            WHERE e.parent IN ({}) AND e.parent IS NOT NULL AND s.number = e.number
            ORDER BY e.number + 0",
            list(numbers)
        );
        self.database().read(sql, &[]).await?.iter().map(rows::summary).collect()
    }

    async fn detail(&self, number: i64) -> Result<Option<Detail>, StoreError> {
        let sql = format!(
            "SELECT {SUMMARY}, {EVENT}, e.body FROM webhook_inbox_states s
            JOIN webhook_inbox_events e ON e.number = s.number WHERE s.number = {number}"
        );
        let Some(row) = self.database().read(sql, &[]).await?.pop() else {
            return Ok(None);
        };
        let (summary, event) = (rows::summary(&row)?, rows::event(&row, SUMMARY_COLUMNS)?);
        let sql = format!(
            "SELECT at, attempt, status, note FROM webhook_history WHERE number = {number} ORDER \
             BY entry"
        );
        let history = self.database().read(sql, &[]).await?;
        let history = history.iter().map(rows::history_entry).collect::<Result<_, _>>()?;
        Ok(Some(Detail { summary, event, history }))
    }

    async fn stats(&self) -> Result<Vec<Stats>, StoreError> {
        let mut all = totals(self.database()).await?;
        let sql = format!(
            "SELECT endpoint, {now} / {HOUR} - hour, arrived FROM webhook_counts WHERE arrived > 0",
            now = S::Database::NOW
        );
        for row in self.database().read(sql, &[]).await? {
            let endpoint = row.text(0)?;
            if let Some(stats) = all.iter_mut().find(|stats| stats.endpoint == endpoint)
                && let Some(slot) = hourly_slot(&mut stats.hourly, row.int(1)?)
            {
                *slot += row.int(2)?.unsigned_abs();
            }
        }
        add_unhandled_counts(self.database(), &mut all).await?;
        all.sort_by(|a, b| a.endpoint.cmp(&b.endpoint));
        Ok(all)
    }
}

/// Events that were finished under format 2 have no `unhandled_type`, and need a join.
async fn add_unhandled_counts(database: &impl Sql, all: &mut [Stats]) -> Result<(), StoreError> {
    let sql = format!(
        "SELECT s.endpoint, s.unhandled_type, count(*) FROM webhook_inbox_states s
        WHERE {IS_UNHANDLED} AND s.unhandled_type >= '' GROUP BY 2, 1
        UNION ALL SELECT s.endpoint, e.event_type, count(*)
        FROM webhook_inbox_states s CROSS JOIN webhook_inbox_events e
        WHERE {IS_UNHANDLED} AND s.unhandled_type IS NULL AND e.number = s.number GROUP BY 2, 1"
    );
    for row in database.read(sql, &[]).await? {
        let endpoint = row.text(0)?;
        if let Some(stats) = all.iter_mut().find(|stats| stats.endpoint == endpoint) {
            *stats.unhandled.entry(row.text(1)?).or_default() += row.int(2)?.unsigned_abs();
        }
    }
    Ok(())
}

/// One statement, so that the figures agree. The processed events are what is left of the total.
async fn totals(database: &impl Sql) -> Result<Vec<Stats>, StoreError> {
    let counted: Vec<Status> =
        Status::ALL.into_iter().filter(|s| *s != Status::Processed).collect();
    let states = "FROM webhook_inbox_states s WHERE s.endpoint = known.endpoint";
    let count = |status: &Status| format!("(SELECT count(*) {states} AND s.status = '{status}')");
    // With `BETWEEN` in place of `=`, only the index on statuses can give this order.
    let first = |status: Status, direction: &str| {
        format!(
            "(SELECT e.received_at FROM webhook_inbox_events e WHERE e.number = (
                SELECT s.number {states} AND s.status BETWEEN '{status}' AND '{status}'
                ORDER BY s.status {direction}, s.number {direction} LIMIT 1))"
        )
    };
    let sql = format!(
        "SELECT endpoint,
            (SELECT CAST(sum(stored) AS bigint) FROM webhook_counts c WHERE c.endpoint = known.endpoint),
            (SELECT paused_at FROM webhook_endpoints p WHERE p.endpoint = known.endpoint), {}, {}, {}
        FROM (SELECT endpoint FROM webhook_counts UNION SELECT endpoint FROM webhook_endpoints) known",
        [Status::Received, Status::Failed].map(|status| first(status, "ASC")).join(", "),
        Status::ALL.map(|status| first(status, "DESC")).join(", "),
        counted.iter().map(count).collect::<Vec<_>>().join(", "),
    );

    let read = |row: &dyn Columns| -> Result<Stats, StoreError> {
        let times = |columns: std::ops::Range<usize>| -> Result<Vec<i64>, StoreError> {
            columns.filter_map(|index| row.maybe_int(index).transpose()).collect()
        };
        let mut stats = Stats {
            endpoint: row.text(0)?,
            paused_at: row.maybe_int(2)?.map(from_unix),
            oldest_waiting: times(3..5)?.into_iter().min().map(from_unix),
            last_arrival: times(5..11)?.into_iter().max().map(from_unix),
            ..Stats::default()
        };
        for (index, status) in counted.iter().enumerate() {
            stats.counts[*status as usize] = row.int(11 + index)?.unsigned_abs();
        }
        let total = u64::try_from(row.int(1)?).unwrap_or_default();
        stats.counts[Status::Processed as usize] = total.saturating_sub(stats.counts.iter().sum());
        Ok(stats)
    };
    database.read(sql, &[]).await?.iter().map(|row| read(row)).collect()
}
