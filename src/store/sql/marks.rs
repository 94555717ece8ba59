//! Dedup on either database: marks share commits, and expired ones are swept as others are written.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::rows::Columns;
use super::{Rows, Sql, work};
use crate::dedup::{Mark, Marked};
use crate::runtime::batcher::{Batcher, Commit};
use crate::runtime::clock::StoreClock;
use crate::runtime::lock;
use crate::store::{StoreError, from_unix, to_unix};
use crate::verify::EventKey;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_LIMIT: usize = 500;

pub(crate) trait WriteMarks: Sql {
    const CONCURRENCY: usize;

    /// Writes each mark where its condition holds, and returns the key, token and `done` that
    /// every key then has, and the time. The marks come in order of key, with none repeated.
    ///
    /// A finished key does not count as expired by a later time than `ceiling`.
    fn write_marks(
        &self,
        marks: &[Mark],
        ceiling: i64,
        is_renewal: bool,
    ) -> impl Future<Output = Rows<Self>> + Send;
}

/// Renewals are written from the lease thread, so they share no commit with the other marks.
#[derive(Clone)]
pub(crate) struct MarkWriters<D: WriteMarks> {
    pub(crate) marks: Arc<Batcher<Marks<D>>>,
    pub(crate) renewals: Arc<Batcher<Marks<D>>>,
}

pub(crate) struct Marks<D> {
    database: D,
    is_renewal: bool,
    clock: Arc<Mutex<StoreClock>>,
    /// `None` while a sweep runs, and for renewals, which never sweep.
    next_sweep: Arc<Mutex<Option<Instant>>>,
}

impl<D: WriteMarks> MarkWriters<D> {
    pub(crate) async fn new(database: &D) -> Result<Self, StoreError> {
        let clock = Arc::new(Mutex::new(StoreClock::new(work::now(database).await?)));
        let batcher = |is_renewal: bool| {
            let next_sweep = Arc::new(Mutex::new((!is_renewal).then(Instant::now)));
            let (database, clock) = (database.clone(), Arc::clone(&clock));
            Batcher::new(Marks { database, is_renewal, clock, next_sweep })
        };
        Ok(Self { marks: batcher(false), renewals: batcher(true) })
    }
}

impl<D: WriteMarks> Marks<D> {
    fn sweep_if_due(&self, now: i64) {
        if lock(&self.next_sweep).take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        let (database, next_sweep) = (self.database.clone(), Arc::clone(&self.next_sweep));
        tokio::spawn(async move {
            if let Err(error) = sweep(&database, now).await {
                tracing::warn!(%error, "could not delete expired dedup keys");
            }
            *lock(&next_sweep) = Some(Instant::now() + SWEEP_INTERVAL);
        });
    }
}

impl<D: WriteMarks> Commit for Marks<D> {
    type Item = Mark;
    type Output = Marked;

    const CONCURRENCY: usize = D::CONCURRENCY;

    /// A statement can change a row only once, so a key's later marks wait for the next round.
    async fn commit(&self, marks: &[Mark]) -> Result<Vec<Marked>, StoreError> {
        let mut answers = vec![Marked::InFlight; marks.len()];
        let mut waiting: Vec<usize> = (0..marks.len()).collect();
        while !waiting.is_empty() {
            let mut round: BTreeMap<EventKey, usize> = BTreeMap::new();
            waiting.retain(|&index| *round.entry(marks[index].key).or_insert(index) != index);

            let sorted: Vec<Mark> = round.values().map(|&index| marks[index]).collect();
            let mut held: HashMap<EventKey, (i64, bool)> = HashMap::with_capacity(sorted.len());
            let ceiling = to_unix(lock(&self.clock).ceiling());
            let rows = self.database.write_marks(&sorted, ceiling, self.is_renewal).await?;
            for row in &rows {
                held.insert(row.key(0)?, (row.int(1)?, row.flag(2)?));
            }
            if let Some(now) = rows.first().map(|row| row.int(3)).transpose()? {
                lock(&self.clock).update(from_unix(now));
                self.sweep_if_due(now.min(ceiling));
            }
            for (key, index) in round {
                let Some(&(token, done)) = held.get(&key) else { continue };
                let mark = marks[index];
                let is_ours = (token, done) == (mark.token, mark.done);
                answers[index] = if is_ours { Marked::Written } else { refusal(done) };
                if mark.lifetime.is_zero() {
                    held.remove(&key);
                }
            }
            // Copies of a delivery need no round of their own while another token holds the key.
            waiting.retain(|&index| match held.get(&marks[index].key) {
                Some(&(token, done)) if token != marks[index].token => {
                    answers[index] = refusal(done);
                    false
                }
                _ => true,
            });
        }
        Ok(answers)
    }
}

fn refusal(done: bool) -> Marked {
    if done { Marked::Done } else { Marked::InFlight }
}

async fn sweep<D: Sql>(database: &D, now: i64) -> Result<(), StoreError> {
    let sql = format!(
        "DELETE FROM webhook_marks WHERE key IN (
            SELECT key FROM webhook_marks WHERE expires_at <= {now}
            ORDER BY expires_at LIMIT {SWEEP_LIMIT} {skip_locked}
        ) RETURNING token",
        skip_locked = D::SKIP_LOCKED,
    );
    loop {
        let started = Instant::now();
        if database.write(sql.clone(), &[]).await?.len() < SWEEP_LIMIT {
            return Ok(());
        }
        sleep(started.elapsed() * 2).await;
    }
}
