//! An operator's slips on the dashboard, in a real browser, with and without latency.

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use tower_webhook::dashboard::{self, Access};
use tower_webhook::inbox::{Failure, InboxQuery, Status};
use tower_webhook::store::MemoryStore;

use crate::support::browser::Browser;
use crate::support::rig::{Rig, succeed};
use crate::support::*;

/// Serves the dashboard with half of `latency` on each way.
async fn serve_dashboard(store: &MemoryStore, latency: u64) -> String {
    let delay = move |request: Request, next: Next| async move {
        tokio::time::sleep(ms(latency / 2)).await;
        let response = next.run(request).await;
        tokio::time::sleep(ms(latency / 2)).await;
        response
    };
    let pages = dashboard::router(store.clone(), Access::check(|_| async { true }));
    format!("http://{}/events", serve(pages.layer(from_fn(delay))).await)
}

async fn replays(store: &MemoryStore, number: i64) -> usize {
    let history = store.detail(number).await.unwrap().unwrap().history;
    history.iter().filter(|entry| entry.status == Status::Received).count()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and ChromeDriver"]
async fn double_clicks_back_and_stale_pages_act_once() {
    let browser = Browser::start().await;
    for (latency, gap) in [(0, 30), (0, 300), (400, 100), (100, 250)] {
        let store = MemoryStore::new();
        let (rig, events) = (Rig::new(&store), serve_dashboard(&store, latency).await);
        let handler = |id: String, _| async move {
            if id == "paid" { Ok("booked") } else { Err(Failure::permanent("no")) }
        };
        let _worker = start(rig.worker(handler).poll_interval(ms(5)));
        for (id, status) in [("dead", Status::Dead), ("paid", Status::Processed)] {
            rig.deliver(id).await;
            settled(&store, id, status).await;
        }

        browser.open(&format!("{events}/1")).await;
        browser.double_click("#replay", gap).await;
        browser.sees("Replayed").await;
        browser.has("document.querySelector('#status')?.innerText", "dead").await;
        browser.click("#discard").await;
        browser.sees("Discard this event?").await;
        browser.double_click("#confirm", gap).await;
        browser.has("document.querySelector('#status')?.innerText", "discarded").await;

        browser.open(&format!("{events}/2")).await;
        browser.click("[type=checkbox]").await;
        browser.double_click("#force-replay", gap).await;
        browser.sees("Replayed").await;
        settled(&store, "paid", Status::Processed).await;
        browser.back().await;
        browser.has("location.search", "").await;
        browser.has("document.querySelector('[type=checkbox]')?.checked", false).await;

        // Someone else replays the event while this page is open.
        store.replay_repeating_effects(&[2]).await.unwrap();
        settled(&store, "paid", Status::Processed).await;
        browser.click("[type=checkbox]").await;
        browser.click("#force-replay").await;
        browser.sees("was not applied again").await;
        assert_eq!((replays(&store, 1).await, replays(&store, 2).await), (1, 2), "{latency} {gap}");
    }
    browser.quit().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and ChromeDriver"]
async fn a_waiting_events_page_keeps_up_without_losing_what_is_typed() {
    let (browser, store) = (Browser::start().await, MemoryStore::new());
    let (rig, events) = (Rig::new(&store), serve_dashboard(&store, 200).await);
    rig.deliver("1").await;
    browser.open(&format!("{events}/1")).await;
    browser.type_into("nav input", "evt_half").await;

    let failing =
        start(rig.worker(|_, _| async { Err(Failure::retry_after(ms(600_000), "later")) }));
    browser.sees("Attempt 1 failed").await;
    failing.stop().await;
    store.replay(&[1]).await.unwrap();
    let _worker = start(rig.worker(succeed));
    browser.sees("Processed in attempt 1").await;
    assert_eq!(browser.eval("document.activeElement.value").await, "evt_half");
    browser.quit().await;
}
