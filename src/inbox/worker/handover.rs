//! Lets intake store new events as already claimed, while a worker in this process has caught up.
//! That saves a commit, and reading the events back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::dispatch::{Capacity, LARGEST_CLAIMED_BODY};
use super::suspects::Admission;
use crate::inbox::lifecycle;
use crate::inbox::store::{Claim, Claimed, State, StoredEvent};
use crate::runtime::{lock, random};
use crate::verify::EventKey;

/// Shared by an inbox and its workers.
#[derive(Default)]
pub(in crate::inbox) struct Handover(Mutex<Offers>);

#[derive(Default)]
struct Offers {
    offer: Option<Offer>,
    withdrawals: u64,
}

/// A worker's offer to run new events.
#[derive(Clone)]
pub(super) struct Offer {
    pub(super) slots: Arc<Semaphore>,
    pub(super) lease: Duration,
    pub(super) worker: UnboundedSender<Handed>,
}

/// The slots that are kept for one commit's events. Dropping it tells the worker what became of
/// them.
pub(in crate::inbox) struct Reservation {
    pub(in crate::inbox) claim: Claim,
    claimed_at: Instant,
    room: Option<Capacity>,
    events: Option<Vec<Claimed>>,
    worker: UnboundedSender<Handed>,
}

pub(super) enum Handed {
    Events {
        events: Vec<Claimed>,
        claimed_at: Instant,
        room: Capacity,
    },
    /// The commit got no answer, and may have taken effect.
    Lost {
        token: i64,
        claimed_at: Instant,
    },
}

impl Handover {
    /// Read this before a claim, and give it to [`offer`](Self::offer) afterwards.
    pub(super) fn withdrawals(&self) -> u64 {
        lock(&self.0).withdrawals
    }

    /// Does nothing if events were queued since `withdrawals` was read, because they come first.
    pub(super) fn offer(&self, offer: &Offer, withdrawals: u64) {
        let mut offers = lock(&self.0);
        if offers.withdrawals == withdrawals {
            offers.offer = Some(offer.clone());
        }
    }

    pub(in crate::inbox) fn withdraw(&self) {
        let mut offers = lock(&self.0);
        *offers = Offers { offer: None, withdrawals: offers.withdrawals + 1 };
    }

    /// Succeeds if a worker can start all of `events` at once.
    pub(in crate::inbox) fn reserve(&self, events: &[StoredEvent]) -> Option<Reservation> {
        let Offer { slots, lease, worker } = lock(&self.0).offer.clone()?;
        let must_queue = |event: &StoredEvent| {
            event.order_key.is_some() || event.body.len() > LARGEST_CLAIMED_BODY
        };
        if worker.is_closed() || events.iter().any(must_queue) {
            return None;
        }
        let slots = slots.try_acquire_many_owned(events.len().try_into().ok()?).ok()?;
        let room = Some(Capacity { slots, is_spare: false, admission: Admission::now()? });
        let claim = Claim { token: random(), lease };
        Some(Reservation { claim, claimed_at: Instant::now(), room, events: None, worker })
    }
}

impl Reservation {
    /// `new` has the key and the number of each of `events` that was stored.
    pub(in crate::inbox) fn hand_over(mut self, events: &[StoredEvent], new: &[(EventKey, i64)]) {
        let mut numbers: HashMap<EventKey, i64> = new.iter().copied().collect();
        let claimed = events.iter().filter_map(|event| {
            let new = State::new(numbers.remove(&event.key)?, None, &event.lane);
            let state = lifecycle::claim(&new, self.claim.token, self.claim.lease).state;
            Some(Claimed { state, event: event.clone(), body_len: event.body.len() })
        });
        self.events = Some(claimed.collect());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (token, claimed_at) = (self.claim.token, self.claimed_at);
        let handed = match self.events.take().zip(self.room.take()) {
            Some((events, room)) => Handed::Events { events, claimed_at, room },
            None => Handed::Lost { token, claimed_at },
        };
        self.worker.send(handed).ok();
    }
}
