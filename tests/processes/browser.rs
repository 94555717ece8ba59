//! An operator's ordinary work on the dashboard, in a real browser.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::response::Html;
use serde_json::json;
use sqlx::Executor;
use tower_webhook::dashboard::{self, Access};
use tower_webhook::inbox::{Attempt, Failure, Import, InboxQuery, Status};
use tower_webhook::store::{MemoryStore, PostgresStore, SqliteStore};
use tower_webhook::testing::Signer;
use tower_webhook::{Inbox, Provider, VerifiedWebhook};

use crate::support::browser::Browser;
use crate::support::flaky::{Fault, Flaky};
use crate::support::process::*;
use crate::support::servers::{SqliteFile, postgres};
use crate::support::tls::serve_tls;
use crate::support::*;

const MARKUP: &str = r#""'></pre></title><img src=x onerror=alert(1)><b id=injected>"#;

static MAIL_IS_DOWN: AtomicBool = AtomicBool::new(true);

async fn handle(
    webhook: VerifiedWebhook,
    attempt: Attempt<SqliteStore>,
) -> Result<&'static str, Failure> {
    match (webhook.event_type(), attempt.number()) {
        (Some(MARKUP), _) => Err(Failure::permanent(MARKUP)),
        (Some("invoice.paid"), 1 | 2) if MAIL_IS_DOWN.load(Ordering::Relaxed) => {
            Err(Failure::retry_after(ms(0), "mail server: connection refused"))
        }
        (Some("invoice.paid"), 3) => Err(Failure::permanent("mail server: still down, giving up")),
        (Some("refund.created"), _) => {
            Err(Failure::retry_after(ms(600_000), "the ledger is locked"))
        }
        _ => Ok("applied"),
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and ChromeDriver"]
async fn an_operator_finds_a_dead_event_and_replays_it() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    let inbox = Inbox::new("payments", store.clone());
    let (intake, _worker) = (
        inbox_app(&inbox, layer().endpoint("payments")),
        start(inbox.worker(handle).poll_interval(ms(20))),
    );
    for n in 0..120_u64 {
        let kind = match n {
            110 | 117 => "invoice.paid",
            115 => "refund.created",
            _ => "payment.captured",
        };
        let body = json!({ "type": kind, "data": { "order_id": format!("order_{n}"), "amount": 1250, "currency": "eur" } });
        send(
            &intake,
            delivery(&format!("evt_{:x}", (n + 1000) * 0x9e37_79b9_7f4a), body.to_string()),
        )
        .await;
    }
    eventually("the workers", async || (count(&store, Status::Dead).await == 2).then_some(()))
        .await;
    let forger = Signer::generate(Provider::standard()).unwrap();
    for _ in 0..3 {
        send(&intake, forger.sign("/hook", "{}").unwrap()).await;
    }
    // An earlier day's worth of arrivals, for the chart.
    let earlier = "WITH RECURSIVE ago(h) AS (SELECT 1 UNION ALL SELECT h + 1 FROM ago WHERE h < 23)
        INSERT OR IGNORE INTO webhook_counts SELECT 'payments', (unixepoch() / 3600 - h) % 24, unixepoch() / 3600 - h, n, n
        FROM (SELECT h, 40 + abs(h - 14) * 11 + h * 37 % 29 AS n FROM ago)";
    store.pool().execute(earlier).await.unwrap();

    let admin = dashboard::router(store.clone(), Access::token("0123456789+abcdef").unwrap());
    let origin =
        format!("http://{}", serve(Router::new().nest_service("/admin/hooks", admin)).await);
    let browser = Browser::start().await;
    browser.open(&format!("{origin}/admin/hooks")).await;
    browser.sees("You are not signed in").await;
    browser.looks("sign-in").await;
    browser.open(&format!("{origin}/admin/hooks/?token=0123456789+abcdef")).await;
    browser.sees("Dead events by cause").await;
    browser.sees("no-match at payments").await;
    assert_eq!(browser.eval("location.search").await, "");
    assert_eq!(browser.cookie().await["secure"], false);
    browser.looks("overview").await;

    browser.click("nav a[href$=events]").await;
    browser.sees("Older events").await;
    browser.looks("list").await;
    browser.click("#older").await;
    browser.sees("Newer events").await;
    browser.click("#newer").await;
    browser.has("document.querySelector('tbody a')?.id", "event-120").await;
    browser.click("option[value=dead]").await;
    browser.click(".filters button").await;
    let form_and_rows =
        "[document.querySelector('select')?.value, document.querySelectorAll('tbody tr').length]";
    browser.has(form_and_rows, json!(["dead", 2])).await;
    browser.back().await;
    browser.has(form_and_rows, json!(["", 50])).await;
    browser.open(&format!("{origin}/admin/hooks/events?status=dead")).await;
    browser.sees("2 events").await;
    browser.looks("dead").await;
    browser.click("tbody a").await;
    browser.sees("Attempt 2 failed").await;
    browser.looks("event").await;

    // Another port is another origin but the same site, so the browser does send the cookie.
    let page = browser.eval("location.href").await.as_str().unwrap().to_owned();
    let trap =
        Html(format!(r#"<form method="post" action="{page}/discard"><button>Win</button></form>"#));
    browser
        .open(&format!("http://{}", serve(Router::new().fallback(async move || trap)).await))
        .await;
    browser.click("button").await;
    browser.sees("did not come from the dashboard").await;

    MAIL_IS_DOWN.store(false, Ordering::Relaxed);
    browser.open(&page).await;
    browser.click("#replay").await;
    browser.sees("Processed in attempt 1").await;

    send(&intake, delivery(MARKUP, json!({ "type": MARKUP }).to_string())).await;
    settled(&store, MARKUP, Status::Dead).await;
    browser.open(&format!("{origin}/admin/hooks")).await;
    browser.sees("<b id=injected>").await;
    browser.type_into("nav input", &format!("{MARKUP}\u{e007}")).await;
    browser.has("document.querySelector('.filters input')?.value", MARKUP).await;
    browser.sees(MARKUP).await;
    browser.click("tbody a").await;
    browser.sees("Dead after attempt 1").await;
    assert_eq!(
        browser.eval("JSON.parse(document.querySelector('#payload').innerText).type").await,
        MARKUP
    );
    browser.click("#discard").await;
    browser.sees("erases its payload").await;
    browser.looks("discard").await;
    assert_eq!(find(&store, MARKUP).await.unwrap().status, Status::Dead);
    browser.click("#confirm").await;
    settled(&store, MARKUP, Status::Discarded).await;

    let lines = vec![json!({ "sku": "a-long-article-number", "count": 1 }); 10_000];
    send(&intake, delivery("large", json!({ "lines": lines, "total": "last" }).to_string())).await;
    let number = settled(&store, "large", Status::Processed).await.number;
    browser.open(&format!("{origin}/admin/hooks/events/{number}")).await;
    browser
        .has(
            r#"document.querySelector('#payload').textContent.endsWith('\n  "total": "last"\n}')"#,
            true,
        )
        .await;
    browser.has("document.documentElement.scrollHeight < 1500", true).await;
    browser.looks("large").await;
    browser.quit().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium, ChromeDriver and PostgreSQL"]
async fn an_incident_with_tenants_and_follow_ups_behind_the_applications_sign_in() {
    let (store, booked) = (postgres().await, Seen::new());
    let inbox = Inbox::new("shop", store.clone());
    let book = async |event: VerifiedWebhook, attempt: Attempt<PostgresStore>, booked: Seen<()>| {
        if !attempt.is_replay() && event.tenant() == Some("acme") {
            return Err(Failure::permanent(format!("order {} is unknown", event.id())));
        }
        booked.push(());
        Ok(attempt.follow_up("receipt", &"sent")?)
    };
    let mail = async |_: String, _, _| Ok::<_, Failure>(());
    let _worker =
        start(inbox.handlers(booked.clone()).on("*", book).on_follow_up("receipt", mail).worker());
    let order = |n: u64| {
        let json = json!({ "type": "order.paid", "email": format!("customer{n}@example.com") });
        let import = Import::new(Provider::standard(), json.to_string()).id(format!("evt_{n}"));
        import.tenant(if n == 0 { "globex" } else { "acme" })
    };
    inbox.import((0..=3000).map(order)).await.unwrap();
    eventually("the deaths", async || (count(&store, Status::Dead).await == 3000).then_some(()))
        .await;

    let access = Access::check(|request| {
        std::future::ready(
            request.headers.get("cookie").is_some_and(|cookie| cookie == "user=admin"),
        )
    });
    let app = Router::new().nest("/ops", dashboard::router(store.clone(), access));
    let (home, browser) = (format!("http://{}/ops", serve(app).await), Browser::start().await);
    browser.open(&home).await;
    browser.sees("Sign in to the application").await;
    browser.eval("document.cookie = 'user=admin'").await;
    browser.open(&home).await;
    browser.click(".pause").await;
    browser.click("#confirm").await;
    browser.sees("was paused").await;
    browser.sees("order * is unknown").await;
    browser.looks("paused").await;

    browser.click("#causes .replay").await;
    browser.sees("Replay 3,000 events?").await;
    browser.looks("bulk").await;
    browser.double_click("#confirm", 100).await;
    browser.sees("Finished: 3,000 events replayed").await;
    assert_eq!((count(&store, Status::Received).await, booked.count()), (3000, 1));
    browser.open(&home).await;
    browser.double_click(".resume", 100).await;
    all_processed(&store, 6002).await;
    assert_eq!(booked.count(), 3001);

    browser.open(&format!("{home}/events")).await;
    browser.type_into("[name=tenant]", "acme").await;
    browser.type_into("[name=containing]", "Customer7@example.com\u{e007}").await;
    browser.has("document.querySelector('#count')?.innerText", "1 event").await;
    browser.click("tbody a").await;
    browser.sees("evt_7/receipt/1").await;
    browser.looks("follow-ups").await;
    browser.back().await;
    browser.click("#erase-all").await;
    browser.sees("cannot be undone").await;
    browser.click("#confirm").await;
    browser.sees("Finished: 2 events erased").await;
    let parent = find(&store, "evt_7").await.unwrap();
    assert!(parent.erased && store.follow_ups(&[parent.number]).await.unwrap()[0].erased);
    browser.quit().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and ChromeDriver"]
async fn a_long_count_goes_on_by_itself_and_adds_up() {
    let file = SqliteFile::new();
    let store = Flaky::new(file.connect().await);
    let ping = |n: u32| Import::new(Provider::standard(), r#"{"type":"ping"}"#).id(n.to_string());
    Inbox::new("test", store.clone()).import((0..12_000).map(ping)).await.unwrap();
    store.set(Fault::CountsSlowly);

    let requests = Seen::new();
    let record = requests.clone();
    let access = Access::check(move |request| {
        record.push(request.uri.to_string());
        std::future::ready(true)
    });
    let app = Router::new().nest("/ops", dashboard::router(store.clone(), access));
    let browser = Browser::start().await;
    browser.open(&format!("http://{}/ops/bulk/discard?type=ping", serve(app).await)).await;
    browser.sees("Discard 12,000 events?").await;
    assert!(requests.all().iter().any(|uri| uri.contains("&from=")), "it took several requests");
    browser.click("#confirm").await;
    browser.sees("Finished: 12,000 events discarded").await;
    assert_eq!(count(&store, Status::Discarded).await, 12_000);
    browser.quit().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and ChromeDriver"]
async fn behind_an_https_proxy_that_adds_no_header_the_cookie_is_secure_and_ends() {
    let pages = dashboard::router(MemoryStore::new(), Access::token("0123456789abcdef").unwrap());
    let upstream = serve(Router::new().nest_service("/ops", pages)).await;
    let forward = async move |mut request: axum::extract::Request| {
        *request.uri_mut() = format!("http://{upstream}{}", request.uri()).parse().unwrap();
        request.headers_mut().remove("host");
        let client =
            hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
        client.build_http().request(request).await.unwrap()
    };
    let home =
        format!("https://localhost:{}/ops", serve_tls(Router::new().fallback(forward)).await);

    let browser = Browser::start().await;
    browser.open(&format!("{home}?token=stale")).await;
    browser.sees("not the right one").await;
    browser.type_into("[name=token]", " 0123456789abcdef\u{e007}").await;
    browser.sees("Overview").await;
    let cookie = browser.cookie().await;
    assert!(cookie["secure"] == true && cookie["expiry"].is_u64(), "{cookie}");
    browser.click("#sign-out").await;
    browser.sees("You are not signed in").await;
    assert!(browser.cookie().await.is_null());
    browser.quit().await;
}

#[tokio::test]
async fn the_demo_prints_a_link_with_a_fresh_token() {
    let file = SqliteFile::new();
    let demos = [(); 2].map(|()| Process::spawn(&mut demo(&file.url)));
    let (link, other) = (demos[0].line("Dashboard: ").await, demos[1].line("Dashboard: ").await);
    assert!(get(&link).await.unwrap().body.contains("Overview"));
    let borrowed =
        format!("{}?{}", link.split('?').next().unwrap(), other.split('?').nth(1).unwrap());
    assert_eq!(get(&borrowed).await.unwrap().status, 403);
}
