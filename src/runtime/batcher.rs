//! Group commit: writes that wait at the same moment share one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::{lock, store_within};
use crate::error::StoreError;

const QUEUE_ITEMS: usize = 10_000;
const QUEUE_BYTES: usize = 256 << 20;
const BATCH_ITEMS: usize = 512;
const BATCH_BYTES: usize = 8 << 20;

/// A store that hangs must not hold the queue for good.
const COMMIT_DEADLINE: Duration = Duration::from_secs(15);

/// Commits items together. Committing one twice must be harmless.
pub(crate) trait Commit: Send + Sync + 'static {
    type Item: Send + Sync + 'static;
    type Output: Send + 'static;

    /// How many commits may be under way at once.
    const CONCURRENCY: usize;

    /// One output for each item, in order.
    fn commit(
        &self,
        items: &[Self::Item],
    ) -> impl Future<Output = Result<Vec<Self::Output>, StoreError>> + Send;
}

/// There is no timer: a batch is whatever gathered during the commit before it. Tasks run only
/// while there is work, so a batcher can be made outside a runtime and needs no shutdown.
pub(crate) struct Batcher<C: Commit> {
    target: C,
    queue: Mutex<Queue<C>>,
}

struct Queue<C: Commit> {
    waiting: VecDeque<Request<C>>,
    bytes: usize,
    committers: usize,
    /// The requests in the commits that are under way.
    committing: usize,
}

/// Items that are committed together or not at all.
struct Request<C: Commit> {
    items: Vec<C::Item>,
    bytes: usize,
    reply: Reply<C>,
}

type Reply<C> = oneshot::Sender<Result<Vec<<C as Commit>::Output>, StoreError>>;

impl<C: Commit> Batcher<C> {
    pub(crate) fn new(target: C) -> Arc<Self> {
        let queue = Queue { waiting: VecDeque::new(), bytes: 0, committers: 0, committing: 0 };
        Arc::new(Self { target, queue: Mutex::new(queue) })
    }

    /// Dropping the future withdraws the items, unless their commit has begun.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        items: Vec<C::Item>,
        bytes: usize,
    ) -> Result<Vec<C::Output>, StoreError> {
        let (reply, answer) = oneshot::channel();
        let needs_committer = {
            let mut queue = lock(&self.queue);
            let full = queue.waiting.len() >= QUEUE_ITEMS || queue.bytes + bytes > QUEUE_BYTES;
            if full && !queue.waiting.is_empty() {
                return Err(StoreError::new("too many writes are waiting"));
            }
            queue.bytes += bytes;
            queue.waiting.push_back(Request { items, bytes, reply });
            let needed = queue.committers < C::CONCURRENCY;
            queue.committers += usize::from(needed);
            needed
        };
        if needs_committer {
            tokio::spawn(Committer(Some(Arc::clone(self))).run());
        }
        answer.await.unwrap_or_else(|_| Err(StoreError::new("the commit was interrupted")))
    }

    pub(crate) async fn submit_one(
        self: &Arc<Self>,
        item: C::Item,
    ) -> Result<C::Output, StoreError> {
        self.submit(vec![item], 0).await?.pop().ok_or_else(miscounted)
    }

    async fn commit(&self, batch: Vec<Request<C>>) {
        let mut items = Vec::with_capacity(batch.len());
        let mut replies = Vec::with_capacity(batch.len());
        for request in batch {
            replies.push((request.items.len(), request.reply));
            items.extend(request.items);
        }

        match self.commit_items(&items).await {
            Ok(outputs) => {
                let mut outputs = outputs.into_iter();
                for (count, reply) in replies {
                    let _ = reply.send(Ok(outputs.by_ref().take(count).collect()));
                }
            }
            Err(error) => {
                // One bad row must not fail the others, so each gets a try of its own.
                let alone = replies.len() == 1;
                let mut rest = items.as_slice();
                for (count, reply) in replies {
                    let own = rest.split_off(..count).unwrap_or_default();
                    let result = match alone || reply.is_closed() {
                        true => Err(error.clone()),
                        false => self.commit_items(own).await,
                    };
                    let _ = reply.send(result);
                }
            }
        }
    }

    async fn commit_items(&self, items: &[C::Item]) -> Result<Vec<C::Output>, StoreError> {
        let outputs = store_within(COMMIT_DEADLINE, self.target.commit(items)).await?;
        if outputs.len() == items.len() { Ok(outputs) } else { Err(miscounted()) }
    }
}

fn miscounted() -> StoreError {
    StoreError::new("the store did not give one answer for each item")
}

/// A task that commits batches. It is `Some` while it is counted in `Queue::committers`.
struct Committer<C: Commit>(Option<Arc<Batcher<C>>>);

impl<C: Commit> Committer<C> {
    async fn run(mut self) {
        let Some(batcher) = self.0.clone() else { return };
        let mut ended = 0;
        while let Some(batch) = self.next_batch(&batcher, ended) {
            ended = batch.len();
            batcher.commit(batch).await;
        }
    }

    /// If the queue is empty, the task stops being counted under the same lock. Otherwise a request
    /// that arrived in between would start no committer, and wait for ever.
    fn next_batch(&mut self, batcher: &Batcher<C>, ended: usize) -> Option<Vec<Request<C>>> {
        let mut queue = lock(&batcher.queue);
        queue.committing = queue.committing.saturating_sub(ended);
        // Split the requests evenly among the committers. If one took nearly all of them, the
        // database would do most of the work on a single core.
        let share = (queue.committing + queue.waiting.len()).div_ceil(C::CONCURRENCY);
        let (mut batch, mut items, mut bytes) = (Vec::new(), 0, 0);
        while batch.len() < share
            && items < BATCH_ITEMS
            && bytes < BATCH_BYTES
            && let Some(request) = queue.waiting.pop_front()
        {
            queue.bytes -= request.bytes;
            if !request.reply.is_closed() {
                items += request.items.len();
                bytes += request.bytes;
                batch.push(request);
            }
        }
        if batch.is_empty() {
            queue.committers -= 1;
            self.0 = None;
            return None;
        }
        queue.committing += batch.len();
        Some(batch)
    }
}

/// If the task panicked or was cancelled, frees its slot and fails the requests that are waiting.
impl<C: Commit> Drop for Committer<C> {
    fn drop(&mut self) {
        if let Some(batcher) = &self.0 {
            let mut queue = lock(&batcher.queue);
            queue.committers -= 1;
            queue.waiting.clear();
            (queue.bytes, queue.committing) = (0, 0);
        }
    }
}
