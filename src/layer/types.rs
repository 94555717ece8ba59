//! Patterns of event types, and the allowlist made of them.

use std::fmt;
use std::sync::Arc;

/// A type, or the start of one followed by `*`.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct TypePattern {
    start: String,
    is_open: bool,
}

impl TypePattern {
    /// Panics if `pattern` could match no event type, because those events would be dropped.
    #[track_caller]
    pub(crate) fn new(pattern: &str) -> Self {
        let parsed = Self::parse(pattern);
        // Some types contain spaces, such as GitLab's `Push Hook`, but none has two dotted words.
        let dotted_words = pattern.split_whitespace().filter(|word| word.contains(['.', '/']));
        let is_separator = |c: char| c.is_control() || ",;|\"".contains(c);
        assert!(
            !parsed.start.contains(is_separator) && dotted_words.count() < 2,
            "{pattern:?} is not a valid pattern: it is a list; pass each event type separately"
        );
        assert!(
            !pattern.trim().is_empty() && !parsed.start.contains('*'),
            "{pattern:?} is not a valid pattern: give a type, or its start followed by `*`"
        );
        parsed
    }

    /// Reads a pattern that has already been validated.
    pub(crate) fn parse(pattern: &str) -> Self {
        let pattern = pattern.trim();
        Self {
            start: pattern.trim_end_matches('*').to_ascii_lowercase(),
            is_open: pattern.ends_with('*'),
        }
    }

    pub(crate) fn matches(&self, event_type: &str) -> bool {
        let length = if self.is_open { self.start.len() } else { event_type.len() };
        event_type.get(..length).is_some_and(|start| start.eq_ignore_ascii_case(&self.start))
    }

    pub(crate) fn specificity(&self) -> (bool, usize) {
        (!self.is_open, self.start.len())
    }
}

impl fmt::Display for TypePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.start, if self.is_open { "*" } else { "" })
    }
}

/// The event-type allowlist. The layer puts it in the request's extensions, so that the inbox can
/// apply it to each item of a batch, and can record that the endpoint filters its events.
#[derive(Clone)]
pub(crate) struct EventTypes(pub(super) Arc<[TypePattern]>);

impl EventTypes {
    /// An event whose type cannot be read may be a wanted one, so it is not dropped.
    pub(crate) fn allow(&self, event_type: Option<&str>) -> bool {
        event_type.is_none_or(|sent| self.0.iter().any(|pattern| pattern.matches(sent)))
    }
}
