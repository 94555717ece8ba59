//! The other systems that the handlers call.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Client, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tower_webhook::inbox::{DeadEvent, Permanent, RetryAfter};

#[derive(Clone)]
pub struct App {
    http: Client,
    stripe_url: String,
    stripe_key: String,
    mail_url: String,
    alert_url: String,
}

#[derive(Serialize, Deserialize)]
pub struct Mail {
    pub to: String,
    pub subject: String,
}

pub fn setting(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set"))
}

impl App {
    pub fn from_env() -> Result<Self> {
        Self::new(setting)
    }

    pub fn new(setting: impl Fn(&str) -> Result<String>) -> Result<Self> {
        Ok(Self {
            http: Client::builder().timeout(Duration::from_secs(20)).build()?,
            stripe_url: setting("STRIPE_API_URL").unwrap_or("https://api.stripe.com".into()),
            stripe_key: setting("STRIPE_API_KEY")?,
            mail_url: setting("MAIL_URL")?,
            alert_url: setting("ALERT_URL")?,
        })
    }

    pub async fn subscription_status(&self, id: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Subscription {
            status: String,
        }
        let request = self.http.get(format!("{}/v1/subscriptions/{id}", self.stripe_url));
        let response = checked(request.bearer_auth(&self.stripe_key).send().await?);
        Ok(response
            .context("could not fetch the subscription")?
            .json::<Subscription>()
            .await?
            .status)
    }

    /// The key lets the mail service drop a repeat, should we crash after the call.
    pub async fn send_mail(&self, mail: &Mail, idempotency_key: &str) -> Result<()> {
        let request = self.http.post(&self.mail_url).header("idempotency-key", idempotency_key);
        checked(request.json(mail).send().await?).map(drop).context("could not send the mail")
    }

    pub async fn alert(self, event: DeadEvent) {
        let message = json!({ "text": format!("Event {} is dead: {}", event.id, event.error) });
        let sent = self.http.post(&self.alert_url).json(&message).send().await;
        if let Err(error) = sent.and_then(Response::error_for_status) {
            tracing::error!(error = %error.without_url(), "could not send the alert");
        }
    }
}

/// Tells the worker which failures are worth a retry, and when.
fn checked(response: Response) -> Result<Response> {
    match response.status() {
        StatusCode::NOT_FOUND => Err(Permanent::new("it does not exist"))?,
        StatusCode::TOO_MANY_REQUESTS => {
            Err(RetryAfter::new(Duration::from_secs(2), "rate limited"))?
        }
        _ => Ok(response.error_for_status().map_err(reqwest::Error::without_url)?),
    }
}
