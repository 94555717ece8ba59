//! The store's own connections, apart from the application's so that neither can starve the other.
//!
//! A sqlx pool pings a connection on each return, which costs a round trip and on a dead network
//! holds its place for many minutes. So a pool only opens these, with the application's hooks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection, PgPool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::health::Health;
use crate::runtime::{lock, within};
use crate::store::StoreError;

/// Short enough for the cause to reach the log before the sender's 503 is due.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(2);

/// An idle connection is closed after this long, to stay within the connection limit.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A reserved connection stays open. Pinging it keeps firewalls from timing it out.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// Settings by name.
pub(super) type Settings = &'static [(&'static str, &'static str)];

/// How to reach the server. All of a store's sets of connections share it.
#[derive(Clone)]
pub(super) struct Connector {
    pub(super) application: PgPool,
    pub(super) health: Arc<Health>,
    /// Whether a prepared statement may be used after the transaction that prepared it.
    pub(super) caches_statements: bool,
}

/// A bounded set of connections for one purpose.
pub(super) struct Connections {
    connector: Connector,
    opener: PgPool,
    session_settings: Settings,
    pub(super) permits: Arc<Semaphore>,
    /// Each open connection holds a clone.
    open_count: Arc<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest last, and used first, since its server process is still warm.
    idle: Vec<(Session, Instant)>,
    /// Each gets the next connection that is opened or released, whichever comes first.
    waiters: VecDeque<oneshot::Sender<sqlx::Result<Session>>>,
    opening_count: usize,
    /// If the set keeps one connection open at all times: when it last opened one.
    reserved_at: Option<Instant>,
}

/// An open connection. Dropping it closes it.
pub(super) struct Session {
    pub(super) connection: PgConnection,
    /// Whether it may have broken unnoticed since its last use.
    pub(super) was_idle: bool,
    /// For a handler's connection, SQL that restores the settings that it started with.
    pub(super) reset_sql: Option<String>,
    opened_at: Instant,
    _counted: Arc<()>,
}

/// A connection in use, and the right to use one.
pub(super) struct InUse {
    pub(super) session: Session,
    permit: OwnedSemaphorePermit,
}

impl Connections {
    /// The set's connections belong to the runtime of whoever acquires them, so use it from one.
    pub(super) fn new(
        connector: &Connector,
        limit: usize,
        session_settings: Settings,
    ) -> Arc<Self> {
        let application = &connector.application;
        let options = application.options().clone().max_connections(64).min_connections(0);
        let address = Arc::unwrap_or_clone(application.connect_options());
        let connections = Arc::new(Self {
            connector: connector.clone(),
            opener: options.acquire_timeout(CONNECT_TIMEOUT).connect_lazy_with(address),
            session_settings,
            permits: Arc::new(Semaphore::new(limit)),
            open_count: Arc::default(),
            state: Mutex::default(),
        });
        tokio::spawn(run_maintenance(Arc::downgrade(&connections)));
        connections
    }

    /// Opens one connection, and from now on keeps one open, so that a server at its connection
    /// limit cannot starve this set.
    pub(super) async fn reserve_connection(self: &Arc<Self>) -> Result<(), StoreError> {
        lock(&self.state).reserved_at = Some(Instant::now());
        self.release(self.acquire(self.permit().await?).await?);
        Ok(())
    }

    pub(super) async fn permit(&self) -> Result<OwnedSemaphorePermit, StoreError> {
        Ok(Arc::clone(&self.permits).acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?)
    }

    pub(super) async fn acquire(
        self: &Arc<Self>,
        permit: OwnedSemaphorePermit,
    ) -> sqlx::Result<InUse> {
        let receiver = {
            let mut state = lock(&self.state);
            if self.permits.is_closed() {
                return Err(sqlx::Error::PoolClosed);
            }
            state.idle.retain(|(_, at)| !self.is_stale(*at));
            if let Some((session, _)) = state.idle.pop() {
                return Ok(InUse { session, permit });
            }
            let (sender, receiver) = oneshot::channel();
            state.waiters.push_back(sender);
            self.open_for_waiters(&mut state);
            receiver
        };
        match within(CONNECT_TIMEOUT, receiver).await {
            Some(Ok(session)) => Ok(InUse { session: session?, permit }),
            _ => Err(sqlx::Error::PoolTimedOut),
        }
    }

    pub(super) fn release(&self, InUse { mut session, permit }: InUse) {
        // One large insert would otherwise keep its buffer for good.
        session.connection.shrink_buffers();
        session.was_idle = true;
        let mut state = lock(&self.state);
        if !(self.is_past_lifetime(session.opened_at) && self.count_unreserved(&state) > 0) {
            self.offer_session(&mut state, session);
        }
        drop((state, permit));
    }

    /// Closes the idle connections now, and the others when they are released.
    pub(super) async fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut lock(&self.state).idle);
        close_sessions(idle).await;
    }

    fn offer_session(&self, state: &mut State, mut session: Session) {
        while let Some(waiter) = state.waiters.pop_front() {
            match waiter.send(Ok(session)) {
                Err(Ok(unused)) => session = unused,
                _ => return,
            }
        }
        if !self.permits.is_closed() {
            session.was_idle = true;
            state.idle.push((session, Instant::now()));
        }
    }

    fn open_for_waiters(self: &Arc<Self>, state: &mut State) {
        state.waiters.retain(|waiter| !waiter.is_closed());
        if state.opening_count < state.waiters.len() {
            self.spawn_connect(state);
        }
    }

    fn spawn_connect(self: &Arc<Self>, state: &mut State) {
        state.opening_count += 1;
        let connections = Arc::clone(self);
        tokio::spawn(async move {
            let result = connections.connect().await;
            let mut state = lock(&connections.state);
            state.opening_count -= 1;
            match result {
                Ok(session) => {
                    state.reserved_at = state.reserved_at.and(Some(session.opened_at));
                    connections.offer_session(&mut state, session);
                }
                Err(sqlx::Error::PoolTimedOut) => {
                    *lock(&connections.connector.health.refused_at) = Some(Instant::now());
                    connections.open_for_waiters(&mut state);
                }
                Err(error) => {
                    state.waiters.retain(|waiter| !waiter.is_closed());
                    state.waiters.pop_front().map(|waiter| waiter.send(Err(error)));
                }
            }
        });
    }

    async fn connect(&self) -> sqlx::Result<Session> {
        // The application may have rotated its password since.
        let mut address = Arc::unwrap_or_clone(self.connector.application.connect_options());
        if !self.session_settings.is_empty() {
            address = address.options(self.session_settings.iter().copied());
        }
        if !self.connector.caches_statements {
            address = address.statement_cache_capacity(0);
        }
        self.opener.set_connect_options(address);
        Ok(Session {
            connection: self.opener.acquire().await?.detach(),
            was_idle: false,
            reset_sql: None,
            opened_at: Instant::now(),
            _counted: Arc::clone(&self.open_count),
        })
    }

    /// Whether a connection that has been idle since `time` is likely to be broken. Maintenance
    /// keeps the idle time short, unless the process was frozen.
    fn is_stale(&self, time: Instant) -> bool {
        time.elapsed() > KEEPALIVE_INTERVAL * 2 || self.connector.health.failed_since(time)
    }

    fn is_past_lifetime(&self, opened_at: Instant) -> bool {
        self.opener.options().get_max_lifetime().is_some_and(|limit| opened_at.elapsed() >= limit)
    }

    fn count_open(&self) -> usize {
        Arc::strong_count(&self.open_count) - 1
    }

    /// How many connections may be closed.
    fn count_unreserved(&self, state: &State) -> usize {
        self.count_open().saturating_sub(state.reserved_at.is_some().into())
    }

    async fn close_expired_connections(&self) {
        let idle_timeout = self.opener.options().get_idle_timeout();
        let idle_timeout = idle_timeout.unwrap_or(IDLE_TIMEOUT).min(IDLE_TIMEOUT);
        let refused_at = *lock(&self.connector.health.refused_at);
        let is_expired = |(session, idle_since): &mut (Session, Instant)| {
            idle_since.elapsed() >= idle_timeout
                || refused_at.is_some_and(|at| at >= *idle_since)
                || self.is_past_lifetime(session.opened_at)
        };
        let expired: Vec<(Session, Instant)> = {
            let mut state = lock(&self.state);
            state.idle.retain(|(_, at)| !self.is_stale(*at));
            let limit = self.count_unreserved(&state);
            state.idle.extract_if(.., is_expired).take(limit).collect()
        };
        close_sessions(expired).await;
    }

    /// Opens the replacement for a reserved connection before the old one is closed.
    async fn refresh_reserved_connection(self: &Arc<Self>) {
        let unused = {
            let mut state = lock(&self.state);
            let Some(opened_at) = state.reserved_at else { return };
            let expected_count = if self.is_past_lifetime(opened_at) { 2 } else { 1 };
            if self.count_open() + state.opening_count < expected_count {
                self.spawn_connect(&mut state);
            }
            state.idle.pop_if(|(_, at)| at.elapsed() >= KEEPALIVE_INTERVAL)
        };
        if let Some((mut session, _)) = unused
            && matches!(within(PING_TIMEOUT, session.connection.ping()).await, Some(Ok(())))
        {
            self.offer_session(&mut lock(&self.state), session);
        }
    }
}

impl InUse {
    /// Closes the connection, and keeps the right to open another.
    pub(super) fn discard(self) -> OwnedSemaphorePermit {
        self.permit
    }
}

/// Runs until the set is closed or dropped.
async fn run_maintenance(connections: Weak<Connections>) {
    loop {
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        let Some(connections) = connections.upgrade().filter(|set| !set.permits.is_closed()) else {
            return;
        };
        connections.close_expired_connections().await;
        connections.refresh_reserved_connection().await;
    }
}

async fn close_sessions(sessions: Vec<(Session, Instant)>) {
    let closing = sessions.into_iter().map(|(session, _)| session.connection.close());
    within(PING_TIMEOUT, join_all(closing)).await;
}
