//! Receive webhooks with tower and axum.
//!
//! A [`WebhookLayer`] checks each request's signature before your handler sees it. There are
//! presets for 64 [`Provider`]s. You can use the layer alone, or put one of two things behind it:
//!
//! ```text
//! request ─► WebhookLayer ─┬─► handler                              verify only
//!                          ├─► DedupLayer ─► handler                drop repeats
//!                          └─► Inbox ─► store ─► worker ─► handler  store, answer, work later
//! ```
//!
//! This page shows all three. The [`manual`] covers each task in full, starting with a tutorial
//! that goes [from Stripe to PostgreSQL](manual::stripe).
//!
//! # Verify the signature
//!
//! Name the provider, load its secret, and attach the layer to a route. Your handler takes a
//! [`VerifiedWebhook`], which can also parse the body into a type of yours.
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower::ServiceExt;
//! use tower_webhook::{Provider, Secrets, VerifiedWebhook, WebhookLayer, testing::Signer};
//!
//! #[derive(serde::Deserialize)]
//! struct Payment { amount: u64 }
//!
//! async fn on_payment(payment: VerifiedWebhook<Payment>) {
//!     println!("{:?} is for {}", payment.id(), payment.amount);
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // In production: Secrets::from_env(Provider::stripe(), "STRIPE_WEBHOOK_SECRET")?
//! let secrets = Secrets::new(Provider::stripe(), [Secrets::generate()?])?;
//! let layer = WebhookLayer::new(secrets.clone());
//! let app: Router = Router::new().route("/stripe", post(on_payment).route_layer(layer));
//!
//! // `Signer` plays the provider. A request that it has signed reaches the handler.
//! let request = Signer::new(&secrets).sign("/stripe", r#"{"id":"evt_1","amount":1200}"#)?;
//! assert_eq!(app.clone().oneshot(request.clone()).await?.status(), 200);
//!
//! // A request whose body was changed does not.
//! let forged = request.map(|_| r#"{"id":"evt_1","amount":9999}"#.to_owned());
//! assert_eq!(app.oneshot(forged).await?.status(), 400);
//! # Ok(()) }
//! ```
//!
//! Every refusal is a [`Rejection`], and is logged through `tracing` with its cause.
//!
//! # Drop repeated deliveries
//!
//! Providers send some events more than once. A [`DedupLayer`] remembers the events that your
//! handler has answered with 2xx, and answers their repeats itself.
//!
//! ```
//! use axum::{Router, http::StatusCode, routing::post};
//! use tower_webhook::{DedupLayer, WebhookLayer, store::MemoryStore};
//! # use tower::ServiceExt;
//! # use tower_webhook::{Provider, Secrets, testing::Signer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let secrets = Secrets::new(Provider::stripe(), [Secrets::generate()?])?;
//! // To remember events across restarts and replicas, use a Redis, SQLite or PostgreSQL store.
//! let layers = (WebhookLayer::new(secrets.clone()), DedupLayer::new("stripe", MemoryStore::new()));
//! let handler = post(|| async { StatusCode::CREATED });
//! let app: Router = Router::new().route("/stripe", handler.route_layer(layers));
//!
//! let request = Signer::new(&secrets).sign("/stripe", r#"{"id":"evt_1"}"#)?;
//! assert_eq!(app.clone().oneshot(request.clone()).await?.status(), 201); // from the handler
//! assert_eq!(app.oneshot(request).await?.status(), 200); // from the dedup layer
//! # Ok(()) }
//! ```
//!
//! # Store events, and work on them later
//!
//! An [`Inbox`] commits each event to your database before it answers 200. A
//! [`Worker`](inbox::Worker) then runs your handler, and retries it if it fails. Writes in the
//! attempt's [transaction](inbox::Attempt::transaction) happen exactly once, even if the process
//! crashes. Use the inbox if your events move money.
//!
//! This example needs the feature `sqlite`, and `sqlx` 0.9 for your own queries.
//!
//! ```
//! # #[cfg(not(feature = "sqlite"))] fn main() {}
//! # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use axum::{Router, routing::post_service};
//! use tower_webhook::inbox::{Attempt, Failure};
//! use tower_webhook::{Inbox, VerifiedWebhook, WebhookLayer, store::SqliteStore};
//! # use tower::ServiceExt;
//! # use tower_webhook::inbox::{InboxQuery, Status};
//! # use tower_webhook::{Provider, Secrets, testing::Signer};
//! # #[derive(serde::Deserialize)]
//! # struct Payment { amount: i64 }
//!
//! async fn book(payment: VerifiedWebhook<Payment>, mut attempt: Attempt<SqliteStore>) -> Result<(), Failure> {
//!     let insert = sqlx::query("INSERT INTO payments VALUES ($1)").bind(payment.amount);
//!     insert.execute(attempt.transaction().await?).await?;
//!     Ok(())
//! }
//!
//! # let secrets = Secrets::new(Provider::stripe(), [Secrets::generate()?])?;
//! # let folder = tempfile::tempdir()?;
//! # let url = format!("sqlite://{}/app.db", folder.path().display());
//! let store = SqliteStore::connect(&url).await?; // such as "sqlite://app.db"
//! sqlx::query("CREATE TABLE payments (amount INTEGER)").execute(store.pool()).await?;
//!
//! let inbox = Inbox::new("stripe", store.clone());
//! let route = post_service(inbox.clone()).route_layer(WebhookLayer::new(secrets.clone()));
//! let app: Router = Router::new().route("/stripe", route);
//! tokio::spawn(inbox.worker(book).run(async { tokio::signal::ctrl_c().await.ok(); }));
//!
//! // The provider delivers one event twice, and the worker books it once.
//! let request = Signer::new(&secrets).sign("/stripe", r#"{"id":"evt_1","amount":1200}"#)?;
//! assert_eq!(app.clone().oneshot(request.clone()).await?.status(), 200);
//! assert_eq!(app.oneshot(request).await?.status(), 200);
//! # let done = async { while store.stats().await.unwrap()[0].count(Status::Processed) == 0 {} };
//! # tokio::time::timeout(std::time::Duration::from_secs(30), done).await?;
//! let total: i64 = sqlx::query_scalar("SELECT sum(amount) FROM payments").fetch_one(store.pool()).await?;
//! assert_eq!(total, 1200); // once the worker has run
//! # Ok(()) }
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` (default) | [`VerifiedWebhook`] as an extractor |
//! | `sqlite`, `postgres`, `redis` | the [stores](store) |
//! | `public-key` | Ed25519, ECDSA, RSA and X.509, for Apple, Discord, SendGrid, Wise and `whpk_` keys |
//! | `fetch` | fetching of published keys, for PayPal, Google Pub/Sub, Amazon SNS, Plaid and any JWKS |
//! | `metrics` | counters, gauges and histograms through the `metrics` crate |
//! | `dashboard` | web pages for operating the inbox |
//! | `cli` | the `tower-webhook` command |
//! | `conformance` | test suites for a store that you write yourself |
// The command has dependencies of its own, and tests have theirs.
#![cfg_attr(not(any(test, feature = "cli")), warn(unused_crate_dependencies))]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "dashboard")]
pub mod dashboard;
pub mod dedup;
mod error;
#[cfg(feature = "axum")]
mod extract;
pub mod inbox;
pub mod layer;
// Its snippets need these features, which the repository's tests always have.
#[cfg(any(
    all(doc, not(doctest)),
    all(doctest, feature = "cli", feature = "dashboard", feature = "redis")
))]
pub mod manual;
mod payload;
pub mod provider;
mod runtime;
pub mod secrets;
pub mod store;
pub mod testing;
mod text;
#[cfg(feature = "dashboard")]
mod times;
mod verdict;
pub mod verify;

pub use self::dedup::DedupLayer;
pub use self::inbox::Inbox;
pub use self::layer::{Rejection, WebhookLayer};
pub use self::provider::Provider;
pub use self::secrets::Secrets;
pub use self::verify::VerifiedWebhook;
