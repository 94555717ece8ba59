//! Drives each store through random operations, beside a model that is too simple to be wrong.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use tower_webhook::dedup::{DedupStore, Mark, Marked};
use tower_webhook::inbox::Status::{Dead, Discarded, Failed, Processed, Processing, Received};
use tower_webhook::inbox::store::{Change, NewEntry, Origin, Queue, Retention, State};
use tower_webhook::inbox::{Filter, InboxStore, Status, StoredEvent};
use tower_webhook::verify::EventKey;

use crate::support::{claim_request, count, find};

/// Every lease and delay is either over at once, or outlasts the test.
fn duration(over: bool) -> Duration {
    Duration::from_secs(if over { 0 } else { 3600 })
}

fn steps() -> (u64, Rng) {
    let cases = std::env::var("FUZZ_CASES").map_or(5000, |cases| cases.parse().unwrap());
    ((cases / 3).min(30_000), Rng::with_seed(cases))
}

crate::on_stores!([memory, sqlite, postgres, redis]: marks_follow_the_model);
crate::on_stores!([memory, sqlite, postgres]: events_follow_the_model);

async fn marks_follow_the_model(store: impl DedupStore) {
    let (steps, mut random) = steps();
    let mut model: HashMap<EventKey, (i64, bool)> = HashMap::new();
    for step in 0..steps {
        let key = EventKey::from_bytes(u128::from(step / 8 + random.u64(..3)).to_be_bytes());
        let (token, done, over) =
            (random.i64(..).rem_euclid(3), random.u8(..5) == 0, random.u8(..3) == 0);
        let answer = store.mark(Mark { key, token, done, lifetime: duration(over) }).await.unwrap();
        match model.get(&key) {
            // Sent twice, a finishing mark may be told either.
            Some(&(holder, true)) if holder == token && done => {
                assert_ne!(answer, Marked::InFlight)
            }
            Some((_, true)) => assert_eq!(answer, Marked::Done),
            Some((holder, false)) if *holder != token => assert_eq!(answer, Marked::InFlight),
            _ => {
                assert_eq!(answer, Marked::Written);
                _ = if over { model.remove(&key) } else { model.insert(key, (token, done)) };
            }
        }
    }
}

/// The model keeps no queues: it works out from the statuses what a claim may take.
#[derive(Debug)]
struct Event {
    state: State,
    /// Whether it waits for a worker, and not for its time.
    is_due: bool,
    history: usize,
}

fn is_claimable(model: &HashMap<String, Event>, event: &Event) -> bool {
    let key = event.state.order_key;
    let holds_key =
        |other: &Event| other.state.status == Processing && other.state.order_key == key;
    event.is_due && (key.is_none() || !model.values().any(holds_key))
}

/// A change such as a worker or an operator might ask for.
fn some_change(state: &State, random: &mut Rng) -> Change {
    let waiting = if state.order_key.is_some() { Queue::Parked } else { Queue::Ready };
    let (status, queue) = match (state.status, random.u8(..6)) {
        (Processing, 0) => (Received, Some(Queue::Ready)),
        (Processing, 1 | 2) => (Failed, Some(Queue::Delayed)),
        (Processing, 3) => (Dead, None),
        (Processing, _) => (Processed, None),
        (Failed, 0..4) => (Failed, Some(waiting)),
        (Received | Failed, 4) => (Discarded, None),
        _ => (Received, Some(waiting)),
    };
    let next =
        State { token: random.i64(..), status, queue, failures: random.u32(..9), ..state.clone() };
    Change {
        due_in: queue.map(|queue| duration(queue != Queue::Delayed)),
        entry: random.bool().then_some(NewEntry { attempt: 1, status, note: None }),
        releases_order_key: state.status == Processing && status != Received,
        ..Change::new(state.token ^ i64::from(random.u8(..6) == 0), next)
    }
}

async fn events_follow_the_model(store: impl InboxStore) {
    let (steps, mut random) = steps();
    let mut model: HashMap<String, Event> = HashMap::new();
    let (mut reached, mut last_number) = (HashSet::new(), 0);
    for step in 1..=steps {
        let n = random.u8(..16);
        let id = n.to_string();
        match (random.u8(..20), model.get_mut(&id)) {
            (0..4, known) => {
                let order_key = (n < 12).then_some(i64::from(n % 2));
                let event = StoredEvent {
                    key: EventKey::from_bytes([n; 16]),
                    former_key: None,
                    endpoint: "test".into(),
                    tenant: None,
                    provider: "standard".into(),
                    id: id.clone(),
                    business_key: None,
                    event_type: None,
                    order_key,
                    origin: Origin::Delivery,
                    lane: String::new(),
                    signed_at: None,
                    headers: String::new(),
                    body: "{}".into(),
                };
                assert_eq!(
                    store.insert(&[event], None).await.unwrap().new.is_empty(),
                    known.is_some()
                );
                if known.is_none() {
                    let number = find(&store, &id).await.unwrap().number;
                    assert!(std::mem::replace(&mut last_number, number) < number, "step {step}");
                    let state = State::new(number, order_key, "");
                    model.insert(id, Event { state, is_due: true, history: 0 });
                }
            }
            (4..9, _) => {
                let request = claim_request(random.usize(1..4), duration(false));
                let claimed = store.claim(request).await.unwrap();
                let (count, limit) = (claimed.len(), request.limit);
                for claimed in claimed {
                    assert!(is_claimable(&model, &model[&claimed.event.id]), "step {step}");
                    let Event { state, is_due, .. } = model.get_mut(&claimed.event.id).unwrap();
                    (state.status, state.queue, state.token) = (Processing, None, request.token);
                    (state.attempts, *is_due) = (state.attempts + 1, false);
                    assert_eq!(&claimed.state, state);
                }
                let is_left = model.values().any(|event| is_claimable(&model, event));
                assert!(count == limit || (count < limit && !is_left), "step {step}: {model:#?}");
            }
            (9..18, Some(event)) => {
                let change = some_change(&event.state, &mut random);
                let applies = change.expected_token == event.state.token;
                let applied = store.apply(std::slice::from_ref(&change)).await.unwrap();
                assert_eq!(applied.len(), usize::from(applies), "step {step}");
                if applies {
                    event.is_due = change.due_in == Some(Duration::ZERO);
                    event.history += usize::from(change.entry.is_some());
                    event.state = change.state;
                }
            }
            (18, Some(event)) => {
                let detail = store.detail(event.state.number).await.unwrap().unwrap();
                assert_eq!(detail.history.len(), event.history, "step {step}");
            }
            _ if n < 4 => {
                let nothing = Retention { bodies: Duration::ZERO, keys: Duration::ZERO };
                store.prune("test", nothing, store.now().await.unwrap(), 100).await.unwrap();
                model.retain(|_, event| !matches!(event.state.status, Processed | Discarded));
            }
            _ => {
                let stored =
                    store.list(&Filter { limit: 1000, ..Filter::default() }).await.unwrap();
                assert_eq!(
                    stored.iter().map(|e| (&e.id, e.status, e.attempts)).collect::<HashSet<_>>(),
                    model.iter().map(|(id, e)| (id, e.state.status, e.state.attempts)).collect(),
                    "step {step}"
                );
                for status in Status::ALL {
                    let expected = model.values().filter(|e| e.state.status == status).count();
                    assert_eq!(count(&store, status).await, expected as u64);
                }
            }
        }
        reached.extend(model.values().map(|event| event.state.status));
    }
    assert_eq!(reached.len(), 6);
}
