use std::io::Read;
use std::path::Path;
use std::time::Duration;

use http::Request;
use serde_json::json;
use tower_webhook::testing::{HoldsSecret, Signer};

use crate::args::Send;
use crate::{Answer, Error, output, settings, times};

pub(crate) fn run(args: &Send, json: bool) -> Answer {
    let request = signed(args)?;
    let times = 1 + usize::from(args.twice);
    if args.curl {
        if request.extensions().get::<HoldsSecret>().is_some() {
            return Err(Error::wrong_call(
                "this request carries the secret itself, so it is not printed",
            ));
        }
        let command = curl(&request);
        (0..times).for_each(|_| output::either(json, json!({ "curl": command }), &command));
        return Ok(true);
    }

    let mut all_accepted = true;
    for _ in 0..times {
        let mut response = agent()
            .run(request.clone())
            .map_err(|error| Error::failed(format!("no answer from the receiver: {error}")))?;
        let mut body = Vec::new();
        response.body_mut().as_reader().take(4096).read_to_end(&mut body).map_err(Error::failed)?;
        let (status, body) = (response.status(), String::from_utf8_lossy(&body));
        output::either(
            json,
            json!({ "status": status.as_u16(), "body": body }),
            format!("{status} {body}").trim_end(),
        );
        all_accepted &= status.is_success();
    }
    Ok(all_accepted)
}

pub(crate) fn choose_tls() {
    #[allow(deprecated, reason = "sqlx brings ring already, and it builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Follows no redirect: providers do not, and a token must not stray to another host.
pub(crate) fn agent() -> ureq::Agent {
    choose_tls();
    let roots = ureq::tls::TlsConfig::builder().root_certs(ureq::tls::RootCerts::PlatformVerifier);
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .tls_config(roots.build());
    let config = config.user_agent(concat!("tower-webhook/", env!("CARGO_PKG_VERSION")));
    config.timeout_global(Some(Duration::from_secs(30))).build().into()
}

fn signed(args: &Send) -> Result<Request<Vec<u8>>, Error> {
    let url = args.url.trim();
    if !["http://", "https://"].iter().any(|scheme| url.to_lowercase().starts_with(scheme)) {
        return Err(Error::wrong_call("the URL must start with http:// or https://"));
    }
    let provider = args.provider.load()?;
    let mut signer = Signer::new(&args.secrets.load(provider.clone())?)
        .at(times::ago(args.age.unwrap_or_default()));
    if let Some(id) = &args.id {
        signer = signer.id(id);
    }
    if let Some(name) = &args.event_type {
        signer = signer.event_type(name);
    }
    for header in &args.header {
        let (name, value) =
            header.split_once(':').ok_or(Error::wrong_call("a header is 'Name: value'"))?;
        signer = signer.header(name.trim(), value.trim());
    }

    let body = settings::file(args.file.as_deref().unwrap_or(Path::new("-")))?;
    let request = signer.sign(url, body).map_err(Error::wrong_call)?;
    if args.age.is_some() && !provider.signs_time() {
        return Err(Error::wrong_call(format!(
            "{provider} signs no time, so --age would change nothing"
        )));
    }
    let tail: &[u8] = if args.tamper { b" " } else { b"" };
    Ok(request.map(|body| [&body.into_inner().unwrap_or_default(), tail].concat()))
}

/// One line for a POSIX shell. `printf` carries any byte, where a quoted argument could not.
fn curl(request: &Request<Vec<u8>>) -> String {
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let byte = |&byte: &u8| match byte {
        b'%' | b'\\' | b'\'' | ..b' ' | 0x7f.. => format!("\\{byte:03o}"),
        _ => char::from(byte).to_string(),
    };
    let mut command = format!(
        "printf -- '{}' | curl -sS --globoff",
        request.body().iter().map(byte).collect::<String>()
    );
    for (name, value) in request.headers() {
        command += &format!(
            " -H {}",
            quote(&format!("{name}: {}", String::from_utf8_lossy(value.as_bytes())))
        );
    }
    format!("{command} --data-binary @- {}", quote(&request.uri().to_string()))
}
