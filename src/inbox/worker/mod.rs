//! A worker's settings. [`dispatch`] puts its parts together.

mod conflicts;
mod dead_notices;
mod diagnostics;
mod dispatch;
mod failing_lanes;
mod handover;
mod overdue;
mod registry;
mod report;
mod results;
mod retention;
mod run;
mod slots;
mod suspects;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tracing::Span;

pub use self::dead_notices::DeadEvent;
pub(super) use self::handover::Handover;
use super::handlers::Routes;
use super::lifecycle::Policy;
use super::{Inbox, InboxStore};
use crate::runtime::{bounded, lease, round_to_millis};
use crate::verify::VerifiedWebhook;

/// Takes an inbox's events and runs a handler on them. Made by [`Inbox::worker`] or
/// [`Handlers::worker`](super::Handlers::worker).
///
/// Any number of workers, in any number of processes, may share an inbox.
///
/// ```
/// use std::time::Duration;
/// use tower_webhook::inbox::{Attempt, Failure};
/// use tower_webhook::{Inbox, VerifiedWebhook, store::MemoryStore};
///
/// async fn on_event(event: VerifiedWebhook, attempt: Attempt<MemoryStore>) -> Result<(), Failure> {
///     println!("attempt {} at {:?}", attempt.number(), event.id());
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() {
/// # let shutdown_signal = async {};
/// let worker = Inbox::new("payments", MemoryStore::new())
///     .worker(on_event)
///     .concurrency(8)
///     .time_limit(Duration::from_secs(60))
///     .on_dead(async |event| eprintln!("{:?} is dead: {:?}", event.id, event.error));
/// worker.run(shutdown_signal).await;
/// # }
/// ```
#[must_use = "a worker does nothing until you await `run`"]
pub struct Worker<S: InboxStore> {
    inbox: Inbox<S>,
    routes: Routes<S>,
    on_dead: Option<Arc<OnDead>>,
    make_span: Option<Box<MakeSpan>>,
    concurrency: usize,
    lease: Duration,
    time_limit: Duration,
    poll_interval: Duration,
    grace: Duration,
    policy: Policy,
    body_retention: Option<Duration>,
    key_retention: Option<Duration>,
    /// Whether it is a test's worker, for which other workers must not wait.
    is_transient: bool,
}

type OnDead = dyn Fn(DeadEvent) -> BoxFuture<'static, ()> + Send + Sync;
type MakeSpan = dyn Fn(&VerifiedWebhook) -> Span + Send + Sync;

impl<S: InboxStore> Worker<S> {
    pub(super) fn new(inbox: Inbox<S>, routes: Routes<S>) -> Self {
        Self {
            inbox,
            routes,
            on_dead: None,
            make_span: None,
            concurrency: 32,
            lease: lease::DEFAULT,
            time_limit: Duration::from_secs(5 * 60),
            poll_interval: Duration::from_secs(1),
            grace: Duration::from_secs(25),
            policy: Policy::default(),
            body_retention: None,
            key_retention: None,
            is_transient: false,
        }
    }

    pub(crate) fn inbox(&self) -> &Inbox<S> {
        &self.inbox
    }

    pub(crate) fn into_transient(self) -> Self {
        Self { is_transient: true, ..self }
    }

    /// Works until `shutdown` completes. Running handlers then get the [grace](Self::grace)
    /// period to finish, and the rest are handed back without losing an attempt.
    ///
    /// It never gives up on a store that is down. It also applies the
    /// [retention](Self::retention).
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        // The future is large, and would otherwise be copied across the caller's stack.
        Box::pin(dispatch::run(self, shutdown)).await;
    }

    /// Calls `callback` when an event or a follow-up ends dead, whatever the cause. One replica calls
    /// it, and it may take 30 s. If that process stops before the callback ends, a worker calls it
    /// again within a minute. It is also called for events that died while no worker had a callback.
    pub fn on_dead<F>(mut self, callback: impl Fn(DeadEvent) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.on_dead = Some(Arc::new(move |event| Box::pin(callback(event))));
        self
    }

    /// Makes each attempt's span, in place of the usual one. To continue the delivery's trace, set
    /// the span's parent from the header that [`Inbox::trace_context`] stored.
    ///
    /// The worker fills in the fields `outcome` and `otel.status_code`, if you declare them as
    /// `tracing::field::Empty`. A body of more than 128 KiB has not been read yet, and is empty.
    pub fn make_span_with(
        mut self,
        make_span: impl Fn(&VerifiedWebhook) -> Span + Send + Sync + 'static,
    ) -> Self {
        self.make_span = Some(Box::new(make_span));
        self
    }

    /// How many handlers run at once. Default: 32.
    ///
    /// When all are busy, up to 4 more may start, each for a [lane](Inbox::lane) that has nothing
    /// running. With a concurrency of 1, none may.
    ///
    /// Retries may take half of the handlers, and so may each kind of follow-up. Together they may
    /// take three quarters, so that new deliveries still run while another system is down. The
    /// [manual](crate::manual::tenants) has the exceptions.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.concurrency = handlers.clamp(1, 1 << 20);
        self
    }

    /// After this many failed attempts an event is dead. Default: 25, which spans about three days.
    ///
    /// Crashes are counted apart: an event is dead after at least four in a row, the last of them
    /// while no other handler in the process was running.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.policy.max_attempts = attempts;
        self
    }

    /// Once the delays that a handler asked for with [`RetryAfter`](super::RetryAfter) add up to
    /// this, the next one makes the event dead. Each delay counts as at least 1 s. Default: 7 days.
    pub fn max_wait(mut self, total: Duration) -> Self {
        self.policy.max_wait = bounded(total);
        self
    }

    /// The wait before a retry doubles from `first` up to `longest`, give or take 20%.
    /// Default: 5 s up to 6 h.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.policy.first_backoff, self.policy.longest_backoff) = (first, bounded(longest));
        self
    }

    /// A handler that runs longer is stopped, and its attempt fails. Default: 5 minutes.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = bounded(limit);
        self
    }

    /// How long a crashed worker's events wait before they run again. The lease is renewed at each
    /// third of it, and a handler whose lease cannot be renewed is stopped. Default: 30 s.
    pub fn lease(mut self, length: Duration) -> Self {
        self.lease = lease::length(length);
        self
    }

    /// How often to look for retries that are due, replays, and events that other processes
    /// accepted. Those that this inbox or a clone accepts start at once. Default: 1 s.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = bounded(interval).max(Duration::from_millis(1));
        self
    }

    /// How long shutdown waits for running handlers. Handing the rest back takes at most 4.5 s
    /// more. Default: 25 s, to stay within the 30 s that Kubernetes allows.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = bounded(grace);
        self
    }

    /// How long a processed or discarded event is remembered; after that a repeat counts as new.
    /// Dead and unfinished events are never pruned. Default: 31 days, as some providers resend
    /// for 30.
    ///
    /// The store records the longest retention that the endpoint has had, and a worker with no
    /// setting uses that. A shorter one applies only while its worker runs, and only after it has
    /// been set for a day or an operator has [confirmed](super::InboxQuery::confirm_retention) it.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.key_retention = Some(round_to_millis(retention));
        self
    }

    /// How long a processed or discarded event keeps its body and headers, without which it cannot
    /// be replayed. Default: 7 days, and never longer than the [retention](Self::retention), whose
    /// rules for changes also apply here.
    pub fn body_retention(mut self, retention: Duration) -> Self {
        self.body_retention = Some(round_to_millis(retention));
        self
    }
}

impl<S: InboxStore> fmt::Debug for Worker<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("inbox", &self.inbox)
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}
