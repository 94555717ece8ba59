//! Receives payment webhooks into a durable inbox, and updates orders in the background.
//!
//! cargo run --example payments
//!
//! It reads `PORT`, `WEBHOOK_SECRETS`, `DATABASE_URL`, `RETENTION_SECONDS` and `RUST_LOG`, and
//! needs none of them.

mod events;
mod orders;
mod process;
mod tour;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post_service};
use axum::{Json, Router};
use sqlx::{Database, Pool};
use tower::BoxError;
use tower_webhook::dashboard::{self, Access};
use tower_webhook::inbox::InboxStore;
use tower_webhook::store::{PostgresStore, SqliteStore};
use tower_webhook::{Inbox, Provider, Secrets, WebhookLayer};

use crate::orders::{Order, Orders};

#[tokio::main]
async fn main() -> ExitCode {
    process::init_logging();
    let Err(error) = start().await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn start() -> Result<(), BoxError> {
    let url = match env::var("DATABASE_URL") {
        Ok(url) => url.trim().to_owned(),
        Err(_) => {
            std::fs::create_dir_all("target").map(|()| "sqlite://target/payments.db".into())?
        }
    };
    if url.starts_with("postgres") {
        let store = PostgresStore::connect(&url).await?;
        serve(store.pool().clone(), store).await
    } else if url.starts_with("sqlite:") {
        let store = SqliteStore::connect(&url).await?;
        serve(store.pool().clone(), store).await
    } else {
        Err("DATABASE_URL must be sqlite://PATH or postgres://…".into())
    }
}

async fn serve<Db, S>(pool: Pool<Db>, store: S) -> Result<(), BoxError>
where
    Db: Database<Connection: Orders>,
    S: InboxStore<Connection: Orders>,
{
    let made_up = env::var_os("WEBHOOK_SECRETS").is_none().then(Secrets::generate).transpose()?;
    let secrets = match &made_up {
        Some(secret) => Secrets::new(Provider::standard(), [secret])?,
        None => Secrets::from_env(Provider::standard(), "WEBHOOK_SECRETS")?,
    };
    pool.acquire().await?.create_table().await?;

    let inbox = Inbox::new("payments", store.clone());
    let layer = WebhookLayer::new(secrets.clone()).endpoint("payments").body_limit(256 * 1024);
    let token = Secrets::generate()?.replace("whsec_", "").replace(['+', '/', '='], "");
    let app = Router::new()
        .route("/webhooks/payments", post_service(inbox.clone()).route_layer(layer))
        .route("/orders/{id}", get(show_order))
        .nest_service("/dashboard", dashboard::router(store.clone(), Access::token(&token)?))
        .with_state(pool);

    let shutdown = process::on_signal()?;
    let mut worker = events::worker(&inbox);
    if let Ok(seconds) = env::var("RETENTION_SECONDS") {
        let seconds = seconds.trim().parse().map_err(|_| "RETENTION_SECONDS must be a number")?;
        worker = worker.retention(Duration::from_secs(seconds));
    }
    let worker = tokio::spawn(worker.run(shutdown.clone().cancelled_owned()));
    let (origin, server) = process::listen(app, shutdown).await?;
    // One write, and no panic if the reader leaves after the first line.
    let links = format!(
        "Webhook receiver: {origin}/webhooks/payments\nDashboard: {origin}/dashboard?token={token}\n"
    );
    io::stdout().write_all(links.as_bytes()).ok();
    if let Some(secret) = made_up {
        println!("WEBHOOK_SECRETS is not set, so this run uses {secret}");
        if let Err(error) = tour::run(&origin, &secrets, &store).await {
            eprintln!("the sample deliveries failed: {error}");
        }
    }

    server.await?;
    inbox.finished().await;
    Ok(worker.await?)
}

async fn show_order<Db: Database<Connection: Orders>>(
    State(pool): State<Pool<Db>>,
    Path(id): Path<String>,
) -> Result<Json<Order>, StatusCode> {
    // In a transaction, so that it also works through an older PgBouncer.
    match async { pool.begin().await?.find(&id).await }.await {
        Ok(order) => order.map(Json).ok_or(StatusCode::NOT_FOUND),
        Err(error) => {
            tracing::error!(%error, "could not read an order");
            Err(StatusCode::SERVICE_UNAVAILABLE)
        }
    }
}
