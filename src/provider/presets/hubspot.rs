use std::sync::OnceLock;

use percent_encoding::percent_decode_str;

use super::{hash_without, header, holds_any, json, preset};
use crate::provider::Encoding::Base64;
use crate::provider::TimeFormat::Milliseconds;
use crate::provider::{Provider, Source, View};

impl Provider {
    /// HubSpot (v3). Signs the method, the URL, the body and the time. It sends batches, which
    /// need the inbox.
    pub fn hubspot() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "hubspot", |p| {
            p.signature(header("x-hubspot-signature-v3"), Base64)
                .timestamp(header("x-hubspot-request-timestamp"), Milliseconds)
                .signs("{method}{url}{body}{timestamp}")
                .batch("")
                .id(Source::computed(event_id))
                .event_type(json("/subscriptionType").or(json("/eventType")))
                .generated_secrets()
                .not_api_keys(&["pat-"], "on the app's Auth tab, as its client secret")
                .sends_get()
                .url_spellings(url_spellings)
        })
    }
}

/// HubSpot decodes these characters, and no others, before it signs.
fn url_spellings(url: &str) -> Vec<String> {
    let mut pieces = url.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let escaped = format!("%{piece}");
        match percent_decode_str(&escaped).next() {
            Some(byte) if b":/?@!$'()*,;".contains(&byte) => {
                decoded.push(char::from(byte));
                decoded.push_str(piece.get(2..).unwrap_or_default());
            }
            _ => decoded.push_str(&escaped),
        }
    }
    vec![decoded]
}

/// HubSpot's `eventId` is not unique and `attemptNumber` changes on a retry, so an event is
/// identified by all its other members. Some requests hold no id or time, and so have no identity.
fn event_id(view: &View<'_>) -> Option<String> {
    holds_any(view, &["/eventId", "/occurredAt", "/callbackId"])
        .then(|| hash_without(view, "attemptNumber"))
}
