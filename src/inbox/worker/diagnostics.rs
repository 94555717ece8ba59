//! Warnings about a worker's configuration that only the store's contents can reveal.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::sleep;

use super::Worker;
use super::dispatch::WORKER_STORE_TIMEOUT;
use crate::error::StoreError;
use crate::inbox::store::Rules;
use crate::inbox::{InboxStore, Stats, Status};
use crate::runtime::{lock, store_within};
use crate::text::{find_similar, loggable};

/// A sender chooses the types, so only this many are remembered and logged.
const MAX_UNHANDLED_TYPES: usize = 1000;

const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// The event types that this worker has finished as unhandled.
#[derive(Default)]
pub(super) struct UnhandledTypes(Mutex<HashSet<String>>);

impl UnhandledTypes {
    pub(super) fn warn_once(&self, event_type: &str, patterns: &[String]) {
        let mut seen = lock(&self.0);
        if seen.len() < MAX_UNHANDLED_TYPES && seen.insert(event_type.to_owned()) {
            tracing::warn!(
                event_type = &*loggable(event_type),
                similar_pattern = find_similar(event_type, patterns.iter().map(String::as_str)),
                "no worker has a handler for this event type; such events are finished as \
                 unhandled, and can be replayed"
            );
        }
    }
}

/// Checks the endpoint at growing intervals, until it has had a delivery or a warning is logged.
pub(super) async fn check_endpoint<S: InboxStore>(worker: &Worker<S>) {
    let mut interval = Duration::from_secs(1);
    // The worker's other tasks log the store's errors.
    while !store_within(WORKER_STORE_TIMEOUT, try_check_endpoint(worker)).await.unwrap_or(false) {
        sleep(interval).await;
        interval = (interval * 2).min(MAX_CHECK_INTERVAL);
    }
}

/// Returns whether no further check is needed.
async fn try_check_endpoint<S: InboxStore>(worker: &Worker<S>) -> Result<bool, StoreError> {
    let (store, endpoint) = (&worker.inbox.store, worker.inbox.endpoint());
    let receiver_rules = store.endpoint(endpoint).await?.receiver_rules;
    if receiver_rules.intersects(Rules::COMPLETE) {
        if let Some(rule) =
            worker.inbox.options.load().get_rules().find_missing_from(receiver_rules)
        {
            tracing::warn!(
                endpoint,
                rule,
                "this worker's inbox has a rule that no delivery has been stored with; rules apply \
                 on arrival, so set it on the inbox that receives deliveries"
            );
        }
        return Ok(true);
    }

    let all = store.stats().await?;
    if all.iter().any(|stats| stats.endpoint == endpoint && stats.last_arrival.is_some()) {
        return Ok(false);
    }
    let waiting = all.iter().filter(|stats: &&Stats| stats.count(Status::Received) > 0);
    let similar_endpoint = find_similar(endpoint, waiting.map(|stats| stats.endpoint.as_str()));
    if similar_endpoint.is_some() {
        tracing::warn!(
            endpoint,
            similar_endpoint,
            "this worker's endpoint has no events, while one with a similar name has waiting \
             events; check the name that is given to `Inbox::new`"
        );
    }
    Ok(similar_endpoint.is_some())
}
