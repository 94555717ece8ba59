use std::time::SystemTime;

use serde_json::json;
use tower_webhook::secrets::KeyCache;
use tower_webhook::verify::{Delivery, diagnose_async};

use crate::args::Verify;
use crate::{Answer, Error, capture, output, settings};

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(args: &Verify, json: bool) -> Answer {
    let mut secrets = args.secrets.load(args.provider.load()?)?;
    if args.offline || !args.fetched.is_empty() {
        let document =
            |[url, file]: &[String; 2]| Ok((url.trim().to_owned(), settings::file(file.as_ref())?));
        let documents: Result<Vec<_>, Error> =
            args.fetched.as_chunks().0.iter().map(document).collect();
        secrets = secrets.with_key_cache(KeyCache::offline(documents?));
    }
    crate::send::choose_tls();
    let request = capture::parse(&settings::file(&args.file)?).map_err(|why| {
        Error::wrong_call(format!(
            "{} is not a raw HTTP request: {why}. `tower-webhook listen --save FOLDER` captures one",
            args.file.display()
        ))
    })?;

    let url = capture::url(&request.target, &request.headers, args.url.as_deref());
    let delivery = Delivery {
        method: &request.method,
        url: &url,
        headers: &request.headers,
        body: &request.body,
    };

    let result = diagnose_async(delivery, &secrets, args.at.unwrap_or_else(SystemTime::now)).await;
    let fields = match &result {
        Ok(webhook) => vec![
            ("valid", json!(true)),
            ("id", json!(webhook.id())),
            ("event_type", json!(webhook.event_type())),
            ("secret", json!(webhook.secret_position())),
        ],
        Err(diagnosis) => vec![
            ("valid", json!(false)),
            ("cause", json!(diagnosis.cause.to_string())),
            ("advice", json!(diagnosis.advice)),
        ],
    };
    if json {
        output::object(&fields.into_iter().collect());
    } else {
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            output::line(&format!(
                "{name}: {}",
                value.as_str().map_or(value.to_string(), str::to_owned)
            ));
        }
    }
    Ok(result.is_ok())
}
