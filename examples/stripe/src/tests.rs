use serde_json::{Value, json};
use tower_webhook::inbox::Status;
use tower_webhook::store::PostgresStore;
use tower_webhook::testing::{event, run_handler};

use crate::app::{App, setting};
use crate::handlers::{invoice_paid, sync_subscription};

/// A store, and an app whose other systems all answer every GET with `answer`.
async fn setup(answer: Value) -> (PostgresStore, App) {
    let store = PostgresStore::connect(&setting("TEST_POSTGRES_URL").unwrap()).await.unwrap();
    crate::create_tables(store.pool()).await.unwrap();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let stand_in = axum::Router::new().fallback(async move || axum::Json(answer.clone()));
    tokio::spawn(axum::serve(listener, stand_in).into_future());
    (store, App::new(|_| Ok(url.clone())).unwrap())
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_paid_invoice_is_booked_and_gets_a_receipt() {
    let (store, app) = setup(Value::Null).await;
    let invoice = json!({ "id": "in_1", "customer": "cus_1", "customer_email": "ada@example.com", "amount_paid": 1200 });

    let ran =
        run_handler(&store, app, invoice_paid, event(json!({ "data": { "object": invoice } })))
            .await;

    assert_eq!((ran.status, ran.note.as_deref()), (Status::Processed, Some("booked")));
    assert_eq!(ran.follow_ups[0].payload["to"], "ada@example.com");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_invoice_with_no_amount_is_dead_and_gets_no_receipt() {
    let (store, app) = setup(Value::Null).await;
    let invoice = json!({ "id": "in_2", "customer": "cus_1", "customer_email": "ada@example.com" });

    let ran =
        run_handler(&store, app, invoice_paid, event(json!({ "data": { "object": invoice } })))
            .await;

    assert_eq!((ran.status, ran.follow_ups.len()), (Status::Dead, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_subscription_gets_its_current_status_and_not_the_events() {
    let (store, app) = setup(json!({ "status": "canceled" })).await;
    let stale = json!({ "data": { "object": { "id": "sub_1", "status": "active" } } });

    let ran = run_handler(&store, app, sync_subscription, event(stale)).await;

    assert_eq!(ran.note.as_deref(), Some("canceled"));
}
