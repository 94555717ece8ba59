//! A request being written: puts values where a provider's description reads them.

use std::fmt;
use std::ops::Range;
use std::time::SystemTime;

use http::{HeaderMap, HeaderValue, Method};

use super::{Place, Provider, Source};
use crate::payload::{Delivery, View, json};

/// A request that a [`Signer`](crate::testing::Signer) is writing.
#[non_exhaustive]
pub struct Draft {
    /// The method.
    pub method: Method,
    /// The absolute URL.
    pub url: String,
    /// The headers.
    pub headers: HeaderMap,
    /// The body. At first it is the event that the test gave.
    pub body: Vec<u8>,
    /// The time of signing.
    pub time: SystemTime,
    /// The id that the test gave, or a new one, for a sender that puts it in an envelope.
    pub id: String,
    /// Whether the request carries the secret itself, and so must not be printed.
    pub holds_secret: bool,
}

/// A request could not be signed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot sign: {0}")]
pub struct SignError(String);

impl SignError {
    /// An error with this reason.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string())
    }
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft").finish_non_exhaustive()
    }
}

impl Draft {
    /// Writes `value` where `source` would read it.
    ///
    /// # Errors
    ///
    /// If this request has no such place.
    pub fn put(&mut self, source: &Source, value: &str) -> Result<(), SignError> {
        self.put_at(source, value, false, None)
    }

    /// The request as it stands.
    pub fn view(&self) -> View<'_> {
        View::new(Delivery {
            method: &self.method,
            url: &self.url,
            headers: &self.headers,
            body: &self.body,
        })
    }

    /// Where each event of a batch is in the body.
    pub(crate) fn items(&self, provider: &Provider) -> Vec<Range<usize>> {
        let view = self.view();
        let items = provider.items(&view).filter(|_| !view.is_form()).unwrap_or_default();
        items.into_iter().map(|item| json::range_in(&self.body, item)).collect()
    }

    /// Writes to the first of the source's places that this request has. `item` is the part of the
    /// body that a JSON pointer starts from.
    pub(crate) fn put_at(
        &mut self,
        source: &Source,
        value: &str,
        is_number: bool,
        item: Option<Range<usize>>,
    ) -> Result<(), SignError> {
        let text = format!("{}{value}", source.prefix);
        let is_form = self.view().is_form();
        for place in &source.places {
            match place {
                Place::Header(name) => {
                    let earlier = self.headers.get(name).and_then(|value| value.to_str().ok());
                    let text = match earlier.zip(source.separator) {
                        Some((earlier, separator)) => format!("{earlier}{separator}{text}"),
                        None => text,
                    };
                    self.headers.insert(
                        name,
                        HeaderValue::from_bytes(text.as_bytes()).map_err(SignError::new)?,
                    );
                }
                Place::Json(path) if !is_form => {
                    let json =
                        if is_number { text } else { serde_json::Value::from(text).to_string() };
                    self.put_json(item.unwrap_or(0..self.body.len()), path, &json)?;
                }
                // Verification would find this, in the form's JSON, before any field.
                Place::Json(_) if Source::at(place.clone()).read(&self.view()).is_some() => break,
                Place::Form(name) if is_form => {
                    self.body = with_field(&self.body, name, &text).into_bytes()
                }
                Place::Query(name) => self.put_query(name, &text),
                Place::Body => self.body = text.into(),
                _ => continue,
            }
            return Ok(());
        }
        Err(SignError::new(format!("such a request has no place for {:?}", source.name())))
    }

    fn put_query(&mut self, name: &str, value: &str) {
        let (path, query) = self.url.split_once('?').unwrap_or((&self.url, ""));
        self.url = format!("{path}?{}", with_field(query.as_bytes(), name, value));
    }

    /// Splices the text, so that all other bytes stay as they were given.
    fn put_json(
        &mut self,
        within: Range<usize>,
        path: &[String],
        value: &str,
    ) -> Result<(), SignError> {
        let not_an_object = || SignError::new("this provider's body must be a JSON object");
        let document = json::Document::scan(self.body[within].into()).ok_or_else(not_an_object)?;
        let (depth, found) = (0..=path.len())
            .rev()
            .find_map(|depth| Some((depth, document.get(&path[..depth])?)))
            .ok_or_else(not_an_object)?;

        let text = match &path[depth..] {
            [] => value.to_owned(),
            missing => {
                let members = found.strip_suffix('}').ok_or_else(not_an_object)?;
                let comma = if members.trim_ascii_end() == "{" { "" } else { "," };
                let nested = missing.iter().rev().fold(value.to_owned(), |inner, key| {
                    format!("{{{}:{inner}}}", serde_json::Value::from(key.as_str()))
                });
                format!("{members}{comma}{}", &nested[1..])
            }
        };
        let range = json::range_in(&self.body, found);
        self.body.splice(range, text.into_bytes());
        Ok(())
    }
}

fn with_field(form: &[u8], name: &str, value: &str) -> String {
    let is_other = |pair: &&str| !pair.is_empty() && pair.split('=').next() != Some(name);
    let others: Vec<&str> =
        str::from_utf8(form).unwrap_or_default().split('&').filter(is_other).collect();
    form_urlencoded::Serializer::for_suffix(others.join("&"), 0).append_pair(name, value).finish()
}
