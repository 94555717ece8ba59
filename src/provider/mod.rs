//! How each sender shows that a request is authentic.
//!
//! Name a preset, such as [`Provider::stripe`], or describe another sender with
//! [`Provider::builder`]. For one that no description fits, write a [`Verifier`].

mod answer;
mod builder;
#[cfg(feature = "public-key")]
mod certificate;
mod draft;
mod identity;
#[cfg(feature = "fetch")]
mod jwk;
mod jws;
mod jwt;
#[cfg(feature = "public-key")]
pub(crate) mod made_up;
mod presets;
mod scheme;
mod source;
mod verifier;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, StatusCode};

pub use self::answer::Answer;
pub use self::builder::{ProviderBuilder, ProviderError};
pub use self::draft::{Draft, SignError};
pub use self::identity::Batch;
pub(crate) use self::identity::IdScope;
pub use self::jwt::{Binding, Jwt, JwtKeys};
#[cfg(feature = "public-key")]
pub use self::presets::{AppStore, Environment};
pub use self::scheme::{Algorithm, Encoding, Hash, TimeFormat};
pub(crate) use self::scheme::{Gap, Part, Scheme};
pub(crate) use self::source::Place;
pub use self::source::Source;
pub(crate) use self::verifier::DynVerifier;
pub use self::verifier::{Proof, Unverified, Verifier};
pub use crate::payload::View;

/// A sender of webhooks: how it signs, what identifies its events, and what answer it expects.
///
/// Cheap to clone. Presets can also be named in configuration:
///
/// ```
/// use tower_webhook::Provider;
///
/// let provider: Provider = "Stripe".parse()?;
/// assert_eq!(provider.name(), "stripe");
/// # Ok::<(), tower_webhook::provider::ProviderError>(())
/// ```
#[derive(Clone)]
pub struct Provider(pub(crate) Arc<Description>);

#[derive(Clone, Debug)]
pub(crate) struct Description {
    pub(crate) name: String,
    pub(crate) schemes: Vec<Scheme>,
    /// Takes the place of the schemes.
    pub(crate) verifier: Option<Arc<dyn DynVerifier>>,
    /// Signed values that must name this receiver.
    pub(crate) required: Vec<(Source, Vec<String>)>,
    pub(crate) tolerance: Option<Duration>,
    pub(crate) id: Source,
    /// Signed content that tells apart the events that share an id.
    pub(crate) id_scope: Option<Source>,
    /// Whether the verifier always gives ids a scope, which the event itself does not contain.
    pub(crate) has_verifier_id_scope: bool,
    /// Whether an event with no id holds an id or a time somewhere, so that its hash can serve.
    pub(crate) hash_identifies: Option<Test>,
    pub(crate) event_type: Source,
    pub(crate) batch: Option<Batch>,
    pub(crate) secret: SecretRules,
    pub(crate) content_types: Vec<&'static str>,
    pub(crate) sends_get: bool,
    /// The URL is signed, or holds a value that is read.
    pub(crate) needs_url: bool,
    pub(crate) body_limit: usize,
    /// The headers that the inbox stores.
    pub(crate) kept_headers: Vec<HeaderName>,
    pub(crate) refusal: StatusCode,
    /// Replaces the JSON acknowledgement.
    pub(crate) answer: Option<Answer>,
    /// Replaces it for forms only.
    pub(crate) form_answer: Option<Answer>,
    pub(crate) handshake: Option<Handshake>,
    pub(crate) unsigned_handshake: Option<(Test, UnsignedHandshake)>,
    /// What this was built from.
    recipe: Option<Arc<ProviderBuilder>>,
}

type Test = fn(&View<'_>) -> bool;

/// Answers an authentic request if it is a handshake. The second argument makes the HMAC of some
/// bytes with the secret that matched.
pub type Handshake = fn(&View<'_>, &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer>;

/// Answers a handshake that has no signature, or refuses it with `None`. The second argument says
/// whether a text is the [verify token](crate::Secrets::with_verify_token).
pub type UnsignedHandshake = fn(&View<'_>, &dyn Fn(&str) -> bool) -> Option<Answer>;

#[derive(Clone, Debug, Default)]
pub(crate) struct SecretRules {
    /// The provider makes the secrets, so none holds a comma, a quote or a space.
    pub(crate) generated: bool,
    /// The secrets are also known to hold no other punctuation than base64 and `_`, `-` and `.`.
    pub(crate) is_plain: bool,
    /// How credentials begin that people paste by mistake.
    pub(crate) api_key_prefixes: &'static [&'static str],
    /// Where the right one is found.
    pub(crate) location: &'static str,
}

impl Provider {
    /// The provider's name, such as `stripe`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether its signatures may cover the time of sending.
    #[doc(hidden)] // Only the command needs it.
    pub fn signs_time(&self) -> bool {
        self.0.verifier.is_some() || self.0.schemes.iter().any(|scheme| scheme.timestamp.is_some())
    }

    /// Whether it needs a secret. If not, use [`Secrets::none`](crate::Secrets::none).
    pub fn needs_secret(&self) -> bool {
        self.0.verifier.as_ref().is_none_or(|verifier| verifier.needs_secret())
    }

    /// A builder that describes this provider, as the starting point for a variation.
    ///
    /// ```
    /// use tower_webhook::{Provider, provider::Source};
    ///
    /// let forge = Provider::github().to_builder().name("forge").id(Source::header("x-forge-id")).build()?;
    /// # Ok::<(), tower_webhook::provider::ProviderError>(())
    /// ```
    pub fn to_builder(&self) -> ProviderBuilder {
        self.0.recipe.as_deref().cloned().unwrap_or_else(|| Self::builder(self.name()))
    }

    /// Whether keys made for `other` fit this provider's schemes.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.name() == other.name() && self.0.schemes.len() == other.0.schemes.len()
    }

    pub(crate) fn signs_url(&self) -> bool {
        self.0.schemes.iter().any(Scheme::signs_url)
    }
}

impl FromStr for Provider {
    type Err = ProviderError;

    /// Finds a preset that needs no [settings](Provider::from_settings). Letter case, spaces, `-`
    /// and `_` in the name do not matter.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::from_settings(name, &[])
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Provider").field(&self.name()).finish()
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
