use axum::Router;
use http::Request;
use tower_webhook::Inbox;
use tower_webhook::dashboard::{self, Access};
use tower_webhook::inbox::{InboxStore, Status};
use tower_webhook::store::MemoryStore;

use crate::support::rig::{Rig, succeed};
use crate::support::*;

const TOKEN: &str = "0123456789abcdef";

async fn store_with(events: usize) -> MemoryStore {
    let store = MemoryStore::new();
    let app = inbox_app(&Inbox::new("test", store.clone()), layer());
    for n in 1..=events {
        send(&app, delivery(&format!("event-{n}."), r#"{"card":"4242"}"#)).await;
    }
    store
}

async fn ask(app: &Router, line: &str, headers: &[(&str, &str)]) -> Reply {
    let (method, target) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(target).header("host", "ops.example");
    send(
        app,
        headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .body(String::new())
            .unwrap(),
    )
    .await
}

#[tokio::test]
async fn nothing_is_shown_or_changed_without_access() {
    assert!(Access::token(&TOKEN[1..]).is_err());
    let store = store_with(1).await;
    for access in [Access::token(TOKEN).unwrap(), Access::check(|_| async { false })] {
        let app = dashboard::router(store.clone(), access);
        for line in
            ["GET /", "GET /events?token=", "GET /events/1?token=wrong", "POST /events/1/discard"]
        {
            let headers = [
                ("sec-fetch-site", "same-origin"),
                ("cookie", "webhook_dashboard="),
                ("authorization", "Bearer "),
            ];
            let reply = ask(&app, line, &headers).await;
            assert!(
                reply.status == 403
                    && !reply.body.contains("4242")
                    && !reply.headers.contains_key("set-cookie"),
                "{line}"
            );
        }
    }
    settled(&store, "event-1.", Status::Received).await;
}

#[tokio::test]
async fn only_its_own_pages_can_change_an_event() {
    let store = store_with(1).await;
    let app = Router::new()
        .nest("/t/{number}", dashboard::router(store.clone(), Access::token(TOKEN).unwrap()));
    let first =
        ask(&app, &format!("GET /t/9?token={TOKEN}"), &[("x-forwarded-proto", "https")]).await;
    let (cookie, attributes) =
        first.headers["set-cookie"].to_str().unwrap().split_once("; ").unwrap();
    assert!(attributes.starts_with("HttpOnly; SameSite=Lax; Secure; Path=/t/9; Max-Age=43"));
    assert!(!first.body.contains(TOKEN) && !cookie.contains(TOKEN));

    let post = async |action: &str, header: (&str, &str)| {
        ask(&app, &format!("POST /t/9/events/1/{action}"), &[("cookie", cookie), header]).await
    };
    for header in [
        ("accept", "*/*"),
        ("origin", "https://evil.example"),
        ("origin", "null"),
        ("sec-fetch-site", "same-site"),
    ] {
        assert_eq!(post("discard", header).await.status, 403, "{header:?}");
    }
    assert_eq!(ask(&app, "GET /t/9/events/1/discard", &[("cookie", cookie)]).await.status, 405);
    settled(&store, "event-1.", Status::Received).await;

    let discarded = post("discard?shown=0", ("origin", "https://ops.example")).await;
    assert_eq!(discarded.headers["location"], "/t/9/events/1?done=discard");
    let again = post("discard?shown=0", ("sec-fetch-site", "same-origin")).await;
    assert_eq!(again.headers["location"], "/t/9/events/1?changed");
    let replay = format!("replay?shown={}", find(&store, "event-1.").await.unwrap().token);
    assert_eq!(post(&replay, ("authorization", &format!("Bearer {TOKEN}"))).await.status, 303);
    settled(&store, "event-1.", Status::Received).await;

    let headers = [("cookie", cookie), ("sec-fetch-site", "same-origin")];
    assert_eq!(ask(&app, "POST /t/9/sign-out", &headers[..1]).await.status, 403);
    assert_eq!(ask(&app, "GET /t/9", &headers).await.status, 200);
    ask(&app, "POST /t/9/sign-out", &headers).await;
    assert_eq!(
        ask(&app, "GET /t/9", &headers).await.status,
        403,
        "a copy of the cookie is useless"
    );
}

crate::on_stores!([memory, sqlite, postgres]: an_action_applies_only_to_the_state_that_was_shown);

async fn an_action_applies_only_to_the_state_that_was_shown(store: impl InboxStore) {
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed).poll_interval(ms(5)));
    rig.deliver("1").await;
    settled(&store, "1", Status::Processed).await;
    let app = dashboard::router(store.clone(), Access::check(|_| async { true }));
    let page = ask(&app, "GET /events/1", &[]).await.body;
    let action = page.split_once("formaction=\"").unwrap().1.split_once('"').unwrap().0;
    let post = async |action: &str| {
        ask(&app, &format!("POST {action}"), &[("sec-fetch-site", "same-origin")]).await
    };

    tokio::join!(post(action), post(action));
    rig.runs.reaches(2).await;
    let shown = settled(&store, "1", Status::Processed).await;
    assert_eq!(post(action).await.headers["location"], "/events/1?changed");
    assert_eq!(post("/events/1/force-replay").await.status, 400);
    assert_eq!((find(&store, "1").await.unwrap(), rig.runs.count()), (shown, 2));
}

#[tokio::test]
async fn a_bulk_form_that_is_sent_twice_acts_once() {
    let store = MemoryStore::new();
    let rig = Rig::new(&store);
    let _worker = start(rig.worker(succeed).poll_interval(ms(5)));
    rig.deliver("1").await;
    all_processed(&store, 1).await;
    let app = dashboard::router(store.clone(), Access::check(|_| async { true }));
    let plain = ask(&app, "GET /bulk/replay?endpoint=test", &[]).await.body;
    assert!(
        plain.contains("nothing to replay") && plain.contains("/bulk/force-replay?endpoint=test")
    );

    let page = ask(&app, "GET /bulk/force-replay?endpoint=test", &[]).await.body;
    let action = page.split_once("action=\"/bulk").unwrap().1.split_once('"').unwrap().0;
    let post = async |action: &str| {
        let line = format!("POST /bulk{}", action.replace("&#38;", "&").replace("&amp;", "&"));
        ask(&app, &line, &[("sec-fetch-site", "same-origin")]).await
    };
    assert!(post(action).await.body.contains("Finished: 1 event replayed"));
    all_processed(&store, 1).await;
    assert!(post(action).await.body.contains("not applied to 1 event"));
    assert_eq!(post("/force-replay?endpoint=test&total=1").await.status, 400);
    assert_eq!((count(&store, Status::Processed).await, rig.runs.count()), (1, 2));
}

#[tokio::test]
async fn lists_page_and_filter() {
    let app = dashboard::router(store_with(51).await, Access::check(|_| async { true }));
    let first = ask(&app, "GET /events?status=received&since=1h", &[]).await.body;
    assert!(
        first.contains("event-2.")
            && !first.contains("event-1.")
            && first.contains("Z&#38;before=2")
            && first.contains("51 events")
    );
    let second = ask(&app, "GET /events?status=received&before=2", &[]).await.body;
    assert!(second.contains("event-1.") && !second.contains("Older events"));
    assert!(ask(&app, "GET /events?id=+event-7.+", &[]).await.body.contains("/events/7\""));
    assert!(ask(&app, "GET /events?status=dead", &[]).await.body.contains("No events match"));
    assert!(
        ask(&app, "GET /events?id=event-7.&status=dead", &[])
            .await
            .body
            .contains("another filter hides it")
    );
    assert_eq!(ask(&app, "GET /events/7/body", &[]).await.body, r#"{"card":"4242"}"#);
    // None of these may turn into an action on more events than were meant.
    for target in ["/events?status=ded", "/bulk/erase?since=soon", "/bulk/erase?containing=+"] {
        assert_eq!(ask(&app, &format!("GET {target}"), &[]).await.status, 400, "{target}");
    }
    for missing in ["GET /events/99", "GET /events/x"] {
        assert_eq!(ask(&app, missing, &[]).await.status, 404);
    }
}
