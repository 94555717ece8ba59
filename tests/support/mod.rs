//! What the test binaries share.
#![allow(dead_code, unreachable_pub, reason = "each binary uses its own part")]

pub mod browser;
pub mod effects;
pub mod faults;
pub mod flaky;
pub mod log;
pub mod process;
pub mod proxy;
pub mod rig;
pub mod servers;
pub mod tls;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::body::Body;
use axum::routing::{any, post_service};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;
use tower_webhook::inbox::store::{BeginRequest, ClaimRequest, Queue};
use tower_webhook::inbox::{Filter, InboxQuery, InboxStore, Status, Summary, Worker};
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, Provider, Rejection, Secrets, VerifiedWebhook, WebhookLayer};

pub const SECRET: &str = "whsec_dGVzdC1zZWNyZXQtb2YtdG93ZXItd2ViaG9vayE=";
pub const OTHER_SECRET: &str = "whsec_YW5vdGhlci1zZWNyZXQtZm9yLXRoZS10ZXN0cyE=";
pub const FIRST_TIME: &str = r#"{"received":true,"duplicate":false}"#;
pub const DUPLICATE: &str = r#"{"received":true,"duplicate":true}"#;

pub type Signed = Request<Full<Bytes>>;

pub fn secrets() -> Secrets {
    Secrets::new(Provider::standard(), [SECRET]).unwrap()
}

pub fn layer() -> WebhookLayer {
    WebhookLayer::new(secrets())
}

pub fn signer() -> Signer {
    Signer::new(&secrets())
}

/// A Standard Webhooks delivery to `/hook`.
pub fn delivery(id: &str, body: impl AsRef<[u8]>) -> Signed {
    signer().id(id).sign("/hook", body).unwrap()
}

pub fn with_header(mut request: Signed, name: &'static str, value: &str) -> Signed {
    request.headers_mut().insert(name, value.parse().unwrap());
    request
}

pub fn body_of(request: &Signed) -> Bytes {
    request.body().clone().into_inner().unwrap_or_default()
}

pub fn unix(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
    pub headers: HeaderMap,
    pub rejection: Option<Rejection>,
}

impl Reply {
    pub async fn of(response: Response<impl http_body::Body<Error: std::fmt::Debug>>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            status: head.status.as_u16(),
            body: String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned(),
            rejection: head.extensions.get().cloned(),
            headers: head.headers,
        }
    }

    pub fn answer(&self) -> (u16, &str) {
        (self.status, &self.body)
    }

    pub fn refusal(&self) -> (u16, &'static str) {
        (self.status, self.rejection.as_ref().map_or("none", Rejection::cause))
    }
}

pub async fn send<B>(app: &Router, request: Request<B>) -> Reply
where
    B: http_body::Body<Data = Bytes, Error: Into<tower::BoxError>> + Send + 'static,
{
    Reply::of(app.clone().oneshot(request.map(Body::new)).await.unwrap()).await
}

/// A list that handlers append to.
#[derive(Clone)]
pub struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Seen<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Returns how many there are now.
    pub fn push(&self, value: T) -> usize {
        let mut all = self.0.lock().unwrap();
        all.push(value);
        all.len()
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub async fn reaches(&self, count: usize) {
        eventually("the handler to run", async || (self.count() >= count).then_some(())).await;
    }
}

/// An app on every path, whose handler records what it is given.
pub fn recording(layer: WebhookLayer) -> (Router, Seen<VerifiedWebhook>) {
    let seen = Seen::new();
    let record = seen.clone();
    let handler = any(move |webhook: VerifiedWebhook| async move {
        record.push(webhook);
    });
    (Router::new().fallback_service(handler.layer(layer)), seen)
}

pub fn inbox_app<S: InboxStore>(inbox: &Inbox<S>, layer: WebhookLayer) -> Router {
    Router::new().route("/hook", post_service(inbox.clone()).route_layer(layer))
}

/// A worker that stops when this is dropped.
pub struct Running(CancellationToken, Option<tokio::task::JoinHandle<()>>);

pub fn start<S: InboxStore>(worker: Worker<S>) -> Running {
    let stop = CancellationToken::new();
    Running(stop.clone(), Some(tokio::spawn(worker.run(stop.cancelled_owned()))))
}

impl Running {
    pub async fn stop(mut self) {
        self.0.cancel();
        self.1.take().unwrap().await.unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.1.take().inspect(|task| task.abort());
    }
}

pub async fn eventually<T>(what: &str, check: impl AsyncFn() -> Option<T>) -> T {
    within(Duration::from_secs(30), what, check).await
}

pub async fn within<T>(limit: Duration, what: &str, check: impl AsyncFn() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + limit;
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(tokio::time::Instant::now() < deadline, "waited {limit:?} for {what}");
        tokio::time::sleep(ms(10)).await;
    }
}

pub async fn find(store: &impl InboxQuery, id: &str) -> Option<Summary> {
    store.list(&Filter { id: Some(id.into()), ..Filter::default() }).await.unwrap().pop()
}

pub async fn settled(store: &impl InboxQuery, id: &str, status: Status) -> Summary {
    let what = format!("{id} to be {status}");
    eventually(&what, async || find(store, id).await.filter(|event| event.status == status)).await
}

/// A claim on the inbox `test`, as a worker would make it.
pub fn claim_request(limit: usize, lease: Duration) -> ClaimRequest<'static> {
    let (queue, token) = (Queue::Ready, fastrand::i64(..));
    ClaimRequest {
        endpoint: "test",
        queue,
        after_lane: "",
        skip_lanes: &[],
        limit,
        background_limit: limit,
        is_newest_first: false,
        largest_body: usize::MAX,
        token,
        lease,
    }
}

pub async fn begin<S: InboxStore>(store: &S) -> S::Transaction {
    let request =
        BeginRequest { endpoint: "test", number: 0, lane: "", isolation: None, lease: ms(30_000) };
    store.begin(request).await.unwrap().0
}

pub async fn all_processed(store: &impl InboxQuery, events: u64) {
    let done = async || (count(store, Status::Processed).await == events).then_some(());
    eventually("all events to be processed", done).await;
}

pub async fn count(store: &impl InboxQuery, status: Status) -> u64 {
    store.stats().await.unwrap().iter().map(|stats| stats.count(status)).sum()
}

/// Serves `app` on a loopback port.
pub async fn serve(app: Router) -> std::net::SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// The request as HTTP/1.1 puts it on the wire.
pub fn wire(request: &Signed) -> Vec<u8> {
    let body = body_of(request);
    let mut text = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri());
    for (name, value) in request.headers() {
        text += &format!("{name}: {}\r\n", value.to_str().unwrap());
    }
    [format!("{text}content-length: {}\r\n\r\n", body.len()).as_bytes(), &body].concat()
}
