use std::sync::OnceLock;
use std::time::Duration;

use super::{header, json, mentions, preset};
use crate::provider::Encoding::Hex;
use crate::provider::TimeFormat::Rfc3339;
use crate::provider::{Answer, Provider, View};

impl Provider {
    /// Twitch EventSub. Signs the id, the time and the body, but not the header that tells a
    /// notification from a revocation. The layer answers the challenge.
    pub fn twitch() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "twitch", |p| {
            p.signature(header("twitch-eventsub-message-signature").prefix("sha256="), Hex)
                .timestamp(header("twitch-eventsub-message-timestamp"), Rfc3339)
                .tolerance(Duration::from_secs(600))
                .signs("{id}{timestamp}{body}")
                .id(header("twitch-eventsub-message-id"))
                .event_type(
                    json("/subscription/type").or(header("twitch-eventsub-subscription-type")),
                )
                .keep_headers(&["twitch-eventsub-message-type"])
                .handshake(challenge)
        })
    }
}

/// Told by the body, since the header that names the kind of message is not signed.
fn challenge(view: &View<'_>, _: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer> {
    let challenge = mentions(view, "\"challenge\"").then(|| view.json("/challenge"))??;
    Some(Answer::text(challenge.into_owned()))
}
