//! Follows a store's clock without believing its jumps.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// A reading may be this far off merely because the answer was slow.
const TOLERANCE: Duration = Duration::from_secs(20);

/// Compares a store's clock with this process's monotonic one.
#[derive(Clone, Copy)]
pub(crate) struct StoreClock {
    read_at: Instant,
    reading: SystemTime,
    /// The reading, minus the forward jumps that have not been caught up with yet.
    steady: SystemTime,
}

impl StoreClock {
    pub(crate) fn new(reading: SystemTime) -> Self {
        Self { read_at: Instant::now(), reading, steady: reading }
    }

    /// Returns whether the store's clock has jumped ahead since the last reading.
    pub(crate) fn update(&mut self, reading: SystemTime) -> bool {
        let jumped = reading > self.reading + self.read_at.elapsed() + TOLERANCE;
        *self = Self { read_at: Instant::now(), reading, steady: self.advanced().min(reading) };
        jumped
    }

    /// The latest time that the store's clock can credibly show now. Never prune by a later time.
    pub(crate) fn ceiling(&self) -> SystemTime {
        self.advanced() + TOLERANCE
    }

    /// This runs 10% faster than real time, so that it keeps up with a clock that drifts, and in
    /// the end catches up with one that has jumped for good.
    fn advanced(&self) -> SystemTime {
        let elapsed = self.read_at.elapsed();
        self.steady + elapsed + elapsed / 10
    }
}
