//! Records the results of attempts, and bounds how many can wait for the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};

use super::Worker;
use super::dispatch::PAUSE_AFTER_ERROR;
use crate::error::StoreError;
use crate::inbox::advance::{PendingStep, advance};
use crate::inbox::lifecycle::{Policy, Transition};
use crate::inbox::store::{Change, Completion};
use crate::inbox::{InboxStore, StoredEvent};
use crate::runtime::batcher::{Batcher, Commit};
use crate::runtime::shutdown::Signal;

/// The total weight of the results that may wait for the store without holding their slots. A
/// result weighs 1, and each of its follow-ups weighs 1 for every started `BYTES_PER_UNIT`.
const MAX_PENDING_WEIGHT: usize = 512;
const BYTES_PER_UNIT: usize = 16 << 10;

const ROUND: Duration = Duration::from_millis(20);

pub(super) struct Results<S: InboxStore> {
    batcher: Arc<Batcher<Advance<S>>>,
    pending_weight: Semaphore,
    started_at: Instant,
    /// How long to retry. After one lease the event runs again anyway.
    timeout: Duration,
}

impl<S: InboxStore> Results<S> {
    pub(super) fn new(worker: &Worker<S>) -> Self {
        Self {
            batcher: Batcher::new(Advance::of(worker)),
            pending_weight: Semaphore::new(MAX_PENDING_WEIGHT),
            started_at: Instant::now(),
            timeout: worker.lease,
        }
    }

    /// Without this permit an attempt keeps its slot until its result is recorded, so that the
    /// worker claims no faster than the store records.
    pub(super) fn try_reserve(&self, transition: &Transition) -> Option<SemaphorePermit<'_>> {
        let follow_ups: &[StoredEvent] = match transition {
            Transition::Succeed(Completion { follow_ups, .. }) => follow_ups,
            // The follow-ups are in the store, and their size is unknown until they are read.
            Transition::Confirm { has_follow_ups: true, .. } => return None,
            _ => &[],
        };
        let units = follow_ups.iter().map(|event| 1 + event.body.len() / BYTES_PER_UNIT);
        self.pending_weight.try_acquire_many((1 + units.sum::<usize>()).try_into().ok()?).ok()
    }

    /// Waits for the next multiple of `ROUND`, so that many events' states are updated in one
    /// statement. Use it only if the handler's writes have committed and nothing waits for the state.
    pub(super) async fn wait_for_next_round(&self) {
        let into_round = self.started_at.elapsed().as_micros() % ROUND.as_micros();
        sleep(ROUND - Duration::from_micros(into_round as u64)).await;
    }

    /// Returns `None` if the step no longer applies, or could not be recorded in time.
    pub(super) async fn record(&self, step: PendingStep, abort: &Signal) -> Option<Change> {
        let deadline = Instant::now() + self.timeout;
        loop {
            match self.batcher.submit_one(step.clone()).await {
                Ok(change) => return change,
                Err(error) => tracing::error!(%error, "could not record the attempt's result"),
            }
            if Instant::now() >= deadline || abort.is_raised() {
                return None;
            }
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}

/// Lets the steps that wait at the same moment share a commit.
pub(super) struct Advance<S>(S, Policy);

impl<S: InboxStore> Advance<S> {
    pub(super) fn of(worker: &Worker<S>) -> Self {
        Self(worker.inbox.store.clone(), worker.policy)
    }
}

impl<S: InboxStore> Commit for Advance<S> {
    type Item = PendingStep;
    type Output = Option<Change>;

    const CONCURRENCY: usize = 1;

    async fn commit(&self, steps: &[PendingStep]) -> Result<Vec<Option<Change>>, StoreError> {
        advance(&self.0, steps, &self.1).await
    }
}
