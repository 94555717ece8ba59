//! Checks that a store keeps the contract of its trait.

mod case;
mod dedup_suite;
mod inbox_suite;
mod query_suite;
mod replica_suite;
mod write_through;

pub use self::dedup_suite::check_dedup_store;
pub use self::inbox_suite::check_inbox_store;
pub use self::write_through::WriteThrough;
use super::unique;
