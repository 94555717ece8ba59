use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use super::MemoryStore;
use crate::dedup::{DedupStore, Mark, Marked};
use crate::runtime::lock;
use crate::store::{StoreError, millis};
use crate::verify::EventKey;

const WARNING_INTERVAL: i64 = 60_000;

pub(super) struct Marks {
    limit: usize,
    by_key: HashMap<EventKey, Held>,
    /// Each finished key with its token and its time of finishing, oldest first.
    finished: VecDeque<(EventKey, i64, i64)>,
    warned_at: i64,
}

struct Held {
    token: i64,
    done: bool,
    expires_at: i64,
}

impl DedupStore for MemoryStore {
    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        let now = self.now_millis();
        let mut marks = lock(&self.0.marks);
        let marked = marks.write(mark, now);
        let forgotten_age = marks.forget(now);
        drop(marks);
        if let Some(age) = forgotten_age {
            tracing::warn!(
                age_seconds = age / 1000,
                "MemoryStore is full and forgets keys this young; a repeat of them would run again"
            );
        }
        Ok(marked)
    }
}

impl Marks {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, by_key: HashMap::new(), finished: VecDeque::new(), warned_at: 0 }
    }

    fn write(&mut self, mark: Mark, now: i64) -> Marked {
        let entry = self.by_key.entry(mark.key);
        if let Entry::Occupied(held) = &entry
            && held.get().expires_at > now
        {
            if held.get().done {
                return Marked::Done;
            } else if held.get().token != mark.token {
                return Marked::InFlight;
            }
        }
        let written = entry.insert_entry(Held {
            token: mark.token,
            done: mark.done,
            expires_at: now + millis(mark.lifetime),
        });
        if mark.lifetime.is_zero() {
            written.remove();
        } else if mark.done {
            self.finished.push_back((mark.key, mark.token, now));
        }
        Marked::Written
    }

    /// Drops a few keys that have expired or are over the limit; more than a write adds, and too
    /// few to stall a request. Returns an age to warn of, if one went early.
    fn forget(&mut self, now: i64) -> Option<i64> {
        let mut age = None;
        for _ in 0..4 {
            let Some(&(key, token, finished_at)) = self.finished.front() else {
                break;
            };
            if let Some(held) =
                self.by_key.get(&key).filter(|held| held.done && held.token == token)
            {
                if held.expires_at > now {
                    if self.by_key.len().max(self.finished.len()) <= self.limit {
                        break;
                    }
                    age = Some(now - finished_at);
                }
                self.by_key.remove(&key);
            }
            self.finished.pop_front();
        }
        age.filter(|_| now - self.warned_at >= WARNING_INTERVAL).inspect(|_| self.warned_at = now)
    }
}
