//! Logs each delivery, and counts it in the metrics.

use std::sync::Arc;

use http::{Response, StatusCode};
#[cfg(feature = "metrics")]
use tokio::time::Instant;
use tracing::Span;
use tracing::field::Empty;

use super::{Config, Outcome, Receipt, Rejection};
use crate::text::loggable;
use crate::verify::VerifiedWebhook;

pub(super) fn span(config: &Config) -> Span {
    tracing::info_span!(
        "delivery",
        endpoint = config.endpoint.as_deref(),
        provider = config.provider.name(),
        tenant = Empty,
        id = Empty,
        event_type = Empty,
        secret = Empty,
        outcome = Empty,
    )
}

pub(super) fn describe(span: &Span, webhook: &VerifiedWebhook) {
    // In one call, since a subscriber pays for each.
    tracing::record_all!(
        span,
        tenant = webhook.tenant().map(loggable).as_deref(),
        id = &*loggable(webhook.id()),
        event_type = webhook.event_type().map(loggable).as_deref(),
        secret = webhook.secret_position(),
    );
}

/// Reports one delivery exactly once, also if its future is dropped.
pub(super) struct Report<'a> {
    config: &'a Config,
    span: &'a Span,
    pub(super) outcome: Option<Outcome>,
    pub(super) is_authentic: bool,
    #[cfg(feature = "metrics")]
    pub(super) secret_position: Option<usize>,
    #[cfg(feature = "metrics")]
    started: Instant,
}

impl<'a> Report<'a> {
    pub(super) fn start(config: &'a Config, span: &'a Span) -> Self {
        Self {
            config,
            span,
            outcome: None,
            is_authentic: false,
            #[cfg(feature = "metrics")]
            secret_position: None,
            #[cfg(feature = "metrics")]
            started: Instant::now(),
        }
    }

    pub(super) fn finish<B>(self, response: Option<&Response<B>>) {
        let status = response.map(Response::status);
        let rejection = response.and_then(|response| response.extensions().get::<Rejection>());
        let receipt = response.and_then(|response| response.extensions().get::<Receipt>());
        let outcome = match self.outcome.or(receipt.and_then(|receipt| receipt.outcome)) {
            _ if rejection.is_some() => Outcome::Refused,
            Some(outcome) => outcome,
            None if status.is_some_and(|status| status.is_success()) => Outcome::Handled,
            None => Outcome::HandlerFailed,
        };
        self.emit(outcome, status, rejection, receipt.map(|receipt| &receipt.endpoint));
        std::mem::forget(self);
    }

    fn emit(
        &self,
        outcome: Outcome,
        status: Option<StatusCode>,
        rejection: Option<&Rejection>,
        inner_endpoint: Option<&Arc<str>>,
    ) {
        #[cfg(feature = "metrics")]
        self.measure(outcome, rejection, self.config.endpoint.as_ref().or(inner_endpoint));
        #[cfg(feature = "dashboard")]
        if let Some(rejection) = rejection {
            let endpoint = self.config.endpoint.as_ref().or(inner_endpoint);
            super::refusals::count(endpoint, self.config.provider.name(), rejection.cause());
        }
        let endpoint = inner_endpoint.filter(|_| self.config.endpoint.is_none());
        tracing::record_all!(
            self.span,
            endpoint = endpoint.map(|name| &**name),
            outcome = outcome.name()
        );

        let status = status.map(|status| status.as_u16());
        let cause = rejection.map_or(outcome.name(), Rejection::cause);
        let anyone_can_cause = !self.is_authentic && outcome != Outcome::Ignored;
        let unlogged = if anyone_can_cause { self.config.throttle.admit(cause) } else { Some(0) };
        let Some(unlogged) = unlogged.map(|count| (count > 0).then_some(count)) else {
            return;
        };
        match rejection {
            Some(
                error @ (Rejection::Store(_) | Rejection::Lookup(_) | Rejection::BatchNeedsInbox),
            ) => {
                tracing::error!(status, cause, unlogged, "delivery refused: {error}");
            }
            Some(error) => tracing::warn!(status, cause, unlogged, "delivery refused: {error}"),
            None if matches!(outcome, Outcome::HandlerFailed | Outcome::Abandoned) => {
                tracing::warn!(status, unlogged, "delivery not acknowledged");
            }
            None => tracing::info!(status, unlogged, "delivery acknowledged"),
        }
    }

    #[cfg(feature = "metrics")]
    fn measure(
        &self,
        outcome: Outcome,
        rejection: Option<&Rejection>,
        endpoint: Option<&Arc<str>>,
    ) {
        use metrics::{Label, SharedString};

        let endpoint: SharedString = endpoint.map_or("".into(), |name| Arc::clone(name).into());
        let mut labels = vec![
            Label::new("endpoint", endpoint),
            Label::new("provider", self.config.provider.name().to_owned()),
        ];
        metrics::histogram!("webhook_answer_seconds", labels.clone())
            .record(self.started.elapsed());
        labels.extend([
            Label::new("outcome", outcome.name()),
            Label::new("cause", rejection.map_or("", Rejection::cause)),
            Label::new("secret", self.secret_position.map(|n| n.to_string()).unwrap_or_default()),
        ]);
        metrics::counter!("webhook_deliveries_total", labels).increment(1);
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        let outcome =
            if std::thread::panicking() { Outcome::HandlerFailed } else { Outcome::Abandoned };
        self.emit(outcome, None, None, None);
    }
}
