//! Records an endpoint's retention, and prunes the events that are past it.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::dispatch::{PAUSE_AFTER_ERROR, WORKER_STORE_TIMEOUT};
use super::registry::Registry;
use super::run::Runner;
use crate::error::StoreError;
use crate::inbox::InboxStore;
use crate::inbox::store::{EndpointUpdate, Retention, WorkerRecord};
use crate::runtime::clock::StoreClock;
use crate::runtime::store_within;

const LIMIT: usize = 250;
/// The rest after a batch grows with the time that the batch took. On a busy store most of that
/// time is spent waiting for handlers, so without this cap, pruning would fall behind.
const LONGEST_REST: Duration = Duration::from_millis(30);

/// Never returns. It rests for several times as long as each batch took, so that intake keeps its
/// pace.
pub(super) async fn apply<S: InboxStore>(runner: &Runner<S>) {
    let (worker, own) = (&runner.worker, &runner.registry.own_record);
    let endpoint = worker.inbox.endpoint();
    let shortest =
        own.get_retention_settings().into_iter().flatten().min().unwrap_or(Duration::MAX);
    let interval =
        (shortest / 10).clamp(worker.poll_interval.min(PAUSE_AFTER_ERROR), Duration::from_secs(60));
    let mut pruner = Pruner {
        store: &worker.inbox.store,
        endpoint,
        registry: &runner.registry,
        clock: None,
        has_warned: false,
    };
    loop {
        let started = Instant::now();
        let rest = match store_within(WORKER_STORE_TIMEOUT, pruner.prune()).await {
            Ok(pruned) if pruned >= LIMIT => (started.elapsed() * 4).min(LONGEST_REST),
            Ok(_) => interval,
            Err(error) => {
                tracing::warn!(endpoint, %error, "could not prune old events");
                interval.max(PAUSE_AFTER_ERROR)
            }
        };
        sleep(rest).await;
    }
}

struct Pruner<'a, S> {
    store: &'a S,
    endpoint: &'a str,
    registry: &'a Registry<S>,
    clock: Option<StoreClock>,
    has_warned: bool,
}

impl<S: InboxStore> Pruner<'_, S> {
    async fn prune(&mut self) -> Result<usize, StoreError> {
        let now = self.store.now().await?;
        let clock = self.clock.get_or_insert(StoreClock::new(now));
        clock.update(now);
        let now = now.min(clock.ceiling());
        let recorded = self.record_retention().await?;
        let retention = self.shorten_retention(recorded, now).await?;
        self.store.prune(self.endpoint, retention, now, LIMIT).await
    }

    /// Records this worker's settings where they are longer, and returns the result.
    async fn record_retention(&self) -> Result<Retention, StoreError> {
        let recorded = self.store.endpoint(self.endpoint).await?.retention;
        let expected = match recorded {
            Some(recorded) => {
                combine(recorded, self.registry.own_record.get_retention_settings(), Duration::max)
            }
            None => combine(
                Retention::default(),
                self.registry.own_record.get_retention_settings(),
                |_, own| own,
            ),
        };
        if recorded == Some(expected) {
            return Ok(expected);
        }
        self.store
            .update_endpoint(self.endpoint, EndpointUpdate::ExtendRetention(expected))
            .await?;
        // Another worker may have recorded a longer one at the same moment.
        Ok(self.store.endpoint(self.endpoint).await?.retention.unwrap_or(expected))
    }

    /// Applies this worker's shorter settings once their delay has passed, as far as the settings of
    /// the other workers allow. One that has stopped may be restarting, so it counts for as long as
    /// the store keeps its record, unless an operator has confirmed the shorter settings.
    async fn shorten_retention(
        &mut self,
        recorded: Retention,
        now: SystemTime,
    ) -> Result<Retention, StoreError> {
        let requested =
            combine(recorded, self.registry.own_record.get_retention_settings(), Duration::min);
        if requested == recorded {
            return Ok(recorded);
        }
        let workers = self.store.list_workers(self.endpoint).await?;
        let own = workers.iter().find(|record| record.id == self.registry.own_record.id);
        if let Some(own) =
            own.filter(|own| own.retention_since + WorkerRecord::RETENTION_DELAY <= now)
        {
            let is_confirmed = own.retention_since == SystemTime::UNIX_EPOCH;
            let others = workers.iter().filter(|record| {
                !is_confirmed || record.is_live(now) || self.registry.is_peer_live(record.id)
            });
            return Ok(others.fold(requested, |all, one| {
                combine(all, one.get_retention_settings(), Duration::max)
            }));
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                endpoint = self.endpoint,
                ?recorded,
                ?requested,
                "this worker's retention is shorter than the recorded one; it applies after a day, \
                 or after `tower-webhook events retention --confirm`"
            );
        }
        Ok(recorded)
    }
}

/// Replaces each period of `base` that has a setting with `choose(period, setting)`.
fn combine(
    base: Retention,
    [bodies, keys]: [Option<Duration>; 2],
    choose: fn(Duration, Duration) -> Duration,
) -> Retention {
    Retention {
        bodies: bodies.map_or(base.bodies, |setting| choose(base.bodies, setting)),
        keys: keys.map_or(base.keys, |setting| choose(base.keys, setting)),
    }
}
