//! What the processes that share an endpoint record in the store for each other.

use std::ops::BitOr;
use std::time::{Duration, SystemTime};

/// What a store knows of an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    /// The longest retention that a worker has recorded.
    pub retention: Option<Retention>,
    /// Whether it has ever had a `key`, `one_at_a_time`, `lane` or `event_types` of its own.
    pub has_rules: bool,
    /// Every rule that has applied to a delivery.
    pub receiver_rules: Rules,
    /// Every rule that the inbox of a worker has had.
    pub worker_rules: Rules,
    /// Whether an operator has paused it.
    pub is_paused: bool,
    /// When a worker last reported that it had finished attempts.
    pub progress_at: Option<SystemTime>,
    /// The earliest due time among its processing and delayed events, its oldest received one, and
    /// the first ready one. It may be in the future.
    pub due_since: Option<SystemTime>,
}

/// A change to what a store knows of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointUpdate {
    /// Raises each period of [`Endpoint::retention`] to at least this, in whole milliseconds.
    ExtendRetention(Retention),
    /// Sets [`WorkerRecord::retention_since`] to the Unix epoch for each worker of the endpoint.
    ConfirmRetention,
    /// Adds to [`Endpoint::receiver_rules`] and [`Endpoint::worker_rules`], and sets
    /// [`Endpoint::has_rules`] if either is in [`Rules::IN_CODE`].
    AddRules {
        /// The rules that applied to a delivery.
        receiver: Rules,
        /// The rules of a worker's inbox.
        worker: Rules,
    },
    /// Sets [`Endpoint::progress_at`] to now.
    Progress,
    /// Pauses the endpoint, unless it is paused already. No claim may commit after this returns.
    Pause,
    /// Ends the pause, and sets [`Endpoint::progress_at`] to now, so that the wait is no stall.
    Resume,
    /// Writes anything, to show that the store can.
    Probe,
}

/// How long processed and discarded events are kept after they finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// The body and headers, without which an event cannot be replayed. Default: 7 days.
    pub bodies: Duration,
    /// The rest, without which a repeat counts as new. Default: 31 days.
    pub keys: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            bodies: Duration::from_secs(7 * 24 * 3600),
            keys: Duration::from_secs(31 * 24 * 3600),
        }
    }
}

/// A set of the settings that decide how an arriving event is stored. Stores keep the bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules(pub i64);

impl Rules {
    pub(crate) const KEY: Self = Self(1);
    pub(crate) const ONE_AT_A_TIME: Self = Self(2);
    pub(crate) const LANE: Self = Self(4);
    pub(crate) const EVENT_TYPES: Self = Self(8);
    pub(crate) const TENANT: Self = Self(16);
    pub(crate) const NO_TENANT: Self = Self(32);
    pub(crate) const ID_SCOPE: Self = Self(64);
    /// Set by a receiver, which knows all its rules. A migration infers only those that left a trace.
    pub(crate) const COMPLETE: Self = Self(128);

    /// The rules that only the application's code can apply.
    pub const IN_CODE: Self =
        Self(Self::KEY.0 | Self::ONE_AT_A_TIME.0 | Self::LANE.0 | Self::EVENT_TYPES.0);

    /// Whether the two sets have a rule in common.
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether these are the rules of at least one delivery.
    pub(crate) fn has_deliveries(self) -> bool {
        self.intersects(Self::TENANT | Self::NO_TENANT)
    }

    /// The name of a method of `Inbox` that is in this set and not in `other`.
    pub(crate) fn find_missing_from(self, other: Self) -> Option<&'static str> {
        let methods =
            [(Self::KEY, "key"), (Self::ONE_AT_A_TIME, "one_at_a_time"), (Self::LANE, "lane")];
        let is_missing = |(rule, _): &(Self, _)| self.intersects(*rule) && !other.intersects(*rule);
        methods.into_iter().find(is_missing).map(|(_, name)| name)
    }

    /// Adds `rule` if `condition` holds.
    pub(crate) fn add_if(self, condition: bool, rule: Self) -> Self {
        if condition { self | rule } else { self }
    }
}

impl BitOr for Rules {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a worker tells the other workers of its endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerRecord {
    /// A random number that identifies this run of the worker.
    pub id: i64,
    /// Its patterns of event types.
    pub patterns: Vec<String>,
    /// The names of the follow-ups that it handles.
    pub follow_ups: Vec<String>,
    /// Its `body_retention`, if that was set.
    pub body_retention: Option<Duration>,
    /// Its `retention`, if that was set.
    pub key_retention: Option<Duration>,
    /// Since when workers with these two settings have been running.
    pub retention_since: SystemTime,
    /// When the record was last renewed. The store sets this.
    pub renewed_at: SystemTime,
}

impl WorkerRecord {
    /// A worker that has not renewed its record for this long counts as stopped.
    pub const TIMEOUT: Duration = Duration::from_secs(30);

    /// A store keeps a stopped worker's record for this long, so that a restart does not reset
    /// [`retention_since`](Self::retention_since).
    pub const LIFETIME: Duration = Duration::from_secs(3600);

    /// How long a retention that is shorter than the recorded one waits before it takes effect.
    pub const RETENTION_DELAY: Duration = Duration::from_secs(24 * 3600);

    /// The settings for bodies and for keys.
    pub fn get_retention_settings(&self) -> [Option<Duration>; 2] {
        [self.body_retention, self.key_retention]
    }

    /// Whether the worker counts as running at `now`, by the store's clock.
    pub fn is_live(&self, now: SystemTime) -> bool {
        now < self.renewed_at + Self::TIMEOUT
    }
}
