//! How a delivery ended, and what its sender is told.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use super::Rejection;
use crate::provider::Answer;
use crate::verify::VerifiedWebhook;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Stored,
    Duplicate,
    Handled,
    HandlerFailed,
    Handshake,
    Ignored,
    Refused,
    /// The sender hung up before the answer.
    Abandoned,
}

impl Outcome {
    /// How to acknowledge `webhook`.
    pub(crate) fn answer(self, webhook: &VerifiedWebhook) -> Answer {
        let own = webhook.description().and_then(|provider| provider.own_answer(&webhook.view()));
        own.unwrap_or_else(|| {
            Answer::json(match self {
                Self::Duplicate => r#"{"received":true,"duplicate":true}"#,
                Self::Ignored => r#"{"received":true,"ignored":true}"#,
                _ => r#"{"received":true,"duplicate":false}"#,
            })
        })
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Duplicate => "duplicate",
            Self::Handled => "handled",
            Self::HandlerFailed => "handler-failed",
            Self::Handshake => "handshake",
            Self::Ignored => "ignored",
            Self::Refused => "refused",
            Self::Abandoned => "abandoned",
        }
    }
}

/// A dedup layer or an inbox puts this into its response, so that `WebhookLayer` can log the
/// outcome.
#[derive(Clone)]
pub(crate) struct Receipt {
    pub(crate) endpoint: Arc<str>,
    pub(crate) outcome: Option<Outcome>,
}

impl Receipt {
    pub(crate) fn respond(
        endpoint: &Arc<str>,
        result: Result<(Outcome, Answer), Rejection>,
    ) -> Response<Bytes> {
        let (outcome, mut response) = match result {
            Ok((outcome, answer)) => (Some(outcome), answer.into_response()),
            Err(rejection) => (None, rejection.into_http()),
        };
        let endpoint = Arc::clone(endpoint);
        response.extensions_mut().insert(Self { endpoint, outcome });
        response
    }
}
