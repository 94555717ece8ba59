//! What one handler's transaction, or one role, can do to another on PostgreSQL.

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, Executor, PgPool, Row};
use tower_webhook::inbox::{Attempt, InboxStore, Status};
use tower_webhook::store::PostgresStore;
use tower_webhook::testing::{Ran, event, run_handler};
use tower_webhook::{Inbox, VerifiedWebhook};
use tracing::instrument::WithSubscriber;

use crate::support::effects::Effects;
use crate::support::log::Log;
use crate::support::servers::{Server, postgres, postgres_url};
use crate::support::*;

/// Runs the state as SQL. The note is the first column of the last row.
async fn run_sql(
    _: VerifiedWebhook,
    mut attempt: Attempt<PostgresStore>,
    sql: String,
) -> anyhow::Result<String> {
    let rows = attempt.transaction().await?.fetch_all(AssertSqlSafe(sql)).await?;
    Ok(rows.last().map(|row| row.get(0)).unwrap_or_default())
}

async fn run_in_handler(store: &PostgresStore, sql: &str) -> Ran {
    run_handler(store, sql.to_owned(), run_sql, event("{}")).await
}

async fn create_role(pool: &PgPool) -> String {
    let role = format!("role_{:x}", fastrand::u64(..));
    pool.execute(AssertSqlSafe(format!("CREATE ROLE {role} LOGIN"))).await.unwrap();
    role
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_starts_with_the_settings_of_the_pool_and_not_of_the_previous_handler() {
    let options: PgConnectOptions = postgres_url().await.parse().unwrap();
    let pool = PgPoolOptions::new().after_connect(|connection, _| {
        let sql = r#"SET work_mem = '7MB'; SET search_path = "a, b", public"#;
        Box::pin(async move { connection.execute(sql).await.map(drop) })
    });
    let pool = pool.connect_with(options.options([("app.region", "eu")])).await.unwrap();
    let store = PostgresStore::from_pool(pool).await.unwrap();
    let role = create_role(store.pool()).await;

    let read = "SELECT concat_ws('|', pg_backend_pid(), coalesce(current_setting('app.tenant', TRUE), ''),
        current_setting('app.region'), current_setting('work_mem'), current_setting('search_path'), current_user)";
    let initial = run_in_handler(&store, read).await.note.unwrap();
    assert!(initial.ends_with(r#"||eu|7MB|"a, b", public|postgres"#), "{initial}");
    let change = format!(
        "SET app.tenant = 'acme'; SET app.region = 'us'; SET work_mem = '9MB'; SET search_path = x;
        SET ROLE {role}"
    );
    assert_eq!(run_in_handler(&store, &change).await.status, Status::Processed);
    assert_eq!(run_in_handler(&store, read).await.note.unwrap(), initial);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_handler_leaves_no_setting_on_the_connections_of_a_pooler() {
    let postgres = Server::new("postgres");
    let pooler = Server::in_front_of("pgbouncer", postgres.port);
    let store = PostgresStore::connect(&pooler.url()).await.unwrap();
    assert_eq!(run_in_handler(&store, "SET app.tenant = 'acme'").await.status, Status::Processed);
    let read = "SELECT concat(current_setting('app.tenant', TRUE), current_setting('transaction_read_only'))";
    for _ in 0..12 {
        assert_eq!(store.pool().fetch_one(read).await.unwrap().get::<String, _>(0), "off");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_write_after_a_rollback_does_not_commit() {
    let store = postgres().await;
    store.effects().await;
    for earlier_sql in ["SELECT 'the connection is reused'", "SELECT 1 / 0"] {
        run_in_handler(&store, earlier_sql).await;
        let ran = run_in_handler(&store, "ROLLBACK; INSERT INTO effects VALUES (1)").await;
        assert_eq!((ran.status, store.effects().await), (Status::Dead, 0));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_deferred_trigger_runs_with_the_role_of_the_handler() {
    let store = postgres().await;
    let role = create_role(store.pool()).await;
    let setup = format!(
        "CREATE TABLE orders (n int); CREATE TABLE audit (role text);
        GRANT ALL ON orders, audit TO {role};
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit VALUES (current_user); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON orders INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION audit()"
    );
    store.pool().execute(AssertSqlSafe(setup)).await.unwrap();
    run_in_handler(&store, &format!("SET LOCAL ROLE {role}; INSERT INTO orders VALUES (1)")).await;
    assert_eq!(store.pool().fetch_one("TABLE audit").await.unwrap().get::<String, _>(0), role);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn serialization_failures_cost_no_attempt() {
    let url =
        format!("{}?options[default_transaction_isolation]=serializable", postgres_url().await);
    let store = PostgresStore::connect(&url).await.unwrap();
    store.execute("CREATE TABLE totals AS SELECT generate_series(0, 2) AS id, 0 AS total").await;
    let inbox = Inbox::new("test", store.clone());
    inbox.import((0..100).map(|_| event("{}"))).await.unwrap();
    let sql = "UPDATE totals SET total = total + 1 WHERE id = (SELECT floor(random() * 3))";
    let _worker = start(inbox.handlers(sql.to_owned()).on("*", run_sql).worker().max_attempts(1));
    all_processed(&store, 100).await;
    let sql = "SELECT (SELECT sum(total) FROM totals), max(attempts) FROM webhook_inbox_states";
    let row = store.pool().fetch_one(sql).await.unwrap();
    assert_eq!((row.get::<i64, _>(0), row.get::<i64, _>(1)), (100, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_conflict_that_never_ends_counts_as_a_failure() {
    let store = postgres().await;
    let setup = "CREATE TABLE orders (n int); CREATE SEQUENCE runs;
        CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM nextval(''runs''); RAISE deadlock_detected; END';
        CREATE CONSTRAINT TRIGGER conflict AFTER INSERT ON orders INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION conflict()";
    store.execute(setup).await;
    let ran = run_in_handler(&store, "INSERT INTO orders VALUES (1)").await;
    let runs = store.pool().fetch_one("SELECT last_value FROM runs").await.unwrap();
    assert_eq!((ran.status, runs.get::<i64, _>(0)), (Status::Failed, 33));
}

async fn count_privileged_tables(pool: &PgPool, role: &str) -> i64 {
    let sql = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'
        AND has_table_privilege($1, format('%I.%I', schemaname, tablename), 'SELECT, INSERT')";
    sqlx::query_scalar(sql).bind(role).fetch_one(pool).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn default_privileges_do_not_expose_new_tables() {
    let url = postgres_url().await;
    let admin = PgPool::connect(&url).await.unwrap();
    let role = create_role(&admin).await;
    let sql = format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}, PUBLIC");
    admin.execute(AssertSqlSafe(sql)).await.unwrap();
    PostgresStore::connect(&url).await.unwrap();
    assert_eq!(count_privileged_tables(&admin, &role).await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_migration_keeps_deliberate_grants_and_revokes_those_of_a_data_api() {
    let (server, log) = (Server::new("postgres"), Log::default());
    let admin = PgPool::connect(&server.url()).await.unwrap();
    let format_2 = format!(
        "CREATE ROLE anon; CREATE ROLE reporting; CREATE ROLE app LOGIN;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, reporting; {}
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app;
        GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO app",
        PostgresStore::MIGRATIONS[..2].concat()
    );
    admin.execute(AssertSqlSafe(format_2)).await.unwrap();
    PostgresStore::connect(&server.url()).with_subscriber(log.subscriber()).await.unwrap();
    assert_eq!(count_privileged_tables(&admin, "anon").await, 0);
    assert!(
        log.wait_for_line("other roles have privileges").await.ends_with(r#"roles="reporting""#)
    );

    let app = PostgresStore::connect(&server.url().replace("//postgres@", "//app@")).await.unwrap();
    assert_eq!(app.list_workers("test").await.unwrap(), []);
}
