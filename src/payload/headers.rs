//! Reads headers however a proxy has split or joined them, and packs them for keeping.

use std::borrow::Cow;
use std::sync::OnceLock;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Packing costs a third of cloning a `HeaderMap`, frees the connection's buffer, and is the form
/// that the inbox stores. The map is rebuilt only for a handler that asks for it.
pub(crate) struct PackedHeaders {
    lines: Vec<u8>,
    map: OnceLock<Box<HeaderMap>>,
}

impl PackedHeaders {
    pub(crate) fn pack<'h>(
        headers: impl IntoIterator<Item = (&'h HeaderName, &'h HeaderValue)>,
    ) -> Self {
        let mut lines = Vec::with_capacity(768);
        for (name, value) in headers {
            lines.extend_from_slice(name.as_str().as_bytes());
            lines.extend_from_slice(b": ");
            lines.extend_from_slice(value.as_bytes());
            lines.push(b'\n');
        }
        Self::from_lines(lines)
    }

    pub(crate) fn from_lines(lines: Vec<u8>) -> Self {
        Self { lines, map: OnceLock::new() }
    }

    pub(crate) fn get_all<'h>(&'h self, name: &HeaderName) -> impl Iterator<Item = &'h [u8]> {
        self.lines().filter_map(|line| value(line, name))
    }

    /// The lines of these headers, as text.
    pub(crate) fn only<'n>(&self, names: impl Iterator<Item = &'n HeaderName> + Clone) -> String {
        let mut kept = String::with_capacity(256);
        for line in
            self.lines().filter(|line| names.clone().any(|name| value(line, name).is_some()))
        {
            kept.extend([&String::from_utf8_lossy(line), "\n"]);
        }
        kept
    }

    pub(crate) fn map(&self) -> &HeaderMap {
        self.map.get_or_init(|| {
            let header = |line: &[u8]| -> Option<(HeaderName, HeaderValue)> {
                let (name, rest) = line.split_at(memchr::memchr(b':', line)?);
                Some((name.try_into().ok()?, rest.get(2..)?.try_into().ok()?))
            };
            Box::new(self.lines().filter_map(header).collect())
        })
    }

    /// No header can hold a line feed.
    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.lines)
            .map(move |end| &self.lines[std::mem::replace(&mut start, end + 1)..end])
    }
}

fn value<'l>(line: &'l [u8], name: &HeaderName) -> Option<&'l [u8]> {
    line.strip_prefix(name.as_str().as_bytes())?.strip_prefix(b": ")
}

/// A header's lines with commas between them. `None` if there is no line, or one is not UTF-8.
#[inline]
pub(crate) fn join<'h>(mut lines: impl Iterator<Item = &'h [u8]>) -> Option<Cow<'h, str>> {
    let mut joined = Cow::Borrowed(str::from_utf8(lines.next()?).ok()?);
    for line in lines {
        joined.to_mut().extend([", ", str::from_utf8(line).ok()?]);
    }
    Some(joined)
}

/// The one value of a header that a proxy has repeated. Values that differ stay as they are.
#[inline]
pub(crate) fn without_copies(value: Cow<'_, str>) -> Cow<'_, str> {
    match value.split_once(',') {
        Some((first, rest)) if rest.split(',').all(|copy| copy.trim() == first.trim()) => {
            first.trim().to_owned().into()
        }
        _ => value,
    }
}
