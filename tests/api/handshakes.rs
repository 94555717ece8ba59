//! Handshakes, and the answers that providers expect.

use axum::Router;
use axum::routing::post;
use hmac::{Hmac, KeyInit, Mac};
use http::Request;
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{DedupLayer, Inbox, Provider, Secrets, WebhookLayer};

use crate::support::*;

#[tokio::test]
async fn signed_handshakes_are_answered_every_time_and_are_no_events() {
    let zoom = Signer::new(&Secrets::new(Provider::zoom(), ["current"]).unwrap());
    let token =
        Hmac::<sha2::Sha256>::new_from_slice(b"current").unwrap().chain_update("abc").finalize();
    let zoom_answer = format!(
        r#"{{"encryptedToken":"{}","plainToken":"abc"}}"#,
        const_hex::encode(token.into_bytes())
    );
    let new = |provider| Signer::generate(provider).unwrap();

    for (signer, body, status, content_type, answer) in [
        (
            new(Provider::slack()),
            r#"{"type":"url_verification","challenge":"a\"b"}"#,
            200,
            "application/json",
            r#"{"challenge":"a\"b"}"#,
        ),
        (new(Provider::slack()), "ssl_check=1&token=x", 200, "text/plain; charset=utf-8", ""),
        (
            new(Provider::discord()),
            r#"{"type":1,"id":"5"}"#,
            200,
            "application/json",
            r#"{"type":1}"#,
        ),
        (new(Provider::discord()), r#"{"type":0}"#, 204, "application/json", ""),
        (
            new(Provider::twitch()),
            r#"{"challenge":"<b>x","subscription":{}}"#,
            200,
            "text/plain; charset=utf-8",
            "<b>x",
        ),
        (
            zoom,
            r#"{"event":"endpoint.url_validation","payload":{"plainToken":"abc"}}"#,
            200,
            "application/json",
            &zoom_answer,
        ),
    ] {
        let (app, seen) =
            recording(WebhookLayer::new(signer.secrets().clone()).event_types(["other"]));
        let request = signer.sign("/", body).unwrap();
        for _ in 0..2 {
            let reply = send(&app, request.clone()).await;
            assert_eq!(
                (reply.answer(), reply.headers["content-type"].to_str().unwrap()),
                ((status, answer), content_type)
            );
        }
        let forged = new(signer.secrets().provider().clone()).sign("/", body).unwrap();
        assert_eq!(send(&app, forged).await.refusal().1, "no-match", "{body}");
        assert_eq!(seen.count(), 0);
    }
}

#[tokio::test]
async fn events_that_look_like_handshakes_are_events() {
    for (provider, body) in [
        (Provider::slack(), r#"{"type":"event_callback","event":{"type":"url_verification"}}"#),
        (Provider::slack(), "command=%2Fx&text=ssl_check%3D1"),
        (Provider::discord(), r#"{"type":1,"event":{"type":"ENTITLEMENT_CREATE"}}"#),
        (Provider::zoom(), r#"{"event":"meeting.started","topic":"endpoint.url_validation"}"#),
        (Provider::twitch(), r#"{"event":{"challenge":"x"}}"#),
    ] {
        let signer = Signer::generate(provider).unwrap();
        let (app, seen) = recording(WebhookLayer::new(signer.secrets().clone()));
        let request = with_header(
            signer.sign("/", body).unwrap(),
            "twitch-eventsub-message-type",
            "webhook_callback_verification",
        );
        send(&app, request).await;
        assert_eq!(seen.count(), 1, "{body}");
    }
}

#[tokio::test]
async fn slacks_unsigned_ssl_check_reaches_no_handler() {
    let (app, seen) =
        recording(WebhookLayer::new(Secrets::new(Provider::slack(), ["secret"]).unwrap()));
    let unsigned = |content_type, body: &str| {
        Request::post("/").header("content-type", content_type).body(body.to_owned()).unwrap()
    };
    let form = "application/x-www-form-urlencoded";
    assert_eq!(send(&app, unsigned(form, "ssl_check=1&command=%2Fdemo")).await.answer(), (200, ""));
    assert_eq!(
        send(&app, unsigned(form, "command=%2Fdemo")).await.refusal(),
        (400, "missing-header")
    );
    assert_eq!(
        send(&app, unsigned(form, &format!("ssl_check=1&x={}", "y".repeat(5000)))).await.status,
        400
    );
    let challenge = r#"{"type":"url_verification","challenge":"x"}"#;
    assert_eq!(send(&app, unsigned("application/json", challenge)).await.status, 400);
    assert_eq!(seen.count(), 0);
}

#[tokio::test]
async fn metas_subscription_needs_the_verify_token() {
    let secrets = Secrets::new(Provider::meta(), ["secret"]).unwrap();
    let get = |token: &str| {
        Request::get(format!(
            "/?hub.mode=subscribe&hub.challenge=%3Cb%3E1&hub.verify_token={token}"
        ))
        .body(String::new())
        .unwrap()
    };
    let (app, seen) = recording(WebhookLayer::new(secrets.clone().with_verify_token("to ken\n")));
    let reply = send(&app, get("to+ken")).await;
    assert_eq!(
        (reply.answer(), reply.headers["x-content-type-options"].to_str().unwrap()),
        ((200, "<b>1"), "nosniff")
    );
    assert_eq!(send(&app, get("wrong")).await.refusal(), (403, "verify-token"));
    assert_eq!(seen.count(), 0);

    for secrets in [secrets.clone(), secrets.with_verify_token(" ")] {
        assert_eq!(send(&recording(WebhookLayer::new(secrets)).0, get("")).await.status, 403);
    }
}

#[tokio::test]
async fn dedup_and_inbox_answer_as_the_provider_expects() {
    for (provider, body, status, content_type, answer) in [
        (Provider::discord(), r#"{"type":1,"event":{}}"#, 204, "application/json", ""),
        (Provider::twilio(), "MessageSid=SM1", 200, "text/xml", "<Response/>"),
        (Provider::slack(), "command=%2Fdeploy&trigger_id=1", 200, "text/plain; charset=utf-8", ""),
        (Provider::slack(), r#"{"event_id":"Ev1"}"#, 200, "application/json", DUPLICATE),
        (
            Provider::adyen(),
            r#"{"notificationItems":[{"NotificationRequestItem":{"pspReference":"P","eventCode":"C"}}]}"#,
            200,
            "text/plain",
            "[accepted]",
        ),
    ] {
        let signer = Signer::generate(provider).unwrap();
        let layer = WebhookLayer::new(signer.secrets().clone());
        let dedup = post(|| async {})
            .route_layer((layer.clone(), DedupLayer::new("a", MemoryStore::new())));
        for app in [
            Router::new().route("/hook", dedup),
            inbox_app(&Inbox::new("a", MemoryStore::new()), layer),
        ] {
            let request = signer.sign("/hook", body).unwrap();
            send(&app, request.clone()).await;
            let reply = send(&app, request).await;
            assert_eq!(
                (reply.answer(), reply.headers["content-type"].to_str().unwrap()),
                ((status, answer), content_type)
            );
        }
    }
}
