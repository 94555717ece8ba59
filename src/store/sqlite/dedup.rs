use sqlx::sqlite::SqliteArguments;
use sqlx::{Arguments, SqlSafeStr};

use super::{Database, SqliteStore, add_rows};
use crate::dedup::{DedupStore, Mark, Marked};
use crate::store::sql::Rows;
use crate::store::sql::marks::WriteMarks;
use crate::store::{StoreError, millis};

/// A mark that may not be written rewrites the row as it is, so that it is returned too.
const WRITE_MARKS: &str = concat!(
    "INSERT INTO webhook_marks AS held (key, token, done, expires_at)
    SELECT unhex(value ->> 0), value ->> 1, value ->> 2, ",
    now!(),
    " + (value ->> 3)
    FROM json_each(?1) WHERE TRUE
    ON CONFLICT DO UPDATE SET (token, done, expires_at) = (
        SELECT iif(free, excluded.token, held.token), iif(free, excluded.done, held.done),
            iif(free, excluded.expires_at, held.expires_at)
        FROM (SELECT iif(held.done, held.expires_at <= min(now, ?2),
            held.expires_at <= now OR held.token = excluded.token) AS free FROM (SELECT ",
    now!(),
    " AS now)))
    RETURNING key, token, done, ",
    now!()
);

impl DedupStore for SqliteStore {
    const RENEW_ON_THREAD: bool = true;

    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.dedup.marks.submit_one(mark).await
    }

    async fn renew(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.dedup.renewals.submit_one(mark).await
    }
}

impl WriteMarks for Database {
    const CONCURRENCY: usize = 1;

    async fn write_marks(&self, marks: &[Mark], ceiling: i64, is_renewal: bool) -> Rows<Self> {
        let mut arguments = SqliteArguments::default();
        add_rows(
            &mut arguments,
            marks.iter().map(|mark| {
                (
                    const_hex::encode(mark.key.as_bytes()),
                    mark.token,
                    mark.done,
                    millis(mark.lifetime),
                )
            }),
        )?;
        arguments.add(ceiling).map_err(StoreError::new)?;
        let writer = if is_renewal { &self.renewer } else { &self.writer };
        writer.run((WRITE_MARKS.into_sql_str(), arguments)).await
    }
}
