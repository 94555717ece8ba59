//! A handler for SQLite that books its event, and then misbehaves as the event's type says.

use std::time::Duration;

use sqlx::Executor;
use tower_webhook::VerifiedWebhook;
use tower_webhook::inbox::{Attempt, Failure, Status};
use tower_webhook::store::SqliteStore;

pub const TABLES: &str =
    "CREATE TABLE bookings (id TEXT); CREATE TABLE parents (id INTEGER PRIMARY KEY);
    CREATE TABLE children (parent INTEGER REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";

/// What a handler does after its booking, and where its event must end.
pub const FAULTS: [(&str, Status); 9] = [
    ("fails", Status::Failed),
    ("panics", Status::Failed),
    ("hangs", Status::Failed),
    ("writes for ever", Status::Failed),
    ("breaks a deferred constraint", Status::Failed),
    ("makes SQLite roll back", Status::Failed),
    ("rolls back", Status::Dead),
    ("commits", Status::Dead),
    ("leaks its transaction", Status::Failed),
];

pub async fn book(
    event: VerifiedWebhook,
    mut attempt: Attempt<SqliteStore>,
) -> Result<(), Failure> {
    let transaction = attempt.transaction().await?;
    sqlx::query("INSERT INTO bookings VALUES ($1)")
        .bind(event.id())
        .execute(&mut *transaction)
        .await?;
    let sql = match event.event_type().unwrap_or_default() {
        "fails" => Err("on purpose")?,
        "panics" => panic!("on purpose"),
        "hangs" => std::future::pending().await,
        "writes for ever" => {
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)
            INSERT INTO parents SELECT i FROM n WHERE i < 0"
        }
        "breaks a deferred constraint" => "INSERT INTO children VALUES (1)",
        "makes SQLite roll back" => "INSERT OR ROLLBACK INTO webhook_schema VALUES (1)",
        "rolls back" => "ROLLBACK",
        "commits" => "COMMIT",
        "leaks its transaction" => {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(50)).await;
                drop(attempt);
            });
            return Ok(());
        }
        _ => return Ok(attempt.follow_up("receipt", &event.id())?),
    };
    Ok(transaction.execute(sql).await.map(drop)?)
}

/// Types of events in random order: `good` sound ones, and 8 for each fault that takes no time.
pub fn mixture(good: usize, random: &mut fastrand::Rng) -> Vec<&'static str> {
    let quick = FAULTS.iter().filter(|(name, _)| !["hangs", "writes for ever"].contains(name));
    let mut types: Vec<&str> = quick.flat_map(|(name, _)| [*name; 8]).collect();
    types.extend(std::iter::repeat_n("good", good));
    random.shuffle(&mut types);
    types
}
