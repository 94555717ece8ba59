//! Turns a request's content into the user's type.

use std::error::Error;
use std::fmt::{self, Display};

use percent_encoding::percent_decode;
use serde_core::de::{DeserializeOwned, IgnoredAny};

use super::{View, without_bom};

/// What `T` can be in a [`VerifiedWebhook<T>`](crate::VerifiedWebhook): any type that implements
/// `Deserialize`, or [`Unparsed`].
#[diagnostic::on_unimplemented(
    message = "a webhook's body cannot be parsed into `{Self}`",
    note = "add `#[derive(serde::Deserialize)]` to it, with owned fields (`String`, not `&str`)"
)]
pub trait Payload: Sized + Send + 'static {
    #[doc(hidden)]
    const READS_BODY: bool = true;

    #[doc(hidden)]
    fn read(content: Content<'_>) -> Result<Self, ParseError>;
}

/// Cannot be named outside the crate, which seals [`Payload`].
#[allow(missing_debug_implementations, unreachable_pub)]
pub struct Content<'a>(pub(crate) View<'a>);

/// The `T` of a [`VerifiedWebhook`](crate::VerifiedWebhook) whose body has not been parsed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unparsed;

/// Why an authentic body could not be parsed. It names fields, never their values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParseError {
    /// The body is not JSON.
    NotJson,
    /// A form holds text in another encoding, such as `%E9` for `é`.
    NotUtf8,
    /// The body is well formed, but not of the type that was asked for.
    #[non_exhaustive]
    Mismatch {
        /// The field, such as `data.amount`; `.` for the body as a whole.
        path: String,
        /// What is wrong with it, such as `invalid type, expected u64`.
        problem: String,
    },
}

impl Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotJson => f.write_str("the body is not valid JSON"),
            Self::NotUtf8 => f.write_str(
                "the form is not valid UTF-8; read `VerifiedWebhook::body` and decode it yourself",
            ),
            Self::Mismatch { path, problem } => {
                let (path, problem) = (path.escape_debug(), problem.escape_debug());
                write!(f, "the body does not fit the handler's type at `{path}`: {problem}")
            }
        }
    }
}

impl Error for ParseError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&crate::verdict::PERMANENT)
    }
}

impl Payload for Unparsed {
    const READS_BODY: bool = false;

    fn read(_: Content<'_>) -> Result<Self, ParseError> {
        Ok(Self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: DeserializeOwned + Send + 'static> Payload for T {
    fn read(content: Content<'_>) -> Result<Self, ParseError> {
        let Content(view) = content;
        // Decoding would quietly turn such bytes into U+FFFD.
        if view.is_form() && percent_decode(view.content()).decode_utf8().is_err() {
            return Err(ParseError::NotUtf8);
        }
        match view.json_bytes() {
            Some(json) => from_json(without_bom(&json)),
            None => {
                let form = serde_html_form::Deserializer::from_bytes(view.content());
                serde_path_to_error::deserialize(form).map_err(mismatch)
            }
        }
    }
}

fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, ParseError> {
    // Tracking the path slows parsing down, so only a failure pays for it.
    serde_json::from_slice(json).or_else(|_| {
        let text = str::from_utf8(json).map_err(|_| ParseError::NotJson)?;
        serde_json::from_str::<IgnoredAny>(text).map_err(|_| ParseError::NotJson)?;
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
            .map_err(mismatch)
    })
}

/// serde's messages quote the offending value, so keep only the words that come from the type.
fn mismatch(error: serde_path_to_error::Error<impl Display>) -> ParseError {
    const QUOTE_A_VALUE: [&str; 5] =
        ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    const QUOTE_NOTHING: [&str; 4] =
        ["missing field", "duplicate field", "recursion limit", "number out of range"];

    let message = error.inner().to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
    let kind = QUOTE_A_VALUE.into_iter().find(|kind| message.starts_with(kind));
    let problem = match (kind, message.rsplit_once(", expected ")) {
        (Some(kind), Some((_, expected))) => format!("{kind}, expected {expected}"),
        _ if QUOTE_NOTHING.iter().any(|kind| message.starts_with(kind)) => message.to_owned(),
        _ => "invalid value".to_owned(),
    };
    ParseError::Mismatch { path: error.path().to_string(), problem }
}
