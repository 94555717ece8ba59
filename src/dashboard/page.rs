//! What all pages share. askama escapes every value that a template shows.

use std::time::Duration;

use askama::Template;
use axum::extract::{FromRequestParts, RawPathParams};
use axum::response::{Html, IntoResponse, Redirect, Response};
use http::StatusCode;
use http::request::Parts;

use crate::error::StoreError;
use crate::inbox::Action;
use crate::payload;
use crate::runtime::store_within;

pub(super) const STYLE: &str = include_str!("templates/style.css");
pub(super) const SCRIPT: &str = include_str!("templates/script.js");

/// Proxies commonly give up after 60 s.
const STORE_TIMEOUT: Duration = Duration::from_secs(50);

/// What the navigation bar needs.
#[derive(Clone, Default)]
pub(super) struct Frame {
    /// The path that the dashboard is mounted at, with no `/` at its end.
    pub(super) base: String,
    pub(super) has_sessions: bool,
    pub(super) is_admitted: bool,
}

/// A request for a page.
pub(super) struct Visit {
    pub(super) frame: Frame,
    query: String,
    path: RawPathParams,
}

#[derive(Template)]
#[template(path = "problem.html")]
struct Problem<'a> {
    frame: &'a Frame,
    title: &'a str,
    message: &'a str,
}

/// A page that could not be shown.
pub(super) struct Failed(pub(super) StatusCode, pub(super) String);

impl From<StoreError> for Failed {
    fn from(error: StoreError) -> Self {
        tracing::error!(%error, "the dashboard could not reach the store");
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl Frame {
    /// The link to a page, given as an empty string for the overview or else with its first `/`.
    pub(super) fn link(&self, page: &str) -> String {
        let is_root = self.base.is_empty() && !page.starts_with('/');
        format!("{}{}{page}", self.base, if is_root { "/" } else { "" })
    }

    pub(super) fn redirect(&self, page: &str) -> Response {
        Redirect::to(&self.link(page)).into_response()
    }

    pub(super) fn problem(&self, status: StatusCode, message: &str) -> Response {
        let title = status.canonical_reason().unwrap_or_default();
        render(status, &Problem { frame: self, title, message })
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Visit {
    type Rejection = Response;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Response> {
        let path = RawPathParams::from_request_parts(head, state).await;
        Ok(Self {
            path: path.map_err(IntoResponse::into_response)?,
            frame: head.extensions.remove().unwrap_or_default(),
            query: head.uri.query().unwrap_or_default().to_owned(),
        })
    }
}

impl Visit {
    /// A field of the query, without the spaces around it.
    pub(super) fn field(&self, name: &str) -> Option<String> {
        payload::field(self.query.as_bytes(), name).map(|value| value.trim().to_owned())
    }

    pub(super) fn number<N: std::str::FromStr>(&self, name: &str) -> Option<N> {
        self.field(name)?.parse().ok()
    }

    /// The last of its name, since the path that the dashboard is mounted at may have parameters
    /// too.
    pub(super) fn parameter(&self, name: &str) -> &str {
        self.path.iter().filter(|(key, _)| *key == name).last().map_or("", |(_, value)| value)
    }

    pub(super) fn action(&self) -> Result<Action, Failed> {
        match self.parameter("action") {
            "replay" => Ok(Action::Replay),
            "force-replay" => Ok(Action::ReplayRepeatingEffects),
            "discard" => Ok(Action::Discard),
            "erase" => Ok(Action::Erase),
            _ => Err(Failed(StatusCode::NOT_FOUND, "There is no such action.".into())),
        }
    }

    /// Builds the page within a time limit, and shows a failure as a page too.
    pub(super) async fn answer(
        &self,
        page: impl Future<Output = Result<Response, Failed>>,
    ) -> Response {
        let result = store_within(STORE_TIMEOUT, async { Ok(page.await) }).await;
        let result = result.unwrap_or_else(|late| Err(late.into()));
        result.unwrap_or_else(|Failed(status, message)| self.frame.problem(status, &message))
    }
}

pub(super) fn render(status: StatusCode, view: &impl Template) -> Response {
    match view.render() {
        Ok(html) => (status, Html(html)).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
