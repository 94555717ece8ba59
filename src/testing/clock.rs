use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::runtime::lock;

/// A clock that moves only when told to. Clones share its time.
///
/// ```
/// use std::time::{Duration, SystemTime};
/// use tower_webhook::{Provider, Secrets, WebhookLayer, testing::Clock};
///
/// let clock = Clock::at(SystemTime::now());
/// let secrets = Secrets::new(Provider::stripe(), [Secrets::generate()?])?;
/// let layer = WebhookLayer::new(secrets).clock(clock.reader());
/// clock.advance(Duration::from_secs(301)); // what was signed until now has expired
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Clock(Arc<Mutex<SystemTime>>);

impl Clock {
    /// A clock that shows `time`.
    pub fn at(time: SystemTime) -> Self {
        Self(Arc::new(Mutex::new(time)))
    }

    /// The time that it shows.
    pub fn now(&self) -> SystemTime {
        *lock(&self.0)
    }

    /// Moves it forward.
    pub fn advance(&self, by: Duration) {
        *lock(&self.0) += by;
    }

    /// What [`WebhookLayer::clock`](crate::WebhookLayer::clock) takes.
    pub fn reader(&self) -> impl Fn() -> SystemTime + Send + Sync + use<> {
        let clock = self.clone();
        move || clock.now()
    }
}
