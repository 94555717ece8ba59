//! Secrets, the database, and files, as people give them.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use tower_webhook::provider::ProviderError;
use tower_webhook::{Provider, Secrets};

use crate::Error;

#[derive(Args)]
pub(crate) struct ProviderFrom {
    /// The sender, such as standard, stripe or github
    #[arg(long = "provider", value_name = "NAME")]
    name: String,
    /// A setting of the provider's, such as webhook_id=… for paypal; repeat it for a list
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

impl ProviderFrom {
    pub(crate) fn load(&self) -> Result<Provider, Error> {
        provider(&self.name, &self.set)
    }
}

pub(crate) fn provider(name: &str, settings: &[String]) -> Result<Provider, Error> {
    let settings: Option<Vec<(&str, &str)>> = settings.iter().map(|s| s.split_once('=')).collect();
    let settings = settings.ok_or(Error::wrong_call("a setting is NAME=VALUE"))?;
    Provider::from_settings(name, &settings).map_err(|error| match error {
        ProviderError::Invalid(why) => Error::wrong_call(format!("{why}; see --set")),
        error => Error::wrong_call(error),
    })
}

#[derive(Args)]
pub(crate) struct SecretsFrom {
    /// The variable that holds the secrets; may be repeated
    #[arg(long, value_name = "VARIABLE", default_value = "WEBHOOK_SECRETS")]
    secrets_env: Vec<String>,
    /// A file with one secret a line, or a public key as PEM
    #[arg(long, value_name = "FILE", conflicts_with = "secrets_env")]
    secrets_file: Option<PathBuf>,
}

impl SecretsFrom {
    pub(crate) fn load(&self, provider: Provider) -> Result<Secrets, Error> {
        let secrets = match &self.secrets_file {
            _ if !provider.needs_secret() => Secrets::none(provider),
            Some(path) => Secrets::from_file(provider, path),
            None => Secrets::from_env_vars(
                provider,
                self.secrets_env
                    .iter()
                    .map(|name| variable_name(name))
                    .collect::<Result<Vec<_>, _>>()?,
            ),
        };
        secrets.map_err(Error::wrong_call)
    }
}

#[derive(Args)]
pub(crate) struct DatabaseFrom {
    /// The variable that holds the store's URL
    #[arg(long, global = true, value_name = "VARIABLE", default_value = "DATABASE_URL")]
    database_env: String,
    /// A file that holds the store's URL
    #[arg(long, global = true, value_name = "FILE")]
    database_file: Option<PathBuf>,
}

impl DatabaseFrom {
    pub(crate) fn url(&self) -> Result<String, Error> {
        let url = self
            .database_file
            .as_deref()
            .map_or_else(|| variable(&self.database_env), secret_file)?;
        Ok(url.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c)).to_owned())
    }
}

pub(crate) fn variable(name: &str) -> Result<String, Error> {
    let value = std::env::var(variable_name(name)?).ok().filter(|value| !value.trim().is_empty());
    value.ok_or_else(|| Error::wrong_call(format!("the environment variable {name} is not set")))
}

/// Someone who passes `$NAME` for `NAME` must not see the secret echoed in an error.
fn variable_name(name: &str) -> Result<&str, Error> {
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
            && (name.contains('_') || name.len() < 16);
    match is_plain || std::env::var_os(name).is_some() {
        true => Ok(name),
        false => Err(Error::wrong_call("no such variable; give its name, not its value")),
    }
}

/// `-` is standard input.
pub(crate) fn file(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => std::io::stdin().read_to_end(&mut bytes).map(|_| bytes),
        false => std::fs::read(path),
    };
    read.map_err(|error| Error::wrong_call(format!("cannot read {}: {error}", path.display())))
}

/// The error leaves the path out, since it may be the secret itself, passed by mistake.
pub(crate) fn secret_file(path: &Path) -> Result<String, Error> {
    std::fs::read_to_string(path).map_err(|error| {
        Error::wrong_call(format!(
            "cannot read the file that was named for a secret or a URL: {error}"
        ))
    })
}

/// An unset shell variable must not turn into a filter that matches everything, or nothing.
pub(crate) fn filled(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::to_owned).ok_or("it is empty")
}
