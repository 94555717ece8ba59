//! A filter in a page's query, and counting what it matches.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use tokio::time::Instant;

use super::page::{Failed, Visit};
use crate::inbox::store::Group;
use crate::inbox::{Filter, InboxQuery, Page};
use crate::times;

/// A field that cannot be read is an error. Ignoring it would widen a bulk action.
pub(super) fn filter(visit: &Visit) -> Result<Filter, Failed> {
    let text = |name: &str| visit.field(name).filter(|text| !text.is_empty());
    fn read<T, E: std::fmt::Display>(
        name: &str,
        text: Option<String>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Failed> {
        let invalid =
            |why: E| Failed(StatusCode::BAD_REQUEST, format!("“{name}” is not valid: {why}."));
        text.map(|text| parse(&text).map_err(invalid)).transpose()
    }
    let time = |name: &str| read(name, text(name), times::moment);
    let number = |name: &str| read(name, text(name), str::parse::<i64>);
    Ok(Filter {
        id: text("id"),
        endpoint: text("endpoint"),
        tenant: text("tenant"),
        status: read("status", text("status"), str::parse)?,
        unhandled: read("unhandled", text("unhandled"), str::parse)?.unwrap_or(false),
        event_type: text("type"),
        cause: text("cause"),
        containing: text("containing"),
        since: time("since")?,
        until: time("until")?,
        unchanged_since: time("unchanged_since")?,
        before: number("before")?,
        after: number("after")?,
        ..Filter::default()
    })
}

/// The query that [`filter`] reads as this filter. Its times are absolute, so that a range such as
/// "the last hour" does not move while the operator pages through it or confirms an action.
pub(super) fn query(filter: &Filter) -> String {
    let fields = [
        ("id", filter.id.clone()),
        ("status", filter.status.map(|status| status.to_string())),
        ("unhandled", filter.unhandled.then(|| true.to_string())),
        ("endpoint", filter.endpoint.clone()),
        ("tenant", filter.tenant.clone()),
        ("type", filter.event_type.clone()),
        ("cause", filter.cause.clone()),
        ("containing", filter.containing.clone()),
        ("since", filter.since.and_then(timestamp)),
        ("until", filter.until.and_then(timestamp)),
        ("unchanged_since", filter.unchanged_since.and_then(timestamp)),
        ("before", filter.before.map(|number| number.to_string())),
        ("after", filter.after.map(|number| number.to_string())),
    ];
    let filled = fields.into_iter().filter_map(|(name, value)| Some((name, value?)));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(filled).finish()
}

pub(super) fn timestamp(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}

/// The filter without its position in the list.
pub(super) fn whole(filter: &Filter) -> Filter {
    Filter { before: None, after: None, ..filter.clone() }
}

/// Counts until `time` has passed. A later request can go on from the page's `next`.
pub(super) async fn groups_within(
    time: Duration,
    store: &impl InboxQuery,
    filter: Filter,
) -> Result<Page<Group>, Failed> {
    let (started, mut found) = (Instant::now(), Page { items: Vec::new(), next: Some(filter) });
    while let Some(rest) = found.next.take_if(|_| started.elapsed() < time) {
        let page = store.groups(&rest).await?;
        found.items.extend(page.items);
        found.next = page.next;
    }
    Ok(found)
}
