//! One attempt, from the claim to the recorded result.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::Worker;
use super::conflicts::ConflictCounts;
use super::diagnostics::UnhandledTypes;
use super::dispatch::PAUSE_AFTER_ERROR;
use super::failing_lanes::FailingLanes;
use super::overdue::Running;
use super::registry::Registry;
use super::results::Results;
use super::slots::Slot;
use crate::error::StoreError;
use crate::inbox::advance::PendingStep;
use crate::inbox::attempt::AttemptHandle;
use crate::inbox::lifecycle::Transition;
use crate::inbox::store::{
    self, Change, Claimed, Committed, Origin, Queue, State, TransactionError,
};
use crate::inbox::{Attempt, Failure, InboxStore, Status, StoredEvent};
use crate::runtime::lease::{self, Leases, Renew};
use crate::runtime::shutdown::{Pending, Signal};
use crate::runtime::supervise::Stopped;
use crate::runtime::within;

/// How many bytes of large bodies a worker holds at once.
const BODY_BUDGET: usize = 64 << 20;

/// An event that finds no room in this time goes to the back of the queue, and frees its slot.
const BODY_PATIENCE: Duration = Duration::from_secs(5);

const NO_HANDLER: &str = "no handler takes this follow-up; add one with `on_follow_up`";

type Lease<S> = lease::Lease<S, store::Lease>;

/// What the parts of a running worker share.
pub(super) struct Runner<S: InboxStore> {
    pub(super) worker: Worker<S>,
    pub(super) leases: Arc<Leases<S, store::Lease>>,
    pub(super) registry: Registry<S>,
    pub(super) failing_lanes: FailingLanes,
    results: Results<S>,
    conflict_counts: ConflictCounts,
    unhandled_types: UnhandledTypes,
    body_bytes: Semaphore,
    /// For lanes with nothing else running, while others use up `body_bytes`.
    spare_bytes: Semaphore,
    /// Whether an attempt has ended since the store was last told.
    pub(super) made_progress: AtomicBool,
    pub(super) callbacks: Pending,
    /// The suspect that is next in line.
    pub(super) suspect: Mutex<Option<State>>,
    /// The tokens of claims that got no answer, and when they were made.
    pub(super) lost_claims: Mutex<Vec<(i64, Instant)>>,
    pub(super) look_for_overdue: Notify,
    /// Raised when shutdown begins.
    pub(super) stop: Signal,
    /// Raised when shutdown will wait no longer.
    pub(super) abort: Signal,
}

/// How far an attempt's result has got.
enum Ending {
    Recorded(Change),
    ToRecord(PendingStep),
}

impl<S: InboxStore> Runner<S> {
    pub(super) fn new(worker: Worker<S>) -> Arc<Self> {
        Arc::new(Self {
            leases: Leases::new(worker.inbox.store.clone(), worker.lease),
            registry: Registry::new(&worker),
            failing_lanes: FailingLanes::default(),
            results: Results::new(&worker),
            conflict_counts: ConflictCounts::default(),
            unhandled_types: UnhandledTypes::default(),
            body_bytes: Semaphore::new(BODY_BUDGET),
            spare_bytes: Semaphore::new(BODY_BUDGET),
            made_progress: AtomicBool::new(false),
            callbacks: Pending::default(),
            suspect: Mutex::default(),
            lost_claims: Mutex::default(),
            look_for_overdue: Notify::new(),
            stop: Signal::default(),
            abort: Signal::default(),
            worker,
        })
    }

    /// The lease is renewed from now on, even if handlers that block keep the future from being
    /// polled.
    pub(super) fn attempt(
        self: Arc<Self>,
        claimed: Claimed,
        claimed_at: Instant,
        slot: Slot,
    ) -> impl Future<Output = ()> {
        let Claimed { state, event, .. } = &claimed;
        let running = Running::new(state.lease());
        let span = self.span(&claimed);
        let (id, event_type) = (event.id.clone(), event.event_type.clone());
        let may_start = slot.admission.admits(state) && claimed_at.elapsed() < self.worker.lease;
        let hold = || self.leases.hold(event.key, state.lease(), claimed_at);
        let lease = may_start.then(|| span.in_scope(hold)).flatten();
        let (frees_a_key, is_suspect) =
            (event.order_key.is_some(), slot.admission.is_for_suspect());

        let own_span = span.clone();
        let work = async move {
            let _running = running;
            let change = self.run(claimed, lease, slot).await;
            if let Some(Change { state, due_in, .. }) = &change {
                self.failing_lanes.record_result(state);
                if due_in.is_none() {
                    self.conflict_counts.remove_event(state.number);
                }
            }
            let outcome = match change.as_ref().map(|change| change.state.status) {
                Some(Status::Received) => "handed-back",
                Some(status) => status.as_str(),
                None => "lease-lost",
            };
            own_span.record("outcome", outcome);
            self.worker.inbox.count_attempt(outcome, claimed_at);
            match &change {
                Some(change) => self.report(change, &own_span, id, event_type),
                None => {
                    tracing::warn!("the lease is lost; the event runs again unless it is finished")
                }
            }
            self.made_progress.fetch_or(outcome != "handed-back", Ordering::Relaxed);
            let leaves_work = |change: Change| {
                change.state.queue == Some(Queue::Ready) || !change.follow_ups.is_empty()
            };
            if frees_a_key || change.is_some_and(leaves_work) {
                self.worker.inbox.config.work.notify_one();
            }
            if is_suspect {
                self.look_for_overdue.notify_one();
            }
        };
        work.instrument(span)
    }

    /// Holds the lease until the result is recorded.
    async fn run(&self, claimed: Claimed, lease: Option<Lease<S>>, slot: Slot) -> Option<Change> {
        let state = claimed.state.clone();
        let Some(lease) = lease.filter(|_| !self.stop.is_raised()) else {
            // The cause may last, for example if an earlier attempt at the event is still blocking
            // its thread.
            return self.record(PendingStep::new(state, self.hand_back_later().await)).await;
        };

        let handle = AttemptHandle::new();
        let transition = tokio::select! {
            biased;
            () = self.abort.raised() => Transition::HandBack,
            // Another worker may take the event, or its order key, from now on.
            () = lease.lost() => Transition::HandBack,
            transition = self.handle(claimed, &slot, &handle, &lease) => transition,
            failure = handle.interrupted() => failure.transition(),
        };
        // Freeing the slot lets the next claim overlap the commit. A suspect keeps it so that no
        // other handler can crash the process before the commit, and a conflict so that contention
        // falls.
        let keeps_slot =
            slot.admission.is_for_suspect() || matches!(transition, Transition::Conflict { .. });
        let reservation = self.results.try_reserve(&transition).filter(|_| !keeps_slot);
        let _slot = reservation.is_none().then_some(slot);

        let step = PendingStep::new(state, transition);
        let step = match (handle.end(), &step.transition) {
            (Ok(Some(transaction)), _) => match self.finish(transaction, step).await {
                Ending::Recorded(change) => return Some(change),
                Ending::ToRecord(step) => step,
            },
            (Err(failure), Transition::Succeed(_)) => {
                PendingStep::new(step.state, failure.transition())
            }
            _ => step,
        };
        self.record(step).await
    }

    async fn handle(
        &self,
        mut claimed: Claimed,
        slot: &Slot,
        handle: &AttemptHandle<S::Transaction>,
        lease: &Lease<S>,
    ) -> Transition {
        let Worker { inbox, routes, time_limit, .. } = &self.worker;
        let Some(handler) = routes.find_handler(&claimed.event) else {
            // The boxes keep rare paths out of the size of every attempt's future.
            return Box::pin(self.decide_without_handler(&claimed.event)).await;
        };
        let admission = &slot.admission;
        if admission.is_for_suspect()
            && let Err(error) =
                Box::pin(admission.record_isolation(&inbox.store, &self.leases, &claimed.state))
                    .await
        {
            tracing::error!(%error, "could not record that the attempt runs alone");
            return self.hand_back_later().await;
        }
        let _bytes = match self.read_large_body(&mut claimed, slot.is_first).await {
            Ok(permit) => permit,
            Err(transition) => return transition,
        };

        let Claimed { state, event, .. } = claimed;
        let (number, webhook, lane) = (state.number, event.into_webhook(), slot.get_share_name());
        let attempt =
            Attempt::new(inbox, handle, (state, webhook.clone(), lane.into()), self.worker.lease);
        let handler = handler(webhook, attempt);
        let failure = match lease.supervisor().run(handler, *time_limit, || handle.waited()).await {
            Ok(Ok(note)) => return handle.success(note.0.map(Into::into)),
            Ok(Err(failure)) if handle.could_not_open() => failure.uncounted(),
            Ok(Err(failure)) => failure,
            Err(Stopped::Panicked(message)) => format!("the handler panicked: {message}").into(),
            Err(Stopped::TimedOut) => {
                format!("the handler passed its time limit of {time_limit:?}").into()
            }
        };
        self.classify_failure(&failure, number)
    }

    async fn decide_without_handler(&self, event: &StoredEvent) -> Transition {
        match (self.registry.find_peer_handler(event).await, event.origin) {
            (Ok(Some(handler)), _) => Transition::LeaveTo { handler },
            (Ok(None), Origin::FollowUp { .. }) => Failure::from(NO_HANDLER).transition(),
            (Ok(None), _) => {
                let event_type = event.event_type.as_deref().unwrap_or_default();
                self.unhandled_types.warn_once(event_type, &self.registry.own_record.patterns);
                Transition::Unhandled
            }
            (Err(error), _) => {
                tracing::error!(%error, "could not read the other workers' handlers");
                self.hand_back_later().await
            }
        }
    }

    fn classify_failure(&self, failure: &Failure, number: i64) -> Transition {
        let is_conflict = failure.is_caused_by(S::is_conflict);
        match is_conflict.then(|| self.conflict_counts.add_conflict(number)).flatten() {
            Some(delay) => Transition::Conflict { delay },
            None => failure.transition(),
        }
    }

    /// Pauses first, or the event would be claimed again at once.
    async fn hand_back_later(&self) -> Transition {
        self.stop.interrupts(sleep(PAUSE_AFTER_ERROR)).await;
        Transition::HandBack
    }

    /// Waits for room in the budget, and then reads a body that the claim left out.
    async fn read_large_body(
        &self,
        claimed: &mut Claimed,
        is_first: bool,
    ) -> Result<Option<SemaphorePermit<'_>>, Transition> {
        if claimed.event.body.len() == claimed.body_len {
            return Ok(None);
        }
        let bytes = claimed.body_len.min(BODY_BUDGET) as u32;
        let room = async {
            tokio::select! {
                biased;
                room = self.body_bytes.acquire_many(bytes) => room,
                room = self.spare_bytes.acquire_many(bytes), if is_first => room,
            }
        };
        let permit = within(BODY_PATIENCE, room).await.ok_or(Transition::HandBack)?.ok();
        let body = self.worker.inbox.store.body(claimed.state.number).await;
        claimed.event.body = body.map_err(|error| Failure::from(error).uncounted().transition())?;
        // The length differs only if we lost the event, and it was then pruned or erased.
        if claimed.event.body.len() == claimed.body_len {
            Ok(permit)
        } else {
            Err(Transition::HandBack)
        }
    }

    /// Commits the handler's transaction if the step is a success, and otherwise rolls it back.
    async fn finish(&self, transaction: S::Transaction, step: PendingStep) -> Ending {
        let Worker { inbox, policy, .. } = &self.worker;
        let success = step.change(policy).filter(|change| change.state.status == Status::Processed);
        let error = match success {
            Some(success) => match inbox.store.commit(transaction, &success).await {
                Ok(Committed::Change) => return Ending::Recorded(success),
                Ok(Committed::Completion) => {
                    if success.follow_ups.is_empty() && success.state.order_key.is_none() {
                        self.results.wait_for_next_round().await;
                    }
                    return Ending::ToRecord(step.into_committed());
                }
                Err(error) => error,
            },
            None => match inbox.store.rollback(transaction).await {
                Err(error @ (TransactionError::Ended | TransactionError::Undone)) => error,
                _ => return Ending::ToRecord(step),
            },
        };
        // If only the answer to the commit was lost, the lifecycle finds the completion.
        let transition = match error {
            TransactionError::Ended => Transition::EndedTransaction { error: error.to_string() },
            TransactionError::Undone => Transition::HandBack,
            error => self.classify_failure(&error.into(), step.state.number),
        };
        Ending::ToRecord(PendingStep { transition, ..step })
    }

    async fn record(&self, step: PendingStep) -> Option<Change> {
        if let Transition::Conflict { delay } = step.transition {
            sleep(delay).await;
        }
        let step = PendingStep { notify_in: Some(self.get_notice_delay()), ..step };
        self.results.record(step, &self.abort).await
    }
}

impl<S: InboxStore> Renew<store::Lease> for S {
    const ON_THREAD: bool = S::RENEW_ON_THREAD;

    async fn renew(
        &self,
        leases: &[store::Lease],
        length: Duration,
    ) -> Result<Vec<bool>, StoreError> {
        let ours: HashSet<store::Lease> =
            InboxStore::renew(self, leases, length).await?.into_iter().collect();
        Ok(leases.iter().map(|lease| ours.contains(lease)).collect())
    }
}
