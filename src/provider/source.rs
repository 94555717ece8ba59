use std::borrow::Cow;

use http::HeaderName;

use crate::payload::{self, View, json};

/// Where in a request a value is: a signature, a timestamp, an id or an event type.
///
/// ```
/// use tower_webhook::provider::Source;
///
/// // X-Signature: sha256=5f0c…
/// Source::header("x-signature").prefix("sha256=");
/// // X-Signature: t=1700000000,v1=5f0c…,v1=77ab…
/// Source::header("x-signature").list(',').prefix("v1=");
/// // {"event": {"id": "evt_1"}}, or else a header
/// Source::json("/event/id").or(Source::header("x-event-id"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub(crate) places: Vec<Place>,
    pub(crate) separator: Option<char>,
    pub(crate) prefix: String,
}

#[derive(Clone, Debug)]
pub(crate) enum Place {
    Header(HeaderName),
    Json(Vec<String>),
    Form(String),
    Query(String),
    Body,
    Computed(fn(&View<'_>) -> Option<String>),
    /// Reported when the provider is built, so that the constructors need no `Result`.
    Invalid(String),
}

impl Source {
    /// A header, named in any letter case.
    pub fn header(name: &str) -> Self {
        Self::at(match name.trim().parse() {
            Ok(name) => Place::Header(name),
            Err(_) => Place::Invalid(format!("{name:?} is not a header name")),
        })
    }

    /// A string, number or boolean in the JSON body, by a JSON pointer such as `/event/id` or
    /// `/entry/0/id`. In a form, the JSON is that of its `payload` field.
    pub fn json(pointer: &str) -> Self {
        Self::at(match json::pointer(pointer) {
            Some(path) => Place::Json(path),
            None => Place::Invalid(format!("the JSON pointer {pointer:?} must start with `/`")),
        })
    }

    /// A field of a form body.
    pub fn form(name: &str) -> Self {
        Self::at(Place::Form(name.to_owned()))
    }

    /// A parameter of the URL's query.
    pub fn query(name: &str) -> Self {
        Self::at(Place::Query(name.to_owned()))
    }

    /// The whole body, as text.
    pub fn body() -> Self {
        Self::at(Place::Body)
    }

    /// What a function of your own makes of the request.
    pub fn computed(compute: fn(&View<'_>) -> Option<String>) -> Self {
        Self::at(Place::Computed(compute))
    }

    /// Looks in `other` where this place is absent. The list separator and prefix of `self`
    /// apply to both.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.places.extend(other.places);
        self
    }

    /// The value is a list. Any of several signatures may match, and timestamps must agree; of
    /// other values the first counts. In a header, a comma also ends an item, since proxies join
    /// lines so.
    #[must_use]
    pub fn list(mut self, separator: char) -> Self {
        self.separator = Some(separator);
        self
    }

    /// The value follows this label. Items of a list that have another label are skipped.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.to_owned();
        self
    }

    pub(crate) fn at(place: Place) -> Self {
        Self { places: vec![place], ..Self::default() }
    }

    /// The first value, without its label.
    #[inline]
    pub fn read<'v>(&self, view: &'v View<'_>) -> Option<Cow<'v, str>> {
        let whole = self.read_whole(view)?;
        if self.separator.is_none() && self.prefix.is_empty() {
            return Some(whole);
        }
        match whole {
            Cow::Borrowed(whole) => self.items(whole).next().map(Cow::Borrowed),
            Cow::Owned(whole) => self.items(&whole).next().map(|item| item.to_owned().into()),
        }
    }

    /// The text at the first place that has any, labels and all.
    #[inline]
    pub(crate) fn read_whole<'v>(&self, view: &'v View<'_>) -> Option<Cow<'v, str>> {
        self.places.iter().find_map(|place| match place {
            Place::Header(name) if self.separator.is_some() => view.joined_header(name),
            Place::Header(name) => view.joined_header(name).map(payload::without_copies),
            Place::Json(path) => json::scalar(view.document()?.get(path)?),
            Place::Form(name) => view.form_field(name),
            Place::Query(name) => payload::field(view.query(), name),
            Place::Body => str::from_utf8(view.body).ok().map(Cow::Borrowed),
            Place::Computed(compute) => compute(view).map(Cow::Owned),
            Place::Invalid(_) => None,
        })
    }

    /// The values in `whole` that have our label.
    pub(crate) fn items<'t>(&self, whole: &'t str) -> impl Iterator<Item = &'t str> + Clone {
        let (separator, label) = (self.separator, self.prefix.as_bytes());
        let comma = self.is_in_headers().then_some(',');
        let ends_item = move |c: char| separator.is_some() && [separator, comma].contains(&Some(c));
        let mut rest = Some(whole);
        std::iter::from_fn(move || {
            loop {
                // The label comes off first, since it may hold a comma itself.
                let text = rest.take()?.trim_ascii_start();
                let start = text.as_bytes().get(..label.len());
                let is_ours = start.is_some_and(|start| start.eq_ignore_ascii_case(label));
                let text = if is_ours { text.get(label.len()..)?.trim_ascii_start() } else { text };
                let (item, after) = text.split_once(ends_item).unzip();
                rest = after;
                if is_ours {
                    return Some(item.unwrap_or(text).trim_ascii_end());
                }
            }
        })
    }

    /// Whether the request gives this value more than once, and differently.
    #[inline]
    pub(crate) fn is_ambiguous(&self, view: &View<'_>) -> bool {
        self.headers().filter_map(|name| view.joined_header(name)).any(|whole| {
            if self.separator.is_none() {
                return payload::without_copies(whole).contains(',');
            }
            let mut items = self.items(&whole);
            items.next().is_some_and(|first| items.any(|other| other != first))
        })
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.places.iter().filter_map(|place| match place {
            Place::Header(name) => Some(name),
            _ => None,
        })
    }

    /// Whether the value can be read before the body has arrived.
    #[inline]
    pub(crate) fn is_in_headers(&self) -> bool {
        self.places.iter().all(|place| matches!(place, Place::Header(_)))
    }

    /// What to call this value in a message.
    pub(crate) fn name(&self) -> String {
        let name = self.places.iter().find_map(|place| match place {
            Place::Header(name) => Some(name.to_string()),
            Place::Json(path) => Some(format!("/{}", path.join("/"))),
            Place::Form(name) | Place::Query(name) => Some(name.clone()),
            Place::Body => Some("body".into()),
            Place::Computed(_) | Place::Invalid(_) => None,
        });
        name.unwrap_or_default()
    }
}
