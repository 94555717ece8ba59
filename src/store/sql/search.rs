//! Turns a filter into SQL that reads a bounded number of events.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::rows::Columns;
use super::{Sql, id_hash};
use crate::inbox::{Filter, Status};
use crate::store::{StoreError, from_unix, to_unix};

/// The most events that one query reads, and the most if it also reads their bodies.
const EVENTS_PER_WINDOW: usize = 5000;
const BODIES_PER_WINDOW: usize = 1000;

/// Beside intake, a search of bodies rests for this many times as long as it works.
const REST_FACTOR: u32 = 5;

/// Numbers grow with the time of arrival, except among commits that ran at the same moment.
const DISORDER: Duration = Duration::from_secs(60);

/// The condition of the index on unhandled events, for the state `s`.
pub(super) const IS_UNHANDLED: &str =
    "s.status = 'processed' AND s.note = 'unhandled' AND NOT s.pruned";

/// The range of event numbers that one step of a search covers.
pub(super) struct Window {
    /// The queries that together cover the range.
    pub(super) scans: Vec<Scan>,
    /// The last number in the range, unless the search ends within it.
    pub(super) end: Option<i64>,
    /// For a search of bodies: when this step began, and the number of the newest event then.
    start: Option<(Instant, i64)>,
}

/// A query that follows one index in order of number, and looks each event up in the other table.
pub(super) struct Scan {
    index: Index,
    filter: Filter,
}

#[derive(Clone, Copy, PartialEq)]
enum Index {
    /// The events by id, by type or by number.
    Events,
    /// The states by endpoint and status.
    States,
}

impl Window {
    /// A window for a query with a `LIMIT`, which needs no other bound if the index decides which
    /// events match.
    pub(super) async fn for_list(database: &impl Sql, filter: &Filter) -> Result<Self, StoreError> {
        let scans = scans(database, filter).await?;
        match scans.iter().all(Scan::index_decides) {
            true => Ok(Self { scans, end: None, start: None }),
            false => Self::bounded(database, filter, scans).await,
        }
    }

    pub(super) async fn for_count(
        database: &impl Sql,
        filter: &Filter,
    ) -> Result<Self, StoreError> {
        Self::bounded(database, filter, scans(database, filter).await?).await
    }

    async fn bounded(
        database: &impl Sql,
        filter: &Filter,
        mut scans: Vec<Scan>,
    ) -> Result<Self, StoreError> {
        let is_upward = filter.after.is_some();
        let mut ends = Vec::new();
        for scan in scans.iter().filter(|_| filter.id.is_none()) {
            let (sql, texts) = scan.end_of_window();
            if let Some(row) = database.read(sql, &texts).await?.pop() {
                ends.push((row.int(0)?, from_unix(row.int(1)?)));
            }
        }
        let nearest = if is_upward { ends.into_iter().min() } else { ends.into_iter().max() };
        let Some((end, received_at)) = nearest else {
            return Ok(Self { scans, end: None, start: None });
        };

        let is_too_old = filter.since.is_some_and(|since| received_at + DISORDER < since);
        let is_too_new = filter.until.is_some_and(|until| received_at - DISORDER >= until);
        let (is_short_of_range, is_past_range) =
            if is_upward { (is_too_old, is_too_new) } else { (is_too_new, is_too_old) };
        if is_short_of_range {
            scans.clear();
        }
        for Scan { filter, .. } in &mut scans {
            match is_upward {
                true => filter.before = Some(end.saturating_add(1)),
                false => filter.after = Some(end - 1),
            }
        }
        let mut start = None;
        if filter.containing.is_some() && !scans.is_empty() {
            start = Some((Instant::now(), newest(database).await?));
        }
        Ok(Self { scans, end: (!is_past_range).then_some(end), start })
    }

    /// Call this after the scans. Reading bodies takes a whole core, so if any process has stored
    /// an event meanwhile, the search rests and leaves most of that core to intake.
    pub(super) async fn yield_to_intake(&self, database: &impl Sql) -> Result<(), StoreError> {
        if let Some((started, before)) = self.start
            && newest(database).await? != before
        {
            sleep(started.elapsed() * REST_FACTOR).await;
        }
        Ok(())
    }
}

async fn newest(database: &impl Sql) -> Result<i64, StoreError> {
    let sql = "SELECT max(number) FROM webhook_inbox_events".to_owned();
    database.read(sql, &[]).await?.first().map_or(Ok(0), |row| row.int(0))
}

/// Chooses indexes so that a rare status, type or id costs no long scan.
async fn scans(database: &impl Sql, filter: &Filter) -> Result<Vec<Scan>, StoreError> {
    let Filter { id, endpoint, tenant, event_type, .. } = filter;
    // No stored text holds NUL, and PostgreSQL refuses it in a query.
    if [id, endpoint, tenant, event_type].into_iter().flatten().any(|t| t.contains('\0')) {
        return Ok(Vec::new());
    }
    let status = filter.status.or(filter.cause.as_ref().map(|_| Status::Dead));
    let is_common = status.is_none_or(|status| status == Status::Processed);
    // A scan for each status can miss an event that changes its status in between. That is accepted
    // only for a plain list of an endpoint's newest events, which it makes quick.
    let is_plain_list =
        endpoint.is_some() && Filter { before: None, ..filter.clone() }.is_in_stats();
    if id.is_some() || (event_type.is_some() && is_common) || (status.is_none() && !is_plain_list) {
        return Ok(vec![Scan { index: Index::Events, filter: filter.clone() }]);
    }

    let endpoints = match endpoint {
        Some(endpoint) => vec![endpoint.clone()],
        None => {
            let sql = "SELECT DISTINCT endpoint FROM webhook_counts".to_owned();
            database
                .read(sql, &[])
                .await?
                .iter()
                .map(|row| row.text(0))
                .collect::<Result<_, _>>()?
        }
    };
    let mut scans = Vec::new();
    for status in Status::ALL.into_iter().filter(|each| status.is_none_or(|only| only == *each)) {
        for endpoint in &endpoints {
            let (endpoint, status) = (Some(endpoint.clone()), Some(status));
            let filter = Filter { endpoint, status, ..filter.clone() };
            scans.push(Scan { index: Index::States, filter });
        }
    }
    Ok(scans)
}

impl Scan {
    /// The `FROM` and `WHERE` clauses over the states `s` and the events `e`, and the texts to
    /// bind. The filter's `cause` is left to the caller. The events table is much the larger, so it
    /// is left out unless the filter or the caller needs it.
    pub(super) fn matching<D: Sql>(&self, selects_events: bool) -> (String, Vec<&str>) {
        let filter = &self.filter;
        let rest = Filter {
            before: None,
            after: None,
            cause: None,
            unchanged_since: None,
            ..filter.clone()
        };
        // To SQLite, CROSS JOIN fixes the order of the tables.
        let mut sql = String::from(match self.index {
            Index::States if !selects_events && rest.is_in_stats() => {
                "FROM webhook_inbox_states s WHERE TRUE"
            }
            Index::States => {
                "FROM webhook_inbox_states s CROSS JOIN webhook_inbox_events e WHERE e.number = s.number"
            }
            Index::Events => {
                "FROM webhook_inbox_events e CROSS JOIN webhook_inbox_states s WHERE e.number = s.number"
            }
        });
        let mut texts: Vec<&str> = Vec::new();
        if let Some(id) = &filter.id {
            texts.push(id);
            let hash = id_hash(id);
            sql += &format!(
                " AND (e.id_hash = {hash} OR e.alias_hash = {hash}) AND $1 IN (e.id, e.business_key)"
            );
        }
        // With an id, `|| ''` keeps the planner from preferring the index on types.
        let event_type = if filter.id.is_some() { "e.event_type || ''" } else { "e.event_type" };
        for (column, text) in [
            ("s.endpoint", &filter.endpoint),
            ("e.tenant", &filter.tenant),
            (event_type, &filter.event_type),
        ] {
            if let Some(text) = text {
                texts.push(text);
                sql += &format!(" AND {column} = ${}", texts.len());
            }
        }
        sql.extend(filter.status.map(|status| format!(" AND s.status = '{status}'")));
        if filter.unhandled {
            // `IS TRUE` hides the condition from the planner, which must follow the scan's index.
            sql += &format!(" AND ({IS_UNHANDLED}) IS TRUE");
        }
        for (comparison, time) in [
            ("e.received_at >=", filter.since),
            ("e.received_at <", filter.until),
            ("s.updated_at <", filter.unchanged_since),
        ] {
            sql.extend(time.map(|time| format!(" AND {comparison} {}", to_unix(time))));
        }
        sql += &self.range(self.number());
        if filter.containing.is_some() {
            let finds = |text: &String| format!(" OR {}", D::finds(&const_hex::encode(text)));
            let any: String = filter.spellings().iter().map(finds).collect();
            // The `OFFSET` makes the database lower each body once, and not once for each spelling.
            sql += &format!(
                " AND (SELECT FALSE {any} FROM (SELECT {} AS lowered LIMIT 1 OFFSET 0) one)",
                D::LOWERED_BODY
            );
        }
        (sql, texts)
    }

    /// The column to order by. With an id, `+ 0` keeps the planner from following another index
    /// for the sake of its order.
    pub(super) fn number(&self) -> &'static str {
        match self.index {
            _ if self.filter.id.is_some() => "e.number + 0",
            Index::Events => "e.number",
            Index::States => "s.number",
        }
    }

    /// A query for the number and the time of arrival of the last event that the scan may read.
    fn end_of_window(&self) -> (String, Vec<&str>) {
        let filter = &self.filter;
        let (rows, text) = match (self.index, filter.status, &filter.event_type) {
            (Index::States, Some(status), _) => {
                (format!("states WHERE endpoint = $1 AND status = '{status}'"), &filter.endpoint)
            }
            (.., Some(_)) => ("events WHERE event_type = $1".to_owned(), &filter.event_type),
            _ => ("states WHERE TRUE".to_owned(), &None),
        };
        let size = if filter.containing.is_some() { BODIES_PER_WINDOW } else { EVENTS_PER_WINDOW };
        let sql = format!(
            "SELECT number, received_at FROM webhook_inbox_events WHERE number = (
                SELECT number FROM webhook_inbox_{rows} {} ORDER BY number {} LIMIT 1 OFFSET {})",
            self.range("number"),
            direction(filter),
            size - 1,
        );
        (sql, text.as_deref().into_iter().collect())
    }

    fn range(&self, column: &str) -> String {
        let bounds = [("<", self.filter.before), (">", self.filter.after)].into_iter();
        bounds
            .filter_map(|(sign, bound)| Some(format!(" AND {column} {sign} {}", bound?)))
            .collect()
    }

    fn index_decides(&self) -> bool {
        let rest = Filter { before: None, after: None, cause: None, ..self.filter.clone() };
        match self.index {
            Index::Events => Filter { event_type: None, ..rest }.is_empty(),
            Index::States => rest.is_in_stats(),
        }
    }
}

pub(super) fn direction(filter: &Filter) -> &'static str {
    if filter.after.is_some() { "ASC" } else { "DESC" }
}
