//! A log that a test can read.

use std::sync::{Arc, Mutex, OnceLock};

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn json(&self) -> impl tracing::Subscriber + Send + Sync + use<> {
        drop(self.subscriber());
        let log = self.clone();
        tracing_subscriber::fmt().json().with_writer(move || log.clone()).finish()
    }

    /// At every level.
    pub fn subscriber(&self) -> impl tracing::Subscriber + Send + Sync + use<> {
        // While there is only one subscriber, tracing asks just the current thread's whether a log
        // line is wanted, and remembers the answer for all threads.
        static SECOND: OnceLock<tracing::Dispatch> = OnceLock::new();
        SECOND.get_or_init(|| tracing::Dispatch::new(tracing_subscriber::registry()));

        let log = self.clone();
        let format = tracing_subscriber::fmt().with_env_filter("trace").with_ansi(false);
        format.with_writer(move || log.clone()).finish()
    }

    /// Waits for a line that contains `text`, and returns it.
    pub async fn wait_for_line(&self, text: &str) -> String {
        let find_line = async || {
            let all = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
            all.lines().find(|line| line.contains(text)).map(str::to_owned)
        };
        super::eventually(text, find_line).await
    }

    pub fn take(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.0.lock().unwrap())).unwrap()
    }
}
