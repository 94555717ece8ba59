//! `listen`: a receiver on loopback that explains each request, and can save it for `verify`.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tower::{Layer, ServiceExt};
use tower_webhook::inbox::{Filter, InboxQuery};
use tower_webhook::store::MemoryStore;
use tower_webhook::verify::{Delivery, diagnose_async};
use tower_webhook::{Inbox, Rejection, Secrets, WebhookLayer};

use crate::args::Listen;
use crate::{Answer, Error, capture, output, send};

/// Anyone who finds the tunnel can send requests, so time, memory and disk space are all limited.
const LARGEST_BODY: usize = 64 << 20;
const REQUESTS_AT_ONCE: usize = 8;
const READ_DEADLINE: Duration = Duration::from_secs(30);
const MOST_SAVED_BYTES: usize = 1 << 30;
/// A file takes at least this much of the disk, however small it is.
const SMALLEST_FILE: usize = 64 << 10;

struct Listener {
    args: Listen,
    json: bool,
    secrets: Secrets,
    layer: WebhookLayer,
    permits: Semaphore,
    saved_files: AtomicUsize,
    saved_bytes: AtomicUsize,
}

#[tokio::main]
pub(crate) async fn run(args: Listen, json: bool) -> Answer {
    let secrets = args.secrets.load(args.provider.load()?)?;
    send::choose_tls();
    if let Some(folder) = &args.save {
        std::fs::create_dir_all(folder).map_err(|error| {
            Error::wrong_call(format!("cannot create {}: {error}", folder.display()))
        })?;
    }
    let socket = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).await;
    let socket = socket.map_err(|error| {
        Error::failed(format!("cannot listen on port {}: {error}; see --port", args.port))
    })?;
    let url = format!("http://{}", socket.local_addr().map_err(Error::failed)?);
    output::either(json, json!({ "listening": url }), &format!("Listening on {url}"));

    let layer = args.url.iter().fold(WebhookLayer::new(secrets.clone()), WebhookLayer::public_url);
    let listener = Listener {
        args,
        json,
        secrets,
        layer,
        permits: Semaphore::new(REQUESTS_AT_ONCE),
        saved_files: AtomicUsize::new(0),
        saved_bytes: AtomicUsize::new(0),
    };
    let app = Router::new().fallback(receive).with_state(Arc::new(listener));
    axum::serve(socket, app).await.map_err(Error::failed)?;
    Ok(true)
}

async fn receive(State(listener): State<Arc<Listener>>, request: Request) -> Response {
    let _permit = listener.permits.acquire().await;
    let ((head, body), now) = (request.into_parts(), SystemTime::now());
    let Ok(Ok(body)) = tokio::time::timeout(READ_DEADLINE, to_bytes(body, LARGEST_BODY)).await
    else {
        output::note("A request's body broke off, took over 30 s, or was larger than 64 MiB.");
        return StatusCode::BAD_REQUEST.into_response();
    };

    // A real inbox answers as the provider expects, and splits a batch into its events.
    let store = MemoryStore::new();
    let service = listener.layer.layer(Inbox::new("listen", store.clone()));
    let request = Request::from_parts(head.clone(), Body::from(body.clone()));
    let response = service.oneshot(request).await.into_response();

    let mut report = match response.extensions().get::<Rejection>() {
        Some(rejection) => listener.diagnose(rejection, &head, &body, now).await,
        None => json!({ "valid": true, "events": events(&store).await }),
    };
    report["at"] = json!(output::time(now));
    report["request"] = json!(format!("{} {}", head.method, head.uri.path()));
    report["status"] = json!(response.status().as_u16());
    if let Some(folder) = &listener.args.save {
        match listener.save(folder, &capture::write(&head, &body)) {
            Ok(path) => report["saved"] = json!(path.to_string_lossy()),
            Err(error) => output::note(&format!("The request was not saved: {error}")),
        }
    }
    if listener.json {
        output::object(&report)
    } else {
        print(&report)
    }
    response
}

async fn events(store: &MemoryStore) -> Vec<Value> {
    let all = Filter { limit: usize::MAX, ..Filter::default() };
    let mut events = Vec::new();
    for summary in store.list(&all).await.unwrap_or_default().iter().rev() {
        if let Ok(Some(detail)) = store.detail(summary.number).await {
            let body = String::from_utf8_lossy(&detail.event.body);
            events
                .push(json!({ "id": summary.id, "event_type": summary.event_type, "body": body }));
        }
    }
    events
}

impl Listener {
    async fn diagnose(
        &self,
        rejection: &Rejection,
        head: &Parts,
        body: &Bytes,
        now: SystemTime,
    ) -> Value {
        let url = capture::url(&head.uri.to_string(), &head.headers, self.args.url.as_deref());
        let delivery = Delivery { method: &head.method, url: &url, headers: &head.headers, body };
        if let Rejection::Unverified { .. } = rejection
            && let Err(found) = diagnose_async(delivery, &self.secrets, now).await
        {
            return json!({ "valid": false, "cause": found.cause.to_string(), "advice": found.advice });
        }
        json!({ "valid": false, "cause": rejection.cause(), "advice": rejection.to_string() })
    }

    /// Never overwrites a file. Only the owner may read it, since it may hold credentials.
    fn save(&self, folder: &Path, request: &[u8]) -> std::io::Result<PathBuf> {
        let size = request.len().max(SMALLEST_FILE);
        if self.saved_bytes.fetch_add(size, Ordering::Relaxed) > MOST_SAVED_BYTES {
            return Err(std::io::Error::other("one run saves at most 1 GiB, or 16,384 requests"));
        }
        let mut options = OpenOptions::new();
        options.write(true).create_new(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        loop {
            let number = self.saved_files.fetch_add(1, Ordering::Relaxed) + 1;
            let path = folder.join(format!("{number:04}.http"));
            match options.open(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => return file?.write_all(request).map(|()| path),
            }
        }
    }
}

fn print(report: &Value) {
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let verdict = if report["valid"] == true { "valid" } else { "refused" };
    let (at, request) = (text(&report["at"]), text(&report["request"]));
    let mut lines = vec![format!("{at} {request} {} {verdict}", report["status"])];
    match report["events"].as_array() {
        None => lines.push(format!("  {}: {}", text(&report["cause"]), text(&report["advice"]))),
        Some(events) if events.is_empty() => lines.push("  a handshake, with no event".into()),
        Some(events) => {
            for event in events {
                lines.push(format!("  {} {}", text(&event["id"]), text(&event["event_type"])));
                let body = output::shorten(&text(&event["body"]), 4000);
                lines.extend(body.lines().map(|line| format!("    {line}")));
            }
        }
    }
    if let Some(path) = report["saved"].as_str() {
        lines.push(format!("  saved as {path}; to check it later, give `verify` --at {at}"));
    }
    // The lock keeps the lines of one request together.
    let _stdout = std::io::stdout().lock();
    lines.iter().for_each(|line| output::line(line));
}
