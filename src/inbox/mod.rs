//! Stores each event before it answers, and runs your handler afterwards.
//!
//! ```text
//! received → processing → processed | failed (will retry) | dead
//! ```
//!
//! An [`Inbox`] commits each event before it answers, and [`Worker`]s run your handler afterwards.
//! [`InboxQuery`] finds, replays and erases events. You need the module [`store`] only if you write
//! a store. The manual has a [tutorial](crate::manual::stripe) and a page about
//! [handlers](crate::manual::handlers).

mod accept;
mod admin;
mod advance;
mod attempt;
mod bulk;
mod cause;
mod endpoint;
mod export;
mod filter;
mod follow_up;
mod handlers;
mod health;
mod import;
mod intake;
pub(crate) mod lane;
pub(crate) mod lifecycle;
mod measure;
mod record;
mod result;
mod state;
mod status;
pub mod store;
mod summary;
mod timeline;
mod worker;

use std::fmt;
use std::sync::Arc;

use http::HeaderName;
use tokio::sync::Notify;

use self::accept::{Inserts, RecordedRules};
pub use self::admin::InboxQuery;
pub use self::attempt::{Attempt, Isolation};
#[cfg(feature = "dashboard")]
pub(crate) use self::bulk::start_time;
pub use self::bulk::{Action, Bulk, Progress, Skip};
pub use self::cause::{DeadCause, cause_of};
pub use self::filter::{Filter, Page};
pub use self::follow_up::FollowUpError;
pub use self::handlers::Handlers;
pub use self::import::{Import, ImportError};
use self::intake::{IntakeOptions, SharedOptions};
pub use self::result::{Failure, Note, Permanent, RetryAfter};
pub use self::status::{Status, UnknownStatus};
pub use self::store::{InboxStore, StoredEvent};
pub use self::summary::{Detail, HistoryEntry, Stats, Summary};
pub use self::timeline::Step;
use self::worker::Handover;
pub use self::worker::{DeadEvent, Worker};
use crate::runtime::batcher::Batcher;
use crate::runtime::shutdown::Pending;
use crate::verify::{KeyFn, VerifiedWebhook};

/// A tower service that commits each verified event to a store, and only then answers 200. It goes
/// behind a [`WebhookLayer`](crate::WebhookLayer), and is the source of [workers](Self::worker).
///
/// A repeat is acknowledged and not stored again. A batch is split, and its events are committed
/// together. If the store is down, overloaded or silent for 4.5 s, the answer is 503.
///
/// A setter also applies to the clones that were made earlier, such as the one in a route. Called
/// on a clone, it applies only to that clone and to its later clones.
///
/// ```
/// use axum::{Router, routing::post_service};
/// use tower_webhook::inbox::{Attempt, Failure};
/// use tower_webhook::{Inbox, Provider, Secrets, VerifiedWebhook, WebhookLayer};
/// use tower_webhook::{store::MemoryStore, testing::Signer};
/// # use tower::ServiceExt;
///
/// #[derive(serde::Deserialize)]
/// struct Payment { amount: u64 }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let secrets = Secrets::new(Provider::standard(), [Secrets::generate()?])?;
/// // In production, a `SqliteStore` or a `PostgresStore`.
/// let inbox = Inbox::new("payments", MemoryStore::new());
/// let route = post_service(inbox.clone()).route_layer(WebhookLayer::new(secrets.clone()));
/// let app: Router = Router::new().route("/hook", route);
///
/// let (amounts, mut seen) = tokio::sync::mpsc::unbounded_channel();
/// let worker = inbox.worker(move |payment: VerifiedWebhook<Payment>, _| {
///     let amounts = amounts.clone();
///     async move { Ok(amounts.send(payment.amount)?) }
/// });
/// tokio::spawn(worker.run(async { tokio::signal::ctrl_c().await.ok(); }));
///
/// let request = Signer::new(&secrets).sign("/hook", r#"{"amount":1200}"#)?;
/// assert_eq!(app.oneshot(request).await?.status(), 200);
/// assert_eq!(seen.recv().await, Some(1200));
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Inbox<S: InboxStore> {
    store: S,
    inserts: Arc<Batcher<Inserts<S>>>,
    options: SharedOptions,
    config: Arc<Config>,
}

struct Config {
    endpoint: Arc<str>,
    recorded_rules: RecordedRules,
    /// Wakes a worker in this process.
    work: Arc<Notify>,
    handover: Arc<Handover>,
    accepting: Pending,
    #[cfg(feature = "metrics")]
    gauges: measure::Gauges,
}

impl<S: InboxStore> Inbox<S> {
    /// `endpoint` scopes keys and workers, so that inboxes can share a store. It is stored with
    /// each event: a worker takes only those with its own inbox's name.
    pub fn new(endpoint: &str, store: S) -> Self {
        let config = Config {
            endpoint: endpoint.into(),
            recorded_rules: RecordedRules::default(),
            work: Arc::default(),
            handover: Arc::default(),
            accepting: Pending::default(),
            #[cfg(feature = "metrics")]
            gauges: measure::Gauges::default(),
        };
        let (work, handover) = (Arc::clone(&config.work), Arc::clone(&config.handover));
        let inserts = Batcher::new(Inserts { store: store.clone(), work, handover });
        let options = IntakeOptions { endpoint: endpoint.into(), ..IntakeOptions::default() };
        Self { inserts, options: SharedOptions::new(options), config: Arc::new(config), store }
    }

    /// Identifies events by a key of your own. If your function returns `None` or blank text, the
    /// provider's id is used.
    pub fn key(
        self,
        key: impl Fn(&VerifiedWebhook) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.set(|options| options.key = Some(KeyFn::new(key)))
    }

    /// Events for which `key` gives the same value, an order's id say, run one at a time across
    /// all processes. The key is read on arrival, so set it where events are accepted.
    ///
    /// This prevents races, not disorder: an event that waits for a retry lets the next one pass,
    /// and providers send out of order anyway. Compare versions in the handler.
    pub fn one_at_a_time(
        self,
        key: impl Fn(&VerifiedWebhook) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.set(|options| options.order_key = Some(KeyFn::new(key)))
    }

    /// Puts each event in the lane that `lane` names. Workers take from lanes in turn, so a flood
    /// or a hang in one does not hold up the others. Where it gives `None`, and by default, an
    /// event's lane is its tenant. The lane is read on arrival, so set it where events are
    /// accepted.
    pub fn lane(
        self,
        lane: impl Fn(&VerifiedWebhook) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.set(|options| options.lane = Some(KeyFn::new(lane)))
    }

    /// Stores what `context` gives as each event's `traceparent` header, for
    /// [`Worker::make_span_with`] to read. It is called in the delivery's span.
    pub fn trace_context(
        self,
        context: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.set(|options| options.trace_context = Some(Arc::new(context)))
    }

    /// Also stores this header. By default only the provider's own are stored, except the
    /// signature, since others may carry credentials.
    pub fn keep_header(self, name: HeaderName) -> Self {
        self.set(|options| options.headers.push(name))
    }

    /// Waits until no request is being stored by this inbox or a clone of it.
    ///
    /// A server's graceful shutdown waits only for open connections, so it misses a request whose
    /// sender has hung up, and some of those senders never retry. [`Worker::run`] calls this before
    /// it returns. In a process that runs no worker, call it after the server has stopped.
    pub async fn finished(&self) {
        self.config.accepting.finished().await;
    }

    pub(crate) fn store(&self) -> &S {
        &self.store
    }

    pub(crate) fn endpoint(&self) -> &str {
        &self.config.endpoint
    }

    fn set(mut self, change: impl FnOnce(&mut IntakeOptions)) -> Self {
        self.options.update(change);
        self
    }
}

impl<S: InboxStore> fmt::Debug for Inbox<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("endpoint", &self.config.endpoint).finish_non_exhaustive()
    }
}
