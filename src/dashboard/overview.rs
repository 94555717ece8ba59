//! The overview, and pausing an endpoint.

use std::time::SystemTime;

use askama::Template;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;

use super::format;
use super::page::{Failed, Frame, SCRIPT, STYLE, Visit, render};
use crate::inbox::{DeadCause, Filter, InboxQuery, Stats, Status};
use crate::layer::refusals::{self, Refusals};

const SHOWN_CAUSES: usize = 20;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    frame: &'a Frame,
    total: Stats,
    endpoints: Vec<Stats>,
    causes: Vec<DeadCause>,
    refusals: Vec<Refusals>,
}

struct Bar {
    x: usize,
    /// Out of 100.
    height: u64,
    hour: String,
    count: u64,
}

#[derive(Template)]
#[template(path = "pause.html")]
struct ConfirmPause<'a> {
    frame: &'a Frame,
    endpoint: String,
}

pub(super) async fn show<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let endpoints = store.stats().await?;
        let total = Stats {
            counts: std::array::from_fn(|n| endpoints.iter().map(|stats| stats.counts[n]).sum()),
            hourly: std::array::from_fn(|n| endpoints.iter().map(|stats| stats.hourly[n]).sum()),
            oldest_waiting: endpoints.iter().filter_map(|stats| stats.oldest_waiting).min(),
            ..Stats::default()
        };
        let (causes, refusals) = (store.dead_causes(&Filter::default()).await?, refusals::all());
        let overview = Overview { frame: &visit.frame, total, endpoints, causes, refusals };
        Ok(render(StatusCode::OK, &overview))
    };
    visit.answer(page).await
}

pub(super) async fn confirm_pause(visit: Visit) -> Response {
    let endpoint = visit.field("endpoint").unwrap_or_default();
    render(StatusCode::OK, &ConfirmPause { frame: &visit.frame, endpoint })
}

pub(super) async fn pause<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    visit.answer(set_paused(&store, &visit, true)).await
}

pub(super) async fn resume<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    visit.answer(set_paused(&store, &visit, false)).await
}

async fn set_paused(
    store: &impl InboxQuery,
    visit: &Visit,
    paused: bool,
) -> Result<Response, Failed> {
    let endpoint = visit.field("endpoint").unwrap_or_default();
    if !store.stats().await?.iter().any(|stats| stats.endpoint == endpoint) {
        return Err(Failed(StatusCode::NOT_FOUND, "There is no such endpoint.".into()));
    }
    if paused {
        store.pause(&endpoint).await?
    } else {
        store.resume(&endpoint).await?
    }
    tracing::info!(endpoint, paused, "endpoint changed on the dashboard");
    Ok(visit.frame.redirect(""))
}

impl Overview<'_> {
    fn bars(&self) -> Vec<Bar> {
        let hour = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 3600;
        let bar = |(n, &count): (usize, &u64)| Bar {
            x: n * 10,
            height: (count * 100).div_ceil(self.peak().max(1)),
            hour: format!("{:02}:00", (hour + 1 + n as u64) % 24),
            count,
        };
        self.total.hourly.iter().enumerate().map(bar).collect()
    }

    fn peak(&self) -> u64 {
        self.total.hourly.into_iter().max().unwrap_or_default()
    }

    fn arrivals(&self) -> u64 {
        self.total.hourly.iter().sum()
    }

    fn waited(&self, stats: &Stats) -> String {
        let age = stats.oldest_waiting.map(|at| at.elapsed().unwrap_or_default().as_secs());
        age.map_or("none".to_owned(), format::span)
    }
}

/// The usual explanation for the refusals that operators meet most.
fn advice(cause: &str) -> &'static str {
    match cause {
        "no-match" => "The signature is wrong. Check that the secret is this endpoint's.",
        "clock-skew" => "The signed time is too far from this server's clock.",
        "missing-header" => "A header is missing. It may be a scanner, or a proxy may drop it.",
        "wrong-provider" => "Another provider is sending to this URL.",
        "unknown-tenant" => "The tenant lookup found nothing.",
        "too-large" => "The body is over the limit.",
        "store-failed" => "The store was down or too slow, so the sender was asked to retry.",
        _ => "The log has the details.",
    }
}
