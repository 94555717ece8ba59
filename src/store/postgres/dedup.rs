use super::database::{Database, Plan};
use super::{COMMITTERS, PostgresStore, statements};
use crate::dedup::{DedupStore, Mark, Marked};
use crate::store::StoreError;
use crate::store::sql::Rows;
use crate::store::sql::marks::WriteMarks;

impl DedupStore for PostgresStore {
    const RENEW_ON_THREAD: bool = true;

    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.dedup.marks.submit_one(mark).await
    }

    async fn renew(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.dedup.renewals.submit_one(mark).await
    }
}

impl WriteMarks for Database {
    const CONCURRENCY: usize = COMMITTERS;

    async fn write_marks(&self, marks: &[Mark], ceiling: i64, is_renewal: bool) -> Rows<Self> {
        let pool = if is_renewal { &self.renewals } else { &self.intake };
        pool.run(Plan::default(), || statements::write_marks(marks, ceiling)).await
    }
}
