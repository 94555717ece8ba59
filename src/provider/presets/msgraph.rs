use std::sync::OnceLock;

use http::Method;
use serde_json::Value;

use super::{json, preset};
use crate::payload::json::{self as scan, Document};
use crate::provider::{Answer, Draft, Proof, Provider, SignError, Unverified, Verifier};
use crate::secrets::same_token;
use crate::verify::VerifyError;

impl Provider {
    /// Microsoft Graph. The secret is the subscription's `clientState`, which each item carries in
    /// the clear; **nothing is signed**. It is removed before an item is stored or handled. The
    /// layer answers the validation request. It sends batches, which need the inbox.
    pub fn msgraph() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "msgraph", |p| {
            p.verifier(Graph)
                .batch("/value")
                // Without a version, two changes to one resource look the same.
                .hash_as_id_if(|item| item.json("/resourceData/@odata.etag").is_some())
                .event_type(json("/changeType").or(json("/lifecycleEvent")))
                .refuse_with_401()
                .unsigned_handshake(
                    |view| view.method() == Method::POST && view.has_content_type("text/plain"),
                    |view, _| Some(Answer::text(view.query_field("validationToken")?.into_owned())),
                )
        })
    }
}

struct Graph;

impl Verifier for Graph {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let items = request.raw_json("/value").and_then(scan::items).unwrap_or_default();
        let (mut position, mut kept) = (None, Vec::new());
        for item in items {
            let item = Document::scan(item.as_bytes().into()).ok_or_else(VerifyError::no_match)?;
            let sent = item.member("clientState").and_then(scan::string);
            let sent = sent.ok_or_else(|| VerifyError::missing("clientState"))?;
            let found = request.secrets().find(|(_, secret)| same_token(secret, sent.as_bytes()));
            position = Some(found.ok_or_else(VerifyError::no_match)?.0);
            let others = item
                .members()
                .filter(|(name, _)| scan::string(name).as_deref() != Some("clientState"));
            let others: Vec<String> =
                others.map(|(name, value)| format!("{name}:{value}")).collect();
            kept.push(format!("{{{}}}", others.join(",")));
        }
        let position = position.ok_or_else(|| VerifyError::missing("value"))?;
        let event = format!(r#"{{"value":[{}]}}"#, kept.join(","));
        Ok(Proof::assert_authentic().secret_position(position).event(event))
    }

    fn needs_secret(&self) -> bool {
        true
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) -> Result<(), SignError> {
        let mut body: Value = serde_json::from_slice(&draft.body).map_err(SignError::new)?;
        let items = body.get_mut("value").and_then(Value::as_array_mut);
        let items = items.ok_or(SignError::new("the body must have an array named `value`"))?;
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.insert("clientState".into(), String::from_utf8_lossy(secret).into());
        }
        (draft.body, draft.holds_secret) = (body.to_string().into(), true);
        Ok(())
    }
}
