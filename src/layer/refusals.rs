//! Counts the requests that this process has refused, for the dashboard.
//!
//! Every key comes from the application's settings or from this crate, never from a request. The
//! table is therefore small, and holds nothing that a stranger wrote.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use crate::runtime::lock;

/// By endpoint, or else by provider, and then by cause: how many, and the time of the latest.
type Counts = BTreeMap<String, BTreeMap<&'static str, (u64, SystemTime)>>;

static COUNTS: Mutex<Counts> = Mutex::new(BTreeMap::new());

pub(crate) struct Refusals {
    pub(crate) endpoint: String,
    pub(crate) cause: &'static str,
    pub(crate) count: u64,
    pub(crate) latest: SystemTime,
}

pub(super) fn count(endpoint: Option<&Arc<str>>, provider: &str, cause: &'static str) {
    let (name, now) = (endpoint.map_or(provider, |name| name), SystemTime::now());
    let mut counts = lock(&COUNTS);
    let (count, latest) =
        counts.entry(name.to_owned()).or_default().entry(cause).or_insert((0, now));
    (*count, *latest) = (*count + 1, now);
}

/// The latest first.
pub(crate) fn all() -> Vec<Refusals> {
    let mut all = Vec::new();
    for (endpoint, causes) in lock(&COUNTS).iter() {
        for (&cause, &(count, latest)) in causes {
            all.push(Refusals { endpoint: endpoint.clone(), cause, count, latest });
        }
    }
    all.sort_by_key(|refusals| std::cmp::Reverse(refusals.latest));
    all
}
