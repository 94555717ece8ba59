//! What queries return.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::{Status, StoredEvent};

/// An event without its body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// The store's number for the event, which grows with each arrival.
    pub number: i64,
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: String,
    /// The tenant, if the layer has tenants.
    pub tenant: Option<String>,
    /// The provider's id.
    pub id: String,
    /// The event's type, or the name of a follow-up.
    pub event_type: Option<String>,
    /// The event's status.
    pub status: Status,
    /// The attempts since the event arrived or was last replayed.
    pub attempts: u32,
    /// What the handler returned if the event is processed, or else the last error.
    pub note: Option<String>,
    /// When the event was stored.
    pub received_at: SystemTime,
    /// When a worker or an operator last changed it.
    pub updated_at: SystemTime,
    /// When it is next due: the time of its retry, or the end of its lease.
    pub due_at: Option<SystemTime>,
    /// Whether its body and headers are gone, because of retention or because it was erased.
    pub pruned: bool,
    /// Whether an operator has [erased](super::InboxQuery::erase) it.
    pub erased: bool,
    /// Whether a handler's writes have committed before, or may have, so that a replay would repeat
    /// them. This never goes back to `false`.
    pub needs_force: bool,
    /// The [state's token](super::store::State::token), which changes whenever the event does.
    pub token: i64,
}

/// An event with its body and history.
#[derive(Clone, Debug)]
pub struct Detail {
    /// The event's current state.
    pub summary: Summary,
    /// What arrived.
    pub event: StoredEvent,
    /// How each attempt ended and what operators did, oldest first.
    pub history: Vec<HistoryEntry>,
}

/// One line of an event's history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HistoryEntry {
    /// When it was recorded.
    pub at: SystemTime,
    /// The attempts made by then.
    pub attempt: u32,
    /// The status that the event went to. `Received` is a replay, and `Processing` is an attempt
    /// whose lease ran out.
    pub status: Status,
    /// What the handler returned for `Processed`, or the error for `Failed` and `Dead`.
    pub note: Option<String>,
}

/// Figures for one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The endpoint.
    pub endpoint: String,
    /// How many events have each status, in the order of [`Status::ALL`].
    pub counts: [u64; 6],
    /// For each event type, how many processed events had no handler and can still be replayed.
    /// Events with no type count under the empty string.
    pub unhandled: BTreeMap<String, u64>,
    /// When the oldest event that is received or failed was stored.
    pub oldest_waiting: Option<SystemTime>,
    /// When the newest event was stored.
    pub last_arrival: Option<SystemTime>,
    /// When the endpoint was paused, if it is paused now.
    pub paused_at: Option<SystemTime>,
    /// Arrivals in each of the last 24 clock hours, ending with the current one.
    pub hourly: [u64; 24],
}

/// A number of events that are alike, from [`InboxQuery::groups`](super::InboxQuery::groups).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Their status.
    pub status: Status,
    /// Their [`Summary::pruned`].
    pub pruned: bool,
    /// Their [`Summary::erased`].
    pub erased: bool,
    /// Their [`Summary::needs_force`].
    pub needs_force: bool,
    /// Their last error, if they are dead.
    pub error: Option<String>,
    /// How many they are.
    pub count: u64,
}

impl Stats {
    /// How many events have this status.
    pub fn count(&self, status: Status) -> u64 {
        self.counts[status as usize]
    }
}

impl From<&Summary> for Group {
    fn from(event: &Summary) -> Self {
        let &Summary { status, pruned, erased, needs_force, .. } = event;
        let error = event.note.clone().filter(|_| status == Status::Dead);
        Self { status, pruned, erased, needs_force, error, count: 1 }
    }
}
