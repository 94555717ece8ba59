use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};

use super::Provider;
use crate::payload::{JSON, View};

/// A response that the layer makes itself, such as the answer to a handshake.
#[derive(Clone, Debug)]
pub struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) content_type: HeaderValue,
    pub(crate) body: Bytes,
}

impl Answer {
    /// An answer with any status, content type and body.
    ///
    /// # Panics
    ///
    /// If `content_type` cannot be a header's value.
    pub fn new(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self { status, content_type: HeaderValue::from_static(content_type), body: body.into() }
    }

    /// 200 with JSON.
    pub fn json(body: impl Into<Bytes>) -> Self {
        Self::new(StatusCode::OK, JSON, body)
    }

    /// 200 with plain text.
    pub fn text(body: impl Into<Bytes>) -> Self {
        Self::new(StatusCode::OK, "text/plain; charset=utf-8", body)
    }

    pub(crate) fn into_response(self) -> Response<Bytes> {
        let mut response = Response::new(self.body);
        *response.status_mut() = self.status;
        // Handshakes echo the sender's text, which no browser may take for a page.
        if self.content_type != JSON {
            let nosniff = HeaderValue::from_static("nosniff");
            response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, nosniff);
        }
        response.headers_mut().insert(CONTENT_TYPE, self.content_type);
        response
    }
}

impl Provider {
    /// The acknowledgement that this provider needs, where JSON would be wrong.
    pub(crate) fn own_answer(&self, view: &View<'_>) -> Option<Answer> {
        let for_form = self.0.form_answer.as_ref().filter(|_| view.is_form());
        for_form.or(self.0.answer.as_ref()).cloned()
    }
}
