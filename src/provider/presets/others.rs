//! Code hosts, mail, chat and other services.

use std::sync::OnceLock;
use std::time::Duration;

use http::{Method, StatusCode};

use super::{empty_events, form, hash_without, header, holds_any, json, mentions, preset};
use crate::payload::{FORM, JSON};
use crate::provider::Encoding::{Base64, Hex};
use crate::provider::TimeFormat::{Milliseconds, Rfc3339, Seconds};
use crate::provider::{Algorithm, Answer, Hash, Provider, Source, View};

impl Provider {
    /// Bitbucket Cloud and Data Center. Signs the body only: not the id, the type or a time.
    pub fn bitbucket() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "bitbucket", |p| {
            p.signature(header("x-hub-signature").prefix("sha256="), Hex)
                .id(header("x-request-uuid").or(header("x-request-id")))
                .event_type(header("x-event-key"))
                .keep_headers(&["x-hook-uuid", "x-attempt-number"])
        })
    }

    /// Docusign Connect, with HMAC keys. Signs the body, but no time.
    pub fn docusign() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "docusign", |p| {
            p.signature(
                Source::computed(docusign_signatures)
                    .or(header("x-docusign-signature-1"))
                    .list(','),
                Base64,
            )
            .id(Source::computed(|view| {
                holds_any(view, &["/generatedDateTime"]).then(|| hash_without(view, "retryCount"))
            }))
            .hash_as_id_if(|view| mentions(view, "<TimeGenerated>"))
            .event_type(json("/event"))
            .content_types(&[JSON, "application/xml", "text/xml"])
            .generated_secrets()
        })
    }

    /// Dropbox. The secret is the app secret. Signs the body, but no time. A body only lists the
    /// accounts that have changes, so every delivery counts as new. The layer answers the
    /// challenge, given a route that lets a GET in.
    pub fn dropbox() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "dropbox", |p| {
            p.signature(header("x-dropbox-signature"), Hex).no_id().unsigned_handshake(
                |view| view.method() == Method::GET,
                |view, _| Some(Answer::text(view.query_field("challenge")?.into_owned())),
            )
        })
    }

    /// Gitea and Forgejo. Signs the JSON only: not the id, the type or a time. It never retries
    /// by itself.
    pub fn gitea() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "gitea", |p| {
            p.signature(header("x-gitea-signature"), Hex)
                .id(header("x-gitea-delivery"))
                .event_type(header("x-gitea-event"))
                .forms()
                .body_limit(25 << 20)
                .keep_headers(&["x-gitea-event-type"])
                .sends_get()
                // The JSON is what is signed, also where a form or a query carries it.
                .signs_with("{computed}", |view| {
                    view.json_bytes().ok_or("the form has no `payload` field")
                })
        })
    }

    /// GitHub. Signs the body only: not the delivery's id, the event's type or a time. It never
    /// retries by itself. Several apps may get one delivery id, so the installation tells them
    /// apart.
    pub fn github() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "github", |p| {
            p.signature(header("x-hub-signature-256").prefix("sha256="), Hex)
                .id(header("x-github-delivery"))
                .id_scope(json("/installation/id"))
                .event_type(header("x-github-event"))
                .forms()
                .body_limit(25 << 20)
                .keep_headers(&[
                    "x-github-hook-id",
                    "x-github-hook-installation-target-id",
                    "x-github-hook-installation-target-type",
                ])
        })
    }

    /// Intercom. The secret is the app's client secret. Signs the body, with HMAC-SHA1, but no
    /// time.
    pub fn intercom() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "intercom", |p| {
            p.signature(header("x-hub-signature").prefix("sha1="), Hex)
                .hash(Hash::Sha1)
                .id(json("/id"))
                .event_type(json("/topic"))
                .generated_secrets()
        })
    }

    /// LINE. The secret is the channel secret. Signs the body, but no time. The layer answers the
    /// console's test. It sends batches, which need the inbox.
    pub fn line() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "line", |p| {
            p.signature(header("x-line-signature"), Base64)
                .batch("/events")
                .id(json("/webhookEventId"))
                .event_type(json("/type"))
                .handshake(empty_events)
                .generated_secrets()
        })
    }

    /// Mailgun. Signs a time and a token, and **not the event**: whoever has seen one request can
    /// attach its signature to any event. The token is the id, so dedup refuses its second use.
    pub fn mailgun() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "mailgun", |p| {
            p.signature(json("/signature/signature").or(form("signature")), Hex)
                .timestamp(json("/signature/timestamp").or(form("timestamp")), Seconds)
                .id(json("/signature/token").or(form("token")))
                .event_type(json("/event-data/event").or(form("event")))
                .forms()
                .generated_secrets()
                .no_tolerance()
                .signs("{timestamp}{id}")
                .danger_unsigned_body()
                .or(|p| p.signature(json("/signature/parent-signature"), Hex))
        })
    }

    /// Mux. Signs the time and the body.
    pub fn mux() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "mux", |p| {
            p.signature(header("mux-signature").list(',').prefix("v1="), Hex)
                .timestamp(header("mux-signature").list(',').prefix("t="), Seconds)
                .signs("{timestamp}.{body}")
                .id(json("/id"))
                .event_type(json("/type"))
                .generated_secrets()
        })
    }

    /// Notion. Signs the body, but no time. The secret is the `verification_token` in Notion's
    /// first request, which nothing can vouch for: read it from a route without this layer. If that
    /// request comes again, the layer answers it and keeps it from handlers.
    pub fn notion() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "notion", |p| {
            p.signature(header("x-notion-signature").prefix("sha256="), Hex)
                .id(json("/id"))
                .event_type(json("/type"))
                .generated_secrets()
                .handshake(|view, _| {
                    let token = mentions(view, "verification_token")
                        .then(|| view.json("/verification_token"));
                    token?.map(|_| Answer::text(""))
                })
        })
    }

    /// PagerDuty (v3). Signs the body, but no time.
    pub fn pagerduty() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "pagerduty", |p| {
            p.signature(header("x-pagerduty-signature").list(',').prefix("v1="), Hex)
                .id(json("/event/id"))
                .event_type(json("/event/event_type"))
                .generated_secrets()
        })
    }

    /// Postmark. The secret is the `user:password` of HTTP Basic, and **nothing is signed**.
    pub fn postmark() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "postmark", |p| {
            p.basic_credentials()
                .hash_as_id()
                .event_type(json("/RecordType"))
                // An inbound mail may have 35 MB of attachments, in base64.
                .body_limit(50 << 20)
                .refuse_with_401()
        })
    }

    /// SendGrid's Event Webhook. Needs the feature `public-key`. Signs the time and the body, but
    /// sets no tolerance. It sends batches, which need the inbox.
    pub fn sendgrid() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "sendgrid", |p| {
            p.signature(header("x-twilio-email-event-webhook-signature"), Base64)
                .timestamp(header("x-twilio-email-event-webhook-timestamp"), Seconds)
                .signs("{timestamp}{body}")
                .encoded_key("", Base64)
                .batch("")
                .id(json("/sg_event_id"))
                .hash_as_id()
                .event_type(json("/event"))
                .not_api_keys(
                    &["SG."],
                    "under Mail Settings > Event Webhooks, as the verification key",
                )
                .no_tolerance()
                .algorithm(Algorithm::EcdsaP256)
        })
    }

    /// Sentry's integration platform. Signs the body only: not the resource's name or a time. Its
    /// events have no id and no time of their own, so every delivery counts as new.
    pub fn sentry() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "sentry", |p| {
            p.signature(header("sentry-hook-signature").or(header("sentry-app-signature")), Hex)
                .no_id()
                .event_type(header("sentry-hook-resource"))
                .generated_secrets()
                .keep_headers(&["sentry-hook-timestamp"])
        })
    }

    /// Telegram's Bot API. The secret is the webhook's `secret_token`, and **nothing is signed**.
    pub fn telegram() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "telegram", |p| {
            p.token(header("x-telegram-bot-api-secret-token"))
                .id(json("/update_id"))
                // Telegram would read a JSON answer as a call of its API.
                .answer(StatusCode::OK, "text/plain", "")
                .refuse_with_401()
        })
    }

    /// Typeform. Signs the body, but no time.
    pub fn typeform() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "typeform", |p| {
            p.signature(header("typeform-signature").prefix("sha256="), Base64)
                .id(json("/event_id"))
                .event_type(json("/event_type"))
        })
    }

    /// Vercel. Signs the body, with HMAC-SHA1, but no time.
    pub fn vercel() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "vercel", |p| {
            p.signature(header("x-vercel-signature"), Hex)
                .hash(Hash::Sha1)
                .id(json("/id"))
                .event_type(json("/type"))
                .generated_secrets()
        })
    }

    /// WorkOS. Signs the time and the body. The tolerance is 3 minutes, as in its SDK.
    pub fn workos() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "workos", |p| {
            p.signature(header("workos-signature").list(',').prefix("v1="), Hex)
                .timestamp(header("workos-signature").list(',').prefix("t="), Milliseconds)
                .tolerance(Duration::from_secs(180))
                .signs("{timestamp}.{body}")
                .id(json("/id"))
                .event_type(json("/event"))
                .generated_secrets()
        })
    }

    /// Zendesk, set to POST. Signs the time and the body, but not the id, and sets no tolerance.
    pub fn zendesk() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "zendesk", |p| {
            p.signature(header("x-zendesk-webhook-signature"), Base64)
                .timestamp(header("x-zendesk-webhook-signature-timestamp"), Rfc3339)
                .no_tolerance()
                .signs("{timestamp}{body}")
                .id(header("x-zendesk-webhook-invocation-id"))
                .event_type(json("/type"))
                .content_types(&[JSON, FORM, "application/xml", "text/xml"])
                .generated_secrets()
        })
    }
}

/// Docusign sends a numbered header for each key.
fn docusign_signatures(view: &View<'_>) -> Option<String> {
    let all = (1..=100).map_while(|n| view.header(&format!("x-docusign-signature-{n}")));
    Some(all.collect::<Vec<_>>().join(",")).filter(|list| !list.is_empty())
}
