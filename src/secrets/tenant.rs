use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use super::Secrets;
use crate::payload;

/// A customer of yours, with the secrets that its webhooks are signed with.
///
/// The signature proves the tenant only if no other tenant has the same secret. Where two share
/// one, as the shops of a Shopify app do, a request signed for one also passes as the other's. The
/// [manual](crate::manual::tenants) has an example.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub(crate) id: Arc<str>,
    pub(crate) secrets: Secrets,
}

impl Tenant {
    /// `id` reaches the handler and scopes the dedup key. Take it from your own record, not from
    /// the request: if `ACME` and `acme` find the same record, they must give the same id.
    pub fn new(id: impl Into<Arc<str>>, secrets: Secrets) -> Self {
        Self { id: id.into(), secrets }
    }
}

/// What a tenant lookup may read. **Anyone can have written it**: use it to find a record, and
/// for nothing else.
pub struct UnverifiedRequest {
    uri: Uri,
    headers: HeaderMap,
}

impl UnverifiedRequest {
    pub(crate) fn new(uri: Uri, sent: &HeaderMap) -> Self {
        let one_line = |name: &HeaderName| {
            let value = payload::join(sent.get_all(name).iter().map(HeaderValue::as_bytes))?;
            Some((name.clone(), payload::without_copies(value).as_ref().try_into().ok()?))
        };
        Self { uri, headers: sent.keys().filter_map(one_line).collect() }
    }

    /// The decoded segments of the whole path, from before any nesting of routers.
    /// `/webhooks/acme` gives `webhooks` and `acme`.
    pub fn unverified_segments(&self) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
        let segments = self.uri.path().split('/').filter(|segment| !segment.is_empty());
        segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy())
    }

    /// A header's value. If it has several different ones, they come with commas between them.
    pub fn unverified_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// A parameter of the query.
    pub fn unverified_query(&self, name: &str) -> Option<Cow<'_, str>> {
        payload::field(self.uri.query()?.as_bytes(), name)
    }
}

impl fmt::Debug for UnverifiedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnverifiedRequest").finish_non_exhaustive()
    }
}
