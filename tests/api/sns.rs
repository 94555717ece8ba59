//! What Amazon SNS's verifier refuses to read or to fetch.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::signature::RSA_PKCS1_SHA256;
use serde_json::{Value, json};
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, WebhookLayer};

use crate::support::*;
use crate::tokens::sign_rsa;
use crate::vectors::Vector;

const TOPIC: &str = "arn:aws:sns:us-east-1:1:a";

#[tokio::test]
async fn it_fetches_nothing_for_an_odd_certificate_name_or_an_incomplete_message() {
    let vector = Vector::all().into_iter().find(|v| v.provider == "sns" && v.valid).unwrap();
    let genuine: Value = serde_json::from_slice(&body_of(&vector.request())).unwrap();
    let url = genuine["SigningCertURL"].as_str().unwrap();
    for (field, value) in [
        ("SigningCertURL", json!(url.replace(".pem", "/../other.pem"))),
        ("SigningCertURL", json!(url.replace(".pem", &format!("{}.pem", "a".repeat(100))))),
        ("MessageId", Value::Null),
    ] {
        let ((cache, asked), now) = (vector.key_source(), unix(vector.now));
        let layer = WebhookLayer::new(vector.secrets().with_key_cache(cache)).clock(move || now);
        let mut body = genuine.clone();
        body[field] = value;
        let reply = send(&recording(layer).0, vector.request().map(|_| body.to_string())).await;
        assert!(reply.rejection.is_some() && asked.count() == 0, "{body}");
    }
}

#[tokio::test]
async fn it_refuses_a_repeated_field_and_explains_raw_delivery() {
    let signer = Signer::generate(Provider::sns([TOPIC]).unwrap()).unwrap();
    let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()));
    let request = signer.sign("/", "text").unwrap();
    let repeated = request.clone().map(|_| {
        String::from_utf8_lossy(&body_of(&request)).replacen('{', r#"{"Type":"Notification","#, 1)
    });
    assert!(format!("{:?}", send(&app, repeated).await.rejection).contains("repeats a field"));
    let raw = with_header(request, "x-amz-sns-rawdelivery", "true");
    assert!(format!("{:?}", send(&app, raw).await.rejection).contains("raw message delivery"));
}

#[tokio::test]
async fn it_refuses_a_signed_subscription_url_on_another_host() {
    let signer = Signer::generate(Provider::sns([TOPIC]).unwrap()).unwrap();
    let request = signer.sign("/", "text").unwrap();
    let mut body: Value = serde_json::from_slice(&body_of(&request)).unwrap();
    (body["Type"], body["Token"]) = (json!("SubscriptionConfirmation"), json!("1"));
    body["SubscribeURL"] = json!("https://sns.us-east-1.amazonaws.com.invalid/");
    let signed = ["Message", "MessageId", "SubscribeURL", "Timestamp", "Token", "TopicArn", "Type"]
        .map(|name| format!("{name}\n{}\n", body[name].as_str().unwrap()));
    let signature = sign_rsa(&RSA_PKCS1_SHA256, signed.concat().as_bytes());
    body["Signature"] = json!(BASE64_STANDARD.encode(signature));

    // These secrets connect to nothing.
    let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()));
    let rejection = format!("{:?}", send(&app, request.map(|_| body.to_string())).await.rejection);
    assert!(rejection.contains("`SubscribeURL` is not in"), "{rejection}");
}
