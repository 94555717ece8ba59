use std::time::{Duration, SystemTime};

use bytes::Bytes;
use sqlx::SqliteConnection;

use super::{Database, SqliteStore, SqliteTransaction, statements};
use crate::inbox::store::{
    BeginRequest, Change, Claim, ClaimRequest, Claimed, Committed, Completion, Endpoint,
    EndpointUpdate, Inserted, Interruption, Lease, Overdue, OverdueRequest, Retention, State,
    StateStore, TransactionError, WorkerRecord,
};
use crate::inbox::{InboxStore, StoredEvent};
use crate::store::sql::rows::{self, Columns};
use crate::store::sql::{Sql, completion, endpoints, work};
use crate::store::{StoreError, millis};
use crate::verify::EventKey;

impl StateStore for SqliteStore {
    async fn states(&self, numbers: &[i64]) -> Result<Vec<State>, StoreError> {
        work::states(&self.database, numbers).await
    }

    async fn apply(&self, changes: &[Change]) -> Result<Vec<i64>, StoreError> {
        statements::applied(&self.database.writer.run(statements::apply(changes)?).await?)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        work::now(&self.database).await
    }

    async fn update_endpoint(&self, name: &str, update: EndpointUpdate) -> Result<(), StoreError> {
        endpoints::update_endpoint(&self.database, name, update).await
    }
}

impl InboxStore for SqliteStore {
    type Connection = SqliteConnection;
    type Transaction = SqliteTransaction;

    const RENEW_ON_THREAD: bool = true;

    async fn insert(
        &self,
        events: &[StoredEvent],
        claim: Option<Claim>,
    ) -> Result<Inserted, StoreError> {
        let statement = statements::insert(events, claim)?;
        let rows = self.database.writer.run(statement).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        let split = |bytes: &[u8]| {
            let (key, number) = (*bytes.first_chunk()?, *bytes.last_chunk()?);
            Some((EventKey::from_bytes(key), i64::from_be_bytes(number)))
        };
        let new = row.bytes(0)?.chunks(24).filter_map(split).collect();
        Ok(Inserted { new, is_claimed: row.flag(1)? })
    }

    async fn claim(&self, request: ClaimRequest<'_>) -> Result<Vec<Claimed>, StoreError> {
        let statement = statements::claim(request)?;
        self.database.writer.run(statement).await?.into_iter().map(rows::claimed).collect()
    }

    async fn body(&self, number: i64) -> Result<Bytes, StoreError> {
        let sql = format!("SELECT body FROM webhook_inbox_events WHERE number = {number}");
        let row = self.database.read_for_work(sql, &[]).await?.pop();
        Ok(row.map(|row| row.bytes(0)).transpose()?.unwrap_or_default().into())
    }

    async fn renew(&self, leases: &[Lease], length: Duration) -> Result<Vec<Lease>, StoreError> {
        let statement = statements::renew(leases, millis(length))?;
        self.database.renewer.run(statement).await?.iter().map(rows::lease).collect()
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
    ) -> Result<(SqliteTransaction, Interruption), StoreError> {
        Ok((self.database.writer.begin(request).await?, SqliteTransaction::time_limit()))
    }

    async fn commit(
        &self,
        transaction: SqliteTransaction,
        success: &Change,
    ) -> Result<Committed, TransactionError> {
        transaction.end(Some(success.clone())).await.map(|()| Committed::Change)
    }

    fn completion_sql(&self, lease: Lease, completion: &Completion) -> String {
        completion::statement::<Database>("main", lease, completion)
    }

    async fn rollback(&self, transaction: SqliteTransaction) -> Result<(), TransactionError> {
        transaction.end(None).await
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
        self.database.warn_if_wal_is_large();
        work::prune(&self.database, endpoint, retention, now, limit).await
    }
}
