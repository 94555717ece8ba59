//! Stands in front of every page: signing in, CSRF, and the headers that keep text as text.

use std::sync::LazyLock;

use askama::Template;
use axum::Extension;
use axum::body::Bytes;
use axum::extract::{OriginalUri, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use http::request::Parts;
use http::{HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};

use super::access::{Access, Rule};
use super::page::{Frame, SCRIPT, STYLE, render};
use super::session::{is_https, set_cookie};
use crate::payload;
use crate::provider::Encoding;

static POLICY: LazyLock<HeaderValue> = LazyLock::new(|| {
    let [style, script] =
        [STYLE, SCRIPT].map(|text| Encoding::Base64.encode(&Sha256::digest(text)));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    );
    policy.parse().expect("base64 is valid in a header")
});

const WRONG_TOKEN: &str = "That token is not the right one. If the application makes a new token each \
    time it starts, use the one that it printed last.";
const NOT_SIGNED_IN: &str = "You are not signed in. A sign-in lasts 12 hours, and ends when the \
    application's token changes, as it may after a restart.";

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignIn<'a> {
    frame: &'a Frame,
    message: &'a str,
}

/// The outermost layer. It finds out where the dashboard is mounted, and sets the security headers.
pub(super) async fn frame(State(access): State<Access>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let (whole, own) = (whole_path(&head), head.uri.path().trim_end_matches('/'));
    let base = whole.trim_end_matches('/').strip_suffix(own).unwrap_or_default().to_owned();
    let has_sessions = matches!(access.0, Rule::Token(_));
    head.extensions.insert(Frame { base, has_sessions, is_admitted: false });

    let mut response = next.run(Request::from_parts(head, body)).await;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, POLICY.clone());
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("strict-origin"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) async fn admit(
    State(access): State<Access>,
    Extension(frame): Extension<Frame>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    let (mut cookie, mut shows_token) = (None, false);
    match &access.0 {
        Rule::Check(check) if check(&head).await => {}
        Rule::Check(_) => {
            let advice = "You may not open this dashboard. Sign in to the application with an \
                account that has access to it, and then reload this page.";
            return frame.problem(StatusCode::FORBIDDEN, advice);
        }
        Rule::Token(sessions) => {
            let in_link = payload::field(head.uri.query().unwrap_or_default().as_bytes(), "token");
            let bearer = header(&head, "authorization").and_then(|v| v.strip_prefix("Bearer "));
            shows_token =
                in_link.as_deref().into_iter().chain(bearer).any(|t| sessions.is_token(t));
            cookie = match sessions.find(&head) {
                _ if shows_token => set_cookie(&sessions.start(), &head, &frame.base),
                // The request that signed in may not have shown that the connection is HTTPS.
                Some(session) if is_https(&head) => set_cookie(&session, &head, &frame.base),
                Some(_) => None,
                None if in_link.is_some() => return ask_for_token(&frame, WRONG_TOKEN),
                None => return ask_for_token(&frame, NOT_SIGNED_IN),
            };
            // This takes the token out of a browser's address bar.
            let is_browser =
                header(&head, "accept").is_some_and(|types| types.contains("text/html"));
            if in_link.is_some() && is_browser && head.method.is_safe() {
                return with_cookie(cookie, Redirect::to(&without_token(&head)));
            }
        }
    }
    // A browser adds cookies to another site's requests too, but never the token itself.
    if !shows_token && !head.method.is_safe() && !is_same_origin(&head) {
        return from_elsewhere(&frame);
    }
    head.extensions.insert(Frame { is_admitted: true, ..frame });
    with_cookie(cookie, next.run(Request::from_parts(head, body)).await)
}

pub(super) async fn sign_in(
    State(access): State<Access>,
    Extension(frame): Extension<Frame>,
    head: Parts,
    form: Bytes,
) -> Response {
    let Rule::Token(sessions) = &access.0 else { return frame.redirect("") };
    if !payload::field(&form, "token").is_some_and(|sent| sessions.is_token(&sent)) {
        return ask_for_token(&frame, WRONG_TOKEN);
    }
    with_cookie(set_cookie(&sessions.start(), &head, &frame.base), frame.redirect(""))
}

pub(super) async fn sign_out(
    State(access): State<Access>,
    Extension(frame): Extension<Frame>,
    head: Parts,
) -> Response {
    if !is_same_origin(&head) {
        return from_elsewhere(&frame);
    }
    if let Rule::Token(sessions) = &access.0
        && let Some(session) = sessions.find(&head)
    {
        sessions.end(session);
    }
    with_cookie(set_cookie("", &head, &frame.base), frame.redirect(""))
}

fn ask_for_token(frame: &Frame, message: &str) -> Response {
    render(StatusCode::FORBIDDEN, &SignIn { frame, message })
}

fn from_elsewhere(frame: &Frame) -> Response {
    frame.problem(StatusCode::FORBIDDEN, "This request did not come from the dashboard.")
}

fn with_cookie(cookie: Option<HeaderValue>, response: impl IntoResponse) -> Response {
    let mut response = response.into_response();
    cookie.map(|cookie| response.headers_mut().append(header::SET_COOKIE, cookie));
    response
}

fn without_token(head: &Parts) -> String {
    let fields = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let mut query = form_urlencoded::Serializer::new(String::new());
    let query = query.extend_pairs(fields.filter(|(name, _)| name != "token")).finish();
    format!("{}?{query}", whole_path(head)).trim_end_matches('?').to_owned()
}

/// The path from before any router stripped its prefix.
fn whole_path(head: &Parts) -> &str {
    head.extensions.get::<OriginalUri>().map_or(head.uri.path(), |uri| uri.path())
}

/// Browsers set these headers, and no page can. The check has no state, so replicas agree.
fn is_same_origin(head: &Parts) -> bool {
    if let Some(site) = header(head, "sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = header(head, "origin").and_then(|origin| origin.split_once("://"));
    origin.is_some_and(|(_, origin)| Some(origin) == host(head))
}

pub(super) fn host(head: &Parts) -> Option<&str> {
    header(head, "host").or(head.uri.authority().map(|authority| authority.as_str()))
}

pub(super) fn header<'h>(head: &'h Parts, name: &str) -> Option<&'h str> {
    head.headers.get(name)?.to_str().ok()
}
