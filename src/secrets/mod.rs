//! Signing secrets: parsing, rotation, and lookup per tenant.

#[cfg(feature = "fetch")]
mod cache;
mod error;
#[cfg(feature = "fetch")]
mod fetch;
mod key;
mod parse;
mod tenant;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;

#[cfg(feature = "fetch")]
pub use self::cache::KeyCache;
pub use self::error::{SecretError, SecretProblem};
pub(crate) use self::key::{Key, Message, same_token};
pub use self::tenant::{Tenant, UnverifiedRequest};
use crate::provider::{Encoding, Provider};

/// A provider and the secrets that its requests may be signed with.
///
/// Give several during a rotation: a request is authentic if any of them matches. Clones share
/// their secrets, so [`replace`](Self::replace) reaches a running layer.
///
/// ```
/// use tower_webhook::{Provider, Secrets};
///
/// # let (new, old) = (&Secrets::generate()?, &Secrets::generate()?);
/// let secrets = Secrets::new(Provider::stripe(), [new, old])?;
/// // Later, once nothing matches the old one any more:
/// secrets.replace([new])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Secrets {
    provider: Provider,
    pub(crate) keyring: Arc<ArcSwap<Keyring>>,
    verify_token: Option<Arc<str>>,
    #[cfg(feature = "fetch")]
    key_cache: Option<KeyCache>,
}

#[derive(Default)]
pub(crate) struct Keyring {
    pub(crate) keys: Vec<SchemeKey>,
    /// The secrets as given, for diagnosis.
    pub(crate) secrets: Vec<Vec<u8>>,
}

pub(crate) struct SchemeKey {
    pub(crate) key: Key,
    pub(crate) scheme: usize,
    /// The secret's place in the list, from 1.
    pub(crate) position: usize,
}

impl Secrets {
    /// Reads secrets as the provider shows them.
    ///
    /// White space around a secret is dropped, and base64 needs no padding. Where the provider
    /// generates its secrets, an item may list several, separated by commas or line breaks, and
    /// with `#` comments.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one cannot be decoded or is plainly something else: an API key, a
    /// placeholder, a comment, or a `whsec_` secret with a key of under 16 bytes.
    pub fn new(
        provider: Provider,
        secrets: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let keyring = Keyring::parse(&provider, secrets)?;
        Self::from_keyring(provider, keyring)
    }

    /// For a provider that needs no secret, since it signs with keys that it publishes.
    ///
    /// # Errors
    ///
    /// If the provider needs one.
    pub fn none(provider: Provider) -> Result<Self, SecretError> {
        Self::from_keyring(provider, Keyring::default())
    }

    /// Reads secrets from an environment variable, as [`new`](Self::new) reads one item.
    ///
    /// # Errors
    ///
    /// If the variable is not set, and as for [`new`](Self::new).
    pub fn from_env(provider: Provider, variable: &str) -> Result<Self, SecretError> {
        Self::from_env_vars(provider, [variable])
    }

    /// Reads secrets from several environment variables. This is the way to rotate a secret that
    /// you chose yourself, such as GitHub's: it may hold a comma, so it is never split.
    ///
    /// # Errors
    ///
    /// If any of the variables is not set, and as for [`new`](Self::new).
    pub fn from_env_vars(
        provider: Provider,
        variables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let mut keyring = Keyring::default();
        for name in variables {
            let name = name.as_ref();
            let text = std::env::var(name).map_err(|_| SecretError::Unset(name.to_owned()))?;
            keyring.add_all(&provider, parse::split(&provider, &text), Some(name))?;
        }
        Self::from_keyring(provider, keyring)
    }

    /// Reads a file with one secret on each line, or a public key as PEM. Empty lines and `#`
    /// comments are skipped.
    ///
    /// # Errors
    ///
    /// If the file cannot be read as UTF-8, and as for [`new`](Self::new).
    pub fn from_file(provider: Provider, path: impl AsRef<Path>) -> Result<Self, SecretError> {
        let text = std::fs::read_to_string(path);
        let text = text.map_err(|error| SecretError::Unreadable(error.to_string()))?;
        let mut keyring = Keyring::default();
        keyring.add_all(&provider, parse::split_file(&provider, &text), None)?;
        Self::from_keyring(provider, keyring)
    }

    /// Takes each secret byte for byte, with no trimming or splitting: for one that really ends
    /// in a space, say. It is still decoded where the provider's secrets are encoded.
    ///
    /// # Errors
    ///
    /// If there is no secret, or one is empty or cannot be decoded.
    pub fn exact(
        provider: Provider,
        secrets: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Self, SecretError> {
        let mut keyring = Keyring::default();
        for secret in secrets {
            keyring.add(&provider, Ok(secret.as_ref().to_vec()), None, true)?;
        }
        Self::from_keyring(provider, keyring)
    }

    /// Makes the text of a new secret: `whsec_` and 32 random bytes in base64.
    ///
    /// # Errors
    ///
    /// If the operating system has no randomness to give.
    pub fn generate() -> std::io::Result<String> {
        let mut key = [0; 32];
        getrandom::fill(&mut key)?;
        Ok(format!("whsec_{}", Encoding::Base64.encode(&key)))
    }

    /// Replaces the secrets, here and in every clone, without a restart.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The earlier secrets then stay in force.
    pub fn replace(
        &self,
        secrets: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<(), SecretError> {
        self.keyring.store(Keyring::parse(&self.provider, secrets)?.finish(&self.provider)?);
        Ok(())
    }

    /// The token that you typed into Meta's dashboard, which its subscription handshake must show.
    #[must_use]
    pub fn with_verify_token(mut self, token: &str) -> Self {
        self.verify_token = Some(token.trim()).filter(|token| !token.is_empty()).map(Arc::from);
        self
    }

    /// Finds the provider's keys through this cache. Default: one that the whole process shares.
    /// In a tenant lookup, give clones of one cache, or each request would fetch anew.
    #[cfg(feature = "fetch")]
    #[must_use]
    pub fn with_key_cache(self, cache: KeyCache) -> Self {
        Self { key_cache: Some(cache), ..self }
    }

    #[cfg(feature = "fetch")]
    pub(crate) fn key_cache(&self) -> &KeyCache {
        static SHARED: std::sync::LazyLock<KeyCache> = std::sync::LazyLock::new(KeyCache::default);
        self.key_cache.as_ref().unwrap_or_else(|| &SHARED)
    }

    /// The provider that these secrets are for.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(crate) fn is_verify_token(&self, sent: &str) -> bool {
        let ours = self.verify_token.as_ref();
        ours.is_some_and(|ours| same_token(ours.as_bytes(), sent.as_bytes()))
    }

    fn from_keyring(provider: Provider, keyring: Keyring) -> Result<Self, SecretError> {
        Ok(Self {
            keyring: Arc::new(ArcSwap::new(keyring.finish(&provider)?)),
            provider,
            verify_token: None,
            #[cfg(feature = "fetch")]
            key_cache: None,
        })
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.keyring.load().secrets.len();
        f.debug_struct("Secrets")
            .field("provider", &self.provider.name())
            .field("secrets", &format_args!("[{count} redacted]"))
            .finish()
    }
}

impl Keyring {
    fn parse(
        provider: &Provider,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SecretError> {
        let mut keyring = Self::default();
        for text in texts {
            keyring.add_all(provider, parse::split(provider, text.as_ref()), None)?;
        }
        Ok(keyring)
    }

    fn add_all(
        &mut self,
        provider: &Provider,
        secrets: Vec<Result<String, SecretProblem>>,
        variable: Option<&str>,
    ) -> Result<(), SecretError> {
        for secret in secrets {
            let secret = secret.and_then(|secret| {
                parse::refuse_api_key(provider, &secret).map(|()| secret.into_bytes())
            });
            self.add(provider, secret, variable, false)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        provider: &Provider,
        secret: Result<Vec<u8>, SecretProblem>,
        variable: Option<&str>,
        is_exact: bool,
    ) -> Result<(), SecretError> {
        let position = self.secrets.len() + 1;
        let invalid = |problem: SecretProblem| SecretError::Invalid {
            position,
            variable: variable.map(str::to_owned),
            problem,
        };
        let secret = secret.map_err(invalid)?;
        let keys = parse::keys(provider, &secret, is_exact).map_err(invalid)?;
        self.keys.extend(keys.into_iter().map(|(scheme, key)| SchemeKey { key, scheme, position }));
        self.secrets.push(secret);
        Ok(())
    }

    fn finish(self, provider: &Provider) -> Result<Arc<Self>, SecretError> {
        if self.secrets.is_empty() && provider.needs_secret() {
            Err(SecretError::NoSecrets)
        } else {
            Ok(Arc::new(self))
        }
    }
}
