//! The `events` commands that an incident or a privacy request needs.

use serde_json::json;
use tower_webhook::inbox::{Failure, Import, InboxQuery, InboxStore, Status};
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, Provider};

use crate::events::{events, ids};
use crate::support::process::*;
use crate::support::rig::Rig;
use crate::support::servers::{SqliteFile, postgres_url};
use crate::support::*;

async fn an_incident(database: &str, store: impl InboxStore) {
    let events = async |args: &str| events(database, args).await;
    let rig = Rig::new(&store);
    let fail = |id: String, _| async move {
        let error = if id == "e0" { "declined".to_owned() } else { format!("{id}:unknown") };
        Err(Failure::permanent(error))
    };
    let _worker = start(rig.worker(fail).poll_interval(ms(20)));
    let order = |n: u32| {
        let json = json!({ "email": format!("user{n}@example.com") }).to_string();
        let tenant = ["even", "odd"][n as usize % 2];
        Import::new(Provider::standard(), json).id(format!("e{n}")).tenant(tenant)
    };
    rig.inbox.import((0..60).map(order)).await.unwrap();
    eventually("the deaths", async || (count(&store, Status::Dead).await == 60).then_some(()))
        .await;

    let causes =
        json!([{ "cause": "*:unknown", "count": 59 }, { "cause": "declined", "count": 1 }]);
    assert_eq!(json!(events("causes --json").await.objects()), causes);
    assert_eq!(events("causes --status failed").await.err, "No dead events match.\n");
    assert_eq!(
        events("list").await.err,
        "50 of 60 matching events. For older ones, use --before 11.\n"
    );
    assert_eq!(ids(&events("list --json --after 2 --limit 2 --tenant odd").await), ["e5", "e3"]);
    assert!(ids(&events("list --json --until 1h").await).is_empty());

    assert_eq!([events("pause").await.code, events("pause --endpoint tset").await.code], [2, 1]);
    assert_eq!(events("pause --endpoint test").await.code, 0);
    assert!(events("stats").await.out.contains("paused since"));
    let one = events("discard --dry-run --cause e8:unknown").await;
    assert_eq!(one.out, "e8 would be discarded\n", "a whole error selects no other event");
    assert_eq!(events("replay --cause unknown").await.err, "No events match.\n");
    assert_eq!(events("list --type order.*").await.code, 2);
    let shown = events("show e8").await.err;
    assert!(shown.contains("test is paused"), "{shown}");
    assert_eq!(events("replay --cause *:unknown").await.err, "59 replayed.\n");

    assert_eq!(
        events("erase --yes --containing ").await.code,
        2,
        "an empty variable erases nothing"
    );
    let dry = events("erase --containing USER7@example.com").await;
    assert_eq!(dry.out, "e7 would be erased; it contains user7@example.com\n");
    assert!(dry.err.contains("Add --yes"), "{}", dry.err);
    let wide = events("erase --containing 9@example.com --tenant odd").await.out;
    assert!(wide.contains("e19 would be erased; it contains user19@example.com\n"), "{wide}");
    assert_eq!(events("erase --containing \"9@example.com\"").await.err, "No events match.\n");
    assert!(!find(&store, "e7").await.unwrap().erased);
    assert_eq!(events("erase --containing user7@example.com --yes").await.out, "e7 erased\n");
    assert!(events("replay e7 --force").await.err.contains("has been erased"));

    assert_eq!(rig.runs.count(), 60);
    assert_eq!(events("resume --endpoint test --json").await.objects()[0]["paused"], false);
    eventually("the deaths", async || (count(&store, Status::Dead).await == 59).then_some(()))
        .await;
    assert_eq!(rig.runs.count(), 118);
}

#[tokio::test]
async fn on_sqlite() {
    let file = SqliteFile::new();
    an_incident(&file.url, file.connect().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    let url = postgres_url().await;
    an_incident(&url, PostgresStore::connect(&url).await.unwrap()).await;
}

#[tokio::test]
async fn an_exported_event_arrives_whole_however_its_file_was_saved() {
    let server = SqliteFile::new();
    let store = server.connect().await;
    let inbox = Inbox::new("test", store.clone()).one_at_a_time(|_| Some("order".into()));
    send(&inbox_app(&inbox, layer()), delivery("a", "{\"type\": \"paid\u{9b}\"}\r\n")).await;
    let original = store.detail(1).await.unwrap().unwrap().event;
    let line = events(&server.url, "export a").await.out;
    let indented = format!("{:#}", line.parse::<serde_json::Value>().unwrap());

    for text in
        [line.clone(), format!("\u{feff}{}", indented.replace('\n', "\r\n")), format!("[{line}]")]
    {
        let laptop = SqliteFile::new();
        let store = laptop.connect().await;
        let mut import = command(&["events", "import", "-"]);
        let ran = run(import.env("DATABASE_URL", &laptop.url), text.as_bytes()).await;
        assert_eq!(ran.out, "1 imported, 0 already stored.\n", "{}", ran.err);
        let mut copy = store.detail(1).await.unwrap().unwrap().event;
        copy.origin = original.origin;
        assert!(copy == original && copy.headers.contains("webhook-id: a"));
        assert_eq!(run(&mut import, b"{\"id\":\"b\"}").await.code, 2);
        assert_eq!(run(&mut import, b"").await.code, 1, "the pipe fails if the export did");
    }
}
