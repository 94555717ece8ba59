//! Which events a request holds, and what each is called.

use std::collections::BTreeSet;
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::{Provider, Source};
use crate::payload::{View, json};
use crate::runtime::{lock, random};

/// Where a request holds several events, for
/// [`ProviderBuilder::batch_with`](super::ProviderBuilder::batch_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    pub(crate) array: Vec<String>,
    pub(crate) inner: Vec<String>,
    pub(crate) usually_single: bool,
    pub(crate) id_and_type: Option<(Source, Source)>,
    /// Reported when the provider is built.
    pub(super) problem: Option<String>,
}

impl Batch {
    /// The array is at this JSON pointer, or is the whole body for `""`.
    pub fn at(pointer: &str) -> Self {
        let (array, problem) = path(pointer);
        Self { array, inner: Vec::new(), usually_single: false, id_and_type: None, problem }
    }

    /// Each item wraps its event, which is at this pointer.
    pub fn inside(self, pointer: &str) -> Self {
        let (inner, problem) = path(pointer);
        Self { inner, problem: self.problem.or(problem), ..self }
    }

    /// The array usually holds a single event. `DedupLayer` then accepts such a request.
    pub fn usually_single(self) -> Self {
        Self { usually_single: true, ..self }
    }

    /// Where an item's id and type are, if not where those of the provider's other requests are.
    pub fn identified_by(self, id: Source, event_type: Source) -> Self {
        Self { id_and_type: Some((id, event_type)), ..self }
    }
}

fn path(pointer: &str) -> (Vec<String>, Option<String>) {
    match json::pointer(pointer) {
        Some(path) => (path, None),
        None => (Vec::new(), Some(format!("{pointer:?} is not a JSON pointer"))),
    }
}

/// Whether an event's id is unique by itself, and if not, what else goes into its key.
pub(crate) enum IdScope {
    /// The id is enough.
    None,
    /// The id is unique only together with this.
    Within(String),
    /// Nothing tells a repeat from a new event, so each delivery counts as new, by this number.
    Unique(String),
}

impl Provider {
    /// The JSON of each event, if this request is a batch.
    pub(crate) fn items<'v>(&self, view: &'v View<'_>) -> Option<Vec<&'v str>> {
        let batch = self.0.batch.as_ref()?;
        let document = view.document()?;
        let mut items = json::items(document.get(&batch.array)?)?;
        if !batch.inner.is_empty() {
            for item in &mut items {
                let wrapper = json::Document::scan(item.as_bytes().into())?;
                *item = &item[json::range_in(item.as_bytes(), wrapper.get(&batch.inner)?)];
            }
        }
        Some(items)
    }

    /// The id of a request. A batch of one has its event's id.
    pub(crate) fn request_id(&self, view: &View<'_>) -> String {
        match self.items(view).as_deref() {
            Some([only]) => self.event_id(&view.item(only)),
            _ => self.event_id(view),
        }
    }

    /// The type of a request. A batch has one if all its events agree.
    pub(crate) fn request_type(&self, view: &View<'_>) -> Option<String> {
        let Some(items) = self.items(view) else {
            return self.event_type(view);
        };
        let mut types = items.iter().map(|item| self.event_type(&view.item(item)));
        let first = types.next()?;
        types.all(|other| other == first).then_some(first)?
    }

    pub(crate) fn event_id(&self, view: &View<'_>) -> String {
        self.own_id(view).unwrap_or_else(|| {
            let mut hash = Sha256::new();
            if self.signs_url() {
                hash.update(view.url);
                hash.update("\n");
            }
            const_hex::encode(hash.chain_update(view.content()).finalize())
        })
    }

    pub(crate) fn event_type(&self, view: &View<'_>) -> Option<String> {
        filled(self.sources(view).1, view)
    }

    /// The scope of the id of a request. A batch of one has its event's.
    pub(crate) fn request_id_scope(&self, view: &View<'_>) -> IdScope {
        match self.items(view).as_deref() {
            Some([only]) => self.id_scope(&view.item(only)),
            _ => self.id_scope(view),
        }
    }

    pub(crate) fn id_scope(&self, view: &View<'_>) -> IdScope {
        if self.own_id(view).is_some() {
            self.scope(view)
        } else if self.0.hash_identifies.is_some_and(|holds| holds(view)) {
            IdScope::None
        } else {
            self.warn_of_missing_id(self.sources(view).0);
            IdScope::Unique(format!("{:x}-{:x}", random(), random()))
        }
    }

    /// Logs once for each provider name, because a wrong `source` disables deduplication.
    fn warn_of_missing_id(&self, source: &Source) {
        static WARNED_PROVIDERS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        if !source.places.is_empty() && lock(&WARNED_PROVIDERS).insert(self.name().to_owned()) {
            tracing::warn!(
                provider = self.name(),
                source = %source.name(),
                "an event has no id at the configured source, so its duplicates are not detected"
            );
        }
    }

    /// The scope of the id of an event that has an id.
    pub(crate) fn scope(&self, view: &View<'_>) -> IdScope {
        let read = |scope: &Source| IdScope::Within(filled(scope, view).unwrap_or_default());
        self.0.id_scope.as_ref().map_or(IdScope::None, read)
    }

    /// U+FFFD stands for any bytes of a form that are not UTF-8, and would merge different ids.
    pub(crate) fn own_id(&self, view: &View<'_>) -> Option<String> {
        let is_damaged = |id: &String| id.contains(char::REPLACEMENT_CHARACTER) && view.is_form();
        filled(self.sources(view).0, view).filter(|id| !is_damaged(id))
    }

    fn sources(&self, view: &View<'_>) -> (&Source, &Source) {
        match self.0.batch.as_ref().and_then(|batch| batch.id_and_type.as_ref()) {
            Some((id, event_type)) if view.is_item => (id, event_type),
            _ => (&self.0.id, &self.0.event_type),
        }
    }
}

/// A blank value names nothing; as an id it would merge different events.
fn filled(source: &Source, view: &View<'_>) -> Option<String> {
    let value = source.read(view)?;
    (!value.trim().is_empty()).then(|| value.into_owned())
}
