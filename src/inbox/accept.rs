//! Commit, then answer.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::try_join;
use http::{Request, Response};
use http_body_util::Full;
use tokio::sync::{Mutex, Notify};
use tower::Service;

use super::record::TRACEPARENT;
use super::store::{EndpointUpdate, Rules};
use super::worker::Handover;
use super::{Inbox, InboxStore, StoredEvent};
use crate::error::StoreError;
use crate::layer::{EventTypes, Outcome, Receipt, Rejection, ResponseFuture};
use crate::provider::Answer;
use crate::runtime::batcher::Commit;
use crate::runtime::{STORE_DEADLINE, offload, store_within};
use crate::verify::{EventKey, VerifiedWebhook};

impl<S: InboxStore, B> Service<Request<B>> for Inbox<S> {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = ResponseFuture<Full<Bytes>, Infallible>;

    /// Always ready: overload is a 503, which a sender understands.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let inbox = self.clone();
        let webhook: Option<VerifiedWebhook> = request.extensions_mut().remove();
        let types: Option<EventTypes> = request.extensions_mut().remove();
        let future = async move {
            let result = inbox.answer(webhook, types).await;
            Ok(Receipt::respond(&inbox.config.endpoint, result).map(Full::new))
        };
        // Some senders never retry, so an event is stored even if its sender has hung up.
        ResponseFuture::new(self.config.accepting.track(future)).uncancellable()
    }
}

/// Lets `post(inbox)` do what `post_service(inbox)` does, since axum's error would not say why not.
#[cfg(feature = "axum")]
impl<S: InboxStore, State> axum::handler::Handler<Self, State> for Inbox<S> {
    type Future = futures_util::future::BoxFuture<'static, axum::response::Response>;

    fn call(mut self, request: axum::extract::Request, _: State) -> Self::Future {
        let answer = Service::call(&mut self, request);
        Box::pin(async { axum::response::IntoResponse::into_response(answer.await) })
    }
}

impl<S: InboxStore> Inbox<S> {
    /// Stores a webhook that you verified with [`verify`](crate::verify::verify), where there is no
    /// layer, and returns whether it was new. Acknowledge the delivery only if this succeeds.
    ///
    /// # Errors
    ///
    /// As the inbox would answer: if the body is not JSON, or the store fails.
    pub async fn accept(&self, webhook: VerifiedWebhook) -> Result<bool, Rejection> {
        Ok(self.accept_wanted(&webhook, None).await? == Outcome::Stored)
    }

    async fn answer(
        &self,
        webhook: Option<VerifiedWebhook>,
        types: Option<EventTypes>,
    ) -> Result<(Outcome, Answer), Rejection> {
        let webhook = webhook.ok_or_else(Rejection::missing_layer)?;
        let outcome = self.accept_wanted(&webhook, types).await?;
        Ok((outcome, outcome.answer(&webhook)))
    }

    async fn accept_wanted(
        &self,
        webhook: &VerifiedWebhook,
        types: Option<EventTypes>,
    ) -> Result<Outcome, Rejection> {
        let options = self.options.load();
        let context = options.trace_context.as_ref().and_then(|context| context());
        let context = context.filter(|text| !text.contains(char::is_control));
        let own_headers =
            context.map(|text| format!("{TRACEPARENT}: {text}\n")).unwrap_or_default();
        let tenant_rule = if webhook.tenant().is_some() { Rules::TENANT } else { Rules::NO_TENANT };
        let rules = options.get_rules() | tenant_rule | Rules::COMPLETE;
        let rules = rules.add_if(types.is_some(), Rules::EVENT_TYPES);
        let copy = webhook.clone();
        let split = move || options.events(&copy, types.as_ref(), &own_headers);
        let events = offload(webhook.body().len(), split).await?;
        let Some(first) = events.first() else { return Ok(Outcome::Ignored) };
        // Only an event whose id has a scope has a former key.
        let rules = rules.add_if(first.former_key.is_some(), Rules::ID_SCOPE);
        let writes = try_join(self.commit(events), self.record_rules(rules));
        let (new, ()) = store_within(STORE_DEADLINE, writes).await?;
        Ok(if new > 0 { Outcome::Stored } else { Outcome::Duplicate })
    }

    /// Returns how many of the events were new.
    pub(super) async fn commit(&self, events: Vec<StoredEvent>) -> Result<usize, StoreError> {
        let bytes = events.iter().map(|event| event.body.len() + event.headers.len()).sum();
        let new = self.inserts.submit(events, bytes).await?.into_iter().filter(|new| *new).count();
        if new > 0 {
            self.sample_backlog();
        }
        Ok(new)
    }

    /// Records the rules that applied to a delivery, so that an import can check its own against
    /// them. Nothing clears the record, because another replica may still have them.
    async fn record_rules(&self, rules: Rules) -> Result<(), StoreError> {
        let RecordedRules { bits, write_lock } = &self.config.recorded_rules;
        let is_recorded = || bits.load(Ordering::Relaxed) & rules.0 == rules.0;
        if is_recorded() {
            return Ok(());
        }
        let _guard = write_lock.lock().await;
        if !is_recorded() {
            let update = EndpointUpdate::AddRules { receiver: rules, worker: Rules::default() };
            // The box keeps this rare write out of the size of every request's future.
            Box::pin(self.store.update_endpoint(&self.config.endpoint, update)).await?;
            bits.fetch_or(rules.0, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// The [`Rules`] that this inbox has written to the store.
#[derive(Default)]
pub(super) struct RecordedRules {
    bits: AtomicI64,
    write_lock: Mutex<()>,
}

pub(super) struct Inserts<S> {
    pub(super) store: S,
    pub(super) work: Arc<Notify>,
    pub(super) handover: Arc<Handover>,
}

impl<S: InboxStore> Inserts<S> {
    async fn insert(&self, events: &[StoredEvent]) -> Result<Vec<(EventKey, i64)>, StoreError> {
        let mut inserted = None;
        // A store does not send a claim twice, so after an error the plain insert is the retry.
        if let Some(reservation) = self.handover.reserve(events)
            && let Ok(stored) = self.store.insert(events, Some(reservation.claim)).await
        {
            reservation.hand_over(events, if stored.is_claimed { &stored.new } else { &[] });
            inserted = Some(stored);
        }
        let result = match inserted {
            Some(inserted) => Ok(inserted),
            None => self.store.insert(events, None).await,
        };
        if !result.as_ref().is_ok_and(|inserted| inserted.is_claimed || inserted.new.is_empty()) {
            self.handover.withdraw();
            self.work.notify_one();
        }
        Ok(result?.new)
    }
}

impl<S: InboxStore> Commit for Inserts<S> {
    type Item = StoredEvent;
    /// Whether the event is new.
    type Output = bool;

    const CONCURRENCY: usize = S::INSERT_CONCURRENCY;

    async fn commit(&self, events: &[StoredEvent]) -> Result<Vec<bool>, StoreError> {
        let mut new: HashSet<EventKey> =
            self.insert(events).await?.into_iter().map(|(key, _)| key).collect();
        Ok(events.iter().map(|event| new.remove(&event.key)).collect())
    }
}
