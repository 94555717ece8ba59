//! The events of a memory store, and their indexes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::successors;
use std::time::SystemTime;

use crate::inbox::store::{
    Change, ClaimRequest, Endpoint, Queue, State, UNHANDLED_NOTE, WorkerRecord,
};
use crate::inbox::{HistoryEntry, Status, StoredEvent};
use crate::store::{from_unix, millis};
use crate::verify::EventKey;

#[derive(Default)]
pub(super) struct Events {
    pub(super) by_number: BTreeMap<i64, Entry>,
    pub(super) keys: HashMap<EventKey, i64>,
    pub(super) endpoints: HashMap<String, Endpoint>,
    pub(super) paused_at: HashMap<String, SystemTime>,
    pub(super) workers: HashMap<String, BTreeMap<i64, WorkerRecord>>,
    /// When the notice of each dead event that has one is due.
    pub(super) dead_notices: BTreeMap<i64, i64>,
    /// The unfinished events of each endpoint.
    unfinished: HashMap<String, BTreeSet<Place>>,
    /// The order key, whether it is parked, due time and number of each event that has its key's
    /// turn or waits for it.
    turns: BTreeSet<(i64, bool, i64, i64)>,
    pub(super) last_number: i64,
}

/// An event's queue, its lane if it can be claimed, its due time and its number.
type Place = (Option<Queue>, String, i64, i64);

pub(super) struct Entry {
    pub(super) event: StoredEvent,
    pub(super) state: State,
    pub(super) received_at: i64,
    pub(super) updated_at: i64,
    pub(super) due_at: Option<i64>,
    pub(super) history: Vec<HistoryEntry>,
}

impl Events {
    pub(super) fn insert(&mut self, event: &StoredEvent, now: i64) -> bool {
        let former = event.former_key.and_then(|key| self.by_number.get(self.keys.get(&key)?));
        if self.keys.contains_key(&event.key)
            || former.is_some_and(|old| old.state.pruned || old.event.body == event.body)
        {
            return false;
        }
        self.last_number += 1;
        self.keys.insert(event.key, self.last_number);
        let entry = Entry {
            event: StoredEvent { former_key: None, ..event.clone() },
            state: State::new(self.last_number, event.order_key, &event.lane),
            received_at: now,
            updated_at: now,
            due_at: None,
            history: Vec::new(),
        };
        self.by_number.insert(self.last_number, entry);
        self.update(self.last_number, |entry| entry.due_at = Some(now));
        self.pass_turn(event.order_key);
        true
    }

    pub(super) fn apply(&mut self, change: &Change, now: i64) -> bool {
        let number = change.state.number;
        let is_stale = |entry: &Entry| entry.state.token != change.expected_token;
        // This store never holds a completion.
        if change.expects_completion || self.by_number.get(&number).is_none_or(is_stale) {
            return false;
        }
        self.dead_notices.remove(&number);
        self.dead_notices.extend(change.notify_in.map(|delay| (number, now + millis(delay))));
        self.update(number, |entry| {
            (entry.state, entry.updated_at) = (change.state.clone(), now);
            let lease_end = entry.due_at.filter(|_| entry.state.status == Status::Processing);
            entry.due_at = change.due_in.map(|delay| now + millis(delay)).or(lease_end);
            entry.history.extend(change.entry.clone().map(|new| HistoryEntry {
                at: from_unix(now),
                attempt: new.attempt,
                status: new.status,
                note: new.note,
            }));
            if entry.state.erased {
                (entry.event.headers, entry.event.body) = Default::default();
                entry.history.iter_mut().for_each(|past| past.note = None);
            }
        });
        change.follow_ups.iter().for_each(|event| _ = self.insert(event, now));
        true
    }

    pub(super) fn is_paused(&self, endpoint: &str) -> bool {
        self.paused_at.contains_key(endpoint)
    }

    /// Makes the key's first parked event ready, unless another has the turn.
    pub(super) fn pass_turn(&mut self, order_key: Option<i64>) {
        let Some(key) = order_key else { return };
        if let Some(&(found, true, _, number)) = self.turns.range((key, false, 0, 0)..).next()
            && found == key
        {
            self.update(number, |entry| entry.state.queue = Some(Queue::Ready));
        }
    }

    /// An endpoint's events in a queue, or with `None` those that are processing. They come in
    /// order of lane, starting at `first_lane`, and then longest due first.
    pub(super) fn queue(
        &self,
        endpoint: &str,
        queue: Option<Queue>,
        first_lane: &str,
    ) -> impl Iterator<Item = &Entry> + use<'_> {
        let start = (queue, first_lane.to_owned(), i64::MIN, 0);
        let places =
            self.unfinished.get(endpoint).map(|all| all.range(start..)).into_iter().flatten();
        let places = places.take_while(move |place| place.0 == queue);
        places.filter_map(|(.., number)| self.by_number.get(number))
    }

    /// What a claim takes.
    pub(super) fn next_in_turn(&self, request: ClaimRequest<'_>) -> Vec<&Entry> {
        let ClaimRequest { endpoint, queue, after_lane, limit, .. } = request;
        let from = |lane: &str| self.queue(endpoint, Some(queue), lane);
        let first = |lane: &str| from(lane).next().map(|entry| &entry.state.lane);
        let after = |lane: &str| first(&format!("{lane}\0"));
        let later = successors(after(after_lane), |lane| after(lane));
        let earlier = successors(first(""), |lane| after(lane))
            .take_while(|lane| lane.as_str() <= after_lane);
        let mut lanes: Vec<&String> =
            later.chain(earlier).filter(|lane| !request.skips_lane(lane)).take(limit).collect();
        let limit = request.get_limit(lanes.iter().copied());
        lanes.truncate(limit);
        let share = limit.checked_div(lanes.len()).unwrap_or_default();
        let mut numbers: Vec<i64> = Vec::new();
        for lane in lanes {
            let [start, end] =
                [i64::MIN, i64::MAX].map(|due_at| (Some(queue), lane.clone(), due_at, 0));
            let places = self.unfinished[endpoint].range(start..end).map(|place| place.3);
            match request.is_newest_first {
                true => numbers.extend(places.rev().take(share)),
                false => numbers.extend(places.take(share)),
            }
        }
        numbers.iter().filter_map(|number| self.by_number.get(number)).collect()
    }

    /// The one place where an unfinished event changes, so that the indexes follow.
    pub(super) fn update(&mut self, number: i64, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.by_number.get_mut(&number) else { return };
        let unfinished = self.unfinished.entry(entry.event.endpoint.clone()).or_default();
        entry.place_in_queue().inspect(|place| _ = unfinished.remove(place));
        entry.place_on_key().inspect(|place| _ = self.turns.remove(place));
        change(entry);
        unfinished.extend(entry.place_in_queue());
        self.turns.extend(entry.place_on_key());
    }
}

impl Entry {
    pub(super) fn is_prunable(&self) -> bool {
        matches!(self.state.status, Status::Processed | Status::Discarded)
    }

    pub(super) fn is_unhandled(&self) -> bool {
        let State { status, note, pruned, .. } = &self.state;
        *status == Status::Processed && note.as_deref() == Some(UNHANDLED_NOTE) && !pruned
    }

    fn place_in_queue(&self) -> Option<Place> {
        let has_lanes = matches!(self.state.queue, Some(Queue::Ready | Queue::Suspect));
        let lane = if has_lanes { self.state.lane.clone() } else { String::new() };
        Some((self.state.queue, lane, self.due_at?, self.state.number))
    }

    fn place_on_key(&self) -> Option<(i64, bool, i64, i64)> {
        let State { order_key, queue, number, .. } = self.state;
        let key = order_key.filter(|_| queue != Some(Queue::Delayed))?;
        Some((key, queue == Some(Queue::Parked), self.due_at?, number))
    }
}
