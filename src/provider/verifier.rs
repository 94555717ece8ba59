//! The trait for senders that a description cannot express.

use std::fmt;
use std::ops::Deref;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Answer, Draft, Provider, SignError, View};
use crate::secrets::Secrets;
use crate::verify::VerifyError;

/// Decides whether a request is authentic. Give one to
/// [`ProviderBuilder::verifier`](super::ProviderBuilder::verifier), and the layer's limits and
/// logs, dedup and the inbox all work for it.
///
/// ```
/// use tower_webhook::provider::{Proof, Source, Unverified, Verifier};
/// use tower_webhook::{Provider, Secrets, WebhookLayer, verify::VerifyError};
/// # struct Key;
/// # impl Key { fn verifies(&self, _: &[u8], _: &str) -> bool { false } }
/// # async fn key_from_vault(_: &str) -> std::io::Result<Option<Key>> { Ok(None) }
///
/// struct Acme;
///
/// impl Verifier for Acme {
///     async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
///         let id = request.required_header("acme-key-id")?;
///         let signature = request.required_header("acme-signature")?;
///         let key = key_from_vault(&id).await.map_err(VerifyError::unavailable)?;
///         match key.is_some_and(|key| key.verifies(request.body(), &signature)) {
///             true => Ok(Proof::assert_authentic()),
///             false => Err(VerifyError::no_match()),
///         }
///     }
/// }
///
/// let acme = Provider::builder("acme").verifier(Acme).id(Source::json("/id")).build()?;
/// let layer = WebhookLayer::new(Secrets::none(acme)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Verifier: Send + Sync + 'static {
    /// Checks a request. The layer answers 503 if this takes longer than 4.5 s.
    ///
    /// # Errors
    ///
    /// [`VerifyError::unavailable`] makes the sender try again later. Any other error means that
    /// the request is not authentic.
    fn verify(
        &self,
        request: Unverified<'_>,
    ) -> impl Future<Output = Result<Proof, VerifyError>> + Send;

    /// Whether it reads [`Unverified::secrets`], so that [`Secrets::none`] must fail.
    fn needs_secret(&self) -> bool {
        false
    }

    /// Whether it reads the request's URL. Otherwise the layer does not reconstruct the URL.
    fn reads_url(&self) -> bool {
        false
    }

    /// Signs a request as the sender would, for [`Signer`](crate::testing::Signer).
    ///
    /// # Errors
    ///
    /// By default, always.
    fn sign(&self, _request: &mut Draft, _secret: &[u8]) -> Result<(), SignError> {
        Err(SignError::new("this provider's verifier does not implement `sign`"))
    }

    /// Changes a test's secrets so that they trust the made-up keys that [`sign`](Self::sign) uses.
    ///
    /// # Errors
    ///
    /// If it cannot.
    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Ok(secrets)
    }
}

/// A request that anyone can have written, and what a [`Verifier`] needs to check it.
#[derive(Clone, Copy)]
pub struct Unverified<'a> {
    pub(crate) view: &'a View<'a>,
    pub(crate) secrets: &'a Secrets,
    pub(crate) texts: &'a [Vec<u8>],
    pub(crate) tolerance: Option<Duration>,
    pub(crate) now: SystemTime,
}

impl<'a> Unverified<'a> {
    /// The time by the layer's clock.
    pub fn now(&self) -> SystemTime {
        self.now
    }

    /// Each secret with its position, from 1.
    pub fn secrets(&self) -> impl Iterator<Item = (usize, &'a [u8])> + use<'a> {
        (1..).zip(self.texts.iter().map(Vec::as_slice))
    }

    /// Fetches and caches keys.
    #[cfg(feature = "fetch")]
    pub fn keys(&self) -> &'a crate::secrets::KeyCache {
        self.secrets.key_cache()
    }

    /// A header's value.
    ///
    /// # Errors
    ///
    /// If it is absent.
    pub fn required_header(&self, name: &str) -> Result<std::borrow::Cow<'a, str>, VerifyError> {
        self.view.header(name).ok_or_else(|| VerifyError::missing(name))
    }

    /// Compares the time of signing with the tolerance, if the provider or the layer sets one.
    ///
    /// # Errors
    ///
    /// If it is too far from now.
    pub fn check_time(&self, signed_at: SystemTime) -> Result<(), VerifyError> {
        self.tolerance.map_or(Ok(()), |limit| VerifyError::check_time(signed_at, self.now, limit))
    }

    pub(crate) fn provider(&self) -> &'a Provider {
        self.secrets.provider()
    }
}

impl<'a> Deref for Unverified<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        self.view
    }
}

impl fmt::Debug for Unverified<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unverified").finish_non_exhaustive()
    }
}

/// What a [`Verifier`] returns for an authentic request. An id or a type that you do not set here
/// is read from the place that you gave to the provider's builder.
#[derive(Clone)]
#[must_use]
pub struct Proof {
    pub(crate) event: Option<Bytes>,
    pub(crate) id: Option<String>,
    pub(crate) id_scope: Option<String>,
    pub(crate) event_type: Option<String>,
    pub(crate) signed_at: Option<SystemTime>,
    pub(crate) secret_position: Option<usize>,
    pub(crate) answer: Option<Answer>,
    #[cfg(feature = "fetch")]
    pub(crate) visit: Option<String>,
}

impl Proof {
    /// Call this only once the signature has been checked.
    pub fn assert_authentic() -> Self {
        Self {
            event: None,
            id: None,
            id_scope: None,
            event_type: None,
            signed_at: None,
            secret_position: None,
            answer: None,
            #[cfg(feature = "fetch")]
            visit: None,
        }
    }

    /// The event that was inside an envelope. Handlers and the inbox get it in place of the body.
    pub fn event(self, event: impl Into<Bytes>) -> Self {
        Self { event: Some(event.into()), ..self }
    }

    /// The id that the sender keeps across retries. A blank one is ignored.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()).filter(|id| !id.trim().is_empty()), ..self }
    }

    /// What the [`id`](Self::id) is unique within, such as a topic.
    pub fn id_scope(self, scope: impl Into<String>) -> Self {
        Self { id_scope: Some(scope.into()), ..self }
    }

    /// The event's type.
    pub fn event_type(self, event_type: impl Into<String>) -> Self {
        Self { event_type: Some(event_type.into()), ..self }
    }

    /// When the sender signed the request.
    pub fn signed_at(self, time: SystemTime) -> Self {
        Self { signed_at: Some(time), ..self }
    }

    /// Which of the [secrets](Unverified::secrets) matched.
    pub fn secret_position(self, position: usize) -> Self {
        Self { secret_position: Some(position), ..self }
    }

    /// The request is a handshake. The layer gives this answer, and no handler sees it.
    pub fn handshake(self, answer: Answer) -> Self {
        Self { answer: Some(answer), ..self }
    }

    /// Before it answers the handshake, the layer sends a GET to `url`. Check its host first.
    #[cfg(feature = "fetch")]
    pub fn visit(self, url: impl Into<String>) -> Self {
        Self { visit: Some(url.into()), ..self }
    }
}

impl fmt::Debug for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proof").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A [`Verifier`] behind a pointer.
pub(crate) trait DynVerifier: Send + Sync {
    fn verify<'a>(&'a self, request: Unverified<'a>) -> BoxFuture<'a, Result<Proof, VerifyError>>;
    fn needs_secret(&self) -> bool;
    fn sign(&self, request: &mut Draft, secret: &[u8]) -> Result<(), SignError>;
    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError>;
}

impl<V: Verifier> DynVerifier for V {
    fn verify<'a>(&'a self, request: Unverified<'a>) -> BoxFuture<'a, Result<Proof, VerifyError>> {
        Box::pin(Verifier::verify(self, request))
    }

    fn needs_secret(&self) -> bool {
        Verifier::needs_secret(self)
    }

    fn sign(&self, request: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        Verifier::sign(self, request, secret)
    }

    fn trust_made_up_keys(&self, secrets: Secrets) -> Result<Secrets, SignError> {
        Verifier::trust_made_up_keys(self, secrets)
    }
}

impl fmt::Debug for dyn DynVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}
