//! Records this worker's handlers in the store, and tracks those of the endpoint's other workers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::instrument::WithSubscriber;

use super::Worker;
use super::dispatch::{PAUSE_AFTER_ERROR, WORKER_STORE_TIMEOUT};
use crate::error::StoreError;
use crate::inbox::store::{EndpointUpdate, Origin, Rules, WorkerRecord};
use crate::inbox::{InboxStore, StoredEvent, lane};
use crate::layer::TypePattern;
use crate::runtime::{lease, lock, random, store_within};

/// How often a worker renews its own record, and reads the others.
pub(super) const RENEW_INTERVAL: Duration = Duration::from_secs(5);

/// Workers that start together have this long to register, before one of them decides that an
/// event has no handler.
const STARTUP_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Registry<S> {
    store: S,
    endpoint: Arc<str>,
    pub(super) own_record: WorkerRecord,
    is_transient: bool,
    registered_at: OnceLock<Instant>,
    /// When the latest successful read began. Locked during a read, so that attempts can share one.
    last_read_at: tokio::sync::Mutex<Option<Instant>>,
    peers: Mutex<Peers>,
}

#[derive(Default)]
struct Peers {
    by_id: HashMap<i64, Peer>,
    own_renewed_at: Option<SystemTime>,
    /// The lanes that wait for handlers which only other workers have.
    foreign_lanes: Vec<Range<String>>,
}

struct Peer {
    record: WorkerRecord,
    /// For how long the store has accepted writes without showing a renewal. A time from the
    /// store's clock would make every worker look stopped after an outage or a clock change.
    unrenewed_for: Duration,
}

impl<S: InboxStore> Registry<S> {
    pub(super) fn new(worker: &Worker<S>) -> Self {
        let own_record = WorkerRecord {
            id: random(),
            patterns: worker.routes.list_patterns(),
            follow_ups: worker.routes.list_follow_ups(),
            body_retention: worker.body_retention,
            key_retention: worker.key_retention,
            retention_since: SystemTime::UNIX_EPOCH,
            renewed_at: SystemTime::UNIX_EPOCH,
        };
        Self {
            store: worker.inbox.store.clone(),
            endpoint: Arc::clone(&worker.inbox.config.endpoint),
            own_record,
            is_transient: worker.is_transient,
            registered_at: OnceLock::new(),
            last_read_at: tokio::sync::Mutex::default(),
            peers: Mutex::default(),
        }
    }

    /// Retries until the record is stored. It is then renewed until the returned tasks are dropped.
    /// It is not removed at shutdown, so that events wait for a worker that is restarting.
    pub(super) async fn register(&self, rules: Rules) -> JoinSet<()> {
        loop {
            match store_within(WORKER_STORE_TIMEOUT, self.try_register(rules)).await {
                Ok(renewals) => return renewals,
                Err(error) => {
                    tracing::error!(endpoint = &*self.endpoint, %error, "could not register the worker");
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    async fn try_register(&self, rules: Rules) -> Result<JoinSet<()>, StoreError> {
        let (store, endpoint) = (self.store.clone(), Arc::clone(&self.endpoint));
        if rules != Rules::default() {
            let update = EndpointUpdate::AddRules { receiver: Rules::default(), worker: rules };
            store.update_endpoint(&endpoint, update).await?;
        }
        let (now, others) = (store.now().await?, store.list_workers(&endpoint).await?);
        let mut record = self.own_record.clone();
        let predecessors = others.iter().filter(|other| {
            other.get_retention_settings() == record.get_retention_settings()
                && now < other.renewed_at + WorkerRecord::LIFETIME
        });
        record.retention_since =
            predecessors.map(|other| other.retention_since).min().unwrap_or(now);
        // The store may have just come back from an outage, so a record that has timed out gets the
        // time for a few more renewals.
        let get_age = |other: &WorkerRecord| match now.duration_since(other.renewed_at) {
            Ok(age) if age >= WorkerRecord::LIFETIME || self.is_transient => age,
            age => age.unwrap_or_default().min(WorkerRecord::TIMEOUT - 3 * RENEW_INTERVAL),
        };
        lock(&self.peers).update(others, &record, get_age);

        let mut renewals = JoinSet::new();
        if !self.is_transient {
            let (sender, first_result) = tokio::sync::oneshot::channel();
            let renew = async move {
                let renew_once =
                    || store_within(WORKER_STORE_TIMEOUT, store.renew_worker(&endpoint, &record));
                sender.send(renew_once().await).ok();
                loop {
                    sleep(RENEW_INTERVAL).await;
                    if let Err(error) = renew_once().await {
                        tracing::warn!(endpoint = &*endpoint, %error, "could not renew the worker's record");
                    }
                }
            };
            let runtime = lease::get_runtime(S::RENEW_ON_THREAD);
            renewals.spawn_on(renew.with_current_subscriber(), &runtime);
            first_result.await.map_err(StoreError::new)??;
        }
        self.registered_at.get_or_init(Instant::now);
        Ok(renewals)
    }

    /// Reads the other workers' records. Call it once in each [`RENEW_INTERVAL`].
    pub(super) async fn expire_peers(&self) -> Result<(), StoreError> {
        let records = self.store.list_workers(&self.endpoint).await?;
        let mut peers = lock(&self.peers);
        // While this worker cannot renew its record, the others most likely cannot either.
        let own = records.iter().find(|record| record.id == self.own_record.id);
        let renewed_at = own.map(|own| own.renewed_at);
        if std::mem::replace(&mut peers.own_renewed_at, renewed_at) != renewed_at
            || self.is_transient
        {
            peers.by_id.values_mut().for_each(|peer| peer.unrenewed_for += RENEW_INTERVAL);
        }
        peers.update(records, &self.own_record, |_| Duration::ZERO);
        Ok(())
    }

    /// The handler that a live worker has for `event`. It returns `None` only after a read of the
    /// store that began after this call.
    pub(super) async fn find_peer_handler(
        &self,
        event: &StoredEvent,
    ) -> Result<Option<String>, StoreError> {
        if let Some(handler) = lock(&self.peers).find_handler(event) {
            return Ok(Some(handler));
        }
        if let Some(registered_at) = self.registered_at.get().filter(|_| !self.is_transient) {
            sleep_until(*registered_at + STARTUP_DELAY).await;
        }
        let called_at = Instant::now();
        let mut last_read_at = self.last_read_at.lock().await;
        if last_read_at.is_none_or(|at| at <= called_at) {
            let started_at = Instant::now();
            let records =
                store_within(WORKER_STORE_TIMEOUT, self.store.list_workers(&self.endpoint)).await?;
            lock(&self.peers).update(records, &self.own_record, |_| Duration::ZERO);
            *last_read_at = Some(started_at);
        }
        Ok(lock(&self.peers).find_handler(event))
    }

    pub(super) fn list_foreign_lanes(&self) -> Vec<Range<String>> {
        lock(&self.peers).foreign_lanes.clone()
    }

    pub(super) fn is_peer_live(&self, id: i64) -> bool {
        lock(&self.peers).iter_live().any(|record| record.id == id)
    }
}

impl Peers {
    /// `get_age` applies to the records that are new or have changed since the previous read.
    fn update(
        &mut self,
        records: Vec<WorkerRecord>,
        own: &WorkerRecord,
        get_age: impl Fn(&WorkerRecord) -> Duration,
    ) {
        let to_peer = |record: WorkerRecord| {
            let known = self.by_id.get(&record.id);
            let unchanged = known.filter(|peer| peer.record.renewed_at == record.renewed_at);
            let unrenewed_for =
                unchanged.map_or_else(|| get_age(&record), |peer| peer.unrenewed_for);
            (record.id, Peer { record, unrenewed_for })
        };
        self.by_id =
            records.into_iter().filter(|record| record.id != own.id).map(to_peer).collect();

        let mut foreign: BTreeSet<String> = self.iter_live().flat_map(list_handlers).collect();
        list_handlers(own).for_each(|handler| _ = foreign.remove(&handler));
        let to_range =
            |handler: &String| lane::to_prefix_range(&lane::format_handler_group(handler));
        self.foreign_lanes = foreign.iter().map(to_range).collect();
    }

    fn iter_live(&self) -> impl Iterator<Item = &WorkerRecord> {
        let live = self.by_id.values().filter(|peer| peer.unrenewed_for < WorkerRecord::TIMEOUT);
        live.map(|peer| &peer.record)
    }

    fn find_handler(&self, event: &StoredEvent) -> Option<String> {
        let name = event.event_type.as_deref().unwrap_or_default();
        if matches!(event.origin, Origin::FollowUp { .. }) {
            let mut names = self.iter_live().flat_map(|record| &record.follow_ups);
            return names.find(|other| *other == name).map(format_follow_up_handler);
        }
        let patterns = self.iter_live().flat_map(|record| &record.patterns);
        let matching = patterns.filter(|pattern| TypePattern::parse(pattern).matches(name));
        matching
            .max_by_key(|pattern| TypePattern::parse(pattern).specificity())
            .map(format_event_handler)
    }
}

fn list_handlers(record: &WorkerRecord) -> impl Iterator<Item = String> {
    let follow_ups = record.follow_ups.iter().map(format_follow_up_handler);
    record.patterns.iter().map(format_event_handler).chain(follow_ups)
}

fn format_event_handler(pattern: impl AsRef<str>) -> String {
    format!("on {}", pattern.as_ref())
}

fn format_follow_up_handler(name: impl AsRef<str>) -> String {
    format!("on_follow_up {}", name.as_ref())
}
