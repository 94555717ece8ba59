//! A worker's test bench.

use std::time::Duration;

use axum::Router;
use tokio::time::{Instant, sleep};
use tower_webhook::inbox::{Attempt, Failure, InboxStore, Worker};
use tower_webhook::{Inbox, VerifiedWebhook};

use super::{Seen, delivery, inbox_app, layer, send};

/// An inbox with its app, and a record of each attempt's webhook, number and time.
pub struct Rig<S: InboxStore> {
    pub inbox: Inbox<S>,
    pub app: Router,
    pub runs: Seen<(VerifiedWebhook, u32, Instant)>,
}

impl<S: InboxStore> Rig<S> {
    pub fn new(store: &S) -> Self {
        let inbox = Inbox::new("test", store.clone());
        Self { app: inbox_app(&inbox, layer()), inbox, runs: Seen::new() }
    }

    pub async fn deliver(&self, id: &str) {
        assert_eq!(send(&self.app, delivery(id, "{}")).await.status, 200);
    }

    pub fn worker<F>(&self, handler: impl Fn(String, u32) -> F + Send + Sync + 'static) -> Worker<S>
    where
        F: Future<Output = Result<&'static str, Failure>> + Send + 'static,
    {
        let runs = self.runs.clone();
        self.inbox.worker(move |webhook: VerifiedWebhook, attempt: Attempt<S>| {
            runs.push((webhook.clone(), attempt.number(), Instant::now()));
            handler(webhook.id().to_owned(), attempt.number())
        })
    }

    pub fn gaps(&self) -> Vec<f64> {
        self.runs.all().windows(2).map(|pair| (pair[1].2 - pair[0].2).as_secs_f64()).collect()
    }
}

pub async fn succeed(_: String, _: u32) -> Result<&'static str, Failure> {
    Ok("done")
}

pub async fn take(seconds: u64) -> Result<&'static str, Failure> {
    sleep(Duration::from_secs(seconds)).await;
    Ok("done")
}
