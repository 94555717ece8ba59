//! Keeps a backlog of failing events from blocking the events that arrive behind it.
//!
//! A lane runs its oldest events first. While those keep failing, some claims take its newest.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::inbox::store::State;
use crate::inbox::{Status, lane};
use crate::runtime::lock;

/// After this many failed first attempts in a row, a lane counts as failing for `FAILING_PERIOD`.
const MIN_FAILURES: u32 = 32;
const FAILING_PERIOD: Duration = Duration::from_secs(10);

/// One claim in this many takes the newest events of the lane that was last found to be failing.
const CLAIM_INTERVAL: u32 = 4;

const MAX_TRACKED_LANES: usize = 10_000;

#[derive(Default)]
pub(super) struct FailingLanes(Mutex<Failures>);

#[derive(Default)]
struct Failures {
    consecutive_counts: HashMap<String, u32>,
    failing_lane: Option<(String, Instant)>,
    claim_count: u32,
}

impl FailingLanes {
    /// Takes the state in which an attempt has left its event.
    pub(super) fn record_result(&self, state: &State) {
        let Failures { consecutive_counts, failing_lane, .. } = &mut *lock(&self.0);
        if state.status == Status::Processed {
            consecutive_counts.remove(&state.lane);
        } else if matches!(state.status, Status::Failed | Status::Dead)
            && !lane::is_background(&state.lane)
        {
            if consecutive_counts.len() >= MAX_TRACKED_LANES {
                consecutive_counts.clear();
            }
            let count = consecutive_counts.entry(state.lane.clone()).or_default();
            *count = (*count + 1) % MIN_FAILURES;
            if *count == 0 {
                *failing_lane = Some((state.lane.clone(), Instant::now() + FAILING_PERIOD));
            }
        }
    }

    /// Call it once for each claim. Returns the lane whose newest events the claim should take.
    pub(super) fn choose_lane(&self) -> Option<String> {
        let Failures { failing_lane, claim_count, .. } = &mut *lock(&self.0);
        let (lane, _) = failing_lane.as_ref().filter(|(_, until)| *until > Instant::now())?;
        *claim_count = (*claim_count + 1) % CLAIM_INTERVAL;
        (*claim_count == 0).then(|| lane.clone())
    }
}
