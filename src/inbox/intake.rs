//! The options that decide how an inbox stores an arriving event.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::HeaderName;

use super::store::Rules;
use crate::verify::KeyFn;

#[derive(Clone, Default)]
pub(super) struct IntakeOptions {
    pub(super) endpoint: Arc<str>,
    pub(super) key: Option<KeyFn>,
    pub(super) order_key: Option<KeyFn>,
    pub(super) lane: Option<KeyFn>,
    pub(super) headers: Vec<HeaderName>,
    pub(super) trace_context: Option<Arc<dyn Fn() -> Option<String> + Send + Sync>>,
}

impl IntakeOptions {
    pub(super) fn get_rules(&self) -> Rules {
        Rules::default()
            .add_if(self.key.is_some(), Rules::KEY)
            .add_if(self.order_key.is_some(), Rules::ONE_AT_A_TIME)
            .add_if(self.lane.is_some(), Rules::LANE)
    }
}

/// Options that clones follow, so that it does not matter whether an inbox is configured before or
/// after it is cloned into a route. A clone that is configured itself gets options of its own.
pub(super) struct SharedOptions {
    current: Arc<ArcSwap<IntakeOptions>>,
    is_clone: bool,
}

impl SharedOptions {
    pub(super) fn new(options: IntakeOptions) -> Self {
        Self { current: Arc::new(ArcSwap::from_pointee(options)), is_clone: false }
    }

    pub(super) fn load(&self) -> Arc<IntakeOptions> {
        self.current.load_full()
    }

    pub(super) fn update(&mut self, change: impl FnOnce(&mut IntakeOptions)) {
        let mut options = IntakeOptions::clone(&self.load());
        change(&mut options);
        match self.is_clone {
            true => *self = Self::new(options),
            false => self.current.store(Arc::new(options)),
        }
    }
}

impl Clone for SharedOptions {
    fn clone(&self) -> Self {
        Self { current: Arc::clone(&self.current), is_clone: true }
    }
}
