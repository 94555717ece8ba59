//! From a verified request to stored events, and back.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::intake::IntakeOptions;
use super::lane;
use crate::layer::{EventTypes, Rejection};
use crate::payload::PackedHeaders;
use crate::provider::IdScope;
use crate::text::storable;
use crate::verify::{EventKey, ParseError, VerifiedWebhook};

pub(super) const TRACEPARENT: &str = "traceparent";

const BATCH_LIMIT: usize = 10_000;
const ITEM_HEADER_BYTES: usize = 1024;

/// The type is indexed, and databases bound the size of an index entry.
const LONGEST_TYPE: usize = 256;

/// The part of an event that is written once. Its text holds no NUL.
#[derive(Clone, PartialEq, Eq)]
pub struct StoredEvent {
    /// Unique in the store.
    pub key: EventKey,
    /// The key that format 1 gave this event, if that is another. An event that is stored under it,
    /// with the same body or a pruned one, makes this one a repeat. Stores do not keep it.
    pub former_key: Option<EventKey>,
    /// The endpoint, which is the name given to `Inbox::new`.
    pub endpoint: String,
    /// The tenant, if the layer has tenants.
    pub tenant: Option<String>,
    /// The provider's name.
    pub provider: String,
    /// The provider's id for the event.
    pub id: String,
    /// The user's own key, where it replaced `id` in `key`.
    pub business_key: Option<String>,
    /// The event's type, cut to 256 bytes.
    pub event_type: Option<String>,
    /// How the event came to be stored.
    pub origin: Origin,
    /// The name of the event's lane, which has at most 400 bytes.
    pub lane: String,
    /// Events that share this never run at once.
    pub order_key: Option<i64>,
    /// When the provider signed it. Stores keep milliseconds.
    pub signed_at: Option<SystemTime>,
    /// The allowed headers, a `name: value` line for each.
    pub headers: String,
    /// The body, byte for byte.
    pub body: Bytes,
}

/// How an event came to be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The provider delivered it, and it was verified.
    Delivery,
    /// The application fetched it.
    Import,
    /// A handler left it as a follow-up.
    FollowUp {
        /// The number of that handler's event.
        parent: i64,
    },
}

impl IntakeOptions {
    /// The events in a request: itself, or the wanted items of its batch.
    pub(super) fn events(
        &self,
        webhook: &VerifiedWebhook,
        types: Option<&EventTypes>,
        own_headers: &str,
    ) -> Result<Vec<StoredEvent>, Rejection> {
        let provider = webhook.description().ok_or_else(Rejection::missing_layer)?;
        let view = webhook.view();
        if !webhook.is_well_formed(&view) {
            return Err(ParseError::NotJson.into());
        }
        let kept = provider.0.kept_headers.iter().chain(&self.headers);
        let kept = kept.filter(|name| own_headers.is_empty() || *name != TRACEPARENT);
        let mut headers = webhook.packed_headers().only(kept);
        headers.insert_str(0, own_headers);

        let Some(items) = provider.items(&view) else {
            webhook.identify(&view);
            return Ok(vec![self.event(webhook, headers)]);
        };
        if items.len() > BATCH_LIMIT {
            return Err(Rejection::TooManyEvents { limit: BATCH_LIMIT });
        }
        // Each event in the batch stores its own copy of the headers. Cap them, or large unsigned
        // headers would be multiplied by the size of the batch.
        let mut room = ITEM_HEADER_BYTES;
        let fits = |line: &&str| room.checked_sub(line.len()).map(|left| room = left).is_some();
        let headers: String = headers.split_inclusive('\n').filter(fits).collect();
        let events = items
            .into_iter()
            .map(|item| webhook.item(provider, item))
            .filter(|item| types.is_none_or(|types| types.allow(item.event_type())))
            .map(|item| self.event(&item, headers.clone()));
        Ok(events.collect())
    }

    pub(super) fn event(&self, webhook: &VerifiedWebhook, headers: String) -> StoredEvent {
        let business_key = self.key.as_ref().and_then(|key| key.of(webhook));
        let order_key = self.order_key.as_ref().and_then(|key| key.of(webhook));
        let own_lane = self.lane.as_ref().and_then(|lane| lane.of(webhook));
        StoredEvent {
            key: webhook.key_for(&self.endpoint, business_key.as_deref()),
            former_key: webhook.former_key(&self.endpoint, business_key.as_deref()),
            endpoint: self.endpoint.to_string(),
            tenant: webhook.tenant().map(|tenant| storable(tenant, usize::MAX)),
            provider: webhook.provider().to_owned(),
            id: storable(webhook.id(), usize::MAX),
            business_key: business_key.map(|key| storable(&key, usize::MAX)),
            event_type: webhook.event_type().map(|name| storable(name, LONGEST_TYPE)),
            origin: Origin::Delivery,
            lane: lane::sanitize_name(own_lane.as_deref().or(webhook.tenant()).unwrap_or_default()),
            order_key: order_key.map(|key| {
                EventKey::of(&[Some(&self.endpoint), webhook.tenant(), Some(&key)]).short()
            }),
            signed_at: webhook.timestamp(),
            headers,
            body: webhook.body().clone(),
        }
    }
}

impl StoredEvent {
    pub(super) fn into_webhook(self) -> VerifiedWebhook {
        let (headers, tenant) =
            (PackedHeaders::from_lines(self.headers.into()), self.tenant.map(Arc::from));
        let mut webhook =
            VerifiedWebhook::trusted(self.provider, headers, self.body, tenant, self.signed_at);
        webhook.set_key(self.key);
        webhook.with_identity(self.id, IdScope::None, self.event_type)
    }
}

impl fmt::Debug for StoredEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredEvent")
            .field("key", &self.key)
            .field("endpoint", &self.endpoint)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
