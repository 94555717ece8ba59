//! Work that a handler leaves to be done once its own has committed.

use serde_core::Serialize;

use super::record::Origin;
use super::{StoredEvent, lane};
use crate::text::storable;
use crate::verify::{EventKey, VerifiedWebhook};

/// An attempt's follow-ups are committed in one statement, so their size and number are limited.
const MOST_BYTES: usize = 8 << 20;
const MOST_FOLLOW_UPS: usize = 1000;
const LONGEST_NAME: usize = 100;

/// Why [`Attempt::follow_up`](super::Attempt::follow_up) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FollowUpError {
    /// The payload cannot be written as JSON.
    #[error("the follow-up's payload cannot be written as JSON")]
    Payload(#[source] serde_json::Error),
    /// The name is empty, longer than 100 bytes, or holds a control character.
    #[error("a follow-up's name must have 1 to 100 bytes, and no control character")]
    Name,
    /// One attempt may leave 1,000 follow-ups, of 8 MiB together.
    #[error("one attempt may leave at most 1,000 follow-ups, of 8 MiB together")]
    TooMany,
    /// The handler has returned, or has already asked for its completion's SQL.
    #[error("it is too late for a follow-up: the attempt is over, or `completion_sql` was called")]
    TooLate,
}

/// The event that a follow-up comes from.
pub(super) struct Parent<'a> {
    pub(super) endpoint: &'a str,
    pub(super) number: i64,
    pub(super) webhook: &'a VerifiedWebhook,
}

pub(super) fn to_json(payload: &impl Serialize) -> Result<Vec<u8>, FollowUpError> {
    serde_json::to_vec(payload).map_err(FollowUpError::Payload)
}

impl Parent<'_> {
    /// The key comes from the parent's, so a replay of the parent makes the same follow-ups again.
    pub(super) fn follow_up(
        &self,
        name: &str,
        json: Vec<u8>,
        earlier: &[StoredEvent],
    ) -> Result<StoredEvent, FollowUpError> {
        if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains(char::is_control) {
            return Err(FollowUpError::Name);
        }
        let bytes = json.len() + earlier.iter().map(|event| event.body.len()).sum::<usize>();
        if bytes > MOST_BYTES || earlier.len() >= MOST_FOLLOW_UPS {
            return Err(FollowUpError::TooMany);
        }

        let Self { endpoint, number, webhook } = *self;
        let namesakes = earlier.iter().filter(|event| event.event_type.as_deref() == Some(name));
        let position = (namesakes.count() + 1).to_string();
        // The parent's headers may carry a trace. The body is JSON, whatever the parent's was.
        let headers = webhook.headers().keys().filter(|name| *name != http::header::CONTENT_TYPE);
        let tenant = webhook.tenant();
        Ok(StoredEvent {
            key: EventKey::of(&[Some(&webhook.idempotency_key()), Some(name), Some(&position)]),
            former_key: None,
            endpoint: endpoint.to_owned(),
            tenant: tenant.map(str::to_owned),
            provider: webhook.provider().to_owned(),
            id: format!("{}/{name}/{position}", storable(webhook.id(), 1000)),
            business_key: None,
            event_type: Some(name.to_owned()),
            origin: Origin::FollowUp { parent: number },
            lane: lane::sanitize_name(
                &(lane::format_follow_up_group(name) + tenant.unwrap_or_default()),
            ),
            order_key: None,
            signed_at: None,
            headers: webhook.packed_headers().only(headers.collect::<Vec<_>>().into_iter()),
            body: json.into(),
        })
    }
}
