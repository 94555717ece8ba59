//! Groups dead events by what their errors have in common.

use std::collections::HashMap;

use super::admin::for_each_group;
use super::store::Group;
use super::{Filter, InboxQuery, Status};
use crate::error::StoreError;

/// After one of these words, a number of three digits is a status code and not an id.
const BEFORE_A_STATUS: [&str; 7] =
    ["http", "status", "code", "error", "returned", "answered", "got"];

/// Dead events that have one cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadCause {
    /// The cause. Give it to [`Filter::cause`] to find the events.
    pub cause: String,
    /// How many events have it.
    pub count: u64,
}

/// An error's text, with `*` in place of the words that differ from one event to the next: those
/// with a digit or an `@`, and ids such as Stripe's. HTTP status codes are kept.
///
/// ```
/// use tower_webhook::inbox::cause_of;
///
/// assert_eq!(cause_of("order ord_17 of ada@example.com: HTTP 503"), "order * of *: HTTP 503");
/// assert_eq!(cause_of("no price for sku-9 (line 7)."), "no price for * (line *).");
/// assert_eq!(cause_of("sub_QxYzAbCdEfGhIj has no user_id"), "* has no user_id");
/// ```
pub fn cause_of(error: &str) -> String {
    let error = error.replace(['\n', '\r'], " ");
    let is_separator = |c: char| !c.is_alphanumeric() && !"_-@.+".contains(c);

    let (mut cause, mut previous) = (String::with_capacity(error.len()), "");
    for piece in error.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator).trim_end_matches('.');
        let is_status = matches!(word.parse::<u16>(), Ok(100..600))
            && BEFORE_A_STATUS.iter().any(|known| known.eq_ignore_ascii_case(previous));
        cause.extend([if !is_status && is_id(word) { "*" } else { word }, &piece[word.len()..]]);
        if !word.is_empty() {
            previous = word;
        }
    }
    // In a form or on a command line, a blank cause would be no filter at all.
    if cause.trim().is_empty() { "*".to_owned() } else { cause.trim().to_owned() }
}

fn is_id(word: &str) -> bool {
    // One in twelve of Stripe's shorter ids has no digit.
    let is_random = |tail: &str| {
        tail.len() >= 12
            && tail.contains(|c: char| c.is_ascii_uppercase())
            && tail.contains(|c: char| c.is_ascii_lowercase())
    };
    word.contains(|c: char| c.is_ascii_digit() || c == '@')
        || word.rsplit_once('_').is_some_and(|(_, tail)| is_random(tail))
}

pub(super) async fn count(
    store: &impl InboxQuery,
    filter: Filter,
) -> Result<Vec<DeadCause>, StoreError> {
    if filter.status.is_some_and(|status| status != Status::Dead) {
        return Ok(Vec::new());
    }
    let dead = Filter { status: Some(Status::Dead), ..filter };
    let mut counts = HashMap::<String, u64>::new();
    let add = |group: Group| {
        *counts.entry(cause_of(&group.error.unwrap_or_default())).or_default() += group.count;
    };
    for_each_group(store, &dead, add).await?;
    let mut causes: Vec<DeadCause> =
        counts.into_iter().map(|(cause, count)| DeadCause { cause, count }).collect();
    causes.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.cause.cmp(&b.cause)));
    Ok(causes)
}
