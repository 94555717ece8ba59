use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;

use super::session::Sessions;

/// Decides who may use the dashboard. Whoever may read it may also replay, discard and erase.
#[derive(Clone)]
pub struct Access(pub(super) Rule);

#[derive(Clone)]
pub(super) enum Rule {
    Token(Arc<Sessions>),
    Check(Arc<Check>),
}

pub(super) type Check = dyn Fn(&Parts) -> BoxFuture<'static, bool> + Send + Sync;

/// A dashboard's token is shorter than 16 characters.
#[derive(Clone, thiserror::Error)]
#[error("the dashboard's token needs at least 16 characters")]
#[non_exhaustive]
pub struct WeakToken;

/// An error that `main` returns is printed with `Debug`, so this shows the message too.
impl fmt::Debug for WeakToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WeakToken").field(&self.to_string()).finish()
    }
}

impl Access {
    /// Admits requests for which your check says yes. It sees the headers, and the extensions that
    /// your session layer has put in.
    ///
    /// ```
    /// # use tower_webhook::dashboard::Access;
    /// struct User { is_admin: bool }
    ///
    /// let access = Access::check(|request| {
    ///     std::future::ready(request.extensions.get::<User>().is_some_and(|user| user.is_admin))
    /// });
    /// ```
    pub fn check<F>(check: impl Fn(&Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        Self(Rule::Check(Arc::new(move |request| check(request).boxed())))
    }

    /// Admits whoever has the token. A person pastes it into the sign-in page, or opens a link that
    /// ends in `?token=…`, and then stays signed in for 12 hours. A program sends it as
    /// `Authorization: Bearer …`.
    ///
    /// # Errors
    ///
    /// If the token is shorter than 16 characters.
    pub fn token(token: &str) -> Result<Self, WeakToken> {
        let token = Some(token.trim()).filter(|token| token.len() >= 16).ok_or(WeakToken)?;
        Ok(Self(Rule::Token(Arc::new(Sessions::new(token)))))
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}
