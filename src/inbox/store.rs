//! What the inbox needs of a store.
//!
//! A store holds no rules. The inbox reads an event's [`State`], works out the next one, and asks
//! the store to [apply](StateStore::apply) that [`Change`] if the event's token is still the same.
//!
//! The types that a store reads or builds are exhaustive: a store that ignored a new field would
//! be wrong, and should fail to compile.

use std::error::Error;
use std::ops::{DerefMut, Range};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub use super::endpoint::{Endpoint, EndpointUpdate, Retention, Rules, WorkerRecord};
pub use super::lane::{BACKGROUND_PREFIXES, get_own_lane, is_background};
pub use super::record::{Origin, StoredEvent};
pub use super::state::{Change, Completion, NewEntry, Queue, State};
pub use super::summary::Group;
use super::{Failure, InboxQuery, Isolation};
use crate::error::StoreError;
use crate::verify::EventKey;

/// The note of a processed event for which no worker had a handler.
pub const UNHANDLED_NOTE: &str = "unhandled";

/// Reads and replaces the states of events and endpoints. Both workers and operators use it.
///
/// ```
/// use tower_webhook::inbox::store::StateStore;
/// use tower_webhook::{Inbox, inbox::Status, store::MemoryStore, testing};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = MemoryStore::new();
/// Inbox::new("payments", store.clone()).import([testing::event("{}")]).await?;
/// assert_eq!(store.states(&[1]).await?[0].status, Status::Received);
/// # Ok(()) }
/// ```
///
/// Here and in [`InboxStore`], each method is one atomic step across every process that shares the
/// store, is durable before it returns, and tells time by the store's own clock.
pub trait StateStore: Clone + Send + Sync + 'static {
    /// The states of those events that exist, in any order.
    fn states(
        &self,
        numbers: &[i64],
    ) -> impl Future<Output = Result<Vec<State>, StoreError>> + Send;

    /// Applies each change whose event still has the expected token, and returns the numbers of
    /// those events. No event is in `changes` twice.
    ///
    /// A change also needs [`expects_completion`](Change::expects_completion) to be right, and
    /// removes the completion. Afterwards, each order key involved that has no ready, suspect or
    /// processing event gets its longest due [parked](Queue::Parked) event made ready.
    fn apply(
        &self,
        changes: &[Change],
    ) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send;

    /// Records something about an endpoint.
    fn update_endpoint(
        &self,
        name: &str,
        update: EndpointUpdate,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// The time by the store's clock.
    fn now(&self) -> impl Future<Output = Result<SystemTime, StoreError>> + Send;
}

/// Keeps events until workers have finished them.
///
/// Most programs name this trait only as a bound, so that their code works with any store:
///
/// ```
/// use axum::{Router, routing::post_service};
/// use tower_webhook::{Inbox, WebhookLayer, inbox::InboxStore};
///
/// fn route(store: impl InboxStore, layer: WebhookLayer) -> Router {
///     Router::new().route("/hook", post_service(Inbox::new("payments", store)).route_layer(layer))
/// }
/// ```
///
/// To write a store, start from the source of `MemoryStore`, and check your implementation with
/// `testing::check_inbox_store`, which needs the feature `conformance`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold an inbox",
    note = "an inbox needs a `SqliteStore` or a `PostgresStore`; Redis serves only dedup",
    note = "their `connect` is async and can fail: `SqliteStore::connect(url).await?`"
)]
pub trait InboxStore: InboxQuery {
    /// What a handler runs its queries on.
    type Connection: Send;
    /// An open transaction, which rolls back when dropped.
    type Transaction: DerefMut<Target = Self::Connection> + Send + 'static;

    /// How many calls of [`insert`](Self::insert) are worth running at once.
    const INSERT_CONCURRENCY: usize = 1;

    /// Whether to call [`renew`](Self::renew) from a separate thread and runtime, where handlers
    /// that block cannot delay it. It must then share no connection with the other methods.
    const RENEW_ON_THREAD: bool = false;

    /// Stores the events whose keys are new, each with [`State::new`] and a number that was never
    /// used before, and returns those keys and numbers. `events` may repeat a key; the first
    /// counts. Parked events are then made ready as after [`apply`](StateStore::apply).
    ///
    /// With a `claim`, all events have one endpoint and none has an order key. Unless that endpoint
    /// is paused, the new ones are also [claimed](Self::claim) in the same commit.
    fn insert(
        &self,
        events: &[StoredEvent],
        claim: Option<Claim>,
    ) -> impl Future<Output = Result<Inserted, StoreError>> + Send;

    /// Takes events out of a queue: an equal share from each of the next lanes that have any, and
    /// within a lane the longest due. It may take fewer than it could. Each becomes `Processing`
    /// under the request's token, counts one more attempt, and is due when the lease ends. A paused
    /// endpoint has nothing to claim.
    fn claim(
        &self,
        request: ClaimRequest<'_>,
    ) -> impl Future<Output = Result<Vec<Claimed>, StoreError>> + Send;

    /// If claims are leaving out events in order to stay quick, how long that goes on. The worker
    /// then claims again, even if its last claim was empty.
    fn get_claim_delay(&self, _endpoint: &str) -> Option<Duration> {
        None
    }

    /// Reads a body that a claim left out.
    fn body(&self, number: i64) -> impl Future<Output = Result<Bytes, StoreError>> + Send;

    /// Makes each event that still has its lease's token due after `length`, and returns the
    /// leases that it extended. The token stays the same.
    fn renew(
        &self,
        leases: &[Lease],
        length: Duration,
    ) -> impl Future<Output = Result<Vec<Lease>, StoreError>> + Send;

    /// Stores a worker's record, or sets only its `renewed_at` if it exists. It is called from the
    /// same thread as [`renew`](Self::renew).
    fn renew_worker(
        &self,
        endpoint: &str,
        record: &WorkerRecord,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// The records of an endpoint's workers, including those that have stopped.
    fn list_workers(
        &self,
        endpoint: &str,
    ) -> impl Future<Output = Result<Vec<WorkerRecord>, StoreError>> + Send;

    /// Returns the numbers of up to `limit` dead events whose [notice](Change::notify_in) is due,
    /// and makes each notice due again after `lease`. Their tokens stay the same.
    fn claim_dead_notices(
        &self,
        endpoint: &str,
        lease: Duration,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send;

    /// Removes the notice of an event, if the event still has this token.
    fn remove_dead_notice(
        &self,
        event: Lease,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Finds the events that need a worker's attention before they can be claimed:
    ///
    /// - those that are processing or [delayed](Queue::Delayed), and are either due or were last
    ///   written at a time that is now in the future;
    /// - those that are processing under one of the request's tokens;
    /// - the longest due [suspect](Queue::Suspect) of the first lane that has one, unless the
    ///   endpoint is paused.
    fn overdue(
        &self,
        request: OverdueRequest<'_>,
    ) -> impl Future<Output = Result<Vec<Overdue>, StoreError>> + Send;

    /// Opens a transaction for a handler, and waits for a connection if none is free. The future
    /// that comes with it completes if the store finds that the transaction cannot go on.
    fn begin(
        &self,
        request: BeginRequest<'_>,
    ) -> impl Future<Output = Result<(Self::Transaction, Interruption), StoreError>> + Send;

    /// Commits the handler's writes together with the event's success, or else rolls back. It
    /// fails if the event no longer has the token that `success` expects.
    fn commit(
        &self,
        transaction: Self::Transaction,
        success: &Change,
    ) -> impl Future<Output = Result<Committed, TransactionError>> + Send;

    /// One statement with no parameters that stores `completion`, for a handler to run in a
    /// transaction of its own. It must fail unless the event has the lease's token.
    fn completion_sql(&self, lease: Lease, completion: &Completion) -> String;

    /// Whether `error` says that a transaction lost to a concurrent one, and may succeed if it is
    /// run again at once.
    fn is_conflict(_error: &(dyn Error + 'static)) -> bool {
        false
    }

    /// Interrupts any statement that is still running, and rolls back.
    fn rollback(
        &self,
        transaction: Self::Transaction,
    ) -> impl Future<Output = Result<(), TransactionError>> + Send;

    /// What the store knows of an endpoint, which may be nothing.
    fn endpoint(&self, name: &str) -> impl Future<Output = Result<Endpoint, StoreError>> + Send;

    /// Removes up to `limit` bodies and up to `limit` whole events that are processed or discarded,
    /// and were past their retention at `now`. Returns how many of both it removed. An event that
    /// loses its body gets a new token. It also removes the workers' records that are past their
    /// [lifetime](WorkerRecord::LIFETIME).
    fn prune(
        &self,
        endpoint: &str,
        retention: Retention,
        now: SystemTime,
        limit: usize,
    ) -> impl Future<Output = Result<usize, StoreError>> + Send;
}

/// What to claim.
#[derive(Clone, Copy, Debug)]
pub struct ClaimRequest<'a> {
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: &'a str,
    /// [`Queue::Ready`] or [`Queue::Suspect`].
    pub queue: Queue,
    /// Lanes are taken in the order of their bytes, starting after this one and wrapping around.
    pub after_lane: &'a str,
    /// Ranges of lanes to leave out.
    pub skip_lanes: &'a [Range<String>],
    /// The most events to take.
    pub limit: usize,
    /// Replaces `limit` if one of the next `limit` lanes [is a background lane](is_background).
    pub background_limit: usize,
    /// Whether to take the events of each lane that became due last, and not first.
    pub is_newest_first: bool,
    /// Bodies of more bytes than this are left out.
    pub largest_body: usize,
    /// The new token of all the events. Each request has its own.
    pub token: i64,
    /// How long the events stay leased.
    pub lease: Duration,
}

impl ClaimRequest<'_> {
    /// Whether `lane` is in one of [`skip_lanes`](Self::skip_lanes).
    pub fn skips_lane(&self, lane: &str) -> bool {
        self.skip_lanes.iter().any(|range| (range.start.as_str()..&range.end).contains(&lane))
    }

    /// The limit that applies if the next lanes are `lanes`.
    pub fn get_limit<'l>(&self, lanes: impl IntoIterator<Item = &'l String>) -> usize {
        match lanes.into_iter().any(|lane| is_background(lane)) {
            true => self.background_limit.min(self.limit),
            false => self.limit,
        }
    }
}

/// Claims events as they are inserted.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The token of all the events. Each claim has its own.
    pub token: i64,
    /// How long the events stay leased.
    pub lease: Duration,
}

/// What [`InboxStore::insert`] stored.
#[derive(Clone, Debug)]
pub struct Inserted {
    /// The key and the number of each new event.
    pub new: Vec<(EventKey, i64)>,
    /// Whether the new events were also claimed.
    pub is_claimed: bool,
}

/// An event that was claimed.
#[derive(Clone, Debug)]
pub struct Claimed {
    /// Its state after the claim.
    pub state: State,
    /// The event, with an empty body if that was too large.
    pub event: StoredEvent,
    /// The length of the whole body.
    pub body_len: usize,
}

/// A worker's lease on an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lease {
    /// The event.
    pub number: i64,
    /// The token that it was claimed with.
    pub token: i64,
}

/// What [`InboxStore::overdue`] looks for.
#[derive(Clone, Copy, Debug)]
pub struct OverdueRequest<'a> {
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: &'a str,
    /// The time by which an event must be due.
    pub now: SystemTime,
    /// Ranges of lanes whose suspects to leave out.
    pub skip_lanes: &'a [Range<String>],
    /// The tokens of claims whose answers were lost.
    pub tokens: &'a [i64],
    /// The most events to return of each kind.
    pub limit: usize,
}

/// An event that [`InboxStore::overdue`] found.
#[derive(Clone, Debug)]
pub struct Overdue {
    /// Its state.
    pub state: State,
    /// The provider's id, for the log.
    pub id: String,
    /// The event's type.
    pub event_type: Option<String>,
    /// When its retry is due, or its lease ends.
    pub due_at: SystemTime,
}

/// The transaction that a handler asks for.
#[derive(Clone, Copy, Debug)]
pub struct BeginRequest<'a> {
    /// The endpoint, which is the name given to `Inbox::new`. One endpoint's transactions should
    /// not use up all connections.
    pub endpoint: &'a str,
    /// The event.
    pub number: i64,
    /// The event's lane, or the group of a background lane. One lane's transactions should not use
    /// up all connections either.
    pub lane: &'a str,
    /// The isolation level, or `None` for the database's default.
    pub isolation: Option<Isolation>,
    /// If the worker's process freezes, the store should free its locks after about this long.
    pub lease: Duration,
}

/// Completes with the reason why a handler's transaction cannot go on. The worker then stops the
/// handler.
pub type Interruption = BoxFuture<'static, Failure>;

/// How a commit recorded the event's success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Committed {
    /// It applied the change.
    Change,
    /// It stored a [`Completion`], and the worker applies the change next.
    Completion,
}

/// Why a handler's transaction did not end as the worker asked.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TransactionError {
    /// The handler had ended the transaction itself.
    #[error(
        "the handler ended the worker's transaction itself, with COMMIT, ROLLBACK or a nested \
         `begin()` that was cancelled. Some of its writes may be missing and others committed: \
         check them, and replay the event with force. Return `Ok` to commit and `Err` to roll back"
    )]
    Ended,
    /// A statement had failed, and the database refuses to go on.
    #[error(
        "the handler returned `Ok`, but an earlier statement in its transaction failed, so nothing \
         was committed. Return that error, avoid it with `ON CONFLICT`, or run the statement in a \
         nested `begin()`"
    )]
    Aborted,
    /// The transaction shared a commit, which something else made fail. The event runs again, at
    /// no cost to its attempts.
    #[error("the commit that the transaction shared with others has failed")]
    Undone,
    /// Anything else.
    #[error(transparent)]
    Store(#[from] StoreError),
}
