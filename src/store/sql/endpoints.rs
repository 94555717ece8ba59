//! The statements for endpoints and their workers, on both databases.

use std::time::Duration;

use serde_json::{Value, json};

use super::Sql;
use super::rows::Columns;
use super::work::CLAIMABLE;
use crate::inbox::store::{Endpoint, EndpointUpdate, Retention, Rules, WorkerRecord};
use crate::store::{StoreError, from_unix, millis, to_unix};

pub(crate) async fn endpoint(database: &impl Sql, name: &str) -> Result<Endpoint, StoreError> {
    let due = [
        "status = 'received' ORDER BY number".to_owned(),
        "status = 'processing' ORDER BY due_at + 0".to_owned(),
        "queue = 'delayed' ORDER BY due_at".to_owned(),
        format!("queue = 'ready' AND {CLAIMABLE} ORDER BY lane, due_at"),
    ];
    let due = due.map(|first| {
        format!("(SELECT due_at FROM webhook_inbox_states WHERE endpoint = $1 AND {first} LIMIT 1)")
    });
    let sql = format!(
        "SELECT body_retention, key_retention, coalesce(has_rules, FALSE), progress_at, {},
            paused_at, receiver_rules, worker_rules
        FROM (SELECT 1) one LEFT JOIN webhook_endpoints ON endpoint = $1",
        due.join(", ")
    );
    let row = database.read_for_work(sql, &[name]).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
    let retention = Retention { bodies: row.duration(0)?, keys: row.duration(1)? };
    let due: Vec<Option<i64>> =
        (4..8).map(|index| row.maybe_int(index)).collect::<Result<_, _>>()?;
    Ok(Endpoint {
        retention: row.maybe_int(0)?.map(|_| retention),
        has_rules: row.flag(2)?,
        receiver_rules: Rules(row.int(9)?),
        worker_rules: Rules(row.int(10)?),
        progress_at: row.maybe_int(3)?.map(from_unix),
        is_paused: row.maybe_int(8)?.is_some(),
        due_since: due.into_iter().flatten().min().map(from_unix),
    })
}

pub(crate) async fn update_endpoint<D: Sql>(
    database: &D,
    name: &str,
    update: EndpointUpdate,
) -> Result<(), StoreError> {
    // Each column has a value for a new row, and an expression for an existing row `p`.
    let set = |column: &'static str, value: &str| (column, value.to_owned(), value.to_owned());
    let add_bits = |column: &'static str, Rules(bits)| {
        (column, bits.to_string(), format!("p.{column} | {bits}"))
    };
    let extend = |column: &'static str, period: Duration| {
        let new = millis(period);
        (
            column,
            new.to_string(),
            format!("CASE WHEN p.{column} > {new} THEN p.{column} ELSE {new} END"),
        )
    };
    let columns: Vec<(&str, String, String)> = match update {
        EndpointUpdate::ExtendRetention(Retention { bodies, keys }) => {
            vec![extend("body_retention", bodies), extend("key_retention", keys)]
        }
        EndpointUpdate::ConfirmRetention => {
            let sql = "UPDATE webhook_workers SET retention_since = 0 WHERE endpoint = $1";
            return database.write_for_work(sql.to_owned(), &[name]).await.map(drop);
        }
        EndpointUpdate::AddRules { receiver, worker } => {
            let has_rules = (receiver | worker).intersects(Rules::IN_CODE);
            vec![
                add_bits("receiver_rules", receiver),
                add_bits("worker_rules", worker),
                ("has_rules", has_rules.to_string(), format!("p.has_rules OR {has_rules}")),
            ]
        }
        EndpointUpdate::Progress => vec![set("progress_at", D::NOW)],
        EndpointUpdate::Pause => {
            vec![("paused_at", D::NOW.to_owned(), format!("coalesce(p.paused_at, {})", D::NOW))]
        }
        EndpointUpdate::Resume => vec![set("paused_at", "NULL"), set("progress_at", D::NOW)],
        EndpointUpdate::Probe => vec![set("probed_at", D::NOW)],
    };
    let (names, values, assignments): (Vec<&str>, Vec<String>, Vec<String>) = columns
        .into_iter()
        .map(|(column, value, updated)| (column, value, format!("{column} = {updated}")))
        .collect();
    let sql = format!(
        "INSERT INTO webhook_endpoints AS p (endpoint, {}) VALUES ($1, {})
        ON CONFLICT (endpoint) DO UPDATE SET {}",
        names.join(", "),
        values.join(", "),
        assignments.join(", "),
    );
    database.write_for_work(sql, &[name]).await.map(drop)
}

pub(crate) async fn renew_worker<D: Sql>(
    database: &D,
    endpoint: &str,
    record: &WorkerRecord,
) -> Result<(), StoreError> {
    let WorkerRecord { id, patterns, follow_ups, retention_since, .. } = record;
    let handlers = json!({ "patterns": patterns, "follow_ups": follow_ups });
    let [bodies, keys] = record
        .get_retention_settings()
        .map(|period| period.map_or("NULL".to_owned(), |period| millis(period).to_string()));
    let sql = format!(
        "INSERT INTO webhook_workers
            (endpoint, id, handlers, body_retention, key_retention, retention_since, renewed_at)
        VALUES ($1, {id}, $2, {bodies}, {keys}, {}, {})
        ON CONFLICT (endpoint, id) DO UPDATE SET renewed_at = excluded.renewed_at",
        to_unix(*retention_since),
        D::NOW,
    );
    database.write_for_lease(sql, &[endpoint, &handlers.to_string()]).await.map(drop)
}

pub(crate) async fn list_workers<D: Sql>(
    database: &D,
    endpoint: &str,
) -> Result<Vec<WorkerRecord>, StoreError> {
    let sql = "SELECT id, handlers, body_retention, key_retention, retention_since, renewed_at
        FROM webhook_workers WHERE endpoint = $1";
    let read_record = |row: &D::Row| {
        let mut handlers: Value = serde_json::from_str(&row.text(1)?).map_err(StoreError::new)?;
        let mut take_names = |member: &str| {
            let names = handlers.get_mut(member).map(Value::take).unwrap_or_default();
            serde_json::from_value::<Vec<String>>(names).map_err(StoreError::new)
        };
        let read_period =
            |index: usize| row.maybe_int(index)?.map(|_| row.duration(index)).transpose();
        Ok(WorkerRecord {
            id: row.int(0)?,
            patterns: take_names("patterns")?,
            follow_ups: take_names("follow_ups")?,
            body_retention: read_period(2)?,
            key_retention: read_period(3)?,
            retention_since: from_unix(row.int(4)?),
            renewed_at: from_unix(row.int(5)?),
        })
    };
    database.read_for_work(sql.to_owned(), &[endpoint]).await?.iter().map(read_record).collect()
}
