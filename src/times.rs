//! Durations and times as an operator types them. The command includes this file too.

use std::time::{Duration, SystemTime};

use jiff::{Span, SpanRelativeTo, Timestamp, civil, tz::Offset};

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let span: Option<Span> = text.trim().to_lowercase().parse().ok();
    let exact = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let duration =
        exact.map(|exact| exact.unsigned_abs()).or((text.trim() == "0").then_some(Duration::ZERO));
    duration.ok_or_else(|| "expected a duration with a unit, such as 90s, 10m, 2h or 7d".to_owned())
}

/// A time with no offset is taken as UTC, as the command prints them.
pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let timestamp = match text.parse::<i64>() {
        Ok(number) if text.len() > 12 => Timestamp::from_millisecond(number),
        Ok(number) => Timestamp::from_second(number),
        // The dashboard shows times with this suffix, and people paste them.
        Err(_) => text.parse().or_else(|_| {
            Offset::UTC.to_timestamp(text.trim_end_matches(" UTC").parse::<civil::DateTime>()?)
        }),
    };
    timestamp
        .ok()
        .and_then(|timestamp| timestamp.try_into().ok())
        .ok_or_else(|| "expected Unix seconds, or a time such as 2026-03-01T12:00:00Z".to_owned())
}

/// A time, or a duration that is counted back from now.
pub(crate) fn moment(text: &str) -> Result<SystemTime, String> {
    // A small number is a duration that lacks its unit, not a day in 1970.
    let is_small_number = text.trim().parse::<i64>().is_ok_and(|number| number < 100_000_000);
    let moment =
        duration(text).map(ago).ok().or_else(|| time(text).ok().filter(|_| !is_small_number));
    moment.ok_or_else(|| {
        "expected a duration such as 2h or 7d, or a date such as 2026-03-01".to_owned()
    })
}

pub(crate) fn ago(duration: Duration) -> SystemTime {
    SystemTime::now()
        .checked_sub(duration)
        .unwrap_or(SystemTime::UNIX_EPOCH)
        .max(SystemTime::UNIX_EPOCH)
}
