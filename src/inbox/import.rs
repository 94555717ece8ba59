//! Stores events that the application has fetched itself.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::record::Origin;
use super::store::{Endpoint, Rules};
use super::{Inbox, InboxStore, StoredEvent};
use crate::error::StoreError;
use crate::payload::{PackedHeaders, View};
use crate::provider::{IdScope, Provider};
use crate::runtime::{STORE_DEADLINE, store_within};
use crate::verify::VerifiedWebhook;

const EVENTS_PER_COMMIT: usize = 500;

/// An event that you fetched from the provider's API, for [`Inbox::import`]. It has no signature,
/// so you vouch for it.
#[derive(Clone)]
#[must_use]
pub struct Import {
    provider: Provider,
    json: Bytes,
    tenant: Option<Arc<str>>,
    id: Option<String>,
    id_scope: Option<String>,
    skips_rules: bool,
    event_type: Option<String>,
    headers: HeaderMap,
}

/// Why events could not be imported.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// An event is not a JSON object. Nothing was imported.
    #[error("event {position} is not a JSON object")]
    NotJson {
        /// Its position in the list, from 1.
        position: usize,
    },
    /// An event lacks the id that its delivery would have. Nothing was imported.
    #[error(
        "event {position} holds no id, so it could not be matched with its delivery; the provider \
         may send the id in a header"
    )]
    NoId {
        /// Its position in the list, from 1.
        position: usize,
    },
    /// The endpoint's deliveries are stored with a rule that this inbox lacks. Nothing was imported.
    #[error(
        "this endpoint stores deliveries with `Inbox::{rule}`, which the importing inbox lacks; set \
         the same function on it, or call `Import::without_rules` if the events do not need it"
    )]
    MissingRule {
        /// The name of the method, such as `key`.
        rule: &'static str,
    },
    /// An event has no tenant, and the endpoint's deliveries have one. Nothing was imported.
    #[error(
        "event {position} has no tenant, so it could not be matched with its delivery; every \
         delivery to this endpoint has one"
    )]
    NoTenant {
        /// Its position in the list, from 1.
        position: usize,
    },
    /// An event lacks the [scope](Import::id_scope) of its id. Nothing was imported.
    #[error(
        "event {position} has no id scope, so it could not be matched with its delivery; set \
         `Import::id_scope`, which for Pub/Sub is the full name of the subscription"
    )]
    NoIdScope {
        /// Its position in the list, from 1.
        position: usize,
    },
    /// The store failed. Some events may have been imported, and importing them again is harmless.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Import {
    /// One event, in the JSON that the provider would have delivered. Its id and type are read
    /// from there.
    pub fn new(provider: Provider, json: impl Into<Bytes>) -> Self {
        Self {
            provider,
            json: json.into(),
            tenant: None,
            id: None,
            id_scope: None,
            skips_rules: false,
            event_type: None,
            headers: HeaderMap::new(),
        }
    }

    /// The tenant that the event's delivery would have had.
    pub fn tenant(self, tenant: &str) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// The event's id, for a provider that sends it in a header.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// What the id is unique within, for a provider whose verifier
    /// [sets that](crate::provider::Proof::id_scope). For Pub/Sub it is the subscription, as in
    /// `projects/shop/subscriptions/orders`.
    pub fn id_scope(self, scope: impl Into<String>) -> Self {
        Self { id_scope: Some(scope.into()), ..self }
    }

    /// Imports the event even if the endpoint has had a `key`, `one_at_a_time` or `lane` that the
    /// importing inbox lacks. If that `key` applies to the event, the event is handled twice.
    pub fn without_rules(self) -> Self {
        Self { skips_rules: true, ..self }
    }

    /// The event's type, for a provider that sends it in a header.
    pub fn event_type(self, event_type: impl Into<String>) -> Self {
        Self { event_type: Some(event_type.into()), ..self }
    }

    /// A header that the event's delivery would have had. It is stored with the event. Give those
    /// that your [`key`](Inbox::key), `one_at_a_time`, `lane` or handler reads.
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.append(name, value);
        self
    }

    pub(crate) fn to_webhook(&self, position: usize) -> Result<VerifiedWebhook, ImportError> {
        let provider = &self.provider;
        let (request, json) =
            (View::head(&self.headers), str::from_utf8(&self.json).unwrap_or_default());
        let view = request.item(json);
        if !view.document().and_then(|json| json.get(&[])).is_some_and(|json| json.starts_with('{'))
        {
            return Err(ImportError::NotJson { position });
        }
        let id =
            self.id.clone().filter(|id| !id.trim().is_empty()).or_else(|| provider.own_id(&view));
        let id = id.ok_or(ImportError::NoId { position })?;
        let event_type = self.event_type.clone().or_else(|| provider.event_type(&view));
        let (name, headers) = (provider.name().to_owned(), PackedHeaders::pack(&self.headers));
        let webhook =
            VerifiedWebhook::trusted(name, headers, self.json.clone(), self.tenant.clone(), None);
        let scope = self.id_scope.clone().map_or_else(|| provider.scope(&view), IdScope::Within);
        Ok(webhook.with_identity(id, scope, event_type))
    }

    /// Checks that `stored`, which an inbox with `own_rules` made of this import, has the key that
    /// its delivery would have at `endpoint`.
    fn check_rules(
        &self,
        position: usize,
        stored: &StoredEvent,
        own_rules: Rules,
        endpoint: &Endpoint,
    ) -> Result<(), ImportError> {
        // Until the first delivery, the workers' inboxes are the only evidence of the rules.
        let rules = match endpoint.receiver_rules.has_deliveries() {
            true => endpoint.receiver_rules,
            false => endpoint.worker_rules,
        };
        if let Some(rule) = rules.find_missing_from(own_rules).filter(|_| !self.skips_rules) {
            return Err(ImportError::MissingRule { rule });
        }
        let needs_tenant = rules.intersects(Rules::TENANT) && !rules.intersects(Rules::NO_TENANT);
        if needs_tenant && stored.tenant.is_none() {
            return Err(ImportError::NoTenant { position });
        }
        let provider = &self.provider.0;
        let needs_scope = provider.has_verifier_id_scope
            || (provider.verifier.is_some() && rules.intersects(Rules::ID_SCOPE));
        if needs_scope && stored.business_key.is_none() && stored.former_key.is_none() {
            return Err(ImportError::NoIdScope { position });
        }
        Ok(())
    }
}

impl<S: InboxStore> Inbox<S> {
    /// Stores events that you fetched yourself, such as those that Stripe's `/v1/events` lists
    /// after an outage, and returns how many were new. Give the oldest first.
    ///
    /// An imported event and its delivery count as one, whichever comes first. No layer sees it, so
    /// leave out the types that your `event_types` would drop.
    ///
    /// ```
    /// use tower_webhook::{Inbox, Provider, inbox::Import, store::MemoryStore};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let inbox = Inbox::new("stripe", MemoryStore::new());
    /// let event = Import::new(Provider::stripe(), r#"{"id":"evt_1","type":"invoice.paid"}"#);
    /// assert_eq!(inbox.import([event.clone(), event]).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If an event is not a JSON object or has no id, or if the store fails. Also if an event
    /// would not be matched with its delivery, because it lacks the tenant or the id scope, or this
    /// inbox lacks a `key`, `one_at_a_time` or `lane` that the receiving inbox has.
    pub async fn import(
        &self,
        events: impl IntoIterator<Item = Import>,
    ) -> Result<usize, ImportError> {
        let events: Vec<Import> = events.into_iter().collect();
        let endpoint = store_within(STORE_DEADLINE, self.store.endpoint(self.endpoint())).await?;
        let options = self.options.load();
        let stored = (1..).zip(events).map(|(position, import)| {
            let webhook = import.to_webhook(position)?;
            let names: Vec<&HeaderName> = import.headers.keys().collect();
            let event = options.event(&webhook, webhook.packed_headers().only(names.into_iter()));
            import.check_rules(position, &event, options.get_rules(), &endpoint)?;
            Ok(StoredEvent { origin: Origin::Import, ..event })
        });
        let stored: Vec<_> = stored.collect::<Result<_, ImportError>>()?;
        let mut new = 0;
        for events in stored.chunks(EVENTS_PER_COMMIT) {
            new += self.commit(events.to_vec()).await?;
        }
        Ok(new)
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Import").field("provider", &self.provider).finish_non_exhaustive()
    }
}
