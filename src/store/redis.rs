use std::fmt;
use std::future::ready;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};
use redis::{Client, ErrorKind, InfoDict, RedisError, RedisResult, Script, ServerErrorKind};
use tokio::sync::OnceCell;

use super::{StoreError, millis};
use crate::dedup::{DedupStore, Mark, Marked};

/// A key holds the token of the delivery in flight, or `done`. The script touches one key, so it
/// also runs on a cluster.
static MARK: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local held = redis.call('GET', KEYS[1])
        if held == 'done' then return 2 end
        if held and held ~= ARGV[1] then return 1 end
        if ARGV[3] == '0' then redis.call('DEL', KEYS[1])
        else redis.call('SET', KEYS[1], ARGV[2] == '1' and 'done' or ARGV[1], 'PX', ARGV[3]) end
        return 0",
    )
});

/// Dedup keys in Redis or Valkey, for any number of replicas. It reconnects by itself.
///
/// A key that the server forgets lets a repeat run again, so "once" needs these settings:
///
/// | Setting | Why |
/// |---|---|
/// | `maxmemory-policy noeviction` | Every key has an expiry, so the `volatile-*` policies evict them too. |
/// | `appendonly yes`, `appendfsync always` | With `everysec`, a crash forgets the last second. |
///
/// Replication is asynchronous, so a failover can also forget the latest keys. None of this loses
/// an event. Keys are `webhook:` and 32 hexadecimal digits. For a cluster, use
/// [`from_connector`](Self::from_connector).
///
/// ```no_run
/// use tower_webhook::{DedupLayer, store::RedisStore};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let dedup = DedupLayer::new("payments", RedisStore::connect("redis://127.0.0.1").await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore<C = ConnectionManager> {
    marks: Arc<Link<C>>,
    /// Used only from the lease thread.
    renewals: Arc<Link<C>>,
}

/// A connection, and how to replace it.
struct Link<C> {
    /// Empty until the first use, and again after a failure.
    current: ArcSwap<OnceCell<C>>,
    connector: Arc<Connector<C>>,
}

type Connector<C> = dyn Fn() -> BoxFuture<'static, RedisResult<C>> + Send + Sync;

impl RedisStore {
    /// Connects to a `redis://` URL, or with TLS to a `rediss://` one. It logs a warning if
    /// the server evicts keys or keeps no append-only file.
    ///
    /// This crate chooses no TLS stack. For `rediss://`, enable one of the `redis` crate's, such
    /// as `tokio-rustls-comp`.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached, or the URL needs TLS and the program has none.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        // A delivery should get its 503 rather than wait; the next one tries again.
        let config = ConnectionManagerConfig::new()
            .set_number_of_retries(1)
            .set_connection_timeout(Some(Duration::from_secs(2)))
            .set_response_timeout(Some(Duration::from_secs(4)));
        let client = Client::open(url.trim()).map_err(explain_tls)?;
        let mut first = ConnectionManager::new_with_config(client.clone(), config.clone())
            .await
            .map_err(StoreError::new)?;
        warn_if_forgetful(&mut first).await;

        let store = Self::from_connector(move || {
            ready(ConnectionManager::new_lazy_with_config(client.clone(), config.clone()))
        });
        store.marks.current.store(Arc::new(first.into()));
        Ok(store)
    }
}

fn explain_tls(error: RedisError) -> StoreError {
    match error.to_string().contains("the feature is not enabled") {
        true => StoreError::new(
            "this program has no TLS support for Redis; enable one of the `redis` crate's TLS \
             features, such as `tokio-rustls-comp`",
        ),
        false => StoreError::new(error),
    }
}

/// Managed servers refuse `CONFIG`, and most allow `INFO`.
async fn warn_if_forgetful(connection: &mut ConnectionManager) {
    let Ok(info) = redis::cmd("INFO").query_async::<InfoDict>(connection).await else {
        return;
    };
    if info.get::<String>("maxmemory_policy").is_some_and(|policy| policy != "noeviction") {
        tracing::warn!("Redis may evict dedup keys; set `maxmemory-policy noeviction`");
    }
    if info.get::<u8>("aof_enabled") == Some(0) {
        tracing::warn!("Redis forgets recent dedup keys in a crash; set `appendonly yes`");
    }
}

impl<C: Clone + Send + Sync + 'static> RedisStore<C> {
    /// Opens connections with `connect`, such as `ClusterConnection`s: one for deliveries, one on
    /// the thread that renews leases, and a replacement for any that fails.
    ///
    /// ```
    /// use tower_webhook::store::RedisStore;
    ///
    /// let client = redis::Client::open("redis://127.0.0.1")?;
    /// let store = RedisStore::from_connector(move || {
    ///     let client = client.clone();
    ///     async move { client.get_multiplexed_async_connection().await }
    /// });
    /// # Ok::<(), redis::RedisError>(())
    /// ```
    pub fn from_connector<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        let connector: Arc<Connector<C>> = Arc::new(move || Box::pin(connect()));
        let create_link =
            || Arc::new(Link { current: ArcSwap::default(), connector: Arc::clone(&connector) });
        Self { marks: create_link(), renewals: create_link() }
    }

    /// Uses the application's connection for everything. Replacing it after a failover is then up
    /// to the connection.
    ///
    /// Prefer [`from_connector`](Self::from_connector). A connection runs on the runtime that opened
    /// it, so if a handler blocks that runtime for a whole lease, the lease expires and another
    /// replica can run the event.
    pub fn from_connection(connection: C) -> Self {
        Self::from_connector(move || ready(Ok(connection.clone())))
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> DedupStore for RedisStore<C> {
    const RENEW_ON_THREAD: bool = true;

    async fn mark(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.marks.mark(mark, Check::Token).await
    }

    async fn renew(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.renewals.mark(mark, Check::Token).await
    }

    async fn finish(&self, mark: Mark) -> Result<Marked, StoreError> {
        self.marks.mark(mark, Check::Nothing).await
    }
}

/// What must hold for a mark to be written.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    Token,
    Nothing,
}

impl<C: ConnectionLike + Clone> Link<C> {
    async fn mark(&self, mark: Mark, check: Check) -> Result<Marked, StoreError> {
        let answer = match self.write(mark, check).await {
            // A broken connection shows only when it is used, and a mark can safely be sent twice.
            Err(error) if is_unusable(&error) && !error.is_timeout() => {
                self.write(mark, check).await
            }
            answer => answer,
        };
        answer.map_err(StoreError::new)
    }

    /// A `ConnectionManager` keeps a connection that is silent or leads to a former primary.
    async fn write(&self, mark: Mark, check: Check) -> RedisResult<Marked> {
        let used = self.current.load_full();
        let mut connection = used.get_or_try_init(&*self.connector).await?.clone();
        let answer = write(&mut connection, mark, check).await;
        if answer.as_ref().is_err_and(is_unusable) {
            self.current.compare_and_swap(&used, Arc::default());
        }
        answer
    }
}

fn is_unusable(error: &RedisError) -> bool {
    use ErrorKind::{AuthenticationFailed, Server};
    error.is_io_error()
        || matches!(error.kind(), AuthenticationFailed | Server(ServerErrorKind::ReadOnly))
}

async fn write(
    connection: &mut impl ConnectionLike,
    mark: Mark,
    check: Check,
) -> RedisResult<Marked> {
    let key = format!("webhook:{}", const_hex::encode(mark.key.as_bytes()));
    let lifetime = millis(mark.lifetime);
    // The server runs a plain command faster than a script, and most claims are of new keys.
    if lifetime > 0 && (!mark.done || check == Check::Nothing) {
        let mut set = redis::cmd("SET");
        match mark.done {
            true => set.arg((&key, "done", "PX", lifetime)),
            false => set.arg((&key, mark.token, "NX", "PX", lifetime)),
        };
        if set.query_async(connection).await? {
            return Ok(Marked::Written);
        }
    }
    let mut call = MARK.key(key);
    call.arg((mark.token, u8::from(mark.done), lifetime));
    Ok(match call.invoke_async::<u8>(connection).await? {
        0 => Marked::Written,
        1 => Marked::InFlight,
        _ => Marked::Done,
    })
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
