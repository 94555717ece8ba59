//! Shorthand for the cases of the inbox suite.

use std::time::Duration;

use crate::inbox::lifecycle::{self, Policy, Transition};
use crate::inbox::store::{
    Change, ClaimRequest, Claimed, Completion, Origin, OverdueRequest, Queue, State,
};
use crate::inbox::{Filter, InboxStore, Status, StoredEvent, Summary};
use crate::runtime::random;
use crate::verify::EventKey;

pub(super) const ANSWERS: &str = "the store answers";
pub(super) const LONG: Duration = Duration::from_secs(600);
/// A lease that has lapsed as soon as it is given, so that no case needs to sleep.
pub(super) const LAPSED: Duration = Duration::ZERO;

/// One handle on the store, and the endpoint that a case has to itself.
pub(super) struct Case<'a, S> {
    pub(super) store: &'a S,
    pub(super) endpoint: String,
}

pub(super) fn succeed() -> Transition {
    Transition::Succeed(Completion { note: Some("done".into()), follow_ups: Vec::new() })
}

pub(super) fn snooze(delay: Duration) -> Transition {
    Transition::Snooze { delay, error: "later".into() }
}

pub(super) fn change(state: &State, transition: Transition) -> Change {
    lifecycle::next(state, &transition, &Policy::default(), random()).expect("the state allows it")
}

impl<S: InboxStore> Case<'_, S> {
    pub(super) fn event(&self, id: &str) -> StoredEvent {
        StoredEvent {
            key: EventKey::of(&[Some(&self.endpoint), Some(id)]),
            former_key: None,
            endpoint: self.endpoint.clone(),
            tenant: None,
            provider: "standard".into(),
            id: id.into(),
            business_key: None,
            event_type: None,
            origin: Origin::Delivery,
            lane: String::new(),
            order_key: None,
            signed_at: None,
            headers: String::new(),
            body: "{}".into(),
        }
    }

    pub(super) async fn insert(&self, events: &[StoredEvent]) -> Vec<EventKey> {
        let new = self.store.insert(events, None).await.expect(ANSWERS);
        new.new.into_iter().map(|(key, _)| key).collect()
    }

    pub(super) fn request(&self, limit: usize, lease: Duration) -> ClaimRequest<'_> {
        let (endpoint, queue) = (self.endpoint.as_str(), Queue::Ready);
        ClaimRequest {
            endpoint,
            queue,
            after_lane: "",
            skip_lanes: &[],
            limit,
            background_limit: limit,
            is_newest_first: false,
            largest_body: 1000,
            token: random(),
            lease,
        }
    }

    pub(super) async fn claim(&self, limit: usize, lease: Duration) -> Vec<Claimed> {
        self.store.claim(self.request(limit, lease)).await.expect(ANSWERS)
    }

    pub(super) async fn claim_one(&self, lease: Duration) -> State {
        self.claim(1, lease).await.pop().expect("an event is ready").state
    }

    /// Returns the new state, unless the store refuses it.
    pub(super) async fn apply(&self, state: &State, transition: Transition) -> Option<State> {
        let change = change(state, transition);
        let applied = self.store.apply(std::slice::from_ref(&change)).await.expect(ANSWERS);
        (applied == [state.number]).then_some(change.state)
    }

    pub(super) async fn state(&self, number: i64) -> State {
        self.store.states(&[number]).await.expect(ANSWERS).pop().expect("the event exists")
    }

    /// The ids, sorted.
    pub(super) async fn overdue(&self, tokens: &[i64]) -> Vec<String> {
        let now = self.store.now().await.expect(ANSWERS);
        let request =
            OverdueRequest { endpoint: &self.endpoint, now, skip_lanes: &[], tokens, limit: 10 };
        let found = self.store.overdue(request).await.expect(ANSWERS);
        let mut ids: Vec<String> = found.into_iter().map(|event| event.id).collect();
        ids.sort();
        ids
    }

    pub(super) async fn list(&self, filter: Filter) -> Vec<Summary> {
        let filter = Filter { endpoint: Some(self.endpoint.clone()), ..filter };
        self.store.list(&filter).await.expect(ANSWERS)
    }

    pub(super) async fn find(&self, id: &str) -> Summary {
        let filter = Filter { id: Some(id.into()), ..Filter::default() };
        self.list(filter).await.pop().expect("the event is found by its id")
    }

    pub(super) async fn history(&self, id: &str) -> Vec<(u32, Status, Option<String>)> {
        let detail = self.store.detail(self.find(id).await.number).await.expect(ANSWERS);
        let history = detail.expect("the event exists").history;
        history.into_iter().map(|entry| (entry.attempt, entry.status, entry.note)).collect()
    }
}
