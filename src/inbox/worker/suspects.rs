//! Finds out which event crashes the process, so that the events beside it do not end dead.
//!
//! A crash takes every inbox in the process with it, so the locks here are process-wide.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, Semaphore, SemaphorePermit};
use tokio::time::sleep;

use super::dispatch::PAUSE_AFTER_ERROR;
use crate::error::StoreError;
use crate::inbox::store::{Change, Lease, State};
use crate::inbox::{InboxStore, lifecycle};
use crate::runtime::lease::Leases;
use crate::runtime::{STORE_DEADLINE, bounded, lock, store_within, within};

/// Suspects run one at a time, beside the ordinary events.
static SUSPECT: Semaphore = Semaphore::const_new(1);

/// Every attempt holds this for reading, except one that runs alone, which holds it for writing.
static ATTEMPTS: RwLock<()> = RwLock::const_new(());

const FIRST_ISOLATION_TIMEOUT: Duration = Duration::from_secs(15);

/// The right to start handlers. It is kept until they end.
pub(super) struct Admission {
    suspect: Option<SemaphorePermit<'static>>,
    /// `None` for a suspect that was to run alone, even if other handlers did not end in time.
    shared: Option<RwLockReadGuard<'static, ()>>,
    exclusive: Mutex<Option<RwLockWriteGuard<'static, ()>>>,
}

/// How long a suspect that must run alone delays other attempts, both before it starts and after.
/// A handler that hangs must not stop the whole process, so it starts short. It doubles after each
/// crash that proved nothing, so that in the end it covers any handler's time limit.
fn get_isolation_timeout(state: &State) -> Option<Duration> {
    let factor = 2_u32.saturating_pow(lifecycle::count_failed_isolations(state)?);
    Some(bounded(FIRST_ISOLATION_TIMEOUT.saturating_mul(factor)))
}

impl Admission {
    /// Waits until handlers may start. The admission is for `suspect` if no other suspect is
    /// running, and otherwise it is for ordinary events.
    pub(super) async fn wait(suspect: Option<&State>) -> Self {
        let permit = suspect.and_then(|_| SUSPECT.try_acquire().ok());
        let suspect = suspect.filter(|_| permit.is_some());
        let (shared, exclusive) = match suspect.and_then(get_isolation_timeout) {
            Some(timeout) => (None, within(timeout, ATTEMPTS.write()).await),
            None => (Some(ATTEMPTS.read().await), None),
        };
        Self { suspect: permit, shared, exclusive: Mutex::new(exclusive) }
    }

    /// Admits ordinary events, unless a suspect is to run alone.
    pub(super) fn now() -> Option<Self> {
        let shared = Some(ATTEMPTS.try_read().ok()?);
        Some(Self { suspect: None, shared, exclusive: Mutex::default() })
    }

    /// A claim may take another suspect than the one that was expected.
    pub(super) fn admits(&self, state: &State) -> bool {
        self.shared.is_none() == lifecycle::count_failed_isolations(state).is_some()
    }

    pub(super) fn is_for_suspect(&self) -> bool {
        self.suspect.is_some()
    }

    /// If the attempt is alone in the process, records that in the store. Other attempts may start
    /// after the timeout, once the store has recorded that this one is no longer alone.
    pub(super) async fn record_isolation<S: InboxStore>(
        self: &Arc<Self>,
        store: &S,
        leases: &Arc<Leases<S, Lease>>,
        state: &State,
    ) -> Result<(), StoreError> {
        let Some(timeout) =
            get_isolation_timeout(state).filter(|_| lock(&self.exclusive).is_some())
        else {
            return Ok(());
        };
        let [start, end] = [true, false].map(|flag| lifecycle::set_isolated(state, flag));
        apply_between_renewals(store, leases, &start).await?;

        let (store, leases, admission) = (store.clone(), Arc::clone(leases), Arc::downgrade(self));
        tokio::spawn(async move {
            sleep(timeout).await;
            while admission.strong_count() > 0
                && apply_between_renewals(&store, &leases, &end).await.is_err()
            {
                sleep(PAUSE_AFTER_ERROR).await;
            }
            if let Some(admission) = admission.upgrade() {
                lock(&admission.exclusive).take();
            }
        });
        Ok(())
    }
}

/// A renewal that finds the event's row locked would count the lease as lost.
async fn apply_between_renewals<S: InboxStore>(
    store: &S,
    leases: &Leases<S, Lease>,
    change: &Change,
) -> Result<(), StoreError> {
    let _guard = leases.renewal.lock().await;
    store_within(STORE_DEADLINE, store.apply(std::slice::from_ref(change))).await.map(drop)
}

/// Here and not with the API's tests, because it takes the process-wide locks.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::inbox::{Attempt, Failure, Filter, InboxQuery, Status};
    use crate::store::MemoryStore;
    use crate::{Inbox, VerifiedWebhook, testing};

    /// Restarts a worker after each crash, while an event that crashes it arrives every 10 s. Returns
    /// the final status of an event that takes `duration`, and then crashes it too if `is_poison`.
    async fn run_beside_crashes(duration: Duration, is_poison: bool) -> Status {
        let store = MemoryStore::new();
        let inbox = Inbox::new("test", store.clone());
        inbox.import([testing::event("{}").id("long")]).await.unwrap();
        let send_poison = async {
            for _ in 0..200 {
                inbox.import([testing::event("{}")]).await.unwrap();
                sleep(Duration::from_secs(10)).await;
                let filter = Filter { id: Some("long".into()), ..Filter::default() };
                let status = store.list(&filter).await.unwrap()[0].status;
                if matches!(status, Status::Processed | Status::Dead) {
                    return status;
                }
            }
            panic!("the event never finished");
        };
        let restart_worker = async {
            loop {
                let crash = Arc::new(tokio::sync::Notify::new());
                let handler = move |event: VerifiedWebhook,
                                    _: Attempt<_>,
                                    crash: Arc<tokio::sync::Notify>| async move {
                    let is_long = event.id() == "long";
                    sleep(if is_long { duration } else { Duration::from_millis(200) }).await;
                    if is_poison || !is_long {
                        crash.notify_one();
                        std::future::pending::<()>().await;
                    }
                    Ok::<_, Failure>(())
                };
                let worker = inbox.handlers(crash.clone()).on("*", handler).worker();
                tokio::select! {
                    () = worker.run(std::future::pending()) => {}
                    () = crash.notified() => {}
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::select! {
            status = send_poison => status,
            status = restart_worker => status,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_crash_in_isolation_makes_a_long_handler_dead() {
        let duration = Duration::from_secs(25);
        assert_eq!(run_beside_crashes(duration, false).await, Status::Processed);
        assert_eq!(run_beside_crashes(duration, true).await, Status::Dead);
    }
}
