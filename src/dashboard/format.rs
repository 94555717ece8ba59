//! Values as the pages show them.

use std::borrow::Borrow;
use std::time::SystemTime;

/// As in `3 min ago` or `in 5 s`.
pub(super) fn relative(time: impl Borrow<SystemTime>) -> String {
    match time.borrow().elapsed() {
        Ok(past) if past.as_secs() == 0 => "just now".to_owned(),
        Ok(past) => format!("{} ago", span(past.as_secs())),
        Err(future) => format!("in {}", span(future.duration().as_secs())),
    }
}

pub(super) fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

pub(super) fn utc(time: impl Borrow<SystemTime>) -> String {
    let timestamp = jiff::Timestamp::try_from(*time.borrow()).unwrap_or_default();
    timestamp.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// As in `1,234,567`.
pub(super) fn grouped(count: impl Borrow<u64>) -> String {
    match *count.borrow() {
        count @ 0..1000 => count.to_string(),
        count => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

pub(super) fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// As in `1 event` or `1,200 events`.
pub(super) fn events(count: impl Borrow<u64>) -> String {
    let count = *count.borrow();
    format!("{} event{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// Shortens a long error in its middle, because errors often differ only at their end.
pub(super) fn abridged(note: &str) -> String {
    const START: usize = 200;
    const END: usize = 300;
    if note.len() <= START + END {
        return note.to_owned();
    }
    let (start, end) = (note.floor_char_boundary(START), note.ceil_char_boundary(note.len() - END));
    format!("{} … {}", &note[..start], &note[end..])
}
