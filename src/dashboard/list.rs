//! The list of events, and the count of those that match.

use std::time::Duration;

use askama::Template;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use tokio::time::Instant;

use super::page::{Failed, Frame, SCRIPT, STYLE, Visit, render};
use super::{format, search};
use crate::inbox::{Filter, InboxQuery, Status, Summary};

const ROWS: usize = 50;
/// A page shows what it has found by this time, with a link to search further.
const SEARCH_TIME: Duration = Duration::from_secs(10);
/// The page's script completes a count that takes longer than this.
const COUNT_TIME: Duration = Duration::from_millis(200);

#[derive(Template)]
#[template(path = "list.html")]
struct List<'a> {
    frame: &'a Frame,
    visit: &'a Visit,
    /// Why the filter cannot be read.
    error: Option<String>,
    events: Vec<Summary>,
    count: Option<Count<'a>>,
    /// The queries for the next pages, and for an action on all that matches.
    older: Option<String>,
    newer: Option<String>,
    all: Option<String>,
    is_out_of_time: bool,
    /// Whether an event has the id, and the other fields exclude it.
    is_hidden: bool,
}

#[derive(Template)]
#[template(path = "count.html")]
struct Count<'a> {
    frame: &'a Frame,
    counted: u64,
    /// The query for the rest of the count.
    next: Option<String>,
}

pub(super) async fn show<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let mut list = List {
        frame: &visit.frame,
        visit: &visit,
        error: None,
        events: Vec::new(),
        count: None,
        older: None,
        newer: None,
        all: None,
        is_out_of_time: false,
        is_hidden: false,
    };
    match search::filter(&visit) {
        Ok(filter) => visit.answer(list.fill(&store, filter)).await,
        Err(Failed(status, message)) => {
            list.error = Some(message);
            render(status, &list)
        }
    }
}

pub(super) async fn count<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let (filter, counted) = (search::filter(&visit)?, visit.number("counted").unwrap_or(0));
        Ok(render(StatusCode::OK, &Count::new(&visit.frame, &store, filter, counted).await?))
    };
    visit.answer(page).await
}

impl List<'_> {
    async fn fill(mut self, store: &impl InboxQuery, filter: Filter) -> Result<Response, Failed> {
        // One more than is shown tells whether there is another page.
        let (started, mut next) = (Instant::now(), Some(filter.clone()));
        while let Some(rest) =
            next.take_if(|_| self.events.len() <= ROWS && started.elapsed() < SEARCH_TIME)
        {
            let page = store.page(&Filter { limit: ROWS + 1 - self.events.len(), ..rest }).await?;
            self.events.extend(page.items);
            next = page.next;
        }
        let is_upward = filter.after.is_some();
        self.events.sort_unstable_by_key(|event| std::cmp::Reverse(event.number));
        if self.events.len() > ROWS {
            self.events.remove(if is_upward { 0 } else { ROWS });
            next = Some(filter.past(self.events[if is_upward { 0 } else { ROWS - 1 }].number));
        } else {
            self.is_out_of_time = next.is_some();
        }

        let whole = search::whole(&filter);
        let back = match (filter.after, filter.before) {
            (Some(after), _) => Some(Filter { before: after.checked_add(1), ..whole.clone() }),
            (_, Some(before)) => Some(Filter { after: before.checked_sub(1), ..whole.clone() }),
            (None, None) => None,
        };
        let is_everything = next.is_none() && back.is_none();
        let [onward, back] = [next, back].map(|page| page.as_ref().map(search::query));
        (self.older, self.newer) = if is_upward { (back, onward) } else { (onward, back) };

        self.all = (!whole.is_empty() && !self.events.is_empty()).then(|| search::query(&whole));
        if is_everything && self.events.is_empty() && whole.id.is_some() {
            let by_id = Filter { id: whole.id, limit: 1, ..Filter::default() };
            self.is_hidden = !store.list(&by_id).await?.is_empty();
        } else if is_everything {
            self.count =
                Some(Count { frame: self.frame, counted: self.events.len() as u64, next: None });
        } else {
            self.count = Some(Count::new(self.frame, store, whole, 0).await?);
        }
        Ok(render(StatusCode::OK, &self))
    }

    fn typed(&self, name: &str) -> String {
        self.visit.field(name).unwrap_or_default()
    }
}

impl<'a> Count<'a> {
    async fn new(
        frame: &'a Frame,
        store: &impl InboxQuery,
        filter: Filter,
        counted: u64,
    ) -> Result<Self, Failed> {
        if filter.is_in_stats() {
            return Ok(Self { frame, counted: store.count(&filter).await?, next: None });
        }
        let page = search::groups_within(COUNT_TIME, store, filter).await?;
        let counted = page.items.iter().fold(counted, |sum, group| sum.saturating_add(group.count));
        Ok(Self { frame, counted, next: page.next.as_ref().map(search::query) })
    }
}
