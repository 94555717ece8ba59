//! The providers that come with the crate. `docs/providers.md` sets them side by side. They use
//! only what a user's description can use.

mod adyen;
#[cfg(feature = "public-key")]
mod appstore;
mod braintree;
mod discord;
mod hubspot;
mod linear;
mod mercadopago;
mod meta;
mod msgraph;
mod names;
mod others;
mod payments;
#[cfg(feature = "fetch")]
mod paypal;
#[cfg(feature = "fetch")]
mod plaid;
#[cfg(feature = "fetch")]
mod pubsub;
mod slack;
#[cfg(feature = "fetch")]
mod sns;
mod standard;
mod tokens;
mod twilio;
mod twitch;
mod zoom;

use std::sync::OnceLock;

use memchr::memmem;
use sha2::{Digest, Sha256};

#[cfg(feature = "public-key")]
pub use self::appstore::AppStore;
pub(super) use self::names::known_names;
use super::{Answer, Provider, ProviderBuilder, ProviderError, Source, View};

/// Which of a provider's systems sends the events.
#[cfg(feature = "public-key")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Environment {
    /// The real one.
    Production,
    /// The one for tests.
    Sandbox,
}

#[cfg(feature = "public-key")]
impl Environment {
    fn name(self) -> &'static str {
        ["Production", "Sandbox"][self as usize]
    }
}

/// Builds a preset once, since a tenant lookup may ask for it on every request.
fn preset(
    cell: &OnceLock<Provider>,
    name: &str,
    describe: fn(ProviderBuilder) -> ProviderBuilder,
) -> Provider {
    cell.get_or_init(|| finish(describe(Provider::builder(name)).plain_secrets())).clone()
}

fn finish(builder: ProviderBuilder) -> Provider {
    builder.build().expect("presets are constant, and a test builds each")
}

/// A blank setting would refuse every event, so it is reported at once.
fn required(name: &str, value: &str) -> Result<String, ProviderError> {
    match value.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c)) {
        "" => Err(ProviderError::Invalid(format!("the setting `{name}` is required"))),
        value => Ok(value.to_owned()),
    }
}

/// Each value may itself be a list with commas, as from an environment variable.
#[cfg(feature = "public-key")]
fn required_list(
    name: &str,
    values: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<String>, ProviderError> {
    let mut all = Vec::new();
    for value in values {
        all.extend(value.as_ref().split([',', '\n']).filter_map(|item| required(name, item).ok()));
    }
    required(name, &all.concat()).map(|_| all)
}

fn header(name: &str) -> Source {
    Source::header(name)
}

fn json(pointer: &str) -> Source {
    Source::json(pointer)
}

fn form(name: &str) -> Source {
    Source::form(name)
}

fn holds_any(view: &View<'_>, pointers: &[&str]) -> bool {
    pointers.iter().any(|pointer| view.json(pointer).is_some())
}

/// Far cheaper than a scan of the JSON, which ordinary events are thereby spared.
fn mentions(view: &View<'_>, word: &str) -> bool {
    memmem::find(view.content(), word.as_bytes()).is_some()
}

/// Two values with a dot between them.
fn joined(view: &View<'_>, first: &str, second: &str) -> Option<String> {
    Some(format!("{}.{}", view.json(first)?, view.json(second)?))
}

/// The hash of an event's members, except one that changes on a retry.
fn hash_without(view: &View<'_>, changing: &str) -> String {
    let mut members: Vec<(&str, &str)> =
        view.json_members().filter(|(key, _)| key.trim_matches('"') != changing).collect();
    members.sort_unstable();
    let hash = members.iter().fold(Sha256::new(), |hash, (key, value)| {
        hash.chain_update(key).chain_update(value).chain_update(",")
    });
    const_hex::encode(hash.finalize())
}

/// Answers a batch of no events, which is how some senders test an endpoint.
fn empty_events(view: &View<'_>, _: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Answer> {
    let is_empty = view.raw_json("/events")?.strip_prefix('[')?.trim_ascii_start() == "]";
    is_empty.then(|| Answer::text(""))
}
