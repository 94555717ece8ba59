//! Lets an error say what should happen next, however deep in a chain it lies.
//!
//! Boxing an `anyhow::Error` hides its outermost type, but not that type's `source`.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::error::BoxError;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Next {
    Backoff,
    After(Duration),
    Never,
}

/// The `source` of an error that has a verdict.
#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) next: Next,
    pub(crate) cause: Option<BoxError>,
}

pub(crate) static PERMANENT: Verdict = Verdict { next: Next::Never, cause: None };

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.next {
            Next::After(delay) => write!(f, "retry in {delay:?}"),
            _ => f.write_str("a retry would not help"),
        }
    }
}

impl Error for Verdict {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause.as_ref()?.source()
    }
}
