//! Headers as senders and proxies really send them.

use axum::Router;
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, WebhookLayer};

use crate::support::*;
use crate::vectors::Vector;

/// The request with these lines of a header: apart, and joined in both ways that proxies join them.
fn spellings(request: &Signed, name: &str, lines: &[&str]) -> [Signed; 3] {
    let name: http::HeaderName = name.parse().unwrap();
    [lines, &[&lines.join(", ")], &[&lines.join(",")]].map(|lines| {
        let mut request = request.clone();
        request.headers_mut().remove(&name);
        for line in lines {
            request.headers_mut().append(&name, line.parse().unwrap());
        }
        request
    })
}

async fn statuses(app: &Router, requests: [Signed; 3]) -> Vec<u16> {
    let replies = futures_util::future::join_all(requests.map(|request| send(app, request))).await;
    replies.iter().map(|reply| reply.status).collect()
}

#[tokio::test]
async fn any_header_may_be_repeated() {
    for vector in Vector::all().into_iter().filter(|vector| vector.valid) {
        let (request, now) = (vector.request(), unix(vector.now));
        let (app, seen) = recording(WebhookLayer::new(vector.secrets()).clock(move || now));
        send(&app, request.clone()).await;
        for (name, value) in request.headers() {
            let twice = spellings(&request, name.as_str(), &[value.to_str().unwrap(); 2]);
            assert_eq!(statuses(&app, twice).await, [200; 3], "{} {name}", vector.provider);
        }
        let all = seen.all();
        assert!(
            all.iter()
                .all(|seen| (seen.id(), seen.event_type()) == (all[0].id(), all[0].event_type()))
        );
    }
}

#[tokio::test]
async fn a_list_of_signatures_may_be_split_or_joined() {
    let (app, request) = (recording(layer()).0, delivery("1", "{}"));
    let right = request.headers()["webhook-signature"].to_str().unwrap();
    let wrong = "v1,AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    for (lines, status) in [
        (&[right, wrong][..], 200),
        (&[wrong, right], 200),
        (&["v1", &right[3..]], 200),
        (&[wrong, &right.replace("v1,", "v2,")], 400),
    ] {
        let requests = spellings(&request, "webhook-signature", lines);
        assert_eq!(statuses(&app, requests).await, [status; 3], "{lines:?}");
    }
}

#[tokio::test]
async fn a_header_with_two_meanings_is_refused() {
    for (provider, name, other) in [
        (Provider::github(), "x-github-delivery", "another"),
        (Provider::github(), "x-github-event", "another"),
        (Provider::github(), "x-hub-signature-256", "sha256=00"),
        (Provider::standard(), "webhook-id", "another"),
        (Provider::standard(), "webhook-timestamp", "1"),
        (Provider::stripe(), "stripe-signature", "t=1"),
        (Provider::paddle(), "paddle-signature", "ts=1"),
    ] {
        let signer = Signer::generate(provider).unwrap().event_type("push");
        let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()));
        let request = signer.sign("/", "{}").unwrap();
        let own = request.headers()[name].to_str().unwrap();
        for lines in [[own, other], [other, own]] {
            assert_eq!(
                statuses(&app, spellings(&request, name, &lines)).await,
                [400; 3],
                "{lines:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_plain_body_may_be_mislabelled() {
    let (strict, lenient) =
        (recording(layer()).0, recording(layer().allow_content_type("text/plain")).0);
    for (lines, status) in
        [(&["UTF-8"][..], 200), (&["identity", "utf8"], 200), (&["utf-8", "gzip"], 415)]
    {
        let requests = spellings(&delivery("1", "{}"), "content-encoding", lines);
        assert_eq!(statuses(&strict, requests).await, [status; 3], "{lines:?}");
    }
    let request = with_header(delivery("1", "{}"), "content-type", "Text/Plain;charset=UTF-8");
    assert_eq!(send(&strict, request.clone()).await.status, 415);
    assert_eq!(send(&lenient, request).await.status, 200);
}

#[tokio::test]
async fn shopify_may_send_5_mb() {
    let signer = Signer::generate(Provider::shopify()).unwrap();
    let (app, _) = recording(WebhookLayer::new(signer.secrets().clone()));
    let body = format!("\"{}\"", "x".repeat(5_000_000 - 2));
    assert_eq!(send(&app, signer.sign("/", body).unwrap()).await.status, 200);
}
