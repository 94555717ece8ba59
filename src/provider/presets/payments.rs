//! Payments, billing and shops.

use std::sync::OnceLock;

use http::StatusCode;

use super::{empty_events, header, holds_any, joined, json, preset};
use crate::payload::{FORM, JSON};
use crate::provider::Encoding::{Base64, Hex};
use crate::provider::TimeFormat::{Milliseconds, Seconds};
use crate::provider::{Answer, Hash, Provider, Source};

impl Provider {
    /// Airwallex. Signs the time and the body, but sets no tolerance.
    pub fn airwallex() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "airwallex", |p| {
            p.signature(header("x-signature"), Hex)
                .timestamp(header("x-timestamp"), Milliseconds)
                .no_tolerance()
                .signs("{timestamp}{body}")
                .id(json("/id"))
                .event_type(json("/name"))
                .generated_secrets()
        })
    }

    /// Chargebee. The secret is the `user:password` of HTTP Basic, and **nothing is signed**.
    pub fn chargebee() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "chargebee", |p| {
            p.basic_credentials().id(json("/id")).event_type(json("/event_type")).refuse_with_401()
        })
    }

    /// Checkout.com, with a signature key. Signs the body, but no time.
    pub fn checkout() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "checkout", |p| {
            p.signature(header("cko-signature"), Hex).id(json("/id")).event_type(json("/type"))
        })
    }

    /// Coinbase Commerce. Signs the body, but no time.
    pub fn coinbasecommerce() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "coinbasecommerce", |p| {
            p.signature(header("x-cc-webhook-signature"), Hex)
                .id(json("/event/id"))
                .event_type(json("/event/type"))
                .generated_secrets()
        })
    }

    /// GoCardless. Signs the body, but no time. It sends batches, which need the inbox. An event's
    /// type is like `payments.confirmed`.
    pub fn gocardless() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "gocardless", |p| {
            p.signature(header("webhook-signature"), Hex)
                .batch("/events")
                .id(json("/id"))
                .event_type(Source::computed(|event| joined(event, "/resource_type", "/action")))
        })
    }

    /// Lemon Squeezy. Signs the body, but no time.
    pub fn lemonsqueezy() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "lemonsqueezy", |p| {
            p.signature(header("x-signature"), Hex)
                .hash_as_id()
                .event_type(json("/meta/event_name").or(header("x-event-name")))
        })
    }

    /// Mollie's signed webhooks. Signs the body, but no time. The classic ones, a form with only an
    /// `id`, have no signature and are refused.
    pub fn mollie() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "mollie", |p| {
            p.signature(header("x-mollie-signature").list(',').prefix("sha256="), Hex)
                .id(json("/id"))
                .event_type(json("/type"))
                .forms()
                .not_api_keys(&["live_", "test_", "access_"], "in the webhook's settings")
        })
    }

    /// Paddle Billing. Signs the time and the body. The tolerance is 5 minutes, since the
    /// 5 seconds of Paddle's SDK refuse real events after a small drift of the clock.
    pub fn paddle() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "paddle", |p| {
            p.signature(header("paddle-signature").list(';').prefix("h1="), Hex)
                .timestamp(header("paddle-signature").list(';').prefix("ts="), Seconds)
                .signs("{timestamp}:{body}")
                .id(json("/event_id"))
                .event_type(json("/event_type"))
                .generated_secrets()
                .not_api_keys(
                    &["pdl_live_apikey_", "pdl_sdbx_apikey_"],
                    "under Developer tools > Notifications, as `pdl_ntfset_…`",
                )
        })
    }

    /// Paystack. Signs the body, with HMAC-SHA512, but no time. The secret is the API's secret key.
    pub fn paystack() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "paystack", |p| {
            p.signature(header("x-paystack-signature"), Hex)
                .hash(Hash::Sha512)
                .hash_as_id()
                .event_type(json("/event"))
                .generated_secrets()
                .not_api_keys(&["pk_"], "under Settings > API Keys & Webhooks, as `sk_…`")
        })
    }

    /// QuickBooks Online. The secret is the verifier token. Signs the body, but no time. Its
    /// CloudEvents come in batches, which need the inbox; a request in the older format is one
    /// event.
    pub fn quickbooks() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "quickbooks", |p| {
            p.signature(header("intuit-signature"), Base64)
                .batch("")
                .id(json("/id"))
                .event_type(json("/type"))
                .hash_as_id()
                .generated_secrets()
        })
    }

    /// Razorpay. Signs the body only: not the event's id or a time.
    pub fn razorpay() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "razorpay", |p| {
            p.signature(header("x-razorpay-signature"), Hex)
                .id(header("x-razorpay-event-id"))
                .event_type(json("/event"))
                .not_api_keys(
                    &["rzp_live_", "rzp_test_"],
                    "where you typed it, under Account & Settings > Webhooks",
                )
        })
    }

    /// RevenueCat. The secret is the whole value of the `Authorization` header, and **nothing is
    /// signed**.
    pub fn revenuecat() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "revenuecat", |p| {
            p.token(header("authorization"))
                .id(json("/event/id"))
                .event_type(json("/event/type"))
                .refuse_with_401()
        })
    }

    /// Revolut. Signs the time and the body. An event with no time of its own counts as new on each
    /// delivery, unless it can happen only once to an order.
    pub fn revolut() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "revolut", |p| {
            p.signature(header("revolut-signature").list(',').prefix("v1="), Hex)
                .timestamp(header("revolut-request-timestamp"), Milliseconds)
                .signs("v1.{timestamp}.{body}")
                .hash_as_id_if(|view| {
                    let is_final = matches!(
                        view.json("/event").as_deref(),
                        Some("ORDER_COMPLETED" | "ORDER_CANCELLED")
                    );
                    is_final || holds_any(view, &["/timestamp"])
                })
                .event_type(json("/event"))
                .generated_secrets()
                .not_api_keys(&["sk_", "pk_"], "in the answer that created the webhook, as `wsk_…`")
        })
    }

    /// Shopify. Signs the body only: not the id, the topic, the shop's domain or a time, and all
    /// shops of an app share one secret.
    pub fn shopify() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "shopify", |p| {
            p.signature(header("x-shopify-hmac-sha256").or(header("shopify-hmac-sha256")), Base64)
                .id(header("x-shopify-webhook-id").or(header("shopify-webhook-id")))
                .event_type(header("x-shopify-topic").or(header("shopify-topic")))
                .body_limit(5 << 20)
                .refuse_with_401()
                .generated_secrets()
                .not_api_keys(
                    &["shpat_", "shpca_", "shpua_"],
                    "in the app's settings, as its client secret",
                )
                .keep_headers(&[
                    "x-shopify-shop-domain",
                    "x-shopify-api-version",
                    "x-shopify-event-id",
                    "x-shopify-triggered-at",
                ])
                .keep_headers(&[
                    "shopify-shop-domain",
                    "shopify-api-version",
                    "shopify-event-id",
                    "shopify-action",
                ])
                .content_types(&[JSON, "application/xml", "text/xml"])
        })
    }

    /// Square. Signs the notification URL and the body, but no time.
    pub fn square() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "square", |p| {
            p.signature(header("x-square-hmacsha256-signature"), Base64)
                .signs("{url}{body}")
                .id(json("/event_id"))
                .event_type(json("/type"))
                .generated_secrets()
                .keep_headers(&["square-environment", "square-retry-number"])
        })
    }

    /// Stripe. Signs the time and the body, which holds the id and the type.
    pub fn stripe() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "stripe", |p| {
            p.signature(header("stripe-signature").list(',').prefix("v1="), Hex)
                .timestamp(header("stripe-signature").list(',').prefix("t="), Seconds)
                .signs("{timestamp}.{body}")
                .id(json("/id"))
                .event_type(json("/type"))
                .generated_secrets()
                .not_api_keys(
                    &["sk_", "pk_", "rk_"],
                    "under Workbench > Webhooks, or from `stripe listen`, as `whsec_…`",
                )
        })
    }

    /// Wise, for these subscriptions only. The secret is Wise's public key for the environment, as
    /// its documentation prints it. Signs the body, but not the id.
    ///
    /// # Errors
    ///
    /// If no subscription is given.
    #[cfg(feature = "public-key")]
    pub fn wise(
        subscription_ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, super::ProviderError> {
        let ours = super::required_list("subscription_ids", subscription_ids)?;
        Self::builder("wise")
            .signature(header("x-signature-sha256"), Base64)
            .algorithm(crate::provider::Algorithm::RsaSha256)
            .encoded_key("", Base64)
            // All of Wise's customers share the key.
            .require(json("/subscription_id"), ours.iter().map(|id| id.to_lowercase()))
            .id(header("x-delivery-id"))
            .event_type(json("/event_type"))
            .build()
    }

    /// WooCommerce. Signs the body only: not the topic or a time. It never retries, and nothing
    /// identifies its events, so every delivery counts as new. The layer answers its ping.
    pub fn woocommerce() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "woocommerce", |p| {
            p.signature(header("x-wc-webhook-signature"), Base64)
                .no_id()
                .event_type(header("x-wc-webhook-topic"))
                .keep_headers(&["x-wc-webhook-source", "x-wc-webhook-id"])
                .unsigned_handshake(
                    |view| {
                        view.has_content_type(FORM)
                            && view.header("x-wc-webhook-signature").is_none()
                    },
                    |view, _| view.form_field("webhook_id").map(|_| Answer::text("")),
                )
        })
    }

    /// Xero. Signs the body, but no time. The layer answers "intent to receive". It sends batches,
    /// which need the inbox. An event's type is like `INVOICE.UPDATE`.
    pub fn xero() -> Self {
        static PRESET: OnceLock<Provider> = OnceLock::new();
        preset(&PRESET, "xero", |p| {
            p.signature(header("x-xero-signature"), Base64)
                .batch("/events")
                .hash_as_id()
                .event_type(Source::computed(|event| joined(event, "/eventCategory", "/eventType")))
                .handshake(empty_events)
                .answer(StatusCode::OK, "text/plain", "")
                .refuse_with_401()
                .generated_secrets()
        })
    }
}
