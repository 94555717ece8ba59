//! What the layer refuses from a request's head, and where it can be mounted.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::{post, post_service};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::Full;
use tower::{ServiceBuilder, ServiceExt};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::{Clock, Signer};
use tower_webhook::{DedupLayer, Inbox, Provider, Secrets, VerifiedWebhook, WebhookLayer};

use crate::support::*;

const NOW: u64 = 1_800_000_000;

#[tokio::test]
async fn a_valid_delivery_reaches_the_handler_whole() {
    let (app, seen) = recording(layer().clock(|| unix(NOW)));
    let request =
        signer().id("msg_1").at(unix(NOW)).header("x-extra", "1").sign("/", r#"{"type":"a.b"}"#);
    assert_eq!(send(&app, request.unwrap()).await.status, 200);

    let webhook = &seen.all()[0];
    assert_eq!((webhook.id(), webhook.event_type()), ("msg_1", Some("a.b")));
    assert_eq!((webhook.provider(), webhook.tenant()), ("standard", None));
    assert_eq!(webhook.timestamp(), Some(unix(NOW)));
    assert_eq!(webhook.headers()["x-extra"], "1");
    let key = webhook.idempotency_key();
    assert_eq!((key.len(), &key[14..15]), (36, "8"));
}

#[tokio::test]
async fn forgeries_all_get_the_same_answer_and_a_typed_cause() {
    let (app, seen) = recording(layer());
    let stranger = Signer::new(&Secrets::new(Provider::standard(), [OTHER_SECRET]).unwrap());
    let stripe = Signer::generate(Provider::stripe()).unwrap();
    let without = |name: &str| {
        let mut request = delivery("1", "{}");
        request.headers_mut().remove(name);
        request
    };
    for (request, cause) in [
        (stranger.sign("/", "{}").unwrap(), "no-match"),
        (delivery("1", r#"{"amount":1}"#).map(|_| r#"{"amount":9}"#.into()), "no-match"),
        (with_header(delivery("1", "{}"), "webhook-id", "2"), "no-match"),
        (with_header(delivery("1", "{}"), "webhook-signature", "v1,"), "no-match"),
        (with_header(delivery("1", "{}"), "webhook-signature", "v2,AAAA"), "malformed"),
        (with_header(delivery("1", "{}"), "webhook-signature", ""), "missing-header"),
        (without("webhook-signature"), "missing-header"),
        (without("webhook-timestamp"), "missing-header"),
        (without("webhook-id"), "missing-header"),
        (stripe.sign("/", "{}").unwrap(), "wrong-provider"),
    ] {
        let reply = send(&app, request).await;
        assert_eq!(reply.refusal(), (400, cause));
        assert_eq!(reply.body, r#"{"error":"Invalid webhook signature"}"#);
        assert_eq!(reply.headers["content-type"], "application/json");
    }
    assert_eq!(seen.count(), 0);
}

#[tokio::test]
async fn timestamps_are_held_to_the_tolerance() {
    let clock = Clock::at(unix(NOW) + ms(999));
    let (app, _) = recording(layer().clock(clock.reader()));
    let at = |seconds: u64| signer().at(unix(seconds)).sign("/", "{}").unwrap();
    for seconds in [NOW - 300, NOW - 299, NOW + 299, NOW + 300] {
        assert_eq!(send(&app, at(seconds)).await.status, 200);
    }
    for (seconds, said) in [(NOW - 301, "301 s in the past"), (NOW + 301, "301 s in the future")] {
        let reply = send(&app, at(seconds)).await;
        assert_eq!(reply.refusal(), (400, "clock-skew"));
        assert!(reply.rejection.unwrap().to_string().contains(said));
    }
    for odd in [
        format!("{NOW}000"),
        "-1".into(),
        format!("+{NOW}"),
        "9".repeat(25),
        format!("{NOW}.0"),
        "".into(),
    ] {
        assert_eq!(
            send(&app, with_header(at(NOW), "webhook-timestamp", &odd)).await.refusal(),
            (400, "malformed")
        );
    }
    clock.advance(Duration::from_secs(1));
    assert_eq!(send(&app, at(NOW - 300)).await.status, 400);

    let (lenient, _) =
        recording(layer().clock(clock.reader()).tolerance(Duration::from_secs(3600)));
    assert_eq!(send(&lenient, at(NOW - 3000)).await.status, 200);
}

#[tokio::test]
async fn any_signature_in_a_list_may_match() {
    let (app, _) = recording(layer());
    let request = delivery("1", "{}");
    let (right, wrong) = (
        request.headers()["webhook-signature"].to_str().unwrap(),
        format!("v1,{}=", "A".repeat(43)),
    );
    let listed = |list: String| with_header(request.clone(), "webhook-signature", &list);
    assert_eq!(send(&app, listed(format!("v9,zz junk {wrong} {right}"))).await.status, 200);
    assert_eq!(send(&app, listed(right.trim_end_matches('=').into())).await.status, 200);
    assert_eq!(send(&app, listed(right[..3 + 16].into())).await.status, 400, "a right beginning");
    let padded = |length: usize| format!("{}{right}", " ".repeat(length - right.len()));
    assert_eq!(send(&app, listed(padded(65_536))).await.status, 200);
    assert_eq!(send(&app, listed(padded(65_537))).await.refusal(), (400, "malformed"));

    let stripe = Signer::generate(Provider::stripe()).unwrap();
    let (app, _) = recording(WebhookLayer::new(stripe.secrets().clone()));
    let request = stripe.sign("/", "{}").unwrap();
    let (time, right) =
        request.headers()["stripe-signature"].to_str().unwrap().split_once(",v1=").unwrap();
    let wrong = "0".repeat(64);
    for (list, status) in [
        (format!("{time},v1={right},v1={wrong}"), 200),
        (format!("v1={wrong}, v1={}, {time}", right.to_uppercase()), 200),
        (format!("{time},v0={right}"), 400),
        (format!("v1={right}"), 400),
    ] {
        assert_eq!(
            send(&app, with_header(request.clone(), "stripe-signature", &list)).await.status,
            status,
            "{list}"
        );
    }
}

#[tokio::test]
async fn content_types_match_as_media_types() {
    let (app, _) = recording(layer());
    let typed = |value: &str| with_header(delivery("1", "{}"), "content-type", value);
    for value in [
        "application/json; charset=UTF-8",
        "Application/JSON",
        "application/vnd.demo+json",
        "application/json ;x=y",
    ] {
        assert_eq!(send(&app, typed(value)).await.status, 200, "{value}");
    }
    for value in ["text/plain", "application/jsonp", "application/x-www-form-urlencoded", ""] {
        assert_eq!(
            send(&app, typed(value)).await.answer(),
            (415, r#"{"error":"Expected application/json"}"#)
        );
    }
}

#[tokio::test]
async fn checks_run_in_order_and_before_the_body_is_read() {
    let (app, _) = recording(layer().body_limit(10));
    let unreadable = || {
        let body = futures_util::stream::poll_fn(
            |_| -> std::task::Poll<Option<Result<Bytes, Infallible>>> {
                panic!("the body was read")
            },
        );
        Body::from_stream(body)
    };
    let mut request =
        Request::put("/").header("content-length", "11").header("content-encoding", "gzip");
    request = request.header("content-type", "text/plain");
    let mut request = request.body(()).unwrap();

    let reply = send(&app, request.clone().map(|()| unreadable())).await;
    assert_eq!(
        (reply.refusal(), &reply.headers["allow"]),
        ((405, "method"), &"POST".parse().unwrap())
    );
    *request.method_mut() = http::Method::POST;
    for (refusal, name, mended) in [
        ((415, "content-type"), "content-type", "application/json"),
        ((415, "content-encoding"), "content-encoding", "identity"),
        ((413, "too-large"), "content-length", "10"),
        ((400, "missing-header"), "webhook-signature", "v1,AAAA"),
        ((400, "missing-header"), "webhook-timestamp", "1"),
        ((400, "clock-skew"), "x-end", ""),
    ] {
        assert_eq!(send(&app, request.clone().map(|()| unreadable())).await.refusal(), refusal);
        request.headers_mut().insert(name, mended.parse().unwrap());
    }
}

#[tokio::test]
async fn the_allowlist_acknowledges_other_types_and_stores_nothing() {
    let store = MemoryStore::new();
    let app = inbox_app(&Inbox::new("test", store.clone()), layer().event_types(["paid"]));
    let ignored = send(&app, delivery("other", r#"{"type":"refunded"}"#)).await;
    assert_eq!(ignored.answer(), (200, r#"{"received":true,"ignored":true}"#));
    assert!(find(&store, "other").await.is_none());
    for (id, body) in [("paid", r#"{"type":"paid"}"#), ("of no type", "{}")] {
        assert_eq!(send(&app, delivery(id, body)).await.answer(), (200, FIRST_TIME));
    }
    assert_eq!(send(&app, with_header(delivery("x", "{}"), "webhook-id", "y")).await.status, 400);
}

#[tokio::test]
async fn it_mounts_everywhere() {
    let echo = |webhook: VerifiedWebhook, body: Bytes| async move {
        assert_eq!(webhook.body(), &body);
        body
    };
    for app in [
        Router::new().route("/hook", post(echo)).layer(layer()),
        Router::new().route("/hook", post(echo)).route_layer(layer()),
        Router::new().route("/hook", post(echo).layer(layer())),
        Router::new().route("/hook", post(echo).route_layer(ServiceBuilder::new().layer(layer()))),
    ] {
        assert_eq!(send(&app, delivery("1", "[1]")).await.answer(), (200, "[1]"));
        assert_eq!(send(&app, delivery("1", "[1]").map(|_| Full::from("[2]"))).await.status, 400);
    }

    let plain = ServiceBuilder::new().layer(layer()).service_fn(async |request: Signed| {
        let id = request.extensions().get::<VerifiedWebhook>().unwrap().id().to_owned();
        Ok::<_, Infallible>(Response::new(id))
    });
    assert_eq!(
        Reply::of(plain.oneshot(delivery("7", "")).await.unwrap()).await.answer(),
        (200, "7")
    );
}

#[tokio::test]
async fn an_empty_allowlist_is_reported_at_once_and_drops_nothing() {
    let log = crate::support::log::Log::default();
    let layer = tracing::subscriber::with_default(log.subscriber(), || layer().event_types([" "]));
    assert!(log.take().contains("ERROR"));
    let (app, seen) = recording(layer);
    send(&app, delivery("1", r#"{"type":"paid"}"#)).await;
    assert_eq!(seen.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_holds_no_permit_of_the_inner_service() {
    // It panics if it is called without having been readied.
    let limited = ServiceBuilder::new()
        .layer((layer(), DedupLayer::new("test", MemoryStore::new())))
        .concurrency_limit(1)
        .service_fn(async |_: Signed| Ok::<_, Infallible>(Response::new(String::new())));
    let nothing = futures_util::stream::pending::<Result<Bytes, Infallible>>;
    let stalled = delivery("1", "{}").map(|_| axum::body::Body::from_stream(nothing()));
    let mut stalled = Box::pin(limited.clone().oneshot(stalled));
    assert!(stalled.as_mut().now_or_never().is_none());

    let genuine = tokio::time::timeout(ms(1), limited.oneshot(delivery("2", "{}")));
    assert_eq!(genuine.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn without_the_layer_everything_fails_closed() {
    let dedup = || DedupLayer::new("test", MemoryStore::new());
    for route in [
        post(|_: VerifiedWebhook| async {}),
        post(|| async {}).route_layer(dedup()),
        post(|| async {}).route_layer((dedup(), layer())),
        post_service(Inbox::new("test", MemoryStore::new())),
    ] {
        let reply = send(&Router::new().route("/hook", route), delivery("1", "{}")).await;
        assert_eq!(reply.refusal(), (500, "missing-layer"));
    }
}
