use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::unique;
use crate::dedup::Marked::{Done, InFlight, Written};
use crate::dedup::{DedupStore, Mark, Marked};
use crate::verify::EventKey;

const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(20);

/// Checks that a [`DedupStore`] keeps its contract.
///
/// `a` and `b` are two handles on the same data, as two replicas would have; clones will do. The
/// store need not be empty.
///
/// ```
/// use tower_webhook::{store::MemoryStore, testing::check_dedup_store};
///
/// # #[tokio::main] async fn main() {
/// let store = MemoryStore::new();
/// check_dedup_store(&store, &store.clone()).await;
/// # }
/// ```
///
/// # Panics
///
/// If it does not.
pub async fn check_dedup_store<S: DedupStore>(a: &S, b: &S) {
    let key = new_key();
    assert_eq!(hold(a, key, 1, LONG).await, Written, "a new key can be claimed");
    assert_eq!(hold(b, key, 2, LONG).await, InFlight, "a held key cannot");
    assert_eq!(hold(b, key, 2, Duration::ZERO).await, InFlight, "another token cannot release it");
    assert_eq!(finish(b, key, 2, LONG).await, InFlight, "another token cannot finish it");
    assert_eq!(hold(a, key, 1, LONG).await, Written, "its own token can renew it");
    assert_eq!(hold(a, key, 1, Duration::ZERO).await, Written, "its own token can release it");
    assert_eq!(hold(b, key, 2, LONG).await, Written, "a released key can be claimed");
    assert_eq!(finish(b, key, 2, LONG).await, Written, "its own token can finish it");
    assert_eq!(hold(a, key, 3, LONG).await, Done, "a finished key is done");
    assert_eq!(hold(b, key, 2, Duration::ZERO).await, Done, "a late release does not undo that");
    assert_eq!(hold(a, key, 3, LONG).await, Done, "a finished key stays done");

    let mark = Mark { key: new_key(), token: 1, done: true, lifetime: LONG };
    hold(a, mark.key, 1, LONG).await;
    assert_eq!(a.finish(mark).await.expect("the store answers"), Written);
    assert_eq!(hold(b, mark.key, 1, LONG).await, Done, "`finish` makes a key done");

    let (lapsing, renewed, forgotten) = (new_key(), new_key(), new_key());
    hold(a, lapsing, 1, SHORT).await;
    hold(a, renewed, 1, SHORT).await;
    hold(a, renewed, 1, LONG).await;
    finish(a, forgotten, 1, SHORT).await;
    sleep(SHORT * 3).await;
    assert_eq!(hold(b, lapsing, 2, LONG).await, Written, "a lapsed claim can be taken over");
    assert_eq!(finish(a, lapsing, 1, LONG).await, InFlight, "the old holder cannot settle it");
    assert_eq!(hold(b, renewed, 2, LONG).await, InFlight, "a renewal extends a claim");
    assert_eq!(hold(b, forgotten, 2, LONG).await, Written, "a finished key expires");

    let keys: Vec<EventKey> = (0..10).map(|_| new_key()).collect();
    let races = keys.iter().map(|&key| {
        join_all(
            (0..20).map(move |token| hold(if token % 2 == 0 { a } else { b }, key, token, LONG)),
        )
    });
    for answers in join_all(races).await {
        let count = |wanted: Marked| answers.iter().filter(|answer| **answer == wanted).count();
        assert_eq!((count(Written), count(InFlight)), (1, 19), "one of racing claims wins");
    }
}

fn new_key() -> EventKey {
    EventKey::of(&[Some(&unique("dedup"))])
}

async fn hold(store: &impl DedupStore, key: EventKey, token: i64, lifetime: Duration) -> Marked {
    store.mark(Mark { key, token, done: false, lifetime }).await.expect("the store answers")
}

async fn finish(store: &impl DedupStore, key: EventKey, token: i64, lifetime: Duration) -> Marked {
    store.mark(Mark { key, token, done: true, lifetime }).await.expect("the store answers")
}
