//! Limits the log lines that strangers can cause.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::lock;

/// Anyone can cause a refusal, so each cause gets this many lines in each window.
const LINES_PER_WINDOW: u64 = 20;
const WINDOW: Duration = Duration::from_secs(60);

/// For each cause, when its window began and how often it has occurred since.
#[derive(Default)]
pub(super) struct Throttle(Mutex<HashMap<&'static str, (Instant, u64)>>);

impl Throttle {
    /// `None` to stay silent, or else how many lines were left out before this one.
    pub(super) fn admit(&self, cause: &'static str) -> Option<u64> {
        let now = Instant::now();
        let mut windows = lock(&self.0);
        let (began, count) = windows.entry(cause).or_insert((now, 0));
        let mut unlogged = 0;
        if now - *began >= WINDOW {
            unlogged = count.saturating_sub(LINES_PER_WINDOW);
            (*began, *count) = (now, 0);
        }
        *count += 1;
        (*count <= LINES_PER_WINDOW).then_some(unlogged)
    }
}
