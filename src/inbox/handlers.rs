//! Chooses a handler by the event's type.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::store::Origin;
use super::{Attempt, Failure, Inbox, InboxStore, Note, StoredEvent, Worker};
use crate::layer::TypePattern;
use crate::runtime::offload;
use crate::verify::{Payload, VerifiedWebhook};

/// An inbox's handlers, one for each type of event. Made by [`Inbox::handlers`].
#[must_use = "handlers do nothing until you call `worker` and run it"]
pub struct Handlers<S: InboxStore, State> {
    inbox: Inbox<S>,
    state: State,
    routes: Routes<S>,
}

pub(super) struct Routes<S: InboxStore> {
    /// The most specific first.
    deliveries: Vec<(TypePattern, Handler<S>)>,
    follow_ups: HashMap<String, Handler<S>>,
}

pub(super) type Handler<S> = Box<
    dyn Fn(VerifiedWebhook, Attempt<S>) -> BoxFuture<'static, Result<Note, Failure>> + Send + Sync,
>;

impl<S: InboxStore> Inbox<S> {
    /// Starts a list of handlers by event type. Each gets a clone of `state`.
    ///
    /// ```
    /// use tower_webhook::inbox::{Attempt, Failure};
    /// use tower_webhook::{Inbox, VerifiedWebhook, store::MemoryStore};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct InvoicePaid { email: String }
    /// #[derive(Clone)]
    /// struct App;
    ///
    /// async fn invoice_paid(
    ///     event: VerifiedWebhook<InvoicePaid>,
    ///     attempt: Attempt<MemoryStore>,
    ///     app: App,
    /// ) -> Result<(), Failure> {
    ///     attempt.follow_up("receipt", &event.email)?;
    ///     Ok(())
    /// }
    ///
    /// async fn send_receipt(email: String, _: Attempt<MemoryStore>, app: App) -> std::io::Result<()> {
    ///     Ok(())
    /// }
    ///
    /// let inbox = Inbox::new("stripe", MemoryStore::new());
    /// let worker =
    ///     inbox.handlers(App).on("invoice.paid", invoice_paid).on_follow_up("receipt", send_receipt).worker();
    /// ```
    pub fn handlers<State: Clone + Send + Sync + 'static>(
        &self,
        state: State,
    ) -> Handlers<S, State> {
        let routes = Routes { deliveries: Vec::new(), follow_ups: HashMap::new() };
        Handlers { inbox: self.clone(), state, routes }
    }

    /// A worker that runs one `handler` on all of this inbox's events, except follow-ups. For a
    /// handler per event type, use [`handlers`](Self::handlers).
    ///
    /// The handler is an `async fn(VerifiedWebhook<T>, Attempt<S>) -> Result<O, Failure>`, where
    /// `O` is `()` or a [`Note`]. To give it your application's state, wrap it in
    /// a closure: `move |webhook, attempt| on_event(webhook, attempt, state.clone())`.
    ///
    /// An event whose body does not fit `T` is dead at once, and can be replayed after a deploy.
    pub fn worker<T, O, F, Fut>(&self, handler: F) -> Worker<S>
    where
        T: Payload,
        O: Into<Note>,
        F: Fn(VerifiedWebhook<T>, Attempt<S>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
    {
        self.handlers(()).on("*", move |webhook, attempt, ()| handler(webhook, attempt)).worker()
    }
}

impl<S: InboxStore, State: Clone + Send + Sync + 'static> Handlers<S, State> {
    /// Runs `handler` on the events whose type matches `pattern`: a whole type such as
    /// `invoice.paid`, or the start of one followed by `*`. Letter case does not matter, and the
    /// most specific pattern wins. `*` alone also matches events that have no type.
    ///
    /// The handler is an `async fn(VerifiedWebhook<T>, Attempt<S>, State) -> Result<O, E>`. `O` is
    /// `()` or a [`Note`], and `E` is any error, `anyhow::Error` included.
    ///
    /// An event that matches no pattern is left to a running worker that has one for it. If there is
    /// none, it is processed with the note `unhandled`, and can be replayed without force.
    ///
    /// # Panics
    ///
    /// If the pattern already has a handler, is empty, has a `*` before its end, or is a list such
    /// as `"a,b"`.
    #[track_caller]
    pub fn on<T, O, E, F, Fut>(mut self, pattern: &str, handler: F) -> Self
    where
        T: Payload,
        O: Into<Note>,
        E: Into<Failure>,
        F: Fn(VerifiedWebhook<T>, Attempt<S>, State) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, E>> + Send + 'static,
    {
        let (parsed, handler) = (TypePattern::new(pattern), self.erase(handler));
        let deliveries = &mut self.routes.deliveries;
        assert!(
            deliveries.iter().all(|(other, _)| *other != parsed),
            "{pattern:?} has two handlers"
        );
        deliveries.push((parsed, handler));
        deliveries.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.specificity()));
        self
    }

    /// Runs `handler` on the [follow-ups](Attempt::follow_up) with this name. It is like a handler
    /// for [`on`](Self::on), but its first argument is the follow-up's payload.
    ///
    /// A follow-up for which no running worker has a handler is retried, and is then dead.
    ///
    /// # Panics
    ///
    /// If the name already has a handler.
    #[track_caller]
    pub fn on_follow_up<T, O, E, F, Fut>(mut self, name: &str, handler: F) -> Self
    where
        T: Payload,
        O: Into<Note>,
        E: Into<Failure>,
        F: Fn(T, Attempt<S>, State) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, E>> + Send + 'static,
    {
        let handler = self.erase(move |webhook: VerifiedWebhook<T>, attempt, state| {
            handler(webhook.event, attempt, state)
        });
        let earlier = self.routes.follow_ups.insert(name.to_owned(), handler);
        assert!(earlier.is_none(), "the follow-up {name:?} has two handlers");
        self
    }

    /// The patterns given to [`on`](Self::on). Pass them to
    /// [`WebhookLayer::event_types`](crate::WebhookLayer::event_types) if other events should not
    /// even be stored.
    pub fn event_types(&self) -> Vec<String> {
        self.routes.list_patterns()
    }

    /// The worker that runs these handlers.
    pub fn worker(self) -> Worker<S> {
        Worker::new(self.inbox, self.routes)
    }

    fn erase<T, O, E, F, Fut>(&self, handler: F) -> Handler<S>
    where
        T: Payload,
        O: Into<Note>,
        E: Into<Failure>,
        F: Fn(VerifiedWebhook<T>, Attempt<S>, State) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, E>> + Send + 'static,
    {
        let shared = Arc::new((handler, self.state.clone()));
        Box::new(move |webhook, attempt| {
            let shared = Arc::clone(&shared);
            Box::pin(async move {
                let bytes = if T::READS_BODY { webhook.body().len() } else { 0 };
                let webhook = offload(bytes, move || webhook.parse()).await?;
                let (handler, state) = &*shared;
                handler(webhook, attempt, state.clone()).await.map(Into::into).map_err(Into::into)
            })
        })
    }
}

impl<S: InboxStore> Routes<S> {
    pub(super) fn find_handler(&self, event: &StoredEvent) -> Option<&Handler<S>> {
        let name = event.event_type.as_deref().unwrap_or_default();
        if matches!(event.origin, Origin::FollowUp { .. }) {
            return self.follow_ups.get(name);
        }
        self.deliveries.iter().find(|(pattern, _)| pattern.matches(name)).map(|route| &route.1)
    }

    pub(super) fn list_patterns(&self) -> Vec<String> {
        self.deliveries.iter().map(|(pattern, _)| pattern.to_string()).collect()
    }

    pub(super) fn list_follow_ups(&self) -> Vec<String> {
        self.follow_ups.keys().cloned().collect()
    }
}

impl<S: InboxStore, State: Clone + Send + Sync + 'static> fmt::Debug for Handlers<S, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handlers").field("event_types", &self.event_types()).finish_non_exhaustive()
    }
}
