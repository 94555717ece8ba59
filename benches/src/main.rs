//! Run by `benches/run`, which starts the servers.

mod accept;
mod bodies;
mod databases;
mod dedup;
mod drain;
mod floor;
mod growth;
mod http;
mod incident;
mod inputs;
mod lanes;
mod latency;
mod logging;
mod measure;
mod receivers;
mod scale;
mod schemes;
mod soak;
mod tools;
mod verify;
mod whole;

#[tokio::main]
async fn main() {
    let named: Vec<String> = std::env::args().skip(1).collect();
    let is_named = |section: &str| named.iter().any(|name| name == section);
    let wanted = |section: &str| named.is_empty() || is_named(section);

    #[cfg(feature = "metrics")]
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();

    if wanted("whole") {
        whole::run().await;
    }
    if wanted("network") {
        whole::with_latency().await;
    }
    if wanted("one-sender") {
        whole::one_sender().await;
    }
    if wanted("features") {
        whole::with_features().await;
    }
    if wanted("metrics") {
        whole::with_or_without_metrics().await;
    }
    if wanted("demo") {
        soak::steady().await;
    }
    if wanted("verify") {
        verify::run().await;
    }
    if wanted("schemes") {
        schemes::run().await;
    }
    if wanted("http") {
        http::run().await;
    }
    if wanted("bodies") {
        bodies::run().await;
    }
    if wanted("growth") {
        growth::run().await;
    }
    if wanted("dedup") {
        dedup::run().await;
    }
    if wanted("accept") {
        accept::run().await;
    }
    if wanted("drain") {
        drain::run().await;
    }
    if wanted("lanes") {
        lanes::run().await;
    }
    if wanted("scale") {
        scale::run().await;
    }
    if wanted("tools") {
        tools::run().await;
    }
    if wanted("incident") {
        incident::run().await;
    }
    // Last, since a subscriber once set makes every log call dearer.
    if wanted("logging") {
        logging::run().await;
    }
    if is_named("soak") {
        soak::ten_minutes().await;
    }
}
