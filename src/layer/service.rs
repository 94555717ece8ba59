use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use http_body_util::Full;
use tower::Service;

use super::admit::Admitted;
use super::report::{self, Report};
use super::{Config, ResponseBody, ResponseFuture};
use crate::error::BoxError;
use crate::verify::{VerifiedWebhook, content_type_of};

/// The service that [`WebhookLayer`](super::WebhookLayer) makes.
///
/// The inner service gets the buffered body as a `Full<Bytes>`.
#[derive(Clone)]
pub struct Webhook<S> {
    pub(super) inner: S,
    pub(super) config: Arc<Config>,
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for Webhook<S>
where
    S: Service<Request<Full<Bytes>>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    ReqBody: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    ResBody: 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<ResponseBody<ResBody>, S::Error>;

    /// Always ready. The inner service is readied after the verdict, because readiness can hold a
    /// permit, and anyone can start an upload that stalls.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let mut inner = self.inner.clone();
        let config = Arc::clone(&self.config);
        let span = report::span(&config);
        let (head, body) = request.into_parts();

        let in_span = span.clone();
        let future = async move {
            let mut report = Report::start(&config, &span);
            let result = match config.admit(&head, body, &span).await {
                Ok(Admitted::Event(webhook)) => {
                    report.is_authentic = true;
                    #[cfg(feature = "metrics")]
                    {
                        report.secret_position = webhook.secret_position();
                    }
                    let result = async {
                        poll_fn(|cx| inner.poll_ready(cx)).await?;
                        inner.call(forward(&config, head, webhook)).await
                    }
                    .await;
                    result.map(|response| response.map(ResponseBody::inner))
                }
                Ok(Admitted::Answered(outcome, answer)) => {
                    report.outcome = Some(outcome);
                    Ok(answer.into_response().map(ResponseBody::own))
                }
                Err(rejection) => Ok(rejection.into_http().map(ResponseBody::own)),
            };
            report.finish(result.as_ref().ok());
            result
        };
        ResponseFuture::new(future).in_span(in_span)
    }
}

#[inline]
fn forward(config: &Config, head: Parts, webhook: VerifiedWebhook) -> Request<Full<Bytes>> {
    let body = if head.method == http::Method::GET { Bytes::new() } else { webhook.body().clone() };
    let mut request = Request::from_parts(head, Full::new(body));
    if webhook.is_unwrapped() {
        let (headers, event) = (request.headers_mut(), webhook.body());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type_of(event)));
        headers.insert(CONTENT_LENGTH, event.len().into());
    }
    // Our limit has been applied, and axum's own 2 MiB would be a second, hidden one.
    #[cfg(feature = "axum")]
    if webhook.body().len() > 2 << 20 {
        axum::extract::DefaultBodyLimit::disable().apply(&mut request);
    }
    if let Some(types) = &config.event_types {
        request.extensions_mut().insert(types.clone());
    }
    request.extensions_mut().insert(webhook);
    request
}

impl<S: fmt::Debug> fmt::Debug for Webhook<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhook")
            .field("inner", &self.inner)
            .field("provider", &self.config.provider)
            .finish_non_exhaustive()
    }
}
