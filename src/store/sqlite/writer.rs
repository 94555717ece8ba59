//! All of a process's writes queue for one connection. Left to SQLite's busy handler, a few busy
//! workers would shut intake out.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sqlx::SqlitePool;
use sqlx::sqlite::SqliteRow;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::connection::WriteConnection;
use super::handler_queue::{Handler, HandlerQueue};
use super::statements::Statement;
use super::{SqliteTransaction, group};
use crate::inbox::store::BeginRequest;
use crate::runtime::lock;
use crate::store::StoreError;

/// After a stretch of back-to-back transactions, a pause lets other processes write.
const STRETCH: Duration = Duration::from_millis(40);
const PAUSE: Duration = Duration::from_millis(3);

/// For its first 100 ms, SQLite's busy handler tries again at least this often. Stretches and
/// pauses of this length therefore let the application's own connections in.
const BUSY_HANDLER_INTERVAL: Duration = Duration::from_millis(27);

/// Limits `Queue::undone`. If another process runs an event again, its entry here is never removed.
const MOST_REMEMBERED: usize = 10_000;

/// A task commits what is waiting, and runs only while anything is.
pub(super) struct Writer {
    application: SqlitePool,
    /// SQL to run on each new connection.
    prelude: &'static str,
    pub(super) queue: Mutex<Queue>,
}

pub(super) struct Queue {
    pub(super) writes: VecDeque<Write>,
    pub(super) handlers: HandlerQueue,
    /// The events whose group was undone. Next time, each gets a commit of its own.
    undone: BTreeSet<i64>,
    /// `None` while the task has it.
    idle: Option<Link>,
}

/// One of the store's own statements.
pub(super) struct Write {
    pub(super) statement: Statement,
    is_upkeep: bool,
    pub(super) reply: oneshot::Sender<Result<Vec<SqliteRow>, StoreError>>,
}

struct Link {
    connection: Option<WriteConnection>,
    busy_since: Instant,
    released_at: Instant,
}

impl Writer {
    pub(super) fn new(
        application: &SqlitePool,
        prelude: &'static str,
        connection: Option<WriteConnection>,
    ) -> Arc<Self> {
        let queue = Queue {
            writes: VecDeque::new(),
            handlers: HandlerQueue::default(),
            undone: BTreeSet::new(),
            idle: Some(Link::new(connection)),
        };
        Arc::new(Self { application: application.clone(), prelude, queue: Mutex::new(queue) })
    }

    /// Commits `statement`, which may be several. Dropping the future withdraws it, unless its
    /// commit has begun.
    pub(super) async fn run(
        self: &Arc<Self>,
        statement: Statement,
    ) -> Result<Vec<SqliteRow>, StoreError> {
        self.submit_write(statement, false).await
    }

    /// Like [`run`](Self::run), for a write that makes way for other processes.
    pub(super) async fn run_upkeep(
        self: &Arc<Self>,
        statement: Statement,
    ) -> Result<Vec<SqliteRow>, StoreError> {
        self.submit_write(statement, true).await
    }

    async fn submit_write(
        self: &Arc<Self>,
        statement: Statement,
        is_upkeep: bool,
    ) -> Result<Vec<SqliteRow>, StoreError> {
        self.submit(|queue, reply| queue.writes.push_back(Write { statement, is_upkeep, reply }))
            .await
    }

    pub(super) async fn begin(
        self: &Arc<Self>,
        request: BeginRequest<'_>,
    ) -> Result<SqliteTransaction, StoreError> {
        let enqueue = |queue: &mut Queue, reply| {
            let runs_alone = queue.undone.remove(&request.number);
            queue.handlers.push(request, runs_alone, reply);
        };
        self.submit(enqueue).await
    }

    async fn submit<T>(
        self: &Arc<Self>,
        enqueue: impl FnOnce(&mut Queue, oneshot::Sender<Result<T, StoreError>>),
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        let idle = {
            let mut queue = lock(&self.queue);
            enqueue(&mut queue, reply);
            queue.idle.take()
        };
        if let Some(link) = idle {
            tokio::spawn(Task { writer: Arc::clone(self), is_done: false }.run(link));
        }
        answer.await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// Takes the connection out of `slot`, or opens one.
    pub(super) async fn connection(
        &self,
        slot: &mut Option<WriteConnection>,
    ) -> sqlx::Result<WriteConnection> {
        if let Some(connection) = slot.take() {
            return Ok(connection);
        }
        let mut connection = WriteConnection::open(&self.application).await?;
        connection.execute(self.prelude).await.map(|()| connection)
    }

    async fn make_way(&self, link: &mut Link, can_wait: bool) {
        let pool_is_in_use = || self.application.size() as usize > self.application.num_idle();
        let busy_for = link.busy_since.elapsed();
        if link.released_at.elapsed() >= PAUSE {
            link.busy_since = Instant::now();
        } else if (can_wait && busy_for >= STRETCH)
            || (busy_for >= BUSY_HANDLER_INTERVAL && pool_is_in_use())
        {
            let paused_at = Instant::now();
            sleep(PAUSE).await;
            while pool_is_in_use() && paused_at.elapsed() < BUSY_HANDLER_INTERVAL {
                sleep(Duration::from_millis(1)).await;
            }
            link.busy_since = Instant::now();
        }
    }
}

impl Queue {
    /// Takes the handler that may join the open group next.
    pub(super) fn pop_handler(&mut self, is_group_empty: bool) -> Option<Handler> {
        let index = self.handlers.find_next(is_group_empty && self.writes.is_empty())?;
        let may_join = is_group_empty || !self.handlers.waiting.get(index)?.runs_alone;
        may_join.then(|| self.handlers.waiting.remove(index))?
    }

    pub(super) fn remember_undone(&mut self, event: i64) {
        self.undone.insert(event);
        if self.undone.len() > MOST_REMEMBERED {
            self.undone.pop_first();
        }
    }

    pub(super) fn fail_all(&mut self, error: &StoreError) {
        self.writes.drain(..).for_each(|write| _ = write.reply.send(Err(error.clone())));
        self.handlers
            .waiting
            .drain(..)
            .for_each(|handler| _ = handler.reply.send(Err(error.clone())));
    }
}

impl Link {
    fn new(connection: Option<WriteConnection>) -> Self {
        Self { connection, busy_since: Instant::now(), released_at: Instant::now() }
    }
}

struct Task {
    writer: Arc<Writer>,
    is_done: bool,
}

impl Task {
    async fn run(mut self, mut link: Link) {
        loop {
            let can_wait = {
                let mut queue = lock(&self.writer.queue);
                if queue.writes.is_empty() && queue.handlers.waiting.is_empty() {
                    (queue.idle, self.is_done) = (Some(link), true);
                    return;
                }
                !queue.handlers.waiting.is_empty()
                    || queue.writes.iter().any(|write| write.is_upkeep)
            };
            self.writer.make_way(&mut link, can_wait).await;
            group::commit_what_waits(&self.writer, &mut link.connection).await;
            link.released_at = Instant::now();
        }
    }
}

/// If the task's runtime stops, fails the writes that are waiting, and lets another task start.
impl Drop for Task {
    fn drop(&mut self) {
        if !self.is_done {
            let mut queue = lock(&self.writer.queue);
            queue.fail_all(&interrupted());
            queue.idle = Some(Link::new(None));
        }
    }
}

pub(super) fn interrupted() -> StoreError {
    StoreError::new("the commit was interrupted")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn back_to_back_transactions_leave_a_gap_for_other_processes() {
        let writer = Writer::new(&SqlitePool::connect_lazy("sqlite::memory:").unwrap(), "", None);
        let mut link = Link::new(None);
        let mut gaps = Vec::new();
        for _ in 0..4 {
            sleep(STRETCH / 2).await;
            link.released_at = Instant::now();
            writer.make_way(&mut link, true).await;
            gaps.push(link.released_at.elapsed());
        }
        assert_eq!(gaps, [Duration::ZERO, PAUSE, Duration::ZERO, PAUSE]);
    }
}
