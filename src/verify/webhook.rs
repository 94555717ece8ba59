use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};

use super::EventKey;
use crate::payload::{
    ANY, Content, Delivery, FORM, JSON, PackedHeaders, ParseError, Payload, Unparsed, View, json,
    opens_like_json,
};
use crate::provider::{IdScope, Proof, Provider};

/// An authentic webhook. Only verification makes one, or an [import](crate::Inbox::import).
///
/// [`WebhookLayer`](crate::WebhookLayer) puts a `VerifiedWebhook` into the request's extensions.
/// It is also an axum extractor, and the argument of an inbox's handler. With a type, as
/// `VerifiedWebhook<Event>`, the body is parsed into [`event`](Self::event): from JSON, from JSON
/// in a form's `payload` field, or from a form's plain fields.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_webhook::{Provider, VerifiedWebhook, WebhookLayer, testing::Signer};
/// # use tower::ServiceExt;
///
/// #[derive(serde::Deserialize)]
/// struct Payment { amount: u64 }
///
/// async fn on_payment(payment: VerifiedWebhook<Payment>) {
///     // The fields of `Payment` are reached through `Deref`.
///     assert_eq!((payment.id(), payment.event_type(), payment.amount), ("evt_1", Some("paid"), 1200));
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let signer = Signer::generate(Provider::stripe())?;
/// let layer = WebhookLayer::new(signer.secrets().clone());
/// let app: Router = Router::new().route("/hook", post(on_payment).route_layer(layer));
///
/// let request = signer.sign("/hook", r#"{"id":"evt_1","type":"paid","amount":1200}"#)?;
/// assert_eq!(app.oneshot(request).await?.status(), 200);
/// # Ok(()) }
/// ```
///
/// Cloning does not copy the body. If `T` does not implement `Deserialize`, the compiler says so
/// where you name the type:
///
/// ```compile_fail,E0277
/// struct Event; // lacks `#[derive(serde::Deserialize)]`
/// async fn on_event(webhook: tower_webhook::VerifiedWebhook<Event>) {}
/// ```
#[derive(Clone)]
pub struct VerifiedWebhook<T: Payload = Unparsed> {
    /// The parsed body.
    pub event: T,
    shared: Arc<Shared>,
    /// Known once a dedup layer or an inbox has named the endpoint.
    key: Option<EventKey>,
}

struct Shared {
    origin: Origin,
    url: String,
    headers: PackedHeaders,
    /// For an item of a batch: the whole request, whose headers replace `headers`.
    batch: Option<Arc<Shared>>,
    body: Bytes,
    tenant: Option<Arc<str>>,
    /// Since 1970.
    timestamp: Option<Duration>,
    id: OnceLock<String>,
    id_scope: OnceLock<IdScope>,
    event_type: OnceLock<Option<String>>,
    /// Set once the body is known to be well formed, which spares the inbox a scan.
    is_well_formed: AtomicBool,
    /// Whether the body came out of an envelope.
    is_unwrapped: bool,
}

enum Origin {
    Request { provider: Provider, secret_position: Option<usize> },
    Inbox { provider: String },
}

/// A request that has just passed verification.
pub(crate) struct Arrival<'a> {
    pub(crate) provider: &'a Provider,
    pub(crate) request: Delivery<'a>,
    /// The request's body, owned.
    pub(crate) body: Bytes,
    pub(crate) tenant: Option<Arc<str>>,
    pub(crate) timestamp: Option<Duration>,
    pub(crate) secret_position: Option<usize>,
    /// What a verifier has found, which takes precedence.
    pub(crate) proof: Option<&'a Proof>,
}

impl<T: Payload> VerifiedWebhook<T> {
    /// The id that the provider keeps across retries. Where it has none, the SHA-256 of the body
    /// in hexadecimal, and of the URL where that is signed. Different events can share an id, so
    /// use [`idempotency_key`](Self::idempotency_key) to tell them apart.
    pub fn id(&self) -> &str {
        self.shared.id.get_or_init(|| {
            self.description().map(|p| p.request_id(&self.view())).unwrap_or_default()
        })
    }

    /// The event's type, such as `invoice.paid`. Some providers leave it unsigned; their presets
    /// say so.
    pub fn event_type(&self) -> Option<&str> {
        let find = || self.description()?.request_type(&self.view());
        self.shared.event_type.get_or_init(find).as_deref()
    }

    /// The body, byte for byte. For an event out of a batch or an envelope it is that event, and
    /// for a GET it is the query.
    pub fn body(&self) -> &Bytes {
        &self.shared.body
    }

    /// A key for calls to other systems, in the form of a UUID. It is the same for every delivery,
    /// attempt and replay of this event. For several calls to one system, add a suffix to each.
    pub fn idempotency_key(&self) -> String {
        self.key.unwrap_or_else(|| self.key_for(self.provider(), None)).to_uuid()
    }

    /// The provider's name.
    pub fn provider(&self) -> &str {
        match &self.shared.origin {
            Origin::Request { provider, .. } => provider.name(),
            Origin::Inbox { provider } => provider,
        }
    }

    /// The tenant whose secret matched, with
    /// [`WebhookLayer::per_tenant`](crate::WebhookLayer::per_tenant).
    pub fn tenant(&self) -> Option<&str> {
        self.shared.tenant.as_deref()
    }

    /// When the provider signed this delivery, if it signs a time.
    pub fn timestamp(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(self.shared.timestamp?)
    }

    /// The request's headers, most of which are unsigned. The inbox keeps only those on its
    /// allowlist.
    pub fn headers(&self) -> &HeaderMap {
        self.packed_headers().map()
    }

    /// Which secret matched, counted from 1 in the order given. An old secret can go once nothing
    /// matches it. `None` for an event out of the inbox, and where no secret is needed.
    pub fn secret_position(&self) -> Option<usize> {
        match self.shared.origin {
            Origin::Request { secret_position, .. } => secret_position,
            Origin::Inbox { .. } => None,
        }
    }

    /// Parses the body, for a handler that picks the type by [`event_type`](Self::event_type).
    ///
    /// # Errors
    ///
    /// If the body does not fit `U`. Returned from an inbox's handler, this error makes the event
    /// dead at once.
    pub fn parse<U: Payload>(&self) -> Result<VerifiedWebhook<U>, ParseError> {
        Ok(VerifiedWebhook {
            event: U::read(Content(self.view()))?,
            shared: Arc::clone(&self.shared),
            key: self.key,
        })
    }

    pub(crate) fn view(&self) -> View<'_> {
        View::packed(&self.shared.url, self.packed_headers(), &self.shared.body)
    }

    pub(crate) fn is_unwrapped(&self) -> bool {
        self.shared.is_unwrapped
    }

    pub(crate) fn packed_headers(&self) -> &PackedHeaders {
        &self.shared.batch.as_ref().unwrap_or(&self.shared).headers
    }

    /// The provider. It is `None` for an event from the inbox, whose id and type are already known.
    pub(crate) fn description(&self) -> Option<&Provider> {
        match &self.shared.origin {
            Origin::Request { provider, .. } => Some(provider),
            Origin::Inbox { .. } => None,
        }
    }

    pub(crate) fn key_for(&self, endpoint: &str, business_key: Option<&str>) -> EventKey {
        let (endpoint, tenant) = (Some(endpoint), self.tenant());
        if business_key.is_some() {
            return EventKey::of(&[endpoint, tenant, None, business_key]);
        }
        match self.id_scope(&self.view()) {
            IdScope::None => EventKey::of(&[endpoint, tenant, Some(self.id()), None]),
            IdScope::Within(more) | IdScope::Unique(more) => {
                EventKey::of(&[endpoint, tenant, Some(self.id()), None, Some(more)])
            }
        }
    }

    /// The key that format 1 stored for this event, if that is another. It had no scope.
    pub(crate) fn former_key(
        &self,
        endpoint: &str,
        business_key: Option<&str>,
    ) -> Option<EventKey> {
        (business_key.is_none() && matches!(self.id_scope(&self.view()), IdScope::Within(_)))
            .then(|| EventKey::of(&[Some(endpoint), self.tenant(), Some(self.id()), None]))
    }

    /// Takes a view, so that the caller's scan of the JSON can serve.
    pub(crate) fn id_scope(&self, view: &View<'_>) -> &IdScope {
        let find = || self.description().map_or(IdScope::None, |p| p.request_id_scope(view));
        self.shared.id_scope.get_or_init(find)
    }
}

impl VerifiedWebhook {
    #[inline]
    pub(crate) fn arrived(arrival: Arrival<'_>) -> Self {
        let Arrival { provider, request, secret_position, .. } = arrival;
        let (headers, body) = if request.method == Method::GET {
            (with_content_type(request.headers, FORM), View::new(request).query().to_vec().into())
        } else {
            (PackedHeaders::pack(request.headers), arrival.body)
        };
        let origin = Origin::Request { provider: provider.clone(), secret_position };
        let mut shared = Shared::new(origin, headers, body, arrival.tenant);
        (shared.url, shared.timestamp) = (request.url.to_owned(), arrival.timestamp);
        if let Some(proof) = arrival.proof {
            shared.apply(proof, request.headers);
        }
        Self::new(shared, None)
    }

    /// An event that is not part of a request: one from the inbox, or one that the application has
    /// fetched and vouches for. Follow it with [`with_identity`](Self::with_identity).
    pub(crate) fn trusted(
        provider: String,
        headers: PackedHeaders,
        body: Bytes,
        tenant: Option<Arc<str>>,
        signed_at: Option<SystemTime>,
    ) -> Self {
        let mut shared = Shared::new(Origin::Inbox { provider }, headers, body, tenant);
        shared.timestamp = signed_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self::new(shared, None)
    }

    pub(crate) fn with_identity(
        self,
        id: String,
        scope: IdScope,
        event_type: Option<String>,
    ) -> Self {
        self.shared.id.get_or_init(|| id);
        self.shared.id_scope.get_or_init(|| scope);
        self.shared.event_type.get_or_init(|| event_type);
        self
    }

    pub(crate) fn set_key(&mut self, key: EventKey) {
        self.key = Some(key);
    }

    /// Reads the id and type from `view`, so that its one scan of the JSON serves them too.
    pub(crate) fn identify(&self, view: &View<'_>) {
        if let Some(provider) = self.description() {
            self.shared.id.get_or_init(|| provider.request_id(view));
            self.shared.event_type.get_or_init(|| provider.request_type(view));
            if view.has_scanned_json() {
                self.id_scope(view);
            }
        }
        self.shared.is_well_formed.fetch_or(view.has_scanned_json(), Ordering::Relaxed);
    }

    pub(crate) fn is_well_formed(&self, view: &View<'_>) -> bool {
        let takes_anything = |provider: &Provider| provider.0.content_types.contains(&ANY);
        self.shared.is_well_formed.load(Ordering::Relaxed)
            || view.is_well_formed()
            || self.description().is_some_and(takes_anything)
    }

    /// One event of this batch, given as its JSON.
    pub(crate) fn item(&self, provider: &Provider, item: &str) -> Self {
        let (whole, body) = (self.view(), self.body());
        let view = whole.item(item);
        // JSON that came inside a form was decoded, and is no slice of the body.
        let body = match body.as_ptr_range().contains(&item.as_ptr()) {
            true => body.slice(json::range_in(body, item)),
            false => item.to_owned().into(),
        };
        let origin =
            Origin::Request { provider: provider.clone(), secret_position: self.secret_position() };
        let headers = PackedHeaders::from_lines(Vec::new());
        let shared = Shared {
            batch: Some(Arc::clone(&self.shared)),
            timestamp: self.shared.timestamp,
            id: provider.event_id(&view).into(),
            id_scope: provider.id_scope(&view).into(),
            event_type: provider.event_type(&view).into(),
            ..Shared::new(origin, headers, body, self.shared.tenant.clone())
        };
        Self::new(shared, None)
    }

    #[inline]
    fn new(shared: Shared, key: Option<EventKey>) -> Self {
        Self { event: Unparsed, shared: Arc::new(shared), key }
    }
}

impl Shared {
    #[inline]
    fn new(origin: Origin, headers: PackedHeaders, body: Bytes, tenant: Option<Arc<str>>) -> Self {
        Self {
            origin,
            url: String::new(),
            headers,
            batch: None,
            body,
            tenant,
            timestamp: None,
            id: OnceLock::new(),
            id_scope: OnceLock::new(),
            event_type: OnceLock::new(),
            is_well_formed: AtomicBool::new(false),
            is_unwrapped: false,
        }
    }

    fn apply(&mut self, proof: &Proof, headers: &HeaderMap) {
        if let Origin::Request { secret_position, .. } = &mut self.origin {
            *secret_position = proof.secret_position;
        }
        self.timestamp =
            proof.signed_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        if let Some(id) = &proof.id {
            let id_scope = proof.id_scope.clone().map_or(IdScope::None, IdScope::Within);
            (self.id, self.id_scope) = (id.clone().into(), id_scope.into());
        }
        if proof.event_type.is_some() {
            self.event_type = proof.event_type.clone().into();
        }
        if let Some(event) = &proof.event {
            self.headers = with_content_type(headers, content_type_of(event));
            (self.body, self.is_well_formed, self.is_unwrapped) =
                (event.clone(), true.into(), true);
        }
    }
}

/// An event out of an envelope may be in any format.
pub(crate) fn content_type_of(event: &[u8]) -> &'static str {
    if opens_like_json(event) { JSON } else { "application/octet-stream" }
}

fn with_content_type(headers: &HeaderMap, content_type: &'static str) -> PackedHeaders {
    let (name, value) = (CONTENT_TYPE, HeaderValue::from_static(content_type));
    PackedHeaders::pack(
        headers.iter().filter(|(other, _)| **other != name).chain([(&name, &value)]),
    )
}

impl<T: Payload> Deref for VerifiedWebhook<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.event
    }
}

/// Leaves out the body and the headers, which may hold personal data and credentials.
impl<T: Payload> fmt::Debug for VerifiedWebhook<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifiedWebhook")
            .field("provider", &self.provider())
            .field("tenant", &self.tenant())
            .field("id", &self.id())
            .field("event_type", &self.event_type())
            .finish_non_exhaustive()
    }
}
