//! What each event means for the business.

use anyhow::Result;
use serde::Deserialize;
use tower_webhook::VerifiedWebhook;
use tower_webhook::inbox::Attempt;
use tower_webhook::store::PostgresStore;

use crate::app::{App, Mail};

#[derive(Deserialize)]
pub struct Event<Object> {
    data: Data<Object>,
}

#[derive(Deserialize)]
struct Data<Object> {
    object: Object,
}

#[derive(Deserialize)]
pub struct Invoice {
    id: String,
    customer: String,
    customer_email: Option<String>,
    amount_paid: i64,
}

#[derive(Deserialize)]
pub struct Subscription {
    id: String,
}

/// The booking and the receipt are stored in one commit. The mail is sent afterwards.
pub async fn invoice_paid(
    event: VerifiedWebhook<Event<Invoice>>,
    mut attempt: Attempt<PostgresStore>,
    _: App,
) -> Result<&'static str> {
    let invoice = &event.data.object;
    sqlx::query("INSERT INTO payments VALUES ($1, $2, $3)")
        .bind(&invoice.id)
        .bind(&invoice.customer)
        .bind(invoice.amount_paid)
        .execute(attempt.transaction().await?)
        .await?;
    if let Some(to) = invoice.customer_email.clone() {
        attempt
            .follow_up("mail", &Mail { to, subject: format!("Your receipt for {}", invoice.id) })?;
    }
    Ok("booked")
}

pub async fn payment_failed(
    event: VerifiedWebhook<Event<Invoice>>,
    attempt: Attempt<PostgresStore>,
    _: App,
) -> Result<&'static str> {
    let invoice = &event.data.object;
    let Some(to) = invoice.customer_email.clone() else { return Ok("no address") };
    attempt
        .follow_up("mail", &Mail { to, subject: format!("We could not collect {}", invoice.id) })?;
    Ok("reminded")
}

/// Events arrive in any order, so this takes one as a hint and asks Stripe for the current state.
/// [`subscription_id`] keeps two of them from racing between the fetch and the write.
pub async fn sync_subscription(
    event: VerifiedWebhook<Event<Subscription>>,
    mut attempt: Attempt<PostgresStore>,
    app: App,
) -> Result<String> {
    let id = &event.data.object.id;
    let status = app.subscription_status(id).await?;
    sqlx::query(
        "INSERT INTO subscriptions VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET status = $2",
    )
    .bind(id)
    .bind(&status)
    .execute(attempt.transaction().await?)
    .await?;
    Ok(status)
}

pub fn subscription_id(event: &VerifiedWebhook) -> Option<String> {
    event.event_type().filter(|name| name.starts_with("customer.subscription."))?;
    Some(event.parse::<Event<Subscription>>().ok()?.event.data.object.id)
}

pub async fn send_mail(mail: Mail, attempt: Attempt<PostgresStore>, app: App) -> Result<()> {
    app.send_mail(&mail, &attempt.idempotency_key()).await
}
