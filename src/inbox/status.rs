use std::fmt;
use std::str::FromStr;

/// Where an event stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It waits for a worker.
    Received,
    /// A worker holds it.
    Processing,
    /// Its handler succeeded.
    Processed,
    /// Its last attempt failed, and it will be tried again.
    Failed,
    /// It will not be tried again unless it is replayed.
    Dead,
    /// An operator gave up on it.
    Discarded,
}

impl Status {
    /// Every status.
    pub const ALL: [Self; 6] = [
        Self::Received,
        Self::Processing,
        Self::Processed,
        Self::Failed,
        Self::Dead,
        Self::Discarded,
    ];

    /// The name in lower case.
    pub fn as_str(self) -> &'static str {
        ["received", "processing", "processed", "failed", "dead", "discarded"][self as usize]
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The text is no status's name.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a status is one of {}", Status::ALL.map(Status::as_str).join(", "))]
#[non_exhaustive]
pub struct UnknownStatus;

impl FromStr for Status {
    type Err = UnknownStatus;

    fn from_str(name: &str) -> Result<Self, UnknownStatus> {
        let named = |status: &Self| status.as_str().eq_ignore_ascii_case(name.trim());
        Self::ALL.into_iter().find(named).ok_or(UnknownStatus)
    }
}
