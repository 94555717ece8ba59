use std::sync::OnceLock;
use std::time::Duration;

use memchr::memmem;

use super::{header, json, preset};
use crate::provider::Encoding::Hex;
use crate::provider::TimeFormat::Milliseconds;
use crate::provider::{Provider, Source, View};

impl Provider {
    /// Linear. Signs the body, which holds the time and the type, but not the delivery's id.
    ///
    /// The tolerance is 8 hours, because retries come up to 7 hours late and are reported to keep
    /// the first timestamp. For that long, a captured request can pass under a new id.
    pub fn linear() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "linear", |p| {
            p.signature(header("linear-signature"), Hex)
                .timestamp(Source::computed(timestamp).or(json("/webhookTimestamp")), Milliseconds)
                .tolerance(Duration::from_secs(8 * 3600))
                .id(header("linear-delivery"))
                .event_type(json("/type").or(header("linear-event")))
                .body_limit(5 << 20)
                .generated_secrets()
                .not_api_keys(
                    &["lin_api_", "lin_oauth_"],
                    "on the webhook's page under Settings > API",
                )
        })
    }
}

/// Reads Linear's timestamp without a scan of the JSON, which would cost more than the HMAC.
/// Gives up if the key occurs twice, since one may then be nested.
fn timestamp(view: &View<'_>) -> Option<String> {
    const KEY: &[u8] = br#""webhookTimestamp""#;
    let body = view.body;
    let mut places = memmem::find_iter(body, KEY);
    let (Some(place), None) = (places.next(), places.next()) else {
        return None;
    };
    let value = body[place + KEY.len()..].strip_prefix(b":")?;
    let digits = value.iter().take_while(|byte| byte.is_ascii_digit());
    Some(digits.copied().map(char::from).collect()).filter(|digits: &String| !digits.is_empty())
}
