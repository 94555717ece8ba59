use std::time::{Duration, SystemTime};

use http::HeaderMap;

use crate::provider::{Gap, Provider, Source};

/// Why a request is not authentic.
///
/// It is for the operator; a sender should learn nothing from it. It holds no secret, signature
/// or payload.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VerifyError {
    /// A header or field that the provider always sends is absent.
    #[error("`{name}` is missing")]
    #[non_exhaustive]
    Missing {
        /// The header or field.
        name: String,
    },
    /// The signature is absent, and another provider's is there.
    #[error("`{name}` is missing, and the headers are those of the provider `{looks_like}`")]
    #[non_exhaustive]
    WrongProvider {
        /// The header that is missing.
        name: String,
        /// The preset that sends such headers.
        looks_like: String,
    },
    /// Something is there, but not in the provider's format.
    #[error("{0}")]
    Malformed(&'static str),
    /// The signed time is further behind our clock than the tolerance.
    #[error(
        "the timestamp is {} s in the past, and {} s are allowed",
        by.as_secs(), tolerance.as_secs()
    )]
    #[non_exhaustive]
    TooOld {
        /// How far behind.
        by: Duration,
        /// How far is allowed.
        tolerance: Duration,
    },
    /// The signed time is further ahead of our clock than the tolerance.
    #[error(
        "the timestamp is {} s in the future, and {} s are allowed",
        by.as_secs(), tolerance.as_secs()
    )]
    #[non_exhaustive]
    TooNew {
        /// How far ahead.
        by: Duration,
        /// How far is allowed.
        tolerance: Duration,
    },
    /// No signature matches any secret.
    #[error(
        "no signature matches any secret{}",
        url.as_ref().map(|url| format!(" for the URL {url:?}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    NoMatch {
        /// The URL that was tried, without its query, if the provider signs it.
        url: Option<String>,
    },
    /// A signed value shows that the message is for someone else.
    #[error("`{name}` does not match this receiver's settings")]
    #[non_exhaustive]
    WrongReceiver {
        /// The claim or field.
        name: String,
    },
    /// The provider does not publish the key that the request names.
    #[error("the provider has no such key")]
    UnknownKey,
    /// The request cannot be checked now, as when a key source is down. The answer is 503.
    #[error("{0}")]
    Unavailable(String),
    /// The tenant lookup found nothing.
    #[error("the tenant is unknown")]
    UnknownTenant,
}

impl VerifyError {
    /// A short, fixed name for the cause, such as `clock-skew`, fit for a metric's label.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Missing { .. } => "missing-header",
            Self::WrongProvider { .. } => "wrong-provider",
            Self::Malformed(_) => "malformed",
            Self::TooOld { .. } | Self::TooNew { .. } => "clock-skew",
            Self::NoMatch { .. } => "no-match",
            Self::WrongReceiver { .. } => "wrong-receiver",
            Self::UnknownKey => "unknown-key",
            Self::Unavailable(_) => "key-unavailable",
            Self::UnknownTenant => "unknown-tenant",
        }
    }

    /// A header, field or claim is absent.
    pub fn missing(name: &str) -> Self {
        Self::Missing { name: name.to_owned() }
    }

    /// The signature is wrong.
    pub fn no_match() -> Self {
        Self::no_match_for(None)
    }

    /// This claim or field names another receiver.
    pub fn wrong_receiver(name: &str) -> Self {
        Self::WrongReceiver { name: name.to_owned() }
    }

    /// The sender should try again later. `reason` is logged.
    pub fn unavailable(reason: impl std::fmt::Display) -> Self {
        Self::Unavailable(reason.to_string())
    }

    pub(crate) fn check_time(
        signed: SystemTime,
        now: SystemTime,
        tolerance: Duration,
    ) -> Result<(), Self> {
        let since_1970 =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self::check_age(since_1970(signed), since_1970(now), tolerance)
    }

    /// Both times are counted from 1970, since arithmetic on `SystemTime` is slow.
    #[inline]
    pub(super) fn check_age(
        signed: Duration,
        now: Duration,
        tolerance: Duration,
    ) -> Result<(), Self> {
        match now.abs_diff(signed) {
            by if by <= tolerance => Ok(()),
            by if signed < now => Err(Self::TooOld { by, tolerance }),
            by => Err(Self::TooNew { by, tolerance }),
        }
    }

    pub(crate) fn missing_signature(ours: &Provider, source: &Source, headers: &HeaderMap) -> Self {
        let is_signed_by = |preset: &Provider| {
            let mut names = preset.0.schemes.iter().flat_map(|scheme| scheme.signature.headers());
            // Any client may send `Authorization`.
            names.any(|name| name != http::header::AUTHORIZATION && headers.contains_key(name))
        };
        // Several presets share a signature header, so the others decide among them.
        let likeness = |preset: &Provider| {
            preset.0.kept_headers.iter().filter(|name| headers.contains_key(*name)).count()
        };
        let mut presets: Vec<Provider> = Provider::presets().filter(is_signed_by).collect();
        presets.sort_by_key(|preset| std::cmp::Reverse(likeness(preset)));
        match presets.first() {
            // If more of our provider's other headers are there, it is ours without its signature.
            Some(preset) if likeness(preset) >= likeness(ours) && preset.name() != ours.name() => {
                Self::WrongProvider { name: source.name(), looks_like: preset.name().to_owned() }
            }
            _ => Self::missing(&source.name()),
        }
    }

    pub(crate) fn no_match_for(signed_url: Option<&str>) -> Self {
        let url = signed_url.map(|url| {
            let bare = url.split('?').next().unwrap_or_default();
            bare.chars().take(256).collect()
        });
        Self::NoMatch { url }
    }
}

impl From<Gap<'_>> for VerifyError {
    fn from(gap: Gap<'_>) -> Self {
        match gap {
            Gap::Missing(source) => Self::missing(&source.name()),
            Gap::Malformed(what) => Self::Malformed(what),
        }
    }
}
