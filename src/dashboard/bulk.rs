//! An action on everything that matches a filter: its confirmation, and then its progress.
//!
//! Each request does a little of the work, and answers with a form that holds the rest. No replica
//! keeps any state, and the work stops when the operator leaves the page.

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use tokio::time::Instant;

use super::page::{Failed, Frame, SCRIPT, STYLE, Visit, render};
use super::{format, search};
use crate::inbox::{Action, Bulk, Filter, InboxQuery, Skip, start_time};
use crate::times;

const COUNTING_PER_REQUEST: Duration = Duration::from_secs(1);
const WORK_PER_REQUEST: Duration = Duration::from_millis(300);

#[derive(Template)]
#[template(path = "bulk_confirm.html")]
struct Confirm<'a> {
    frame: &'a Frame,
    name: &'a str,
    action: Action,
    /// The filter's fields, in words.
    fields: Vec<(String, String)>,
    /// The query for the list, and the one that keeps to the events that are counted.
    matching: String,
    bounded: String,
    total: u64,
    skipped: u64,
    /// How many of those need force.
    unforced: u64,
    /// The query for the rest of the count.
    next: Option<String>,
}

#[derive(Template)]
#[template(path = "bulk_progress.html")]
struct Step<'a> {
    frame: &'a Frame,
    name: &'a str,
    action: Action,
    done: u64,
    total: u64,
    /// The query for the rest of the work.
    next: Option<String>,
}

pub(super) async fn confirm<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let (action, filter) = (visit.action()?, search::whole(&search::filter(&visit)?));
        if filter.is_empty() {
            return Err(bad_request(
                "Filter the list first. No action applies to all events at once.",
            ));
        }
        let started = match visit.field("started").and_then(|time| times::time(&time).ok()) {
            Some(started) => started,
            None => start_time(&store).await?,
        };
        let (matching, bounded) = (search::query(&filter), action.bounded(filter, started));
        let mut confirm = Confirm {
            frame: &visit.frame,
            name: visit.parameter("action"),
            action,
            fields: form_urlencoded::parse(matching.as_bytes()).into_owned().collect(),
            matching,
            bounded: search::query(&bounded),
            total: visit.number("total").unwrap_or(0),
            skipped: visit.number("skipped").unwrap_or(0),
            unforced: visit.number("unforced").unwrap_or(0),
            next: None,
        };
        confirm.count(&store, Filter { before: visit.number("from"), ..bounded }, started).await?;
        Ok(render(StatusCode::OK, &confirm))
    };
    visit.answer(page).await
}

impl Confirm<'_> {
    async fn count(
        &mut self,
        store: &impl InboxQuery,
        filter: Filter,
        started: SystemTime,
    ) -> Result<(), Failed> {
        let page = search::groups_within(COUNTING_PER_REQUEST, store, filter).await?;
        for group in &page.items {
            let result = self.action.check_group(group);
            let sum = if result.is_ok() { &mut self.total } else { &mut self.skipped };
            *sum = sum.saturating_add(group.count);
            if result == Err(Skip::NeedsForce) {
                self.unforced = self.unforced.saturating_add(group.count);
            }
        }
        let Self { matching, total, skipped, unforced, .. } = self;
        let started = search::timestamp(started).unwrap_or_default();
        self.next = page.next.and_then(|rest| rest.before).map(|from| {
            format!("{matching}&started={started}&from={from}&total={total}&skipped={skipped}&unforced={unforced}")
        });
        Ok(())
    }
}

pub(super) async fn step<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let (action, filter) = (visit.action()?, search::filter(&visit)?);
        let Some(total) = visit.number("total").filter(|_| was_counted(action, &filter)) else {
            return Err(bad_request("Open the list of events, and choose the action there."));
        };
        let (started, mut bulk) = (Instant::now(), Bulk::new(action, filter));
        while bulk.next_batch(&store).await?.is_some() && started.elapsed() < WORK_PER_REQUEST {}

        let (name, changed) = (visit.parameter("action"), bulk.progress().changed);
        tracing::info!(action = name, changed, "events changed on the dashboard");
        let done = visit.number("done").unwrap_or(0_u64).saturating_add(changed);
        let next = bulk.next.as_ref().map(search::query);
        Ok(render(StatusCode::OK, &Step { frame: &visit.frame, name, action, done, total, next }))
    };
    visit.answer(page).await
}

/// Whether the filter has the bound that the confirmation adds. With it, a form that is sent twice
/// finds nothing left to do.
fn was_counted(action: Action, filter: &Filter) -> bool {
    filter.unchanged_since.is_some() || (action == Action::Erase && filter.until.is_some())
}

fn bad_request(message: &str) -> Failed {
    Failed(StatusCode::BAD_REQUEST, message.to_owned())
}
