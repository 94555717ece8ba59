//! Stores events from a file.

use std::collections::{BTreeSet, HashMap};

use serde_json::value::RawValue;
use serde_json::{Deserializer, json};
use tower_webhook::inbox::{Import, ImportError, InboxStore, StoredEvent};
use tower_webhook::{Inbox, Provider};

use crate::args::ImportFile;
use crate::events::PAGE;
use crate::{Answer, Error, output, settings};

pub(crate) async fn run(
    store: &impl InboxStore,
    endpoint: Option<&str>,
    args: ImportFile,
    json: bool,
) -> Answer {
    let text = String::from_utf8(settings::file(&args.file)?)
        .map_err(|_| Error::wrong_call("the file is not UTF-8; save it again as UTF-8"))?;
    let events = events(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::wrong_call(format!("the file is not JSON: {error}")))?;

    let (imported, endpoints) = match (&args.provider, endpoint) {
        (None, _) => store_exported(store, endpoint, &events).await?,
        (Some(_), None) => return Err(Error::wrong_call("give --endpoint too")),
        (Some(name), Some(endpoint)) => {
            let provider = settings::provider(name, &args.set)?;
            let imported = store_fetched(store, endpoint, provider, &args, &events).await?;
            (imported, BTreeSet::from([endpoint.to_owned()]))
        }
    };
    let duplicates = events.len() - imported;
    let object = json!({ "endpoint": endpoint, "imported": imported, "duplicates": duplicates });
    output::either(json, object, &format!("{imported} imported, {duplicates} already stored."));
    for endpoint in endpoints {
        if store.endpoint(&endpoint).await?.retention.is_none() {
            output::note(&format!("No worker has run for {endpoint:?} yet. Is that name right?"));
        }
    }
    Ok(true)
}

/// Returns how many were new.
async fn store_fetched(
    store: &impl InboxStore,
    endpoint: &str,
    provider: Provider,
    args: &ImportFile,
    events: &[&RawValue],
) -> Result<usize, Error> {
    if events.first().is_some_and(|first| exported(first).is_some()) {
        return Err(Error::wrong_call(
            "these events come from `events export`; leave out --provider",
        ));
    }
    if store.endpoint(endpoint).await?.has_rules && !args.without_rules {
        return Err(Error::failed(format!(
            "the inbox {endpoint:?} has a `key`, `one_at_a_time`, `lane` or `event_types`, which only \
             the application can apply; call `Inbox::import` there. If these events need none of \
             them, add --without-rules"
        )));
    }
    let imports = events.iter().map(|event| {
        let import = Import::new(provider.clone(), event.get().to_owned());
        let import = if args.without_rules { import.without_rules() } else { import };
        args.tenant.iter().fold(import, |import, tenant| import.tenant(tenant))
    });
    Inbox::new(endpoint, store.clone()).import(imports).await.map_err(|error| match error {
        ImportError::Store(error) => error.into(),
        error @ ImportError::NoTenant { .. } => Error::failed(format!("{error}; add --tenant")),
        error => Error::failed(format!("{error}; nothing was imported")),
    })
}

/// Returns how many were new, and their endpoints. An export holds the results of the application's
/// rules, so it can go into any inbox.
async fn store_exported(
    store: &impl InboxStore,
    only_endpoint: Option<&str>,
    events: &[&RawValue],
) -> Result<(usize, BTreeSet<String>), Error> {
    let read = |(position, json): (usize, &&RawValue)| match exported(json) {
        Some(event) if only_endpoint.is_none_or(|only| only == event.endpoint) => Ok(event),
        Some(event) => Err(Error::wrong_call(format!(
            "event {position} belongs to the endpoint {:?}; leave out --endpoint",
            event.endpoint
        ))),
        None => Err(Error::wrong_call(format!(
            "event {position} does not come from `events export`; for events that you fetched from \
             the provider, give --provider and --endpoint"
        ))),
    };
    let events: Vec<StoredEvent> = (1..).zip(events).map(read).collect::<Result<_, _>>()?;
    if events.is_empty() {
        return Err(Error::failed("there are no events to import"));
    }
    let mut imported = 0;
    for events in events.chunks(PAGE) {
        imported += store.insert(events, None).await?.new.len();
    }
    Ok((imported, events.into_iter().map(|event| event.endpoint).collect()))
}

fn exported(json: &RawValue) -> Option<StoredEvent> {
    StoredEvent::from_export(&serde_json::from_str(json.get()).ok()?)
}

/// Each value in the file is an event, an array of events, or a page of Stripe's list.
fn events(text: &str) -> serde_json::Result<Vec<&RawValue>> {
    let (mut events, mut listed) = (Vec::new(), Vec::new());
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value?;
        let members: HashMap<String, &RawValue> =
            serde_json::from_str(value.get()).unwrap_or_default();
        match (members.get("object").map(|kind| kind.get()), members.get("data")) {
            (Some(r#""list""#), Some(page)) => listed.extend(items(page)?),
            _ if value.get().starts_with('[') => events.extend(items(value)?),
            _ => events.push(value),
        }
    }
    // Stripe lists the newest first.
    events.extend(listed.into_iter().rev());
    Ok(events)
}

fn items(array: &RawValue) -> serde_json::Result<Vec<&RawValue>> {
    serde_json::from_str(array.get())
}
