//! Calls `on_dead` at least once for each dead event.
//!
//! The change that makes an event dead also stores a *notice*, which is removed after the callback.
//! If the process stops in between, the notice becomes due and another worker claims it.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::dispatch::WORKER_STORE_TIMEOUT;
use super::run::Runner;
use crate::error::StoreError;
use crate::inbox::store::Lease;
use crate::inbox::{InboxStore, Summary};
use crate::runtime::{STORE_DEADLINE, store_within, within};

const CALLBACK_TIMEOUT: Duration = Duration::from_secs(30);
const NOTICE_LEASE: Duration = CALLBACK_TIMEOUT.saturating_add(STORE_DEADLINE);
const NOTICES_PER_CLAIM: usize = 32;

/// An event that has ended dead, for [`Worker::on_dead`](super::Worker::on_dead).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadEvent {
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: String,
    /// The store's number for the event.
    pub number: i64,
    /// The provider's id.
    pub id: String,
    /// The event's type, or a follow-up's name.
    pub event_type: Option<String>,
    /// Why it is dead. It may hold a sender's text.
    pub error: String,
}

impl<S: InboxStore> Runner<S> {
    /// When other workers may claim the notice of a death that this worker records.
    pub(super) fn get_notice_delay(&self) -> Duration {
        if self.worker.on_dead.is_some() { NOTICE_LEASE } else { Duration::ZERO }
    }

    /// Calls the callback on a task that shutdown waits for, and then removes the notice.
    pub(super) fn spawn_on_dead(
        &self,
        event: DeadEvent,
        token: i64,
        span: tracing::Span,
    ) -> Option<tokio::task::JoinHandle<()>> {
        let (callback, store) = (self.worker.on_dead.clone()?, self.worker.inbox.store.clone());
        let notice = Lease { number: event.number, token };
        let call = AssertUnwindSafe(async move { callback(event).await }).catch_unwind();
        let task = async move {
            if !matches!(within(CALLBACK_TIMEOUT, call).await, Some(Ok(()))) {
                tracing::error!("the `on_dead` callback panicked, or took {CALLBACK_TIMEOUT:?}");
            }
            if let Err(error) =
                store_within(WORKER_STORE_TIMEOUT, store.remove_dead_notice(notice)).await
            {
                tracing::warn!(%error, "could not record the `on_dead` call, so it will be repeated");
            }
        };
        Some(tokio::spawn(self.callbacks.track(tracing::Instrument::instrument(task, span))))
    }

    /// Calls the callback for each notice that is due.
    pub(super) async fn deliver_due_notices(&self) -> Result<(), StoreError> {
        let (store, endpoint) = (&self.worker.inbox.store, self.worker.inbox.endpoint());
        let mut has_more = self.worker.on_dead.is_some();
        while has_more {
            let claim = store.claim_dead_notices(endpoint, NOTICE_LEASE, NOTICES_PER_CLAIM);
            let numbers = store_within(WORKER_STORE_TIMEOUT, claim).await?;
            has_more = numbers.len() == NOTICES_PER_CLAIM;
            let mut calls = Vec::new();
            for number in numbers {
                let detail = store_within(WORKER_STORE_TIMEOUT, store.detail(number)).await?;
                let Some(Summary { endpoint, id, event_type, note, token, .. }) =
                    detail.map(|detail| detail.summary)
                else {
                    continue;
                };
                let event =
                    DeadEvent { endpoint, number, id, event_type, error: note.unwrap_or_default() };
                calls.extend(self.spawn_on_dead(event, token, tracing::Span::current()));
            }
            join_all(calls).await;
        }
        Ok(())
    }
}
