//! A deploy hook: only a push to one branch of one repository gets through.
//!
//! GITHUB_WEBHOOK_SECRET=… REPOSITORY=octo/site BRANCH=main cargo run --example github
//!
//! GitHub waits 10 s and never retries, so the event goes into an inbox and the deploy runs later.

use std::env;

use axum::{Router, routing::post_service};
use serde::Deserialize;
use tower_webhook::inbox::{Attempt, Failure};
use tower_webhook::store::SqliteStore;
use tower_webhook::{Inbox, Provider, Secrets, VerifiedWebhook, WebhookLayer};

#[derive(Deserialize)]
struct Push {
    r#ref: String,
    after: String,
    #[serde(default)]
    deleted: bool,
    repository: Repository,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
}

#[derive(Clone)]
struct Site {
    repository: String,
    branch: String,
}

/// Decides by the body, since GitHub does not sign the header that names the event.
async fn on_push(
    push: VerifiedWebhook<Push>,
    _: Attempt<SqliteStore>,
    site: Site,
) -> Result<&'static str, Failure> {
    if !push.repository.full_name.eq_ignore_ascii_case(&site.repository) {
        return Ok("other repository");
    }
    if push.deleted || push.r#ref.strip_prefix("refs/heads/") != Some(&site.branch) {
        return Ok("other branch");
    }
    // A deploy blocks for long, so it gets a thread that serves no requests.
    tokio::task::spawn_blocking(move || deploy(&site, &push.after)).await?;
    Ok("deployed")
}

/// Pushes can arrive out of order, and a captured one can be sent again, so a real deploy should
/// fetch the branch's head rather than trust `commit`.
fn deploy(site: &Site, commit: &str) {
    println!("deploying {} after a push of {commit:?}", site.repository);
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let secrets = Secrets::from_env(Provider::github(), "GITHUB_WEBHOOK_SECRET")?;
    let repository = env::var("REPOSITORY").map_err(|_| "set REPOSITORY, as in octo/site")?;
    let branch = env::var("BRANCH").unwrap_or("main".into());
    let database = env::var("DATABASE_URL").unwrap_or("sqlite://target/github.db".into());

    let inbox = Inbox::new("deploys", SqliteStore::connect(&database).await?);
    let handlers = inbox.handlers(Site { repository, branch }).on("push", on_push);
    let layer = WebhookLayer::new(secrets).event_types(handlers.event_types());
    tokio::spawn(handlers.worker().concurrency(1).run(std::future::pending()));

    let app = Router::new().route("/webhooks/github", post_service(inbox).route_layer(layer));
    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("Webhook receiver: http://{}/webhooks/github", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
