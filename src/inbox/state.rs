//! The part of an event that changes, as stores keep it.

use std::time::Duration;

use super::store::Lease;
use super::{Status, StoredEvent};

/// Where an event stands. A store keeps each field as it is given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// The store's number for the event.
    pub number: i64,
    /// Changes with every claim and every [`Change`], so that a stale one is refused.
    pub token: i64,
    /// What operators see.
    pub status: Status,
    /// Where the event waits, unless it is processing or finished.
    pub queue: Option<Queue>,
    /// The lane from which the event is claimed. It starts as [`StoredEvent::lane`].
    pub lane: String,
    /// Events that share this never run at once. It never changes.
    pub order_key: Option<i64>,
    /// The attempts since the event arrived or was last replayed.
    pub attempts: u32,
    /// Those of them that failed, and count towards `max_attempts`.
    pub failures: u32,
    /// How many leases in a row have run out.
    pub crashes: u32,
    /// Whether the attempt is the only one running in its process, so that it would be the cause
    /// of a crash.
    pub is_isolated: bool,
    /// The sum of the delays that the handler asked for. Stores keep milliseconds.
    pub waited: Duration,
    /// What the handler returned if the event is processed, or else the last error.
    pub note: Option<String>,
    /// Whether an operator has ever replayed the event.
    pub replayed: bool,
    /// Whether a handler's writes have ever committed, or may have.
    pub needs_force: bool,
    /// Whether the body and headers are gone. Only pruning and erasing change it.
    pub pruned: bool,
    /// Whether an operator has erased the event. When a store applies a change that sets this, it
    /// also empties the event's body and headers, and the notes in its history.
    pub erased: bool,
    /// The completion that was committed under this token. Only a commit stores one.
    pub completion: Option<Completion>,
}

/// Where an unfinished event waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// The event can be claimed, whatever the clock says.
    Ready,
    /// The event can be claimed, but may be crashing the process.
    Suspect,
    /// The event waits for its turn on its order key.
    Parked,
    /// The event waits for the time of its retry.
    Delayed,
}

/// Proof that a handler's transaction has committed, while the state still says `Processing`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// What the handler returned.
    pub note: Option<String>,
    /// The follow-ups that it left.
    pub follow_ups: Vec<StoredEvent>,
}

/// Replaces an event's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The change applies only if the event has this token.
    pub expected_token: i64,
    /// The change applies only if this says correctly whether the event has a [`Completion`] under
    /// that token. A failover can lose a completion that was committed.
    pub expects_completion: bool,
    /// The new state.
    pub state: State,
    /// How long until the event is next due. With `None`, an event that is still processing keeps
    /// the expiry of its lease, and any other is finished.
    pub due_in: Option<Duration>,
    /// How long until [`claim_dead_notices`](super::InboxStore::claim_dead_notices) returns the
    /// event, or `None` if it must not.
    pub notify_in: Option<Duration>,
    /// Whether the event was processing, and now gives up its order key. A store may use this to
    /// skip the search for another holder of the key.
    pub releases_order_key: bool,
    /// What to add to the event's history.
    pub entry: Option<NewEntry>,
    /// Events to insert in the same commit, if the change applies.
    pub follow_ups: Vec<StoredEvent>,
}

/// A [`HistoryEntry`](super::HistoryEntry), to which the store adds the time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewEntry {
    /// The attempts made by now.
    pub attempt: u32,
    /// What happened.
    pub status: Status,
    /// What the handler returned, or its error.
    pub note: Option<String>,
}

impl State {
    /// The state of an event that has just arrived.
    pub fn new(number: i64, order_key: Option<i64>, lane: &str) -> Self {
        Self {
            number,
            lane: lane.to_owned(),
            token: 0,
            status: Status::Received,
            queue: Some(Queue::of_new(order_key)),
            order_key,
            attempts: 0,
            failures: 0,
            crashes: 0,
            is_isolated: false,
            waited: Duration::ZERO,
            note: None,
            replayed: false,
            needs_force: false,
            pruned: false,
            erased: false,
            completion: None,
        }
    }

    /// The event's number and its current token.
    pub fn lease(&self) -> Lease {
        Lease { number: self.number, token: self.token }
    }
}

impl Change {
    /// Replaces the state that has `expected_token` with `state`, and does nothing else.
    pub fn new(expected_token: i64, state: State) -> Self {
        Self {
            expected_token,
            expects_completion: false,
            state,
            due_in: None,
            notify_in: None,
            releases_order_key: false,
            entry: None,
            follow_ups: Vec::new(),
        }
    }
}

impl Queue {
    /// Every queue.
    pub const ALL: [Self; 4] = [Self::Ready, Self::Suspect, Self::Parked, Self::Delayed];

    /// The name in lower case.
    pub fn as_str(self) -> &'static str {
        ["ready", "suspect", "parked", "delayed"][self as usize]
    }

    pub(super) fn of_new(order_key: Option<i64>) -> Self {
        if order_key.is_some() { Self::Parked } else { Self::Ready }
    }
}
