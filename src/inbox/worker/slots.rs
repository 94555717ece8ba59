//! Shares a worker's handlers out among lanes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::suspects::Admission;
use crate::inbox::lane;
use crate::inbox::store::Claimed;
use crate::runtime::{lock, within};

/// Counts the running handlers by lane and by group, and caps those of background lanes.
pub(super) struct Lanes {
    counts: Mutex<Counts>,
    /// From this many handlers on, a group may start more only in lanes that have none running.
    group_limit: usize,
    /// The most handlers of one group, and of all groups together.
    extended_group_limit: usize,
    background_limit: usize,
    background_slot_freed: Notify,
}

#[derive(Default)]
struct Counts {
    by_lane: HashMap<String, usize>,
    by_group: HashMap<String, usize>,
}

/// What the running handlers leave for the next claim.
pub(super) struct ClaimLimits {
    pub(super) skip_lanes: Vec<Range<String>>,
    pub(super) background_limit: usize,
}

/// The right to run one handler.
pub(super) struct Slot {
    _permit: Option<OwnedSemaphorePermit>,
    pub(super) admission: Arc<Admission>,
    /// Whether its lane had nothing else running.
    pub(super) is_first: bool,
    lane: String,
    group: Option<String>,
    lanes: Arc<Lanes>,
}

impl Lanes {
    pub(super) fn new(concurrency: usize) -> Arc<Self> {
        Arc::new(Self {
            counts: Mutex::default(),
            group_limit: concurrency.div_ceil(2),
            extended_group_limit: concurrency.div_ceil(2) + concurrency.div_ceil(8),
            background_limit: (concurrency * 3 / 4).max(1),
            background_slot_freed: Notify::new(),
        })
    }

    /// A group with nothing running may start one handler beyond `background_limit`, so that groups
    /// which hang do not stop it. It may not take a spare slot for that.
    pub(super) fn get_claim_limits(&self, is_spare: bool) -> ClaimLimits {
        let Counts { by_lane, by_group } = &*lock(&self.counts);
        let mut available = self.background_limit.saturating_sub(by_group.values().sum());
        let (is_exhausted, mut skip_lanes) = (available == 0, Vec::new());
        for (group, count) in by_group {
            if is_spare || is_exhausted || *count >= self.extended_group_limit {
                skip_lanes.push(lane::to_prefix_range(group));
            } else if *count >= self.group_limit {
                let busy = by_lane.keys().filter(|name| name.starts_with(group));
                skip_lanes.extend(busy.map(|name| lane::to_exact_range(name)));
                available = available.min(self.extended_group_limit - count);
            } else {
                available = available.min(self.group_limit - count);
            }
        }
        if is_spare {
            skip_lanes.extend(by_lane.keys().map(|name| lane::to_exact_range(name)));
        }
        if is_spare && is_exhausted {
            skip_lanes.extend(lane::BACKGROUND_PREFIXES.map(lane::to_prefix_range));
        }
        ClaimLimits { skip_lanes, background_limit: available.clamp(1, self.group_limit) }
    }

    /// Waits until a background handler ends, and then up to `timeout` for enough of them to make
    /// a claim worth its cost.
    pub(super) async fn wait_for_background_slots(&self, timeout: Duration) {
        let is_enough = |limits: ClaimLimits| {
            limits.skip_lanes.is_empty() && limits.background_limit * 2 >= self.group_limit
        };
        self.background_slot_freed.notified().await;
        let wait_for_more = async {
            while !is_enough(self.get_claim_limits(false)) {
                self.background_slot_freed.notified().await;
            }
        };
        within(timeout, wait_for_more).await;
    }

    pub(super) fn enter(
        self: &Arc<Self>,
        claimed: &Claimed,
        permit: Option<OwnedSemaphorePermit>,
        admission: &Arc<Admission>,
    ) -> Slot {
        let lane = claimed.state.lane.clone();
        let group = lane::get_group(&lane, &claimed.event);
        let mut counts = lock(&self.counts);
        if let Some(group) = &group {
            increment_count(&mut counts.by_group, group);
        }
        Slot {
            _permit: permit,
            admission: Arc::clone(admission),
            is_first: increment_count(&mut counts.by_lane, &lane) == 1,
            lane,
            group,
            lanes: Arc::clone(self),
        }
    }
}

impl Slot {
    /// The name under which the handler shares the store's connections with other handlers.
    pub(super) fn get_share_name(&self) -> &str {
        self.group.as_ref().unwrap_or(&self.lane)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = lock(&self.lanes.counts);
        decrement_count(&mut counts.by_lane, &self.lane);
        if let Some(group) = &self.group {
            decrement_count(&mut counts.by_group, group);
            self.lanes.background_slot_freed.notify_one();
        }
    }
}

fn increment_count(counts: &mut HashMap<String, usize>, key: &str) -> usize {
    *counts.entry(key.to_owned()).and_modify(|count| *count += 1).or_insert(1)
}

fn decrement_count(counts: &mut HashMap<String, usize>, key: &str) {
    match counts.get_mut(key) {
        Some(count @ 2..) => *count -= 1,
        _ => _ = counts.remove(key),
    }
}
