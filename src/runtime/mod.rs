//! What the layers, the inbox and the stores share: group commits, leases and time limits.

pub(crate) mod batcher;
pub(crate) mod clock;
pub(crate) mod lease;
pub(crate) mod shutdown;
pub(crate) mod supervise;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;

use crate::error::StoreError;

/// How long a sender waits for a store. Several providers hang up after 5 s, and the 503 should
/// reach them first.
pub(crate) const STORE_DEADLINE: Duration = Duration::from_millis(4500);

/// Work on a larger body would hold up the other tasks of its thread for too long.
pub(crate) fn is_quick(bytes: usize) -> bool {
    bytes <= 512 << 10
}

/// Runs `work`, which reads `bytes` bytes, on the blocking pool if that is many.
pub(crate) async fn offload<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if is_quick(bytes) {
        return work();
    }
    let Ok(runtime) = Handle::try_current() else {
        return work();
    };
    match runtime.spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Like `tokio::time::timeout`, but a future that is ready at once pays for no clock reading.
pub(crate) async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = future => Some(done),
        () = async { tokio::time::sleep(limit).await } => None,
    }
}

pub(crate) async fn store_within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let late = || Err(StoreError::new(format!("no answer within {limit:?}")));
    within(limit, call).await.unwrap_or_else(late)
}

/// Bounds a duration that a user gave, so that adding it to a time cannot overflow.
pub(crate) fn bounded(duration: Duration) -> Duration {
    duration.min(Duration::from_secs(100 * 365 * 24 * 3600))
}

/// Bounds a duration, and rounds it up to the whole milliseconds that stores keep.
pub(crate) fn round_to_millis(duration: Duration) -> Duration {
    Duration::from_millis(bounded(duration).as_micros().div_ceil(1000) as u64)
}

/// No user code runs under these locks, so a poisoned one still holds sound data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From the operating system, so that replicas never share a token.
pub(crate) fn random() -> i64 {
    getrandom::u64().expect("the operating system provides random numbers") as i64
}
