//! Finds the conditions in a database that would lose or expose events, when a store starts.

use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, Row};

use super::route::Route;
use crate::store::StoreError;

/// The privileges that roles other than the owner have on the store's tables and sequences.
const GRANTS: &str = "SELECT DISTINCT c.oid::regclass::text AS relation, relowner, relnamespace, grantee,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
    FROM pg_class c, aclexplode(relacl)
    WHERE grantee <> relowner
        AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'webhook_schema'::regclass)
        AND relname IN ('webhook_schema', 'webhook_compatibility', 'webhook_marks', 'webhook_counts',
            'webhook_inbox_events', 'webhook_inbox_states', 'webhook_history', 'webhook_completions',
            'webhook_endpoints', 'webhook_workers', 'webhook_events_number_seq',
            'webhook_history_entry_seq')";

/// The roles under which Supabase, Neon and PostgREST run requests from the internet.
const DATA_API_ROLES: &str = "'anon', 'anonymous', 'authenticated', 'web_anon'";

/// Call it in the transaction of a migration. On tables that are new, every grant comes from
/// default privileges. On others it may be deliberate, unless it is to a data API's role.
pub(super) async fn revoke_default_privileges(
    connection: &mut PgConnection,
    are_tables_new: bool,
) -> sqlx::Result<()> {
    let sql = format!(
        "SELECT string_agg(format('REVOKE ALL ON %s FROM %s CASCADE', relation, role), '; ')
        FROM ({GRANTS}) grants WHERE {are_tables_new} OR role IN ({DATA_API_ROLES})"
    );
    let statements: Option<String> = connection.fetch_one(AssertSqlSafe(sql)).await?.try_get(0)?;
    connection.execute(AssertSqlSafe(statements.unwrap_or_default())).await.map(drop)
}

pub(super) async fn check_database(pool: &PgPool, route: Route) -> Result<(), StoreError> {
    if route == Route::PlainPooler {
        tracing::warn!(
            "the connection pooler does not track prepared statements, so the store does not cache \
             them, and your own queries on the pool are safe only inside a transaction; use \
             PgBouncer 1.21 or later with `max_prepared_statements` above 0"
        );
    }
    let mut connection = pool.acquire().await?;
    warn_of_exposed_tables(&mut connection).await?;
    // Some managed databases do not offer this view.
    warn_of_asynchronous_standbys(&mut connection).await.ok();
    advance_sequences(&mut connection).await
}

async fn warn_of_exposed_tables(connection: &mut PgConnection) -> sqlx::Result<()> {
    let sql = format!(
        "SELECT string_agg(DISTINCT role, ', ') FROM ({GRANTS}) grants
        WHERE grantee = 0 OR role IN ({DATA_API_ROLES}) OR (role <> quote_ident(current_user)
            AND grantee IN (SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl
                WHERE defaclrole = relowner AND defaclnamespace IN (0, relnamespace)))"
    );
    if let Some(roles) =
        connection.fetch_one(AssertSqlSafe(sql)).await?.try_get::<Option<&str>, _>(0)?
    {
        tracing::warn!(
            roles,
            "other roles have privileges on the webhook tables, and may be able to read payloads \
             or insert unverified events; revoke those that your application does not need"
        );
    }
    Ok(())
}

async fn warn_of_asynchronous_standbys(connection: &mut PgConnection) -> sqlx::Result<()> {
    let sql = "SELECT count(*) FROM pg_stat_replication
        WHERE current_setting('synchronous_standby_names') = ''";
    if let standby_count @ 1.. = connection.fetch_one(sql).await?.try_get::<i64, _>(0)? {
        tracing::warn!(
            standby_count,
            "the database has no synchronous standby, so a failover can lose the last events that \
             were acknowledged; set `synchronous_standby_names`"
        );
    }
    Ok(())
}

/// Logical replication copies rows but not sequences, so new events would collide with stored ones.
async fn advance_sequences(connection: &mut PgConnection) -> Result<(), StoreError> {
    const IS_BEHIND: &str =
        "SELECT 1 FROM (SELECT max(number) AS highest FROM webhook_inbox_events) e
        WHERE highest > coalesce(pg_sequence_last_value('webhook_events_number_seq'), 0)";
    const ADVANCE: &str = "SELECT \
        setval('webhook_events_number_seq', (SELECT max(number) FROM webhook_inbox_events)), \
        setval('webhook_history_entry_seq', (SELECT max(entry) FROM webhook_history))";
    if connection.fetch_all(IS_BEHIND).await?.is_empty() {
        return Ok(());
    }
    connection.execute(ADVANCE).await.map(drop).map_err(|error| {
        StoreError::new(format!(
            "the sequence of event numbers is behind the stored events, and could not be advanced \
             ({error}); run this as the owner of the tables: {ADVANCE}"
        ))
    })
}
