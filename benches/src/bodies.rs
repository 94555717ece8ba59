//! How time and memory grow with a body, its frames and the number of secrets.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, Secrets, WebhookLayer};

use crate::http::verify_only;
use crate::inputs::{SECRET, Signed, body_of, layer, order, secrets, sign};
use crate::measure::{interleave, memory, size, table, time_requests};

/// Each frame is a new buffer, and other tasks get a turn now and then, as with a socket.
fn in_frames(request: &Signed, frame: usize) -> http::Request<Body> {
    let body = body_of(request);
    let frames = stream::iter((0..body.len()).step_by(frame)).then(move |start| {
        let frame = Bytes::copy_from_slice(&body[start..body.len().min(start + frame)]);
        async move {
            tokio::task::consume_budget().await;
            Ok::<_, Infallible>(frame)
        }
    });
    request.clone().map(|_| Body::from_stream(frames))
}

pub async fn run() {
    let signer = Signer::new(&secrets());
    let three = [Secrets::generate().unwrap(), Secrets::generate().unwrap(), SECRET.to_owned()];
    let three = verify_only(
        WebhookLayer::new(Secrets::new(Provider::standard(), three).unwrap()).body_limit(32 << 20),
    );
    let one = verify_only(layer());

    table(
        "Body size through the layer, in µs",
        "body | whole | in 1,400-byte frames | whole, last of three secrets",
    );
    for bytes in [200, 2 << 10, 64 << 10, 1 << 20, 25 << 20] {
        let request = sign(&signer, &order(bytes));
        let calls = ((2 << 20) / (bytes + 2000)).max(1);
        let [whole, framed, rotating] = interleave(11, async |n| match n {
            1 => time_requests(&one, calls, |_| in_frames(&request, 1400)).await,
            _ => {
                time_requests([&one, &three][n / 2], calls, |_| request.clone().map(Body::new))
                    .await
            }
        })
        .await;
        println!("| {} | {whole:.1} | {framed:.1} | {rotating:.1} |", size(bytes));
    }

    let request = sign(&signer, &format!("\"{}\"", "x".repeat(25 << 20)));
    let (growth, stall) = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            // Resets the peak.
            std::fs::write("/proc/self/clear_refs", "5").unwrap();
            let before = memory(std::process::id(), "VmRSS");
            let large = tokio::spawn(async move {
                time_requests(&one, 1, |_| in_frames(&request, 16 << 10)).await
            });
            let mut stall = Duration::ZERO;
            while !large.is_finished() {
                let asked = Instant::now();
                tokio::task::yield_now().await;
                stall = stall.max(asked.elapsed());
            }
            (memory(std::process::id(), "VmHWM") - before, stall)
        })
    })
    .join()
    .unwrap();
    println!(
        "\nA 25 MiB body in frames raised peak memory by {growth:.0} MiB, and held up another task on \
         the same single thread for at most {:.1} ms.",
        stall.as_secs_f64() * 1e3
    );
}
