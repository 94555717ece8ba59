use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::try_join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::Service;
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::{Config, DedupLayer, DedupStore, Mark, Marked};
use crate::error::StoreError;
use crate::layer::{Outcome, Receipt, Rejection, ResponseBody, ResponseFuture};
use crate::provider::Answer;
use crate::runtime::lease::Renew;
use crate::runtime::supervise::Stopped;
use crate::runtime::{STORE_DEADLINE, offload, random, store_within};
use crate::verify::{EventKey, VerifiedWebhook};

/// For how long a success that the store failed to record is tried again, once a second.
const RECORD_RETRIES: u32 = 300;

/// The service that [`DedupLayer`] makes.
pub struct Dedup<S, Store> {
    pub(super) inner: S,
    pub(super) layer: DedupLayer<Store>,
}

impl<S, Store, ReqBody, ResBody> Service<Request<ReqBody>> for Dedup<S, Store>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    Store: DedupStore,
    ReqBody: Send + 'static,
    ResBody: Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<ResponseBody<ResBody>, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        // Only the original has been through `poll_ready`.
        let clone = self.clone();
        let Self { mut inner, layer } = std::mem::replace(self, clone);
        let running = layer.config.running.clone();

        let future = async move {
            let endpoint = &layer.config.endpoint;
            let own = |result: Result<(Outcome, Answer), Rejection>| {
                Receipt::respond(endpoint, result).map(ResponseBody::own)
            };
            let claim = match layer.claim(request.extensions_mut().get_mut()).await {
                Ok(ControlFlow::Continue(claim)) => claim,
                Ok(ControlFlow::Break(answer)) => return Ok(own(Ok((Outcome::Duplicate, answer)))),
                Err(rejection) => return Ok(own(Err(rejection))),
            };

            let handler = async move { inner.call(request).await };
            let succeeded = |result: &Result<Response<ResBody>, S::Error>| {
                result.as_ref().is_ok_and(|response| response.status().is_success())
            };
            // The handler has a task of its own from the start. If it moved to one only when the
            // sender hung up, it would lose the caller's task-locals half-way, and only then.
            let own_layer = layer.clone();
            let task = async move { own_layer.run(claim, handler, succeeded).await };
            let result = tokio::spawn(task.in_current_span().with_current_subscriber()).await;
            let mut response = match result.unwrap_or(Err(Rejection::HandlerPanicked)) {
                Ok(result) => result?.map(ResponseBody::inner),
                Err(rejection) => return Ok(own(Err(rejection))),
            };
            let endpoint = Arc::clone(endpoint);
            response.extensions_mut().insert(Receipt { endpoint, outcome: None });
            Ok(response)
        };
        ResponseFuture::new(running.track(future)).uncancellable()
    }
}

#[derive(Clone, Copy)]
struct Claim {
    mark: Mark,
    taken: Instant,
}

impl<Store: DedupStore> DedupLayer<Store> {
    /// Breaks with the answer to a duplicate.
    async fn claim(
        &self,
        webhook: Option<&mut VerifiedWebhook>,
    ) -> Result<ControlFlow<Answer, Claim>, Rejection> {
        let webhook = webhook.ok_or_else(Rejection::missing_layer)?;
        let (config, copy) = (Arc::clone(&self.config), webhook.clone());
        let (key, former_key) =
            offload(webhook.body().len(), move || config.keys_of(&copy)).await?;
        webhook.set_key(key);

        let mark = Mark { key, token: random(), done: false, lifetime: self.config.lease };
        let taken = Instant::now();
        let marked = match former_key {
            None => self.mark(mark).await?,
            Some(former_key) => Box::pin(self.mark_unless_known(mark, former_key)).await?,
        };
        match marked {
            Marked::Written => Ok(ControlFlow::Continue(Claim { mark, taken })),
            Marked::Done => Ok(ControlFlow::Break(Outcome::Duplicate.answer(webhook))),
            Marked::InFlight => Err(Rejection::InFlight),
        }
    }

    /// Writes `mark`, unless an earlier release has marked the event under another key.
    async fn mark_unless_known(
        &self,
        mark: Mark,
        former_key: EventKey,
    ) -> Result<Marked, StoreError> {
        // A mark with no lifetime writes nothing lasting, so it serves as a read. Both are sent at
        // once, so that they can share a commit.
        let question = Mark { key: former_key, lifetime: Duration::ZERO, ..mark };
        let (marked, former) = tokio::join!(self.mark(mark), self.mark(question));
        if !matches!(marked, Ok(Marked::Written)) {
            return marked;
        }
        if !matches!(former, Ok(Marked::Written)) {
            self.release(mark).await;
        }
        former
    }

    /// Runs the handler while its claim is renewed, and records whether it `succeeded`.
    async fn run<T>(
        &self,
        claim: Claim,
        handler: impl Future<Output = T>,
        succeeded: impl FnOnce(&T) -> bool,
    ) -> Result<T, Rejection> {
        let Some(lease) = self.leases.hold(claim.mark.key, claim.mark, claim.taken) else {
            // The mark of a handler that is still running here ran out before it was renewed.
            self.release(claim.mark).await;
            return Err(Rejection::InFlight);
        };
        let limit = self.config.time_limit;
        let warn_if_lost = async {
            lease.lost().await;
            // Stopping half-way would not undo the overlap, and could add to the harm.
            tracing::warn!("the lease is lost, so a retry may run beside this handler");
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = lease.supervisor().run(handler, limit, Duration::default) => result,
            never = warn_if_lost => never,
        };

        if result.as_ref().is_ok_and(succeeded) {
            self.finish(claim.mark).await;
        } else {
            lease.end().await;
            self.release(claim.mark).await;
        }
        result.map_err(|stopped| match stopped {
            Stopped::Panicked(_) => Rejection::HandlerPanicked,
            Stopped::TimedOut => Rejection::HandlerTimeout(limit),
        })
    }

    /// A claim that cannot be released runs out by itself.
    async fn release(&self, mark: Mark) {
        if let Err(error) = self.mark(Mark { lifetime: Duration::ZERO, ..mark }).await {
            tracing::error!(%error, "could not record the handler's result");
        }
    }

    /// A success must be remembered, also if the store is down or a retry has taken the key.
    async fn finish(&self, mark: Mark) {
        let mark = Mark { done: true, lifetime: self.config.retention, ..mark };
        match store_within(STORE_DEADLINE, self.store.finish(mark)).await {
            Ok(Marked::Written | Marked::Done) => return,
            Ok(Marked::InFlight) => {
                tracing::warn!("the handler succeeded while a retry was running")
            }
            Err(error) => tracing::error!(%error, "could not record the handler's result"),
        }
        let layer = self.clone();
        let retry = async move {
            for _ in 0..RECORD_RETRIES {
                sleep(Duration::from_secs(1)).await;
                if layer.mark(mark).await.is_ok_and(|marked| marked != Marked::InFlight) {
                    return;
                }
            }
            tracing::error!("gave up recording a success; a repeat will run the handler again");
        };
        tokio::spawn(self.config.unrecorded.track(retry.in_current_span()));
    }

    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        store_within(STORE_DEADLINE, self.store.mark(mark)).await
    }
}

impl<Store: DedupStore> Renew<Mark> for Arc<Store> {
    const ON_THREAD: bool = Store::RENEW_ON_THREAD;

    async fn renew(&self, marks: &[Mark], _: Duration) -> Result<Vec<bool>, StoreError> {
        let marked = try_join_all(marks.iter().map(|mark| Store::renew(self, *mark))).await?;
        Ok(marked.into_iter().map(|marked| marked == Marked::Written).collect())
    }
}

impl Config {
    /// The event's key, and any that format 1 gave it.
    fn keys_of(
        &self,
        webhook: &VerifiedWebhook,
    ) -> Result<(EventKey, Option<EventKey>), Rejection> {
        let view = webhook.view();
        // A batch of one is refused too, so that the mistake shows before the first busy day.
        if let Some(provider) = webhook.description()
            && let Some(batch) = &provider.0.batch
            && let Some(count) = provider.items(&view).map(|items| items.len())
            && !(batch.usually_single && count == 1)
        {
            return Err(Rejection::BatchNeedsInbox);
        }
        let business_key = self.key.as_ref().and_then(|key| key.of(webhook));
        let (endpoint, business_key) = (&self.endpoint, business_key.as_deref());
        if business_key.is_none() {
            webhook.identify(&view);
        }
        Ok((webhook.key_for(endpoint, business_key), webhook.former_key(endpoint, business_key)))
    }
}

impl<S: Clone, Store> Clone for Dedup<S, Store> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<S: fmt::Debug, Store> fmt::Debug for Dedup<S, Store> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dedup").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
