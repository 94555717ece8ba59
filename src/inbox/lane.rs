//! Lane names as the queue stores them.
//!
//! An event's own lane is its tenant, or what `Inbox::lane` returned. The queue adds to that name,
//! so that a claim can tell kinds of work apart by index range alone. `|` stands for `SEPARATOR`.
//!
//! | Lane in the queue | Holds |
//! |---|---|
//! | `acme` | first attempts of deliveries |
//! | `\|retry\|acme` | their retries and replays |
//! | `follow-up mail acme` | follow-ups named `mail` |
//! | `\|on invoice.*\|acme` | events that were left to the workers with the pattern `invoice.*` |
//!
//! All but the first are *background* lanes. The text before `acme` is the lane's *group*, and the
//! retries of a background lane stay in their group, with `|retry` appended.

use std::ops::Range;

use super::store::{Origin, StoredEvent};
use crate::text::storable;

const SEPARATOR: char = '\u{1f}';
const RETRY: &str = "\u{1f}retry";

/// Databases limit the size of an index entry.
const MAX_NAME_BYTES: usize = 400;

/// A lane is a background lane if and only if it starts with one of these.
pub const BACKGROUND_PREFIXES: [&str; 2] = ["\u{1f}", "follow-up "];

/// Whether `lane` holds retries, follow-ups, or events that were left to another worker.
pub fn is_background(lane: &str) -> bool {
    BACKGROUND_PREFIXES.iter().any(|prefix| lane.starts_with(prefix))
}

/// The [`StoredEvent::lane`] of an event whose [`State::lane`](super::store::State::lane) is `lane`.
pub fn get_own_lane(lane: &str) -> &str {
    let index = if lane.starts_with(SEPARATOR) { 2 } else { 0 };
    lane.split(SEPARATOR).nth(index).unwrap_or_default()
}

/// Makes any text usable as an event's own lane.
pub(super) fn sanitize_name(name: &str) -> String {
    storable(&name.replace(SEPARATOR, "\u{fffd}"), MAX_NAME_BYTES)
}

pub(super) fn format_follow_up_group(name: &str) -> String {
    format!("follow-up {name} ")
}

/// The group of the events that wait for a worker with `handler`.
pub(super) fn format_handler_group(handler: &str) -> String {
    format!("{SEPARATOR}{handler}{SEPARATOR}")
}

pub(super) fn format_retry_lane(lane: &str) -> String {
    if lane.contains(RETRY) {
        lane.to_owned()
    } else if is_background(lane) {
        format!("{lane}{RETRY}")
    } else {
        format!("{RETRY}{SEPARATOR}{lane}")
    }
}

/// The group of `event`, which was claimed from `lane`. First attempts of deliveries have none.
pub(super) fn get_group(lane: &str, event: &StoredEvent) -> Option<String> {
    match (lane.strip_prefix(SEPARATOR), event.origin) {
        (Some(rest), _) => rest.split(SEPARATOR).next().map(format_handler_group),
        (None, Origin::FollowUp { .. }) => event.event_type.as_deref().map(format_follow_up_group),
        (None, _) => None,
    }
}

/// The range that holds only `lane`. No lane contains NUL, so nothing else sorts within it.
pub(crate) fn to_exact_range(lane: &str) -> Range<String> {
    lane.to_owned()..format!("{lane}\u{1}")
}

/// The range of the lanes that start with `prefix`, which ends in a space or in `SEPARATOR`.
pub(super) fn to_prefix_range(prefix: &str) -> Range<String> {
    let mut end = prefix.to_owned();
    let successor = if end.pop() == Some(SEPARATOR) { ' ' } else { '!' };
    end.push(successor);
    prefix.to_owned()..end
}
