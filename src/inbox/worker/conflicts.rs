//! Retries transactions that lost to a concurrent one, without counting a failure.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::runtime::{lock, random};

/// After this many conflicts in one worker, an event's further conflicts count as failures.
const MAX_CONFLICTS: u32 = 32;
const MAX_DELAY: Duration = Duration::from_millis(250);

/// If another worker finishes an event, its count here is never removed.
const MAX_TRACKED_EVENTS: usize = 10_000;

/// The number of conflicts of each unfinished event, by the event's number.
#[derive(Default)]
pub(super) struct ConflictCounts(Mutex<BTreeMap<i64, u32>>);

impl ConflictCounts {
    /// Counts a conflict, and returns a random delay for the retry unless the limit is reached.
    pub(super) fn add_conflict(&self, number: i64) -> Option<Duration> {
        let mut counts = lock(&self.0);
        if counts.len() >= MAX_TRACKED_EVENTS && !counts.contains_key(&number) {
            counts.pop_first();
        }
        let count = counts.entry(number).or_default();
        *count = count.saturating_add(1);
        let longest = Duration::from_millis(1 << (*count).min(16)).min(MAX_DELAY);
        (*count <= MAX_CONFLICTS).then(|| longest / 256 * u32::from(random() as u8))
    }

    pub(super) fn remove_event(&self, number: i64) {
        lock(&self.0).remove(&number);
    }
}
