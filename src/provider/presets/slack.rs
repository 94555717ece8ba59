use std::sync::OnceLock;

use http::Method;

use super::{form, header, holds_any, json, mentions, preset};
use crate::payload::FORM;
use crate::provider::Encoding::Hex;
use crate::provider::TimeFormat::Seconds;
use crate::provider::{Answer, Provider, View};

impl Provider {
    /// Slack: events, slash commands and interactions. Signs the time and the body. The layer
    /// answers `url_verification` and `ssl_check`. Several apps may get one event id, so the app's
    /// id tells them apart.
    pub fn slack() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "slack", |p| {
            p.signature(header("x-slack-signature").prefix("v0="), Hex)
                .timestamp(header("x-slack-request-timestamp"), Seconds)
                .signs("v0:{timestamp}:{body}")
                .id(json("/event_id"))
                .event_type(json("/event/type").or(json("/type")).or(form("command")))
                .forms()
                .generated_secrets()
                .not_api_keys(
                    &["xoxb-", "xoxp-", "xoxe", "xapp-"],
                    "under the app's Basic Information > App Credentials",
                )
                .keep_headers(&["x-slack-retry-num", "x-slack-retry-reason"])
                // Slack would show the acknowledgement to whoever typed the command.
                .form_answer(Answer::text(""))
                .id_scope(json("/api_app_id"))
                .hash_as_id_if(is_unique)
                .handshake(handshake)
                .unsigned_handshake(is_unsigned_form, |view, _| ssl_check(view))
        })
    }
}

/// `block_suggestion` and `view_closed` have none of these.
fn is_unique(view: &View<'_>) -> bool {
    view.form_field("trigger_id").is_some()
        || holds_any(view, &["/trigger_id", "/action_ts", "/event_time", "/minute_rate_limited"])
}

fn handshake(view: &View<'_>, _: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer> {
    if let Some(answer) = ssl_check(view) {
        return Some(answer);
    }
    if !mentions(view, "url_verification") || view.json("/type")? != "url_verification" {
        return None;
    }
    let challenge = view.json("/challenge").unwrap_or_default();
    Some(Answer::json(serde_json::json!({ "challenge": challenge }).to_string()))
}

fn is_unsigned_form(view: &View<'_>) -> bool {
    view.method() == Method::POST
        && !view.headers().contains_key("x-slack-signature")
        && view.has_content_type(FORM)
}

fn ssl_check(view: &View<'_>) -> Option<Answer> {
    let asked =
        view.is_form() && mentions(view, "ssl_check") && view.form_field("ssl_check")? == "1";
    asked.then(|| Answer::text(""))
}
