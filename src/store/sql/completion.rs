//! The completion row, which commits with a handler's writes.

use super::{Sql, origin_columns};
use crate::inbox::StoredEvent;
use crate::inbox::store::{Completion, Lease, Origin};
use crate::store::StoreError;
use crate::verify::EventKey;

/// A follow-up in the row's JSON: its key, parent and tenant, and then its endpoint, provider, id,
/// name, lane, headers and body.
type FollowUp = ([u8; 16], Option<i64>, Option<String>, [String; 7]);

/// Fails if the lease is stale, since the number is then null. It takes no parameters, and only
/// reads the event's state, so it does not collide with renewals at any isolation level.
pub(crate) fn statement<D: Sql>(schema: &str, lease: Lease, completion: &Completion) -> String {
    let follow_up = |event: &StoredEvent| -> FollowUp {
        let (name, body) = (event.event_type.as_deref(), String::from_utf8_lossy(&event.body));
        let StoredEvent { endpoint, provider, id, lane, headers, .. } = event;
        let texts: [&str; 7] =
            [endpoint, provider, id, name.unwrap_or_default(), lane, headers, &body];
        (
            *event.key.as_bytes(),
            origin_columns(event).0,
            event.tenant.clone(),
            texts.map(Into::into),
        )
    };
    let follow_ups: Vec<FollowUp> = completion.follow_ups.iter().map(follow_up).collect();
    let follow_ups = (!follow_ups.is_empty()).then(|| serde_json::json!(follow_ups).to_string());
    // In hexadecimal, no text can be taken for SQL, or for a driver's placeholder.
    let [note, follow_ups] = [&completion.note, &follow_ups].map(|text| match text {
        Some(text) => D::text_from_hex(&const_hex::encode(text)),
        None => "NULL".to_owned(),
    });
    let (Lease { number, token }, lock) = (lease, D::KEY_SHARE);
    format!(
        "INSERT INTO {schema}.webhook_completions VALUES ((SELECT number FROM \
         {schema}.webhook_inbox_states WHERE number = {number} AND token = {token} {lock}), \
         {token}, {note}, {follow_ups})"
    )
}

pub(super) fn follow_ups(json: Option<String>) -> Result<Vec<StoredEvent>, StoreError> {
    let Some(json) = json else { return Ok(Vec::new()) };
    let event = |(key, parent, tenant, texts): FollowUp| {
        let [endpoint, provider, id, name, lane, headers, body] = texts;
        StoredEvent {
            key: EventKey::from_bytes(key),
            former_key: None,
            endpoint,
            tenant,
            provider,
            id,
            business_key: None,
            event_type: Some(name),
            origin: Origin::FollowUp { parent: parent.unwrap_or_default() },
            lane,
            order_key: None,
            signed_at: None,
            headers,
            body: body.into(),
        }
    };
    let rows: Vec<FollowUp> = serde_json::from_str(&json).map_err(StoreError::new)?;
    Ok(rows.into_iter().map(event).collect())
}
