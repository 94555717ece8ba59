//! A real store behind a switch that makes it fail.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tower_webhook::dedup::{DedupStore, Mark, Marked};
use tower_webhook::inbox::store::*;
use tower_webhook::inbox::{Detail, Filter, InboxQuery, Page, Stats, Summary};
use tower_webhook::store::StoreError;

use super::Seen;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    Down,
    Hangs,
    Panics,
    /// Writes take effect, and then report an error.
    LosesAnswers,
    /// Writes take 20 ms.
    Slow,
    /// Changes of state never complete, and all other writes work.
    AppliesHang,
    /// Each step of a count takes 600 ms.
    CountsSlowly,
}

#[derive(Clone)]
pub struct Flaky<S> {
    inner: S,
    fault: Arc<Mutex<Fault>>,
    /// How far ahead of the real one the clock that workers read is.
    pub clock_ahead: Arc<Mutex<Duration>>,
    /// The size of each insert.
    pub inserts: Seen<usize>,
    /// The commits of handlers whose answers were lost.
    pub lost_answers: Seen<()>,
    /// The limit of each claim.
    pub claims: Seen<usize>,
}

impl<S> Flaky<S> {
    pub fn new(inner: S) -> Self {
        Self {
            inner,
            fault: Arc::new(Mutex::new(Fault::None)),
            clock_ahead: Arc::default(),
            inserts: Seen::new(),
            lost_answers: Seen::new(),
            claims: Seen::new(),
        }
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
    }

    async fn write<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let fault = *self.fault.lock().unwrap();
        match fault {
            Fault::None | Fault::AppliesHang | Fault::CountsSlowly => call.await,
            Fault::Down => Err(StoreError::new("down")),
            Fault::Hangs => std::future::pending().await,
            Fault::Panics => panic!("on purpose"),
            Fault::LosesAnswers => call.await.and(Err(StoreError::new("connection reset"))),
            Fault::Slow => {
                tokio::time::sleep(super::ms(20)).await;
                call.await
            }
        }
    }
}

impl<S: DedupStore> DedupStore for Flaky<S> {
    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.write(self.inner.mark(mark)).await
    }
}

impl<S: InboxStore> InboxStore for Flaky<S> {
    type Connection = S::Connection;
    type Transaction = S::Transaction;

    /// Refuses any batch that holds the id `bad-row`.
    async fn insert(
        &self,
        events: &[StoredEvent],
        claim: Option<Claim>,
    ) -> Result<Inserted, StoreError> {
        self.inserts.push(events.len());
        if events.iter().any(|event| event.id == "bad-row") {
            return Err(StoreError::new("bad row"));
        }
        self.write(self.inner.insert(events, claim)).await
    }

    async fn claim(&self, request: ClaimRequest<'_>) -> Result<Vec<Claimed>, StoreError> {
        self.claims.push(request.limit);
        self.write(self.inner.claim(request)).await
    }

    async fn body(&self, number: i64) -> Result<Bytes, StoreError> {
        self.inner.body(number).await
    }

    async fn renew(&self, leases: &[Lease], length: Duration) -> Result<Vec<Lease>, StoreError> {
        self.write(self.inner.renew(leases, length)).await
    }

    async fn renew_worker(&self, endpoint: &str, record: &WorkerRecord) -> Result<(), StoreError> {
        if *self.fault.lock().unwrap() == Fault::Down {
            return Err(StoreError::new("down"));
        }
        self.inner.renew_worker(endpoint, record).await
    }

    async fn list_workers(&self, endpoint: &str) -> Result<Vec<WorkerRecord>, StoreError> {
        self.inner.list_workers(endpoint).await
    }

    async fn claim_dead_notices(
        &self,
        endpoint: &str,
        lease: Duration,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        self.inner.claim_dead_notices(endpoint, lease, limit).await
    }

    async fn remove_dead_notice(&self, event: Lease) -> Result<(), StoreError> {
        self.inner.remove_dead_notice(event).await
    }

    async fn overdue(&self, request: OverdueRequest<'_>) -> Result<Vec<Overdue>, StoreError> {
        self.inner.overdue(request).await
    }

    async fn begin(
        &self,
        request: BeginRequest<'_>,
    ) -> Result<(S::Transaction, Interruption), StoreError> {
        self.write(self.inner.begin(request)).await
    }

    async fn commit(
        &self,
        transaction: S::Transaction,
        success: &Change,
    ) -> Result<Committed, TransactionError> {
        let commit = self.write(async { Ok(self.inner.commit(transaction, success).await) });
        commit.await.inspect_err(|_| _ = self.lost_answers.push(()))?
    }

    async fn rollback(&self, transaction: S::Transaction) -> Result<(), TransactionError> {
        self.inner.rollback(transaction).await
    }

    fn completion_sql(&self, lease: Lease, completion: &Completion) -> String {
        self.inner.completion_sql(lease, completion)
    }

    async fn endpoint(&self, name: &str) -> Result<Endpoint, StoreError> {
        self.inner.endpoint(name).await
    }

    async fn prune(
        &self,
        endpoint: &str,
        retention: Retention,
        now: SystemTime,
        limit: usize,
    ) -> Result<usize, StoreError> {
        self.write(self.inner.prune(endpoint, retention, now, limit)).await
    }
}

impl<S: StateStore> StateStore for Flaky<S> {
    async fn states(&self, numbers: &[i64]) -> Result<Vec<State>, StoreError> {
        self.inner.states(numbers).await
    }

    async fn apply(&self, changes: &[Change]) -> Result<Vec<i64>, StoreError> {
        if *self.fault.lock().unwrap() == Fault::AppliesHang {
            return std::future::pending().await;
        }
        self.write(self.inner.apply(changes)).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        let ahead = *self.clock_ahead.lock().unwrap();
        Ok(self.inner.now().await? + ahead)
    }

    async fn update_endpoint(&self, name: &str, update: EndpointUpdate) -> Result<(), StoreError> {
        self.inner.update_endpoint(name, update).await
    }
}

impl<S: InboxQuery> InboxQuery for Flaky<S> {
    async fn page(&self, filter: &Filter) -> Result<Page<Summary>, StoreError> {
        self.inner.page(filter).await
    }

    async fn groups(&self, filter: &Filter) -> Result<Page<Group>, StoreError> {
        if *self.fault.lock().unwrap() == Fault::CountsSlowly {
            tokio::time::sleep(super::ms(600)).await;
        }
        self.inner.groups(filter).await
    }

    async fn follow_ups(&self, numbers: &[i64]) -> Result<Vec<Summary>, StoreError> {
        self.inner.follow_ups(numbers).await
    }

    async fn detail(&self, number: i64) -> Result<Option<Detail>, StoreError> {
        self.inner.detail(number).await
    }

    async fn stats(&self) -> Result<Vec<Stats>, StoreError> {
        self.inner.stats().await
    }
}
