//! For your tests: signed requests, a way to run handlers, and a clock.
//!
//! The [manual](crate::manual::testing) shows how to use them. With the feature `conformance`, this
//! module also has the test suites for a store that you write yourself.

mod clock;
#[cfg(feature = "conformance")]
mod conformance;
mod handlers;
mod private_key;
mod signer;

pub use self::clock::Clock;
#[cfg(feature = "conformance")]
pub use self::conformance::{WriteThrough, check_dedup_store, check_inbox_store};
pub use self::handlers::{Ran, event, run_handler, run_worker};
pub use self::signer::{HoldsSecret, Signer};
pub use crate::provider::SignError;

/// A name that no earlier run has used, so that suites can share a store.
fn unique(case: &str) -> String {
    format!("{case}-{:016x}", crate::runtime::random())
}
