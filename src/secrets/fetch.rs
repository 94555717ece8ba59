//! One request to a key source.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::sync::OnceCell;

use crate::error::BoxError;
use crate::payload::JSON;
use crate::runtime::within;
use crate::verify::VerifyError;

const TIME_LIMIT: Duration = Duration::from_secs(3);
const SIZE_LIMIT: usize = 64 << 10;

pub(super) type Fetcher = Arc<
    dyn Fn(Request<Bytes>) -> BoxFuture<'static, Result<Response<Bytes>, BoxError>> + Send + Sync,
>;

/// Errors name only the host, since a URL's query may hold a token.
pub(super) async fn fetch(
    fetcher: &Fetcher,
    url: &str,
    json: Option<String>,
) -> Result<Bytes, VerifyError> {
    let failed = |why: String| {
        let error = VerifyError::unavailable(format!("could not fetch from {}: {why}", host(url)));
        tracing::warn!("{error}");
        error
    };
    let request = match json {
        Some(json) => Request::post(url).header(CONTENT_TYPE, JSON).body(json.into()),
        None => Request::get(url).body(Bytes::new()),
    };
    let request = request.map_err(|error| failed(error.to_string()))?;
    let response = within(TIME_LIMIT, fetcher(request)).await;
    let response = response.ok_or_else(|| failed(format!("no answer within {TIME_LIMIT:?}")))?;
    let response = response.map_err(|error| failed(explain(&*error)))?;
    match response.status() {
        _ if response.body().len() > SIZE_LIMIT => Err(failed("the answer is over 64 KiB".into())),
        status if status.is_success() => Ok(response.into_body()),
        StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND | StatusCode::GONE => {
            tracing::warn!(
                host = host(url),
                status = response.status().as_u16(),
                "a key was refused"
            );
            Err(VerifyError::UnknownKey)
        }
        status => Err(failed(format!("the answer was {status}"))),
    }
}

pub(super) fn host(url: &str) -> &str {
    url.split(['/', '?'])
        .nth(2)
        .and_then(|authority| authority.rsplit('@').next())
        .unwrap_or_default()
}

fn explain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    match text.contains("scheme is not http") {
        true => "this program has no TLS support; add `reqwest` 0.13 to its dependencies, with a \
            TLS feature such as the default one"
            .to_owned(),
        false => text,
    }
}

/// Fetches are rare, so a connection is not worth keeping.
pub(super) fn build(client: reqwest::ClientBuilder) -> reqwest::Result<reqwest::Client> {
    let client = client.redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
    client.user_agent(concat!("tower-webhook/", env!("CARGO_PKG_VERSION"))).build()
}

pub(super) async fn send_by_default(request: Request<Bytes>) -> Result<Response<Bytes>, BoxError> {
    static CLIENT: OnceCell<reqwest::Client> = OnceCell::const_new();
    let client = CLIENT.get_or_try_init(async || build(reqwest::Client::builder())).await?;
    send(client.clone(), request).await
}

pub(super) async fn send(
    client: reqwest::Client,
    request: Request<Bytes>,
) -> Result<Response<Bytes>, BoxError> {
    if request.uri().scheme_str() != Some("https") {
        return Err("keys are fetched only over HTTPS".into());
    }
    let response =
        client.execute(request.try_into()?).await.map_err(reqwest::Error::without_url)?;
    let (head, body) = Response::from(response).into_parts();
    Ok(Response::from_parts(head, Limited::new(body, SIZE_LIMIT).collect().await?.to_bytes()))
}
