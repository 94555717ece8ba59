//! The tower layer that buffers and verifies, and the refusals of the whole crate.

mod admit;
mod budget;
mod outcome;
mod read;
#[cfg(feature = "dashboard")]
pub(crate) mod refusals;
mod rejection;
mod report;
mod response;
mod service;
mod throttle;
mod types;
mod url;

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tower_layer::Layer;

pub(crate) use self::outcome::{Outcome, Receipt};
use self::read::Reader;
pub use self::rejection::Rejection;
pub use self::response::{ResponseBody, ResponseFuture};
pub use self::service::Webhook;
use self::throttle::Throttle;
pub(crate) use self::types::{EventTypes, TypePattern};
use crate::error::BoxError;
use crate::provider::Provider;
use crate::runtime::bounded;
use crate::secrets::{Secrets, Tenant, UnverifiedRequest};

/// Buffers the body, verifies its signature, and inserts a
/// [`VerifiedWebhook`](crate::VerifiedWebhook) into the request's extensions. It answers any other
/// request itself: a handshake as the provider expects, and the rest with a [`Rejection`].
///
/// In axum, attach it with `post(handler).route_layer(…)`, which leaves the router's 404 and 405
/// answers alone.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower::ServiceExt;
/// use tower_webhook::{Provider, Secrets, VerifiedWebhook, WebhookLayer, testing::Signer};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let secrets = Secrets::new(Provider::stripe(), [Secrets::generate()?])?;
/// let handler = |webhook: VerifiedWebhook| async move { webhook.id().to_owned() };
/// let layer = WebhookLayer::new(secrets.clone()).body_limit(256 * 1024);
/// let app: Router = Router::new().route("/stripe", post(handler).route_layer(layer));
///
/// let signed = Signer::new(&secrets).sign("/stripe", r#"{"id":"evt_1"}"#)?;
/// assert_eq!(app.clone().oneshot(signed.clone()).await?.status(), 200);
///
/// let changed = signed.map(|_| r#"{"id":"evt_2"}"#.to_owned());
/// assert_eq!(app.oneshot(changed).await?.status(), 400);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct WebhookLayer {
    config: Arc<Config>,
}

#[derive(Clone)]
struct Config {
    provider: Provider,
    keys: Keys,
    endpoint: Option<Arc<str>>,
    content_types: Vec<String>,
    reader: Reader,
    tolerance: Option<Duration>,
    clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
    public_url: Option<String>,
    event_types: Option<EventTypes>,
    throttle: Arc<Throttle>,
}

#[derive(Clone)]
enum Keys {
    Fixed(Secrets),
    PerTenant(Arc<dyn Fn(UnverifiedRequest) -> Lookup + Send + Sync>),
}

type Lookup = BoxFuture<'static, Result<Option<Tenant>, BoxError>>;

impl WebhookLayer {
    /// Accepts requests that are signed with any of `secrets`.
    pub fn new(secrets: Secrets) -> Self {
        Self::with_keys(secrets.provider().clone(), Keys::Fixed(secrets))
    }

    /// Looks the secrets up for each request, by its path or a header.
    ///
    /// `Ok(None)` is refused like a bad signature. An error, or no answer within 4.5 s, is a 503.
    /// The lookup runs before the request is known to be authentic, so keep it cheap.
    ///
    /// Some presets take settings, which can differ between tenants. The layer uses the settings of
    /// the provider in the tenant's [`Secrets`], and ignores those of `provider`.
    ///
    /// ```
    /// use tower_webhook::secrets::{Tenant, UnverifiedRequest};
    /// use tower_webhook::{Provider, Secrets, WebhookLayer};
    /// # struct Account { id: String, secret: String }
    /// # async fn find_account(_: &str) -> std::io::Result<Option<Account>> { Ok(None) }
    ///
    /// // For the route "/webhooks/{account}".
    /// async fn lookup(request: UnverifiedRequest) -> Result<Option<Tenant>, tower::BoxError> {
    ///     let name = request.unverified_segments().next_back().unwrap_or_default();
    ///     let Some(account) = find_account(&name).await? else { return Ok(None) };
    ///     let secrets = Secrets::new(Provider::stripe(), [account.secret])?;
    ///     Ok(Some(Tenant::new(account.id, secrets)))
    /// }
    ///
    /// let layer = WebhookLayer::per_tenant(Provider::stripe(), lookup);
    /// ```
    pub fn per_tenant<F, Fut, E>(provider: Provider, lookup: F) -> Self
    where
        F: Fn(UnverifiedRequest) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Option<Tenant>, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let boxed = move |request: UnverifiedRequest| lookup(request).map_err(Into::into).boxed();
        Self::with_keys(provider, Keys::PerTenant(Arc::new(boxed)))
    }

    /// Larger bodies get 413. Default: 2 MiB, or the provider's maximum where that is larger.
    pub fn body_limit(self, bytes: usize) -> Self {
        self.set(|config| config.reader.limit = bytes)
    }

    /// A body that takes longer than this in all gets 408. Default: 30 s.
    pub fn read_deadline(self, deadline: Duration) -> Self {
        self.set(|config| config.reader.deadline = bounded(deadline))
    }

    /// How much memory all unverified bodies may use together. Beyond it, the oldest gets 503.
    /// Default: 128 MiB,
    /// and never less than the body limit.
    pub fn buffer_budget(self, bytes: usize) -> Self {
        self.set(|config| config.reader.capacity = bytes)
    }

    /// How far a signed timestamp may be from the clock, either way. Default: the provider's
    /// own. It has no effect where the provider signs no time.
    pub fn tolerance(self, tolerance: Duration) -> Self {
        self.set(|config| config.tolerance = Some(tolerance))
    }

    /// The clock that timestamps are checked against. Default: [`SystemTime::now`].
    pub fn clock(self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.set(|config| config.clock = Arc::new(clock))
    }

    /// Lets only these event types through. Other authentic events get 200 and go no further. A
    /// type may end in `*`: `invoice.*` matches every type that starts with `invoice.`.
    ///
    /// An event whose type cannot be read is let through. An empty list would drop every event, so
    /// it logs an error and filters nothing.
    ///
    /// # Panics
    ///
    /// If a pattern has a `*` before its end, or is a list such as `"a,b"`.
    #[track_caller]
    pub fn event_types(self, types: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut patterns: Vec<TypePattern> = Vec::new();
        for name in types.into_iter().filter(|name| !name.as_ref().trim().is_empty()) {
            patterns.push(TypePattern::new(name.as_ref()));
        }
        let types: Arc<[TypePattern]> = patterns.into();
        if types.is_empty() {
            tracing::error!("`event_types` was given an empty list, so all types are let through");
        }
        self.set(|config| config.event_types = (!types.is_empty()).then_some(EventTypes(types)))
    }

    /// Also accepts bodies with this content type, for a sender that labels its JSON as
    /// `text/plain`, say. Default: any other than the provider's own gets 415.
    pub fn allow_content_type(self, content_type: &str) -> Self {
        let essence = content_type.split(';').next().unwrap_or_default().trim();
        self.set(|config| config.content_types.push(essence.to_owned()))
    }

    /// The URL that the provider calls, for those that sign it (Twilio, Square, HubSpot) when a
    /// proxy changes it on the way.
    ///
    /// An origin such as `https://hooks.example.com` keeps the request's path; a URL with a path
    /// replaces it. The request's query is always kept. Default: the request's absolute URI, or
    /// else `https://`, its `Host`, and its path from before any nesting.
    pub fn public_url(self, url: impl AsRef<str>) -> Self {
        let url = url.as_ref().trim().split('#').next().unwrap_or_default();
        self.set(|config| config.public_url = Some(url.to_owned()))
    }

    /// Names the endpoint in logs and metrics. Default: the name of the dedup layer or inbox that
    /// a delivery reaches, which leaves refusals without one.
    pub fn endpoint(self, name: &str) -> Self {
        self.set(|config| config.endpoint = Some(name.into()))
    }

    fn with_keys(provider: Provider, keys: Keys) -> Self {
        let config = Config {
            keys,
            endpoint: None,
            content_types: provider.0.content_types.iter().map(ToString::to_string).collect(),
            reader: Reader {
                limit: provider.0.body_limit,
                deadline: Duration::from_secs(30),
                capacity: 128 << 20,
                budget: Arc::default(),
            },
            tolerance: provider.0.tolerance,
            clock: Arc::new(SystemTime::now),
            public_url: None,
            event_types: None,
            throttle: Arc::default(),
            provider,
        };
        Self { config: Arc::new(config) }
    }

    fn set(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.config));
        self
    }
}

impl<S> Layer<S> for WebhookLayer {
    type Service = Webhook<S>;

    fn layer(&self, inner: S) -> Webhook<S> {
        Webhook { inner, config: Arc::clone(&self.config) }
    }
}

impl fmt::Debug for WebhookLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookLayer")
            .field("provider", &self.config.provider)
            .field("body_limit", &self.config.reader.limit)
            .finish_non_exhaustive()
    }
}
