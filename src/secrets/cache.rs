//! Keys that a provider publishes, and the limits on fetching them.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::Instant;

use super::fetch::{self, Fetcher};
use crate::error::BoxError;
use crate::runtime::lock;
use crate::verify::VerifyError;

const MOST_ENTRIES: usize = 1000;
/// After this a document is fetched again in the background. It serves until that succeeds.
const FRESH_FOR: Duration = Duration::from_secs(3600);
/// After this, as when no request came for days, it serves only once a fetch has failed.
const TRUSTED_FOR: Duration = Duration::from_secs(24 * 3600);
/// The least time between two fetches of one document.
const COOLDOWN: Duration = Duration::from_secs(10);
/// Anyone can name a new key, so each host gets this many fetches of unknown documents a minute.
const FETCHES_PER_WINDOW: u32 = 6;
const WINDOW: Duration = Duration::from_secs(60);

/// Fetches providers' keys and certificates, and keeps them. Clones share one cache.
///
/// By default all [`Secrets`](super::Secrets) share one that uses `reqwest`. This crate chooses no
/// TLS stack, so add `reqwest` 0.13 to your dependencies, with its default features. To go through
/// a proxy or to run offline, give another to
/// [`Secrets::with_key_cache`](super::Secrets::with_key_cache).
///
/// A fetch follows no redirect, and may take 3 s and 64 KiB. Each host is asked for at most 6
/// unknown documents a minute, and for a known one at most every 10 s. The cache keeps 1,000
/// documents, refreshes each after an hour, and keeps the old one if that fails.
#[derive(Clone)]
pub struct KeyCache(Arc<Shared>);

struct Shared {
    source: Source,
    table: Mutex<Table>,
}

enum Source {
    Fetcher(Fetcher),
    Offline(HashMap<String, Bytes>),
}

#[derive(Default)]
struct Table {
    entries: HashMap<Name, watch::Sender<Entry>>,
    /// For each host, when its window began and how many fetches it has had since.
    windows: HashMap<String, (Instant, u32)>,
}

/// The URL, the body of a POST, and what the answer is parsed into.
type Name = (String, Option<String>, TypeId);
type Parsed = Arc<dyn Any + Send + Sync>;

#[derive(Clone)]
struct Entry {
    document: Option<(Parsed, Instant)>,
    asked_at: Instant,
    /// How the last fetch ended, or `None` while it runs.
    result: Option<Result<(), VerifyError>>,
}

impl KeyCache {
    /// Fetches with your own function, which must follow no redirect and read at most 64 KiB.
    pub fn new<F, E>(fetch: impl Fn(http::Request<Bytes>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<http::Response<Bytes>, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Self::with(Source::Fetcher(Arc::new(move |request| {
            let answer = fetch(request);
            Box::pin(async move { answer.await.map_err(Into::<BoxError>::into) })
        })))
    }

    /// Fetches with a client of your own, which may have a proxy or a private authority.
    ///
    /// # Errors
    ///
    /// If the client cannot be built.
    pub fn with_client(client: reqwest::ClientBuilder) -> reqwest::Result<Self> {
        let client = fetch::build(client)?;
        Ok(Self::new(move |request| fetch::send(client.clone(), request)))
    }

    /// Makes no connection. Each URL serves the given document, and any other has no key.
    pub fn offline(
        documents: impl IntoIterator<Item = (impl Into<String>, impl Into<Bytes>)>,
    ) -> Self {
        let documents = documents.into_iter().map(|(url, body)| (url.into(), body.into()));
        Self::with(Source::Offline(documents.collect()))
    }

    /// The parsed document at `url`, for a [`Verifier`](crate::provider::Verifier). If the URL
    /// comes from a request, check its host and path first. With `json`, the fetch is a POST.
    ///
    /// A cached document that lacks what `has_key` looks for is fetched again.
    ///
    /// # Errors
    ///
    /// [`VerifyError::UnknownKey`] if the source has no such key, and
    /// [`VerifyError::Unavailable`] if it cannot be asked now.
    pub async fn get<T: Send + Sync + 'static>(
        &self,
        url: &str,
        json: Option<String>,
        parse: fn(&[u8]) -> Option<T>,
        has_key: impl Fn(&T) -> bool,
    ) -> Result<Arc<T>, VerifyError> {
        let usable = |entry: &Entry| {
            let document = Arc::clone(&entry.document.as_ref()?.0).downcast().ok();
            document.filter(|document: &Arc<T>| has_key(document))
        };
        let name = (url.to_owned(), json, TypeId::of::<T>());
        let mut updates = {
            let mut table = lock(&self.0.table);
            let known = table.entries.get(&name).map(|sender| sender.borrow().clone());
            let found = known.as_ref().and_then(usable);
            match (known, found) {
                (Some(entry), Some(found)) if !entry.is_older_than(TRUSTED_FOR) => {
                    if entry.is_older_than(FRESH_FOR) && entry.may_ask(COOLDOWN) {
                        self.start(&mut table, name, parse).ok();
                    }
                    return Ok(found);
                }
                (Some(Entry { result: None, .. }), _) => table.entries[&name].subscribe(),
                (Some(entry), Some(found)) if !entry.may_ask(COOLDOWN) => return Ok(found),
                (Some(entry), _) if !entry.may_ask(entry.patience()) => {
                    // The key may have been published since the last fetch.
                    entry.result.unwrap_or(Ok(()))?;
                    return Err(self.too_soon());
                }
                _ => self.start(&mut table, name, parse)?,
            }
        };
        let entry = updates.wait_for(|entry| entry.result.is_some()).await;
        let entry = entry.map_err(VerifyError::unavailable)?.clone();
        usable(&entry).ok_or(entry.result.and_then(Result::err).unwrap_or(VerifyError::UnknownKey))
    }

    fn with(source: Source) -> Self {
        Self(Arc::new(Shared { source, table: Mutex::default() }))
    }

    fn too_soon(&self) -> VerifyError {
        match self.0.source {
            Source::Offline(_) => VerifyError::UnknownKey,
            Source::Fetcher(_) => VerifyError::unavailable(
                "the key is unknown, and too many unknown keys were asked for just now",
            ),
        }
    }

    /// The fetch has a task of its own, so that a sender who hangs up cannot waste it.
    fn start<T: Send + Sync + 'static>(
        &self,
        table: &mut Table,
        name: Name,
        parse: fn(&[u8]) -> Option<T>,
    ) -> Result<watch::Receiver<Entry>, VerifyError> {
        let read = move |body: Bytes| match parse(&body) {
            Some(document) => Ok(Arc::new(document) as Parsed),
            None => Err(VerifyError::unavailable("the key source's answer holds no key")),
        };
        let fetcher = match &self.0.source {
            Source::Fetcher(fetcher) => Arc::clone(fetcher),
            Source::Offline(documents) => {
                let body = documents.get(&name.0).ok_or(VerifyError::UnknownKey)?.clone();
                let pending = table.begin(name);
                pending.end(read(body));
                return Ok(pending.0.subscribe());
            }
        };
        let runtime = Handle::try_current().map_err(VerifyError::unavailable)?;
        let is_known = table.entries.get(&name).is_some_and(|e| e.borrow().document.is_some());
        if !is_known && !table.spend(fetch::host(&name.0)) {
            return Err(self.too_soon());
        }
        let (url, json, pending) = (name.0.clone(), name.1.clone(), table.begin(name));
        let updates = pending.0.subscribe();
        runtime.spawn(async move {
            pending.end(fetch::fetch(&fetcher, &url, json).await.and_then(read))
        });
        Ok(updates)
    }
}

impl Default for KeyCache {
    fn default() -> Self {
        Self::new(fetch::send_by_default)
    }
}

impl fmt::Debug for KeyCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyCache").finish_non_exhaustive()
    }
}

impl Entry {
    fn is_older_than(&self, age: Duration) -> bool {
        self.document.as_ref().is_some_and(|(_, at)| at.elapsed() >= age)
    }

    fn may_ask(&self, after: Duration) -> bool {
        self.result.is_some() && self.asked_at.elapsed() >= after
    }

    /// A miss is remembered for longer than a failure.
    fn patience(&self) -> Duration {
        let is_miss = self.document.is_none() && self.result == Some(Err(VerifyError::UnknownKey));
        if is_miss { WINDOW } else { COOLDOWN }
    }
}

impl Table {
    fn spend(&mut self, host: &str) -> bool {
        self.windows.retain(|_, (began, _)| began.elapsed() < WINDOW);
        let (_, count) = self.windows.entry(host.to_owned()).or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= FETCHES_PER_WINDOW
    }

    /// A full table first evicts the entries that hold no key, so that requests naming unknown keys
    /// cannot push real keys out.
    fn begin(&mut self, name: Name) -> Pending {
        if self.entries.len() >= MOST_ENTRIES && !self.entries.contains_key(&name) {
            let rank = |entry: &Entry| (entry.document.is_some(), entry.asked_at);
            let first = self.entries.iter().min_by_key(|(_, sender)| rank(&sender.borrow()));
            first.map(|(name, _)| name.clone()).and_then(|name| self.entries.remove(&name));
        }
        let new = || Entry { document: None, asked_at: Instant::now(), result: None };
        let sender = self.entries.entry(name).or_insert_with(|| watch::Sender::new(new()));
        sender.send_modify(|entry| *entry = Entry { document: entry.document.take(), ..new() });
        Pending(sender.clone())
    }
}

/// A fetch that is under way.
struct Pending(watch::Sender<Entry>);

impl Pending {
    fn end(&self, result: Result<Parsed, VerifyError>) {
        self.0.send_if_modified(|entry| {
            let is_waiting = entry.result.is_none();
            if is_waiting {
                // Keep the old document during an outage, but not if the source has withdrawn it.
                entry.document.take_if(|_| matches!(result, Err(VerifyError::UnknownKey)));
                entry.result = Some(result.map(|new| entry.document = Some((new, Instant::now()))));
            }
            is_waiting
        });
    }
}

/// The fetcher may panic, or its runtime may stop.
impl Drop for Pending {
    fn drop(&mut self) {
        self.end(Err(VerifyError::unavailable("the fetch of the keys was interrupted")));
    }
}
