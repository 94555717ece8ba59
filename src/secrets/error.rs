/// Secrets could not be loaded. The message names a secret's position, never its value.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SecretError {
    /// The list is empty.
    #[error("no webhook secret was given")]
    NoSecrets,
    /// An environment variable is not set, or is not Unicode.
    #[error("the environment variable {0} is not set, or is not Unicode")]
    Unset(String),
    /// A file cannot be read. The message leaves out the path, which may be a secret passed by
    /// mistake.
    #[error("cannot read the secrets file: {0}")]
    Unreadable(String),
    /// One of the secrets cannot be used.
    #[error(
        "webhook secret {position}{} {problem}",
        variable.as_ref().map(|name| format!(" (in {name})")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Invalid {
        /// Its place in the list, from 1.
        position: usize,
        /// The environment variable that it came from.
        variable: Option<String>,
        /// What is wrong with it.
        problem: SecretProblem,
    },
}

/// An error that `main` returns is printed with `Debug`, so this shows the message too.
impl std::fmt::Debug for SecretError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SecretError").field(&self.to_string()).finish()
    }
}

/// What is wrong with one secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SecretProblem {
    /// It is blank, or only a prefix.
    #[error("is empty")]
    Empty,
    /// It is masked, as `whsec_***` is, or is a template such as `${SECRET}`.
    #[error("is a placeholder; reveal the secret before you copy it, or fill the template in")]
    Placeholder,
    /// It is shorter than any that the provider generates.
    #[error(
        "is too short, with a key of under 16 bytes, so it is a placeholder or was cut off; \
         `Secrets::exact` takes it anyway"
    )]
    TooShort,
    /// It is, or ends in, what may be a comment.
    #[error("looks like a comment, or ends in one; if the `#` belongs to it, use `Secrets::exact`")]
    Comment,
    /// It is a whole line of an environment file.
    #[error("starts with a variable's name; give only what follows the `=`")]
    Assignment,
    /// It is a list in another notation, such as `a|b` or `["a"]`.
    #[error("looks like a list, with `|`, `;` or brackets; separate several secrets with commas")]
    Separator,
    /// A secret that the user chose has several lines.
    #[error(
        "has a line break inside it; give several secrets with `Secrets::from_env_vars` or \
         `Secrets::from_file`"
    )]
    LineBreak,
    /// It is in quotes, which may or may not be part of it.
    #[error("is wrapped in quotes; remove them or, if they belong to it, use `Secrets::exact`")]
    Quoted,
    /// It holds white space, as this provider's secrets never do.
    #[error("has a space inside it; separate several secrets with commas")]
    InnerSpace,
    /// It is another kind of credential.
    #[error("is an API key or a private key, not the signing secret, which is found {location}")]
    ApiKey {
        /// Where the provider shows the signing secret.
        location: &'static str,
    },
    /// The provider signs with keys that it publishes.
    #[error("is not needed, since this provider publishes its keys; use `Secrets::none`")]
    NotNeeded,
    /// It should be HTTP Basic credentials.
    #[error("must be the user and the password, as `user:password`")]
    NotCredentials,
    /// It should be base64.
    #[error("is not valid base64")]
    NotBase64,
    /// It should be hexadecimal.
    #[error("is not valid hexadecimal")]
    NotHex,
    /// It decodes, but not to a public key of the provider's algorithm.
    #[error("is not a public key of the kind that this provider uses")]
    NotAPublicKey,
    /// It is a public key, and the feature `public-key` is off.
    #[error("is a public key, which needs the `public-key` feature of tower-webhook")]
    NeedsFeature,
}
