use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::MemoryStore;
use super::events::{Entry, Events};
use crate::inbox::store::{
    BeginRequest, Change, Claim, ClaimRequest, Claimed, Committed, Completion, Endpoint,
    EndpointUpdate, Inserted, Interruption, Lease, Overdue, OverdueRequest, Queue, Retention,
    Rules, State, StateStore, TransactionError, WorkerRecord,
};
use crate::inbox::{InboxStore, StoredEvent, lifecycle};
use crate::runtime::lock;
use crate::store::{StoreError, from_unix, millis, to_unix};

impl StateStore for MemoryStore {
    async fn states(&self, numbers: &[i64]) -> Result<Vec<State>, StoreError> {
        let all = lock(&self.0.events);
        Ok(numbers.iter().filter_map(|n| Some(all.by_number.get(n)?.state.clone())).collect())
    }

    async fn apply(&self, changes: &[Change]) -> Result<Vec<i64>, StoreError> {
        let (now, mut all) = (self.now_millis(), lock(&self.0.events));
        let applied = changes.iter().filter(|change| all.apply(change, now));
        let applied = applied.map(|change| change.state.number).collect();
        changes.iter().for_each(|change| all.pass_turn(change.state.order_key));
        Ok(applied)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(from_unix(self.now_millis()))
    }

    async fn update_endpoint(&self, name: &str, update: EndpointUpdate) -> Result<(), StoreError> {
        let now = from_unix(self.now_millis());
        let Events { endpoints, paused_at, workers, .. } = &mut *lock(&self.0.events);
        let endpoint = endpoints.entry(name.to_owned()).or_default();
        match update {
            EndpointUpdate::ExtendRetention(new) => {
                let Retention { bodies, keys } = endpoint.retention.unwrap_or(new);
                let extended =
                    Retention { bodies: bodies.max(new.bodies), keys: keys.max(new.keys) };
                endpoint.retention = Some(extended);
            }
            EndpointUpdate::ConfirmRetention => {
                for record in workers.get_mut(name).into_iter().flat_map(|all| all.values_mut()) {
                    record.retention_since = SystemTime::UNIX_EPOCH;
                }
            }
            EndpointUpdate::AddRules { receiver, worker } => {
                endpoint.receiver_rules = endpoint.receiver_rules | receiver;
                endpoint.worker_rules = endpoint.worker_rules | worker;
                endpoint.has_rules |= (receiver | worker).intersects(Rules::IN_CODE);
            }
            EndpointUpdate::Progress => endpoint.progress_at = Some(now),
            EndpointUpdate::Pause => _ = paused_at.entry(name.to_owned()).or_insert(now),
            EndpointUpdate::Resume => {
                paused_at.remove(name);
                endpoint.progress_at = Some(now);
            }
            EndpointUpdate::Probe => {}
        }
        Ok(())
    }
}

impl InboxStore for MemoryStore {
    /// There is no database to write to.
    type Connection = ();
    type Transaction = Box<()>;

    async fn insert(
        &self,
        events: &[StoredEvent],
        claim: Option<Claim>,
    ) -> Result<Inserted, StoreError> {
        let (now, mut all) = (self.now_millis(), lock(&self.0.events));
        if all.last_number == 0 && !events.is_empty() {
            tracing::warn!(
                "this inbox is on a MemoryStore, and loses acknowledged events when the process \
                 stops; outside tests, use SqliteStore or PostgresStore"
            );
        }
        let claim = claim.filter(|_| events.iter().all(|event| !all.is_paused(&event.endpoint)));
        let mut new = Vec::new();
        for event in events {
            if !all.insert(event, now) {
                continue;
            }
            let number = all.last_number;
            if let Some(Claim { token, lease }) = claim {
                let state = State::new(number, None, &event.lane);
                all.apply(&lifecycle::claim(&state, token, lease), now);
            }
            new.push((event.key, number));
        }
        Ok(Inserted { new, is_claimed: claim.is_some() })
    }

    async fn claim(&self, request: ClaimRequest<'_>) -> Result<Vec<Claimed>, StoreError> {
        let (now, mut all) = (self.now_millis(), lock(&self.0.events));
        let due =
            all.next_in_turn(request).into_iter().filter(|_| !all.is_paused(request.endpoint));
        let claims: Vec<(Change, StoredEvent)> = due
            .map(|e| (lifecycle::claim(&e.state, request.token, request.lease), e.event.clone()))
            .collect();
        let claimed = claims.into_iter().map(|(change, mut event)| {
            all.apply(&change, now);
            let body_len = event.body.len();
            if body_len > request.largest_body {
                event.body.clear();
            }
            Claimed { state: change.state, event, body_len }
        });
        Ok(claimed.collect())
    }

    async fn body(&self, number: i64) -> Result<Bytes, StoreError> {
        let all = lock(&self.0.events);
        Ok(all.by_number.get(&number).map(|entry| entry.event.body.clone()).unwrap_or_default())
    }

    async fn renew(&self, leases: &[Lease], length: Duration) -> Result<Vec<Lease>, StoreError> {
        let (now, mut all) = (self.now_millis(), lock(&self.0.events));
        let mut ours = leases.to_vec();
        ours.retain(|lease| {
            all.by_number.get(&lease.number).is_some_and(|e| e.state.lease() == *lease)
        });
        for lease in &ours {
            all.update(lease.number, |e| {
                (e.updated_at, e.due_at) = (now, Some(now + millis(length)))
            });
        }
        Ok(ours)
    }

    async fn renew_worker(&self, endpoint: &str, record: &WorkerRecord) -> Result<(), StoreError> {
        let (now, mut all) = (self.now_millis(), lock(&self.0.events));
        let workers = all.workers.entry(endpoint.to_owned()).or_default();
        workers.entry(record.id).or_insert_with(|| record.clone()).renewed_at = from_unix(now);
        Ok(())
    }

    async fn list_workers(&self, endpoint: &str) -> Result<Vec<WorkerRecord>, StoreError> {
        let all = lock(&self.0.events);
        Ok(all.workers.get(endpoint).into_iter().flat_map(|all| all.values()).cloned().collect())
    }

    async fn claim_dead_notices(
        &self,
        endpoint: &str,
        lease: Duration,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        let now = self.now_millis();
        let Events { by_number, dead_notices, .. } = &mut *lock(&self.0.events);
        let is_ours =
            |number: &i64| by_number.get(number).is_some_and(|e| e.event.endpoint == endpoint);
        let due =
            dead_notices.iter_mut().filter(|(number, due_at)| **due_at <= now && is_ours(number));
        let claimed = due.take(limit).map(|(number, due_at)| {
            *due_at = now + millis(lease);
            *number
        });
        Ok(claimed.collect())
    }

    async fn remove_dead_notice(&self, event: Lease) -> Result<(), StoreError> {
        let mut all = lock(&self.0.events);
        if all.by_number.get(&event.number).is_some_and(|entry| entry.state.lease() == event) {
            all.dead_notices.remove(&event.number);
        }
        Ok(())
    }

    /// This store's clock never goes back, so no event was written in the future.
    async fn overdue(&self, request: OverdueRequest<'_>) -> Result<Vec<Overdue>, StoreError> {
        let OverdueRequest { endpoint, now, skip_lanes, tokens, limit } = request;
        let is_due = |entry: &&Entry| entry.due_at <= Some(to_unix(now));
        let all = lock(&self.0.events);
        let running = all.queue(endpoint, None, "");
        let found = (running.filter(|e| is_due(e) || tokens.contains(&e.state.token)).take(limit))
            .chain(all.queue(endpoint, Some(Queue::Delayed), "").take_while(is_due).take(limit))
            .chain(
                all.queue(endpoint, Some(Queue::Suspect), "")
                    .filter(|entry| {
                        !skip_lanes.iter().any(|range| range.contains(&entry.state.lane))
                    })
                    .take(1)
                    .filter(|_| !all.is_paused(endpoint)),
            );
        let overdue = |entry: &Entry| Overdue {
            state: entry.state.clone(),
            id: entry.event.id.clone(),
            event_type: entry.event.event_type.clone(),
            due_at: from_unix(entry.due_at.unwrap_or_default()),
        };
        Ok(found.map(overdue).collect())
    }

    async fn begin(&self, _: BeginRequest<'_>) -> Result<(Box<()>, Interruption), StoreError> {
        Ok((Box::new(()), Box::pin(std::future::pending())))
    }

    async fn commit(&self, _: Box<()>, success: &Change) -> Result<Committed, TransactionError> {
        match self.apply(std::slice::from_ref(success)).await?.is_empty() {
            true => Err(crate::store::stale().into()),
            false => Ok(Committed::Change),
        }
    }

    /// No database can complete an event in memory, so the statement is one that fails.
    fn completion_sql(&self, _: Lease, _: &Completion) -> String {
        "SELECT * FROM completion_sql_needs_a_sql_store_and_this_is_a_memory_store".to_owned()
    }

    async fn rollback(&self, _: Box<()>) -> Result<(), TransactionError> {
        Ok(())
    }

    async fn endpoint(&self, name: &str) -> Result<Endpoint, StoreError> {
        let all = lock(&self.0.events);
        let queues = Queue::ALL.map(Some).into_iter().chain([None]);
        let due = queues.filter_map(|queue| all.queue(name, queue, "").next()?.due_at);
        let known = all.endpoints.get(name).copied().unwrap_or_default();
        Ok(Endpoint {
            due_since: due.min().map(from_unix),
            is_paused: all.is_paused(name),
            ..known
        })
    }

    async fn prune(
        &self,
        endpoint: &str,
        retention: Retention,
        now: SystemTime,
        limit: usize,
    ) -> Result<usize, StoreError> {
        let Events { by_number, keys, workers, .. } = &mut *lock(&self.0.events);
        if let Some(workers) = workers.get_mut(endpoint) {
            workers.retain(|_, record| now <= record.renewed_at + WorkerRecord::LIFETIME);
        }
        let is_past = |entry: &Entry, age: Duration| {
            entry.event.endpoint == endpoint
                && entry.is_prunable()
                && entry.updated_at <= to_unix(now) - millis(age)
        };

        let mut erased = 0;
        let bodies = retention.bodies.min(retention.keys);
        let with_body = by_number.values_mut().filter(|e| !e.state.pruned && is_past(e, bodies));
        for entry in with_body.take(limit) {
            (entry.state.pruned, entry.state.token) = (true, !entry.state.token);
            (entry.event.headers, entry.event.body) = Default::default();
            erased += 1;
        }
        let old = by_number.extract_if(.., |_, e| e.state.pruned && is_past(e, retention.keys));
        for (_, entry) in old.take(limit) {
            keys.remove(&entry.event.key);
            erased += 1;
        }
        Ok(erased)
    }
}
