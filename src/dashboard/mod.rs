//! Web pages on which an operator finds, replays, discards and erases events, and pauses endpoints.
//!
//! The pages are rendered on the server and load nothing from elsewhere. They show payloads, so the
//! router cannot be built without an [`Access`] check.
//!
//! ```
//! use axum::Router;
//! use tower_webhook::dashboard::{self, Access};
//! # let store = tower_webhook::store::MemoryStore::new();
//! # fn is_admin(_: &http::request::Parts) -> bool { false }
//!
//! let access = Access::check(|request| std::future::ready(is_admin(request)));
//! let app: Router = Router::new().nest_service("/admin/webhooks", dashboard::router(store, access));
//! ```

mod access;
mod bulk;
mod event;
mod format;
mod guard;
mod list;
mod overview;
mod page;
mod search;
mod session;

use axum::routing::{get, post};
use axum::{Router, middleware};

pub use self::access::{Access, WeakToken};
use crate::inbox::InboxQuery;

/// The dashboard for all the inboxes in `store`.
///
/// Mount it at any path with `nest_service`. `nest` works too, but axum then answers 404 if the
/// path is typed with a `/` at its end.
pub fn router<Q: InboxQuery, S>(store: Q, access: Access) -> Router<S> {
    let sign_in = Router::new()
        .route("/sign-in", post(guard::sign_in))
        .route("/sign-out", post(guard::sign_out))
        .with_state(access.clone());
    Router::new()
        .route("/", get(overview::show::<Q>))
        .route("/pause", get(overview::confirm_pause).post(overview::pause::<Q>))
        .route("/resume", post(overview::resume::<Q>))
        .route("/events", get(list::show::<Q>))
        .route("/count", get(list::count::<Q>))
        .route("/bulk/{action}", get(bulk::confirm::<Q>).post(bulk::step::<Q>))
        .route("/events/{number}", get(event::show::<Q>))
        .route("/events/{number}/body", get(event::body::<Q>))
        .route("/events/{number}/export", get(event::export::<Q>))
        .route("/events/{number}/{action}", post(event::act::<Q>))
        .route_layer(middleware::from_fn_with_state(access.clone(), guard::admit))
        .merge(sign_in)
        .route_layer(middleware::from_fn_with_state(access, guard::frame))
        .with_state(store)
}
