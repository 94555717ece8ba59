//! What SQLite and PostgreSQL share: both have the same tables, so all but the hot statements are
//! written once.

pub(super) mod completion;
pub(super) mod endpoints;
pub(super) mod marks;
mod query;
pub(super) mod rows;
pub(super) mod schema;
mod search;
pub(super) mod work;

use self::rows::Columns;
use super::StoreError;
use crate::inbox::StoredEvent;
use crate::inbox::store::{Origin, StateStore};
use crate::verify::EventKey;

/// A database that runs portable SQL. Numbers are formatted into it; text is always bound.
pub(crate) trait Sql: Clone + Send + Sync + 'static {
    type Row: Columns;

    /// The database's clock, in milliseconds since 1970.
    const NOW: &str;
    /// Ends a `SELECT` whose rows are about to be changed.
    const SKIP_LOCKED: &str;
    /// Ends a `SELECT` whose row must keep its token until the commit.
    const KEY_SHARE: &str;
    /// An empty body.
    const NO_BYTES: &str;
    /// The body of the event `e`, with its ASCII letters in lower case.
    const LOWERED_BODY: &str;

    /// Tests whether the column `lowered`, which holds [`LOWERED_BODY`](Self::LOWERED_BODY),
    /// contains these bytes.
    fn finds(hex: &str) -> String;

    /// An expression for the text with these UTF-8 bytes.
    fn text_from_hex(hex: &str) -> String;

    /// Tests whether a number is among those that `select` gives, in a way that makes the database
    /// run `select` first and then look each number up.
    fn among(select: &str) -> String;

    /// SQL that runs `statements` atomically, with the numbers that `select` gives as the table
    /// `chosen`, and returns a row for each number. Only the last statement may change the states.
    fn for_chosen(select: &str, statements: &[String]) -> String;

    /// For operators' queries, which may be slow.
    fn read(&self, sql: String, texts: &[&str]) -> impl Future<Output = Rows<Self>> + Send;

    /// For a quick write of a worker's or a probe's.
    fn write_for_work(
        &self,
        sql: String,
        texts: &[&str],
    ) -> impl Future<Output = Rows<Self>> + Send;

    /// For a quick write from the lease thread.
    fn write_for_lease(
        &self,
        sql: String,
        texts: &[&str],
    ) -> impl Future<Output = Rows<Self>> + Send;

    /// For workers' quick queries, which must not queue behind the slow ones.
    fn read_for_work(&self, sql: String, texts: &[&str])
    -> impl Future<Output = Rows<Self>> + Send;

    /// For upkeep, which yields to intake.
    fn write(&self, sql: String, texts: &[&str]) -> impl Future<Output = Rows<Self>> + Send;
}

/// A public store, which gets the query API from its database.
pub(crate) trait SqlStore: StateStore {
    type Database: Sql;

    fn database(&self) -> &Self::Database;
}

pub(super) type Rows<D> = Result<Vec<<D as Sql>::Row>, StoreError>;

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::PoolTimedOut => Self::new(
                "timed out waiting for a database connection; the database is down, or has no connections left",
            ),
            error => Self::new(error),
        }
    }
}

/// The index on keys starts with a hash of the id, so that it also serves a search by id, and an
/// insert dirties one random page instead of two.
pub(super) fn id_hash(id: &str) -> i64 {
    EventKey::of(&[Some(id)]).short()
}

/// The `id_hash` and `alias_hash` columns.
pub(super) fn id_hashes(event: &StoredEvent) -> (i64, Option<i64>) {
    match &event.business_key {
        Some(key) => (id_hash(key), Some(id_hash(&event.id))),
        None => (id_hash(&event.id), None),
    }
}

/// The `parent` and `imported` columns.
pub(super) fn origin_columns(event: &StoredEvent) -> (Option<i64>, bool) {
    match event.origin {
        Origin::FollowUp { parent } => (Some(parent), false),
        origin => (None, origin == Origin::Import),
    }
}

pub(super) fn bigint(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// Numbers with commas between them.
pub(super) fn list<'a>(numbers: impl IntoIterator<Item = &'a i64>) -> String {
    numbers.into_iter().map(i64::to_string).collect::<Vec<_>>().join(", ")
}
