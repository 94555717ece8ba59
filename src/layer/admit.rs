//! Decides what becomes of a request, cheapest check first.

use std::pin::pin;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use http_body::Body;
use tracing::Span;

use super::report;
use super::{Config, EventTypes, Keys, Outcome, Rejection, url};
use crate::error::BoxError;
use crate::payload::{Delivery, View};
use crate::provider::{Answer, DynVerifier, Provider, UnsignedHandshake};
use crate::runtime::{STORE_DEADLINE, offload, within};
use crate::secrets::{Secrets, Tenant, UnverifiedRequest};
use crate::verify::{Arrival, Check, Parsed, VerifiedWebhook, VerifyError};

/// A handshake with no signature is tiny, and anyone can send one.
const UNSIGNED_HANDSHAKE_LIMIT: usize = 4 << 10;

/// What senders put in `Content-Encoding` for a body that is not compressed.
const PLAIN_CODINGS: [&str; 8] =
    ["", "identity", "none", "utf-8", "utf8", "us-ascii", "8bit", "binary"];

pub(super) enum Admitted {
    Event(VerifiedWebhook),
    Answered(Outcome, Answer),
}

impl Config {
    pub(super) async fn admit<B>(
        self: &Arc<Self>,
        head: &Parts,
        body: B,
        span: &Span,
    ) -> Result<Admitted, Rejection>
    where
        B: Body<Error: Into<BoxError>>,
    {
        if let Some((applies, handshake)) = self.provider.0.unsigned_handshake
            && applies(&View::new(Delivery {
                method: &head.method,
                url: "",
                headers: &head.headers,
                body: &[],
            }))
        {
            return Box::pin(self.unsigned_handshake(handshake, head, body)).await;
        }
        self.check_envelope(head, body.size_hint().lower())?;
        let now = (self.clock)();
        let head_view = View::head(&head.headers);
        let parsed = self
            .check(&self.provider, now)
            .head(&head_view)
            .map_err(|error| self.unverified(error))?;
        let tenant = match self.keys {
            Keys::Fixed(_) => None,
            Keys::PerTenant(_) => Box::pin(self.find_tenant(head)).await?,
        };
        let (body, share) = self.reader.read(pin!(body), self.reader.limit).await?;

        let url = if self.provider.0.needs_url || head.method == Method::GET {
            self.url(head)
        } else {
            String::new()
        };
        // A tenant's provider may have settings of its own.
        if let Some(verifier) = &self.secrets(tenant.as_ref())?.provider().0.verifier {
            let request =
                Delivery { method: &head.method, url: &url, headers: &head.headers, body: &body };
            let verdict =
                self.run_verifier(&**verifier, request, &body, tenant.as_ref(), now, span);
            return Box::pin(async {
                let _share = match share {
                    Some(share) => Some(share.wait_to_verify().await.ok_or(Rejection::BufferFull)?),
                    None => None,
                };
                verdict.await
            })
            .await;
        }
        let Some(share) = share else {
            let request =
                Delivery { method: &head.method, url: &url, headers: &head.headers, body: &body };
            return self.check_signature(request, &body, parsed, tenant.as_ref(), now, span);
        };
        let (config, span) = (Arc::clone(self), span.clone());
        let (method, headers) = (head.method.clone(), head.headers.clone());
        let share = Box::pin(share.wait_to_verify()).await.ok_or(Rejection::BufferFull)?;
        Box::pin(offload(body.len(), move || {
            let _share = share;
            let request = Delivery { method: &method, url: &url, headers: &headers, body: &body };
            config.check_signature(request, &body, None, tenant.as_ref(), now, &span)
        }))
        .await
    }

    fn check_envelope(&self, head: &Parts, least_length: u64) -> Result<(), Rejection> {
        let provider = &self.provider.0;
        let headers = &head.headers;
        if head.method == Method::POST {
            if !self.content_types.iter().any(|sent| View::head(headers).has_content_type(sent)) {
                let expected = self.content_types.join(" or ");
                return Err(Rejection::ContentType { expected });
            }
        } else if !(provider.sends_get && head.method == Method::GET) {
            let allowed = if provider.sends_get { "GET, POST" } else { "POST" };
            return Err(Rejection::Method { allowed });
        }

        let lines = headers.get_all(CONTENT_ENCODING).iter();
        let mut codings = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
        let is_plain = |coding: &[u8]| {
            PLAIN_CODINGS
                .iter()
                .any(|plain| coding.trim_ascii().eq_ignore_ascii_case(plain.as_bytes()))
        };
        if !codings.all(is_plain) {
            return Err(Rejection::ContentEncoding);
        }
        let limit = self.reader.limit;
        if least_length.max(declared_length(headers).unwrap_or_default()) > limit as u64 {
            return Err(Rejection::TooLarge { limit });
        }
        Ok(())
    }

    /// Checks the signature of a provider that is described by schemes.
    fn check_signature(
        &self,
        request: Delivery<'_>,
        body: &Bytes,
        parsed: Option<Parsed<'_>>,
        tenant: Option<&Tenant>,
        now: SystemTime,
        span: &Span,
    ) -> Result<Admitted, Rejection> {
        let view = View::new(request);
        let secrets = self.secrets(tenant)?;
        let keyring = secrets.keyring.load();
        let found = self
            .check(secrets.provider(), now)
            .request(&view, &keyring, parsed)
            .map_err(|error| self.unverified(error))?;

        if let Some(handshake) = self.provider.0.handshake
            && let Some(answer) = handshake(&view, &|text| found.key.key.sign(&[text.into()]))
        {
            return Ok(Admitted::Answered(Outcome::Handshake, answer));
        }

        let webhook = VerifiedWebhook::arrived(Arrival {
            timestamp: found.timestamp,
            secret_position: Some(found.key.position),
            ..self.arrival(request, body, tenant)
        });
        Ok(self.filter(webhook, span))
    }

    /// Like [`check_signature`](Self::check_signature), for a provider that has a verifier.
    async fn run_verifier(
        &self,
        verifier: &dyn DynVerifier,
        request: Delivery<'_>,
        body: &Bytes,
        tenant: Option<&Tenant>,
        now: SystemTime,
        span: &Span,
    ) -> Result<Admitted, Rejection> {
        let secrets = self.secrets(tenant)?;
        let check = self.check(secrets.provider(), now);
        let late = || {
            Err(VerifyError::unavailable(format!("the verifier took more than {STORE_DEADLINE:?}")))
        };
        let proof = within(STORE_DEADLINE, check.with_verifier(verifier, request, secrets)).await;
        let proof = proof.unwrap_or_else(late).map_err(|error| self.unverified(error))?;

        // The cache keeps a replayed handshake from causing a request each time.
        #[cfg(feature = "fetch")]
        if let Some(url) = &proof.visit {
            match secrets.key_cache().get(url, None, |_| Some(()), |()| true).await {
                Ok(_) => {}
                Err(VerifyError::UnknownKey) => {
                    tracing::warn!("the provider refused to confirm the subscription")
                }
                Err(error) => return Err(self.unverified(error)),
            }
        }
        if let Some(answer) = proof.answer {
            return Ok(Admitted::Answered(Outcome::Handshake, answer));
        }
        let webhook = VerifiedWebhook::arrived(Arrival {
            proof: Some(&proof),
            ..self.arrival(request, body, tenant)
        });
        Ok(self.filter(webhook, span))
    }

    /// An arrival without the findings of the check, which the caller adds.
    #[inline]
    fn arrival<'a>(
        &'a self,
        request: Delivery<'a>,
        body: &Bytes,
        tenant: Option<&Tenant>,
    ) -> Arrival<'a> {
        Arrival {
            provider: &self.provider,
            request,
            body: body.clone(),
            tenant: tenant.map(|tenant| Arc::clone(&tenant.id)),
            timestamp: None,
            secret_position: None,
            proof: None,
        }
    }

    /// Names the event in the span, and applies `event_types`.
    #[inline]
    fn filter(&self, webhook: VerifiedWebhook, span: &Span) -> Admitted {
        if span.is_disabled() && self.event_types.is_none() {
            return Admitted::Event(webhook);
        }
        let view = webhook.view();
        webhook.identify(&view);
        report::describe(span, &webhook);
        if self.event_types.is_some()
            && webhook.event_type().is_none()
            && self.provider.0.batch.is_none()
        {
            tracing::warn!(parent: span, "the event's type cannot be read, so `event_types` lets it through");
        }
        if self
            .event_types
            .as_ref()
            .is_some_and(|types| !wanted(types, &self.provider, &webhook, &view))
        {
            return Admitted::Answered(Outcome::Ignored, Outcome::Ignored.answer(&webhook));
        }
        Admitted::Event(webhook)
    }

    async fn unsigned_handshake<B>(
        &self,
        handshake: UnsignedHandshake,
        head: &Parts,
        body: B,
    ) -> Result<Admitted, Rejection>
    where
        B: Body<Error: Into<BoxError>>,
    {
        let refusal =
            || match self.check(&self.provider, (self.clock)()).head(&View::head(&head.headers)) {
                Err(error) if head.method != Method::GET => self.unverified(error),
                _ => Rejection::VerifyToken,
            };
        let tenant = self.find_tenant(head).await.map_err(|rejection| match rejection {
            Rejection::Unverified { .. } => refusal(),
            other => other,
        })?;
        let (body, _) =
            self.reader.read(pin!(body), UNSIGNED_HANDSHAKE_LIMIT).await.map_err(|_| refusal())?;
        let url = self.url(head);
        let view = View::new(Delivery {
            method: &head.method,
            url: &url,
            headers: &head.headers,
            body: &body,
        });
        let secrets = self.secrets(tenant.as_ref())?;
        let answer = handshake(&view, &|token| secrets.is_verify_token(token));
        answer.map(|answer| Admitted::Answered(Outcome::Handshake, answer)).ok_or_else(refusal)
    }

    /// `None` if the layer has no tenants.
    async fn find_tenant(&self, head: &Parts) -> Result<Option<Tenant>, Rejection> {
        let Keys::PerTenant(lookup) = &self.keys else {
            return Ok(None);
        };
        let request = UnverifiedRequest::new(url::original_uri(head).clone(), &head.headers);
        let failed = |error: BoxError| Rejection::Lookup(error.into());
        let found = within(STORE_DEADLINE, lookup(request)).await;
        let found = found.unwrap_or_else(|| Err("it took too long".into())).map_err(failed)?;
        let tenant = found.ok_or_else(|| self.unverified(VerifyError::UnknownTenant))?;
        if !tenant.secrets.provider().is(&self.provider) {
            return Err(failed(
                "the tenant's secrets are for another provider than the layer".into(),
            ));
        }
        Ok(Some(tenant))
    }

    fn secrets<'a>(&'a self, tenant: Option<&'a Tenant>) -> Result<&'a Secrets, Rejection> {
        match (&self.keys, tenant) {
            (Keys::Fixed(secrets), _) | (_, Some(Tenant { secrets, .. })) => Ok(secrets),
            (Keys::PerTenant(_), None) => Err(self.unverified(VerifyError::UnknownTenant)),
        }
    }

    fn check<'a>(&self, provider: &'a Provider, now: SystemTime) -> Check<'a> {
        Check { provider, tolerance: self.tolerance, now }
    }

    fn url(&self, head: &Parts) -> String {
        url::absolute(head, self.public_url.as_deref())
    }

    fn unverified(&self, error: VerifyError) -> Rejection {
        let status = match error {
            VerifyError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => self.provider.0.refusal,
        };
        Rejection::Unverified { error, status }
    }
}

/// A batch is wanted if any of its events is.
fn wanted(
    types: &EventTypes,
    provider: &Provider,
    webhook: &VerifiedWebhook,
    view: &View<'_>,
) -> bool {
    match provider.items(view) {
        Some(items) => {
            items.iter().any(|item| types.allow(provider.event_type(&view.item(item)).as_deref()))
        }
        None => types.allow(webhook.event_type()),
    }
}

fn declared_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
