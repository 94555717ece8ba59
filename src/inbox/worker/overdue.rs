//! Acts on the passing of time: wakes retries, and takes back events whose workers have gone.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::dispatch::{PAUSE_AFTER_ERROR, WORKER_STORE_TIMEOUT};
use super::results::Advance;
use super::run::Runner;
use crate::error::StoreError;
use crate::inbox::advance::PendingStep;
use crate::inbox::lifecycle::Transition;
use crate::inbox::store::{EndpointUpdate, Lease, Overdue, OverdueRequest, Queue};
use crate::inbox::{InboxStore, Status};
use crate::runtime::batcher::Batcher;
use crate::runtime::clock::StoreClock;
use crate::runtime::{lock, store_within, within};
use crate::text::loggable;

const LIMIT: usize = 500;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// The attempts of all workers in this process. Their leases can run out while they are alive, if
/// every thread was blocked.
static RUNNING: Mutex<BTreeSet<Lease>> = Mutex::new(BTreeSet::new());

/// While this exists, the process does not treat the attempt's expired lease as a crash.
pub(super) struct Running(Lease);

impl Running {
    pub(super) fn new(lease: Lease) -> Self {
        lock(&RUNNING).insert(lease);
        Self(lease)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        lock(&RUNNING).remove(&self.0);
    }
}

/// Never returns.
pub(super) async fn watch<S: InboxStore>(runner: &Runner<S>) {
    let worker = &runner.worker;
    // Not the attempts' batcher, so that an event that is locked does not hold up their results.
    let steps = Batcher::new(Advance::of(worker));
    let mut watcher = Watcher {
        runner,
        steps,
        clock: None,
        trusted_from: Instant::now(),
        reported_at: Instant::now(),
    };
    loop {
        match watcher.look().await {
            Ok(true) => tokio::task::yield_now().await,
            Ok(false) => _ = within(worker.poll_interval, runner.look_for_overdue.notified()).await,
            Err(error) => {
                let endpoint = &*worker.inbox.config.endpoint;
                tracing::error!(endpoint, %error, "could not look for overdue events");
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

struct Watcher<'a, S: InboxStore> {
    runner: &'a Runner<S>,
    steps: Arc<Batcher<Advance<S>>>,
    clock: Option<StoreClock>,
    /// After the store's clock jumps ahead, live workers need time to renew their leases.
    trusted_from: Instant,
    reported_at: Instant,
}

impl<S: InboxStore> Watcher<'_, S> {
    /// Returns whether more events may be overdue already.
    async fn look(&mut self) -> Result<bool, StoreError> {
        let Runner { worker, lost_claims, .. } = self.runner;
        let (store, endpoint) = (&worker.inbox.store, &*worker.inbox.config.endpoint);
        let now = store_within(WORKER_STORE_TIMEOUT, store.now()).await?;
        if self.clock.get_or_insert(StoreClock::new(now)).update(now) {
            tracing::warn!(endpoint, "the store's clock has jumped ahead; pruning will not follow");
            self.trusted_from = Instant::now() + worker.lease;
        }

        if self.reported_at.elapsed() >= PROGRESS_INTERVAL
            && self.runner.made_progress.swap(false, Ordering::Relaxed)
        {
            self.reported_at = Instant::now();
            let update = store.update_endpoint(endpoint, EndpointUpdate::Progress);
            if let Err(error) = store_within(WORKER_STORE_TIMEOUT, update).await {
                tracing::warn!(endpoint, %error, "could not record the worker's progress");
            }
        }

        let tokens: Vec<i64> = lock(lost_claims).iter().map(|(token, _)| *token).collect();
        let skip_lanes = &self.runner.registry.list_foreign_lanes();
        let request = OverdueRequest { endpoint, now, skip_lanes, tokens: &tokens, limit: LIMIT };
        let found = store_within(WORKER_STORE_TIMEOUT, store.overdue(request)).await?;
        let results = join_all(found.into_iter().map(|event| self.act(event, now, &tokens))).await;
        let changed = results.iter().filter(|result| matches!(result, Ok(true))).count();
        if changed > 0 {
            worker.inbox.config.work.notify_one();
        }
        results.into_iter().try_for_each(|result| result.map(drop))?;

        let remembered = WORKER_STORE_TIMEOUT + worker.lease;
        lock(lost_claims)
            .retain(|(token, at)| !tokens.contains(token) || at.elapsed() < remembered);
        Ok(changed >= LIMIT)
    }

    /// Returns whether there is now something to claim.
    async fn act(&self, event: Overdue, now: SystemTime, lost: &[i64]) -> Result<bool, StoreError> {
        let (Overdue { state, id, event_type, due_at }, worker) = (event, &self.runner.worker);
        let transition = match state.queue {
            Some(Queue::Suspect) => {
                *lock(&self.runner.suspect) = Some(state);
                return Ok(true);
            }
            Some(_) => Transition::Wake,
            None if lock(&RUNNING).contains(&state.lease()) => return Ok(false),
            None if lost.contains(&state.token) => Transition::HandBack,
            None if due_at <= now && Instant::now() < self.trusted_from => return Ok(false),
            None if due_at <= now => Transition::Lapse,
            None => {
                // The clock was set back. The lease starts afresh, in case its worker is alive.
                let renewal = self.runner.leases.renew_once(state.lease());
                return store_within(WORKER_STORE_TIMEOUT, renewal).await.map(|()| false);
            }
        };

        let (is_lapse, attempt) = (matches!(transition, Transition::Lapse), state.attempts);
        let notify_in = Some(self.runner.get_notice_delay());
        let step = PendingStep { notify_in, ..PendingStep::new(state, transition) };
        let Some(change) = self.steps.submit_one(step).await? else {
            return Ok(false);
        };
        if is_lapse {
            let endpoint = &*worker.inbox.config.endpoint;
            let span =
                tracing::info_span!("attempt", endpoint, id = &*loggable(&id), attempt).entered();
            match change.state.status {
                Status::Received => {
                    tracing::warn!("the attempt lost its worker; it will run again")
                }
                _ => self.runner.report(&change, &span, id, event_type),
            }
        }
        if change.state.queue == Some(Queue::Suspect) {
            self.runner.look_for_overdue.notify_one();
        }
        Ok(true)
    }
}
