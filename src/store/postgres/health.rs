//! Classifies PostgreSQL's errors, and shares what they show among the store's connections.

use std::error::Error;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sqlx::error::DatabaseError;

use crate::runtime::{lock, within};

/// What one failed connection says about all the others to the same server.
#[derive(Default)]
pub(super) struct Health {
    failed_at: Mutex<Option<Instant>>,
    /// When the latest statement that got no answer was sent.
    silent_at: Mutex<Option<Instant>>,
    /// When an attempt to connect last timed out, as it does at a connection limit.
    pub(super) refused_at: Mutex<Option<Instant>>,
}

impl Health {
    /// Waits for the server's answer, and takes note if the connection is at fault.
    pub(super) async fn observe<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        let sent_at = Instant::now();
        let result = within(limit, call).await.unwrap_or_else(|| {
            *lock(&self.silent_at) = Some(sent_at);
            let message = format!("no answer within {limit:?}");
            Err(std::io::Error::new(std::io::ErrorKind::TimedOut, message).into())
        });
        if result.as_ref().is_err_and(is_unusable) {
            *lock(&self.failed_at) = Some(Instant::now());
        }
        result
    }

    pub(super) fn failed_since(&self, time: Instant) -> bool {
        lock(&self.failed_at).is_some_and(|at| at >= time)
    }

    pub(super) fn has_timed_out_since(&self, time: Instant) -> bool {
        lock(&self.silent_at).is_some_and(|at| at >= time)
    }
}

/// Whether the connection is broken, or leads to a server that has become read-only.
pub(super) fn is_unusable(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_))
        || has_code(error, &["57P", "08", "25006"])
}

/// Whether the server's SQLSTATE starts with one of these.
pub(super) fn has_code(error: &sqlx::Error, codes: &[&str]) -> bool {
    let found = error.as_database_error().and_then(|error| error.code());
    found.is_some_and(|found| codes.iter().any(|code| found.starts_with(code)))
}

/// Whether `error` is a serialization failure or a deadlock. `anyhow` hides the `sqlx::Error` that
/// it wraps, and shows only its source.
pub(super) fn is_conflict(error: &(dyn Error + 'static)) -> bool {
    let code = error.downcast_ref::<Box<dyn DatabaseError>>().and_then(|error| error.code());
    matches!(code.as_deref(), Some("40001" | "40P01"))
}
