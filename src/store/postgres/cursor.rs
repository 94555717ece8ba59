//! Keeps claims quick while another session holds an old snapshot.
//!
//! PostgreSQL cannot then clear the index entries of claimed events, and a *full scan* of the queue
//! reads past all of them. Once full scans are slow, the claims between two of them continue from
//! where the first one stopped. An event in another lane waits for the next full scan.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::inbox::store::ClaimRequest;
use crate::runtime::lock;

/// A full scan that takes the server less time than this needs no cursor.
const SLOW_SCAN: Duration = Duration::from_millis(1);
/// A cursor lasts this many times as long as its full scan took, so that the share of time spent in
/// full scans does not grow.
const LIFETIME_FACTOR: u32 = 20;
const MAX_LIFETIME: Duration = Duration::from_secs(2);
const MAX_SUCCESSORS: usize = 1024;

/// The due time and the number of the last event that was claimed from each lane.
pub(super) type Positions = BTreeMap<String, (i64, i64)>;

/// By endpoint.
#[derive(Default)]
pub(super) struct ClaimCursors(Mutex<HashMap<String, Cursor>>);

#[derive(Default)]
struct Cursor {
    positions: Positions,
    /// The lane and the number of each event that has got its order key's turn from this process.
    /// It keeps its old due time, and so lies before the position in its lane.
    successors: VecDeque<(String, i64)>,
    expires_at: Option<Instant>,
    /// Whether a claim has used the cursor, and so may have missed events.
    is_used: bool,
    last_scan_duration: Duration,
    /// The lane at which the last full scan stopped, if it may not have seen all lanes.
    resume_after: Option<String>,
}

/// What a claim takes without a full scan.
#[derive(Default)]
pub(super) struct CursorClaim {
    pub(super) positions: Positions,
    /// How many events to take from each of those lanes.
    pub(super) share: usize,
    pub(super) successors: Vec<i64>,
}

impl ClaimCursors {
    /// Returns `None` if it is time for a full scan.
    pub(super) fn plan_claim(&self, request: ClaimRequest<'_>) -> Option<CursorClaim> {
        let mut cursors = lock(&self.0);
        let cursor = cursors.get_mut(request.endpoint)?;
        cursor.expires_at.filter(|at| *at > Instant::now())?;
        cursor.is_used = true;

        let mut lanes: Vec<&String> =
            cursor.positions.keys().filter(|lane| !request.skips_lane(lane)).collect();
        let passed_count = lanes.partition_point(|lane| lane.as_str() <= request.after_lane);
        lanes.rotate_left(passed_count);
        cursor.successors.retain(|(lane, _)| !request.skips_lane(lane));
        if lanes.is_empty() && cursor.successors.is_empty() && cursor.resume_after.is_some() {
            return None;
        }

        let successor_lanes = cursor.successors.iter().map(|(lane, _)| lane);
        let limit = request.get_limit(lanes.iter().copied().chain(successor_lanes));
        let successor_limit = if lanes.is_empty() { limit } else { limit.div_ceil(2) };
        let successor_count = cursor.successors.len().min(successor_limit);
        lanes.truncate(limit - successor_count);
        Some(CursorClaim {
            share: (limit - successor_count).checked_div(lanes.len()).unwrap_or_default(),
            positions: lanes
                .into_iter()
                .map(|lane| (lane.clone(), cursor.positions[lane]))
                .collect(),
            successors: cursor
                .successors
                .drain(..successor_count)
                .map(|(_, number)| number)
                .collect(),
        })
    }

    /// Moves the cursor to `reached`, and drops the other lanes of `claim`, which are empty.
    pub(super) fn advance(&self, endpoint: &str, claim: &CursorClaim, mut reached: Positions) {
        if let Some(cursor) = lock(&self.0).get_mut(endpoint) {
            cursor.positions.retain(|lane, _| !claim.positions.contains_key(lane));
            cursor.positions.append(&mut reached);
        }
    }

    /// Ends the cursor. Returns the lane after which the scan must start, if the cursor has kept the
    /// claims from going round all lanes.
    pub(super) fn start_full_scan(&self, endpoint: &str) -> Option<String> {
        let mut cursors = lock(&self.0);
        let cursor = cursors.entry(endpoint.to_owned()).or_default();
        cursor.successors.clear();
        cursor.is_used = false;
        cursor.expires_at.take().and(cursor.resume_after.take())
    }

    /// Starts a cursor if this scan and the one before were both slow. A single one may be noise.
    pub(super) fn finish_full_scan(
        &self,
        endpoint: &str,
        duration: Duration,
        positions: Positions,
        resume_after: Option<String>,
    ) {
        let mut cursors = lock(&self.0);
        let Some(cursor) = cursors.get_mut(endpoint) else { return };
        let duration = std::mem::replace(&mut cursor.last_scan_duration, duration).min(duration);
        if duration >= SLOW_SCAN {
            let expires_at = Instant::now() + (duration * LIFETIME_FACTOR).min(MAX_LIFETIME);
            (cursor.positions, cursor.resume_after) = (positions, resume_after);
            cursor.expires_at = Some(expires_at);
        }
    }

    pub(super) fn add_successor(&self, endpoint: &str, lane: String, number: i64) {
        let mut cursors = lock(&self.0);
        if let Some(cursor) =
            cursors.get_mut(endpoint).filter(|c| c.successors.len() < MAX_SUCCESSORS)
        {
            cursor.successors.push_back((lane, number));
        }
    }

    /// How long until the next full scan, if the last claim used a cursor.
    pub(super) fn get_remaining_time(&self, endpoint: &str) -> Option<Duration> {
        let expires_at = lock(&self.0).get(endpoint).filter(|cursor| cursor.is_used)?.expires_at?;
        Some(expires_at.saturating_duration_since(Instant::now()))
    }
}
