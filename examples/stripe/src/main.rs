//! A billing service: Stripe's events, on PostgreSQL. See the README.

mod app;
mod handlers;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post_service};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tower_webhook::store::PostgresStore;
use tower_webhook::{Inbox, Provider, Secrets, WebhookLayer};

use crate::app::{App, setting};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt::init();
    let app = App::from_env()?;
    let secrets = Secrets::from_env(Provider::stripe(), "STRIPE_WEBHOOK_SECRET")?;
    let store = PostgresStore::connect(&setting("DATABASE_URL")?).await?;
    create_tables(store.pool()).await?;

    let inbox = Inbox::new("stripe", store).one_at_a_time(handlers::subscription_id);
    let handlers = inbox
        .handlers(app.clone())
        .on("invoice.paid", handlers::invoice_paid)
        .on("invoice.payment_failed", handlers::payment_failed)
        .on("customer.subscription.*", handlers::sync_subscription)
        .on_follow_up("mail", handlers::send_mail);
    let layer = WebhookLayer::new(secrets).endpoint("stripe").event_types(handlers.event_types());
    let worker = handlers.worker().on_dead(move |event| app.clone().alert(event));

    let router = Router::new()
        .route("/webhooks/stripe", post_service(inbox.clone()).route_layer(layer))
        .route("/ready", get(ready))
        .route("/workers", get(workers))
        .with_state(inbox.clone());
    let shutdown = on_signal()?;
    let address = setting("ADDRESS").unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("Listening on http://{}", listener.local_addr()?);

    let worker = tokio::spawn(worker.run(shutdown.clone().cancelled_owned()));
    axum::serve(listener, router).with_graceful_shutdown(shutdown.cancelled_owned()).await?;
    inbox.finished().await;
    Ok(worker.await?)
}

/// The lock lets replicas start together. A real service would use its migration tool.
async fn create_tables(pool: &sqlx::PgPool) -> Result<()> {
    let sql = concat!("SELECT pg_advisory_xact_lock(1);", include_str!("schema.sql"));
    sqlx::raw_sql(sql).execute(pool).await?;
    Ok(())
}

/// Cancelled by SIGTERM or Ctrl-C.
fn on_signal() -> Result<CancellationToken> {
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move { signal.recv().await.inspect(|()| shutdown.cancel()) });
    }
    Ok(shutdown)
}

async fn ready(State(inbox): State<Inbox<PostgresStore>>) -> StatusCode {
    inbox.check_ready().await.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK)
}

async fn workers(State(inbox): State<Inbox<PostgresStore>>) -> StatusCode {
    match inbox.is_stalled(Duration::from_secs(300)).await {
        Ok(false) => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
