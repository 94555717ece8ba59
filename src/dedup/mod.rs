//! Runs the handler once for each event, while the sender waits.

mod service;
mod store;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

pub use self::service::Dedup;
pub use self::store::{DedupStore, Mark, Marked};
use crate::runtime::lease::{self, Leases};
use crate::runtime::shutdown::Pending;
use crate::runtime::{STORE_DEADLINE, bounded, within};
use crate::verify::{KeyFn, VerifiedWebhook};

/// Keeps repeated deliveries from the handler. It goes after [`WebhookLayer`](crate::WebhookLayer).
///
/// | The event is | Answer |
/// |---|---|
/// | new | the handler's. A 2xx marks it done; anything else leaves it for the sender's retry |
/// | being handled | 503 with `Retry-After`, since that attempt may yet fail |
/// | done | 200 `{"received":true,"duplicate":true}` |
/// | unknown, the store being down | 503 |
///
/// The handler runs on a task of its own, so a sender that hangs up does not cancel it. A layer
/// that sets a task-local for the handler must therefore come after this one.
///
/// If the process dies in the handler, a retry
/// runs it again once the lease is over; for effects that must happen exactly once, use the
/// [`Inbox`](crate::Inbox) and its transaction.
///
/// ```
/// use axum::{Router, http::StatusCode, routing::post};
/// use tower::ServiceExt;
/// use tower_webhook::{DedupLayer, Provider, Secrets, WebhookLayer};
/// use tower_webhook::{store::MemoryStore, testing::Signer};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let secrets = Secrets::new(Provider::standard(), [Secrets::generate()?])?;
/// let layers = (WebhookLayer::new(secrets.clone()), DedupLayer::new("orders", MemoryStore::new()));
/// let handler = post(|| async { StatusCode::CREATED });
/// let app: Router = Router::new().route("/hook", handler.route_layer(layers));
///
/// let request = Signer::new(&secrets).sign("/hook", "{}")?;
/// assert_eq!(app.clone().oneshot(request.clone()).await?.status(), 201);
/// assert_eq!(app.oneshot(request).await?.status(), 200); // the handler did not run
/// # Ok(()) }
/// ```
#[must_use]
pub struct DedupLayer<Store> {
    store: Arc<Store>,
    leases: Arc<Leases<Arc<Store>, Mark>>,
    config: Arc<Config>,
}

#[derive(Clone)]
struct Config {
    endpoint: Arc<str>,
    key: Option<KeyFn>,
    lease: Duration,
    time_limit: Duration,
    retention: Duration,
    running: Pending,
    /// The successes that the store failed to record, and that are being retried.
    unrecorded: Pending,
}

impl<Store: DedupStore> DedupLayer<Store> {
    /// `endpoint` scopes the keys, so that endpoints can share a store. Under a new name, events
    /// that were already handled count as new.
    pub fn new(endpoint: &str, store: Store) -> Self {
        let config = Config {
            endpoint: endpoint.into(),
            key: None,
            lease: lease::DEFAULT,
            time_limit: Duration::from_secs(5 * 60),
            retention: Duration::from_secs(31 * 24 * 3600),
            running: Pending::default(),
            unrecorded: Pending::default(),
        };
        let store = Arc::new(store);
        Self {
            leases: Leases::new(Arc::clone(&store), config.lease),
            store,
            config: Arc::new(config),
        }
    }

    /// Identifies events by a key of your own. If your function returns `None` or blank text, the
    /// provider's id is used.
    pub fn key(
        self,
        key: impl Fn(&VerifiedWebhook) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.set(|config| config.key = Some(KeyFn::new(key)))
    }

    /// How long a claim outlives a process that died. It is renewed while the handler runs.
    /// Default: 30 s.
    pub fn lease(mut self, length: Duration) -> Self {
        let length = lease::length(length);
        self.leases = Leases::new(Arc::clone(&self.store), length);
        self.set(|config| config.lease = length)
    }

    /// A handler that runs longer is stopped, and the sender gets 503. Default: 5 minutes.
    pub fn time_limit(self, limit: Duration) -> Self {
        self.set(|config| config.time_limit = bounded(limit))
    }

    /// How long a finished event is remembered. Default: 31 days, as some providers resend for 30.
    pub fn retention(self, retention: Duration) -> Self {
        self.set(|config| config.retention = bounded(retention))
    }

    /// Waits until no handler is running or being recorded, behind this layer or a clone of it.
    ///
    /// Call it once the server has stopped. A server's graceful shutdown waits for connections,
    /// and so misses the handlers whose senders hung up.
    ///
    /// If the store is down, it waits at most 4.5 s for successes to be recorded, and then logs an
    /// error.
    pub async fn finished(&self) {
        self.config.running.finished().await;
        if within(STORE_DEADLINE, self.config.unrecorded.finished()).await.is_none() {
            tracing::error!(
                endpoint = &*self.config.endpoint,
                "a success is still unrecorded after {STORE_DEADLINE:?}; if the process exits now, \
                 a duplicate of that event runs the handler again"
            );
        }
    }

    fn set(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.config));
        self
    }
}

impl<S, Store> Layer<S> for DedupLayer<Store> {
    type Service = Dedup<S, Store>;

    fn layer(&self, inner: S) -> Self::Service {
        Dedup { inner, layer: self.clone() }
    }
}

impl<Store> Clone for DedupLayer<Store> {
    fn clone(&self) -> Self {
        Self {
            store: Arc::clone(&self.store),
            leases: Arc::clone(&self.leases),
            config: Arc::clone(&self.config),
        }
    }
}

impl<Store> fmt::Debug for DedupLayer<Store> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DedupLayer")
            .field("endpoint", &self.config.endpoint)
            .finish_non_exhaustive()
    }
}
