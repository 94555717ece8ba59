//! The checks themselves.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use http::HeaderMap;

use super::VerifyError;
use crate::payload::{Delivery, View};
use crate::provider::{
    Algorithm, DynVerifier, Part, Proof, Provider, Scheme, TimeFormat, Unverified,
};
use crate::secrets::{Keyring, SchemeKey, Secrets};

const LONGEST_SIGNATURE_LIST: usize = 64 << 10;

/// A provider, with the clock reading and the tolerance to check one request by.
#[derive(Clone, Copy)]
pub(crate) struct Check<'a> {
    pub(crate) provider: &'a Provider,
    pub(crate) tolerance: Option<Duration>,
    pub(crate) now: SystemTime,
}

/// A request's signatures, timestamp and signed message under one scheme. The timestamp has been
/// checked, and the signatures have not.
pub(crate) struct Parsed<'v> {
    scheme: usize,
    signatures: Cow<'v, str>,
    timestamp: Option<Duration>,
    message: Vec<Cow<'v, [u8]>>,
}

/// What a passed check has learned.
pub(crate) struct Match<'k> {
    pub(crate) key: &'k SchemeKey,
    pub(crate) timestamp: Option<Duration>,
}

impl<'a> Check<'a> {
    pub(crate) fn new(provider: &'a Provider, now: SystemTime) -> Self {
        Self { provider, tolerance: provider.0.tolerance, now }
    }

    /// Refuses what can be refused from the headers alone. If they hold everything but the body,
    /// it returns what it has parsed, so that [`request`](Self::request) need not parse it again.
    pub(crate) fn head<'v>(&self, view: &'v View<'_>) -> Result<Option<Parsed<'v>>, VerifyError>
    where
        'a: 'v,
    {
        if self.provider.0.verifier.is_some() {
            return Ok(None);
        }
        self.any_scheme(
            view.headers(),
            |_| true,
            |index, scheme| {
                let has_signature = scheme.signature.is_in_headers();
                let has_time =
                    scheme.timestamp.as_ref().is_none_or(|(source, _)| source.is_in_headers());
                if has_signature && has_time && scheme.message_is_in_headers() {
                    return self.parse(index, scheme, view).map(Some);
                }
                if has_signature {
                    self.signatures(scheme, view)?;
                }
                if has_time {
                    self.timestamp(scheme, view)?;
                }
                Ok(None)
            },
        )
    }

    pub(crate) fn request<'k>(
        &self,
        view: &View<'_>,
        keyring: &'k Keyring,
        mut from_head: Option<Parsed<'_>>,
    ) -> Result<Match<'k>, VerifyError> {
        self.check_method(view)?;
        let has_key = |index: usize| keyring.keys.iter().any(|key| key.scheme == index);
        let found = self.any_scheme(view.headers(), has_key, |index, scheme| {
            if let Some(parsed) = from_head.take_if(|parsed| parsed.scheme == index) {
                return parsed.verify(scheme, view, keyring);
            }
            if !scheme.per_item {
                return self.parse(index, scheme, view)?.verify(scheme, view, keyring);
            }
            let mut found = Err(VerifyError::missing(&scheme.signature.name()));
            for item in self.provider.items(view).unwrap_or_default() {
                let item = view.item(item);
                found = Ok(self.parse(index, scheme, &item)?.verify(scheme, &item, keyring)?);
            }
            found
        });
        match found {
            Ok(found) => {
                self.refuse_ambiguity(self.provider.0.schemes.get(found.key.scheme), view)?;
                self.check_receiver(view).map(|()| found)
            }
            Err(error) => Err(self
                .token_mix_up(view, has_key)
                .filter(|_| depth(&error) == 0)
                .unwrap_or(error)),
        }
    }

    /// The counterpart of [`request`](Self::request) for a provider that has a verifier.
    pub(crate) async fn with_verifier(
        &self,
        verifier: &dyn DynVerifier,
        delivery: Delivery<'_>,
        secrets: &Secrets,
    ) -> Result<Proof, VerifyError> {
        let (keyring, Self { tolerance, now, .. }) = (secrets.keyring.load_full(), *self);
        let view = &View::new(delivery);
        self.check_method(view)?;
        let request = Unverified { view, secrets, texts: &keyring.secrets, tolerance, now };
        let proof = verifier.verify(request).await?;
        self.refuse_ambiguity(None, view)?;
        let body = proof.event.as_deref().unwrap_or(delivery.body);
        self.check_receiver(&View::new(Delivery { body, ..delivery }))?;
        Ok(proof)
    }

    /// A GET's event is its query, so anything else would pass unsigned.
    #[inline]
    fn check_method(&self, view: &View<'_>) -> Result<(), VerifyError> {
        match view.is_get() && !(self.provider.0.sends_get && view.body.is_empty()) {
            true => Err(VerifyError::Malformed("the provider sends no such GET")),
            false => Ok(()),
        }
    }

    #[inline]
    fn check_receiver(&self, view: &View<'_>) -> Result<(), VerifyError> {
        self.provider.0.required.iter().try_for_each(|(source, allowed)| {
            let is_ours =
                source.read(view).is_some_and(|value| allowed.iter().any(|ours| *ours == value));
            is_ours.then_some(()).ok_or_else(|| VerifyError::wrong_receiver(&source.name()))
        })
    }

    /// Refuses a request whose headers give two different ids, types or times. A signed id needs no
    /// such check, because the signature shows which one was sent.
    #[inline]
    fn refuse_ambiguity(
        &self,
        scheme: Option<&Scheme>,
        view: &View<'_>,
    ) -> Result<(), VerifyError> {
        let provider = &self.provider.0;
        let signs_id =
            scheme.iter().flat_map(|s| &s.message).any(|part| matches!(part, Part::Id(_)));
        let listed_time = scheme.iter().flat_map(|s| &s.timestamp).map(|(source, _)| source);
        let listed_time = listed_time.filter(|source| source.separator.is_some());
        let names = [&provider.event_type].into_iter().chain((!signs_id).then_some(&provider.id));
        let single = names.filter(|source| source.separator.is_none());
        match single.chain(listed_time).any(|source| source.is_ambiguous(view)) {
            true => {
                Err(VerifyError::Malformed("the headers give two different ids, types or times"))
            }
            false => Ok(()),
        }
    }

    /// Explains a request that carries a plain token, where the secret is one for signing.
    fn token_mix_up(
        &self,
        view: &View<'_>,
        has_key: impl Fn(usize) -> bool,
    ) -> Option<VerifyError> {
        let mut schemes = self.provider.0.schemes.iter().enumerate();
        let (index, scheme) = schemes.find(|(_, scheme)| scheme.algorithm == Algorithm::Token)?;
        (!has_key(index) && scheme.signature.read(view).is_some()).then_some(
            VerifyError::Malformed(
                "the request has a plain token and no signature, but a `whsec_…` secret is for \
             signing; at the provider, enter it as the \"Signing token\", not the \"Secret token\"",
            ),
        )
    }

    /// The first scheme to pass, or else the most telling failure.
    fn any_scheme<T>(
        &self,
        headers: &HeaderMap,
        is_configured: impl Fn(usize) -> bool,
        mut check: impl FnMut(usize, &'a Scheme) -> Result<T, VerifyError>,
    ) -> Result<T, VerifyError> {
        let mut failure: Option<VerifyError> = None;
        for (index, scheme) in self.provider.0.schemes.iter().enumerate() {
            if is_configured(index) && scheme.applies_to(headers) {
                match check(index, scheme) {
                    Ok(passed) => return Ok(passed),
                    Err(error) if failure.as_ref().is_none_or(|f| depth(f) < depth(&error)) => {
                        failure = Some(error);
                    }
                    Err(_) => {}
                }
            }
        }
        Err(failure.unwrap_or(VerifyError::Malformed("the request names an unknown algorithm")))
    }

    #[inline]
    fn parse<'v>(
        &self,
        index: usize,
        scheme: &'v Scheme,
        view: &'v View<'_>,
    ) -> Result<Parsed<'v>, VerifyError> {
        let signatures = self.signatures(scheme, view)?;
        let (text, timestamp) = self.timestamp(scheme, view)?;
        Ok(Parsed { scheme: index, signatures, timestamp, message: scheme.message(view, text)? })
    }

    /// The whole list, known to hold a signature with this scheme's label.
    #[inline]
    fn signatures<'v>(
        &self,
        scheme: &Scheme,
        view: &'v View<'_>,
    ) -> Result<Cow<'v, str>, VerifyError> {
        let source = &scheme.signature;
        let list = source
            .read_whole(view)
            .filter(|list| !list.is_empty())
            .ok_or_else(|| VerifyError::missing_signature(self.provider, source, view.headers()))?;
        if list.len() > LONGEST_SIGNATURE_LIST {
            return Err(VerifyError::Malformed("the signature header is longer than 64 KiB"));
        }
        if !list.starts_with(&source.prefix) && source.items(&list).next().is_none() {
            return Err(VerifyError::Malformed(
                "no signature has the label that the secret is for",
            ));
        }
        Ok(list)
    }

    /// The timestamp as it was sent, which is what is signed, and as the time since 1970.
    #[inline]
    fn timestamp<'v>(
        &self,
        scheme: &Scheme,
        view: &'v View<'_>,
    ) -> Result<(Cow<'v, str>, Option<Duration>), VerifyError> {
        let Some((source, format)) = &scheme.timestamp else {
            return Ok(Default::default());
        };
        let text = source.read(view).ok_or_else(|| match source.prefix.is_empty() {
            true => VerifyError::missing(&source.name()),
            false => VerifyError::Malformed("the signature header has no timestamp"),
        })?;
        let signed =
            format.parse(&text).ok_or(VerifyError::Malformed("the timestamp is malformed"))?;

        // If nothing separates the timestamp from the next signed value, an attacker could move
        // digits between the two. A tolerance would refuse the changed time; without one, the
        // length must.
        if self.provider.0.tolerance.is_none()
            && scheme.timestamp_runs_on()
            && format.digits().is_some_and(|digits| text.len() != digits)
        {
            return Err(VerifyError::Malformed("the timestamp has the wrong number of digits"));
        }
        if let Some(tolerance) = self.tolerance {
            let mut now = self.now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            if *format == TimeFormat::Seconds {
                now = Duration::from_secs(now.as_secs());
            }
            VerifyError::check_age(signed, now, tolerance)?;
        }
        Ok((text, Some(signed)))
    }
}

impl Parsed<'_> {
    /// Hashes the body once for each key, however many signatures are listed.
    fn verify<'k>(
        self,
        scheme: &Scheme,
        request: &View<'_>,
        keyring: &'k Keyring,
    ) -> Result<Match<'k>, VerifyError> {
        let spellings = scheme.urls.map(|spellings| spellings(request.url));
        let as_received = spellings.is_none().then_some(request.url);
        let mut message = self.message;
        for url in spellings.iter().flatten().map(String::as_str).chain(as_received) {
            scheme.complete(&mut message, request, url);
            for candidate in keyring.keys.iter().filter(|key| key.scheme == self.scheme) {
                let signatures = scheme.signature.items(&self.signatures);
                if candidate.key.verifies(&message, scheme.encoding, signatures) {
                    return Ok(Match { key: candidate, timestamp: self.timestamp });
                }
            }
        }
        Err(VerifyError::no_match_for(scheme.signs_url().then_some(request.url)))
    }
}

/// How far a request got before it failed.
fn depth(error: &VerifyError) -> u8 {
    match error {
        VerifyError::NoMatch { .. } => 2,
        VerifyError::TooOld { .. } | VerifyError::TooNew { .. } => 1,
        _ => 0,
    }
}
