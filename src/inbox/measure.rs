//! The inbox's metrics. Without the feature `metrics` these do nothing.

use tokio::time::Instant;

use super::{Inbox, InboxStore};

#[cfg(not(feature = "metrics"))]
impl<S: InboxStore> Inbox<S> {
    pub(super) fn sample_backlog(&self) {}

    pub(super) fn count_attempt(&self, _outcome: &'static str, _claimed: Instant) {}
}

/// The state of an inbox's gauges.
#[cfg(feature = "metrics")]
#[derive(Default)]
pub(super) struct Gauges {
    sampled_at: std::sync::Mutex<Option<Instant>>,
    /// The event types that have been used as labels.
    unhandled_types: std::sync::Mutex<std::collections::BTreeSet<String>>,
}

#[cfg(feature = "metrics")]
impl Gauges {
    /// A sender chooses the types, so those beyond this number share the label `other`.
    const MAX_TYPE_LABELS: usize = 100;

    fn set_unhandled(&self, endpoint: &str, mut counts: std::collections::BTreeMap<String, u64>) {
        let mut labels = crate::runtime::lock(&self.unhandled_types);
        for event_type in counts.keys() {
            if labels.len() < Self::MAX_TYPE_LABELS && event_type != "other" {
                labels.insert(event_type.clone());
            }
        }
        let set_gauge = |event_type: &str, count: u64| {
            let labels = [
                ("endpoint", endpoint.to_owned()),
                ("event_type", crate::text::loggable(event_type).into_owned()),
            ];
            metrics::gauge!("webhook_unhandled_events", &labels).set(count as f64);
        };
        labels.iter().for_each(|label| set_gauge(label, counts.remove(label).unwrap_or(0)));
        set_gauge("other", counts.values().sum());
    }
}

#[cfg(feature = "metrics")]
impl<S: InboxStore> Inbox<S> {
    /// Both intake and workers call this, so the gauges move even if one of the two is down.
    pub(super) fn sample_backlog(&self) {
        use std::time::Duration;

        use super::Status;
        use crate::runtime::{lock, store_within};

        const INTERVAL: Duration = Duration::from_secs(10);

        let mut sampled_at = lock(&self.config.gauges.sampled_at);
        if sampled_at.is_some_and(|at| at.elapsed() < INTERVAL) {
            return;
        }
        *sampled_at = Some(Instant::now());

        let (store, config) = (self.store.clone(), self.config.clone());
        tokio::spawn(async move {
            let Ok(all) = store_within(INTERVAL, store.stats()).await else {
                return;
            };
            let endpoint = &*config.endpoint;
            let stats =
                all.into_iter().find(|stats| stats.endpoint == endpoint).unwrap_or_default();
            let backlog =
                [Status::Received, Status::Processing, Status::Failed].map(|s| stats.count(s));
            let age = stats.oldest_waiting.and_then(|at| at.elapsed().ok()).unwrap_or_default();
            let labels = [("endpoint", endpoint.to_string())];
            metrics::gauge!("webhook_backlog_events", &labels)
                .set(backlog.iter().sum::<u64>() as f64);
            metrics::gauge!("webhook_oldest_waiting_seconds", &labels).set(age);
            metrics::gauge!("webhook_dead_events", &labels).set(stats.count(Status::Dead) as f64);
            config.gauges.set_unhandled(endpoint, stats.unhandled);
        });
    }

    pub(super) fn count_attempt(&self, outcome: &'static str, claimed: Instant) {
        let endpoint = || self.config.endpoint.clone();
        metrics::counter!("webhook_attempts_total", "endpoint" => endpoint(), "outcome" => outcome)
            .increment(1);
        metrics::histogram!("webhook_attempt_seconds", "endpoint" => endpoint())
            .record(claimed.elapsed());
    }
}
