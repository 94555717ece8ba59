//! The layer with a log subscriber at level `info`, as most applications run it.

use tracing::subscriber::set_default;

use crate::http::{by_hand, compare, verify_only};
use crate::inputs::{github_payloads, layer, order};
use crate::measure::table;

pub async fn run() {
    let _log = set_default(tracing_subscriber::fmt().with_writer(std::io::sink).finish());
    #[derive(serde::Deserialize)]
    struct Typed {
        r#type: Option<String>,
    }
    let apps = [
        verify_only(layer()),
        by_hand(|id, body| {
            let event_type =
                serde_json::from_slice(&body).ok().and_then(|event: Typed| event.r#type);
            tracing::info!(?id, ?event_type, status = 200, "delivery acknowledged");
            async { true }
        }),
    ];

    table(
        "With a log subscriber",
        "body | ours, µs | × leanest hand-written that logs id and type",
    );
    for (name, bodies) in [("2 KiB", vec![order(2048)]), ("GitHub's examples", github_payloads())] {
        let [ours, plain] = compare(&apps, &bodies).await;
        println!("| {name} | {ours:.2} | {:.2} |", ours / plain);
    }
}
