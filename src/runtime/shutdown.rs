//! Telling tasks to stop, and waiting until they have.

use tokio::sync::{SetOnce, watch};

/// A signal that is raised once, and stays raised.
#[derive(Default)]
pub(crate) struct Signal(SetOnce<()>);

/// Counts the work that a shutdown must wait for. Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Pending(watch::Sender<()>);

impl Signal {
    pub(crate) fn raise(&self) {
        self.0.set(()).ok();
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.0.initialized()
    }

    pub(crate) async fn raised(&self) {
        self.0.wait().await;
    }

    /// Runs `work`, unless the signal is raised before it completes.
    pub(crate) async fn interrupts<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.raised() => None,
            done = work => Some(done),
        }
    }
}

impl Pending {
    /// Counts `work` from now on, until it completes or is dropped.
    pub(crate) fn track<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let counted = self.0.subscribe();
        async move {
            let _counted = counted;
            work.await
        }
    }

    pub(crate) async fn finished(&self) {
        self.0.closed().await;
    }
}
