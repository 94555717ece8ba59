//! What a probe or an alert can ask of an inbox.

use std::time::Duration;

use super::store::EndpointUpdate;
use super::{Inbox, InboxStore};
use crate::error::StoreError;
use crate::runtime::{STORE_DEADLINE, store_within};

impl<S: InboxStore> Inbox<S> {
    /// Whether the store accepts writes, for a readiness probe. It says nothing of workers, since a
    /// replica can take deliveries while they are behind.
    ///
    /// # Errors
    ///
    /// If a small write fails, or takes longer than 4.5 s.
    pub async fn check_ready(&self) -> Result<(), StoreError> {
        let write = async {
            // The first finds a locked table, and the second a full disk.
            self.store.insert(&[], None).await?;
            self.store.update_endpoint(&self.config.endpoint, EndpointUpdate::Probe).await
        };
        store_within(STORE_DEADLINE, write).await
    }

    /// Whether events have been due for `patience`, while no worker on any replica has finished an
    /// attempt. A backlog that moves does not count, and neither does a paused endpoint. Choose
    /// more than your slowest handler takes.
    ///
    /// # Errors
    ///
    /// If the store does not answer within 4.5 s.
    pub async fn is_stalled(&self, patience: Duration) -> Result<bool, StoreError> {
        let read = async {
            Ok((self.store.endpoint(&self.config.endpoint).await?, self.store.now().await?))
        };
        let (endpoint, now) = store_within(STORE_DEADLINE, read).await?;
        let idle_since = endpoint.due_since.map(|due| due.max(endpoint.progress_at.unwrap_or(due)));
        Ok(idle_since
            .filter(|_| !endpoint.is_paused)
            .and_then(|at| now.duration_since(at).ok())
            .is_some_and(|idle| idle >= patience))
    }
}
