//! Runs the store's own statements.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, Row, SqlSafeStr};
use tokio::sync::OwnedSemaphorePermit;

use super::connections::{Connections, Connector, Settings};
use super::health::{Health, is_unusable};
use super::route::Route;
use crate::runtime::lease;
use crate::store::StoreError;
use crate::store::sql::{Rows, Sql};

/// The database's clock, in milliseconds since 1970.
pub(super) const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1000)::bigint";

/// A condition that is always true, and makes the commit durable even where that is turned off.
pub(super) const DURABLE: &str = "(SELECT CASE current_setting('synchronous_commit') WHEN 'off' \
    THEN set_config('synchronous_commit', 'on', TRUE) END) IS DISTINCT FROM 'off'";

/// For intake and workers. The server gives up before we do, so that statements cannot pile up
/// there. A queue's size swings faster than its statistics, so plans are held to the indexes.
pub(super) const WORK_SETTINGS: Settings = &[
    ("default_transaction_isolation", "read committed"),
    ("statement_timeout", "10s"),
    ("lock_timeout", "4s"),
    ("idle_in_transaction_session_timeout", "10s"),
    ("plan_cache_mode", "force_generic_plan"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("enable_sort", "off"),
    ("jit", "off"),
];
pub(super) const WORK_LIMIT: Duration = Duration::from_secs(12);

/// For operators' queries, and for upkeep. A merge join would read each page of a list from the
/// top of the other table.
const QUERY_SETTINGS: Settings = &[
    ("statement_timeout", "30s"),
    ("idle_in_transaction_session_timeout", "10s"),
    ("enable_seqscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("jit", "off"),
];
const QUERY_LIMIT: Duration = Duration::from_secs(32);

pub(super) type Statement = Query<'static, Postgres, PgArguments>;

pub(crate) type Database = Arc<Pools>;

/// Each purpose has connections of its own, so that none can starve another.
pub(crate) struct Pools {
    pub(super) connector: Connector,
    pub(super) route: Route,
    /// Inserts and dedup marks. One commit waits for the disk while the next is prepared.
    pub(super) intake: Pool,
    /// Claims and results.
    pub(super) work: Pool,
    /// Used only from the lease thread.
    pub(super) renewals: Pool,
    queries: Pool,
    bodies: Pool,
}

pub(super) struct Pool {
    connections: Arc<Connections>,
    health: Arc<Health>,
    /// Applies the settings to a transaction, or is `None` if the sessions have them.
    set_local: Option<String>,
    limit: Duration,
}

pub(super) type Then<'a> = dyn Fn(&[PgRow]) -> Statement + Sync + 'a;

/// How to run a statement.
#[derive(Default)]
pub(super) struct Plan<'a> {
    /// SQL to run before and after it, in the same transaction.
    pub(super) before: String,
    pub(super) after: String,
    /// Makes a second statement for the same transaction out of the first one's rows.
    pub(super) then: Option<&'a Then<'a>>,
    /// Whether it must not be sent again after a failure, since it may have taken effect.
    pub(super) only_once: bool,
}

impl Pools {
    pub(super) async fn new(connector: Connector, route: Route) -> Result<Database, StoreError> {
        let in_session = route == Route::Direct;
        let renewals = {
            let connector = connector.clone();
            async move { Pool::new(&connector, 1, WORK_SETTINGS, in_session, WORK_LIMIT) }
        };
        Ok(Arc::new(Self {
            intake: Pool::new(&connector, super::COMMITTERS, WORK_SETTINGS, in_session, WORK_LIMIT),
            work: Pool::new(&connector, 2, WORK_SETTINGS, in_session, WORK_LIMIT),
            renewals: run_on_lease_thread(renewals).await?,
            queries: Pool::new(&connector, 2, QUERY_SETTINGS, false, QUERY_LIMIT),
            bodies: Pool::new(&connector, 1, WORK_SETTINGS, false, WORK_LIMIT),
            connector,
            route,
        }))
    }

    /// Opens one connection each for intake, claims and renewals, before handlers can use up the
    /// server's limit. One that cannot be opened now is retried every second.
    pub(super) async fn reserve_connections(&self) {
        let renewals = Arc::clone(&self.renewals.connections);
        let (intake, work, renewals) = tokio::join!(
            self.intake.connections.reserve_connection(),
            self.work.connections.reserve_connection(),
            run_on_lease_thread(async move { renewals.reserve_connection().await }),
        );
        if let Err(error) = intake.and(work).and(renewals.flatten()) {
            tracing::warn!(%error, "could not open the store's reserved connections");
        }
    }

    pub(super) async fn close(&self) {
        let pools = [&self.intake, &self.work, &self.renewals, &self.queries, &self.bodies];
        join_all(pools.map(|pool| pool.connections.close())).await;
    }

    /// Reads a large body in pieces, so that only a link that is silent times out, not a slow one.
    pub(super) async fn body(&self, number: i64) -> Result<Bytes, StoreError> {
        // `|| ''` decompresses the body once, and not once for each piece.
        const PIECES: &str = "SELECT octet_length(whole), substring(whole FROM start FOR 262144)
            FROM (SELECT body || '' AS whole FROM webhook_inbox_events WHERE number = $1 OFFSET 0) e,
                generate_series(1, octet_length(whole), 262144) start";
        let Pool { connections, health, .. } = &self.bodies;
        let mut held = connections.acquire(connections.permit().await?).await?;
        let begin = self.bodies.begin(
            "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '2min'",
        );
        health.observe(WORK_LIMIT, held.session.connection.execute(begin)).await?;

        let mut body = Vec::new();
        let mut pieces = sqlx::query(PIECES).bind(number).fetch(&mut held.session.connection);
        while let Some(row) = health.observe(WORK_LIMIT, pieces.try_next()).await? {
            body.reserve_exact((row.try_get::<i32, _>(0)? as usize).saturating_sub(body.len()));
            body.extend_from_slice(row.try_get(1)?);
        }
        drop(pieces);
        health.observe(WORK_LIMIT, held.session.connection.execute("COMMIT")).await?;
        connections.release(held);
        Ok(body.into())
    }
}

async fn run_on_lease_thread<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Result<T, StoreError> {
    lease::get_runtime(true).spawn(future).await.map_err(StoreError::new)
}

impl Pool {
    /// With `in_session`, the settings are sent once, when a connection opens.
    fn new(
        connector: &Connector,
        size: usize,
        settings: Settings,
        in_session: bool,
        limit: Duration,
    ) -> Self {
        let set = |(name, value): &(&str, &str)| format!("SET LOCAL {name} = '{value}';");
        Self {
            connections: Connections::new(connector, size, if in_session { settings } else { &[] }),
            health: Arc::clone(&connector.health),
            set_local: (!in_session).then(|| settings.iter().map(set).collect()),
            limit,
        }
    }

    pub(super) async fn run(
        &self,
        plan: Plan<'_>,
        statement: impl Fn() -> Statement,
    ) -> Rows<Database> {
        self.run_with(self.connections.permit().await?, plan, statement).await
    }

    async fn run_with(
        &self,
        mut permit: OwnedSemaphorePermit,
        plan: Plan<'_>,
        statement: impl Fn() -> Statement,
    ) -> Rows<Database> {
        loop {
            let mut held = self.connections.acquire(permit).await?;
            let call = self.send(&mut held.session.connection, &plan, statement());
            match self.health.observe(self.limit, call).await {
                Ok(rows) => {
                    self.connections.release(held);
                    return Ok(rows);
                }
                // A restart breaks the idle connections. Trying again spares every statement a
                // ping.
                Err(error) if is_unusable(&error) && held.session.was_idle && !plan.only_once => {
                    permit = held.discard();
                }
                Err(error) if is_unusable(&error) => return Err(error.into()),
                Err(error) => {
                    let connection = &mut held.session.connection;
                    if !self.needs_transaction(&plan)
                        || self
                            .health
                            .observe(self.limit, connection.execute("ROLLBACK"))
                            .await
                            .is_ok()
                    {
                        self.connections.release(held);
                    }
                    return Err(error.into());
                }
            }
        }
    }

    async fn send(
        &self,
        connection: &mut PgConnection,
        plan: &Plan<'_>,
        statement: Statement,
    ) -> sqlx::Result<Vec<PgRow>> {
        if !self.needs_transaction(plan) {
            return statement.fetch_all(connection).await;
        }
        connection.execute(self.begin(&plan.before)).await?;
        let rows = statement.fetch_all(&mut *connection).await?;
        if let Some(then) = plan.then {
            then(&rows).execute(&mut *connection).await?;
        }
        connection.execute(AssertSqlSafe(format!("{}; COMMIT", plan.after))).await.map(|_| rows)
    }

    fn needs_transaction(&self, plan: &Plan<'_>) -> bool {
        let is_alone = plan.before.is_empty() && plan.after.is_empty() && plan.then.is_none();
        self.set_local.is_some() || !is_alone
    }

    fn begin(&self, then: &str) -> AssertSqlSafe<String> {
        let settings = self.set_local.as_deref().unwrap_or_default();
        AssertSqlSafe(format!("BEGIN ISOLATION LEVEL READ COMMITTED; {settings} {then}"))
    }
}

impl Sql for Database {
    type Row = PgRow;

    const NOW: &str = NOW;
    const SKIP_LOCKED: &str = "FOR UPDATE SKIP LOCKED";
    const KEY_SHARE: &str = "FOR KEY SHARE";
    const NO_BYTES: &str = "''";
    /// Only text has letter case. Any bytes are valid LATIN1 text, except for a zero byte.
    const LOWERED_BODY: &str = r#"lower(CASE position('\x00'::bytea IN e.body)
        WHEN 0 THEN convert_from(e.body, 'LATIN1') ELSE encode(e.body, 'escape') END COLLATE "C")"#;

    fn finds(hex: &str) -> String {
        format!("strpos(lowered, (SELECT convert_from(decode('{hex}', 'hex'), 'LATIN1'))) > 0")
    }

    fn text_from_hex(hex: &str) -> String {
        format!("convert_from(decode('{hex}', 'hex'), 'UTF8')")
    }

    fn among(select: &str) -> String {
        format!("= ANY (ARRAY({select}))")
    }

    fn for_chosen(select: &str, statements: &[String]) -> String {
        let step = |(index, sql): (usize, &String)| format!(", step_{index} AS ({sql})");
        let steps: String = statements.iter().enumerate().map(step).collect();
        format!("WITH chosen AS MATERIALIZED ({select}) {steps} TABLE chosen")
    }

    /// The server goes on with a query whose caller has left, so the query keeps its permit until
    /// it ends. Otherwise each reload of a slow page would add a server process.
    async fn read(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        let (database, statement) = (Arc::clone(self), unprepared(sql, texts));
        let permit = self.queries.connections.permit().await?;
        let query =
            async move { database.queries.run_with(permit, Plan::default(), statement).await };
        tokio::spawn(query).await.map_err(StoreError::new)?
    }

    async fn write_for_work(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.read_for_work(sql, texts).await
    }

    async fn write_for_lease(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.renewals.run(Plan::default(), unprepared(sql, texts)).await
    }

    async fn read_for_work(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.work.run(Plan::default(), unprepared(sql, texts)).await
    }

    async fn write(&self, sql: String, texts: &[&str]) -> Rows<Self> {
        self.read(sql, texts).await
    }
}

pub(super) fn unprepared(sql: String, texts: &[&str]) -> impl Fn() -> Statement + use<> {
    let sql = AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str();
    let texts: Vec<String> = texts.iter().map(|text| (*text).to_owned()).collect();
    move || texts.iter().fold(sqlx::query(sql.clone()), Query::bind).persistent(false)
}
