use std::sync::OnceLock;

use super::{header, json, mentions, preset};
use crate::provider::Encoding::Hex;
use crate::provider::TimeFormat::Seconds;
use crate::provider::{Answer, Provider, View};

impl Provider {
    /// Zoom. Signs the time and the body, but sets no tolerance. The layer answers
    /// `endpoint.url_validation`.
    pub fn zoom() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "zoom", |p| {
            p.signature(header("x-zm-signature").prefix("v0="), Hex)
                .timestamp(header("x-zm-request-timestamp"), Seconds)
                .signs("v0:{timestamp}:{body}")
                .hash_as_id()
                .event_type(json("/event"))
                .generated_secrets()
                .no_tolerance()
                .handshake(url_validation)
        })
    }
}

fn url_validation(view: &View<'_>, sign: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer> {
    if !mentions(view, "url_validation") || view.json("/event")? != "endpoint.url_validation" {
        return None;
    }
    let token = view.json("/payload/plainToken").unwrap_or_default();
    let signed = const_hex::encode(sign(token.as_bytes())?);
    Some(Answer::json(
        serde_json::json!({ "plainToken": token, "encryptedToken": signed }).to_string(),
    ))
}
