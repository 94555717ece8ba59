//! Presets by name, for configuration and the command.

use super::required;
#[cfg(feature = "public-key")]
use super::{AppStore, Environment};
use crate::provider::{Provider, ProviderError};

const WITHOUT_SETTINGS: &[fn() -> Provider] = &[
    Provider::standard,
    Provider::polar,
    Provider::github,
    Provider::stripe,
    Provider::slack,
    Provider::shopify,
    Provider::twilio,
    Provider::paddle,
    Provider::discord,
    Provider::sendgrid,
    Provider::gitlab,
    Provider::linear,
    Provider::square,
    Provider::zoom,
    Provider::meta,
    Provider::twitch,
    Provider::hubspot,
    Provider::lemonsqueezy,
    Provider::razorpay,
    Provider::mailgun,
    Provider::adyen,
    Provider::sentry,
    Provider::vercel,
    Provider::pagerduty,
    Provider::typeform,
    Provider::bitbucket,
    Provider::gitea,
    Provider::airwallex,
    Provider::chargebee,
    Provider::checkout,
    Provider::coinbasecommerce,
    Provider::docusign,
    Provider::dropbox,
    Provider::fusionauth_hmac,
    Provider::gocardless,
    Provider::intercom,
    Provider::line,
    Provider::mercadopago,
    Provider::mollie,
    Provider::msgraph,
    Provider::mux,
    Provider::netlify,
    Provider::notion,
    Provider::paystack,
    Provider::postmark,
    Provider::qstash,
    Provider::quickbooks,
    Provider::revenuecat,
    Provider::revolut,
    Provider::telegram,
    Provider::vonage,
    Provider::woocommerce,
    Provider::workos,
    Provider::xero,
    Provider::zendesk,
];

type Make = fn(Settings<'_>) -> Result<Provider, ProviderError>;

/// Each preset's name, the names of its settings, and how to make it.
const WITH_SETTINGS: &[(&str, &[&str], Make)] = &[
    #[cfg(feature = "public-key")]
    ("appstore", &["bundle_id", "environment", "app_apple_id", "roots"], appstore),
    ("braintree", &["public_key"], |s| Provider::braintree(&s.one("public_key")?)),
    #[cfg(feature = "fetch")]
    ("fusionauth", &["jwks_url"], |s| Provider::fusionauth(&s.one("jwks_url")?)),
    #[cfg(feature = "fetch")]
    ("kinde", &["domain"], |s| Provider::kinde(&s.one("domain")?)),
    ("livekit", &["api_key"], |s| Provider::livekit(&s.one("api_key")?)),
    // `roots` is accepted and ignored, because PayPal's certificate chain is not checked.
    #[cfg(feature = "fetch")]
    ("paypal", &["webhook_id", "roots"], |s| Provider::paypal(&s.one("webhook_id")?)),
    #[cfg(feature = "fetch")]
    ("plaid", &["client_id", "environment"], |s| {
        Provider::plaid(&s.one("client_id")?, s.environment()?)
    }),
    #[cfg(feature = "fetch")]
    ("pubsub", &["audience", "service_account_email"], |s| {
        Provider::pubsub(&s.one("audience")?, &s.one("service_account_email")?)
    }),
    #[cfg(feature = "fetch")]
    ("sns", &["topic_arns"], |s| Provider::sns(s.all("topic_arns"))),
    #[cfg(feature = "public-key")]
    ("wise", &["subscription_ids"], |s| Provider::wise(s.all("subscription_ids"))),
];

impl Provider {
    /// Every preset that needs no settings.
    pub fn presets() -> impl Iterator<Item = Self> {
        WITHOUT_SETTINGS.iter().map(|preset| preset())
    }

    /// Finds any preset by its name. The settings are named like the arguments of its function. A
    /// list is given by repeating the name.
    ///
    /// ```
    /// use tower_webhook::Provider;
    ///
    /// let provider = Provider::from_settings("LiveKit", &[("api_key", "APIabc123")])?;
    /// assert_eq!(provider.name(), "livekit");
    /// # Ok::<(), tower_webhook::provider::ProviderError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no such preset, or a setting is missing, unknown or wrong.
    pub fn from_settings(name: &str, settings: &[(&str, &str)]) -> Result<Self, ProviderError> {
        let wanted = plain(name);
        let simple = Self::presets().find(|preset| preset.name() == wanted);
        let found = WITH_SETTINGS.iter().find(|(name, ..)| *name == wanted);
        let known = found.map_or(&[][..], |(_, known, _)| known);
        let unknown =
            settings.iter().find(|(name, _)| known.iter().all(|k| plain(k) != plain(name)));
        match (simple, found, unknown) {
            (None, None, _) => Err(ProviderError::Unknown(name.to_owned())),
            (.., Some((unknown, _))) => Err(ProviderError::Invalid(format!(
                "{wanted} has no setting {unknown:?}; its settings are {known:?}"
            ))),
            (Some(preset), ..) if settings.is_empty() => Ok(preset),
            (_, found, _) => found.ok_or(ProviderError::Unknown(wanted))?.2(Settings(settings)),
        }
    }
}

pub(in crate::provider) fn known_names() -> String {
    let mut names: Vec<String> = Provider::presets().map(|preset| preset.to_string()).collect();
    names.extend(WITH_SETTINGS.iter().map(|(name, ..)| (*name).to_owned()));
    names.sort_unstable();
    names.dedup();
    let more = match cfg!(feature = "fetch") {
        true => "",
        false => " The feature `fetch` adds appstore, kinde, paypal, plaid, pubsub, sns and wise.",
    };
    format!(
        "the presets are {}.{more} Clerk, OpenAI, Replicate, Resend, Supabase and other users of \
         Svix are `standard`. Apple is `appstore`, Google Play is `pubsub`, and Amazon SES is `sns`",
        names.join(", ")
    )
}

fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase()
}

#[derive(Clone, Copy)]
struct Settings<'a>(&'a [(&'a str, &'a str)]);

impl<'a> Settings<'a> {
    fn all(self, name: &str) -> Vec<&'a str> {
        self.0
            .iter()
            .filter(|(given, _)| plain(given) == plain(name))
            .map(|(_, value)| *value)
            .collect()
    }

    fn one(self, name: &str) -> Result<String, ProviderError> {
        match self.all(name)[..] {
            [_, _, ..] => {
                Err(ProviderError::Invalid(format!("the setting `{name}` takes one value")))
            }
            ref all => required(name, &all.concat()),
        }
    }

    #[cfg(feature = "public-key")]
    fn environment(self) -> Result<Environment, ProviderError> {
        match &*plain(&self.one("environment")?) {
            "production" => Ok(Environment::Production),
            "sandbox" => Ok(Environment::Sandbox),
            _ => Err(ProviderError::Invalid("`environment` must be production or sandbox".into())),
        }
    }
}

#[cfg(feature = "public-key")]
fn appstore(settings: Settings<'_>) -> Result<Provider, ProviderError> {
    let bundle_id = settings.one("bundle_id")?;
    let app = match settings.environment()? {
        Environment::Sandbox => AppStore::sandbox(&bundle_id)?,
        Environment::Production => {
            let not_a_number = |_| ProviderError::Invalid("`app_apple_id` must be a number".into());
            AppStore::production(
                &bundle_id,
                settings.one("app_apple_id")?.parse().map_err(not_a_number)?,
            )?
        }
    };
    let roots = settings.all("roots");
    Ok(Provider::appstore(if roots.is_empty() { app } else { app.roots(&roots.join("\n"))? }))
}
