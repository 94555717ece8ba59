//! A stored event as one line of JSON, for copying it to another store.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::record::{Origin, StoredEvent};
use crate::verify::EventKey;

/// The member that marks a JSON object as an export, and gives the version of its format.
const MARKER: &str = "tower_webhook_export";

impl StoredEvent {
    /// The event as JSON, with its key, id, type, tenant, lane, headers and exact body. This is
    /// what `events export` prints.
    pub fn to_export(&self) -> Value {
        let text = str::from_utf8(&self.body).ok();
        let signed_at =
            self.signed_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        json!({
            MARKER: 1,
            "key": const_hex::encode(self.key.as_bytes()),
            "endpoint": self.endpoint,
            "tenant": self.tenant,
            "provider": self.provider,
            "id": self.id,
            "business_key": self.business_key,
            "type": self.event_type,
            "follow_up": matches!(self.origin, Origin::FollowUp { .. }),
            "lane": self.lane,
            // As text, because many tools round a large JSON number.
            "order_key": self.order_key.map(|key| key.to_string()),
            "signed_at_ms": signed_at.map(|at| at.as_millis() as u64),
            "headers": self.headers,
            "body": text,
            "body_base64": text.is_none().then(|| BASE64_STANDARD.encode(&self.body)),
        })
    }

    /// Reads what [`to_export`](Self::to_export) wrote, or returns `None` if it is anything else.
    /// Store the result with [`InboxStore::insert`](super::InboxStore::insert).
    pub fn from_export(export: &Value) -> Option<Self> {
        let optional =
            |name: &str| export[name].as_str().map(|text| text.replace('\0', "\u{fffd}"));
        let body = match export["body"].as_str() {
            Some(text) => text.as_bytes().to_vec(),
            None => BASE64_STANDARD.decode(optional("body_base64")?).ok()?,
        };
        let signed_at = export["signed_at_ms"].as_u64().map(Duration::from_millis);
        (export[MARKER] == 1).then_some(Self {
            key: EventKey::from_bytes(const_hex::decode_to_array(optional("key")?).ok()?),
            former_key: None,
            endpoint: optional("endpoint")?,
            tenant: optional("tenant"),
            provider: optional("provider")?,
            id: optional("id")?,
            business_key: optional("business_key"),
            event_type: optional("type"),
            // The parent's number means nothing in another store.
            origin: match export["follow_up"].as_bool()? {
                true => Origin::FollowUp { parent: 0 },
                false => Origin::Import,
            },
            lane: super::lane::sanitize_name(&optional("lane")?),
            order_key: optional("order_key").map(|key| key.parse()).transpose().ok()?,
            signed_at: signed_at.and_then(|at| SystemTime::UNIX_EPOCH.checked_add(at)),
            headers: optional("headers")?,
            body: body.into(),
        })
    }
}
