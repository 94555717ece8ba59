use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::scheme::Compute;
use super::{
    Algorithm, Answer, Batch, Description, Draft, Encoding, Handshake, Hash, Provider, Scheme,
    SecretRules, SignError, Source, TimeFormat, UnsignedHandshake, Verifier, View,
};
use crate::payload::{FORM, JSON};

mod check;

/// Describes a provider. See [`Provider::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProviderBuilder {
    description: Description,
    scheme: Scheme,
    template: String,
    compute: Option<Compute>,
    may_skip_body: bool,
    /// Further schemes, each as a change to the first.
    variants: Vec<fn(Self) -> Self>,
    problem: Option<String>,
}

/// A provider could not be found or built.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProviderError {
    /// No preset has this name.
    #[error("unknown provider {0:?}; {names}", names = super::presets::known_names())]
    Unknown(String),
    /// The description or a setting is missing or wrong, or would leave the event unprotected.
    #[error("invalid provider description: {0}")]
    Invalid(String),
}

impl Provider {
    /// Describes a provider that has no preset.
    ///
    /// Unless told otherwise, it POSTs up to 2 MiB of JSON, signs the body with HMAC-SHA256
    /// keyed with the secret's text. You must say where its signature is, and what identifies its
    /// events: [`id`](ProviderBuilder::id), [`hash_as_id`](ProviderBuilder::hash_as_id) or
    /// [`no_id`](ProviderBuilder::no_id).
    ///
    /// ```
    /// use tower_webhook::provider::{Encoding, Source, TimeFormat};
    /// use tower_webhook::{Provider, Secrets, testing::Signer};
    ///
    /// // Acme-Signature: t=1700000000,v1=5f0c…
    /// let header = Source::header("acme-signature").list(',');
    /// let acme = Provider::builder("acme")
    ///     .signature(header.clone().prefix("v1="), Encoding::Hex)
    ///     .timestamp(header.prefix("t="), TimeFormat::Seconds)
    ///     .signs("{timestamp}.{body}")
    ///     .id(Source::json("/id"))
    ///     .event_type(Source::json("/type"))
    ///     .build()?;
    ///
    /// let secrets = Secrets::new(acme, ["a long random secret"])?;
    /// let request = Signer::new(&secrets).sign("/hook", r#"{"id":"1","type":"ping"}"#)?;
    /// assert!(request.headers()["acme-signature"].to_str()?.starts_with("t="));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builder(name: &str) -> ProviderBuilder {
        ProviderBuilder {
            description: Description {
                name: name.to_owned(),
                schemes: Vec::new(),
                verifier: None,
                required: Vec::new(),
                recipe: None,
                tolerance: Some(Duration::from_secs(300)),
                id: Source::default(),
                id_scope: None,
                has_verifier_id_scope: false,
                hash_identifies: None,
                event_type: Source::default(),
                batch: None,
                secret: SecretRules::default(),
                content_types: vec![JSON],
                sends_get: false,
                needs_url: false,
                body_limit: 2 << 20,
                kept_headers: vec![CONTENT_TYPE, USER_AGENT],
                refusal: StatusCode::BAD_REQUEST,
                answer: None,
                form_answer: None,
                handshake: None,
                unsigned_handshake: None,
            },
            scheme: Scheme {
                algorithm: Algorithm::Hmac(Hash::Sha256),
                key_encoding: None,
                key_prefix: "",
                chosen_by_prefix: false,
                signature: Source::default(),
                encoding: Encoding::Hex,
                message: Vec::new(),
                timestamp: None,
                applies: None,
                urls: None,
                per_item: false,
                before_signing: None,
            },
            template: "{body}".to_owned(),
            compute: None,
            may_skip_body: false,
            variants: Vec::new(),
            problem: None,
        }
    }
}

impl ProviderBuilder {
    /// Where the signature is, and how it is written.
    pub fn signature(mut self, source: Source, encoding: Encoding) -> Self {
        self.scheme.signature = source;
        self.scheme.encoding = encoding;
        self
    }

    /// What is signed: text with `{body}`, and any of `{id}`, `{timestamp}`, `{method}`, `{url}`
    /// and `{header:NAME}`. Default: `{body}`.
    pub fn signs(mut self, template: &str) -> Self {
        self.template = template.to_owned();
        self
    }

    /// The HMAC's hash function. Default: SHA-256.
    pub fn hash(self, hash: Hash) -> Self {
        self.algorithm(Algorithm::Hmac(hash))
    }

    /// How the signature is made. For a public key, also say how it is
    /// [encoded](Self::encoded_key). Default: HMAC-SHA256.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.scheme.algorithm = algorithm;
        self
    }

    /// Requests carry the secret itself, at `source`. **Nothing is signed**, so whoever sees one
    /// request can send any event. Do not use a place in the body, which would be stored.
    pub fn token(mut self, source: Source) -> Self {
        let scheme = &mut self.scheme;
        (scheme.algorithm, scheme.signature, scheme.timestamp) = (Algorithm::Token, source, None);
        (scheme.key_prefix, scheme.key_encoding, scheme.chosen_by_prefix) = ("", None, false);
        self.signs("").danger_unsigned_body()
    }

    /// Like [`token`](Self::token), with HTTP Basic credentials. The secret is `user:password`.
    pub fn basic_credentials(self) -> Self {
        self.token(Source::header("authorization").prefix("Basic ")).algorithm(Algorithm::Basic)
    }

    /// Checks requests with a verifier, in place of a signature that is described here.
    pub fn verifier(mut self, verifier: impl Verifier) -> Self {
        self.description.needs_url |= verifier.reads_url();
        self.description.verifier = Some(Arc::new(verifier));
        self
    }

    /// Like [`signs`](Self::signs), where `{computed}` stands for what `compute` makes of the
    /// request. It may take the place of `{body}`, and must then cover the event. Its error says
    /// what is wrong with the request.
    pub fn signs_with(mut self, template: &str, compute: Compute) -> Self {
        self.compute = Some(compute);
        self.signs(template)
    }

    /// Allows a signature that leaves the body out. Whoever sees one request can then attach its
    /// signature to any event.
    pub fn danger_unsigned_body(mut self) -> Self {
        self.may_skip_body = true;
        self
    }

    /// Each item of the batch has a signature of its own, and all must be right.
    pub fn signs_each_item(mut self) -> Self {
        self.scheme.per_item = true;
        self
    }

    /// The spellings of the URL that the sender may have signed, the likeliest first.
    pub fn url_spellings(mut self, spellings: fn(&str) -> Vec<String>) -> Self {
        self.scheme.urls = Some(spellings);
        self
    }

    /// Lets a [`Signer`](crate::testing::Signer) add what a [computed](Self::signs_with) message
    /// needs.
    pub fn before_signing(mut self, prepare: fn(&mut Draft) -> Result<(), SignError>) -> Self {
        self.scheme.before_signing = Some(prepare);
        self
    }

    /// Also accepts requests that are signed as `change` says. It gets the finished description,
    /// and only its changes to the signature, the key and the timestamp count.
    pub fn or(mut self, change: fn(Self) -> Self) -> Self {
        self.variants.push(change);
        self
    }

    /// This way of signing applies only to requests with such headers. Anyone can choose the
    /// headers, so use it only among [ways](Self::or) that are equally strong.
    pub fn only_if(mut self, applies: fn(&HeaderMap) -> bool) -> Self {
        self.scheme.applies = Some(applies);
        self
    }

    /// A signed value must be one of `allowed`. Where all of a provider's customers share a key,
    /// this keeps out the others' events.
    pub fn require(mut self, source: Source, allowed: impl IntoIterator<Item = String>) -> Self {
        self.description.required.push((source, allowed.into_iter().collect()));
        self
    }

    /// Replaces the name, for a [variation](Provider::to_builder).
    pub fn name(mut self, name: &str) -> Self {
        self.description.name = name.to_owned();
        self
    }

    /// The key is the secret decoded, after dropping `prefix` where it has one. Default: the
    /// key is the secret's text.
    pub fn encoded_key(mut self, prefix: &'static str, encoding: Encoding) -> Self {
        self.scheme.key_prefix = prefix;
        self.scheme.key_encoding = Some(encoding);
        self.generated_secrets()
    }

    /// Like [`encoded_key`](Self::encoded_key), for secrets that start with `prefix`. Those are for
    /// this way of signing alone, and other secrets for the [other ways](Self::or).
    pub fn only_for_secrets(mut self, prefix: &'static str, encoding: Encoding) -> Self {
        let scheme = &mut self.scheme;
        (scheme.key_prefix, scheme.key_encoding, scheme.chosen_by_prefix) =
            (prefix, Some(encoding), true);
        self
    }

    /// Refuses secrets that start like other credentials, and says where the right one is found.
    pub fn not_api_keys(
        mut self,
        prefixes: &'static [&'static str],
        location: &'static str,
    ) -> Self {
        self.description.secret.api_key_prefixes = prefixes;
        self.description.secret.location = location;
        self
    }

    /// Generated secrets hold no other punctuation than `+/=_-.`, so a comment or a list in another
    /// notation can be told from them.
    pub fn plain_secrets(mut self) -> Self {
        self.description.secret.is_plain = true;
        self
    }

    /// The provider generates its secrets and none holds a comma, so one variable may list several.
    pub fn generated_secrets(mut self) -> Self {
        self.description.secret.generated = true;
        self
    }

    /// Where the signed time of sending is, and how it is written.
    pub fn timestamp(mut self, source: Source, format: TimeFormat) -> Self {
        self.scheme.timestamp = Some((source, format));
        self
    }

    /// How far the timestamp may be from the clock, either way. Default: 5 minutes.
    pub fn tolerance(mut self, tolerance: Duration) -> Self {
        self.description.tolerance = Some(tolerance);
        self
    }

    /// The timestamp's age is not checked, for a provider whose retries keep the first one.
    pub fn no_tolerance(mut self) -> Self {
        self.description.tolerance = None;
        self
    }

    /// Where the id is that the provider keeps across retries. An event that lacks it is never
    /// taken for a repeat, unless you also call [`hash_as_id`](Self::hash_as_id).
    pub fn id(mut self, source: Source) -> Self {
        self.description.id = source;
        self
    }

    /// Identifies events that have no id by the hash of their body. Use it only if each body holds
    /// an id or a time of its own. Otherwise, a second event with the same bytes would be dropped.
    pub fn hash_as_id(self) -> Self {
        self.hash_as_id_if(|_| true)
    }

    /// Like [`hash_as_id`](Self::hash_as_id), only for the events that hold an id or a time.
    pub fn hash_as_id_if(mut self, is_unique: fn(&View<'_>) -> bool) -> Self {
        self.description.hash_identifies = Some(is_unique);
        self
    }

    /// Tells apart the events that share an id, such as those for two apps.
    pub fn id_scope(mut self, source: Source) -> Self {
        self.description.id_scope = Some(source);
        self
    }

    /// Nothing identifies the provider's events, so every delivery counts as new, retries included.
    pub fn no_id(self) -> Self {
        self.hash_as_id_if(|_| false)
    }

    /// Where the event's type is.
    pub fn event_type(mut self, source: Source) -> Self {
        self.description.event_type = source;
        self
    }

    /// Requests hold an array of events at this JSON pointer, `""` for the whole body. The id and
    /// type are then read from each item.
    pub fn batch(self, pointer: &str) -> Self {
        self.batch_with(Batch::at(pointer))
    }

    /// Like [`batch`](Self::batch), with the further options of [`Batch`].
    pub fn batch_with(mut self, batch: Batch) -> Self {
        self.description.batch = Some(batch);
        self
    }

    /// The provider sends forms as well as JSON.
    pub fn forms(mut self) -> Self {
        self.description.content_types.push(FORM);
        self
    }

    /// The content types that the provider sends. `*/*` is any. Default: JSON.
    pub fn content_types(mut self, types: &[&'static str]) -> Self {
        self.description.content_types = types.to_vec();
        self
    }

    /// The provider also sends GET requests, whose query is the event. The signature must cover it.
    pub fn sends_get(mut self) -> Self {
        self.description.sends_get = true;
        self
    }

    #[cfg(feature = "fetch")]
    pub(crate) fn require_verifier_id_scope(mut self) -> Self {
        self.description.has_verifier_id_scope = true;
        self
    }

    /// A verifier or a function of your own reads the URL.
    pub fn reads_url(mut self) -> Self {
        self.description.needs_url = true;
        self
    }

    /// The inbox stores these headers, beside those that hold the id, the type and the time.
    pub fn keep_headers(mut self, names: &[&str]) -> Self {
        for name in names {
            match name.trim().parse() {
                Ok(name) => self.description.kept_headers.push(name),
                Err(_) => self.problem = Some(format!("{name:?} is not a header name")),
            }
        }
        self
    }

    /// Lets the layer answer signed requests with which the provider tests an endpoint. A
    /// [`Verifier`] uses [`Proof::handshake`](super::Proof::handshake) instead.
    pub fn handshake(mut self, answer: Handshake) -> Self {
        self.description.handshake = Some(answer);
        self
    }

    /// Like [`handshake`](Self::handshake), for unsigned requests of at most 4 KiB.
    /// `applies` sees only the method and
    /// the headers. Such a request never reaches a handler.
    pub fn unsigned_handshake(
        mut self,
        applies: fn(&View<'_>) -> bool,
        answer: UnsignedHandshake,
    ) -> Self {
        self.description.unsigned_handshake = Some((applies, answer));
        self
    }

    /// The acknowledgement for forms, where it differs from that for JSON.
    pub fn form_answer(mut self, answer: Answer) -> Self {
        self.description.form_answer = Some(answer);
        self
    }

    /// The largest body that the provider sends. Default: 2 MiB.
    pub fn body_limit(mut self, bytes: usize) -> Self {
        self.description.body_limit = bytes;
        self
    }

    /// A bad signature is answered with 401 instead of 400.
    pub fn refuse_with_401(mut self) -> Self {
        self.description.refusal = StatusCode::UNAUTHORIZED;
        self
    }

    /// The acknowledgement that the provider expects, where 200 with JSON would be wrong.
    pub fn answer(mut self, status: StatusCode, content_type: &str, body: &str) -> Self {
        match HeaderValue::from_str(content_type) {
            Ok(content_type) if status.is_success() => {
                self.description.answer =
                    Some(Answer { status, content_type, body: body.to_owned().into() });
            }
            _ => self.problem = Some("an answer needs a 2xx status and a content type".to_owned()),
        }
        self
    }
}
