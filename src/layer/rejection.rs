use std::borrow::Cow;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use crate::error::StoreError;
use crate::payload::JSON;
use crate::provider::Answer;
use crate::verify::{ParseError, VerifyError};

/// Why a delivery was not acknowledged.
///
/// Every error response from this crate carries one in its extensions, for an outer layer to log
/// or restyle. `Display` is for the operator; the sender gets only [`body_text`](Self::body_text).
///
/// ```
/// use tower::{Layer, ServiceExt};
/// use tower_webhook::{Inbox, Provider, Rejection, WebhookLayer, store::MemoryStore, testing::Signer};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (ours, forger) = (Signer::generate(Provider::stripe())?, Signer::generate(Provider::stripe())?);
/// let service = WebhookLayer::new(ours.secrets().clone()).layer(Inbox::new("stripe", MemoryStore::new()));
///
/// let response = service.oneshot(forger.sign("/", "{}")?).await?;
/// let rejection = response.extensions().get::<Rejection>().unwrap();
/// assert_eq!((rejection.status().as_u16(), rejection.cause()), (400, "no-match"));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// 405: the provider never uses this method.
    #[error("the provider never uses this method")]
    #[non_exhaustive]
    Method {
        /// The methods that it uses.
        allowed: &'static str,
    },
    /// 415: the provider never sends this content type.
    #[error("the content type is not {expected}; see WebhookLayer::allow_content_type")]
    #[non_exhaustive]
    ContentType {
        /// What it sends.
        expected: String,
    },
    /// 415: the body is compressed.
    #[error(
        "the body has a Content-Encoding; if the provider signs before it compresses, put \
         tower-http's RequestDecompressionLayer in front of WebhookLayer"
    )]
    ContentEncoding,
    /// 413: the body is over the limit.
    #[error("the body is larger than {limit} bytes; see WebhookLayer::body_limit")]
    #[non_exhaustive]
    TooLarge {
        /// The limit, in bytes.
        limit: usize,
    },
    /// 413: a batch holds too many events.
    #[error("the batch holds more than {limit} events")]
    #[non_exhaustive]
    TooManyEvents {
        /// The limit.
        limit: usize,
    },
    /// 400, or 401 where the provider demands it: the request is not authentic. It is 503 if the
    /// request cannot be checked now.
    #[error("{error}")]
    #[non_exhaustive]
    Unverified {
        /// What is wrong.
        error: VerifyError,
        /// The status that the provider expects.
        status: StatusCode,
    },
    /// 403: a subscription handshake did not show the verify token.
    #[error("the handshake lacks the token given to Secrets::with_verify_token")]
    VerifyToken,
    /// 408: the body did not arrive within the read deadline.
    #[error("the body did not arrive within {0:?}")]
    ReadTimeout(Duration),
    /// 400: the body broke off.
    #[error("the body could not be read: {0}")]
    Read(#[source] Arc<dyn Error + Send + Sync>),
    /// 503: unverified bodies exceed the buffer budget, and this was the oldest.
    #[error(
        "too many large uploads are in progress, so the oldest was dropped; see WebhookLayer::buffer_budget"
    )]
    BufferFull,
    /// 503: the tenant lookup failed.
    #[error("the tenant lookup failed: {0}")]
    Lookup(#[source] Arc<dyn Error + Send + Sync>),
    /// 503: the store is down, too slow or overloaded.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// 503: another delivery of this event is being handled, and may yet fail.
    #[error("another delivery of this event is being handled")]
    InFlight,
    /// 400 if the body is not JSON or not UTF-8, 422 if it is not the handler's type.
    #[error(transparent)]
    Parse(#[from] ParseError),
    /// 500: the handler behind a dedup layer panicked.
    #[error("the handler panicked")]
    HandlerPanicked,
    /// 503: the handler behind a dedup layer was stopped at its time limit.
    #[error("the handler was stopped at its time limit of {0:?}")]
    HandlerTimeout(Duration),
    /// 500: a dedup layer got a batch.
    #[error("this provider sends batches, which DedupLayer cannot split; it needs the Inbox")]
    BatchNeedsInbox,
    /// 500: nothing verified the request.
    #[error(
        "no WebhookLayer verified this request; add `.route_layer(WebhookLayer::new(secrets))` \
         to the route, and with dedup put it first: `(WebhookLayer::new(…), DedupLayer::new(…))`"
    )]
    MissingLayer,
}

impl Rejection {
    /// The response's status.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Method { .. } => StatusCode::METHOD_NOT_ALLOWED,
            Self::ContentType { .. } | Self::ContentEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::TooLarge { .. } | Self::TooManyEvents { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Unverified { status, .. } => *status,
            Self::VerifyToken => StatusCode::FORBIDDEN,
            Self::ReadTimeout(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Read(_) | Self::Parse(ParseError::NotJson | ParseError::NotUtf8) => {
                StatusCode::BAD_REQUEST
            }
            Self::Parse(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::BufferFull
            | Self::Lookup(_)
            | Self::Store(_)
            | Self::InFlight
            | Self::HandlerTimeout(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::HandlerPanicked | Self::BatchNeedsInbox | Self::MissingLayer => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        }
    }

    /// What the sender is told, as `{"error":"…"}`.
    pub fn body_text(&self) -> Cow<'static, str> {
        match self {
            Self::ContentType { expected } => return format!("Expected {expected}").into(),
            Self::ContentEncoding => "Expected a body with no Content-Encoding",
            Self::Unverified { status, .. } if status.is_client_error() => {
                "Invalid webhook signature"
            }
            Self::Parse(ParseError::NotJson) => "Body is not valid JSON",
            Self::Parse(ParseError::NotUtf8) => "Form is not valid UTF-8",
            Self::Parse(_) => "Body does not have the expected fields",
            Self::MissingLayer => "WebhookLayer is missing",
            _ => self.status().canonical_reason().unwrap_or_default(),
        }
        .into()
    }

    /// A short, fixed name for the cause, such as `too-large`, fit for a metric's label.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Method { .. } => "method",
            Self::ContentType { .. } => "content-type",
            Self::ContentEncoding => "content-encoding",
            Self::TooLarge { .. } => "too-large",
            Self::TooManyEvents { .. } => "too-many-events",
            Self::Unverified { error, .. } => error.cause(),
            Self::VerifyToken => "verify-token",
            Self::ReadTimeout(_) => "read-timeout",
            Self::Read(_) => "read-failed",
            Self::BufferFull => "buffer-full",
            Self::Lookup(_) => "lookup-failed",
            Self::Store(_) => "store-failed",
            Self::InFlight => "in-flight",
            Self::Parse(ParseError::NotJson) => "not-json",
            Self::Parse(ParseError::NotUtf8) => "not-utf-8",
            Self::Parse(_) => "wrong-shape",
            Self::HandlerPanicked => "handler-panicked",
            Self::HandlerTimeout(_) => "handler-timeout",
            Self::BatchNeedsInbox => "batch-needs-inbox",
            Self::MissingLayer => "missing-layer",
        }
    }

    /// Logs at once, since there is no layer to do it.
    pub(crate) fn missing_layer() -> Self {
        tracing::error!("{}", Self::MissingLayer);
        Self::MissingLayer
    }

    pub(crate) fn into_http(self) -> Response<Bytes> {
        let body = serde_json::json!({ "error": self.body_text() }).to_string();
        let mut response = Answer::new(self.status(), JSON, body).into_response();
        if let Self::Method { allowed } = self {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
        } else if self.status() == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("5"));
        }
        response.extensions_mut().insert(self);
        response
    }
}
