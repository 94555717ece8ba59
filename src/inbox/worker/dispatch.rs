//! Claims events for free slots, until shutdown.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep};

use super::handover::{Handed, Offer};
use super::registry::RENEW_INTERVAL;
use super::run::Runner;
use super::slots::{ClaimLimits, Lanes};
use super::suspects::Admission;
use super::{Worker, diagnostics, overdue, retention};
use crate::error::StoreError;
use crate::inbox::store::{ClaimRequest, Claimed, Queue};
use crate::inbox::{InboxStore, lane};
use crate::runtime::{STORE_DEADLINE, lock, random, store_within, within};

/// How long the worker waits for the store before it tries again.
pub(super) const WORKER_STORE_TIMEOUT: Duration = Duration::from_secs(15);
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

const GATHER_LIMIT: Duration = Duration::from_millis(10);
const SPARE_SLOTS: usize = 4;
/// How long to wait for an ordinary slot before using a spare one. If slots are freed more often
/// than this, lanes already get their turns soon enough.
const SPARE_PATIENCE: Duration = Duration::from_millis(50);
const AFTER_ALL_LANES: &str = "\u{10ffff}";
const CLAIM_LIMIT: usize = 256;
/// Larger bodies are read one by one, so that a claim stays small and quick.
pub(super) const LARGEST_CLAIMED_BODY: usize = 128 << 10;

pub(super) async fn run<S: InboxStore>(worker: Worker<S>, shutdown: impl Future<Output = ()>) {
    let runner = Runner::new(worker);
    let (lanes, (sender, handed)) = (Lanes::new(runner.worker.concurrency), unbounded_channel());
    let work = async {
        let rules = runner.worker.inbox.options.load().get_rules();
        if let Some(renewals) =
            runner.stop.interrupts(Box::pin(runner.registry.register(rules))).await
        {
            let dispatcher = Dispatcher::new(&runner, Arc::clone(&lanes), sender);
            let upkeep = async {
                runner.stop.interrupts(Box::pin(run_upkeep(&runner))).await;
                drop(renewals);
            };
            tokio::join!(dispatcher.dispatch(), start_handed(&runner, &lanes, handed), upkeep);
        }
        runner.callbacks.finished().await;
        // The program most likely exits next, which would drop a delivery whose sender has hung up.
        within(STORE_DEADLINE, runner.worker.inbox.finished()).await;
    };

    let deadlines = async {
        shutdown.await;
        runner.stop.raise();
        sleep(runner.worker.grace).await;
        runner.abort.raise();
        // What cannot be handed back in this time waits for its lease to run out instead.
        sleep(STORE_DEADLINE).await;
    };
    tokio::select! {
        biased;
        () = deadlines => {}
        () = work => {}
    }
}

/// The worker's periodic tasks. It never returns.
async fn run_upkeep<S: InboxStore>(runner: &Runner<S>) {
    let endpoint = runner.worker.inbox.endpoint();
    let expire_peers = async {
        loop {
            sleep(RENEW_INTERVAL).await;
            if let Err(error) =
                store_within(WORKER_STORE_TIMEOUT, runner.registry.expire_peers()).await
            {
                tracing::warn!(endpoint, %error, "could not read the other workers' records");
            }
        }
    };
    let deliver_notices = async {
        loop {
            if let Err(error) = runner.deliver_due_notices().await {
                tracing::warn!(endpoint, %error, "could not look for pending `on_dead` calls");
            }
            sleep(RENEW_INTERVAL).await;
        }
    };
    tokio::join!(
        Box::pin(overdue::watch(runner)),
        Box::pin(retention::apply(runner)),
        Box::pin(diagnostics::check_endpoint(&runner.worker)),
        Box::pin(expire_peers),
        Box::pin(deliver_notices),
    );
}

/// Runs the events that intake has claimed for this worker, until it can claim no more.
async fn start_handed<S: InboxStore>(
    runner: &Arc<Runner<S>>,
    lanes: &Arc<Lanes>,
    mut handed: UnboundedReceiver<Handed>,
) {
    let mut attempts = JoinSet::new();
    while let Some(next) = handed.recv().await {
        match next {
            Handed::Events { events, claimed_at, room } => {
                room.start(runner, lanes, &mut attempts, events, claimed_at);
            }
            Handed::Lost { token, claimed_at } => {
                lock(&runner.lost_claims).push((token, claimed_at))
            }
        }
    }
    while attempts.join_next().await.is_some() {}
}

struct Dispatcher<S: InboxStore> {
    runner: Arc<Runner<S>>,
    slots: Arc<Semaphore>,
    offer: Offer,
    /// For lanes with nothing running, while others hold all the slots.
    spare_slots: Arc<Semaphore>,
    lanes: Arc<Lanes>,
    /// The lane whose turn came last.
    last_lane: String,
    attempts: JoinSet<()>,
    /// Shrinks when claims fail, since they may be too large for the link to the store.
    claim_limit: usize,
}

/// The slots that one claim may fill.
pub(super) struct Capacity {
    pub(super) slots: OwnedSemaphorePermit,
    pub(super) is_spare: bool,
    pub(super) admission: Admission,
}

impl Capacity {
    fn start<S: InboxStore>(
        mut self,
        runner: &Arc<Runner<S>>,
        lanes: &Arc<Lanes>,
        attempts: &mut JoinSet<()>,
        events: Vec<Claimed>,
        claimed_at: Instant,
    ) {
        while attempts.try_join_next().is_some() {}
        let admission = Arc::new(self.admission);
        for claimed in events {
            let slot = lanes.enter(&claimed, self.slots.split(1), &admission);
            attempts.spawn(Arc::clone(runner).attempt(claimed, claimed_at, slot));
        }
    }
}

impl<S: InboxStore> Dispatcher<S> {
    fn new(runner: &Arc<Runner<S>>, lanes: Arc<Lanes>, worker: UnboundedSender<Handed>) -> Self {
        let concurrency = runner.worker.concurrency;
        let spare = if concurrency > 1 { SPARE_SLOTS.min(concurrency) } else { 0 };
        let slots = Arc::new(Semaphore::new(concurrency));
        Self {
            runner: Arc::clone(runner),
            offer: Offer { slots: Arc::clone(&slots), lease: runner.worker.lease, worker },
            slots,
            spare_slots: Arc::new(Semaphore::new(spare)),
            lanes,
            last_lane: String::new(),
            attempts: JoinSet::new(),
            claim_limit: CLAIM_LIMIT,
        }
    }

    /// Shutdown lets a claim finish, since its events would otherwise wait out a lease.
    async fn dispatch(mut self) {
        let runner = Arc::clone(&self.runner);
        let Runner { worker, stop, .. } = &*runner;
        let (config, mut patience) = (&worker.inbox.config, SPARE_PATIENCE);
        while let Some(room) = stop.interrupts(self.room(patience)).await {
            let Some(room) = room else { continue };
            worker.inbox.sample_backlog();
            let is_spare = room.is_spare;
            // While all ordinary slots stay busy, do not repeat the wait before each event.
            patience = if is_spare { Duration::ZERO } else { SPARE_PATIENCE };
            let (handover, withdrawals) = (&config.handover, config.handover.withdrawals());
            let limits = self.lanes.get_claim_limits(is_spare);
            let is_capped = !is_spare && !limits.skip_lanes.is_empty();
            let pause = self.claim(room, limits).await;
            match &pause {
                Ok(pause) if !pause.is_zero() && !is_spare => {
                    handover.offer(&self.offer, withdrawals)
                }
                _ => handover.withdraw(),
            }
            match pause {
                Ok(Duration::ZERO) => {}
                Ok(pause) => {
                    _ = stop.interrupts(self.wait_for_work(is_spare, is_capped, pause)).await
                }
                Err(error) => {
                    let endpoint = &*config.endpoint;
                    tracing::error!(endpoint, %error, "could not claim events");
                    stop.interrupts(sleep(PAUSE_AFTER_ERROR)).await;
                }
            }
        }
        config.handover.withdraw();
        while self.attempts.join_next().await.is_some() {}
    }

    /// Waits until there may be more to claim. A handler that ends frees a slot, and maybe a lane.
    /// `is_capped` says that the last claim left out a group that was at its limit.
    async fn wait_for_work(&mut self, is_full: bool, is_capped: bool, longest: Duration) {
        let worker = &self.runner.worker;
        tokio::select! {
            _ = within(longest, worker.inbox.config.work.notified()) => {}
            Some(_) = self.attempts.join_next(), if is_full => {}
            _ = self.slots.acquire(), if is_full => {}
            () = self.lanes.wait_for_background_slots(GATHER_LIMIT), if is_capped => {}
        }
    }

    /// Waits until more handlers may start. After `patience`, a spare slot will do.
    async fn room(&self, patience: Duration) -> Option<Capacity> {
        let spare = async {
            if !patience.is_zero() {
                sleep(patience).await;
            }
            Arc::clone(&self.spare_slots).acquire_owned().await
        };
        let mut slots = tokio::select! {
            biased;
            slot = Arc::clone(&self.slots).acquire_owned() => slot.ok()?,
            slot = spare => {
                let (slots, admission) = (slot.ok()?, Admission::wait(None).await);
                return Some(Capacity { slots, is_spare: true, admission });
            }
        };
        // Yield, so that quick handlers can finish and one claim can fill all their slots.
        yield_now().await;
        // Handlers that queue for a lock finish one by one, and a claim after each would double the
        // number of commits. So wait briefly until a quarter of the slots are free.
        let quarter = (self.runner.worker.concurrency / 4).min(CLAIM_LIMIT);
        within(GATHER_LIMIT, self.slots.acquire_many(quarter.saturating_sub(1) as u32)).await;
        let more = self.slots.available_permits().min(CLAIM_LIMIT - 1);
        // Intake may take some of them first.
        if let Ok(more) = Arc::clone(&self.slots).try_acquire_many_owned(more as u32) {
            slots.merge(more);
        }

        let suspect = lock(&self.runner.suspect).take();
        Some(Capacity {
            slots,
            is_spare: false,
            admission: Admission::wait(suspect.as_ref()).await,
        })
    }

    /// Returns how long the next claim can wait, unless it is woken.
    async fn claim(&mut self, room: Capacity, limits: ClaimLimits) -> Result<Duration, StoreError> {
        let Capacity { slots, is_spare, admission } = &room;
        let Runner { worker, lost_claims, registry, failing_lanes, .. } = &*self.runner;
        let is_suspect = admission.is_for_suspect();
        let mut skip_lanes = registry.list_foreign_lanes();
        // Suspects run one at a time, so they need no cap.
        skip_lanes.extend(limits.skip_lanes.into_iter().filter(|_| !is_suspect));
        let failing_lane =
            (!is_suspect && !is_spare).then(|| failing_lanes.choose_lane()).flatten();
        if let Some(Range { start, end }) = failing_lane.as_deref().map(lane::to_exact_range) {
            skip_lanes = vec![String::new()..start, end..AFTER_ALL_LANES.to_owned()];
        }
        let request = ClaimRequest {
            endpoint: &worker.inbox.config.endpoint,
            queue: if is_suspect { Queue::Suspect } else { Queue::Ready },
            after_lane: if is_suspect { AFTER_ALL_LANES } else { &self.last_lane },
            skip_lanes: &skip_lanes,
            background_limit: limits.background_limit,
            is_newest_first: failing_lane.is_some(),
            limit: if is_suspect { 1 } else { slots.num_permits().min(self.claim_limit) },
            largest_body: LARGEST_CLAIMED_BODY,
            token: random(),
            lease: worker.lease,
        };
        let (limit, claimed_at) = (request.limit.min(request.background_limit), Instant::now());
        let events = store_within(WORKER_STORE_TIMEOUT, worker.inbox.store.claim(request)).await;
        self.claim_limit = match &events {
            Ok(_) => (self.claim_limit + 1).min(CLAIM_LIMIT),
            Err(_) => request.limit.div_ceil(4),
        };
        // A claim that failed may still have committed. Remember its token, to hand its events
        // back.
        let events = events.inspect_err(|_| lock(lost_claims).push((request.token, claimed_at)))?;

        if failing_lane.is_some() {
            room.start(&self.runner, &self.lanes, &mut self.attempts, events, claimed_at);
            return Ok(Duration::ZERO);
        }

        // Find the lane that the claim reached last. It started after `last_lane` and wrapped
        // around, so lanes that sort at or before `last_lane` came later than the others.
        let lanes = events.iter().map(|claimed| &claimed.state.lane);
        if let Some(lane) = lanes.max_by_key(|lane| (**lane <= self.last_lane, *lane)) {
            self.last_lane.clone_from(lane);
        }
        // If the claim covered several lanes, each got only its share, so more may be waiting.
        let is_shared = events.iter().any(|claimed| claimed.state.lane != self.last_lane);
        let pause = match events.len() {
            taken if taken >= limit || is_shared || is_suspect => Duration::ZERO,
            0 => {
                let delay = worker.inbox.store.get_claim_delay(worker.inbox.endpoint());
                delay.unwrap_or(Duration::MAX).min(worker.poll_interval)
            }
            // The queue is most likely empty now, and another claim would only delay these
            // handlers.
            _ => GATHER_LIMIT.min(worker.poll_interval),
        };
        room.start(&self.runner, &self.lanes, &mut self.attempts, events, claimed_at);
        Ok(pause)
    }
}
