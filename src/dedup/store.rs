use std::time::Duration;

use crate::error::StoreError;
use crate::verify::EventKey;

/// Remembers which events are being handled, and which are done.
///
/// Claiming, renewing, finishing and releasing are all the same atomic, conditional write. This
/// is a whole implementation, although it never frees its memory:
///
/// ```
/// use std::{collections::HashMap, sync::Mutex, time::Instant};
/// use tower_webhook::dedup::{DedupStore, Mark, Marked};
/// use tower_webhook::{store::StoreError, verify::EventKey};
///
/// #[derive(Default)]
/// struct Marks(Mutex<HashMap<EventKey, (Mark, Instant)>>);
///
/// impl DedupStore for Marks {
///     async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
///         let mut marks = self.0.lock().unwrap();
///         match marks.get(&mark.key).filter(|(old, at)| at.elapsed() < old.lifetime) {
///             Some((old, _)) if old.done => Ok(Marked::Done),
///             Some((old, _)) if old.token != mark.token => Ok(Marked::InFlight),
///             _ => {
///                 marks.insert(mark.key, (mark, Instant::now()));
///                 Ok(Marked::Written)
///             }
///         }
///     }
/// }
///
/// # #[tokio::main] async fn main() {
/// // This check needs the feature `conformance`.
/// let store = Marks::default();
/// # #[cfg(feature = "conformance")]
/// tower_webhook::testing::check_dedup_store(&store, &store).await;
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold dedup keys",
    note = "pass one of the stores in `tower_webhook::store` by value; they are cheap to clone",
    note = "their `connect` is async and can fail: `RedisStore::connect(url).await?`"
)]
pub trait DedupStore: Send + Sync + 'static {
    /// Whether to call [`renew`](Self::renew) from a separate thread and runtime, where handlers
    /// that block cannot delay it. It must then share no connection with [`mark`](Self::mark).
    const RENEW_ON_THREAD: bool = false;

    /// Writes `mark` if the key has no live mark, or has an unfinished one with the same token.
    /// Otherwise it changes nothing, and says what is there.
    ///
    /// The check and the write must be one atomic step, across every process that shares the
    /// store, and durable before it returns.
    fn mark(&self, mark: Mark) -> impl Future<Output = Result<Marked, StoreError>> + Send;

    /// The same as [`mark`](Self::mark), called to extend the mark of a handler that is running.
    fn renew(&self, mark: Mark) -> impl Future<Output = Result<Marked, StoreError>> + Send {
        self.mark(mark)
    }

    /// The same as [`mark`](Self::mark), called when the handler has succeeded. The event is then
    /// done whoever holds its key, so a store may skip the check if that is faster.
    fn finish(&self, mark: Mark) -> impl Future<Output = Result<Marked, StoreError>> + Send {
        self.mark(mark)
    }
}

/// What to record for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The event.
    pub key: EventKey,
    /// Tells one delivery's marks from another's.
    pub token: i64,
    /// Whether the handler has succeeded.
    pub done: bool,
    /// How long the mark stays live, by the store's clock. Zero releases the key.
    pub lifetime: Duration,
}

/// The answer to [`DedupStore::mark`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marked {
    /// The mark was written.
    Written,
    /// Another token holds the key.
    InFlight,
    /// The event is done.
    Done,
}
