//! Finds out whether a pooler stands between the store and the server, and what it supports.

use sqlx::{AssertSqlSafe, Connection, Executor, Row};

use super::connections::{Connections, Connector, Session, Settings};
use super::database::{WORK_LIMIT, WORK_SETTINGS};
use crate::runtime::within;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// The server itself. Settings are sent when a connection opens, which saves two round trips for
    /// each statement.
    Direct,
    /// The server itself, but the application's `after_connect` hook overrides those settings.
    DirectWithOverrides,
    /// A pooler that keeps each client's prepared statements apart.
    TrackingPooler,
    /// A pooler that may run one client's prepared statement in place of another's.
    PlainPooler,
}

impl Route {
    /// Any doubt gives the route that is safe everywhere.
    pub(super) async fn detect(connector: &Connector) -> Self {
        if let Some(route) = within(WORK_LIMIT, detect_direct_route(connector)).await.flatten() {
            return route;
        }
        match within(WORK_LIMIT, check_statement_tracking(connector)).await.flatten() {
            Some(true) => Self::TrackingPooler,
            _ => Self::PlainPooler,
        }
    }

    pub(super) fn is_direct(self) -> bool {
        matches!(self, Self::Direct | Self::DirectWithOverrides)
    }
}

async fn open_session(connector: &Connector, settings: Settings) -> Option<Session> {
    let connections = Connections::new(connector, 1, settings);
    Some(connections.acquire(connections.permit().await.ok()?).await.ok()?.session)
}

/// A pooler refuses or ignores the settings that are sent when a connection opens. Unlike a `SET`,
/// they therefore cannot leak to its other clients.
async fn detect_direct_route(connector: &Connector) -> Option<Route> {
    let mut connection = open_session(connector, WORK_SETTINGS).await?.connection;
    let is_set = |(name, value): &(&str, &str)| format!("current_setting('{name}') = '{value}'");
    let sql = format!(
        "SELECT {} FROM pg_settings WHERE name = 'enable_mergejoin' AND source = 'client'",
        WORK_SETTINGS.iter().map(is_set).collect::<Vec<_>>().join(" AND ")
    );
    let row = connection.fetch_optional(AssertSqlSafe(sql)).await;
    connection.close().await.ok();
    let has_all_settings: bool = row.ok()??.try_get(0).ok()?;
    Some(if has_all_settings { Route::Direct } else { Route::DirectWithOverrides })
}

/// A pooler that tracks prepared statements gives them names of its own on the server.
async fn check_statement_tracking(connector: &Connector) -> Option<bool> {
    const IS_RENAMED: &str = "SELECT bool_and(name NOT LIKE 'sqlx%') FROM pg_prepared_statements
        WHERE statement = current_query()";
    let mut connection = open_session(connector, &[]).await?.connection;
    connection.execute("BEGIN").await.ok()?;
    let is_renamed: sqlx::Result<Option<bool>> =
        sqlx::query_scalar(IS_RENAMED).fetch_one(&mut connection).await;
    // The statement must be gone before the pooler gives the server connection to another client.
    connection.clear_cached_statements().await.ok()?;
    connection.execute("ROLLBACK").await.ok()?;
    connection.close().await.ok();
    is_renamed.ok()?
}
