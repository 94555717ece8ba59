//! Which events a search is for.

use std::time::SystemTime;

use super::{Status, cause_of};

/// Which events to find. An event must match every field that is set.
///
/// ```
/// use tower_webhook::inbox::Filter;
///
/// let of_one_customer = Filter {
///     tenant: Some("acme".into()),
///     containing: Some("ada@example.com".into()),
///     ..Filter::default()
/// };
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The provider's id or the business key, exactly.
    pub id: Option<String>,
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: Option<String>,
    /// The tenant, exactly.
    pub tenant: Option<String>,
    /// The status.
    pub status: Option<Status>,
    /// If `true`, the event is one of those that [`Stats::unhandled`](super::Stats::unhandled)
    /// counts: no worker had a handler for it, and it can still be replayed.
    pub unhandled: bool,
    /// The event type, or the name of a follow-up, exactly.
    pub event_type: Option<String>,
    /// The event is dead, and this text is either the [cause](cause_of) of its error, or the whole
    /// error.
    pub cause: Option<String>,
    /// The body contains this text, in any of its [spellings](Self::spellings). There is no index
    /// for this, so the search reads every body that the other fields allow.
    pub containing: Option<String>,
    /// The event was received at or after this time.
    pub since: Option<SystemTime>,
    /// The event was received before this time.
    pub until: Option<SystemTime>,
    /// No worker or operator has changed the event at or after this time.
    pub unchanged_since: Option<SystemTime>,
    /// The event's number is lower than this. For older events, give the last number of a list.
    pub before: Option<i64>,
    /// The event's number is higher than this. For newer events, give the first number of a list.
    /// The search then starts at this number and goes towards the newest event.
    pub after: Option<i64>,
    /// The most events to return. Default: 50.
    pub limit: usize,
}

/// One step of a search.
#[derive(Clone, Debug)]
pub struct Page<T> {
    /// What this step found.
    pub items: Vec<T>,
    /// The filter for the next step, or `None` if the search has reached its end.
    pub next: Option<Filter>,
}

impl Filter {
    /// The ways in which a body may spell [`containing`](Self::containing): as it is, as forms
    /// encode it, and as the usual JSON encoders escape it. They are in ASCII lower case, and a
    /// store compares them with the body in ASCII lower case. Blank text has no spellings.
    ///
    /// Text in double quotes stands for a whole JSON string:
    ///
    /// ```
    /// use tower_webhook::inbox::Filter;
    ///
    /// let filter = Filter { containing: Some(r#""Zoë""#.into()), ..Filter::default() };
    /// assert!(filter.spellings().contains(&r#""zo\u00eb""#.to_owned()));
    /// ```
    pub fn spellings(&self) -> Vec<String> {
        let text = self.containing.as_deref().unwrap_or_default().trim();
        let form: String = form_urlencoded::byte_serialize(text.as_bytes()).collect();
        let mut spellings = vec![text.to_owned(), form.replace('+', "%20"), form];
        let in_quotes = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        // What PHP, Go and .NET escape although JSON does not ask for it.
        for also_escaped in ["", "/", "&<>", "&<>'+"] {
            let escape = |unit: u16| match u8::try_from(unit).map(char::from) {
                Ok(c @ ('"' | '\\')) => format!("\\{c}"),
                Ok(c @ ' '..='~') if !also_escaped.contains(c) => c.to_string(),
                Ok('/') => "\\/".to_owned(),
                _ => format!("\\u{unit:04x}"),
            };
            let escaped = |text: &str| text.encode_utf16().map(escape).collect::<String>();
            spellings.push(escaped(text));
            spellings.extend(in_quotes.map(|whole| format!("\"{}\"", escaped(whole))));
        }
        spellings.iter_mut().for_each(|spelling| spelling.make_ascii_lowercase());
        spellings.retain(|spelling| !spelling.is_empty() && !spelling.contains('\0'));
        spellings.sort();
        spellings.dedup();
        spellings
    }

    /// Whether an event with this status and last error passes [`cause`](Self::cause).
    pub fn allows_cause(&self, status: Status, error: Option<&str>) -> bool {
        let error = error.unwrap_or_default();
        self.cause.as_deref().map(str::trim).is_none_or(|text| {
            status == Status::Dead && (text == error.trim() || text == cause_of(error))
        })
    }

    /// The filter for the rest of a search that has got as far as the event `number`.
    #[must_use]
    pub fn past(&self, number: i64) -> Self {
        match self.after {
            Some(_) => Self { after: Some(number), ..self.clone() },
            None => Self { before: Some(number), ..self.clone() },
        }
    }

    /// Whether no field is set, so that every event matches.
    pub fn is_empty(&self) -> bool {
        *self == Self { limit: self.limit, ..Self::default() }
    }

    /// Whether the store's running totals say how many events match.
    pub(crate) fn is_in_stats(&self) -> bool {
        Self { endpoint: None, status: None, ..self.clone() }.is_empty()
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            id: None,
            endpoint: None,
            tenant: None,
            status: None,
            unhandled: false,
            event_type: None,
            cause: None,
            containing: None,
            since: None,
            until: None,
            unchanged_since: None,
            before: None,
            after: None,
            limit: 50,
        }
    }
}
