//! Standard Webhooks, and the senders that vary it.

use std::sync::OnceLock;

use super::{header, json, preset};
use crate::provider::Encoding::Base64;
use crate::provider::TimeFormat::Seconds;
use crate::provider::{Algorithm, Provider, ProviderBuilder, Source};

impl Provider {
    /// [Standard Webhooks](https://www.standardwebhooks.com), with `webhook-*` or `svix-*`
    /// headers: Svix, OpenAI, Supabase, Replicate and others. Signs the id, the time and the body.
    ///
    /// A `whsec_` secret verifies `v1` signatures. A `whpk_` public key verifies `v1a` (Ed25519)
    /// and needs the feature `public-key`.
    pub fn standard() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "standard", |p| {
            standard_webhooks(p, |name| {
                header(&format!("webhook-{name}")).or(header(&format!("svix-{name}")))
            })
            .encoded_key("whsec_", Base64)
            .not_api_keys(&["whsk_", "sk-", "sk_"], "in the endpoint's settings, as `whsec_…`")
            .or(|p| {
                let signature = header("webhook-signature").or(header("svix-signature"));
                p.signature(signature.list(' ').prefix("v1a,"), Base64)
                    .algorithm(Algorithm::Ed25519)
                    .only_for_secrets("whpk_", Base64)
            })
        })
    }

    /// Polar. Signs the id, the time and the body. Both its older and its newer secrets work.
    pub fn polar() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "polar", |p| {
            standard_webhooks(p, |name| header(&format!("webhook-{name}")))
                .generated_secrets()
                .not_api_keys(&["polar_oat_", "polar_pat_"], "under Settings > Webhooks")
                .or(|p| p.encoded_key("whsec_", Base64))
        })
    }

    /// GitLab. A signing token (`whsec_…`) covers the id, the time and the body. Any other secret
    /// is taken as the older secret token, which travels in the clear and covers nothing.
    pub fn gitlab() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "gitlab", |p| {
            standard_webhooks(p, |name| header(&format!("webhook-{name}")))
                .id(header("webhook-id").or(header("idempotency-key")))
                .event_type(json("/object_kind").or(header("x-gitlab-event")))
                .body_limit(25 << 20)
                .keep_headers(&["x-gitlab-instance", "x-gitlab-event-uuid"])
                .only_for_secrets("whsec_", Base64)
                .or(|p| p.token(header("x-gitlab-token")))
        })
    }
}

fn standard_webhooks(builder: ProviderBuilder, header: fn(&str) -> Source) -> ProviderBuilder {
    builder
        .signature(header("signature").list(' ').prefix("v1,"), Base64)
        .timestamp(header("timestamp"), Seconds)
        .signs("{id}.{timestamp}.{body}")
        .id(header("id"))
        .event_type(json("/type"))
}
