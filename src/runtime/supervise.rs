//! Runs a user's handler, for the inbox and the dedup layer alike.

use std::any::Any;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::sleep;
use tracing::Span;

use super::lock;

/// Catches a handler's panic, stops it at its time limit, and reports if it blocks its thread.
pub(crate) struct Supervisor {
    span: Span,
    longest_poll: Duration,
    /// When the poll that is in progress began.
    polled_at: Mutex<Option<Instant>>,
}

/// Why a handler gave no result.
pub(crate) enum Stopped {
    Panicked(String),
    TimedOut,
}

impl Supervisor {
    pub(super) fn new(lease: Duration) -> Self {
        let longest_poll = (lease / 3).min(Duration::from_secs(1));
        Self { span: Span::current(), longest_poll, polled_at: Mutex::new(None) }
    }

    /// `uncounted` gives the time so far that does not count towards `limit`.
    pub(crate) async fn run<T>(
        &self,
        handler: impl Future<Output = T>,
        limit: Duration,
        uncounted: impl Fn() -> Duration,
    ) -> Result<T, Stopped> {
        let mut handler = pin!(AssertUnwindSafe(handler).catch_unwind());
        let watched = poll_fn(|cx| {
            *lock(&self.polled_at) = Some(Instant::now());
            let poll = handler.as_mut().poll(cx);
            let polled_at = lock(&self.polled_at).take();
            self.warn_of(polled_at.filter(|at| at.elapsed() >= self.longest_poll));
            poll
        });
        let overdue = async {
            sleep(limit).await;
            let mut granted = Duration::ZERO;
            while let more = uncounted().saturating_sub(granted)
                && !more.is_zero()
            {
                granted += more;
                sleep(more).await;
            }
        };
        tokio::select! {
            biased;
            result = watched => result.map_err(|panic| Stopped::Panicked(message(&*panic))),
            () = overdue => Err(Stopped::TimedOut),
        }
    }

    /// The lease renewer calls this, since a handler that blocks for good never ends its poll.
    pub(super) fn warn_if_blocked(&self) {
        let polled_at = lock(&self.polled_at).take_if(|at| at.elapsed() >= self.longest_poll);
        self.warn_of(polled_at);
    }

    fn warn_of(&self, blocked_since: Option<Instant>) {
        if let Some(since) = blocked_since {
            tracing::warn!(
                parent: &self.span,
                blocked_for = ?since.elapsed(),
                "a handler blocked its thread, which delays other tasks and its own time limit; \
                 move blocking work to `tokio::task::spawn_blocking`"
            );
        }
    }
}

fn message(panic: &(dyn Any + Send)) -> String {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("(no message)").to_owned()
}
