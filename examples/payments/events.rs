//! What each event means for an order.

use serde::Deserialize;
use tower_webhook::inbox::{Attempt, Failure, InboxStore, Worker};
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::orders::Orders;

#[derive(Deserialize)]
struct Event<Data> {
    data: Data,
}

#[derive(Deserialize)]
struct StatusChanged {
    id: String,
    status: String,
    version: i64,
}

#[derive(Deserialize)]
struct PaymentCaptured {
    order_id: String,
    amount: i64,
}

/// Writes go through the attempt's transaction, so they commit with the event, exactly once.
pub(crate) fn worker<S: InboxStore<Connection: Orders>>(inbox: &Inbox<S>) -> Worker<S> {
    inbox
        .handlers(())
        .on("order.status_changed", status_changed)
        .on("payment.captured", payment_captured)
        .on("*", async |_: VerifiedWebhook, _, ()| Ok::<_, Failure>("ignored"))
        .worker()
}

async fn status_changed(
    event: VerifiedWebhook<Event<StatusChanged>>,
    mut attempt: Attempt<impl InboxStore<Connection: Orders>>,
    (): (),
) -> Result<&'static str, Failure> {
    let (change, orders) = (&event.data, attempt.transaction().await?);
    let is_newer = orders.set_status(&change.id, &change.status, change.version).await?;
    Ok(if is_newer { "applied" } else { "stale" })
}

async fn payment_captured(
    event: VerifiedWebhook<Event<PaymentCaptured>>,
    mut attempt: Attempt<impl InboxStore<Connection: Orders>>,
    (): (),
) -> Result<&'static str, Failure> {
    attempt.transaction().await?.capture(&event.data.order_id, event.data.amount).await?;
    Ok("applied")
}
