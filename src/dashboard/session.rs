//! The cookie that keeps a browser signed in after it has shown the token.
//!
//! A session is its expiry, a random number, and an HMAC of both under the token. Any replica can
//! therefore check it, and changing the token ends all sessions.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::SystemTime;

use cookie::{Cookie, SameSite};
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderValue;
use http::header::COOKIE;
use http::request::Parts;
use sha2::Sha256;

use super::guard::{header, host};
use crate::runtime::{lock, random};
use crate::secrets::same_token;

const COOKIE_NAME: &str = "webhook_dashboard";
const LIFETIME_SECONDS: i64 = 12 * 3600;

pub(super) struct Sessions {
    token: String,
    /// The sessions that were signed out in this process, until they expire.
    ended: Mutex<HashSet<String>>,
}

impl Sessions {
    pub(super) fn new(token: &str) -> Self {
        Self { token: token.to_owned(), ended: Mutex::default() }
    }

    /// A `+` that was pasted into a link arrives as a space.
    pub(super) fn is_token(&self, sent: &str) -> bool {
        let readings = [sent.trim().to_owned(), sent.replace(' ', "+")];
        readings.iter().any(|sent| same_token(self.token.as_bytes(), sent.as_bytes()))
    }

    pub(super) fn start(&self) -> String {
        self.sign(&format!("{}.{:x}", now() + LIFETIME_SECONDS, random()))
    }

    /// The request's session, if it has a valid one.
    pub(super) fn find(&self, request: &Parts) -> Option<String> {
        let lines = request.headers.get_all(COOKIE).into_iter();
        let cookies = lines.flat_map(|line| {
            Cookie::split_parse(String::from_utf8_lossy(line.as_bytes())).flatten()
        });
        let ours = cookies.filter(|cookie| cookie.name() == COOKIE_NAME);
        ours.map(|cookie| cookie.value().to_owned()).find(|session| {
            let (signed, _) = session.rsplit_once('.').unwrap_or_default();
            same_token(self.sign(signed).as_bytes(), session.as_bytes())
                && seconds_left(session) > 0
                && !lock(&self.ended).contains(session)
        })
    }

    pub(super) fn end(&self, session: String) {
        let mut ended = lock(&self.ended);
        ended.retain(|session| seconds_left(session) > 0);
        ended.insert(session);
    }

    fn sign(&self, text: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.token.as_bytes());
        let mac = mac.expect("an HMAC takes a key of any length").chain_update(COOKIE_NAME);
        format!("{text}.{}", const_hex::encode(mac.chain_update(text).finalize().into_bytes()))
    }
}

/// The `Set-Cookie` header for a session. An empty session removes the cookie.
pub(super) fn set_cookie(session: &str, request: &Parts, base: &str) -> Option<HeaderValue> {
    let cookie = Cookie::build((COOKIE_NAME, session))
        .path(if base.is_empty() || base.contains(';') { "/" } else { base })
        .max_age(cookie::time::Duration::seconds(seconds_left(session)))
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(is_https(request));
    cookie.to_string().parse().ok()
}

/// A server behind a proxy, or behind its own TLS acceptor, is often not told the scheme.
pub(super) fn is_https(request: &Parts) -> bool {
    let starts_with_https = |name: &str| {
        header(request, name).is_some_and(|value| value.to_ascii_lowercase().starts_with("https"))
    };
    let forwarded = header(request, "forwarded").unwrap_or_default().to_ascii_lowercase();
    // Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback.
    let site = header(request, "sec-fetch-site");
    request.uri.scheme_str() == Some("https")
        || starts_with_https("x-forwarded-proto")
        || forwarded.replace('"', "").contains("proto=https")
        || (site.is_some() && !is_loopback(request))
        || (site == Some("same-origin") && starts_with_https("referer"))
}

fn is_loopback(request: &Parts) -> bool {
    let authority = host(request).and_then(|host| host.parse::<http::uri::Authority>().ok());
    let name = authority.as_ref().map_or("", |authority| authority.host());
    name.rsplit('.').next() == Some("localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

fn seconds_left(session: &str) -> i64 {
    let expiry = session.split('.').next().and_then(|seconds| seconds.parse::<i64>().ok());
    expiry.map_or(0, |expiry| expiry.saturating_sub(now()).max(0))
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_at_its_signed_expiry() {
        let sessions = Sessions::new("a token");
        let is_valid = |session: &str| {
            let request =
                http::Request::get("/").header(COOKIE, format!("{COOKIE_NAME}={session}"));
            sessions.find(&request.body(()).unwrap().into_parts().0).is_some()
        };
        let expired = sessions.sign(&format!("{}.1", now() - 1));
        assert!(is_valid(&sessions.start()) && !is_valid(&expired));
        assert!(!is_valid(&format!("9{expired}")), "the expiry cannot be changed");
    }
}
