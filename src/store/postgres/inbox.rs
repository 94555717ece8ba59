use std::collections::HashSet;
use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use sqlx::PgConnection;
use sqlx::postgres::PgRow;

use super::database::{Database, Plan};
use super::{COMMITTERS, PostgresStore, PostgresTransaction, health, pause, statements};
use crate::inbox::store::{
    BeginRequest, Change, Claim, ClaimRequest, Claimed, Committed, Completion, Endpoint,
    EndpointUpdate, Inserted, Interruption, Lease, Overdue, OverdueRequest, Retention, State,
    StateStore, TransactionError, WorkerRecord,
};
use crate::inbox::{InboxStore, StoredEvent};
use crate::store::sql::rows::{self, Columns};
use crate::store::sql::{completion, endpoints, work};
use crate::store::{StoreError, millis};

impl StateStore for PostgresStore {
    async fn states(&self, numbers: &[i64]) -> Result<Vec<State>, StoreError> {
        work::states(&self.database, numbers).await
    }

    async fn apply(&self, changes: &[Change]) -> Result<Vec<i64>, StoreError> {
        let (plan, statement) = statements::apply(changes);
        let insert_follow_ups = |rows: &[PgRow]| {
            let applied: HashSet<i64> = rows.iter().filter_map(|row| row.int(0).ok()).collect();
            let applied = changes.iter().filter(|change| applied.contains(&change.state.number));
            let follow_ups: Vec<StoredEvent> =
                applied.flat_map(|change| change.follow_ups.clone()).collect();
            statements::insert(&follow_ups, None).1()
        };
        let has_follow_ups = changes.iter().any(|change| !change.follow_ups.is_empty());
        let plan = Plan { then: has_follow_ups.then_some(&insert_follow_ups), ..plan };
        let mut applied = Vec::with_capacity(changes.len());
        for row in self.database.work.run(plan, statement).await? {
            match row.maybe_text(1)? {
                None => applied.push(row.int(0)?),
                Some(endpoint) => self.cursors.add_successor(&endpoint, row.text(2)?, row.int(0)?),
            }
        }
        Ok(applied)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        work::now(&self.database).await
    }

    async fn update_endpoint(&self, name: &str, update: EndpointUpdate) -> Result<(), StoreError> {
        endpoints::update_endpoint(&self.database, name, update).await?;
        if update == EndpointUpdate::Pause {
            Box::pin(pause::wait_for_claims(&self.database)).await?;
        }
        Ok(())
    }
}

impl InboxStore for PostgresStore {
    type Connection = PgConnection;
    type Transaction = PostgresTransaction;

    const INSERT_CONCURRENCY: usize = COMMITTERS;
    const RENEW_ON_THREAD: bool = true;

    async fn insert(
        &self,
        events: &[StoredEvent],
        claim: Option<Claim>,
    ) -> Result<Inserted, StoreError> {
        let (plan, statement) = statements::insert(events, claim);
        let rows = self.database.intake.run(plan, statement).await?;
        let new = rows.iter().map(|row| Ok((row.key(0)?, row.int(1)?)));
        Ok(Inserted {
            new: new.collect::<Result<_, StoreError>>()?,
            is_claimed: rows.first().map_or(Ok(false), |row| row.flag(2))?,
        })
    }

    async fn claim(&self, request: ClaimRequest<'_>) -> Result<Vec<Claimed>, StoreError> {
        super::claim::claim(&self.database, &self.cursors, request).await
    }

    fn get_claim_delay(&self, endpoint: &str) -> Option<Duration> {
        self.cursors.get_remaining_time(endpoint)
    }

    async fn body(&self, number: i64) -> Result<Bytes, StoreError> {
        self.database.body(number).await
    }

    async fn renew(&self, leases: &[Lease], length: Duration) -> Result<Vec<Lease>, StoreError> {
        let statement = || statements::renew(leases, millis(length));
        self.database
            .renewals
            .run(Plan::default(), statement)
            .await?
            .iter()
            .map(rows::lease)
            .collect()
    }

    async fn renew_worker(&self, endpoint: &str, record: &WorkerRecord) -> Result<(), StoreError> {
        endpoints::renew_worker(&self.database, endpoint, record).await
    }

    async fn list_workers(&self, endpoint: &str) -> Result<Vec<WorkerRecord>, StoreError> {
        endpoints::list_workers(&self.database, endpoint).await
    }

    async fn claim_dead_notices(
        &self,
        endpoint: &str,
        lease: Duration,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        work::claim_dead_notices(&self.database, endpoint, lease, limit).await
    }

    async fn remove_dead_notice(&self, event: Lease) -> Result<(), StoreError> {
        work::remove_dead_notice(&self.database, event).await
    }

    async fn overdue(&self, request: OverdueRequest<'_>) -> Result<Vec<Overdue>, StoreError> {
        work::overdue(&self.database, request).await
    }

    async fn begin(
        &self,
        request: BeginRequest<'_>,
    ) -> Result<(PostgresTransaction, Interruption), StoreError> {
        self.transactions.begin(request).await
    }

    async fn commit(
        &self,
        transaction: PostgresTransaction,
        success: &Change,
    ) -> Result<Committed, TransactionError> {
        self.transactions.commit(transaction, success).await.map(|()| Committed::Completion)
    }

    fn completion_sql(&self, lease: Lease, completion: &Completion) -> String {
        completion::statement::<Database>(&self.transactions.schema, lease, completion)
    }

    fn is_conflict(error: &(dyn Error + 'static)) -> bool {
        health::is_conflict(error)
    }

    async fn rollback(&self, transaction: PostgresTransaction) -> Result<(), TransactionError> {
        self.transactions.rollback(transaction).await
    }

    async fn endpoint(&self, name: &str) -> Result<Endpoint, StoreError> {
        endpoints::endpoint(&self.database, name).await
    }

    async fn prune(
        &self,
        endpoint: &str,
        retention: Retention,
        now: SystemTime,
        limit: usize,
    ) -> Result<usize, StoreError> {
        work::prune(&self.database, endpoint, retention, now, limit).await
    }
}
