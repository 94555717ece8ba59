//! Requests signed by providers' own SDKs, or by their documented recipes.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use serde::Deserialize;
use serde_json::Value;
use tower_webhook::secrets::KeyCache;
use tower_webhook::verify::{Delivery, verify_async};
use tower_webhook::{Provider, Secrets, WebhookLayer};

use crate::support::{Seen, Signed, body_of, recording, send, unix};

#[derive(Deserialize)]
pub(crate) struct Vector {
    pub(crate) provider: String,
    pub(crate) name: String,
    pub(crate) secret: String,
    pub(crate) url: String,
    method: String,
    headers: BTreeMap<String, String>,
    body_base64: String,
    pub(crate) now: u64,
    pub(crate) valid: bool,
    event_id: Option<String>,
    event_type: Option<String>,
    #[serde(default)]
    settings: BTreeMap<String, Value>,
    /// What each URL serves.
    #[serde(default)]
    pub(crate) fetched: BTreeMap<String, String>,
    #[serde(default)]
    must_not_fetch: Vec<String>,
    visits: Option<String>,
    pub(crate) event_base64: Option<String>,
    pub(crate) answer: Option<Value>,
}

impl Vector {
    /// `VECTORS` names another file to read.
    pub(crate) fn all() -> Vec<Self> {
        let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/vectors.jsonl");
        let text = std::fs::read_to_string(std::env::var("VECTORS").unwrap_or(own.into())).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub(crate) fn provider(&self) -> Provider {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let settings: Vec<(&str, String)> = (self.settings.iter())
            .flat_map(|(name, value)| {
                let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                values
                    .iter()
                    .filter(|value| !value.is_null())
                    .map(move |value| (&**name, text(value)))
            })
            .collect();
        let settings: Vec<_> = settings.iter().map(|(name, value)| (*name, &**value)).collect();
        Provider::from_settings(&self.provider, &settings).unwrap()
    }

    pub(crate) fn secrets(&self) -> Secrets {
        let secret = Some(&self.secret).filter(|secret| !secret.is_empty());
        let secrets = Secrets::new(self.provider(), secret).unwrap();
        secrets.with_key_cache(KeyCache::offline(self.fetched.clone()))
    }

    pub(crate) fn request(&self) -> Signed {
        let body = BASE64_STANDARD.decode(&self.body_base64).unwrap();
        let request = Request::builder().method(&*self.method).uri(&self.url);
        let request =
            self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        request.body(Full::new(Bytes::from(body))).unwrap()
    }

    /// Serves `fetched`, and records each URL that is asked for.
    pub(crate) fn key_source(&self) -> (KeyCache, Seen<String>) {
        let (documents, asked) = (self.fetched.clone(), Seen::new());
        let record = asked.clone();
        let cache = KeyCache::new(move |request| {
            record.push(request.uri().to_string());
            let document = documents.get(&request.uri().to_string()).cloned();
            let status = if document.is_some() { 200 } else { 404 };
            std::future::ready(
                Response::builder().status(status).body(document.unwrap_or_default().into()),
            )
        });
        (cache, asked)
    }
}

#[test]
fn each_of_the_64_presets_has_a_vector_and_a_row_in_the_manual() {
    let message = "?".parse::<Provider>().unwrap_err().to_string();
    let names = message.split_once("presets are ").unwrap().1.split_once('.').unwrap().0;
    let (names, vectors): (Vec<&str>, _) = (names.split(", ").collect(), Vector::all());
    assert_eq!(names.len(), 64);
    for name in names {
        assert!(vectors.iter().any(|vector| vector.provider == name), "{name} has no vector");
        assert!(
            include_str!("../../docs/providers.md").contains(&format!("\n| `{name}`")),
            "{name}"
        );
    }
}

#[tokio::test]
async fn every_vector_gets_its_verdict() {
    for vector in Vector::all() {
        let name = format!("{} {}", vector.provider, vector.name);
        let (request, now, (cache, asked)) =
            (vector.request(), unix(vector.now), vector.key_source());
        let (secrets, body) = (vector.secrets().with_key_cache(cache), body_of(&request));
        let (app, seen) = recording(WebhookLayer::new(secrets.clone()).clock(move || now));
        let reply = send(&app, request.clone()).await;
        let asked = asked.all();
        assert!(vector.must_not_fetch.iter().all(|url| !asked.contains(url)), "{name}: {asked:?}");
        assert!(vector.visits.iter().all(|url| asked.contains(url)), "{name}: {asked:?}");

        if let Some(answer) = &vector.answer {
            assert_eq!((&reply.status.into(), seen.count()), (&answer["status"], 0), "{name}");
            assert!(answer["body"].as_str().is_none_or(|body| body == reply.body), "{name}");
            continue;
        }
        let (method, headers) = (request.method(), request.headers());
        let delivery = Delivery { method, url: &vector.url, headers, body: &body };
        let plain =
            verify_async(delivery, &secrets, now).await.map(|verified| verified.to_webhook());
        assert_eq!(plain.is_ok(), vector.valid, "{name}: {plain:?}");
        let Ok(plain) = plain else {
            assert_eq!(
                (&*reply.body, seen.count()),
                (r#"{"error":"Invalid webhook signature"}"#, 0),
                "{name}"
            );
            match &*vector.provider {
                "shopify" | "discord" | "xero" | "paypal" => {
                    assert_eq!(reply.status, 401, "{name}")
                }
                "standard" | "stripe" | "github" => assert_eq!(reply.status, 400, "{name}"),
                _ => assert!([400, 401].contains(&reply.status), "{name}"),
            }
            continue;
        };

        assert_eq!((reply.status, seen.count()), (200, 1), "{name}: {reply:?}");
        let event =
            vector.event_base64.as_ref().map(|event| BASE64_STANDARD.decode(event).unwrap());
        for webhook in [&plain, &seen.all()[0]] {
            match &*vector.provider {
                "msgraph" => {
                    assert!(!String::from_utf8_lossy(webhook.body()).contains(&vector.secret))
                }
                _ => assert_eq!(webhook.body(), event.as_deref().unwrap_or(&body), "{name}"),
            }
            assert_eq!(webhook.id(), vector.event_id.as_deref().unwrap_or(plain.id()), "{name}");
            assert_eq!(
                webhook.event_type(),
                vector.event_type.as_deref().or(plain.event_type()),
                "{name}"
            );
        }
    }
}
