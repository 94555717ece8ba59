//! Attempts in OpenTelemetry.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tower::{Layer, ServiceExt};
use tower_webhook::inbox::{Attempt, Worker};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::{self, Signer};
use tower_webhook::{Inbox, Provider, VerifiedWebhook, WebhookLayer};
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

fn trace_context() -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
    headers.remove("traceparent")
}

fn attempt_span(event: &VerifiedWebhook) -> Span {
    let span = tracing::info_span!("attempt", id = event.id(), otel.status_code = Empty);
    if let Some(parent) = event.headers().get("traceparent").and_then(|value| value.to_str().ok()) {
        let headers = HashMap::from([("traceparent".to_owned(), parent.to_owned())]);
        span.set_parent(TraceContextPropagator::new().extract(&headers)).ok();
    }
    span
}

/// The spans of a delivery whose handler succeeds and whose follow-up fails.
async fn spans(configure: fn(Worker<MemoryStore>) -> Worker<MemoryStore>) -> Vec<SpanData> {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let traces = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(traces));

    let signer = Signer::generate(Provider::standard()).unwrap();
    let inbox = Inbox::new("test", MemoryStore::new()).trace_context(trace_context);
    let service = WebhookLayer::new(signer.secrets().clone()).layer(inbox.clone());
    service.oneshot(signer.id("1").sign("/", "{}").unwrap()).await.unwrap();

    let handlers = inbox
        .handlers(())
        .on("*", async |_: VerifiedWebhook, attempt: Attempt<_>, ()| attempt.follow_up("mail", &()))
        .on_follow_up("mail", async |(): (), _, ()| Err::<(), _>("the mail server is down"));
    testing::run_worker(configure(handlers.worker()), testing::event("{}").id("1")).await;
    exporter.get_finished_spans().unwrap()
}

#[tokio::test]
async fn attempts_continue_the_deliverys_trace_and_a_failed_one_is_an_error() {
    let failed = |spans: &[SpanData]| -> Vec<bool> {
        let attempts = spans.iter().filter(|span| span.name == "attempt");
        attempts.map(|span| matches!(span.status, Status::Error { .. })).collect()
    };
    assert_eq!(failed(&spans(|worker| worker).await), [false, true]);

    let spans = spans(|worker| worker.make_span_with(attempt_span)).await;
    assert_eq!(failed(&spans), [false, true]);
    let delivery = &spans.iter().find(|span| span.name == "delivery").unwrap().span_context;
    for attempt in spans.iter().filter(|span| span.name == "attempt") {
        assert_eq!(attempt.span_context.trace_id(), delivery.trace_id());
        assert_eq!(attempt.parent_span_id, delivery.span_id());
    }
}
