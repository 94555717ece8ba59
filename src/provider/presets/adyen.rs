use std::borrow::Cow;
use std::sync::OnceLock;

use http::StatusCode;

use super::{header, holds_any, json, preset};
use crate::provider::Encoding::{Base64, Hex};
use crate::provider::{Batch, Provider, Source, View};

impl Provider {
    /// Adyen. In payment webhooks it signs eight fields of each item (the references, the account,
    /// the amount, `eventCode` and `success`) and **nothing else**; the inbox hands each
    /// `NotificationRequestItem` to the handler. Platform webhooks are signed whole. Neither has a
    /// signed time.
    ///
    /// Adyen advises using the latest of several items with one reference. This preset keeps the
    /// first, because `eventDate` and the other fields that differ are unsigned: if they made an
    /// event new, anyone who had seen one request could have its payment booked again. If your
    /// handler is idempotent and needs the updates, add `eventDate` to a key of your own.
    pub fn adyen() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "adyen", |p| {
            p.signature(header("hmacsignature"), Base64)
                .encoded_key("", Hex)
                .id(Source::computed(event_id))
                .event_type(json("/eventCode").or(json("/type")))
                .answer(StatusCode::OK, "text/plain", "[accepted]")
                .only_if(|headers| headers.contains_key("hmacsignature"))
                .batch_with(
                    Batch::at("/notificationItems")
                        .inside("/NotificationRequestItem")
                        .usually_single(),
                )
                .hash_as_id_if(is_unique)
                .or(|p| {
                    p.only_if(|headers| !headers.contains_key("hmacsignature"))
                        .signature(json("/additionalData/hmacSignature"), Base64)
                        .signs_each_item()
                        .signs_with("{computed}", signed_fields)
                })
        })
    }
}

/// A platform webhook's own id is that of an account, which may change back and forth.
fn is_unique(view: &View<'_>) -> bool {
    holds_any(view, &["/timestamp", "/eventDate", "/data/sequenceNumber", "/data/creationDate"])
}

fn signed_fields<'v>(view: &'v View<'_>) -> Result<Cow<'v, [u8]>, &'static str> {
    let fields = [
        "/pspReference",
        "/originalReference",
        "/merchantAccountCode",
        "/merchantReference",
        "/amount/value",
        "/amount/currency",
        "/eventCode",
        "/success",
    ];
    Ok(fields.map(|field| view.json(field).unwrap_or_default()).join(":").into_bytes().into())
}

/// Adyen's own pair, with `success` so that a changed outcome is not dropped, and the account
/// since a report's reference is only a file name.
fn event_id(view: &View<'_>) -> Option<String> {
    let field = |name: &str| view.json(&format!("/{name}"));
    let reference = field("pspReference").filter(|reference| !reference.is_empty())?;
    let [account, success] =
        ["merchantAccountCode", "success"].map(|name| field(name).unwrap_or_default());
    Some(format!("{account}:{}:{reference}:{success}", field("eventCode")?))
}
