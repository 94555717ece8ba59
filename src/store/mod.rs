//! Where dedup keys and inbox events are kept.
//!
//! | Store | Feature | Dedup | Inbox | Shared by |
//! |---|---|---|---|---|
//! | [`MemoryStore`] | | yes | for tests | one process, until it stops |
//! | `SqliteStore` | `sqlite` | yes | yes | the processes of one machine |
//! | `PostgresStore` | `postgres` | yes | yes | any number of replicas |
//! | `RedisStore` | `redis` | yes | no | any number of replicas |
//!
//! All are cheap to clone, and clones share their data. For a store of your own, implement
//! [`DedupStore`](crate::dedup::DedupStore) or [`InboxStore`](crate::inbox::InboxStore).

mod memory;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::{Duration, SystemTime};

pub use self::memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use self::postgres::{PostgresStore, PostgresTransaction};
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
#[cfg(feature = "sqlite")]
pub use self::sqlite::{SqliteStore, SqliteTransaction};
pub use crate::error::StoreError;

const HOUR: i64 = 3_600_000;

/// Stores keep durations and times in milliseconds.
fn millis(duration: Duration) -> i64 {
    crate::runtime::round_to_millis(duration).as_millis() as i64
}

fn to_unix(time: SystemTime) -> i64 {
    let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(i64::MAX)
}

fn from_unix(millis: i64) -> SystemTime {
    let elapsed = Duration::from_millis(millis.try_into().unwrap_or_default());
    SystemTime::UNIX_EPOCH.checked_add(elapsed).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// The place in `Stats::hourly` of the hour that was `hours_ago`.
fn hourly_slot(hourly: &mut [u64; 24], hours_ago: i64) -> Option<&mut u64> {
    hourly.iter_mut().rev().nth(hours_ago.try_into().ok()?)
}

fn stale() -> StoreError {
    StoreError::new("the attempt has lost its lease, so its transaction was rolled back")
}
