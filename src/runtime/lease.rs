//! Renews the leases of all running handlers together.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::instrument::WithSubscriber;

use super::lock;
use super::supervise::Supervisor;
use crate::error::StoreError;
use crate::verify::EventKey;

pub(crate) const DEFAULT: Duration = Duration::from_secs(30);

/// A shorter lease would spend its life being renewed.
pub(crate) fn length(wanted: Duration) -> Duration {
    super::bounded(wanted).max(Duration::from_millis(30))
}

/// A task is not enough, because one handler that blocks its thread can stall the timers of a
/// whole runtime. This is `None` if the system refused the thread.
static THREAD: LazyLock<Option<Handle>> = LazyLock::new(|| {
    let start = || -> std::io::Result<Handle> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("webhook-leases".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(handle)
    };
    start().inspect_err(|error| tracing::error!(%error, "could not start the lease thread")).ok()
});

/// The runtime of the lease thread if `is_on_thread`, and otherwise the current one.
pub(crate) fn get_runtime(is_on_thread: bool) -> Handle {
    is_on_thread.then(|| THREAD.clone()).flatten().unwrap_or_else(Handle::current)
}

/// Extends leases in a store. A `Claim` is what the store needs to find one.
pub(crate) trait Renew<Claim>: Send + Sync + 'static {
    /// Whether [`renew`](Self::renew) may be called from the lease thread.
    const ON_THREAD: bool;

    /// Says for each claim whether it is still ours.
    fn renew(
        &self,
        claims: &[Claim],
        length: Duration,
    ) -> impl Future<Output = Result<Vec<bool>, StoreError>> + Send;
}

/// The leases of one worker or one dedup layer. A task renews them for as long as there are any.
pub(crate) struct Leases<R, Claim> {
    store: R,
    length: Duration,
    table: Mutex<Table<Claim>>,
    /// Locked while a renewal is on its way to the store.
    pub(crate) renewal: tokio::sync::Mutex<()>,
}

struct Table<Claim> {
    held: HashMap<EventKey, Held<Claim>>,
    renewer: Option<AbortHandle>,
}

struct Held<Claim> {
    claim: Claim,
    /// When the store was last asked with success. It is `None` once the lease is lost.
    renewed: Option<Instant>,
    is_renewing: bool,
    shared: Arc<Shared>,
}

struct Shared {
    supervisor: Supervisor,
    lost: Notify,
}

/// Is renewed until it is dropped.
pub(crate) struct Lease<R, Claim> {
    leases: Arc<Leases<R, Claim>>,
    key: EventKey,
    shared: Arc<Shared>,
}

impl<R: Renew<Claim>, Claim: Copy + Send + Sync + 'static> Leases<R, Claim> {
    pub(crate) fn new(store: R, length: Duration) -> Arc<Self> {
        let table = Mutex::new(Table { held: HashMap::new(), renewer: None });
        Arc::new(Self { store, length, table, renewal: tokio::sync::Mutex::new(()) })
    }

    /// Starts to renew a claim. `taken` is from before the store was asked for it, so that we give
    /// up no later than the store does. Returns `None` if the event's handler is running already.
    pub(crate) fn hold(
        self: &Arc<Self>,
        key: EventKey,
        claim: Claim,
        taken: Instant,
    ) -> Option<Lease<R, Claim>> {
        let supervisor = Supervisor::new(self.length);
        let shared = Arc::new(Shared { supervisor, lost: Notify::new() });
        let mut table = lock(&self.table);
        let Entry::Vacant(entry) = table.held.entry(key) else { return None };
        let renewed = Some(taken);
        entry.insert(Held { claim, renewed, is_renewing: false, shared: Arc::clone(&shared) });

        if table.renewer.as_ref().is_none_or(AbortHandle::is_finished) {
            let task = Arc::clone(self).renew_while_held().with_current_subscriber();
            table.renewer = Some(get_runtime(R::ON_THREAD).spawn(task).abort_handle());
        }
        Some(Lease { leases: Arc::clone(self), key, shared })
    }

    /// Renews a claim that is not held here.
    pub(crate) async fn renew_once(self: &Arc<Self>, claim: Claim) -> Result<(), StoreError> {
        let leases = Arc::clone(self);
        let renewal = async move { leases.store.renew(&[claim], leases.length).await };
        get_runtime(R::ON_THREAD).spawn(renewal).await.map_err(StoreError::new)?.map(drop)
    }

    async fn renew_while_held(self: Arc<Self>) {
        let tick = (self.length / 15).min(Duration::from_secs(2));
        loop {
            sleep(tick).await;
            let _renewal = self.renewal.lock().await;
            let asked = Instant::now();
            let (mut keys, mut claims, mut oldest) = (Vec::new(), Vec::new(), asked);
            let running: Vec<Arc<Shared>> = {
                let mut table = lock(&self.table);
                if table.held.is_empty() {
                    table.renewer = None;
                    return;
                }
                for (key, held) in &mut table.held {
                    if let Some(renewed) = held.renewed.filter(|at| *at + self.length / 3 <= asked)
                    {
                        held.is_renewing = true;
                        oldest = oldest.min(renewed);
                        keys.push(*key);
                        claims.push(held.claim);
                    }
                }
                table.held.values().map(|held| Arc::clone(&held.shared)).collect()
            };
            running.iter().for_each(|shared| shared.supervisor.warn_if_blocked());
            if claims.is_empty() {
                continue;
            }

            // After a freeze the leases have run out, but they are ours unless someone took them.
            let expiry = oldest + self.length;
            let deadline = if expiry > asked { expiry } else { asked + self.length / 3 };
            let answer = timeout_at(deadline, self.store.renew(&claims, self.length)).await;
            let answer = answer.unwrap_or_else(|_| Err(StoreError::new("no answer in time")));
            let ours = answer.inspect_err(|error| tracing::warn!(%error, "could not renew leases"));
            self.note_answer(&keys, &ours.unwrap_or_default(), asked, Instant::now() + tick);
        }
    }

    /// A lease with no answer is given up if it would run out before `next_try`.
    fn note_answer(&self, keys: &[EventKey], ours: &[bool], asked: Instant, next_try: Instant) {
        let mut table = lock(&self.table);
        for (index, key) in keys.iter().enumerate() {
            let Some(held) = table.held.get_mut(key).filter(|held| held.is_renewing) else {
                continue;
            };
            held.is_renewing = false;
            held.renewed = match ours.get(index) {
                Some(is_ours) => is_ours.then_some(asked),
                None => held.renewed.filter(|at| *at + self.length > next_try),
            };
            if held.renewed.is_none() {
                held.shared.lost.notify_one();
            }
        }
    }
}

impl<R, Claim> Lease<R, Claim> {
    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.shared.supervisor
    }

    /// Completes when another process may have taken the event.
    pub(crate) async fn lost(&self) {
        self.shared.lost.notified().await;
    }

    /// Also waits for a renewal that is on its way, which could otherwise undo our next write.
    pub(crate) async fn end(self) {
        let leases = Arc::clone(&self.leases);
        let is_renewing = lock(&leases.table).held.get_mut(&self.key).is_some_and(|held| {
            held.renewed = None;
            held.is_renewing
        });
        drop(self);
        if is_renewing {
            drop(leases.renewal.lock().await);
        }
    }
}

impl<R, Claim> Drop for Lease<R, Claim> {
    fn drop(&mut self) {
        lock(&self.leases.table).held.remove(&self.key);
    }
}
