use std::sync::OnceLock;

use http::Method;

use super::{header, json, mentions, preset};
use crate::provider::Encoding::Hex;
use crate::provider::{Answer, Provider, View};

impl Provider {
    /// Meta: Facebook, Instagram, Messenger and WhatsApp. Signs the body, but no time. The layer
    /// answers the subscription's GET, given a [verify token](crate::Secrets::with_verify_token)
    /// and a route that lets a GET in: `on(MethodFilter::GET.or(MethodFilter::POST), handler)`.
    pub fn meta() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "meta", |p| {
            p.signature(header("x-hub-signature-256").prefix("sha256="), Hex)
                .event_type(json("/object"))
                .body_limit(3 << 20)
                .generated_secrets()
                .hash_as_id_if(is_unique)
                .unsigned_handshake(|view| view.method() == Method::GET, subscribe)
        })
    }
}

/// Each product nests its times and ids differently, and WhatsApp's `errors` has none.
fn is_unique(view: &View<'_>) -> bool {
    let marks = [r#""time""#, r#""timestamp""#, r#""wamid."#];
    marks.iter().any(|mark| mentions(view, mark))
}

fn subscribe(view: &View<'_>, is_verify_token: &dyn Fn(&str) -> bool) -> Option<Answer> {
    let is_genuine = view.query_field("hub.mode")? == "subscribe"
        && is_verify_token(&view.query_field("hub.verify_token")?);
    is_genuine.then_some(Answer::text(view.query_field("hub.challenge")?.into_owned()))
}
