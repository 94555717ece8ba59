//! Prepares a sender's text for logs and stores, and compares names.

use std::borrow::Cow;

/// Ordinary text stays as it is, so that a search for an id finds it in any log format. Characters
/// that could start a line or steer a terminal are escaped, since not every subscriber does so.
pub(crate) fn loggable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| !matches!(c, ' '..='~') && c.escape_debug().len() > 1;
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escaped = |c: char| if is_unsafe(c) { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(escaped).collect()
}

/// PostgreSQL refuses NUL in text, and would refuse the event on every retry.
pub(crate) fn storable(text: &str, max_bytes: usize) -> String {
    let mut text = text.replace('\0', "\u{fffd}");
    text.truncate(text.floor_char_boundary(max_bytes));
    text
}

/// The candidate that is closest to `text`, if it is close enough to suggest a typing error.
pub(crate) fn find_similar<'a>(
    text: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.7;
    let text = text.trim().to_lowercase();
    let score = |candidate: &'a str| {
        let normalized = candidate.trim().to_lowercase();
        // A pattern that ends in `*` is compared with as much of the text as it spells out.
        let (expected, length) = match normalized.strip_suffix('*') {
            Some(start) => (start, start.len()),
            None => (normalized.as_str(), text.len()),
        };
        let actual = &text[..text.floor_char_boundary(length)];
        (strsim::normalized_damerau_levenshtein(actual, expected), candidate)
    };
    let best = candidates.into_iter().map(score).max_by(|a, b| a.0.total_cmp(&b.0));
    best.filter(|(similarity, _)| *similarity >= MIN_SIMILARITY).map(|(_, candidate)| candidate)
}
