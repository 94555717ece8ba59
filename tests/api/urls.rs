//! Providers that sign the URL.

use std::time::SystemTime;

use axum::Router;
use axum::routing::post;
use base64::Engine;
use hmac::{Hmac, KeyInit, Mac};
use http::{Method, Request};
use serde::Deserialize;
use tower_webhook::testing::Signer;
use tower_webhook::verify::{Delivery, verify};
use tower_webhook::{Provider, Secrets, VerifiedWebhook, WebhookLayer};

use crate::support::*;

fn twilio() -> WebhookLayer {
    WebhookLayer::new(Secrets::new(Provider::twilio(), ["token"]).unwrap())
}

fn base64_mac<M: Mac + KeyInit>(message: &str) -> String {
    let mac = M::new_from_slice(b"token").unwrap().chain_update(message).finalize();
    base64::prelude::BASE64_STANDARD.encode(mac.into_bytes())
}

/// Signed by hand over `message`, and not by our own signer.
fn twilio_request(target: &str, host: &str, form: &'static str, message: &str) -> Signed {
    let request = Request::post(target)
        .header("host", host)
        .header("content-type", "application/x-www-form-urlencoded");
    request
        .header("x-twilio-signature", base64_mac::<Hmac<sha1::Sha1>>(message))
        .body(form.into())
        .unwrap()
}

#[tokio::test]
async fn the_url_is_the_one_that_the_sender_called() {
    let nested = |layer| {
        Router::new()
            .nest("/api", Router::new().route("/sms", post(|| async {}).route_layer(layer)))
    };
    for signed in
        ["https://hooks.example.com/api/sms?k=v", "https://hooks.example.com:443/api/sms?k=v"]
    {
        let request = |host| twilio_request("/api/sms?k=v", host, "A=1", &format!("{signed}A1"));
        assert_eq!(send(&nested(twilio()), request("hooks.example.com")).await.status, 200);
        for public in [
            "https://hooks.example.com",
            "https://hooks.example.com/ ",
            "https://hooks.example.com:443/api/sms",
        ] {
            assert_eq!(
                send(&nested(twilio().public_url(public)), request("inner:8080")).await.status,
                200,
                "{public}"
            );
        }
        let refused =
            send(&nested(twilio()), request("inner:8080")).await.rejection.unwrap().to_string();
        assert!(refused.ends_with(r#"the URL "https://inner:8080/api/sms""#), "{refused}");
    }

    let square = Signer::generate(Provider::square()).unwrap();
    let mut request = square.sign("https://example.com/public?shop=1", "{}").unwrap();
    *request.uri_mut() = "/rewritten".parse().unwrap();
    let layer =
        WebhookLayer::new(square.secrets().clone()).public_url("https://example.com/public?shop=1");
    assert_eq!(send(&recording(layer).0, request).await.status, 200);
}

#[tokio::test]
async fn twilio_sorts_fields_and_keeps_the_query_as_received() {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Sms {
        peer: Vec<String>,
        body: String,
    }
    let (app, seen) = recording(twilio());
    let message = "https://h/sms?w=it's&x=a%20bBodyx yNotePeeramyPeerzed";
    let request =
        twilio_request("/sms?w=it's&x=a%20b", "h", "Peer=zed&Peer=amy&Body=x+y&Note=", message);
    assert_eq!(send(&app, request).await.status, 200);
    let sms = seen.all()[0].parse::<Sms>().unwrap().event;
    assert_eq!((sms.peer, sms.body), (vec!["zed".to_owned(), "amy".to_owned()], "x y".to_owned()));
}

#[tokio::test]
async fn twilio_lets_no_unsigned_body_through() {
    let signer = Signer::new(&Secrets::new(Provider::twilio(), ["token"]).unwrap());
    let (app, seen) = recording(twilio());
    let json = signer.sign("/", r#"{"a":1}"#).unwrap();
    let form = "application/x-www-form-urlencoded";
    for forged in [
        with_header(json.clone(), "content-type", form).map(|_| "".into()),
        with_header(signer.sign("/", "").unwrap(), "content-type", form)
            .map(|_| r#"{"a":2}"#.into()),
        signer.clone().method(Method::GET).sign("/?a=1", "").unwrap().map(|_| "a=2".into()),
        with_header(json, "x-twilio-webhooks-signature-settings", "key=k,algorithm=HMAC_MD5"),
    ] {
        assert_eq!(send(&app, forged).await.status, 400);
    }
    assert_eq!(seen.count(), 0);
}

#[tokio::test]
async fn the_event_of_a_get_is_its_query() {
    let t =
        |webhook: &VerifiedWebhook| webhook.parse::<serde_json::Map<_, _>>().unwrap()["t"].clone();
    for (provider, target) in [
        (Provider::twilio(), "/?t=a+b"),
        (Provider::gitea(), "/?x=1&payload=%7B%22t%22:%22a+b%22%7D"),
    ] {
        let signer = Signer::generate(provider).unwrap().method(Method::GET);
        let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
        let mut request = signer.sign(target, "").unwrap();
        request.headers_mut().remove("content-type");
        assert_eq!(send(&app, request.clone()).await.status, 200);
        assert_eq!(t(&seen.all()[0]), "a b");
        assert_eq!(seen.all()[0].headers()["host"], "localhost");
        *request.uri_mut() = target.replace("a+b", "evil").parse().unwrap();
        assert_eq!(send(&app, request).await.status, 400);
    }
}

#[test]
fn a_signed_body_cannot_vouch_for_a_query() {
    // GitHub sends no GET, and HubSpot none with a body.
    for (provider, body) in [(Provider::github(), ""), (Provider::hubspot(), "[]")] {
        let signer = Signer::generate(provider).unwrap().method(Method::GET);
        let url = "https://h/?amount=1";
        let request = signer.sign(url, body).unwrap();
        let (method, headers) = (request.method(), request.headers());
        let delivery = Delivery { method, url, headers, body: body.as_bytes() };
        let error = verify(delivery, signer.secrets(), SystemTime::now()).unwrap_err();
        assert_eq!(error.to_string(), "the provider sends no such GET");
    }
}

#[tokio::test]
async fn hubspot_decodes_only_its_own_characters() {
    let layer =
        WebhookLayer::new(Secrets::new(Provider::hubspot(), ["token"]).unwrap()).clock(|| unix(1));
    let request = Request::post("https://h/?a=x%3Ay%2fz%20%253A%")
        .header("content-type", "application/json")
        .header("x-hubspot-request-timestamp", "1000")
        .header(
            "x-hubspot-signature-v3",
            base64_mac::<Hmac<sha2::Sha256>>("POSThttps://h/?a=x:y/z%20%253A%[]1000"),
        );
    assert_eq!(send(&recording(layer).0, request.body("[]".to_owned()).unwrap()).await.status, 200);
}

#[tokio::test]
async fn a_host_header_cannot_carry_signed_fields() {
    use sha2::Digest;
    let target = format!("/sms?bodySHA256={}", const_hex::encode(sha2::Sha256::digest("A=forged")));
    let request = twilio_request(&target, "h:443/smsA1#", "A=forged", "https://h/smsA1");
    assert_eq!(send(&recording(twilio()).0, request).await.status, 400);
}

#[tokio::test]
async fn twilio_may_sign_the_query_escaped_otherwise() {
    let (app, _) = recording(twilio());
    for (received, signed, status) in [
        ("n=O'Hara", "n=O%27Hara", 200),
        ("n=O%27Hara", "n=O'Hara", 200),
        ("q=a+b", "q=a%20b", 200),
        ("a=1&b=2&a=3", "a=1&a=3&b=2", 200),
        ("q=a%2Bb", "q=a%20b", 400),
        ("a=1%26b%3D2", "a=1&b=2", 400),
    ] {
        let message = format!("https://example.com/sms?{signed}Bodyx");
        let request =
            twilio_request(&format!("/sms?{received}"), "example.com", "Body=x", &message);
        assert_eq!(send(&app, request).await.status, status, "{received}");
    }
}
