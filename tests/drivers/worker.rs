//! Books each event with the driver that its first argument names, for the test to kill.

use std::time::Duration;

use anyhow::Result;
use diesel::sql_types::Text;
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, Statement, TransactionTrait};
use tower_webhook::inbox::Attempt;
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, VerifiedWebhook};

const BOOK: &str = "INSERT INTO bookings VALUES ($1)";

#[derive(Clone)]
struct App {
    driver: String,
    url: String,
    sea_orm: DatabaseConnection,
}

async fn book(event: VerifiedWebhook, mut attempt: Attempt<PostgresStore>, app: App) -> Result<()> {
    let id = event.id();
    attempt.follow_up("receipt", &id)?;
    match app.driver.as_str() {
        "sea-orm" => {
            let transaction = app.sea_orm.begin().await?;
            let book = Statement::from_sql_and_values(DbBackend::Postgres, BOOK, [id.into()]);
            transaction.execute_raw(book).await?;
            transaction.execute_unprepared(&attempt.completion_sql()).await?;
            transaction.commit().await?;
        }
        "diesel-async" => {
            let (mut connection, completion) =
                (AsyncPgConnection::establish(&app.url).await?, attempt.completion_sql());
            let work = async |connection: &mut AsyncPgConnection| {
                diesel::sql_query(BOOK).bind::<Text, _>(id).execute(connection).await?;
                connection.batch_execute(&completion).await
            };
            connection.transaction(work).await?;
        }
        "tokio-postgres" => {
            let (mut client, connection) =
                tokio_postgres::connect(&app.url, tokio_postgres::NoTls).await?;
            tokio::spawn(connection);
            let transaction = client.transaction().await?;
            transaction.execute(BOOK, &[&id]).await?;
            transaction.batch_execute(&attempt.completion_sql()).await?;
            transaction.commit().await?;
        }
        _ => _ = sqlx::query(BOOK).bind(id).execute(attempt.transaction().await?).await?,
    }
    // This widens the window between the commit and the worker's record of it.
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(())
}

async fn receipt(id: String, mut attempt: Attempt<PostgresStore>, _: App) -> Result<()> {
    let record = sqlx::query("INSERT INTO receipts VALUES ($1)").bind(id);
    record.execute(attempt.transaction().await?).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (driver, url) =
        (std::env::args().nth(1).unwrap_or_default(), std::env::var("DATABASE_URL")?);
    let inbox = Inbox::new("test", PostgresStore::connect(&url).await?);
    let app = App { sea_orm: sea_orm::Database::connect(&url).await?, driver, url };
    let worker = inbox.handlers(app).on("paid", book).on_follow_up("receipt", receipt).worker();
    let worker = worker.concurrency(8).lease(Duration::from_secs(3));
    worker.poll_interval(Duration::from_millis(50)).run(std::future::pending()).await;
    Ok(())
}
