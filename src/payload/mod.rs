//! Reading a request's content: JSON, a form, or JSON inside a form.

mod headers;
pub(crate) mod json;
mod parse;

use std::borrow::Cow;
use std::sync::OnceLock;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

pub(crate) use self::headers::{PackedHeaders, join, without_copies};
pub(crate) use self::parse::Content;
pub use self::parse::{ParseError, Payload, Unparsed};

pub(crate) const JSON: &str = "application/json";
pub(crate) const FORM: &str = "application/x-www-form-urlencoded";
pub(crate) const ANY: &str = "*/*";
pub(crate) const BOM: &[u8] = "\u{feff}".as_bytes();

/// A request as it arrived, for [`verify`](crate::verify::verify).
#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    /// The request's method.
    pub method: &'a Method,
    /// The absolute URL that the sender called. Most providers do not sign it, and for them it
    /// may be empty.
    pub url: &'a str,
    /// The request's headers.
    pub headers: &'a HeaderMap,
    /// The body, byte for byte.
    pub body: &'a [u8],
}

impl std::fmt::Debug for Delivery<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Delivery")
            .field("method", self.method)
            .field("body_len", &self.body.len())
            .finish_non_exhaustive()
    }
}

/// A request, or one event of a batch, for a provider's own functions to read. Its JSON is scanned
/// at most once, and only if someone asks for a field.
pub struct View<'a> {
    pub(crate) method: &'a Method,
    pub(crate) url: &'a str,
    headers: Headers<'a>,
    pub(crate) body: &'a [u8],
    /// Whether the body is one item of a batch.
    pub(crate) is_item: bool,
    document: OnceLock<Option<json::Document<'a>>>,
}

#[derive(Clone, Copy)]
enum Headers<'a> {
    Map(&'a HeaderMap),
    Packed(&'a PackedHeaders),
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn new(request: Delivery<'a>) -> Self {
        let Delivery { method, url, headers, body } = request;
        Self {
            method,
            url,
            headers: Headers::Map(headers),
            body,
            is_item: false,
            document: OnceLock::new(),
        }
    }

    /// A request of which only the headers have arrived.
    #[inline]
    pub(crate) fn head(headers: &'a HeaderMap) -> Self {
        Self::new(Delivery { method: &Method::POST, url: "", headers, body: &[] })
    }

    /// A request that has been verified.
    #[inline]
    pub(crate) fn packed(url: &'a str, headers: &'a PackedHeaders, body: &'a [u8]) -> Self {
        let headers = Headers::Packed(headers);
        Self {
            method: &Method::POST,
            url,
            headers,
            body,
            is_item: false,
            document: OnceLock::new(),
        }
    }

    /// The same request, with one item of its batch for a body.
    pub(crate) fn item<'b>(&'b self, item: &'b str) -> View<'b> {
        View {
            method: &Method::POST,
            url: self.url,
            headers: self.headers,
            body: item.as_bytes(),
            is_item: true,
            document: OnceLock::new(),
        }
    }

    /// All of a header's lines as one, which is how some proxies send them on.
    #[inline]
    pub(crate) fn joined_header(&self, name: &HeaderName) -> Option<Cow<'a, str>> {
        match self.headers {
            Headers::Map(headers) => join(headers.get_all(name).iter().map(HeaderValue::as_bytes)),
            Headers::Packed(headers) => join(headers.get_all(name)),
        }
    }

    /// A header's value. If it has several different ones, they come with commas between them.
    pub fn header(&self, name: &str) -> Option<Cow<'a, str>> {
        join(self.headers().get_all(name).iter().map(HeaderValue::as_bytes)).map(without_copies)
    }

    /// The method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The absolute URL. It is empty unless the provider signs it or
    /// [reads it](crate::provider::ProviderBuilder::reads_url).
    pub fn url(&self) -> &'a str {
        self.url
    }

    /// The body, byte for byte.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// A parameter of the URL's query.
    pub fn query_field(&self, name: &str) -> Option<Cow<'a, str>> {
        field(self.query(), name)
    }

    /// The string, number or boolean at a JSON pointer through objects, such as `/event/id`.
    pub fn json(&self, pointer: &str) -> Option<Cow<'_, str>> {
        json::scalar(self.raw_json(pointer)?)
    }

    /// The JSON text of the value at a pointer.
    pub fn raw_json(&self, pointer: &str) -> Option<&str> {
        self.document()?.get(&json::pointer(pointer)?)
    }

    /// The JSON text of each top-level name and value.
    pub fn json_members(&self) -> impl Iterator<Item = (&str, &str)> {
        self.document().into_iter().flat_map(json::Document::members)
    }

    /// All the headers.
    #[inline]
    pub fn headers(&self) -> &'a HeaderMap {
        match self.headers {
            Headers::Map(headers) => headers,
            Headers::Packed(headers) => headers.map(),
        }
    }

    /// Compares as media types compare: in any case, with any parameters, and `+json` is JSON.
    pub fn has_content_type(&self, expected: &str) -> bool {
        let value = self.joined_header(&CONTENT_TYPE).unwrap_or_default();
        if value == expected || expected == ANY {
            return true;
        }
        let value = without_copies(value);
        let value = value.as_bytes();
        let essence = value.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        let suffix = essence.last_chunk::<5>();
        essence.eq_ignore_ascii_case(expected.as_bytes())
            || (expected == JSON && suffix.is_some_and(|end| end.eq_ignore_ascii_case(b"+json")))
    }

    #[inline]
    pub(crate) fn is_get(&self) -> bool {
        self.method == Method::GET
    }

    pub(crate) fn query(&self) -> &'a [u8] {
        let (_, query) = self.url.split_once('?').unwrap_or_default();
        query.as_bytes()
    }

    /// The bytes that carry the event: the body, or the query of a GET.
    pub(crate) fn content(&self) -> &'a [u8] {
        if self.is_get() { self.query() } else { self.body }
    }

    /// Whether the event is a form.
    ///
    /// No provider signs `Content-Type`, so it alone must not turn JSON into a form: a string in
    /// signed JSON could hold `&payload=…` and be read as the event.
    pub fn is_form(&self) -> bool {
        !opens_like_json(self.content()) && (self.is_get() || self.has_content_type(FORM))
    }

    /// A field of a form.
    pub fn form_field(&self, name: &str) -> Option<Cow<'a, str>> {
        self.is_form().then(|| field(self.content(), name))?
    }

    /// What should be JSON: the content, or a form's `payload` field. `None` for a plain form.
    pub fn json_bytes(&self) -> Option<Cow<'a, [u8]>> {
        if !self.is_form() {
            return Some(Cow::Borrowed(self.content()));
        }
        let payload = field(self.content(), "payload")?.into_owned().into_bytes();
        opens_like_json(&payload).then_some(Cow::Owned(payload))
    }

    /// `None` if the content holds no valid JSON.
    pub(crate) fn document(&self) -> Option<&json::Document<'a>> {
        self.document.get_or_init(|| json::Document::scan(self.json_bytes()?)).as_ref()
    }

    pub(crate) fn has_scanned_json(&self) -> bool {
        self.document.get().is_some_and(Option::is_some)
    }

    /// Whether the content is JSON, or is in another format that its provider sends.
    pub(crate) fn is_well_formed(&self) -> bool {
        self.document().is_some()
            || self.json_bytes().is_none()
            || (self.content().trim_ascii_start().starts_with(b"<")
                && !self.has_content_type(JSON)
                && !self.has_content_type(FORM))
    }
}

impl std::fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("View").finish_non_exhaustive()
    }
}

/// The first value of a field in a form or a query.
pub(crate) fn field<'a>(form: &'a [u8], name: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(form).find_map(|(key, value)| (key == name).then_some(value))
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM).unwrap_or(bytes)
}

pub(crate) fn opens_like_json(bytes: &[u8]) -> bool {
    matches!(without_bom(bytes).trim_ascii_start(), [b'{' | b'[', ..])
}
