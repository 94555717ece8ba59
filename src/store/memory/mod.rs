mod dedup;
mod events;
mod inbox;
mod query;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::time::Instant;

/// Keeps everything in this process, and forgets it when the process stops.
///
/// For dedup it suits a single process that can bear a repeat after a restart. It holds up to a
/// million keys; past that it forgets the oldest finished one, and logs how young that was. As an
/// inbox it is for tests only, since an acknowledged event dies with the process; its first
/// event logs a warning.
///
/// It tells time by tokio's clock, so tests can pause and advance it.
#[derive(Clone)]
pub struct MemoryStore(Arc<Memory>);

struct Memory {
    marks: Mutex<dedup::Marks>,
    events: Mutex<events::Events>,
    started: (Instant, i64),
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::with_key_limit(1_000_000)
    }

    /// An empty store that holds up to `keys` dedup keys, at about 130 bytes each.
    pub fn with_key_limit(keys: usize) -> Self {
        Self(Arc::new(Memory {
            marks: Mutex::new(dedup::Marks::new(keys)),
            events: Mutex::default(),
            started: (Instant::now(), super::to_unix(SystemTime::now())),
        }))
    }

    /// Milliseconds since 1970, but never going back.
    fn now_millis(&self) -> i64 {
        let (instant, unix) = self.0.started;
        unix + instant.elapsed().as_millis() as i64
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
