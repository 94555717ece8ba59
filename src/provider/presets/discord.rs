use std::sync::OnceLock;

use http::StatusCode;

use super::{header, json, preset};
use crate::payload::JSON;
use crate::provider::Encoding::Hex;
use crate::provider::TimeFormat::Seconds;
use crate::provider::{Algorithm, Answer, Provider, View};

impl Provider {
    /// Discord: webhook events and interactions. Needs the feature `public-key`. Signs the time
    /// and the body, but sets no tolerance. The layer answers both kinds of ping.
    pub fn discord() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "discord", |p| {
            p.signature(header("x-signature-ed25519"), Hex)
                .timestamp(header("x-signature-timestamp"), Seconds)
                .signs("{timestamp}{body}")
                .encoded_key("", Hex)
                .id(json("/id"))
                .hash_as_id()
                .event_type(json("/event/type").or(json("/type")))
                .refuse_with_401()
                .answer(StatusCode::NO_CONTENT, JSON, "")
                .no_tolerance()
                .algorithm(Algorithm::Ed25519)
                .handshake(ping)
        })
    }
}

/// Type 1 is a ping among interactions, but an ordinary event among webhook events.
fn ping(view: &View<'_>, _: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer> {
    match &*view.json("/type")? {
        "0" => Some(Answer::new(StatusCode::NO_CONTENT, JSON, "")),
        "1" if view.raw_json("/event").is_none() => Some(Answer::json(r#"{"type":1}"#)),
        _ => None,
    }
}
