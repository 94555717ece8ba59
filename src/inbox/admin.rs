//! What an operator can ask of a store.

use super::bulk::{self, Action};
use super::cause::{self, DeadCause};
use super::store::{EndpointUpdate, Group, StateStore};
use super::{Detail, Filter, Page, Stats, Summary};
use crate::error::StoreError;

/// Finds events and acts on them, across all the inboxes in a store. The command and the dashboard
/// are both built on it.
///
/// The methods that change events take their [numbers](Summary::number). To change everything that
/// matches a filter, use [`Bulk`](super::Bulk).
///
/// ```
/// use tower_webhook::inbox::{Filter, InboxQuery, Status};
///
/// # #[tokio::main] async fn main() -> Result<(), tower_webhook::store::StoreError> {
/// # let store = tower_webhook::store::MemoryStore::new();
/// // After a deploy that fixed the handler:
/// let dead = store.list(&Filter { status: Some(Status::Dead), ..Filter::default() }).await?;
/// let numbers: Vec<i64> = dead.iter().map(|event| event.number).collect();
/// store.replay(&numbers).await?;
/// # Ok(()) }
/// ```
pub trait InboxQuery: StateStore {
    /// One step of a search: up to `filter.limit` events that match, newest first.
    ///
    /// Each call reads a bounded number of events, so that a long search can be interrupted and
    /// does not slow intake. A page may therefore be short or empty, and still have a next one.
    fn page(
        &self,
        filter: &Filter,
    ) -> impl Future<Output = Result<Page<Summary>, StoreError>> + Send;

    /// Like [`page`](Self::page), but counts the events that match instead of returning them. It
    /// ignores `filter.limit`.
    fn groups(
        &self,
        filter: &Filter,
    ) -> impl Future<Output = Result<Page<Group>, StoreError>> + Send;

    /// One event, with its body and history.
    fn detail(
        &self,
        number: i64,
    ) -> impl Future<Output = Result<Option<Detail>, StoreError>> + Send;

    /// The follow-ups that the handlers of these events stored, oldest first.
    fn follow_ups(
        &self,
        numbers: &[i64],
    ) -> impl Future<Output = Result<Vec<Summary>, StoreError>> + Send;

    /// Figures for each endpoint, in order of name. The cost grows with the number of unfinished,
    /// dead, discarded and unhandled events, but not with the number of other processed ones.
    fn stats(&self) -> impl Future<Output = Result<Vec<Stats>, StoreError>> + Send;

    /// Up to `filter.limit` events that match, newest first. It reads as many pages as it needs;
    /// drop the future to stop it.
    fn list(
        &self,
        filter: &Filter,
    ) -> impl Future<Output = Result<Vec<Summary>, StoreError>> + Send {
        async move {
            let (mut found, mut next) = (Vec::new(), Some(filter.clone()));
            while let Some(rest) = next.filter(|_| found.len() < filter.limit) {
                let page = self.page(&Filter { limit: filter.limit - found.len(), ..rest }).await?;
                found.extend(page.items);
                next = page.next;
            }
            found.sort_unstable_by_key(|event| std::cmp::Reverse(event.number));
            Ok(found)
        }
    }

    /// How many events match, whatever `filter.limit` is.
    fn count(&self, filter: &Filter) -> impl Future<Output = Result<u64, StoreError>> + Send {
        async move {
            if !filter.is_in_stats() {
                let mut total = 0;
                for_each_group(self, filter, |group| total += group.count).await?;
                return Ok(total);
            }
            let mut all = self.stats().await?;
            all.retain(|stats| filter.endpoint.as_ref().is_none_or(|only| *only == stats.endpoint));
            let count = |stats: &Stats| match filter.status {
                Some(status) => stats.count(status),
                None => stats.counts.iter().sum(),
            };
            Ok(all.iter().map(count).sum())
        }
    }

    /// The dead events that match, grouped by [cause](super::cause_of), the most frequent first.
    fn dead_causes(
        &self,
        filter: &Filter,
    ) -> impl Future<Output = Result<Vec<DeadCause>, StoreError>> + Send {
        cause::count(self, filter.clone())
    }

    /// Makes failed, dead, discarded and unhandled events due now, with their attempts back at
    /// zero. Returns the numbers of the events that it changed.
    ///
    /// It skips an event whose body is gone, and one that [has succeeded
    /// before](Summary::needs_force).
    fn replay(&self, numbers: &[i64]) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send {
        bulk::apply(self, numbers, Action::Replay)
    }

    /// Like [`replay`](Self::replay), but also takes events that have succeeded before. Their
    /// handlers run again, so a payment that was booked is booked a second time.
    fn replay_repeating_effects(
        &self,
        numbers: &[i64],
    ) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send {
        bulk::apply(self, numbers, Action::ReplayRepeatingEffects)
    }

    /// Gives up on received, failed and dead events, and returns the numbers of those that it
    /// changed. Their keys stay, so a repeated delivery is still a duplicate.
    fn discard(
        &self,
        numbers: &[i64],
    ) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send {
        bulk::apply(self, numbers, Action::Discard)
    }

    /// Erases the bodies, headers and notes of these events and of their follow-ups,
    /// whatever their status. Returns the numbers of all the events that it erased.
    ///
    /// Their ids and keys stay, so a repeated delivery is still a duplicate. An event that was not
    /// processed becomes discarded, and can never run. If its handler is running, that handler's
    /// transaction cannot commit, and an event with an order key is discarded once it has stopped.
    fn erase(&self, numbers: &[i64]) -> impl Future<Output = Result<Vec<i64>, StoreError>> + Send {
        async move { Ok(bulk::erase(self, numbers).await?.0) }
    }

    /// Stops the workers of this endpoint, on every replica, from starting events. Handlers that
    /// are running finish, and deliveries are still stored. The pause survives restarts.
    fn pause(&self, endpoint: &str) -> impl Future<Output = Result<(), StoreError>> + Send {
        self.update_endpoint(endpoint, EndpointUpdate::Pause)
    }

    /// Lets this endpoint's running workers apply a [retention](super::Worker::retention) that is
    /// shorter than the recorded one within a minute, and not after a day.
    fn confirm_retention(
        &self,
        endpoint: &str,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        self.update_endpoint(endpoint, EndpointUpdate::ConfirmRetention)
    }

    /// Ends a [pause](Self::pause). Workers notice within their poll interval.
    fn resume(&self, endpoint: &str) -> impl Future<Output = Result<(), StoreError>> + Send {
        self.update_endpoint(endpoint, EndpointUpdate::Resume)
    }
}

/// Calls `visit` with each group of each page.
pub(super) async fn for_each_group(
    store: &impl InboxQuery,
    filter: &Filter,
    mut visit: impl FnMut(Group),
) -> Result<(), StoreError> {
    let mut next = Some(filter.clone());
    while let Some(filter) = next {
        let page = store.groups(&filter).await?;
        page.items.into_iter().for_each(&mut visit);
        next = page.next;
    }
    Ok(())
}
