//! A TCP proxy on loopback, whose connections can fail as a network's do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub struct Proxy {
    pub port: u16,
    settings: Arc<Settings>,
}

#[derive(Default)]
struct Settings {
    target: AtomicU16,
    /// Connections that were opened in an earlier era are silent.
    era: AtomicUsize,
    bytes_per_second: AtomicUsize,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let settings = Arc::new(Settings { target: target.into(), ..Settings::default() });
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), settings: settings.clone() };
        tokio::spawn(async move {
            loop {
                let (client, _) = listener.accept().await.unwrap();
                let server = TcpStream::connect(("127.0.0.1", settings.target.load(SeqCst))).await;
                let (server, era) = (server.unwrap(), settings.era.load(SeqCst));
                client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                let (client, server) = (client.into_split(), server.into_split());
                tokio::spawn(forward(client.0, server.1, settings.clone(), era));
                tokio::spawn(forward(server.0, client.1, settings.clone(), era));
            }
        });
        proxy
    }

    /// The open connections stay open and carry nothing more. New ones work.
    pub fn silence(&self) {
        self.settings.era.fetch_add(1, SeqCst);
    }

    /// New connections go to another server. The open ones stay as they are.
    pub fn redirect(&self, target: u16) {
        self.settings.target.store(target, SeqCst);
    }

    pub fn throttle(&self, bytes_per_second: usize) {
        self.settings.bytes_per_second.store(bytes_per_second, SeqCst);
    }
}

async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    settings: Arc<Settings>,
    era: usize,
) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).await.unwrap_or(0);
        if settings.era.load(SeqCst) != era {
            return std::future::pending().await;
        }
        if let rate @ 1.. = settings.bytes_per_second.load(SeqCst) {
            tokio::time::sleep(Duration::from_secs_f64(read as f64 / rate as f64)).await;
        }
        if read == 0 || to.write_all(&buffer[..read]).await.is_err() {
            return;
        }
    }
}
