//! Seeded damage to real requests and secrets. `FUZZ_CASES` sets how many, and is also the seed.

use fastrand::Rng;
use serde_json::Value;
use tower_webhook::secrets::KeyCache;
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Delivery, diagnose, verify};
use tower_webhook::{Inbox, Provider, Secrets, WebhookLayer};

use crate::support::*;
use crate::vectors::Vector;

fn cases() -> (u64, Rng) {
    let cases = std::env::var("FUZZ_CASES").map_or(5000, |cases| cases.parse().unwrap());
    (cases, Rng::with_seed(cases))
}

fn damage(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    const PIECES: &str = r#"| |,|;|=|.|"|\|\u0000|\ud800|{|}|[|]|:|&|%|+|-|0|99999999999999999999|é|v1,|t=|null|payload=|?|/"#;
    let pieces: Vec<&str> = PIECES.split('|').collect();
    let mut bytes = bytes.to_vec();
    for _ in 0..random.u8(1..4) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..8));
        let piece = match random.u8(..8) {
            0 => vec![random.u8(..)],
            1 => bytes[start..end].repeat(random.usize(2..20)),
            2 => {
                bytes.truncate(start);
                continue;
            }
            _ => random.choice(&pieces).unwrap().as_bytes().to_vec(),
        };
        bytes.splice(start..end, piece);
    }
    bytes
}

/// What a provider that signs fields, and not bytes, vouches for. `None` if it signs the bytes.
fn signed_fields(vector: &Vector, request: &Signed) -> Option<Value> {
    let body = body_of(request);
    let json = || {
        serde_json::from_str::<Value>(&String::from_utf8_lossy(&body).replace("\\ud800", ""))
            .unwrap_or_default()
    };
    Some(match &*vector.provider {
        "gitlab" if vector.name.starts_with("secret-token") => Value::Null,
        "chargebee" | "postmark" | "revenuecat" | "telegram" | "msgraph" | "mercadopago"
        | "pubsub" => Value::Null,
        "mailgun" => json()["signature"]["token"].clone(),
        "adyen" if !vector.name.contains("header") => {
            let item = &json()["notificationItems"][0]["NotificationRequestItem"];
            ["/pspReference", "/amount/value", "/success"]
                .map(|field| item.pointer(field).cloned())
                .to_vec()
                .into()
        }
        "twilio" if !vector.name.starts_with("json") => {
            let mut fields: Vec<_> = form_urlencoded::parse(&body).collect();
            fields.sort();
            fields.dedup();
            fields.iter().map(|(name, value)| format!("{name}{value}")).collect::<String>().into()
        }
        _ => return None,
    })
}

#[tokio::test]
async fn no_damaged_request_panics_or_passes_with_a_changed_event() {
    let (cases, mut random) = cases();
    let vectors: Vec<_> = (Vector::all().into_iter().filter(|v| v.valid && v.answer.is_none()))
        .map(|vector| {
            let now = unix(vector.now);
            (
                recording(WebhookLayer::new(vector.secrets()).clock(move || now)),
                vector.request(),
                vector,
            )
        })
        .collect();
    let mut refused = 0;
    for case in 0..cases {
        let ((app, seen), original, vector) = random.choice(&vectors).unwrap();
        let mut request = original.clone();
        if random.bool() {
            *request.body_mut() = damage(&mut random, &body_of(original)).into();
        }
        for value in request.headers_mut().values_mut() {
            if random.u8(..4) == 0 {
                *value = damage(&mut random, value.as_bytes()).try_into().unwrap_or(value.clone());
            }
        }

        if send(app, request.clone()).await.rejection.is_none() {
            let same = match signed_fields(vector, original) {
                None if vector.event_base64.is_some() => {
                    send(app, original.clone()).await;
                    let mut events = seen.all().into_iter().rev();
                    events.next().unwrap().body() == events.next().unwrap().body()
                }
                Some(fields) => Some(fields) == signed_fields(vector, &request),
                None => body_of(&request) == body_of(original),
            };
            assert!(same, "{} accepted {request:?}", vector.provider);
        } else {
            refused += 1;
        }
        // A diagnosis with a public key takes long, and tries nothing that the others do not.
        if case % 50 == 0
            && !["discord", "sendgrid"].contains(&&*vector.provider)
            && !vector.name.contains("v1a")
        {
            let (url, body) = (
                String::from_utf8_lossy(&damage(&mut random, vector.url.as_bytes())).into_owned(),
                body_of(&request),
            );
            let delivery = Delivery {
                method: request.method(),
                url: &url,
                headers: request.headers(),
                body: &body,
            };
            diagnose(delivery, &vector.secrets(), unix(vector.now)).ok();
        }
    }
    assert!(refused > cases / 2 && refused < cases);
}

/// Whether the event must also name the receiver, or have certain members.
fn is_checked(vector: &Vector) -> bool {
    ["wise", "kinde"].contains(&&*vector.provider)
}

#[tokio::test]
async fn any_authentic_body_is_stored_or_refused_and_its_repeat_agrees() {
    let (cases, mut random) = cases();
    let vectors: Vec<_> = Vector::all()
        .into_iter()
        .filter(|vector| vector.valid && vector.answer.is_none() && vector.provider != "discord")
        .collect();
    for _ in 0..cases / 5 {
        let vector = random.choice(&vectors).unwrap();
        // HubSpot's batches go through the same code as SendGrid's, with a cheaper signature.
        let signer = Signer::generate(if vector.provider == "sendgrid" {
            Provider::hubspot()
        } else {
            vector.provider()
        })
        .unwrap();
        let Ok(request) = signer.sign("/hook", damage(&mut random, &body_of(&vector.request())))
        else {
            continue;
        };
        let app = inbox_app(
            &Inbox::new("test", MemoryStore::new()),
            WebhookLayer::new(signer.secrets().clone()),
        );
        let (first, second) =
            (send(&app, request.clone()).await, send(&app, request.clone()).await);
        assert!(
            first.status == 200 || first.refusal() == (400, "not-json") || is_checked(vector),
            "{first:?} for {request:?}"
        );
        assert_eq!(second.status, first.status, "{request:?}");
    }
}

#[test]
fn ids_and_types_are_those_that_a_full_parser_reads() {
    const BODIES: [&str; 3] = [
        r#"{"event":{"id":"a","event_type":"b"}}"#,
        "{ \"x\" : [{\"id\":\"no\"}] ,\r\n \"event\" : { \"id\" : \"a,}\" , \"event_type\":\"b:\" } }\n",
        r#"{"event":{"id":"old"},"ev\u0065nt":{"id":"1","event_type":"\"","id":"\u00e9"},"z":{}}"#,
    ];
    let (cases, mut random) = cases();
    let (signer, mut compared) = (Signer::generate(Provider::pagerduty()).unwrap(), 0);
    for _ in 0..cases {
        let body = random.choice(BODIES).unwrap().as_bytes();
        let body = damage(&mut random, body);
        let Ok(json) = serde_json::from_slice::<Value>(&body) else { continue };
        let request = signer.sign("/", &body).unwrap();
        let delivery =
            Delivery { method: request.method(), url: "", headers: request.headers(), body: &body };
        let webhook = verify(delivery, signer.secrets(), unix(0)).unwrap().to_webhook();
        for (pointer, found) in
            [("/event/id", Some(webhook.id())), ("/event/event_type", webhook.event_type())]
        {
            match json.pointer(pointer) {
                Some(Value::String(text)) if !text.trim().is_empty() => {
                    assert_eq!(found, Some(&**text), "{json}");
                    compared += 1;
                }
                // An absent id is replaced by the body's hash.
                None => assert!(found.is_none_or(|hash| hash.len() == 64), "{json}"),
                Some(_) => {}
            }
        }
    }
    assert!(compared > cases / 100);
}

#[test]
fn no_damaged_secret_panics_or_shows_in_an_error() {
    let (cases, mut random) = cases();
    let (mut vectors, presets) = (Vector::all(), Provider::presets().collect::<Vec<_>>());
    vectors.retain(|vector| !vector.secret.is_empty());
    for _ in 0..cases {
        let secret = &random.choice(&vectors).unwrap().secret;
        let text = String::from_utf8_lossy(&damage(&mut random, secret.as_bytes())).into_owned();
        let said = format!("{:?}", Secrets::new(random.choice(&presets).unwrap().clone(), [&text]));
        assert!(!said.contains(&secret[secret.len() - 12..]), "{said}");
    }
}

#[tokio::test]
async fn no_damaged_key_or_certificate_panics_or_lets_a_forgery_pass() {
    let (cases, mut random) = cases();
    let mut vectors = Vector::all();
    vectors.retain(|vector| {
        !vector.fetched.is_empty() && (vector.valid || vector.name == "wrong-key")
    });
    let mut passed = 0;
    for _ in 0..cases / 5 {
        let vector = random.choice(&vectors).unwrap();
        let damaged =
            vector.fetched.iter().map(|(url, text)| (url, damage(&mut random, text.as_bytes())));
        let secrets = vector.secrets().with_key_cache(KeyCache::offline(damaged));
        let (request, now) = (vector.request(), unix(vector.now));
        let (method, headers, body) = (request.method(), request.headers(), &body_of(&request));
        let is_ok =
            verify(Delivery { method, url: &vector.url, headers, body }, &secrets, now).is_ok();
        assert!(vector.valid || !is_ok, "{}", vector.provider);
        passed += u64::from(is_ok);
    }
    assert!(passed > 0 && passed < cases / 10);
}
