//! Finds values in JSON without building a tree, so that numbers keep their digits and items
//! keep their bytes.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde_core::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Valid JSON, with the places of its top-level members.
pub(crate) struct Document<'a> {
    text: Cow<'a, str>,
    members: Vec<Member>,
}

/// Where an object's key (with its quotes) and value stand in the text.
struct Member {
    key: Range<usize>,
    value: Range<usize>,
}

impl<'a> Document<'a> {
    pub(crate) fn scan(bytes: Cow<'a, [u8]>) -> Option<Self> {
        let text = match bytes {
            Cow::Borrowed(bytes) => Cow::Borrowed(str::from_utf8(super::without_bom(bytes)).ok()?),
            Cow::Owned(bytes) => Cow::Owned(String::from_utf8(bytes).ok()?),
        };
        let members = if text.trim_ascii_start().starts_with('{') {
            members(&text)?
        } else {
            serde_json::from_str::<IgnoredAny>(&text).ok()?;
            Vec::new()
        };
        Some(Self { text, members })
    }

    /// The JSON text of the value under these object keys and array indexes.
    pub(crate) fn get(&self, path: &[String]) -> Option<&str> {
        let Some((first, rest)) = path.split_first() else {
            return Some(self.text.trim_ascii());
        };
        let mut value = self.member(first).or_else(|| get_item(&self.text, first))?;
        for key in rest {
            value = match value.starts_with('[') {
                true => get_item(value, key)?,
                false => member(value, &members(value)?, key)?,
            };
        }
        Some(value)
    }

    /// The JSON text of a top-level value.
    pub(crate) fn member(&self, name: &str) -> Option<&str> {
        member(&self.text, &self.members, name)
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// Each top-level key and value, as JSON text.
    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &str)> {
        self.members
            .iter()
            .map(|member| (&self.text[member.key.clone()], &self.text[member.value.clone()]))
    }
}

/// Splits a JSON pointer into keys. `None` if it is not one.
pub(crate) fn pointer(pointer: &str) -> Option<Vec<String>> {
    let mut keys = pointer.split('/');
    keys.next()?
        .is_empty()
        .then(|| keys.map(|key| key.replace("~1", "/").replace("~0", "~")).collect())
}

/// A string's content, or a number or boolean as it was written.
pub(crate) fn scalar(json: &str) -> Option<Cow<'_, str>> {
    match json.as_bytes().first()? {
        b'"' if json.contains('\\') => serde_json::from_str(json).ok().map(Cow::Owned),
        b'"' => json.get(1..json.len() - 1).map(Cow::Borrowed),
        b'{' | b'[' | b'n' => None,
        _ => Some(Cow::Borrowed(json)),
    }
}

/// A string's content. `None` for any other value.
pub(crate) fn string(json: &str) -> Option<Cow<'_, str>> {
    json.starts_with('"').then(|| scalar(json))?
}

/// An array's items. `None` if it is not an array.
pub(crate) fn items(json: &str) -> Option<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(items.into_iter().map(RawValue::get).collect())
}

/// The item at `index`, if `json` is an array and `index` is a number.
fn get_item<'t>(json: &'t str, index: &str) -> Option<&'t str> {
    let index: usize = index.parse().ok()?;
    items(json)?.get(index).copied()
}

/// Where `part`, a slice of `whole`, stands in it.
pub(crate) fn range_in(whole: &[u8], part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// The last of repeated keys counts, as it does for `serde_json::Value`. Otherwise a signature
/// could cover one value while the handler reads another.
fn member<'t>(text: &'t str, members: &[Member], key: &str) -> Option<&'t str> {
    let found = members
        .iter()
        .rfind(|member| scalar(&text[member.key.clone()]).is_some_and(|name| name == key))?;
    Some(&text[found.value.clone()])
}

/// A value is what stands between two keys. Reading it as a `RawValue` would scan it twice.
fn members(text: &str) -> Option<Vec<Member>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let mut members = reader.deserialize_map(Keys(text.as_bytes())).ok()?;
    reader.end().ok()?;
    let mut end = text.len();
    for member in members.iter_mut().rev() {
        let between = text.get(member.key.end..end)?.trim_ascii();
        let value = between.strip_prefix(':')?.strip_suffix([',', '}'])?.trim_ascii();
        (member.value, end) = (range_in(text.as_bytes(), value), member.key.start);
    }
    Some(members)
}

struct Keys<'a>(&'a [u8]);

impl<'a> Visitor<'a> for Keys<'a> {
    type Value = Vec<Member>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, IgnoredAny)) = map.next_entry::<&RawValue, IgnoredAny>()? {
            members.push(Member { key: range_in(self.0, key.get()), value: 0..0 });
        }
        Ok(members)
    }
}

/// How JSON is spaced.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Compact,
    /// On one line, with a space after each `,` and `:`, as Python writes it.
    Spaced,
    Indented(&'static str),
}

/// Changes the white space of valid JSON, and nothing else.
pub(crate) fn reformat(json: &[u8], layout: Layout) -> Vec<u8> {
    // Indenting without a bound would make deep nesting cost its square.
    const DEEPEST_INDENT: usize = 32;
    let line_break = |out: &mut Vec<u8>, depth: usize| {
        if let Layout::Indented(unit) = layout {
            out.push(b'\n');
            out.extend(std::iter::repeat_n(unit.bytes(), depth.min(DEEPEST_INDENT)).flatten());
        }
    };
    let mut out = Vec::with_capacity(json.len());
    let (mut depth, mut in_string, mut escaped, mut just_opened) = (0_usize, false, false, false);
    for &byte in json {
        if in_string {
            out.push(byte);
            (in_string, escaped) = (escaped || byte != b'"', !escaped && byte == b'\\');
            continue;
        } else if byte.is_ascii_whitespace() {
            continue;
        }
        let closes = matches!(byte, b'}' | b']');
        depth = depth.saturating_sub(closes.into());
        if closes != just_opened {
            line_break(&mut out, depth);
        }
        out.push(byte);
        (in_string, just_opened) = (byte == b'"', matches!(byte, b'{' | b'['));
        depth += usize::from(just_opened);
        match (byte, layout) {
            (b',', Layout::Indented(_)) => line_break(&mut out, depth),
            (b',' | b':', Layout::Spaced) | (b':', Layout::Indented(_)) => out.push(b' '),
            _ => {}
        }
    }
    out
}
