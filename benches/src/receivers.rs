//! Three receivers that book each event once: ours, a hand-written inbox, and River.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::post;
use riverqueue::{Job, JobArgs, QueueConfig, WorkContext, WorkOutcome, Workers};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tower_webhook::inbox::{Attempt, Failure};
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::accept::{intake, plain_intake};
use crate::databases::Database;
use crate::inputs::{Order, layer};

/// A running receiver. Dropping it stops its workers.
pub struct Receiver<D> {
    pub app: Router,
    database: D,
    /// Gains a permit for each run of the handler.
    runs: Arc<Semaphore>,
    booked: i64,
    workers: JoinSet<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Feature {
    None,
    FollowUp,
    Lanes,
    OneAtATime,
}

#[derive(Clone, Debug, Deserialize, JobArgs, Serialize)]
#[river(kind = "book", unique(by_args))]
struct Book {
    #[river(unique)]
    id: String,
    order: Box<RawValue>,
}

/// One of 500 accounts.
pub fn account(id: &str) -> i64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    (hasher.finish() % 500) as i64
}

impl<D: Database> Receiver<D> {
    async fn new(database: D, app: Router) -> Self {
        database.execute("CREATE TABLE totals (account BIGINT PRIMARY KEY, n BIGINT)").await;
        Self { app, database, runs: Semaphore::new(0).into(), booked: 0, workers: JoinSet::new() }
    }

    pub async fn ours(database: D, feature: Feature) -> Self {
        let inbox = Inbox::new("bench", database.store().await);
        let by_account = |event: &VerifiedWebhook| Some(account(event.id()).to_string());
        let inbox = match feature {
            Feature::Lanes => inbox.lane(by_account),
            Feature::OneAtATime => inbox.one_at_a_time(by_account),
            _ => inbox,
        };
        let mut receiver = Self::new(database, intake(&inbox)).await;
        let book = move |order: VerifiedWebhook<Order>,
                         mut attempt: Attempt<D::Store>,
                         runs: Arc<Semaphore>| async move {
            D::book(attempt.transaction().await?, order.id()).await?;
            if feature == Feature::FollowUp {
                attempt.follow_up("receipt", &order.id())?;
            }
            runs.add_permits(1);
            Ok::<(), Failure>(())
        };
        let handlers = inbox.handlers(Arc::clone(&receiver.runs)).on("order.paid", book);
        let handlers =
            handlers.on_follow_up("receipt", async |_: String, _, _| Ok::<_, Failure>(()));
        receiver.workers.spawn(handlers.worker().run(std::future::pending()));
        receiver
    }

    /// One insert for each request, and ten workers that each claim an event and then book it.
    pub async fn by_hand(database: D) -> Self {
        let stored = Arc::new(Notify::new());
        let app = plain_intake(&database, Some(Arc::clone(&stored))).await;
        let mut receiver = Self::new(database.clone(), app).await;
        for (database, stored, runs) in
            std::iter::repeat_n((database, stored, Arc::clone(&receiver.runs)), 10)
        {
            receiver.workers.spawn(async move {
                loop {
                    match database.claim().await {
                        Ok(Some((id, body))) => {
                            black_box(serde_json::from_slice::<Order>(&body).unwrap());
                            while database.book_and_complete(&id).await.is_err() {}
                            runs.add_permits(1);
                        }
                        Ok(None) => stored.notified().await,
                        Err(_) => {}
                    }
                }
            });
        }
        receiver
    }

    /// Our layer in front of a unique job, which 32 workers complete in their transactions.
    pub async fn river(database: D) -> Self {
        let mut receiver = Self::new(database.clone(), Router::new()).await;
        let (pool, runs, mut workers) =
            (database.clone(), Arc::clone(&receiver.runs), Workers::new());
        let book = move |context: WorkContext, job: Job<Book>| {
            let (pool, runs) = (pool.clone(), Arc::clone(&runs));
            async move {
                black_box(serde_json::from_str::<Order>(job.args.order.get()).unwrap());
                while pool.book_and_complete_job(&job.args.id, &context).await.is_err() {}
                runs.add_permits(1);
                Ok::<_, riverqueue::Error>(WorkOutcome::Complete)
            }
        };
        workers.add_fn(book).unwrap();
        let pause = Duration::from_millis(2);
        let queue = QueueConfig::new(32).with_fetch_cooldown(pause).with_fetch_poll_interval(pause);
        let client = database.river().await.fetch_cooldown(pause).workers(workers);
        let client = client.queue("default", queue).build().unwrap();
        let running = client.start().unwrap();
        receiver.workers.spawn(async move {
            let _running = running;
            std::future::pending().await
        });

        let insert = move |event: VerifiedWebhook| async move {
            let order = serde_json::from_slice(event.body()).unwrap();
            let inserted = client.insert(Book { id: event.id().to_owned(), order }).await;
            inserted.map(drop).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
        };
        receiver.app =
            Router::new().route("/hook", post(insert).route_layer(layer())).with_state(());
        receiver
    }

    /// Waits until another connection sees `events` more bookings.
    pub async fn await_bookings(&mut self, events: usize) {
        self.runs.acquire_many(events as u32).await.unwrap().forget();
        self.booked += events as i64;
        while self.database.booked().await < self.booked {}
    }

    /// Fresh statistics keep the peers' queries on their indexes.
    pub async fn analyze(&self) {
        self.database.execute("ANALYZE").await;
    }
}
