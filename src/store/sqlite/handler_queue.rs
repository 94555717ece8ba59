//! The order in which waiting handlers get the write connection.
//!
//! It is first in, first out, except after a slow transaction. Its endpoint and its lane then yield
//! to all others, and to the store's own writes, for as long as that transaction took.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::SqliteTransaction;
use crate::inbox::store::BeginRequest;
use crate::store::StoreError;

const SLOW_TRANSACTION: Duration = Duration::from_millis(50);

pub(super) type Reply = oneshot::Sender<Result<SqliteTransaction, StoreError>>;

/// A handler that waits for its transaction.
pub(super) struct Handler {
    pub(super) event: i64,
    pub(super) runs_alone: bool,
    /// The hashes of its endpoint, and of its endpoint and lane.
    pub(super) shares: [u64; 2],
    pub(super) reply: Reply,
}

#[derive(Default)]
pub(super) struct HandlerQueue {
    pub(super) waiting: VecDeque<Handler>,
    /// By the hashes in [`Handler::shares`].
    yields_until: HashMap<u64, Instant>,
    hasher: RandomState,
}

impl HandlerQueue {
    pub(super) fn push(&mut self, request: BeginRequest<'_>, runs_alone: bool, reply: Reply) {
        let shares =
            [None, Some(request.lane)].map(|lane| self.hasher.hash_one((request.endpoint, lane)));
        self.waiting.push_back(Handler { event: request.number, runs_alone, shares, reply });
    }

    /// The index of the next handler. One that yields is next only if `may_be_slow`.
    pub(super) fn find_next(&mut self, may_be_slow: bool) -> Option<usize> {
        self.yields_until.retain(|_, until| *until > Instant::now());
        if self.yields_until.is_empty() {
            return (!self.waiting.is_empty()).then_some(0);
        }
        let get_deadlines =
            |handler: &Handler| handler.shares.map(|share| self.yields_until.get(&share));
        let (deadlines, index) = self.waiting.iter().map(get_deadlines).zip(0..).min()?;
        (may_be_slow || deadlines == [None; 2]).then_some(index)
    }

    pub(super) fn record_duration(&mut self, shares: [u64; 2], duration: Duration) {
        if duration >= SLOW_TRANSACTION {
            self.yields_until.extend(shares.map(|share| (share, Instant::now() + duration)));
        }
    }
}
