//! Which migrations a database needs.

use crate::store::StoreError;

/// Whether a store may create and change its tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Setup {
    Migrate,
    MustExist,
}

pub(crate) const VERSION: &str = "SELECT max(version) FROM webhook_schema";

/// The oldest format whose release can run on the tables. Format 1 has no such record.
pub(crate) const OLDEST_VERSION: &str = "SELECT coalesce(max(c.oldest_version), s.version) FROM \
    webhook_schema s LEFT JOIN webhook_compatibility c ON c.version = s.version \
    GROUP BY s.version ORDER BY s.version DESC LIMIT 1";

/// The migrations that a database at `version` lacks. `oldest_version` runs [`OLDEST_VERSION`].
pub(crate) async fn pending(
    migrations: &'static [&'static str],
    version: i64,
    setup: Setup,
    oldest_version: impl Future<Output = sqlx::Result<i64>>,
) -> Result<&'static [&'static str], StoreError> {
    let known = migrations.len();
    let problem = match usize::try_from(version).ok().and_then(|done| migrations.get(done..)) {
        Some(pending) if pending.is_empty() || setup == Setup::Migrate => return Ok(pending),
        Some(_) if version == 0 => "this database has no webhook tables; start the application \
             on it once, since `connect` and `from_pool` create them"
            .to_owned(),
        Some(_) => format!(
            "the tables are at version {version} and need migrating to {known}; start the \
             upgraded application first, since `connect` and `from_pool` migrate them"
        ),
        None if oldest_version.await? <= known as i64 => return Ok(&[]),
        None => format!("the tables are at version {version}, newer than this release's {known}"),
    };
    Err(StoreError::new(problem))
}
