//! Verification as a plain function, for use without tower.

mod check;
mod diagnose;
mod error;
mod key;
mod webhook;

use std::time::{Duration, SystemTime};

use futures_util::FutureExt;

pub(crate) use self::check::{Check, Parsed};
pub use self::diagnose::{Cause, Diagnosis, diagnose, diagnose_async};
pub use self::error::VerifyError;
pub use self::key::EventKey;
pub(crate) use self::key::KeyFn;
pub use self::webhook::VerifiedWebhook;
pub(crate) use self::webhook::{Arrival, content_type_of};
use crate::payload::View;
pub use crate::payload::{Delivery, ParseError, Payload, Unparsed};
use crate::provider::Proof;
use crate::secrets::Secrets;

/// Checks a request's signature and timestamp at the time `now`. It does no I/O, copies nothing,
/// and parses the body only where the provider puts its signature there. For a provider whose keys
/// must be fetched, use [`verify_async`].
///
/// Limiting the body's size and answering handshakes are left to the caller;
/// [`WebhookLayer`](crate::WebhookLayer) does both.
///
/// ```
/// use std::time::SystemTime;
/// use tower_webhook::verify::{Delivery, verify};
/// use tower_webhook::{Provider, Secrets};
///
/// // The example from GitHub's documentation.
/// let secrets = Secrets::new(Provider::github(), ["It's a Secret to Everybody"])?;
/// let mut headers = http::HeaderMap::new();
/// headers.insert(
///     "x-hub-signature-256",
///     "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17".parse()?,
/// );
/// let delivery = Delivery {
///     method: &http::Method::POST,
///     url: "https://example.com/webhooks/github",
///     headers: &headers,
///     body: b"Hello, World!",
/// };
///
/// let verified = verify(delivery, &secrets, SystemTime::now())?;
/// assert_eq!(verified.to_webhook().body(), "Hello, World!");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If the request is not authentic.
pub fn verify<'a>(
    delivery: Delivery<'a>,
    secrets: &'a Secrets,
    now: SystemTime,
) -> Result<Verified<'a>, VerifyError> {
    if secrets.provider().0.verifier.is_some() {
        return verify_without_waiting(delivery, secrets, now);
    }
    let keyring = secrets.keyring.load();
    let found =
        Check::new(secrets.provider(), now).request(&View::new(delivery), &keyring, None)?;
    let (secret_position, timestamp) = (Some(found.key.position), found.timestamp);
    Ok(Verified { delivery, secrets, secret_position, timestamp, proof: None })
}

/// Apart, so that its future does not weigh on the check of an HMAC.
#[inline(never)]
fn verify_without_waiting<'a>(
    delivery: Delivery<'a>,
    secrets: &'a Secrets,
    now: SystemTime,
) -> Result<Verified<'a>, VerifyError> {
    let must_wait = || Err(VerifyError::unavailable("the verifier must wait; use `verify_async`"));
    verify_async(delivery, secrets, now).now_or_never().unwrap_or_else(must_wait)
}

/// Like [`verify`], for any provider, also one whose keys must be fetched.
///
/// # Errors
///
/// If the request is not authentic, or cannot be checked now.
pub async fn verify_async<'a>(
    delivery: Delivery<'a>,
    secrets: &'a Secrets,
    now: SystemTime,
) -> Result<Verified<'a>, VerifyError> {
    let Some(verifier) = &secrets.provider().0.verifier else {
        return verify(delivery, secrets, now);
    };
    let check = Check::new(secrets.provider(), now);
    let proof = Some(Box::new(check.with_verifier(&**verifier, delivery, secrets).await?));
    Ok(Verified { delivery, secrets, secret_position: None, timestamp: None, proof })
}

/// Proof that a borrowed request is authentic.
#[derive(Clone, Debug)]
pub struct Verified<'a> {
    delivery: Delivery<'a>,
    secrets: &'a Secrets,
    secret_position: Option<usize>,
    timestamp: Option<Duration>,
    proof: Option<Box<Proof>>,
}

impl Verified<'_> {
    /// Whether a [`Verifier`](crate::provider::Verifier) found a handshake and no event, as with a
    /// subscription to SNS. Only the layer answers those.
    pub fn is_handshake(&self) -> bool {
        self.proof.as_ref().is_some_and(|proof| proof.answer.is_some())
    }

    /// Copies the request into a [`VerifiedWebhook`], which has its id, type and parsed body.
    pub fn to_webhook(&self) -> VerifiedWebhook {
        VerifiedWebhook::arrived(Arrival {
            provider: self.secrets.provider(),
            request: self.delivery,
            body: self.delivery.body.to_vec().into(),
            tenant: None,
            timestamp: self.timestamp,
            secret_position: self.secret_position,
            proof: self.proof.as_deref(),
        })
    }
}
