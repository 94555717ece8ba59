//! Logs and metrics. The subscriber and the recorder are global, so this is a binary of its own,
//! with one test.

mod support;

use axum::Router;
use axum::routing::post;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use serde::Deserialize;
use support::log::Log;
use support::rig::Rig;
use support::servers::SqliteFile;
use support::*;
use tower_webhook::inbox::{InboxQuery, Status};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::Signer;
use tower_webhook::{DedupLayer, Inbox, Provider, Secrets, VerifiedWebhook, WebhookLayer};

#[derive(Deserialize)]
struct Payment {
    amount: u64,
}

#[tokio::test]
async fn telemetry() {
    let log = Log::default();
    tracing::subscriber::set_global_default(log.subscriber()).unwrap();

    one_id_leads_from_arrival_to_result(&log).await;
    each_attempt_is_logged_with_its_result(&log).await;
    nothing_secret_is_written_anywhere(&log).await;
    a_senders_text_stays_on_its_line(&log).await;
    a_missing_layer_is_an_error_that_names_the_fix(&log).await;
    tokio::time::pause();
    a_flood_of_forgeries_does_not_fill_the_log(&log).await;
    metrics_count_outcomes_and_take_only_unhandled_types_from_a_sender().await;
}

async fn one_id_leads_from_arrival_to_result(log: &Log) {
    let store = MemoryStore::new();
    let inbox = Inbox::new("payments", store.clone());
    let worker = start(inbox.worker(|_: VerifiedWebhook, _| async { Ok("applied") }));
    send(&inbox_app(&inbox, layer()), delivery("msg_1", r#"{"type":"paid"}"#)).await;
    settled(&store, "msg_1", Status::Processed).await;
    worker.stop().await;

    let text = log.take();
    assert_eq!(text.matches("this inbox is on a MemoryStore").count(), 1);
    let lines: Vec<&str> = text.lines().filter(|line| line.contains(r#"id="msg_1""#)).collect();
    assert_eq!(lines.len(), 2, "{text}");
    for (line, own) in lines.iter().zip([r#"outcome="stored""#, r#"outcome="processed""#]) {
        for field in
            [r#"endpoint="payments""#, r#"provider="standard""#, r#"event_type="paid""#, own]
        {
            assert!(line.contains(field), "{field} is not in {line}");
        }
    }
}

async fn each_attempt_is_logged_with_its_result(log: &Log) {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    rig.deliver("1").await;
    let worker =
        rig.worker(
            |_, attempt| async move { if attempt == 1 { Err("no mail")? } else { Ok("sent") } },
        );
    let worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));
    settled(&store, "1", Status::Processed).await;
    worker.stop().await;

    let text = log.take();
    for (level, said) in
        [("WARN", r#"attempt failed error="no mail""#), ("INFO", r#"event processed note="sent""#)]
    {
        assert!(text.lines().any(|line| line.contains(level) && line.contains(said)), "{text}");
    }
}

async fn nothing_secret_is_written_anywhere(log: &Log) {
    let (file, mut said, mut signatures) = (SqliteFile::new(), String::new(), Vec::new());
    let store = file.connect().await;
    for provider in [Provider::stripe(), Provider::github(), Provider::gitlab(), Provider::twilio()]
    {
        let secrets = Secrets::new(provider.clone(), ["MARKERsecret"]).unwrap();
        let layer = WebhookLayer::new(secrets.clone());
        let (inbox, dedup) =
            (Inbox::new(provider.name(), store.clone()), DedupLayer::new("d", store.clone()));
        let worker = inbox.worker(|payment: VerifiedWebhook<Payment>, _| async move {
            Ok(payment.amount.to_string())
        });
        let signer = Signer::new(&secrets).header("authorization", "Basic MARKERcredential");
        said += &format!("{secrets:?}{layer:?}{inbox:?}{dedup:?}{worker:?}{signer:?}{store:?}");
        let worker = start(worker);

        let handler =
            post(|webhook: VerifiedWebhook<Payment>| async move { format!("{webhook:?}") });
        let forger = Signer::new(&Secrets::new(provider, ["MARKERother"]).unwrap());
        for app in [
            inbox_app(&inbox, layer.clone()),
            Router::new().route("/hook", handler.route_layer((layer, dedup))),
        ] {
            for body in [
                r#"{"amount":"MARKERpayload"}"#,
                r#"{"amount":1,"x":"MARKERpayload"}"#,
                "{MARKERpayload",
            ] {
                for signer in [&signer, &forger] {
                    let request = signer.sign("/hook?key=MARKERquery", body).unwrap();
                    let values = request
                        .headers()
                        .iter()
                        .filter(|(name, _)| name.as_str().contains("signature"));
                    signatures.extend(
                        values.map(|(_, value)| {
                            value.to_str().unwrap()[value.len() - 20..].to_owned()
                        }),
                    );
                    let reply = send(&app, request).await;
                    said += &format!(
                        "{reply:?}{}",
                        reply.rejection.as_ref().map_or(String::new(), ToString::to_string)
                    );
                }
            }
        }
        eventually("the worker", async || {
            (count(&store, Status::Received).await == 0).then_some(())
        })
        .await;
        worker.stop().await;
    }
    for summary in store.list(&Default::default()).await.unwrap() {
        let detail = store.detail(summary.number).await.unwrap().unwrap();
        said += &format!("{detail:?}{}", detail.event.headers);
    }
    said += &format!("{:?}", Secrets::new(Provider::standard(), ["MARKER!"]));
    said += &log.take();

    assert!(
        said.contains("event is dead") && said.contains("wrong-shape") && said.contains("no-match")
    );
    for marker in signatures.iter().map(String::as_str).chain(["MARKER", "77, 65, 82, 75"]) {
        assert_eq!(said.lines().find(|line| line.contains(marker)), None);
    }
}

async fn a_senders_text_stays_on_its_line(log: &Log) {
    let handler = post(|_: VerifiedWebhook<std::collections::HashMap<String, String>>| async {});
    let app = Router::new().route("/hook", handler.route_layer(layer()));
    send(&app, delivery("\u{9b}2J", r#"{"type":"a\nFORGED\u001b","b\nFORGED":1}"#)).await;
    let text = log.take();
    assert!(
        text.contains("FORGED")
            && !text.contains("\nFORGED")
            && !text.contains(['\u{1b}', '\u{9b}']),
        "{text:?}"
    );
}

async fn a_missing_layer_is_an_error_that_names_the_fix(log: &Log) {
    send(&Router::new().route("/hook", post(|_: VerifiedWebhook| async {})), delivery("1", "{}"))
        .await;
    assert!(
        log.take()
            .lines()
            .any(|line| line.contains("ERROR") && line.contains("route_layer(WebhookLayer::new"))
    );
}

async fn a_flood_of_forgeries_does_not_fill_the_log(log: &Log) {
    let (app, _) = recording(layer());
    let forged = with_header(delivery("1", "{}"), "webhook-id", "2");
    for _ in 0..1000 {
        send(&app, forged.clone()).await;
    }
    send(&app, with_header(forged.clone(), "webhook-timestamp", "1")).await;
    let text = log.take();
    assert_eq!((text.matches("no-match").count(), text.matches("clock-skew").count()), (20, 1));

    tokio::time::advance(ms(60_000)).await;
    send(&app, forged).await;
    assert!(log.take().contains("unlogged=980"));
}

async fn metrics_count_outcomes_and_take_only_unhandled_types_from_a_sender() {
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();

    let inbox = Inbox::new("m", MemoryStore::new());
    let app = inbox_app(&inbox, layer().endpoint("m"));
    let handlers = inbox.handlers(()).on("sender", |webhook: VerifiedWebhook, _, ()| async move {
        match webhook.id() {
            "dies" => Err(tower_webhook::inbox::Failure::permanent("no")),
            "waits" => Err(tower_webhook::inbox::Failure::retry_after(ms(600_000), "later")),
            _ => Ok(()),
        }
    });
    let _worker = start(handlers.worker());
    send(&app, delivery("unhandled", r#"{"type":"refund"}"#)).await;
    for id in ["fine", "fine", "dies", "waits"] {
        send(&app, delivery(id, r#"{"type":"SENDER"}"#)).await;
    }
    send(&app, with_header(delivery("1", "{}"), "webhook-id", "SENDER")).await;
    tokio::time::sleep(ms(12_000)).await;

    let mut lines: Vec<String> = (snapshots.snapshot().into_vec().into_iter())
        .map(|(key, _, _, value)| {
            let labels: Vec<&str> = key.key().labels().map(|label| label.value()).collect();
            let value = match value {
                DebugValue::Counter(count) => count as f64,
                DebugValue::Gauge(value) if key.key().name().contains("oldest") => {
                    f64::from(u8::from(*value >= 0.0))
                }
                DebugValue::Gauge(value) => *value,
                DebugValue::Histogram(samples) => samples.len() as f64,
            };
            format!("{} {} {value}", key.key().name(), labels.join(","))
        })
        .collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "webhook_answer_seconds m,standard 6",
            "webhook_attempt_seconds m 4",
            "webhook_attempts_total m,dead 1",
            "webhook_attempts_total m,failed 1",
            "webhook_attempts_total m,processed 2",
            "webhook_backlog_events m 1",
            "webhook_dead_events m 1",
            "webhook_deliveries_total m,standard,duplicate,,1 1",
            "webhook_deliveries_total m,standard,refused,no-match, 1",
            "webhook_deliveries_total m,standard,stored,,1 4",
            "webhook_oldest_waiting_seconds m 1",
            "webhook_unhandled_events m,other 0",
            "webhook_unhandled_events m,refund 1",
        ]
    );
}
