//! Runs handlers in a test, with no signer, no layer and no polling loop.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::unique;
use crate::inbox::store::Origin;
use crate::inbox::{
    Attempt, Failure, Filter, Import, Inbox, InboxStore, Note, Status, Summary, Worker,
};
use crate::provider::Provider;
use crate::verify::{Payload, VerifiedWebhook};

const ANSWERS: &str = "the store answers";

/// What became of an event in a test.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ran {
    /// The event's type, or a follow-up's name.
    pub event_type: Option<String>,
    /// The event's JSON, or a follow-up's payload.
    pub payload: Value,
    /// Where the event stands.
    pub status: Status,
    /// What the handler returned if the event is processed, or else the last error.
    pub note: Option<String>,
    /// The follow-ups that were stored, in order.
    pub follow_ups: Vec<Ran>,
}

/// An event made of JSON. Its type is the member `type`. It gets a new id, so that a test can run
/// again on the same database; [`Import::id`] and [`Import::event_type`] change either.
pub fn event(json: impl ToString) -> Import {
    Import::new(Provider::standard(), json.to_string()).id(unique("test"))
}

/// Runs one handler once, on an inbox of its own in `store`. Its follow-ups are stored, and no
/// handler runs on them.
///
/// ```
/// use serde_json::json;
/// use tower_webhook::inbox::{Attempt, Failure, Status};
/// use tower_webhook::{VerifiedWebhook, store::MemoryStore, testing};
///
/// async fn on_paid(_: VerifiedWebhook, attempt: Attempt<MemoryStore>, _: ()) -> Result<(), Failure> {
///     Ok(attempt.follow_up("receipt", &1200)?)
/// }
///
/// # #[tokio::main] async fn main() {
/// let event = testing::event(json!({ "type": "invoice.paid" }));
/// let ran = testing::run_handler(&MemoryStore::new(), (), on_paid, event).await;
/// assert_eq!((ran.status, &ran.follow_ups[0].payload), (Status::Processed, &json!(1200)));
/// # }
/// ```
///
/// # Panics
///
/// If the event is not a JSON object, or the store fails.
pub async fn run_handler<S, State, T, O, E, F, Fut>(
    store: &S,
    state: State,
    handler: F,
    event: Import,
) -> Ran
where
    S: InboxStore,
    State: Clone + Send + Sync + 'static,
    T: Payload,
    O: Into<Note>,
    E: Into<Failure>,
    F: Fn(VerifiedWebhook<T>, Attempt<S>, State) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O, E>> + Send + 'static,
{
    let inbox = Inbox::new(&unique("test"), store.clone());
    run_worker(inbox.handlers(state).on("*", handler).worker(), event).await
}

/// Stores `event` in the worker's inbox, and runs the worker until it is idle: until nothing is
/// running or due, follow-ups included. It does not wait for retries.
///
/// # Panics
///
/// If the event is not a JSON object, or the store fails.
pub async fn run_worker<S: InboxStore>(worker: Worker<S>, event: Import) -> Ran {
    let inbox = worker.inbox().clone();
    let (store, endpoint) = (inbox.store(), inbox.endpoint());
    let id = event.to_webhook(1).expect("the event is valid").id().to_owned();
    inbox.import([event]).await.expect("the event can be imported");

    let idle = async {
        while !is_idle(store, endpoint).await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    worker.into_transient().run(idle).await;

    let filter = Filter { endpoint: Some(endpoint.to_owned()), limit: 10_000, ..Filter::default() };
    let newest = store.list(&filter).await.expect(ANSWERS);
    let found = store.list(&Filter { id: Some(id), ..filter }).await.expect(ANSWERS);
    let number = found.first().expect("no event under another id has the same key").number;
    read_back(store, number, &newest).await.1
}

async fn is_idle(store: &impl InboxStore, endpoint: &str) -> bool {
    let due_since = store.endpoint(endpoint).await.expect(ANSWERS).due_since;
    let stats = store.stats().await.expect(ANSWERS).into_iter().find(|s| s.endpoint == endpoint);
    let now = store.now().await.expect(ANSWERS);
    due_since.is_none_or(|due| due > now)
        && stats.is_none_or(|s| s.count(Status::Received) + s.count(Status::Processing) == 0)
}

/// A follow-up's id starts with its parent's.
fn read_back<'a>(
    store: &'a impl InboxStore,
    number: i64,
    newest: &'a [Summary],
) -> BoxFuture<'a, (Origin, Ran)> {
    Box::pin(async move {
        let detail = store.detail(number).await.expect(ANSWERS).expect("the event is not pruned");
        let (Summary { id, event_type, status, note, .. }, event) = (detail.summary, detail.event);
        let mut follow_ups = Vec::new();
        for later in newest.iter().rev().filter(|e| e.number > number && e.id.starts_with(&id)) {
            let (origin, ran) = read_back(store, later.number, newest).await;
            follow_ups.extend((origin == Origin::FollowUp { parent: number }).then_some(ran));
        }
        let payload = serde_json::from_slice(&event.body).unwrap_or_default();
        (event.origin, Ran { event_type, payload, status, note, follow_ups })
    })
}
