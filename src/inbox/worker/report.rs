//! Tells the log, the trace and the application how attempts end.

use std::panic::AssertUnwindSafe;

use tracing::Span;
use tracing::field::Empty;

use super::DeadEvent;
use super::run::Runner;
use crate::inbox::store::{Change, Claimed};
use crate::inbox::{InboxStore, Status};
use crate::text::loggable;

impl<S: InboxStore> Runner<S> {
    pub(super) fn span(&self, claimed: &Claimed) -> Span {
        let Claimed { state, event, .. } = claimed;
        if let Some(make_span) = &self.worker.make_span {
            // A panic here would take the whole worker down, where a handler's fails one attempt.
            let make = AssertUnwindSafe(|| make_span(&event.clone().into_webhook()));
            return std::panic::catch_unwind(make).unwrap_or_else(|_| Span::none());
        }
        tracing::info_span!(
            "attempt",
            endpoint = event.endpoint,
            provider = event.provider,
            tenant = event.tenant.as_deref().map(loggable).as_deref(),
            id = &*loggable(&event.id),
            event_type = event.event_type.as_deref().map(loggable).as_deref(),
            attempt = state.attempts,
            outcome = Empty,
            otel.status_code = Empty,
        )
    }

    /// Only the worker whose change was applied gets here, so one replica reports each death.
    pub(super) fn report(
        &self,
        change: &Change,
        span: &Span,
        id: String,
        event_type: Option<String>,
    ) {
        let (status, note) = (change.state.status, change.state.note.as_deref().map(loggable));
        let note = note.as_deref();
        match status {
            Status::Processed => tracing::info!(note, "event processed"),
            Status::Failed => {
                let retry_in = change.due_in.map(tracing::field::debug);
                tracing::warn!(error = note, retry_in, "attempt failed");
            }
            Status::Dead => tracing::error!(error = note, "event is dead"),
            Status::Discarded => tracing::info!("event discarded, because it was erased"),
            _ => tracing::info!("event handed back, at no cost to its attempts"),
        }
        if matches!(status, Status::Failed | Status::Dead) {
            span.record("otel.status_code", "error");
        }

        if status == Status::Dead {
            let dead = DeadEvent {
                endpoint: self.worker.inbox.config.endpoint.to_string(),
                number: change.state.number,
                id,
                event_type,
                error: change.state.note.clone().unwrap_or_default(),
            };
            self.spawn_on_dead(dead, change.state.token, span.clone());
        }
    }
}
