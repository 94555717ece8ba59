//! A request through axum, in process and over loopback.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Instant;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum_standardwebhooks::{SharedWebhook, StandardWebhook, Webhook};
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tower::layer::util::Identity;
use tower_webhook::testing::Signer;
use tower_webhook::{VerifiedWebhook, WebhookLayer};

use crate::floor;
use crate::inputs::{Order, SECRET, Signed, body_of, github_payloads, layer, order, secrets, sign};
use crate::measure::{interleave, size, table, time_requests};

pub fn verify_only(layer: WebhookLayer) -> Router {
    Router::new()
        .route("/hook", post(|_: VerifiedWebhook| async {}).route_layer(layer))
        .with_state(())
}

/// A handler that verifies by hand, and then does `work` with the id and the body.
pub fn by_hand<F>(work: impl Fn(&str, Bytes) -> F + Clone + Send + Sync + 'static) -> Router
where
    F: Future<Output = bool> + Send + 'static,
{
    let handler = move |request: Request| async move {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        match floor::verify(&head.headers, &body) {
            Some(id) if work(id, body.clone()).await => StatusCode::OK,
            _ => StatusCode::BAD_REQUEST,
        }
    };
    Router::new().route("/hook", post(handler)).with_state(())
}

/// The same with axum's own extractors, as most people would write it.
fn with_extractors() -> Router {
    let handler = |headers: HeaderMap, body: Bytes| async move {
        floor::verify(&headers, &body).map_or(StatusCode::BAD_REQUEST, |_| StatusCode::OK)
    };
    Router::new().route("/hook", post(handler)).with_state(())
}

fn peer() -> Router {
    let handler = post(|_: StandardWebhook<Bytes>| async {});
    Router::new()
        .route("/hook", handler)
        .with_state(SharedWebhook::new(Webhook::new(SECRET).unwrap()))
}

pub async fn compare<const N: usize>(apps: &[Router; N], bodies: &[String]) -> [f64; N] {
    let requests: Vec<Signed> =
        bodies.iter().map(|body| sign(&Signer::new(&secrets()), body)).collect();
    let calls = ((4 << 20) / (bodies[0].len() + 2000)).max(bodies.len());
    let request = |n: usize| requests[n % requests.len()].clone().map(Body::new);
    interleave(41, async |n| time_requests(&apps[n], calls, request).await).await
}

pub async fn run() {
    let leanest = by_hand(|_, _| async { true });
    let behind_a_layer = leanest.clone().route_layer(Identity::new());
    let apps = [verify_only(layer()), with_extractors(), leanest, behind_a_layer, peer()];
    table(
        "A request through axum, in process",
        "body | ours, µs | × hand-written | × leanest hand-written | × that behind an empty layer | `axum-standardwebhooks` takes",
    );
    let sized = [700, 2 << 10, 20 << 10].map(|bytes| (size(bytes), vec![order(bytes)]));
    for (name, bodies) in sized.iter().chain([&("GitHub's examples".to_owned(), github_payloads())])
    {
        let [ours, usual, floor, layered, peer] = compare(&apps, bodies).await;
        println!(
            "| {name} | {ours:.2} | {:.2} | {:.2} | {:.2} | {:.1}x |",
            ours / usual,
            ours / floor,
            ours / layered,
            peer / ours
        );
    }

    table(
        "The typed extractor",
        "body | ours, µs | × leanest hand-written with `serde_json::from_slice`",
    );
    let typed = post(|order: VerifiedWebhook<Order>| async { drop(black_box(order)) });
    let typed = [
        Router::new().route("/hook", typed.route_layer(layer())).with_state(()),
        by_hand(|_, body| async move { black_box(serde_json::from_slice::<Order>(&body)).is_ok() }),
    ];
    for (name, bodies) in &sized {
        let [ours, floor] = compare(&typed, bodies).await;
        println!("| {name} | {ours:.2} | {:.2} |", ours / floor);
    }

    table(
        "Over loopback HTTP, 2 KiB, 64 connections",
        "ours, a second | × hand-written | × leanest hand-written | × `axum-standardwebhooks` | a handler that verifies nothing, × `axum-standardwebhooks`",
    );
    let mut addresses = Vec::new();
    let [ours, usual, floor, _, peer] = apps;
    let unverified = Router::new().route("/hook", post(|_: Bytes| async {})).with_state(());
    for app in [ours, usual, floor, peer, unverified] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        addresses.push(listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
    }
    let wire = wire(&sign(&Signer::new(&secrets()), &order(2048)));
    let [ours, usual, floor, peer, unverified] =
        interleave(11, async |n| over_loopback(addresses[n], wire.clone()).await).await;
    println!(
        "| {ours:.0} | {:.2} | {:.2} | {:.2} | {:.2} |",
        ours / usual,
        ours / floor,
        ours / peer,
        unverified / peer
    );
}

pub fn wire(request: &Signed) -> Bytes {
    let lines = request
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()));
    let head = format!("POST /hook HTTP/1.1\r\n{}\r\n", lines.collect::<String>());
    [head.as_bytes(), &body_of(request)].concat().into()
}

/// The client shares the server's cores, so it is as small as can be: each answer is one read.
async fn over_loopback(address: SocketAddr, wire: Bytes) -> f64 {
    const EACH: usize = 500;
    let (started, mut senders) = (Instant::now(), JoinSet::new());
    for _ in 0..64 {
        let wire = wire.clone();
        senders.spawn(async move {
            let (mut socket, mut answer) = (TcpStream::connect(address).await.unwrap(), [0; 256]);
            for _ in 0..EACH {
                socket.write_all(&wire).await.unwrap();
                let length = socket.read(&mut answer).await.unwrap();
                assert!(
                    answer.starts_with(b"HTTP/1.1 200") && answer[..length].ends_with(b"\r\n\r\n")
                );
            }
        });
    }
    senders.join_all().await;
    (64 * EACH) as f64 / started.elapsed().as_secs_f64()
}
