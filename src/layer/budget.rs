//! Bounds the memory that unverified bodies hold together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::runtime::lock;

pub(super) struct Budget {
    ledger: Mutex<Ledger>,
    /// Checking a body can take several times its size, and more checks than cores gain nothing.
    verifiers: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { ledger: Mutex::default(), verifiers: Arc::new(Semaphore::new(cores)) }
    }
}

#[derive(Default)]
struct Ledger {
    total: usize,
    next_turn: u64,
    /// Oldest first.
    uploads: BTreeMap<u64, Upload>,
}

struct Upload {
    bytes: usize,
    evicted: Arc<Notify>,
}

/// One upload's part of the budget.
pub(super) struct Share {
    budget: Arc<Budget>,
    turn: u64,
    evicted: Arc<Notify>,
}

impl Budget {
    pub(super) fn enter(self: &Arc<Self>) -> Share {
        let evicted = Arc::new(Notify::new());
        let upload = Upload { bytes: 0, evicted: Arc::clone(&evicted) };
        let mut ledger = lock(&self.ledger);
        let turn = ledger.next_turn;
        ledger.next_turn += 1;
        ledger.uploads.insert(turn, upload);
        Share { budget: Arc::clone(self), turn, evicted }
    }
}

impl Share {
    /// Evicts the oldest uploads, this one perhaps, until all fit in `capacity`. Refusing the
    /// newest instead would let stalled uploads shut real ones out.
    pub(super) fn grow(&self, bytes: usize, capacity: usize) {
        let mut ledger = lock(&self.budget.ledger);
        let Some(upload) = ledger.uploads.get_mut(&self.turn) else {
            return;
        };
        upload.bytes += bytes;
        ledger.total += bytes;
        while ledger.total > capacity
            && let Some((_, oldest)) = ledger.uploads.pop_first()
        {
            ledger.total -= oldest.bytes;
            oldest.evicted.notify_one();
        }
    }

    /// `None` if the upload is evicted while it waits.
    pub(super) async fn wait_to_verify(self) -> Option<(Self, OwnedSemaphorePermit)> {
        let permit = tokio::select! {
            biased;
            () = self.evicted() => None,
            permit = Arc::clone(&self.budget.verifiers).acquire_owned() => permit.ok(),
        };
        Some((self, permit?))
    }

    pub(super) async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut ledger = lock(&self.budget.ledger);
        if let Some(upload) = ledger.uploads.remove(&self.turn) {
            ledger.total -= upload.bytes;
        }
    }
}
