//! The real fetcher, against an HTTPS server on loopback.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::response::{IntoResponse, Redirect};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use http::StatusCode;
use tower_webhook::secrets::KeyCache;
use tower_webhook::{Provider, Secrets, WebhookLayer};

use crate::support::tls::{CERTIFICATE, serve_tls};
use crate::support::*;
use crate::vectors::Vector;

const TOKEN: &str = "x-fusionauth-signature-jwt";

struct Setup {
    app: Router,
    genuine: Signed,
    /// What the server does next: `keys`, `no keys`, `slow`, `huge`, `redirect`, `404` or `500`.
    mode: Arc<Mutex<&'static str>>,
    fetches: Seen<String>,
}

fn vector(provider: &str) -> Vector {
    Vector::all().into_iter().find(|vector| vector.provider == provider).unwrap()
}

impl Setup {
    async fn new(mode: &'static str) -> Self {
        let (vector, mode, fetches) =
            (vector("fusionauth"), Arc::new(Mutex::new(mode)), Seen::new());
        let keys = vector.fetched.values().next().unwrap().clone();
        let (current, record) = (Arc::clone(&mode), fetches.clone());
        let server = Router::new().fallback(async move |uri: http::Uri| {
            record.push(uri.path().to_owned());
            let mode = *current.lock().unwrap();
            match mode {
                _ if uri.path() == "/moved" => keys.clone().into_response(),
                "keys" => keys.clone().into_response(),
                "no keys" => r#"{"keys":[]}"#.into_response(),
                "404" => StatusCode::NOT_FOUND.into_response(),
                "slow" => std::future::pending().await,
                "huge" => format!("{keys}{}", " ".repeat(64 << 10)).into_response(),
                "redirect" => Redirect::temporary("/moved").into_response(),
                _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
            }
        });
        let url = format!("https://localhost:{}/jwks.json", serve_tls(server).await);

        let root = reqwest::Certificate::from_der(CERTIFICATE).unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([root]);
        let secrets = Secrets::none(Provider::fusionauth(&url).unwrap()).unwrap();
        let secrets = secrets.with_key_cache(KeyCache::with_client(client).unwrap());
        Self {
            app: recording(WebhookLayer::new(secrets)).0,
            genuine: vector.request(),
            mode,
            fetches,
        }
    }

    async fn deliver(&self) -> Reply {
        send(&self.app, self.genuine.clone()).await
    }

    /// Changes what the server does, and lets time pass.
    async fn later(&self, seconds: u64, mode: &'static str) {
        *self.mode.lock().unwrap() = mode;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(seconds)).await;
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_key_source_that_misbehaves_gives_503_with_the_cause_until_it_recovers() {
    for (mode, said) in
        [("slow", "within 3s"), ("huge", "limit"), ("redirect", "307"), ("500", "500")]
    {
        let setup = Setup::new(mode).await;
        for reply in [setup.deliver().await, setup.deliver().await] {
            assert_eq!(reply.refusal(), (503, "key-unavailable"), "{mode}");
            assert!(reply.rejection.as_ref().unwrap().to_string().contains(said), "{reply:?}");
        }
        assert_eq!(setup.fetches.all(), ["/jwks.json"], "{mode}");
        setup.later(10, "keys").await;
        assert_eq!(setup.deliver().await.status, 200, "{mode}");
    }
}

#[tokio::test]
async fn keys_are_added_kept_through_an_outage_and_withdrawn() {
    let setup = Setup::new("no keys").await;
    assert_eq!(setup.deliver().await.refusal(), (401, "unknown-key"));
    setup.later(0, "keys").await;
    assert_eq!(setup.deliver().await.status, 503, "it is too soon to ask again");
    setup.later(10, "keys").await;
    assert_eq!(setup.deliver().await.status, 200);

    for fetches in [3, 4] {
        setup.later(3600, "500").await;
        assert_eq!(setup.deliver().await.status, 200);
        setup.fetches.reaches(fetches).await;
        tokio::time::sleep(ms(100)).await;
    }
    setup.later(60, "no keys").await;
    eventually("the refresh", async || (setup.deliver().await.status != 200).then_some(())).await;
}

#[tokio::test]
async fn after_a_quiet_day_a_key_is_used_only_if_it_is_still_there_or_its_source_is_down() {
    for (mode, status) in [("keys", 200), ("500", 200), ("no keys", 401), ("404", 401)] {
        let setup = Setup::new("keys").await;
        assert_eq!(setup.deliver().await.status, 200);
        setup.later(24 * 3600, mode).await;
        assert_eq!(setup.deliver().await.status, status, "{mode}");
    }
}

#[tokio::test]
async fn ten_thousand_forged_key_ids_cause_a_handful_of_fetches() {
    let setup = Setup::new("keys").await;
    let replies = join_all((0..50).map(|_| setup.deliver())).await;
    assert!(replies.iter().all(|reply| reply.status == 200) && setup.fetches.count() == 1);

    let (_, rest) = setup.genuine.headers()[TOKEN].to_str().unwrap().split_once('.').unwrap();
    let started = tokio::time::Instant::now();
    for n in 0..10_000 {
        let header = BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"alg":"RS256","kid":"{n}"}}"#));
        let forged = with_header(setup.genuine.clone(), TOKEN, &format!("{header}.{rest}"));
        assert!([401, 503].contains(&send(&setup.app, forged).await.status));
        if n % 2500 == 0 {
            setup.later(10, "keys").await;
            assert_eq!(setup.deliver().await.status, 200);
        }
    }
    assert!(setup.fetches.count() as u64 <= 2 + started.elapsed().as_secs() / 10);
}

#[tokio::test(start_paused = true)]
async fn forged_certificate_urls_use_up_only_the_hosts_budget() {
    let vector = vector("paypal");
    let ((cache, fetches), now) = (vector.key_source(), unix(vector.now));
    let (app, _) =
        recording(WebhookLayer::new(vector.secrets().with_key_cache(cache)).clock(move || now));
    assert_eq!(send(&app, vector.request()).await.status, 200);
    for n in 0..10_000 {
        let url = format!("https://api.paypal.com/v1/notifications/certs/CERT-{n}");
        let status =
            send(&app, with_header(vector.request(), "paypal-cert-url", &url)).await.status;
        assert_eq!(status, if n < 5 { 401 } else { 503 });
    }
    assert_eq!((send(&app, vector.request()).await.status, fetches.count()), (200, 6));
}
