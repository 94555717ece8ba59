//! Finds out why a signature does not match, by trying the usual mistakes.

use std::fmt;
use std::time::SystemTime;

use http::{HeaderMap, Uri};

use super::{Check, Delivery, VerifiedWebhook, VerifyError, verify, verify_async};
use crate::payload::View;
use crate::payload::json::{self, Layout};
use crate::provider::{Algorithm, Encoding, Provider};
use crate::secrets::{Key, Keyring, SchemeKey, Secrets};

/// Why a request does not verify, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}: {advice}")]
#[non_exhaustive]
pub struct Diagnosis {
    /// The mistake.
    pub cause: Cause,
    /// A sentence for the operator. It holds no secret, signature or payload.
    pub advice: String,
}

/// A reason for a signature not to match. It displays as `missing-header`, `clock-skew` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A header that the provider always sends is absent.
    MissingHeader,
    /// The request is another provider's.
    WrongProvider,
    /// The signature is right, but its time is too far from the clock.
    ClockSkew,
    /// A line end or a space was added to the body, or taken from it.
    TrailingNewline,
    /// The body's LF became CRLF, or the reverse.
    LineEndings,
    /// The JSON was parsed and written out again.
    ReformattedJson,
    /// One side uses the secret's text as the key, and the other decodes it.
    SecretEncoding,
    /// The sender signed another spelling of the URL.
    UrlMismatch,
    /// The request is for another account, app or environment.
    WrongReceiver,
    /// The provider does not publish the key that the request names.
    UnknownKey,
    /// The provider's keys could not be fetched.
    KeyUnavailable,
    /// None of the above: the secret is wrong, or the request was changed.
    NoMatch,
}

/// Verifies a request and, if that fails, says why.
///
/// It hashes the body some dozens of times, so keep it for captured requests, and away from a
/// public endpoint.
///
/// ```
/// use std::time::SystemTime;
/// use tower_webhook::verify::{Cause, Delivery, diagnose};
/// use tower_webhook::{Provider, testing::Signer};
///
/// let signer = Signer::generate(Provider::github())?;
/// let request = signer.sign("/hook", r#"{"a":1}"#)?;
/// let (method, headers) = (request.method(), request.headers());
/// let delivery = Delivery { method, url: "", headers, body: br#"{ "a": 1 }"# };
///
/// let diagnosis = diagnose(delivery, signer.secrets(), SystemTime::now()).unwrap_err();
/// assert_eq!(diagnosis.cause, Cause::ReformattedJson);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If the request is not authentic.
pub fn diagnose(
    delivery: Delivery<'_>,
    secrets: &Secrets,
    now: SystemTime,
) -> Result<VerifiedWebhook, Diagnosis> {
    let result = verify(delivery, secrets, now).map(|verified| verified.to_webhook());
    result.map_err(|error| explain(error, delivery, secrets, now))
}

/// Like [`diagnose`], for any provider, also one whose keys must be fetched.
///
/// # Errors
///
/// If the request is not authentic, or cannot be checked now.
pub async fn diagnose_async(
    delivery: Delivery<'_>,
    secrets: &Secrets,
    now: SystemTime,
) -> Result<VerifiedWebhook, Diagnosis> {
    let result = verify_async(delivery, secrets, now).await.map(|verified| verified.to_webhook());
    result.map_err(|error| explain(error, delivery, secrets, now))
}

fn explain(
    error: VerifyError,
    delivery: Delivery<'_>,
    secrets: &Secrets,
    now: SystemTime,
) -> Diagnosis {
    let trial = Trial { secrets, keyring: &secrets.keyring.load(), delivery, now };
    let has_verifier = secrets.provider().0.verifier.is_some();
    let (cause, advice) = match &error {
        VerifyError::WrongProvider { looks_like, .. } => wrong_provider(looks_like),
        VerifyError::Missing { name } => (
            Cause::MissingHeader,
            format!(
                "`{name}` is missing. Check that a secret is set at the provider, and that no \
                 proxy drops it."
            ),
        ),
        VerifyError::WrongReceiver { .. } => (
            Cause::WrongReceiver,
            format!("The request is for another account, app or environment: {error}."),
        ),
        VerifyError::UnknownKey => (
            Cause::UnknownKey,
            "The provider does not publish the key that the request names. Check the environment \
             and any credentials; an old capture's key may have been withdrawn."
                .to_owned(),
        ),
        VerifyError::Unavailable(why) => {
            (Cause::KeyUnavailable, format!("The request could not be checked: {why}."))
        }
        VerifyError::TooOld { .. } | VerifyError::TooNew { .. } if has_verifier => (
            Cause::ClockSkew,
            format!(
                "The signature was not checked, because {error}. For an old capture, give the time when it arrived."
            ),
        ),
        _ if !has_verifier && trial.passes() => (
            Cause::ClockSkew,
            format!(
                "The signature is right, but {error}. Check the clocks; for an old capture, give \
                 the time when it arrived."
            ),
        ),
        _ => trial.usual_mistakes().unwrap_or_else(|| no_match(&error)),
    };
    Diagnosis { cause, advice }
}

#[derive(Clone, Copy)]
struct Trial<'a> {
    secrets: &'a Secrets,
    now: SystemTime,
    keyring: &'a Keyring,
    delivery: Delivery<'a>,
}

type Finding = (Cause, String);

impl Trial<'_> {
    /// A described signature passes at any time, so that an old capture can still be diagnosed.
    fn passes(self) -> bool {
        if self.secrets.provider().0.verifier.is_some() {
            return verify(self.delivery, self.secrets, self.now).is_ok();
        }
        let check = Check {
            provider: self.secrets.provider(),
            tolerance: None,
            now: SystemTime::UNIX_EPOCH,
        };
        check.request(&View::new(self.delivery), self.keyring, None).is_ok()
    }

    fn usual_mistakes(self) -> Option<Finding> {
        self.changed_body()
            .or_else(|| self.other_key())
            .or_else(|| self.other_url())
            .or_else(|| self.other_provider())
    }

    fn changed_body(self) -> Option<Finding> {
        let body = self.delivery.body;
        let passes_with_some_end = |body: &[u8]| {
            let shorter =
                body.strip_suffix(b"\n").map(|rest| rest.strip_suffix(b"\r").unwrap_or(rest));
            let mut starts = vec![body, shorter.unwrap_or(body), body.trim_ascii_end()];
            starts.dedup_by_key(|start| start.len());
            let mut bodies = starts
                .into_iter()
                .flat_map(|start| ["", "\n", "\r\n"].map(|end| [start, end.as_bytes()].concat()));
            bodies.any(|body| {
                Trial { delivery: Delivery { body: &body, ..self.delivery }, ..self }.passes()
            })
        };
        let explains = |changed: Vec<u8>| changed != body && passes_with_some_end(&changed);
        let lines: Vec<&[u8]> = body
            .split(|byte| *byte == b'\n')
            .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
            .collect();
        let layouts = [
            Layout::Compact,
            Layout::Spaced,
            Layout::Indented("  "),
            Layout::Indented("    "),
            Layout::Indented("\t"),
        ];

        let (cause, advice) = if passes_with_some_end(body) {
            (
                Cause::TrailingNewline,
                "A line end or a space was added to or cut from the end of the body. Keep its \
                 exact bytes: `curl --data-binary`, no trimming, no editor.",
            )
        } else if ["\n", "\r\n"].iter().any(|end| explains(lines.join(end.as_bytes()))) {
            (
                Cause::LineEndings,
                "The body's line ends were converted between LF and CRLF. Treat it as bytes, not \
                 as text.",
            )
        } else if layouts.into_iter().any(|layout| explains(json::reformat(body, layout))) {
            (
                Cause::ReformattedJson,
                "The JSON was indented or compacted after it was signed. Verify the raw body, \
                 before anything parses it.",
            )
        } else {
            return None;
        };
        Some((cause, advice.to_owned()))
    }

    fn other_key(self) -> Option<Finding> {
        let mut readings = self.keyring.secrets.iter().flat_map(|secret| key_readings(secret));
        let (how, _) = readings
            .find(|(_, key)| Trial { keyring: &self.hmac_keyring(key), ..self }.passes())?;
        let advice = format!(
            "The sender's key is {how}, which is not how `{}` reads it. Fix the sender, or give \
             the secret in the form that yields that key.",
            self.secrets.provider().name()
        );
        Some((Cause::SecretEncoding, advice))
    }

    fn hmac_keyring(self, key: &[u8]) -> Keyring {
        let schemes = self.secrets.provider().0.schemes.iter().enumerate();
        let keys = schemes
            .filter(|(_, scheme)| matches!(scheme.algorithm, Algorithm::Hmac(_)))
            .filter_map(|(index, scheme)| {
                let key = Key::new(scheme.algorithm, key).ok()?;
                Some(SchemeKey { key, scheme: index, position: 1 })
            });
        Keyring { keys: keys.collect(), secrets: Vec::new() }
    }

    fn other_url(self) -> Option<Finding> {
        if !self.secrets.provider().0.needs_url {
            return None;
        }
        let url = url_readings(self.delivery.url, self.delivery.headers)
            .into_iter()
            .find(|url| Trial { delivery: Delivery { url, ..self.delivery }, ..self }.passes())?;
        let shown = url.split('?').next().unwrap_or_default();
        let query = if self.delivery.url.contains('?') && !url.contains('?') {
            " with no query"
        } else {
            ""
        };
        Some((
            Cause::UrlMismatch,
            format!("The sender signed {shown:?}{query}. Give that to `WebhookLayer::public_url`."),
        ))
    }

    fn other_provider(self) -> Option<Finding> {
        let found = Provider::presets().find(|provider| {
            let secrets = Secrets::exact(provider.clone(), &self.keyring.secrets);
            secrets.is_ok_and(|secrets| {
                Trial { secrets: &secrets, keyring: &secrets.keyring.load(), ..self }.passes()
            })
        })?;
        Some(wrong_provider(found.name()))
    }
}

fn no_match(error: &VerifyError) -> Finding {
    let is_skew = matches!(error, VerifyError::TooOld { .. } | VerifyError::TooNew { .. });
    let error = if is_skew { &VerifyError::NoMatch { url: None } } else { error };
    let advice = format!(
        "None of the usual mistakes fits, and {error}. Check that the secret is this endpoint's, \
         in this mode (test or live), and that the body is the raw one."
    );
    (Cause::NoMatch, advice)
}

fn wrong_provider(name: &str) -> Finding {
    (
        Cause::WrongProvider,
        format!(
            "This request is from `{name}`. Name that provider, or check which URL it was given."
        ),
    )
}

fn key_readings(secret: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
    let text = String::from_utf8_lossy(secret);
    let bare = text.strip_prefix("whsec_").unwrap_or(&text);
    let readings = [
        ("the secret's whole text", Some(secret.to_vec())),
        ("the secret's text without `whsec_`", Some(bare.into())),
        ("the secret's text and a line end", Some([secret, b"\n"].concat())),
        ("the secret decoded from base64", Encoding::Base64.decode_to_vec(bare)),
        ("the secret decoded from hexadecimal", Encoding::Hex.decode_to_vec(bare)),
    ];
    readings.into_iter().filter_map(|(how, bytes)| Some((how, bytes?))).collect()
}

/// The URL as it may have been before a proxy changed it.
fn url_readings(url: &str, headers: &HeaderMap) -> Vec<String> {
    let uri: Uri = url.parse().unwrap_or_default();
    let header = |name: &str| headers.get(name)?.to_str().ok()?.split(',').next().map(str::trim);
    let (host, path) = (uri.host().unwrap_or_default(), uri.path());

    let other_www = host.strip_prefix("www.").map_or(format!("www.{host}"), str::to_owned);
    let mut hosts = vec![host.to_owned(), format!("{host}:443"), other_www];
    let named = [
        uri.authority().map(|authority| authority.as_str()),
        header("x-forwarded-host"),
        header("host"),
    ];
    hosts.extend(named.into_iter().flatten().map(str::to_owned));
    let other_slash = path.strip_suffix('/').map_or(format!("{path}/"), str::to_owned);
    let mut paths = vec![path.to_owned(), other_slash];
    paths.extend(header("x-forwarded-prefix").map(|prefix| format!("{prefix}{path}")));
    let queries = uri.query().map(|query| format!("?{query}")).into_iter().chain([String::new()]);

    let mut urls = Vec::new();
    for query in queries {
        for (host, path) in hosts.iter().flat_map(|host| paths.iter().map(move |path| (host, path)))
        {
            urls.extend(["https", "http"].map(|scheme| format!("{scheme}://{host}{path}{query}")));
        }
    }
    urls
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::MissingHeader => "missing-header",
            Self::WrongProvider => "wrong-provider",
            Self::ClockSkew => "clock-skew",
            Self::TrailingNewline => "trailing-newline",
            Self::LineEndings => "line-endings",
            Self::ReformattedJson => "reformatted-json",
            Self::SecretEncoding => "secret-encoding",
            Self::UrlMismatch => "url-mismatch",
            Self::WrongReceiver => "wrong-receiver",
            Self::UnknownKey => "unknown-key",
            Self::KeyUnavailable => "key-unavailable",
            Self::NoMatch => "no-match",
        })
    }
}
