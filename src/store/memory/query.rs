use std::collections::BTreeMap;

use super::MemoryStore;
use super::events::Entry;
use crate::inbox::store::{Group, Origin};
use crate::inbox::{Detail, Filter, InboxQuery, Page, Stats, Status, Summary};
use crate::runtime::lock;
use crate::store::{HOUR, StoreError, from_unix, hourly_slot, to_unix};

impl InboxQuery for MemoryStore {
    async fn page(&self, filter: &Filter) -> Result<Page<Summary>, StoreError> {
        let (all, spellings) = (lock(&self.0.events), filter.spellings());
        let matching = all.by_number.values().filter(|entry| entry.matches(filter, &spellings));
        let mut items: Vec<Summary> = match filter.after {
            Some(_) => matching.take(filter.limit).map(Entry::summary).collect(),
            None => matching.rev().take(filter.limit).map(Entry::summary).collect(),
        };
        let last = items.last().filter(|_| items.len() == filter.limit);
        let next = last.map(|last| filter.past(last.number));
        items.sort_unstable_by_key(|event| std::cmp::Reverse(event.number));
        Ok(Page { items, next })
    }

    async fn groups(&self, filter: &Filter) -> Result<Page<Group>, StoreError> {
        let all = self.page(&Filter { limit: usize::MAX, ..filter.clone() }).await?;
        Ok(Page { items: all.items.iter().map(Group::from).collect(), next: None })
    }

    async fn follow_ups(&self, numbers: &[i64]) -> Result<Vec<Summary>, StoreError> {
        let is_wanted = |entry: &&Entry| matches!(entry.event.origin, Origin::FollowUp { parent } if numbers.contains(&parent));
        Ok(lock(&self.0.events).by_number.values().filter(is_wanted).map(Entry::summary).collect())
    }

    async fn detail(&self, number: i64) -> Result<Option<Detail>, StoreError> {
        Ok(lock(&self.0.events).by_number.get(&number).map(|entry| Detail {
            summary: entry.summary(),
            event: entry.event.clone(),
            history: entry.history.clone(),
        }))
    }

    async fn stats(&self) -> Result<Vec<Stats>, StoreError> {
        let (now, all) = (self.now_millis(), lock(&self.0.events));
        let mut endpoints: BTreeMap<&str, Stats> =
            all.endpoints.keys().map(|name| (name.as_str(), Stats::default())).collect();
        for entry in all.by_number.values() {
            let stats = endpoints.entry(&entry.event.endpoint).or_default();
            stats.last_arrival = Some(from_unix(entry.received_at));
            stats.counts[entry.state.status as usize] += 1;
            if entry.is_unhandled() {
                let event_type = entry.event.event_type.clone().unwrap_or_default();
                *stats.unhandled.entry(event_type).or_default() += 1;
            }
            if matches!(entry.state.status, Status::Received | Status::Failed) {
                stats.oldest_waiting.get_or_insert(from_unix(entry.received_at));
            }
            if let Some(slot) =
                hourly_slot(&mut stats.hourly, now / HOUR - entry.received_at / HOUR)
            {
                *slot += 1;
            }
        }
        let named = |(name, stats): (&str, Stats)| Stats {
            endpoint: name.to_owned(),
            paused_at: all.paused_at.get(name).copied(),
            ..stats
        };
        Ok(endpoints.into_iter().map(named).collect())
    }
}

impl Entry {
    fn matches(&self, filter: &Filter, spellings: &[String]) -> bool {
        let Self { event, state, .. } = self;
        let is_id = |id: &String| *id == event.id || Some(id) == event.business_key.as_ref();
        let has_a_spelling = || {
            let body = event.body.to_ascii_lowercase();
            spellings.iter().any(|text| memchr::memmem::find(&body, text.as_bytes()).is_some())
        };
        filter.before.is_none_or(|before| state.number < before)
            && filter.after.is_none_or(|after| state.number > after)
            && filter.id.as_ref().is_none_or(is_id)
            && filter.endpoint.as_ref().is_none_or(|endpoint| *endpoint == event.endpoint)
            && (filter.tenant.is_none() || filter.tenant == event.tenant)
            && filter.status.is_none_or(|status| status == state.status)
            && (!filter.unhandled || self.is_unhandled())
            && (filter.event_type.is_none() || filter.event_type == event.event_type)
            && filter.since.is_none_or(|time| self.received_at >= to_unix(time))
            && filter.until.is_none_or(|time| self.received_at < to_unix(time))
            && filter.unchanged_since.is_none_or(|time| self.updated_at < to_unix(time))
            && filter.allows_cause(state.status, state.note.as_deref())
            && (filter.containing.is_none() || has_a_spelling())
    }

    fn summary(&self) -> Summary {
        Summary {
            number: self.state.number,
            endpoint: self.event.endpoint.clone(),
            tenant: self.event.tenant.clone(),
            id: self.event.id.clone(),
            event_type: self.event.event_type.clone(),
            status: self.state.status,
            attempts: self.state.attempts,
            note: self.state.note.clone(),
            received_at: from_unix(self.received_at),
            updated_at: from_unix(self.updated_at),
            due_at: self.due_at.map(from_unix),
            pruned: self.state.pruned,
            erased: self.state.erased,
            needs_force: self.state.needs_force,
            token: self.state.token,
        }
    }
}
