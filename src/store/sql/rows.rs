//! Reads rows from either database.

use std::time::Duration;

use sqlx::{ColumnIndex, Decode, Row, Type};

use crate::inbox::store::{Claimed, Completion, Group, Lease, Origin, Queue, State, get_own_lane};
use crate::inbox::{HistoryEntry, StoredEvent, Summary};
use crate::store::{StoreError, from_unix};
use crate::verify::EventKey;

/// What [`event`] reads from `webhook_inbox_events e` and its state `s`, except for the body that
/// must follow.
pub(crate) const EVENT: &str = "e.key, e.endpoint, e.tenant, e.provider, e.id, e.business_key, \
    e.event_type, e.order_key, e.signed_at, e.headers, s.lane, e.parent, e.imported";

/// What [`state`] reads from `webhook_inbox_states s`.
pub(crate) const STATE: &str = "s.number, s.token, s.status, s.queue, s.order_key, s.attempts, \
    s.failures, s.crashes, s.waited, s.note, s.replayed, s.needs_force, s.pruned, s.erased, s.lane, \
    s.isolated";
pub(super) const STATE_COLUMNS: usize = 16;

/// The number, the note and the follow-ups of the completion of `webhook_inbox_states s`.
pub(super) const COMPLETION: &str = "
    (SELECT number FROM webhook_completions c WHERE c.number = s.number AND c.token = s.token),
    (SELECT note FROM webhook_completions c WHERE c.number = s.number AND c.token = s.token),
    (SELECT follow_ups FROM webhook_completions c WHERE c.number = s.number AND c.token = s.token)";
pub(super) const COMPLETION_COLUMNS: usize = 3;

/// What [`summary`] reads from `webhook_inbox_states s` and `webhook_inbox_events e`.
pub(super) const SUMMARY: &str = "s.number, e.endpoint, e.tenant, e.id, e.event_type, s.status, \
    s.attempts, s.note, e.received_at, s.updated_at, s.due_at, s.pruned, s.needs_force, s.token, \
    s.erased";
pub(super) const SUMMARY_COLUMNS: usize = 15;

/// Spares generic code the bounds that sqlx asks for.
pub(crate) trait Columns: Send {
    fn maybe_int(&self, index: usize) -> Result<Option<i64>, StoreError>;
    fn maybe_text(&self, index: usize) -> Result<Option<String>, StoreError>;
    fn bytes(&self, index: usize) -> Result<Vec<u8>, StoreError>;
    fn flag(&self, index: usize) -> Result<bool, StoreError>;

    fn int(&self, index: usize) -> Result<i64, StoreError> {
        Ok(self.maybe_int(index)?.unwrap_or_default())
    }

    fn count(&self, index: usize) -> Result<u32, StoreError> {
        Ok(self.int(index)?.try_into().unwrap_or(u32::MAX))
    }

    fn duration(&self, index: usize) -> Result<Duration, StoreError> {
        Ok(Duration::from_millis(self.int(index)?.unsigned_abs()))
    }

    fn text(&self, index: usize) -> Result<String, StoreError> {
        Ok(self.maybe_text(index)?.unwrap_or_default())
    }

    fn key(&self, index: usize) -> Result<EventKey, StoreError> {
        let bytes = self.bytes(index)?.try_into();
        bytes.map(EventKey::from_bytes).map_err(|_| StoreError::new("a key is not 16 bytes long"))
    }
}

impl<R: Row> Columns for R
where
    usize: ColumnIndex<R>,
    i64: Type<R::Database> + for<'r> Decode<'r, R::Database>,
    bool: Type<R::Database> + for<'r> Decode<'r, R::Database>,
    String: Type<R::Database> + for<'r> Decode<'r, R::Database>,
    Vec<u8>: Type<R::Database> + for<'r> Decode<'r, R::Database>,
{
    fn maybe_int(&self, index: usize) -> Result<Option<i64>, StoreError> {
        Ok(self.try_get(index)?)
    }

    fn maybe_text(&self, index: usize) -> Result<Option<String>, StoreError> {
        Ok(self.try_get(index)?)
    }

    fn bytes(&self, index: usize) -> Result<Vec<u8>, StoreError> {
        Ok(self.try_get(index)?)
    }

    fn flag(&self, index: usize) -> Result<bool, StoreError> {
        Ok(self.try_get(index)?)
    }
}

/// From [`STATE`], the length of the body and [`EVENT`].
pub(crate) fn claimed(row: impl Columns) -> Result<Claimed, StoreError> {
    let body_len = row.count(STATE_COLUMNS)? as usize;
    Ok(Claimed { state: state(&row)?, body_len, event: event(&row, STATE_COLUMNS + 1)? })
}

pub(crate) fn lease(row: &impl Columns) -> Result<Lease, StoreError> {
    Ok(Lease { number: row.int(0)?, token: row.int(1)? })
}

/// From [`STATE`] and [`COMPLETION`].
pub(super) fn state_with_completion(row: &impl Columns) -> Result<State, StoreError> {
    let note = row.maybe_text(STATE_COLUMNS + 1)?;
    let follow_ups = super::completion::follow_ups(row.maybe_text(STATE_COLUMNS + 2)?)?;
    let completion = row.maybe_int(STATE_COLUMNS)?.map(|_| Completion { note, follow_ups });
    Ok(State { completion, ..state(row)? })
}

fn state(row: &impl Columns) -> Result<State, StoreError> {
    let queue = row.text(3)?;
    Ok(State {
        number: row.int(0)?,
        token: row.int(1)?,
        status: row.text(2)?.parse().map_err(StoreError::new)?,
        queue: Queue::ALL.into_iter().find(|known| known.as_str() == queue),
        order_key: row.maybe_int(4)?,
        attempts: row.count(5)?,
        failures: row.count(6)?,
        crashes: row.count(7)?,
        waited: row.duration(8)?,
        note: row.maybe_text(9)?,
        replayed: row.flag(10)?,
        needs_force: row.flag(11)?,
        pruned: row.flag(12)?,
        erased: row.flag(13)?,
        lane: row.text(14)?,
        is_isolated: row.flag(15)?,
        completion: None,
    })
}

pub(super) fn event(row: &impl Columns, first: usize) -> Result<StoredEvent, StoreError> {
    Ok(StoredEvent {
        key: row.key(first)?,
        former_key: None,
        endpoint: row.text(first + 1)?,
        tenant: row.maybe_text(first + 2)?,
        provider: row.text(first + 3)?,
        id: row.text(first + 4)?,
        business_key: row.maybe_text(first + 5)?,
        event_type: row.maybe_text(first + 6)?,
        order_key: row.maybe_int(first + 7)?,
        signed_at: row.maybe_int(first + 8)?.map(from_unix),
        headers: row.text(first + 9)?,
        body: row.bytes(first + 13)?.into(),
        lane: get_own_lane(&row.text(first + 10)?).to_owned(),
        origin: match row.maybe_int(first + 11)? {
            Some(parent) => Origin::FollowUp { parent },
            None if row.flag(first + 12)? => Origin::Import,
            None => Origin::Delivery,
        },
    })
}

pub(super) fn summary(row: &impl Columns) -> Result<Summary, StoreError> {
    Ok(Summary {
        number: row.int(0)?,
        endpoint: row.text(1)?,
        tenant: row.maybe_text(2)?,
        id: row.text(3)?,
        event_type: row.maybe_text(4)?,
        status: row.text(5)?.parse().map_err(StoreError::new)?,
        attempts: row.count(6)?,
        note: row.maybe_text(7)?,
        received_at: from_unix(row.int(8)?),
        updated_at: from_unix(row.int(9)?),
        due_at: row.maybe_int(10)?.map(from_unix),
        pruned: row.flag(11)?,
        needs_force: row.flag(12)?,
        token: row.int(13)?,
        erased: row.flag(14)?,
    })
}

pub(super) fn group(row: &impl Columns) -> Result<Group, StoreError> {
    Ok(Group {
        status: row.text(0)?.parse().map_err(StoreError::new)?,
        pruned: row.flag(1)?,
        erased: row.flag(2)?,
        needs_force: row.flag(3)?,
        error: row.maybe_text(4)?,
        count: row.int(5)?.unsigned_abs(),
    })
}

pub(super) fn history_entry(row: &impl Columns) -> Result<HistoryEntry, StoreError> {
    Ok(HistoryEntry {
        at: from_unix(row.int(0)?),
        attempt: row.count(1)?,
        status: row.text(2)?.parse().map_err(StoreError::new)?,
        note: row.maybe_text(3)?,
    })
}
