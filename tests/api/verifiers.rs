//! Verifiers of a user's own, and the presets that have one.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use serde_json::{Value, json};
use tokio::sync::RwLock;
use tower_webhook::inbox::{Filter, InboxStore, Status};
use tower_webhook::provider::{Encoding, Proof, Source, Unverified, Verifier};
use tower_webhook::secrets::{KeyCache, Tenant, UnverifiedRequest};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Cause, Delivery, VerifyError, diagnose_async};
use tower_webhook::{DedupLayer, Inbox, Provider, Secrets, VerifiedWebhook, WebhookLayer};

use crate::support::*;
use crate::vectors::Vector;

/// Its "signature" is a word that it looks up by the key's id. `None` is a vault that is down.
struct Vault(Arc<RwLock<Option<HashMap<String, String>>>>);

impl Verifier for Vault {
    async fn verify(&self, request: Unverified<'_>) -> Result<Proof, VerifyError> {
        let (id, word) = (request.required_header("key-id")?, request.required_header("word")?);
        tokio::task::yield_now().await;
        let keys = self.0.read().await;
        let keys = keys.as_ref().ok_or(VerifyError::unavailable("the vault is down"))?;
        if keys.get(&*id).is_none_or(|key| *key != word) {
            return Err(VerifyError::no_match());
        }
        Ok(Proof::assert_authentic().event(request.raw_json("/event").unwrap().to_owned()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_verifier_with_an_async_lookup_works_with_dedup_and_the_inbox() {
    let keys = Arc::new(RwLock::new(Some(HashMap::from([("1".into(), "open".into())]))));
    let provider = Provider::builder("vault").verifier(Vault(Arc::clone(&keys)));
    let provider = provider.id(Source::json("/id")).event_type(Source::json("/type"));
    let layer = WebhookLayer::new(Secrets::none(provider.build().unwrap()).unwrap());
    let request = |word: &str| {
        let request = http::Request::post("/hook").header("content-type", "application/json");
        let body = json!({ "event": { "id": "e1", "type": "paid" } }).to_string();
        request.header("key-id", "1").header("word", word).body(body).unwrap()
    };

    let store = MemoryStore::new();
    let handler = post(async |event: VerifiedWebhook<Value>| event.event["type"].to_string());
    let dedup = handler.route_layer((layer.clone(), DedupLayer::new("test", store.clone())));
    let dedup = Router::new().route("/hook", dedup);
    let inbox = inbox_app(&Inbox::new("test", store.clone()), layer);
    for (app, first) in [(&dedup, r#""paid""#), (&inbox, FIRST_TIME)] {
        assert_eq!(send(app, request("wrong")).await.refusal(), (400, "no-match"));
        assert_eq!(send(app, request("open")).await.answer(), (200, first));
        assert_eq!(send(app, request("open")).await.answer(), (200, DUPLICATE));
    }
    assert_eq!(find(&store, "e1").await.unwrap().event_type.as_deref(), Some("paid"));

    let mut keys = keys.write().await;
    assert_eq!(send(&inbox, request("open")).await.refusal(), (503, "key-unavailable"), "it hangs");
    *keys = None;
    drop(keys);
    assert_eq!(send(&inbox, request("open")).await.refusal(), (503, "key-unavailable"));
}

fn one_of_each() -> Vec<Vector> {
    let mut vectors: Vec<_> = Vector::all().into_iter().filter(|vector| vector.valid).collect();
    vectors.dedup_by_key(|vector| vector.provider.clone());
    vectors
}

#[tokio::test]
async fn the_signer_works_offline_for_every_preset_and_only_its_own_secrets_trust_it() {
    for vector in one_of_each() {
        let signer = Signer::generate(vector.provider()).unwrap();
        let body = match &*vector.provider {
            "braintree" => "<notification><s><kind>no</kind></s><kind>k</kind></notification>",
            "msgraph" => r#"{"value":[{"changeType":"k"}]}"#,
            _ => r#"{"event_id":"1","type":"k"}"#,
        };
        let request = signer.sign("https://example.com/hook", body).unwrap();
        let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
        let reply = send(&app, request.clone()).await;
        assert_eq!((reply.status, seen.count()), (200, 1), "{}: {reply:?}", vector.provider);
        if ["appstore", "paypal"].contains(&&*vector.provider) {
            assert!(seen.all()[0].timestamp().is_some(), "{}", vector.provider);
        }
        if !body.contains("event_id") {
            assert_eq!(seen.all()[0].event_type(), Some("k"));
        }

        let (app, seen) = recording(WebhookLayer::new(vector.secrets()));
        let status = send(&app, request).await.status;
        assert!(status >= 400 && seen.count() == 0, "{}", vector.provider);
    }
}

crate::on_stores!([memory, sqlite]: the_inbox_keeps_the_event_and_no_credential);

async fn the_inbox_keeps_the_event_and_no_credential(store: impl InboxStore) {
    for vector in one_of_each() {
        let (name, now) = (&vector.provider, unix(vector.now));
        let inbox = Inbox::new(name, store.clone());
        let layer = WebhookLayer::new(vector.secrets()).clock(move || now);
        let app = Router::new().fallback_service(tower::Layer::layer(&layer, inbox.clone()));
        let request = vector.request();
        assert!(send(&app, request.clone()).await.status < 300, "{name}");

        let filter = Filter { endpoint: Some(name.clone()), ..Filter::default() };
        let number = store.list(&filter).await.unwrap()[0].number;
        let event = store.detail(number).await.unwrap().unwrap().event;
        let stored = format!("{}{}", event.headers, String::from_utf8_lossy(&event.body));
        assert!(vector.secret.is_empty() || !stored.contains(&vector.secret), "{name}");
        for header in
            ["authorization", "paypal-transmission-sig", "plaid-verification", "upstash-signature"]
        {
            assert!(!event.headers.contains(header), "{name}");
        }

        let member = match &**name {
            "appstore" => "notificationUUID",
            "kinde" => "event_id",
            "pubsub" | "sns" => "note",
            _ => continue,
        };
        let _worker = start(inbox.worker(move |event: VerifiedWebhook<Value>, _| async move {
            event.event[member].as_str().ok_or("it got the envelope")?;
            Ok(())
        }));
        settled(&store, &event.id, Status::Processed).await;
    }
}

#[tokio::test]
async fn each_tenant_has_its_own_settings() {
    let makers: [fn(&str) -> Provider; 2] =
        [|id| Provider::paypal(id).unwrap(), |id| Provider::wise([id]).unwrap()];
    for make in makers {
        let signer = move |tenant: &str| Signer::generate(make(tenant)).unwrap();
        let layer = WebhookLayer::per_tenant(make("any"), move |request: UnverifiedRequest| {
            let name = request.unverified_segments().next_back().unwrap().into_owned();
            let secrets = signer(&name).secrets().clone();
            async { Ok::<_, tower::BoxError>(Some(Tenant::new(name, secrets))) }
        });
        let (app, seen) = recording(layer);
        assert_eq!(send(&app, signer("a").sign("/a", "{}").unwrap()).await.status, 200);
        assert!(send(&app, signer("a").sign("/b", "{}").unwrap()).await.rejection.is_some());
        assert_eq!(seen.count(), 1);
    }
}

#[tokio::test]
async fn a_diagnosis_names_the_cause() {
    let vectors = Vector::all();
    for (provider, name, end, cause) in [
        ("paypal", "compact-json", "\n", Cause::TrailingNewline),
        ("plaid", "compact-json", "\n", Cause::TrailingNewline),
        ("qstash", "expired", "", Cause::ClockSkew),
        ("appstore", "another-bundle-id", "", Cause::WrongReceiver),
        ("pubsub", "unknown-kid", "", Cause::UnknownKey),
    ] {
        let vector = vectors.iter().find(|v| v.provider == provider && v.name == name).unwrap();
        let request = vector.request();
        let body = [&body_of(&request), end.as_bytes()].concat();
        let (method, headers) = (request.method(), request.headers());
        let delivery = Delivery { method, url: &vector.url, headers, body: &body };
        let diagnosis = diagnose_async(delivery, &vector.secrets(), unix(vector.now)).await;
        assert_eq!(diagnosis.unwrap_err().cause, cause, "{provider}");
    }
}

#[test]
fn settings_are_read_as_people_type_them_or_refused_with_the_cause() {
    let error =
        |name, settings: &[_]| Provider::from_settings(name, settings).unwrap_err().to_string();
    assert!(error("paypal", &[]).contains("`webhook_id` is required"));
    assert!(error("paypal", &[("webhook_id", " ")]).contains("`webhook_id` is required"));
    assert!(error("paypal", &[("webhook", "1")]).contains("no setting"));
    assert!(error("stripe", &[("webhook_id", "1")]).contains("no setting"));
    assert!(error("sns", &[("topic_arns", "arn:aws:sns:evil.com/:1:t")]).contains("not the ARN"));
    assert!(error("kinde", &[("domain", "http://a.kinde.com")]).contains("https://"));
    assert!(error("Clerk", &[]).contains("are `standard`"));
    Provider::from_settings("App Store", &[("Bundle-ID", " a.b\n"), ("environment", "SANDBOX")])
        .unwrap();

    let error = |result: Result<Secrets, _>| format!("{:?}", result.unwrap_err());
    assert!(error(Secrets::none(Provider::stripe())).contains("no webhook secret"));
    assert!(error(Secrets::new(Provider::paypal("1").unwrap(), ["x"])).contains("`Secrets::none`"));
    assert!(
        error(Secrets::new(Provider::postmark(), ["only a password"])).contains("user:password")
    );
}

#[tokio::test]
async fn a_preset_can_be_varied_and_sign_another_header() {
    let varied = Provider::github().to_builder().name("forge").signs("{header:x-shop}.{body}");
    let provider =
        varied.signature(Source::header("x-forge"), Encoding::Base64Url).build().unwrap();
    let signer = Signer::generate(provider).unwrap().header("x-shop", "a");
    let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
    let request = signer.event_type("push").sign("/", "{}").unwrap();
    assert_eq!(send(&app, request.clone()).await.status, 200);
    assert_eq!(send(&app, with_header(request, "x-shop", "b")).await.refusal(), (400, "no-match"));
    assert_eq!((seen.all()[0].provider(), seen.all()[0].event_type()), ("forge", Some("push")));
}

#[tokio::test]
async fn pubsub_keeps_subscriptions_apart_and_hands_on_a_message_with_no_data() {
    let (signer, store) =
        (Signer::generate(Provider::pubsub("a", "b").unwrap()).unwrap(), MemoryStore::new());
    let app =
        inbox_app(&Inbox::new("test", store.clone()), WebhookLayer::new(signer.secrets().clone()));
    let message = json!({ "messageId": "1", "attributes": { "a": "b" } });
    for (subscription, answer) in [("one", FIRST_TIME), ("two", FIRST_TIME), ("one", DUPLICATE)] {
        let body = json!({ "message": message, "subscription": subscription }).to_string();
        assert_eq!(send(&app, signer.sign("/hook", "").unwrap().map(|_| body)).await.body, answer);
    }
    let stored = tower_webhook::inbox::InboxQuery::detail(&store, 1).await.unwrap().unwrap();
    assert_eq!(stored.event.body, message.to_string());
}

#[tokio::test]
async fn mercadopago_refuses_any_resource_id_but_the_signed_one() {
    let signer = Signer::generate(Provider::mercadopago()).unwrap();
    let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
    let [seven, eight] = [7, 8].map(|id| json!({ "data": { "id": id } }).to_string());
    for signed in [&*seven, "{}"] {
        let request = signer.sign("/", signed).unwrap().map(|_| eight.clone());
        assert_eq!(send(&app, request).await.status, 400, "{signed}");
    }
    let mut request = signer.sign("/", seven).unwrap();
    *request.uri_mut() = "/?data.id=7&data.id=8".parse().unwrap();
    assert_eq!((send(&app, request).await.status, seen.count()), (400, 0));
}

#[tokio::test]
async fn other_extractors_and_required_values_see_the_unwrapped_event() {
    let sns = Provider::sns(["arn:aws:sns:us-east-1:1:a"]).unwrap().to_builder();
    let provider = sns.require(Source::json("/shop"), ["ours".to_owned()]).build().unwrap();
    let signer = Signer::generate(provider).unwrap();
    let handler = post(async |event: axum::Json<Value>| event["shop"].to_string());
    let app =
        Router::new().route("/", handler.route_layer(WebhookLayer::new(signer.secrets().clone())));
    let request = |body| with_header(signer.sign("/", body).unwrap(), "content-type", "text/plain");
    assert_eq!(send(&app, request(r#"{"shop":"ours"}"#)).await.answer(), (200, r#""ours""#));
    assert_eq!(send(&app, request(r#"{"shop":"other"}"#)).await.refusal(), (401, "wrong-receiver"));
}

#[tokio::test]
async fn paypal_trusts_only_a_certificate_with_its_own_name() {
    let signer = Signer::generate(Provider::paypal("1").unwrap()).unwrap();
    let request = signer.sign("/", r#"{"id":"1"}"#).unwrap();
    let url = request.headers()["paypal-cert-url"].to_str().unwrap();
    // Both certificates are for the key that signed the request.
    for certificate in [
        include_str!("../data/paypal-wrong-host.pem"),
        include_str!("../data/paypal-wrong-domain.pem"),
    ] {
        let cache = KeyCache::offline([(url, certificate)]);
        let (app, _) = recording(WebhookLayer::new(signer.secrets().clone().with_key_cache(cache)));
        let reply = format!("{:?}", send(&app, request.clone()).await.rejection);
        assert!(reply.contains("not for PayPal's webhooks"), "{reply}");
    }
}

#[tokio::test]
async fn google_plays_notifications_have_a_type() {
    let signer = Signer::generate(Provider::pubsub("a", "b").unwrap()).unwrap();
    let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
    for first in ["packageName", "other"] {
        let body = json!({ first: "a.b", "subscriptionNotification": {} }).to_string();
        send(&app, signer.sign("/", body).unwrap()).await;
    }
    let types: Vec<_> = seen.all().iter().map(|e| e.event_type().map(str::to_owned)).collect();
    assert_eq!(types, [Some("subscriptionNotification".to_owned()), None]);
}

#[test]
fn a_verifier_that_cannot_sign_says_so() {
    let provider = Provider::builder("vault").verifier(Vault(Arc::default())).no_id();
    let secrets = Secrets::none(provider.build().unwrap()).unwrap();
    let error = Signer::new(&secrets).sign("/", "{}").unwrap_err().to_string();
    assert!(error.contains("does not implement `sign`"), "{error}");
}
