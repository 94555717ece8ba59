//! Applies an operator's action to events: to those that are named, or to all that match a filter.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use super::admin::for_each_group;
use super::advance::{PendingStep, advance};
use super::lifecycle::{self, Policy, Transition};
use super::store::{Change, Group, StateStore};
use super::{Filter, InboxQuery, Status, Summary};
use crate::error::StoreError;

/// These keep each commit short, because on SQLite a commit holds up intake.
const CHANGES_PER_COMMIT: usize = 500;
const ERASURES_PER_COMMIT: usize = 100;

/// What an operator can do to an event. Each is also a method of [`InboxQuery`], which explains it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// [`InboxQuery::replay`]
    Replay,
    /// [`InboxQuery::replay_repeating_effects`]
    ReplayRepeatingEffects,
    /// [`InboxQuery::discard`]
    Discard,
    /// [`InboxQuery::erase`]
    Erase,
}

/// Why an [`Action`] does not apply to an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Skip {
    /// The action does not apply to events with this status.
    #[error("it is {0}")]
    Status(Status),
    /// The event's body is gone, so it cannot run.
    #[error("its body has been pruned")]
    Pruned,
    /// The event has been erased.
    #[error("it has been erased")]
    Erased,
    /// Only [`Action::ReplayRepeatingEffects`] replays this event.
    #[error("it has already succeeded, or may have, so a replay would repeat its effects")]
    NeedsForce,
    /// A worker or another operator changed the event after it was read.
    #[error("it changed in the meantime")]
    Changed,
}

impl Action {
    /// Checks whether the action applies to `event`, in the state in which it was read.
    ///
    /// # Errors
    ///
    /// If it does not.
    pub fn check(self, event: &Summary) -> Result<(), Skip> {
        self.check_group(&event.into())
    }

    /// Narrows a filter to the events that matched it at the time `started`.
    ///
    /// An erasure must not miss an event just because a worker has touched it. It therefore leaves
    /// out changed events only if a change can have made them match.
    pub(crate) fn bounded(self, mut filter: Filter, started: SystemTime) -> Filter {
        let earliest = |given: Option<SystemTime>| given.into_iter().chain([started]).min();
        if self == Self::Erase && filter.status.is_none() && filter.cause.is_none() {
            filter.until = earliest(filter.until);
        } else {
            filter.unchanged_since = earliest(filter.unchanged_since);
        }
        filter
    }

    pub(crate) fn check_group(self, group: &Group) -> Result<(), Skip> {
        lifecycle::allows(self, group.status, group.pruned, group.erased, group.needs_force)
    }
}

/// Applies an [`Action`] to every event that matches a filter, one batch at a time and oldest
/// first.
///
/// Each batch is committed by itself, so you can stop between any two and nothing is half done. It
/// changes only events that matched the filter when you first called [`preview`](Self::preview) or
/// [`next_batch`](Self::next_batch).
///
/// ```
/// use tower_webhook::inbox::{Action, Bulk, Filter, Status};
///
/// # #[tokio::main] async fn main() -> Result<(), tower_webhook::store::StoreError> {
/// # let store = tower_webhook::store::MemoryStore::new();
/// let dead = Filter { status: Some(Status::Dead), ..Filter::default() };
/// let mut bulk = Bulk::new(Action::Replay, dead);
/// let total = bulk.preview(&store).await?.changed; // Ask the operator to confirm this number.
/// while bulk.next_batch(&store).await?.is_some() {
///     println!("{} of {total}", bulk.progress().changed);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Bulk {
    action: Action,
    /// The filter for the next batch, or `None` after the last.
    pub(crate) next: Option<Filter>,
    has_started: bool,
    is_dry_run: bool,
    /// Whether the action is irreversible and the filter is empty, without the caller's consent.
    is_unrestricted: bool,
    progress: Progress,
    /// The follow-ups that were erased with their parents, and may also match the filter later.
    follow_ups: HashSet<i64>,
}

/// How many events a [`Bulk`] has changed, or would change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The events that the action applies to.
    pub changed: u64,
    /// The events that match the filter, but that the action does not apply to.
    pub skipped: u64,
    /// Why one of those was skipped. It is [`Skip::NeedsForce`] if that holds for any of them.
    pub reason: Option<Skip>,
}

impl Bulk {
    /// Changes nothing until you call [`next_batch`](Self::next_batch). The filter's `limit` is
    /// ignored.
    ///
    /// An erasure or a forced replay cannot be undone, so its batches fail if the filter is empty.
    /// Use [`all_events`](Self::all_events) if that is what you mean.
    pub fn new(action: Action, filter: Filter) -> Self {
        let after = filter.after.or(Some(0));
        Self {
            action,
            is_unrestricted: matches!(action, Action::Erase | Action::ReplayRepeatingEffects)
                && filter.is_empty(),
            next: Some(Filter { after, limit: CHANGES_PER_COMMIT, ..filter }),
            has_started: false,
            is_dry_run: false,
            progress: Progress::default(),
            follow_ups: HashSet::new(),
        }
    }

    /// Applies `action` to every event of every endpoint in the store.
    pub fn all_events(action: Action) -> Self {
        Self { is_unrestricted: false, ..Self::new(action, Filter::default()) }
    }

    /// Makes each batch return the events that it would change, and change nothing.
    pub fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }

    /// Counts the events that the action applies to, without the follow-ups of those to be erased.
    /// The batches will change no other events than these.
    ///
    /// # Errors
    ///
    /// If the store fails, or the filter is [empty](Self::new).
    pub async fn preview(&mut self, store: &impl InboxQuery) -> Result<Progress, StoreError> {
        self.start(store).await?;
        let mut expected = Progress::default();
        let Some(filter) = &self.next else { return Ok(expected) };
        let add = |group: Group| expected.add(group.count, self.action.check_group(&group));
        for_each_group(store, filter, add).await?;
        Ok(expected)
    }

    async fn start(&mut self, store: &impl InboxQuery) -> Result<(), StoreError> {
        if self.is_unrestricted {
            return Err(StoreError::new(format!(
                "the filter for {:?} is empty and matches every event; set a field of the filter, \
                 or use `Bulk::all_events`",
                self.action
            )));
        }
        if !self.has_started {
            let now = start_time(store).await?;
            self.next = self.next.take().map(|filter| self.action.bounded(filter, now));
            self.has_started = true;
        }
        Ok(())
    }

    /// Changes the next events, and returns them as they were before. A batch may be empty. It
    /// returns `None` when no events are left.
    ///
    /// # Errors
    ///
    /// If the filter is [empty](Self::new), or the store fails. It is safe to call this again.
    pub async fn next_batch(
        &mut self,
        store: &impl InboxQuery,
    ) -> Result<Option<Vec<Summary>>, StoreError> {
        self.start(store).await?;
        let Some(filter) = &self.next else { return Ok(None) };
        let page = store.page(filter).await?;
        let changed = self.apply(store, page.items).await?;
        self.next = page.next;
        Ok(Some(changed))
    }

    /// Changes events that you found yourself, in place of a batch, and returns them with any
    /// follow-ups that were erased. An event that has changed since you read it is skipped, except
    /// that it is still erased.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn apply(
        &mut self,
        store: &impl InboxQuery,
        mut events: Vec<Summary>,
    ) -> Result<Vec<Summary>, StoreError> {
        let mut progress = self.progress;
        events.retain(|event| !self.follow_ups.contains(&event.number));
        events.retain(|event| match self.action.check(event) {
            Ok(()) => true,
            skip => {
                progress.add(1, skip);
                false
            }
        });
        let numbers: Vec<i64> = events.iter().map(|event| event.number).collect();

        if self.action == Action::Erase {
            let mut follow_ups = match self.is_dry_run {
                true => unerased_follow_ups(store, &numbers).await?,
                false => erase(store, &numbers).await?.1,
            };
            follow_ups.retain(|event| {
                !numbers.contains(&event.number) && self.follow_ups.insert(event.number)
            });
            events.extend(follow_ups);
        } else if !self.is_dry_run {
            let changed = apply_if_unchanged(store, &events, self.action).await?;
            events.retain(|event| changed.contains(&event.number));
            progress.add((numbers.len() - events.len()) as u64, Err(Skip::Changed));
        }
        progress.add(events.len() as u64, Ok(()));
        self.progress = progress;
        Ok(events)
    }

    /// What the batches have done so far.
    pub fn progress(&self) -> Progress {
        self.progress
    }
}

impl Progress {
    fn add(&mut self, count: u64, result: Result<(), Skip>) {
        match result {
            Ok(()) => self.changed += count,
            Err(_) if count == 0 => {}
            Err(skip) => {
                self.skipped += count;
                self.reason = self.reason.filter(|_| skip != Skip::NeedsForce).or(Some(skip));
            }
        }
    }
}

/// A time that is later than every change so far, and no later than any change to come.
pub(crate) async fn start_time(store: &impl StateStore) -> Result<SystemTime, StoreError> {
    // Stores keep whole milliseconds.
    tokio::time::sleep(Duration::from_millis(2)).await;
    store.now().await
}

/// Applies the action to each event that allows it now, and returns the numbers of those.
pub(super) async fn apply(
    store: &impl StateStore,
    numbers: &[i64],
    action: Action,
) -> Result<Vec<i64>, StoreError> {
    let numbers = Vec::from_iter(numbers.iter().copied().collect::<BTreeSet<i64>>());
    let mut changed = Vec::new();
    for numbers in numbers.chunks(CHANGES_PER_COMMIT) {
        let states = store.states(numbers).await?.into_iter();
        let steps: Vec<PendingStep> =
            states.map(|s| PendingStep::new(s, Transition::Operator(action))).collect();
        let made = advance(store, &steps, &Policy::default()).await?.into_iter().flatten();
        changed.extend(made.map(|change| change.state.number));
    }
    changed.sort_unstable();
    Ok(changed)
}

/// Applies the action to each event that still has the token that it was read with.
async fn apply_if_unchanged(
    store: &impl StateStore,
    events: &[Summary],
    action: Action,
) -> Result<HashSet<i64>, StoreError> {
    let mut changed = HashSet::new();
    for events in events.chunks(CHANGES_PER_COMMIT) {
        let tokens: HashMap<i64, i64> = events.iter().map(|e| (e.number, e.token)).collect();
        let mut states = store.states(&Vec::from_iter(tokens.keys().copied())).await?;
        states.retain(|state| tokens.get(&state.number) == Some(&state.token));
        // In order of number, so that two batches cannot deadlock.
        states.sort_unstable_by_key(|state| state.number);
        let steps =
            states.into_iter().map(|state| PendingStep::new(state, Transition::Operator(action)));
        let changes: Vec<Change> = steps.filter_map(|s| s.change(&Policy::default())).collect();
        if !changes.is_empty() {
            changed.extend(store.apply(&changes).await?);
        }
    }
    Ok(changed)
}

/// Returns the numbers of all the events that it erased, and the follow-ups among them.
///
/// Follow-ups go first, because a search by text would not find an erased parent again after an
/// interruption. A handler can store follow-ups until its event is erased, hence the loop.
pub(super) async fn erase(
    store: &impl InboxQuery,
    numbers: &[i64],
) -> Result<(Vec<i64>, Vec<Summary>), StoreError> {
    let (mut erased, mut follow_ups) = (Vec::new(), Vec::new());
    loop {
        let found = unerased_follow_ups(store, numbers).await?;
        let mut remaining: Vec<i64> = found.iter().map(|event| event.number).collect();
        for numbers in numbers.chunks(CHANGES_PER_COMMIT) {
            let states = store.states(numbers).await?.into_iter();
            remaining.extend(states.filter(|state| !state.erased).map(|state| state.number));
        }
        if remaining.is_empty() {
            erased.sort_unstable();
            return Ok((erased, follow_ups));
        }
        // A follow-up has a higher number than its parent.
        remaining.sort_unstable();
        for numbers in remaining.rchunks(ERASURES_PER_COMMIT) {
            erased.extend(apply(store, numbers, Action::Erase).await?);
        }
        follow_ups.extend(found);
    }
}

/// The follow-ups of these events, their follow-ups, and so on.
async fn unerased_follow_ups(
    store: &impl InboxQuery,
    numbers: &[i64],
) -> Result<Vec<Summary>, StoreError> {
    let (mut all, mut parents) = (Vec::new(), numbers.to_vec());
    while !parents.is_empty() {
        let some = parents.split_off(parents.len().saturating_sub(CHANGES_PER_COMMIT));
        let children = store.follow_ups(&some).await?;
        parents.extend(children.iter().map(|event| event.number));
        all.extend(children.into_iter().filter(|event| !event.erased));
    }
    Ok(all)
}
