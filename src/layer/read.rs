//! Buffers a body within a size limit, a deadline and the shared budget.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http_body::Body;

use super::Rejection;
use super::budget::{Budget, Share};
use crate::error::BoxError;
use crate::runtime::{is_quick, within};

/// Room that is reserved but not yet written costs no memory, so growing steeply is cheap, and
/// spares a large body most of its copying.
const GROWTH: usize = 8;

#[derive(Clone)]
pub(super) struct Reader {
    pub(super) limit: usize,
    pub(super) deadline: Duration,
    pub(super) capacity: usize,
    pub(super) budget: Arc<Budget>,
}

impl Reader {
    /// A body that is too large to verify at once comes with its share of the budget, which it
    /// must keep until the verdict.
    pub(super) async fn read<B>(
        &self,
        mut body: Pin<&mut B>,
        limit: usize,
    ) -> Result<(Bytes, Option<Share>), Rejection>
    where
        B: Body<Error: Into<BoxError>>,
    {
        let declared = body.size_hint().upper().and_then(|upper| usize::try_from(upper).ok());
        // Most bodies are here whole already, and need no timer, budget or copy.
        let first = match poll_fn(|cx| Poll::Ready(poll_chunk(body.as_mut(), cx))).await {
            Poll::Ready(Ok(Some(chunk))) => chunk,
            Poll::Ready(ended) => return ended.map(|_| (Bytes::new(), None)),
            Poll::Pending => Bytes::new(),
        };
        if first.len() <= limit && body.is_end_stream() {
            let share = (!is_quick(first.len())).then(|| self.budget.enter());
            share.iter().for_each(|share| share.grow(first.len(), self.capacity.max(limit)));
            return Ok((first, share));
        }

        Box::pin(async move {
            let share = self.budget.enter();
            let whole = tokio::select! {
                biased;
                () = share.evicted() => Err(Rejection::BufferFull),
                whole = within(self.deadline, self.gather(body, first, limit, declared, &share)) => {
                    whole.unwrap_or(Err(Rejection::ReadTimeout(self.deadline)))
                }
            }?;
            let share = (!is_quick(whole.len())).then_some(share);
            Ok((whole, share))
        })
        .await
    }

    /// Copies each chunk as it comes, since keeping it would pin the connection's whole buffer.
    async fn gather<B>(
        &self,
        mut body: Pin<&mut B>,
        first: Bytes,
        limit: usize,
        declared: Option<usize>,
        share: &Share,
    ) -> Result<Bytes, Rejection>
    where
        B: Body<Error: Into<BoxError>>,
    {
        let mut buffer: Vec<u8> = Vec::new();
        let mut next = Some(first);
        while let Some(chunk) = next {
            let needed = buffer.len() + chunk.len();
            if needed > limit {
                return Err(Rejection::TooLarge { limit });
            }
            share.grow(chunk.len(), self.capacity.max(limit));
            if needed > buffer.capacity() {
                // A declared length caps the growth, but is not trusted with memory in advance.
                let most =
                    declared.filter(|declared| (needed..limit).contains(declared)).unwrap_or(limit);
                buffer.reserve_exact(needed.saturating_mul(GROWTH).min(most) - buffer.len());
            }
            buffer.put(chunk);
            next = poll_fn(|cx| poll_chunk(body.as_mut(), cx)).await?;
        }
        Ok(buffer.into())
    }
}

fn poll_chunk<B>(
    mut body: Pin<&mut B>,
    cx: &mut Context<'_>,
) -> Poll<Result<Option<Bytes>, Rejection>>
where
    B: Body<Error: Into<BoxError>>,
{
    while !body.is_end_stream()
        && let Some(frame) = ready!(body.as_mut().poll_frame(cx))
    {
        let frame = frame.map_err(|error| Rejection::Read(error.into().into()))?;
        // Trailers are not signed, so they go no further.
        if let Ok(mut data) = frame.into_data() {
            return Poll::Ready(Ok(Some(data.copy_to_bytes(data.remaining()))));
        }
    }
    Poll::Ready(Ok(None))
}
