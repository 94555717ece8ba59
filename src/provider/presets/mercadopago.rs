use std::borrow::Cow;
use std::sync::OnceLock;

use super::{header, json, preset};
use crate::provider::{Draft, Encoding, Provider, SignError, Source, TimeFormat, View};

impl Provider {
    /// Mercado Pago. Signs the query's `data.id`, the request's id and a time, and **not the
    /// body**. A body whose `data.id` is not the signed one is refused. Trust only that id, and
    /// read the payment from the API. The time's unit is unconfirmed, so no tolerance applies to
    /// it.
    pub fn mercadopago() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "mercadopago", |p| {
            p.signature(header("x-signature").list(',').prefix("v1="), Encoding::Hex)
                .signs_with("{computed}", |view| message(view, str::to_owned))
                .danger_unsigned_body()
                .before_signing(add_id_and_time)
                .id(json("/id"))
                // For some topics, `/id` is reported to name the resource.
                .id_scope(Source::computed(|view| {
                    let parts = ["/data/id", "/action", "/date_created", "/version"];
                    Some(parts.map(|part| view.json(part).unwrap_or_default()).join("\n"))
                }))
                .event_type(json("/type"))
                .reads_url()
                .generated_secrets()
                .not_api_keys(&["APP_USR-"], "under Your integrations > Webhooks")
                // The documentation signs the id in lower case, and the SDK as it is.
                .or(|p| p.signs_with("{computed}", |view| message(view, str::to_lowercase)))
        })
    }
}

fn time() -> Source {
    header("x-signature").list(',').prefix("ts=")
}

fn message<'v>(
    view: &'v View<'_>,
    spell: fn(&str) -> String,
) -> Result<Cow<'v, [u8]>, &'static str> {
    let (id, time) = (view.query_field("data.id"), time().read(view));
    let differs =
        |other: Cow<'_, str>| id.as_ref().is_none_or(|id| !id.eq_ignore_ascii_case(&other));
    let in_query = form_urlencoded::parse(view.query()).filter(|(name, _)| name == "data.id");
    if in_query.map(|(_, id)| id).chain(view.json("/data/id")).any(differs) {
        return Err("the request has a `data.id` that is not the signed one");
    }
    let parts = [
        ("id", id.map(|id| spell(&id).into())),
        ("request-id", view.header("x-request-id")),
        ("ts", Some(time.ok_or("the signature header has no timestamp")?)),
    ];
    let mut message = String::new();
    for (name, value) in parts.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        // Otherwise the signed id could be moved into another part, and replaced.
        if value.contains(';') {
            return Err("a signed value holds a `;`");
        }
        message.extend([name, ":", &value, ";"]);
    }
    Ok(message.into_bytes().into())
}

fn add_id_and_time(draft: &mut Draft) -> Result<(), SignError> {
    let id = draft.view().json("/data/id").map(Cow::into_owned);
    id.iter().try_for_each(|id| draft.put(&Source::query("data.id"), id))?;
    draft.put(&time(), &TimeFormat::Seconds.format(draft.time))
}
