//! What a worker's handler is given.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_core::Serialize;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::follow_up::{self, FollowUpError, Parent};
use super::lifecycle::Transition;
use super::store::{BeginRequest, Completion, Interruption, State};
use super::{Failure, Inbox, InboxStore, StoredEvent};
use crate::error::StoreError;
use crate::runtime::lock;
use crate::verify::VerifiedWebhook;

/// One run of a handler on an event.
///
/// Through it, the handler gets a database [transaction](Self::transaction) that commits together
/// with the event, and can store [follow-ups](Self::follow_up). The
/// [manual](crate::manual::handlers) has whole examples.
pub struct Attempt<S: InboxStore> {
    state: State,
    webhook: VerifiedWebhook,
    inbox: Inbox<S>,
    lane: String,
    lease: Duration,
    transaction: Option<(S::Transaction, Option<Isolation>)>,
    shared: Arc<Shared<S::Transaction>>,
}

/// A transaction's isolation level, for [`Attempt::transaction_with`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `READ COMMITTED`
    ReadCommitted,
    /// `REPEATABLE READ`
    RepeatableRead,
    /// `SERIALIZABLE`
    Serializable,
}

/// The worker's side of an [`Attempt`]. Dropping it ends the attempt.
pub(super) struct AttemptHandle<T>(Arc<Shared<T>>);

struct Shared<T> {
    status: Mutex<AttemptState<T>>,
    opened: Notify,
    ended: Notify,
}

struct AttemptState<T> {
    is_over: bool,
    is_open: bool,
    /// Whether the last try to open the transaction failed.
    could_not_open: bool,
    /// Whether the handler has asked for its completion's SQL, or has returned `Ok`. Either way,
    /// its follow-ups are fixed.
    is_completing: bool,
    follow_ups: Vec<StoredEvent>,
    waiting_since: Option<Instant>,
    waited: Duration,
    interruption: Option<Interruption>,
    /// The transaction, once the handler has dropped its `Attempt`.
    returned: Option<T>,
}

impl<S: InboxStore> Attempt<S> {
    pub(super) fn new(
        inbox: &Inbox<S>,
        handle: &AttemptHandle<S::Transaction>,
        (state, webhook, lane): (State, VerifiedWebhook, String),
        lease: Duration,
    ) -> Self {
        let (inbox, shared) = (inbox.clone(), Arc::clone(&handle.0));
        Self { state, webhook, inbox, lane, lease, transaction: None, shared }
    }

    /// Which attempt this is, from 1. A replay starts again at 1.
    pub fn number(&self) -> u32 {
        self.state.attempts
    }

    /// Whether an operator has replayed the event. If it was replayed with force, an earlier
    /// attempt's writes may be in the database already.
    pub fn is_replay(&self) -> bool {
        self.state.replayed
    }

    /// A key for calls to other systems, the same for every attempt and replay of this event or
    /// follow-up. It is [`VerifiedWebhook::idempotency_key`].
    pub fn idempotency_key(&self) -> String {
        self.webhook.idempotency_key()
    }

    /// Leaves work to be done after this handler's, such as sending a receipt. It is stored if and
    /// only if this attempt succeeds, in the same commit as the transaction's writes.
    ///
    /// The handler given to [`on_follow_up`](super::Handlers::on_follow_up) under `name` then gets
    /// the payload, with retries of its own. Replaying this event does not repeat it.
    ///
    /// ```
    /// # use tower_webhook::{VerifiedWebhook, inbox::{Attempt, Failure}, store::MemoryStore};
    /// async fn on_paid(_: VerifiedWebhook, attempt: Attempt<MemoryStore>) -> Result<(), Failure> {
    ///     attempt.follow_up("receipt", &"ada@example.com")?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the payload cannot be written as JSON, a limit is passed, or it is too late.
    pub fn follow_up(&self, name: &str, payload: &impl Serialize) -> Result<(), FollowUpError> {
        let json = follow_up::to_json(payload)?;
        let mut status = lock(&self.shared.status);
        if status.is_over || status.is_completing {
            return Err(FollowUpError::TooLate);
        }
        let (endpoint, number) = (self.inbox.endpoint(), self.state.number);
        let parent = Parent { endpoint, number, webhook: &self.webhook };
        let event = parent.follow_up(name, json, &status.follow_ups)?;
        status.follow_ups.push(event);
        Ok(())
    }

    /// One SQL statement that gives exactly-once writes with any driver, such as SeaORM, Diesel or
    /// tokio-postgres. Run it last in a transaction of your own on the store's database, and
    /// commit.
    ///
    /// The statement fails if this attempt is stale, and your writes then roll back. Once it has
    /// committed, the event is processed and its follow-ups are stored, even if the handler then
    /// returns an error. If the handler returns `Ok` without committing it, the attempt fails.
    ///
    /// Use this or [`transaction`](Self::transaction), not both. Afterwards, `transaction` and
    /// [`follow_up`](Self::follow_up) return errors. The [manual](crate::manual::drivers) has an
    /// example for each driver.
    pub fn completion_sql(&self) -> String {
        let mut status = lock(&self.shared.status);
        let mut lease = self.state.lease();
        if status.is_open {
            // The event would count as done, and the other transaction's writes would be lost.
            tracing::error!(
                "`completion_sql` was called after `transaction`, so its statement fails"
            );
            lease.token = !lease.token;
        } else {
            status.is_completing = true;
        }
        let completion = Completion { note: None, follow_ups: status.follow_ups.clone() };
        self.inbox.store.completion_sql(lease, &completion)
    }

    /// A transaction on the store's database, opened on first use.
    ///
    /// If the handler returns `Ok`, the worker commits the transaction together with the record
    /// that the event is done. Otherwise it rolls back. Your writes therefore happen exactly once,
    /// even if the process crashes. Do not run `COMMIT` or `ROLLBACK` yourself: that makes the
    /// event dead. A nested `begin()` makes a savepoint, and is fine.
    ///
    /// Do slow work before the first call. On SQLite the transaction holds the only write lock,
    /// so the attempt fails 2 s after it opens. PostgreSQL ends a transaction that sits idle for a
    /// whole lease. The wait for a connection does not count towards the handler's time limit.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tower_webhook::inbox::{Attempt, Failure};
    /// use tower_webhook::{VerifiedWebhook, store::SqliteStore, testing};
    ///
    /// async fn book(event: VerifiedWebhook, mut attempt: Attempt<SqliteStore>, _: ()) -> Result<(), Failure> {
    ///     let insert = sqlx::query("INSERT INTO bookings VALUES ($1)").bind(event.id());
    ///     insert.execute(attempt.transaction().await?).await?;
    ///     if event.id() == "bad" { Err("this error rolls the insert back")? } else { Ok(()) }
    /// }
    ///
    /// let store = SqliteStore::connect("sqlite::memory:").await?;
    /// sqlx::query("CREATE TABLE bookings (id TEXT)").execute(store.pool()).await?;
    /// for id in ["good", "bad"] {
    ///     testing::run_handler(&store, (), book, testing::event("{}").id(id)).await;
    /// }
    /// let booked: Vec<String> = sqlx::query_scalar("SELECT id FROM bookings").fetch_all(store.pool()).await?;
    /// assert_eq!(booked, ["good"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, which does not count towards `max_attempts`, or if the
    /// handler has already returned.
    pub async fn transaction(&mut self) -> Result<&mut S::Connection, StoreError> {
        self.open(None).await
    }

    /// Like [`transaction`](Self::transaction), at an isolation level of your choice. SQLite's
    /// transactions are always serializable.
    ///
    /// # Errors
    ///
    /// Also if the transaction is already open, and was not opened at this level.
    pub async fn transaction_with(
        &mut self,
        isolation: Isolation,
    ) -> Result<&mut S::Connection, StoreError> {
        if self.transaction.as_ref().is_some_and(|(_, level)| *level != Some(isolation)) {
            return Err(StoreError::new(
                "the transaction is already open; call `transaction_with` before `transaction`",
            ));
        }
        self.open(Some(isolation)).await
    }

    async fn open(
        &mut self,
        isolation: Option<Isolation>,
    ) -> Result<&mut S::Connection, StoreError> {
        let open = self.transaction.take();
        if lock(&self.shared.status).is_over {
            return Err(too_late());
        }
        if lock(&self.shared.status).is_completing {
            return Err(StoreError::new(
                "there is no transaction once `completion_sql` was called",
            ));
        }
        let open = match open {
            Some(open) => open,
            None => {
                let request = BeginRequest {
                    endpoint: self.inbox.endpoint(),
                    number: self.state.number,
                    lane: &self.lane,
                    isolation,
                    lease: self.lease,
                };
                (self.shared.begin(self.inbox.store.begin(request)).await?, isolation)
            }
        };
        Ok(&mut self.transaction.insert(open).0)
    }
}

fn too_late() -> StoreError {
    StoreError::new(
        "the attempt is over, because its handler has returned or was stopped; finish all writes \
         in the handler, and do not move the `Attempt` to a task that outlives it",
    )
}

impl<T> Shared<T> {
    async fn begin(
        &self,
        begin: impl Future<Output = Result<(T, Interruption), StoreError>>,
    ) -> Result<T, StoreError> {
        let result = {
            let _waiting = Waiting::start(self);
            tokio::select! {
                biased;
                () = self.ended.notified() => Err(too_late()),
                result = begin => result,
            }
        };
        let mut status = lock(&self.status);
        status.could_not_open = result.is_err();
        let (transaction, interruption) = result?;
        if status.is_over {
            return Err(too_late());
        }
        (status.is_open, status.interruption) = (true, Some(interruption));
        self.opened.notify_one();
        Ok(transaction)
    }
}

/// Counts the wait for a connection, also if the handler cancels it.
struct Waiting<'a, T>(&'a Shared<T>);

impl<'a, T> Waiting<'a, T> {
    fn start(shared: &'a Shared<T>) -> Self {
        lock(&shared.status).waiting_since = Some(Instant::now());
        Self(shared)
    }
}

impl<T> Drop for Waiting<'_, T> {
    fn drop(&mut self) {
        let mut status = lock(&self.0.status);
        let waited = status.waiting_since.take().map(|since| since.elapsed());
        status.waited += waited.unwrap_or_default();
    }
}

impl<S: InboxStore> Drop for Attempt<S> {
    fn drop(&mut self) {
        let mut status = lock(&self.shared.status);
        if !status.is_over {
            status.returned = self.transaction.take().map(|(transaction, _)| transaction);
        }
    }
}

impl<S: InboxStore> fmt::Debug for Attempt<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("number", &self.number()).finish_non_exhaustive()
    }
}

impl<T> AttemptHandle<T> {
    pub(super) fn new() -> Self {
        let progress = AttemptState {
            is_over: false,
            is_open: false,
            could_not_open: false,
            is_completing: false,
            follow_ups: Vec::new(),
            waiting_since: None,
            waited: Duration::ZERO,
            interruption: None,
            returned: None,
        };
        Self(Arc::new(Shared {
            status: progress.into(),
            opened: Notify::new(),
            ended: Notify::new(),
        }))
    }

    /// The transition for a handler that returned `Ok`. After this, no follow-up can be added.
    pub(super) fn success(&self, note: Option<String>) -> Transition {
        let mut status = lock(&self.0.status);
        match std::mem::replace(&mut status.is_completing, true) {
            true => Transition::Confirm { note, has_follow_ups: !status.follow_ups.is_empty() },
            false => {
                let follow_ups = std::mem::take(&mut status.follow_ups);
                Transition::Succeed(Completion { note, follow_ups })
            }
        }
    }

    /// How long the handler has waited for a connection.
    pub(super) fn waited(&self) -> Duration {
        let status = lock(&self.0.status);
        status.waited + status.waiting_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub(super) fn could_not_open(&self) -> bool {
        lock(&self.0.status).could_not_open
    }

    /// Completes if the handler opens a transaction, and the store then gives up on it.
    pub(super) async fn interrupted(&self) -> Failure {
        loop {
            self.0.opened.notified().await;
            let interruption = lock(&self.0.status).interruption.take();
            if let Some(interruption) = interruption {
                return interruption.await;
            }
        }
    }

    /// Ends the attempt, and returns the transaction if the handler opened one.
    pub(super) fn end(&self) -> Result<Option<T>, Failure> {
        let mut status = lock(&self.0.status);
        status.is_over = true;
        self.0.ended.notify_one();
        match status.returned.take() {
            None if status.is_open => {
                tracing::error!(
                    "another task holds this attempt's transaction, and keeps its locks until it \
                     drops the `Attempt`; on SQLite nothing else can be written meanwhile"
                );
                Err("the handler returned while another task still held its transaction".into())
            }
            returned => Ok(returned),
        }
    }
}

impl<T> Drop for AttemptHandle<T> {
    fn drop(&mut self) {
        lock(&self.0.status).is_over = true;
        self.0.ended.notify_one();
    }
}
