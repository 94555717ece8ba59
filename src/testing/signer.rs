use std::fmt;
use std::ops::Range;
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Method, Request};
use http_body_util::Full;

use super::private_key::PrivateKey;
use crate::payload::{ANY, FORM, JSON};
use crate::provider::{
    Algorithm, Draft, Encoding, Gap, Part, Place, Provider, Scheme, SignError, Source, TimeFormat,
};
use crate::runtime::random;
use crate::secrets::{Key, Secrets};

/// Signs requests as a provider would, from the same description that verifies them.
///
/// ```
/// use tower_webhook::{Provider, Secrets, testing::Signer};
///
/// let secrets = Secrets::new(Provider::github(), ["a secret"])?;
/// let request = Signer::new(&secrets).event_type("push").sign("/hook", r#"{"ref":"main"}"#)?;
///
/// assert_eq!(request.headers()["x-github-event"], "push");
/// // Pass it to your router with `tower::ServiceExt::oneshot`; a clone is a repeated delivery.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Signer {
    secrets: Secrets,
    private_key: Option<PrivateKey>,
    id: Option<String>,
    event_type: Option<String>,
    time: Option<SystemTime>,
    method: Method,
    headers: Vec<(String, String)>,
}

/// In the extensions of a signed request that carries the secret itself, and so must not be
/// printed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)] // Only the command needs it.
pub struct HoldsSecret;

impl Signer {
    /// Signs with the first of `secrets`.
    pub fn new(secrets: &Secrets) -> Self {
        Self {
            secrets: secrets.clone(),
            private_key: None,
            id: None,
            event_type: None,
            time: None,
            method: Method::POST,
            headers: Vec::new(),
        }
    }

    /// Signs with a new secret or, for providers that need one, a new key pair. Give
    /// [`secrets`](Self::secrets) to the layer.
    ///
    /// For PayPal, Apple and others that publish their keys, those secrets trust made-up keys and
    /// connect to nothing. The made-up keys are public, so **use such secrets only in tests**.
    ///
    /// # Errors
    ///
    /// If the provider needs the feature `public-key`, and it is off.
    pub fn generate(provider: Provider) -> Result<Self, SignError> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(SignError::new)?;
        if let Some(verifier) = provider.0.verifier.clone() {
            let secret = verifier.needs_secret().then(|| Encoding::Hex.encode(&seed));
            let secrets = Secrets::new(provider, secret).map_err(SignError::new)?;
            return Ok(Self::new(&verifier.trust_made_up_keys(secrets)?));
        }
        let scheme =
            provider.0.schemes.first().ok_or(SignError::new("the provider has no scheme"))?;
        let (private_key, public) = PrivateKey::from_seed(scheme.algorithm, &seed).unzip();
        let encoding = scheme.key_encoding.unwrap_or(Encoding::Hex);
        let prefix = if scheme.algorithm == Algorithm::Basic { "user:" } else { scheme.key_prefix };
        let secret = format!("{prefix}{}", encoding.encode(&public.unwrap_or(seed.into())));
        let secrets = Secrets::new(provider, [secret]).map_err(SignError::new)?;
        Ok(Self { private_key, ..Self::new(&secrets) })
    }

    /// The secrets that verify this signer's requests.
    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// The event's id, written to the header or the JSON field where the provider puts it.
    /// Default: what the body holds, or a new id where the provider sends one beside it.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// The event's type, written where the provider puts it. Default: what the body holds.
    pub fn event_type(mut self, name: impl Into<String>) -> Self {
        self.event_type = Some(name.into());
        self
    }

    /// The time of signing. Default: now.
    pub fn at(mut self, time: SystemTime) -> Self {
        self.time = Some(time);
        self
    }

    /// The request's method. Default: POST.
    pub fn method(mut self, method: Method) -> Self {
        self.method = method;
        self
    }

    /// Sets a header before signing. The default content type is JSON, or a form where the
    /// provider sends forms and the body looks like one.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// A signed request to `url`, which may be just a path. The body is changed only where the
    /// provider puts an id, a time or a signature in it.
    ///
    /// # Errors
    ///
    /// If the secret is a public key, the URL or a header is malformed, or the body has no room
    /// for what the provider puts there.
    pub fn sign(
        &self,
        url: &str,
        body: impl AsRef<[u8]>,
    ) -> Result<Request<Full<Bytes>>, SignError> {
        const ORIGIN: &str = "https://localhost";
        let is_path = url.starts_with('/');
        let mut draft = Draft {
            method: self.method.clone(),
            url: if is_path { format!("{ORIGIN}{url}") } else { url.to_owned() },
            headers: self.initial_headers(body.as_ref())?,
            body: body.as_ref().to_vec(),
            time: self.time.unwrap_or_else(SystemTime::now),
            id: self
                .id
                .clone()
                .unwrap_or_else(|| format!("msg_{:016x}{:016x}", random(), random())),
            holds_secret: false,
        };
        draft.url = draft.url.parse::<http::Uri>().map_err(SignError::new)?.to_string();
        self.write(&mut draft)?;

        let mut url = draft.url.as_str();
        if is_path {
            draft.headers.insert(HOST, HeaderValue::from_static("localhost"));
            url = url.strip_prefix(ORIGIN).unwrap_or(url);
        }
        let request = Request::builder().method(draft.method).uri(url).body(Full::from(draft.body));
        let mut request = request.map_err(SignError::new)?;
        *request.headers_mut() = draft.headers;
        if draft.holds_secret {
            request.extensions_mut().insert(HoldsSecret);
        }
        Ok(request)
    }

    fn initial_headers(&self, body: &[u8]) -> Result<HeaderMap, SignError> {
        let name = body.split(|byte| *byte == b'=').next().unwrap_or_default();
        let types = &self.secrets.provider().0.content_types;
        let usual =
            types.first().filter(|first| **first != ANY && !types.contains(&JSON)).unwrap_or(&JSON);
        let is_form = types.contains(&FORM)
            && name.len() < body.len()
            && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.%+".contains(byte));
        let mut headers = HeaderMap::new();
        headers.insert(
            CONTENT_TYPE,
            if is_form { FORM } else { usual }.parse().map_err(SignError::new)?,
        );
        for (name, value) in &self.headers {
            let name: http::HeaderName = name.parse().map_err(SignError::new)?;
            headers.insert(name, value.parse().map_err(SignError::new)?);
        }
        Ok(headers)
    }

    fn write(&self, draft: &mut Draft) -> Result<(), SignError> {
        let provider = self.secrets.provider();
        let keyring = self.secrets.keyring.load();
        for (source, allowed) in &provider.0.required {
            if let (None, Some(ours)) = (source.read(&draft.view()), allowed.first()) {
                draft.put(source, ours)?;
            }
        }
        if let Some(verifier) = &provider.0.verifier {
            self.write_identity(draft, false)?;
            return verifier.sign(draft, keyring.secrets.first().map_or(&[], Vec::as_slice));
        }
        let items = draft.items(provider).len();
        let mut candidates = keyring.keys.iter().filter(|key| key.position == 1);
        let (key, scheme) = candidates
            .find_map(|key| {
                let scheme = provider.0.schemes.get(key.scheme)?;
                let suits = match provider.0.schemes.iter().any(|scheme| scheme.per_item) {
                    true => scheme.per_item == (items > 0),
                    false => scheme.applies_to(&draft.headers),
                };
                suits.then_some((&key.key, scheme))
            })
            .ok_or(SignError::new("the headers name an unknown algorithm"))?;

        self.write_identity(draft, scheme.message.iter().any(|part| matches!(part, Part::Id(_))))?;
        let mut timestamp = String::new();
        if let Some((source, format)) = &scheme.timestamp {
            timestamp = format.format(draft.time);
            draft.put_at(source, &timestamp, *format == TimeFormat::Milliseconds, None)?;
        }
        scheme.before_signing.map_or(Ok(()), |prepare| prepare(draft))?;
        draft.holds_secret = scheme.algorithm.sends_secret();

        // From the last item on, since each signature moves what follows it.
        let places: Vec<Option<Range<usize>>> = match scheme.per_item {
            true => draft.items(provider).into_iter().rev().map(Some).collect(),
            false => vec![None],
        };
        for item in places {
            let signature = self.signature(draft, scheme, key, &timestamp, item.clone())?;
            draft.put_at(&scheme.signature, &signature, false, item)?;
        }
        Ok(())
    }

    fn write_identity(&self, draft: &mut Draft, signs_id: bool) -> Result<(), SignError> {
        let description = &self.secrets.provider().0;
        let needs_id = matches!(description.id.places.first(), Some(Place::Header(_))) || signs_id;
        let new_id =
            (needs_id && description.id.read(&draft.view()).is_none()).then(|| draft.id.clone());
        // A verifier with no source for the id reads `draft.id`, and puts it in its envelope.
        let is_in_envelope = description.verifier.is_some() && description.id.places.is_empty();

        let mut put = |source: &Source, value: Option<&String>| -> Result<(), SignError> {
            let Some(value) = value else { return Ok(()) };
            if source.places.iter().all(|place| matches!(place, Place::Computed(_))) {
                return Err(SignError::new(
                    "this provider's events are identified by their content",
                ));
            }
            let first_item = draft.items(self.secrets.provider()).into_iter().next();
            draft.put_at(source, value, false, first_item)
        };
        put(&description.id, self.id.as_ref().or(new_id.as_ref()).filter(|_| !is_in_envelope))?;
        put(&description.event_type, self.event_type.as_ref())
    }

    fn signature(
        &self,
        draft: &Draft,
        scheme: &Scheme,
        key: &Key,
        timestamp: &str,
        item: Option<Range<usize>>,
    ) -> Result<String, SignError> {
        let whole = draft.view();
        let item = item.map(|range| String::from_utf8_lossy(&draft.body[range]));
        let item = item.as_deref().map(|item| whole.item(item));
        let spelling = scheme.urls.and_then(|spellings| spellings(&draft.url).into_iter().next());
        let url = spelling.as_deref().unwrap_or(&draft.url);
        let view = item.as_ref().unwrap_or(&whole);
        let mut message = scheme.message(view, timestamp.into()).map_err(|gap| match gap {
            Gap::Missing(source) => SignError::new(format!("{:?} is missing", source.name())),
            Gap::Malformed(what) => SignError::new(what),
        })?;
        scheme.complete(&mut message, view, url);

        let signature = self.private_key.as_ref().map(|private| private.sign(&message));
        let signature = signature.or_else(|| key.sign(&message)).ok_or(SignError::new(
            "the secret is a public key, and only the provider has the private one",
        ))?;
        match scheme.algorithm.sends_secret() {
            true => String::from_utf8(signature).map_err(SignError::new),
            false => Ok(scheme.encoding.encode(&signature)),
        }
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signer").field("secrets", &self.secrets).finish_non_exhaustive()
    }
}
