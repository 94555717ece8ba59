use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::OnceLock;

use http::{HeaderMap, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::{form, header, holds_any, json, preset};
use crate::payload::{FORM, JSON};
use crate::provider::Encoding::Base64;
use crate::provider::{Batch, Draft, Hash, Provider, SignError, Source, View};

/// The fields must be sorted before the signature can be checked, and each takes memory.
const FIELD_LIMIT: usize = 10_000;

impl Provider {
    /// Twilio. Signs the URL and a form's fields, or any other body through its hash in the URL.
    /// It signs no id and no time, nor where one field ends and the next begins. Event Streams
    /// sends batches, which need the inbox if they hold more than one event.
    pub fn twilio() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "twilio", |p| {
            p.signature(header("x-twilio-signature"), Base64)
                .hash(Hash::Sha1)
                .id(header("i-twilio-idempotency-token"))
                .event_type(
                    form("EventType")
                        .or(form("MessageStatus"))
                        .or(form("CallStatus"))
                        .or(form("SmsStatus")),
                )
                .answer(StatusCode::OK, "text/xml", "<Response/>")
                .generated_secrets()
                .content_types(&[FORM, JSON])
                .sends_get()
                .hash_as_id_if(is_unique)
                .batch_with(
                    Batch::at("").usually_single().identified_by(json("/id"), json("/type")),
                )
                .signs_with("{url}{computed}", signed_fields)
                .url_spellings(url_spellings)
                .before_signing(add_body_hash)
                .only_if(|headers| names_algorithm(headers, "HMAC_SHA1"))
                .or(|p| {
                    p.hash(Hash::Sha256).only_if(|headers| names_algorithm(headers, "HMAC_SHA256"))
                })
        })
    }
}

/// What Twilio signs after the URL: a form's sorted fields. Any other body is bound by its hash
/// in the URL.
fn signed_fields<'v>(view: &'v View<'_>) -> Result<Cow<'v, [u8]>, &'static str> {
    let body = view.body;
    if let Some(hash) = view.query_field("bodySHA256") {
        let matches = hash.eq_ignore_ascii_case(&const_hex::encode(Sha256::digest(body)));
        return matches.then(Cow::default).ok_or("the body does not match `bodySHA256`");
    }
    if !body.is_empty() && !view.is_form() {
        return Err("the body is not a form, and the URL has no `bodySHA256`");
    }
    if memchr::memchr_iter(b'&', body).nth(FIELD_LIMIT - 1).is_some() {
        return Err("the form has more than 10,000 fields");
    }
    let mut fields: Vec<(Cow<'_, str>, Cow<'_, str>)> = form_urlencoded::parse(body).collect();
    fields.sort_unstable();
    fields.dedup();
    let text: String = fields.iter().flat_map(|(name, value)| [&**name, &**value]).collect();
    Ok(text.into_bytes().into())
}

/// Twilio's products differ in whether they sign the port, and in how they escape the query. These
/// are the spellings that its SDK tries.
fn url_spellings(url: &str) -> Vec<String> {
    /// What a browser escapes in a query.
    const BROWSER: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'\'').add(b'<').add(b'>');

    let mut urls = vec![url.to_owned()];
    // Parsing would drop a fragment, and whatever was hidden behind it.
    if !url.contains('#')
        && let Ok(uri) = url.parse::<Uri>()
        && let (Some(scheme), Some(host)) = (uri.scheme_str(), uri.host())
    {
        let port = uri.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
        let spellings = |query: &str| {
            let escaped = utf8_percent_encode(query, BROWSER).to_string();
            [query.to_owned(), escaped, encoded_afresh(query)].map(|query| format!("?{query}"))
        };
        let hosts = [host.to_owned(), host.to_ascii_lowercase()];
        for (n, query) in uri.query().map(spellings).unwrap_or_default().iter().enumerate() {
            for port in [String::new(), format!(":{port}")] {
                let spelling = format!("{scheme}://{}{port}{}{query}", hosts[n.min(1)], uri.path());
                if !urls.contains(&spelling) {
                    urls.push(spelling);
                }
            }
        }
    }
    urls
}

/// As Node's `querystring` writes a query: each name's values together, and spaces as `%20`.
fn encoded_afresh(query: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'_')
        .remove(b'.')
        .remove(b'!')
        .remove(b'~')
        .remove(b'*')
        .remove(b'\'')
        .remove(b'(')
        .remove(b')');
    let mut order: HashMap<Cow<'_, str>, usize> = HashMap::new();
    let mut fields: Vec<(usize, String)> = Vec::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let [escaped_name, value] = [&name, &value].map(|text| utf8_percent_encode(text, ESCAPED));
        let field = format!("{escaped_name}={value}");
        fields.push((*order.entry(name).or_insert(fields.len()), field));
    }
    fields.sort_by_key(|(first_seen, _)| *first_seen);
    fields.into_iter().map(|(_, field)| field).collect::<Vec<_>>().join("&")
}

/// A call's id is no such proof, since one call can send the same request twice.
fn is_unique(view: &View<'_>) -> bool {
    let fields = ["MessageSid", "SmsSid", "EventSid", "Timestamp", "SequenceNumber"];
    fields.iter().any(|name| view.form_field(name).is_some())
        || holds_any(view, &["/messageSid", "/time", "/timestamp"])
}

/// Whether the request names `algorithm`. Naming none means SHA-1.
fn names_algorithm(headers: &HeaderMap, algorithm: &str) -> bool {
    let lines = headers.get_all("x-twilio-webhooks-signature-settings").iter();
    let settings = lines.filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(','));
    let mut named = settings.filter_map(|item| item.trim().strip_prefix("algorithm="));
    let first = named.next().unwrap_or("HMAC_SHA1");
    named.chain([first]).all(|name| name.eq_ignore_ascii_case(algorithm))
}

fn add_body_hash(draft: &mut Draft) -> Result<(), SignError> {
    if draft.view().is_form() || draft.body.is_empty() {
        return Ok(());
    }
    draft.put(&Source::query("bodySHA256"), &const_hex::encode(Sha256::digest(&draft.body)))
}
