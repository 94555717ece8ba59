//! Buffering, limits and parsing.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use tower_http::decompression::RequestDecompressionLayer;
use tower_webhook::inbox::{InboxQuery, Status};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};

use crate::support::*;

#[derive(Clone, Deserialize)]
struct Text {
    t: String,
}

fn in_frames(request: Signed, size: usize) -> http::Request<Body> {
    let frames: Vec<_> =
        body_of(&request).chunks(size).map(|frame| Ok::<_, Infallible>(frame.to_vec())).collect();
    request.map(|_| Body::from_stream(stream::iter(frames)))
}

/// Sends `bytes` bytes, and then nothing.
fn stalled(bytes: usize) -> http::Request<Body> {
    let start = stream::iter([Ok::<_, Infallible>(Bytes::from(vec![b' '; bytes]))]);
    delivery("stalled", "").map(|_| Body::from_stream(start.chain(stream::pending())))
}

fn typed_app(layer: WebhookLayer) -> Router {
    let handler = |webhook: VerifiedWebhook<Text>| async move { webhook.t.clone() };
    Router::new().route("/hook", post(handler).route_layer(layer))
}

/// `t` as the extractor reads it, which must be what a worker reads.
async fn read_both_ways(signer: &Signer, request: Signed) -> String {
    let layer = WebhookLayer::new(signer.secrets().clone());
    let direct = send(&typed_app(layer.clone()), request.clone()).await;
    assert_eq!(direct.status, 200, "{direct:?}");

    let (inbox, seen) = (Inbox::new("test", MemoryStore::new()), Seen::new());
    assert!(send(&inbox_app(&inbox, layer), request.clone()).await.status < 300);
    let record = seen.clone();
    let _worker = start(inbox.worker(move |webhook: VerifiedWebhook<Text>, _| {
        record.push(webhook);
        async { Ok(()) }
    }));
    seen.reaches(1).await;
    assert_eq!((&seen.all()[0].t, seen.all()[0].body()), (&direct.body, &body_of(&request)));
    direct.body
}

#[tokio::test]
async fn bytes_arrive_unchanged_in_any_framing() {
    let (app, seen) = recording(layer());
    let bodies: [&[u8]; 3] = [r#"{"t":"ñ雪🦀"}"#.as_bytes(), b"\xff\x00 not text\r\n", b""];
    for body in bodies {
        assert_eq!(send(&app, in_frames(delivery("1", body), 1)).await.status, 200);
        assert_eq!(seen.all().pop().unwrap().body(), body);
    }
}

#[tokio::test]
async fn the_limit_counts_what_arrives() {
    let (app, seen) = recording(layer().body_limit(100));
    let sized = |bytes: usize| delivery("1", " ".repeat(bytes));
    assert_eq!(send(&app, sized(101)).await.refusal(), (413, "too-large"));
    assert_eq!(send(&app, in_frames(sized(101), 7)).await.refusal(), (413, "too-large"));
    assert_eq!(
        send(&app, in_frames(with_header(sized(101), "content-length", "5"), 200)).await.status,
        413
    );
    assert_eq!(send(&app, with_header(sized(1), "content-length", "101")).await.status, 413);
    assert_eq!(seen.count(), 0);
    assert_eq!(send(&app, sized(100)).await.status, 200);
    assert_eq!(send(&app, in_frames(sized(100), 7)).await.status, 200);

    let (app, _) = recording(layer());
    assert_eq!(send(&app, sized(2 << 20)).await.status, 200);
    assert_eq!(send(&app, sized((2 << 20) + 1)).await.status, 413);
}

#[tokio::test]
async fn a_24_mb_github_body_meets_no_second_limit() {
    let signer = Signer::generate(Provider::github()).unwrap();
    let handler = |webhook: VerifiedWebhook<Text>, raw: Bytes| async move {
        format!("{} {}", webhook.t.len(), raw.len())
    };
    let app = Router::new()
        .route("/", post(handler).route_layer(WebhookLayer::new(signer.secrets().clone())));
    let request = signer.sign("/", format!(r#"{{"t":"{}"}}"#, "x".repeat(24_000_000))).unwrap();
    assert_eq!(send(&app, in_frames(request, 1 << 16)).await.answer(), (200, "24000000 24000008"));
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_the_whole_read() {
    let (app, _) = recording(layer());
    let dripping = |bytes: usize| {
        let drip = stream::repeat(()).take(bytes).then(|()| async {
            tokio::time::sleep(ms(990)).await;
            Ok::<_, Infallible>(" ")
        });
        delivery("1", " ".repeat(bytes)).map(|_| Body::from_stream(drip))
    };
    assert_eq!(send(&app, dripping(30)).await.status, 200);
    assert_eq!(send(&app, dripping(31)).await.refusal(), (408, "read-timeout"));
}

#[tokio::test]
async fn a_body_that_breaks_off_is_refused() {
    let broken = stream::iter([Ok("{}"), Err(std::io::Error::other("reset"))]);
    let request = delivery("1", "{}").map(|_| Body::from_stream(broken));
    assert_eq!(send(&recording(layer()).0, request).await.refusal(), (400, "read-failed"));
}

#[tokio::test(start_paused = true)]
async fn the_oldest_stalled_upload_makes_room() {
    let (app, _) = recording(layer().body_limit(100).buffer_budget(300));
    let mut uploads = Vec::new();
    for _ in 0..3 {
        let app = app.clone();
        uploads.push(tokio::spawn(async move { send(&app, stalled(100)).await }));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert!(!uploads[0].is_finished(), "exactly the budget is allowed");
    for _ in 0..5 {
        assert_eq!(send(&app, in_frames(delivery("1", " ".repeat(100)), 10)).await.status, 200);
    }

    let oldest = uploads.remove(0).await.unwrap();
    assert_eq!(
        (oldest.refusal(), oldest.headers.contains_key("retry-after")),
        ((503, "buffer-full"), true)
    );
    for upload in uploads {
        assert_eq!(upload.await.unwrap().status, 408, "finished uploads give their share back");
    }
}

#[tokio::test]
async fn gzip_works_behind_the_decompression_layer() {
    let gzipped = |body: String| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(body.as_bytes()).unwrap();
        with_header(delivery("1", body), "content-encoding", "gzip")
            .map(|_| Body::from(encoder.finish().unwrap()))
    };
    let app = typed_app(layer().body_limit(1000));
    let reply = send(&app, gzipped("{}".into())).await;
    assert!(
        reply.status == 415
            && reply.rejection.unwrap().to_string().contains("RequestDecompressionLayer")
    );

    let app = app.layer(RequestDecompressionLayer::new());
    assert_eq!(send(&app, gzipped(r#"{"t":"zip"}"#.into())).await.answer(), (200, "zip"));
    assert_eq!(send(&app, gzipped(" ".repeat(1001))).await.status, 413);
}

#[tokio::test]
async fn the_extractor_names_the_field_and_not_its_value() {
    let app = typed_app(layer());
    for body in ["", "nope", r#"{"t":"x"} trailing"#, r#"{"t":1,"#] {
        assert_eq!(
            send(&app, delivery("1", body)).await.answer(),
            (400, r#"{"error":"Body is not valid JSON"}"#)
        );
    }
    for (body, said) in [
        (r#"{"t":4242}"#, "`t`: invalid type, expected a string"),
        ("{}", "`.`: missing field `t`"),
    ] {
        let reply = send(&app, delivery("1", body)).await;
        assert_eq!(reply.refusal(), (422, "wrong-shape"));
        assert_eq!(
            reply.rejection.unwrap().to_string(),
            format!("the body does not fit the handler's type at {said}")
        );
    }
    assert_eq!(
        send(&recording(layer()).0, delivery("1", "nope")).await.status,
        200,
        "the layer parses nothing"
    );
}

#[tokio::test]
async fn deep_nesting_is_refused_by_the_parser_and_kept_by_the_inbox() {
    let nested = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let app = Router::new()
        .route("/hook", post(|_: VerifiedWebhook<Value>| async {}).route_layer(layer()));
    assert_eq!(send(&app, delivery("1", nested(127))).await.status, 200);
    assert_eq!(send(&app, delivery("1", nested(128))).await.status, 422);

    let store = MemoryStore::new();
    let inbox = Inbox::new("test", store.clone());
    let _worker = start(inbox.worker(|_: VerifiedWebhook<Value>, _| async { Ok(()) }));
    assert_eq!(send(&inbox_app(&inbox, layer()), delivery("1", nested(500_000))).await.status, 200);
    let dead = settled(&store, "1", Status::Dead).await;
    assert!(dead.note.unwrap().contains("recursion limit"));
    assert_eq!(store.detail(dead.number).await.unwrap().unwrap().event.body.len(), 1_000_000);
}

#[tokio::test]
async fn a_byte_order_mark_is_signed_and_stored_but_not_parsed() {
    let request = delivery("1", "\u{feff}{\"type\":\"bom\",\"t\":\"x\"}");
    assert_eq!(read_both_ways(&signer(), request.clone()).await, "x");
    let (app, seen) = recording(layer());
    send(&app, request).await;
    assert_eq!(seen.all()[0].event_type(), Some("bom"));
}

#[tokio::test]
async fn forms_parse_alike_in_the_extractor_and_the_inbox() {
    for (provider, body) in [
        (Provider::github(), "payload=%7B%22t%22%3A%22a+b%2Bc%22%7D"),
        (Provider::gitea(), "payload=%7B%22t%22%3A%22a+b%2Bc%22%7D"),
        (Provider::slack(), "command=%2Fdeploy&t=a+b%2Bc"),
        (Provider::twilio(), "payload=plain&t=a+b%2Bc&Note="),
    ] {
        let signer = Signer::generate(provider).unwrap();
        assert_eq!(read_both_ways(&signer, signer.sign("/hook", body).unwrap()).await, "a b+c");
    }
}

#[tokio::test]
async fn an_unsigned_content_type_cannot_turn_json_into_a_form() {
    let signer = Signer::generate(Provider::github()).unwrap();
    let body = r#"{"t":"real","title":"&payload=%7B%22t%22%3A%22forged%22%7D&"}"#;
    let request = with_header(
        signer.sign("/hook", body).unwrap(),
        "content-type",
        "application/x-www-form-urlencoded",
    );
    assert_eq!(read_both_ways(&signer, request).await, "real");
}

#[test]
fn only_a_large_body_leaves_the_runtimes_thread() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().max_blocking_threads(1).build().unwrap().block_on(async {
        // While the one blocking thread is taken, only work that is done in place can end.
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let (app, _) = recording(layer());
        let request = |bytes: usize| Box::pin(send(&app, delivery("1", vec![b' '; bytes])));

        assert_eq!(request(512 << 10).now_or_never().unwrap().status, 200);
        let mut large = request((512 << 10) + 1);
        assert!((&mut large).now_or_never().is_none());
        drop(release);
        assert_eq!(large.await.status, 200);
    });
}

#[tokio::test]
async fn a_form_in_another_encoding_is_an_error_and_not_a_wrong_letter() {
    let signer =
        tower_webhook::testing::Signer::generate(tower_webhook::Provider::github()).unwrap();
    let (app, seen) = recording(tower_webhook::WebhookLayer::new(signer.secrets().clone()));
    for form in ["name=Ren%E9e", "payload=%7B%22name%22%3A%22Ren%E9e%22%7D"] {
        send(&app, signer.sign("/", form).unwrap()).await;
        let webhook = seen.all().pop().unwrap();
        let error = webhook.parse::<std::collections::HashMap<String, String>>().unwrap_err();
        assert!(error.to_string().contains("not valid UTF-8") && webhook.body() == form, "{error}");
    }
}

#[tokio::test]
async fn complete_bodies_stay_in_the_budget_until_they_are_verified() {
    let (app, seen) = recording(layer().buffer_budget(8 << 20));
    let forged = with_header(delivery("x", vec![b' '; 2 << 20]), "webhook-id", "y");
    let flood = futures_util::future::join_all((0..500).map(|_| send(&app, forged.clone())));
    let (replies, genuine) = tokio::join!(flood, send(&app, delivery("1", "{}")));
    let evicted = replies.iter().filter(|reply| reply.refusal() == (503, "buffer-full")).count();
    assert!(evicted > 250, "only {evicted} were refused before their check");
    assert_eq!((genuine.status, seen.count()), (200, 1));
}
