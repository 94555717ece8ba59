//! `tower-webhook events`, against the demo.

use serde_json::{Value, json};
use tower_webhook::Inbox;
use tower_webhook::inbox::store::{EndpointUpdate, Retention};
use tower_webhook::inbox::{Filter, InboxStore, Status};
use tower_webhook::store::PostgresStore;

use crate::support::effects::Effects;
use crate::support::process::*;
use crate::support::servers::{SqliteFile, postgres_url};
use crate::support::*;

pub(crate) async fn events(database: &str, args: &str) -> Ran {
    run(command(&["events"]).args(args.split(' ')).env("DATABASE_URL", database), b"").await
}

pub(crate) fn ids(ran: &Ran) -> Vec<Value> {
    ran.objects().iter().map(|event| event["id"].clone()).collect()
}

async fn an_operators_day(database: &str, store: impl Effects) {
    let demo = Process::spawn(&mut demo(database));
    let url = demo.url().await;
    let events = async |args: &str| events(database, args).await;
    let broken = json!({ "type": "payment.captured", "data": {} });
    for (id, event, status) in [
        ("ok", &payment("o", 5), Status::Processed),
        ("bad1", &broken, Status::Dead),
        ("bad2", &broken, Status::Dead),
    ] {
        post(&url, id, event).await;
        settled(&store, id, status).await;
    }

    let listed = events("list --json").await.objects();
    let fields =
        ["id", "endpoint", "type", "status", "attempts"].map(|name| listed[2][name].clone());
    assert_eq!(json!(fields), json!(["ok", "payments", "payment.captured", "processed", 1]));
    assert_eq!(
        ids(&events("list --json --status DEAD --since 1h --type payment.captured").await),
        ["bad2", "bad1"]
    );
    assert_eq!(ids(&events("list --json --limit 1 --endpoint payments").await), ["bad2"]);
    assert!(ids(&events("list --json --since 2999-01-01").await).is_empty());
    assert_eq!(events("list").await.out.lines().count(), 4);
    assert_eq!(events("stats --json").await.objects()[0]["dead"], 2);

    let shown = events("show bad1").await.out;
    assert!(
        shown.contains("dead after attempt 1")
            && shown.contains("missing field `order_id`")
            && !shown.contains("\"data\"")
    );
    assert!(events("show bad1 --body").await.out.contains(&broken.to_string()));
    assert_eq!(events("show bad1 --raw").await.out, broken.to_string());
    assert_eq!(events("show nothing").await.code, 1);

    for refused in [
        "replay ok",
        "replay --status processed",
        "discard ok",
        "--endpoint other replay --force --number 1",
        "replay bad1 nothing",
    ] {
        assert_eq!(events(refused).await.code, 1, "{refused}");
    }
    assert_eq!(events("replay").await.code, 2);
    let skipped = events("replay --since 1h --dry-run").await.err;
    assert!(
        skipped.contains("1 skipped. At least one was skipped because it has already"),
        "{skipped}"
    );
    assert_eq!(ids(&events("replay --json --since 1h --dry-run").await), ["bad2", "bad1"]);
    assert_eq!(
        events("show bad1 --json").await.objects()[0]["timeline"].as_array().unwrap().len(),
        2
    );
    assert_eq!(events("replay ok --force").await.out, "ok replayed\n");
    eventually("the forced replay", async || {
        order(&url, "o").await.filter(|order| order["captured"] == 10)
    })
    .await;
    assert_eq!(ids(&events("replay --json --status dead").await), ["bad2", "bad1"]);
    settled(&store, "bad1", Status::Dead).await;
    settled(&store, "bad2", Status::Dead).await;
    assert_eq!(events("discard bad2").await.code, 0);

    let other = inbox_app(&Inbox::new("other", store.clone()), layer());
    send(&other, delivery("bad1", "{}")).await;
    let ambiguous = events("show bad1").await;
    assert!(ambiguous.code == 2 && ambiguous.err.contains("--endpoint"));
    let number = events("show bad1 --json --endpoint other").await.objects()[0]["number"].clone();
    assert_eq!(events(&format!("discard --number {number}")).await.code, 0);

    let keep_for = async |days: u64| {
        let kept = std::time::Duration::from_secs(days * 24 * 3600);
        store
            .update_endpoint(
                "payments",
                EndpointUpdate::ExtendRetention(Retention { bodies: kept, keys: kept }),
            )
            .await
            .unwrap();
    };
    let bodies = async || {
        let all = store.list(&Filter::default()).await.unwrap();
        all.iter().filter(|event| !event.pruned).count()
    };
    keep_for(90).await;
    store.execute("UPDATE webhook_inbox_states SET updated_at = updated_at - 864000000").await;
    let unknown = events("prune").await;
    assert!(unknown.err.contains("other: no worker has recorded a retention"), "{}", unknown.err);
    assert_eq!(bodies().await, 4, "ten days are within the workers' retention");
    store.execute("UPDATE webhook_endpoints SET body_retention = NULL, key_retention = NULL").await;
    keep_for(9).await;
    let preview = events("prune --keys 30d --dry-run --json --endpoint payments").await.objects();
    assert_eq!(
        (&preview[0]["bodies"], &preview[0]["events"], bodies().await),
        (&json!(2), &json!(0), 4)
    );
    events("prune --keys 30d").await;
    assert_eq!(bodies().await, 2);
    events("prune --keys 0s").await;
    assert_eq!(ids(&events("list --json").await), ["bad1"]);

    let hostile = "\u{1b}]0;x\u{7}\u{9b}2J\u{7f}\u{202e}\r";
    post(&url, "\u{9b}31m", &json!({ "type": hostile })).await;
    settled(&store, "\u{9b}31m", Status::Processed).await;
    for args in [
        "list",
        "list --json",
        "show \u{9b}31m --body",
        "show \u{9b}31m --body --json",
        "replay \u{9b}31m",
    ] {
        let ran = events(args).await;
        let printed = format!("{}{}", ran.out, ran.err);
        assert!(
            printed.contains("31m")
                && !printed.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
            "{printed:?}"
        );
    }
    assert_eq!(events("list --json --limit 1").await.objects()[0]["type"], hostile);
}

#[tokio::test]
async fn on_sqlite() {
    let file = SqliteFile::new();
    an_operators_day(&file.url, file.connect().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    let url = postgres_url().await;
    an_operators_day(&url, PostgresStore::connect(&url).await.unwrap()).await;
}

#[tokio::test]
async fn a_mistyped_path_makes_no_database() {
    let file = SqliteFile::new();
    let ran = events(&format!("{}?mode=rwc", file.url), "list").await;
    assert!(ran.code == 2 && ran.err.contains("no such file"), "{}", ran.err);
    assert_eq!(std::fs::read_dir(file.folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn lists_and_changes_go_past_one_page() {
    let file = SqliteFile::new();
    let app = inbox_app(&Inbox::new("test", file.connect().await), layer());
    futures_util::future::join_all((0..1200).map(|n| send(&app, delivery(&n.to_string(), "{}"))))
        .await;
    assert_eq!(events(&file.url, "list").await.out.lines().count(), 51);
    assert_eq!(events(&file.url, "discard --status received").await.err, "1200 discarded.\n");
    assert_eq!(events(&file.url, "list --json --status discarded").await.objects().len(), 1200);
}

#[tokio::test]
async fn import_reads_files_as_people_save_them() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let import = async |args: &str, input: String| {
        let mut command = command(&["events", "import", "--json", "-"]);
        run(command.args(args.split(' ')).env("DATABASE_URL", &file.url), input.as_bytes()).await
    };
    let [a, b] = ["a", "b"].map(|id| json!({ "id": id, "object": "event", "data": {} }));
    let page = |events: &[&Value]| json!({ "object": "list", "data": events });
    for (n, text) in [
        format!("{a}\n{b}\n"),
        format!("\u{feff}{a}\r\n\r\n{b}"),
        format!("{:#}", json!([a, b])),
        format!("{:#}", page(&[&b, &a])),
        format!("{}\n{}", page(&[&b]), page(&[&a])),
    ]
    .into_iter()
    .enumerate()
    {
        let args = format!("--provider stripe --endpoint {n} --tenant t");
        assert_eq!(import(&args, text.clone()).await.objects()[0]["imported"], 2, "{text}");
        assert_eq!(import(&args, text).await.objects()[0]["duplicates"], 2);
        assert_eq!(
            ids(&events(&file.url, &format!("list --json --endpoint {n}")).await),
            ["b", "a"]
        );
    }
    assert!(events(&file.url, "show a --endpoint 0").await.out.contains("imported"));

    let keyed = Inbox::new("keyed", store.clone()).one_at_a_time(|_| None);
    send(&inbox_app(&keyed, layer()), delivery("1", "{}")).await;
    let is_known = async || store.endpoint("keyed").await.unwrap().has_rules.then_some(());
    eventually("the store to know", is_known).await;
    let filtered = inbox_app(&Inbox::new("filtered", store.clone()), layer().event_types(["paid"]));
    send(&filtered, delivery("1", r#"{"type":"paid"}"#)).await;
    let is_known = async || store.endpoint("filtered").await.unwrap().has_rules.then_some(());
    eventually("the store to know", is_known).await;
    let insisting = import("--provider stripe --endpoint filtered --without-rules", a.to_string());
    assert_eq!(insisting.await.code, 0);
    for (args, text, said) in [
        ("--provider stripe --endpoint filtered", b.to_string(), "`event_types`"),
        ("--provider stripe --endpoint keyed", a.to_string(), "`Inbox::import`"),
        ("--provider github --endpoint new", a.to_string(), "in a header"),
        ("--provider stripe --endpoint new", format!("{a}\n{{"), "line 2"),
        ("--provider stripe --endpoint new", format!("{a}\n7"), "event 2"),
    ] {
        let ran = import(args, text).await;
        assert!(ran.code != 0 && ran.err.contains(said), "{}", ran.err);
    }
    assert_eq!(count(&store, Status::Received).await, 13);
}

#[tokio::test]
async fn unhandled_events_are_counted_by_type_and_can_be_selected() {
    let file = SqliteFile::new();
    let inbox = Inbox::new("test", file.connect().await);
    for (id, event_type) in [("1", "refund"), ("2", "paid"), ("3", "refund")] {
        let handler = async |_: tower_webhook::VerifiedWebhook, _, ()| anyhow::Ok(());
        let event = tower_webhook::testing::event("{}").id(id).event_type(event_type);
        tower_webhook::testing::run_worker(inbox.handlers(()).on("paid", handler).worker(), event)
            .await;
    }
    assert_eq!(
        events(&file.url, "stats --json").await.objects()[0]["unhandled"],
        json!({ "refund": 2 })
    );
    let table = events(&file.url, "stats").await.out;
    assert!(
        table.lines().last().unwrap().split_whitespace().eq(["test", "2", "refund"]),
        "{table}"
    );
    assert_eq!(ids(&events(&file.url, "replay --unhandled --json").await), ["3", "1"]);
}

#[tokio::test]
async fn a_shorter_retention_is_shown_and_can_be_confirmed() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let update = EndpointUpdate::ExtendRetention(Retention::default());
    tower_webhook::inbox::store::StateStore::update_endpoint(&store, "payments", update)
        .await
        .unwrap();
    let demo = Process::spawn(demo(&file.url).env("RETENTION_SECONDS", "1"));
    post(&demo.url().await, "1", &payment("o", 5)).await;
    settled(&store, "1", Status::Processed).await;

    let shown = events(&file.url, "retention").await.out;
    assert!(shown.starts_with("payments: bodies 7d and keys 31d; a running worker asks for bodies 7d and keys 1s, which applies from "), "{shown}");
    assert_eq!(events(&file.url, "retention --confirm --endpoint payment").await.code, 1);
    let confirmed = events(&file.url, "retention --confirm --endpoint payments --json").await;
    assert_eq!(confirmed.objects()[0]["shorter"][0]["applies_at"], Value::Null);
    eventually("the pruning", async || find(&store, "1").await.is_none().then_some(())).await;
}
