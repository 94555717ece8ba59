//! What a worker's handler returns.

use std::borrow::Cow;
use std::error::Error;
use std::fmt;
use std::time::Duration;

use super::lifecycle::Transition;
use crate::error::BoxError;
use crate::runtime::bounded;
use crate::verdict::{Next, Verdict};

/// A short text that a handler returns when it succeeds, such as `applied` or `stale`. It is
/// logged, and stored as the event's [`note`](super::Summary::note).
///
/// You need not name this type. Return `Ok` of a `&'static str` or a `String`, or `Ok(())` for no
/// note.
#[derive(Clone, Debug)]
pub struct Note(pub(super) Option<Cow<'static, str>>);

impl From<()> for Note {
    fn from((): ()) -> Self {
        Self(None)
    }
}

impl From<&'static str> for Note {
    fn from(name: &'static str) -> Self {
        Self(Some(name.into()))
    }
}

impl From<String> for Note {
    fn from(name: String) -> Self {
        Self(Some(name.into()))
    }
}

/// Why an attempt failed, and what happens next.
///
/// `?` turns any error into a failure that is retried with backoff. The exceptions are errors with
/// a [`Permanent`], a [`RetryAfter`] or a [`ParseError`](crate::verify::ParseError) in their chain.
/// No retry would fix a `ParseError`, so it makes the event dead at once. The error's text is
/// stored and logged.
///
/// ```
/// use std::time::Duration;
/// use tower_webhook::inbox::{Attempt, Failure, Status};
/// use tower_webhook::{VerifiedWebhook, store::MemoryStore, testing};
///
/// async fn charge(event: VerifiedWebhook, _: Attempt<MemoryStore>, _: ()) -> Result<(), Failure> {
///     match event.event_type() {
///         Some("declined") => Err(Failure::permanent("the card was declined")),
///         Some("busy") => Err(Failure::retry_after(Duration::from_secs(60), "rate limited")),
///         _ => Err(std::io::Error::other("the bank is down"))?, // retried with backoff
///     }
/// }
///
/// # #[tokio::main] async fn main() {
/// let event = testing::event(r#"{"type":"declined"}"#);
/// assert_eq!(testing::run_handler(&MemoryStore::new(), (), charge, event).await.status, Status::Dead);
/// # }
/// ```
pub struct Failure {
    error: BoxError,
    next: Next,
}

/// An error that makes the event dead at once, wherever it is in an error's chain. It is
/// [`Failure::permanent`] for handlers that return `anyhow::Result` or an error of their own.
///
/// ```
/// # use tower_webhook::inbox::{Permanent, RetryAfter};
/// # fn charge(status: u16) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
/// match status {
///     402 => Err(Permanent::new("the card was declined"))?,
///     429 => Err(RetryAfter::new(std::time::Duration::from_secs(60), "rate limited"))?,
///     _ => Ok(()),
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{}", text(.0))]
pub struct Permanent(#[source] Verdict);

/// An error that asks for a retry after a delay, wherever it is in an error's chain. It is
/// [`Failure::retry_after`] for handlers that return `anyhow::Result` or an error of their own.
#[derive(Debug, thiserror::Error)]
#[error("{}", text(.0))]
pub struct RetryAfter(#[source] Verdict);

impl Permanent {
    /// Wraps an error, or a message.
    pub fn new(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(Verdict { next: Next::Never, cause: Some(error.into()) })
    }
}

impl RetryAfter {
    /// Wraps an error, or a message.
    pub fn new(delay: Duration, error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(Verdict { next: Next::After(bounded(delay)), cause: Some(error.into()) })
    }
}

fn text(verdict: &Verdict) -> String {
    verdict.cause.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn causes(error: &BoxError) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source()).take(64)
}

impl Failure {
    /// Gives up: the event is dead until someone replays it.
    pub fn permanent(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { error: error.into(), next: Next::Never }
    }

    /// Tries again after `delay` instead of the backoff. This does not count towards
    /// [`max_attempts`](super::Worker::max_attempts); [`max_wait`](super::Worker::max_wait) limits
    /// it instead.
    pub fn retry_after(delay: Duration, error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { error: error.into(), next: Next::After(bounded(delay)) }
    }

    /// Keeps a failure that the handler could not help from counting towards `max_attempts`.
    pub(super) fn uncounted(self) -> Self {
        match self.next {
            Next::Backoff => Self { next: Next::After(Duration::from_secs(5)), ..self },
            _ => self,
        }
    }

    /// Whether the failure is an ordinary one, with an error in its chain that passes `predicate`.
    pub(super) fn is_caused_by(&self, predicate: fn(&(dyn Error + 'static)) -> bool) -> bool {
        matches!(self.next, Next::Backoff)
            && (predicate(&*self.error) || causes(&self.error).any(predicate))
    }

    pub(super) fn transition(&self) -> Transition {
        let error = self.to_string();
        match self.next {
            Next::Backoff => Transition::Retry { error },
            Next::After(delay) => Transition::Snooze { delay, error },
            Next::Never => Transition::Dead { error },
        }
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let verdict = causes(&error).find_map(|cause| cause.downcast_ref::<Verdict>());
        let next = verdict.map_or(Next::Backoff, |verdict| verdict.next);
        Self { error, next }
    }
}

/// The error and its causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.error.to_string();
        for cause in causes(&self.error).filter(|cause| !cause.is::<Verdict>()) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("error", &self.to_string())
            .field("next", &self.next)
            .finish()
    }
}
