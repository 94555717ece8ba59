//! `events retention`.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tower_webhook::inbox::InboxStore;
use tower_webhook::inbox::store::{Retention, WorkerRecord};

use crate::events::Session;
use crate::{Error, output};

impl<S: InboxStore> Session<S> {
    pub(crate) async fn show_retention(&self, confirm: bool) -> Result<(), Error> {
        if confirm {
            self.store.confirm_retention(self.require_endpoint().await?).await?;
        }
        let now = self.store.now().await?;
        for endpoint in self.stats().await?.into_iter().map(|stats| stats.endpoint) {
            let Some(recorded) = self.store.endpoint(&endpoint).await?.retention else {
                output::note(&format!("{endpoint}: no worker has recorded a retention yet"));
                continue;
            };
            let workers = self.store.list_workers(&endpoint).await?;
            // Workers with the same settings are listed once.
            let requests: BTreeSet<(Duration, Duration, SystemTime)> = workers
                .iter()
                .filter(|worker| worker.is_live(now))
                .map(|worker| {
                    let bodies = worker.body_retention.unwrap_or(recorded.bodies);
                    let keys = worker.key_retention.unwrap_or(recorded.keys);
                    (bodies, keys, worker.retention_since + WorkerRecord::RETENTION_DELAY)
                })
                .filter(|(bodies, keys, _)| *bodies < recorded.bodies || *keys < recorded.keys)
                .collect();

            let (mut object, text) = describe_retention(recorded);
            let (mut text, mut shorter) = (format!("{endpoint}: {text}"), Vec::new());
            for (bodies, keys, applies_at) in requests {
                let (mut request, periods) = describe_retention(Retention { bodies, keys });
                let applies_at = (applies_at > now).then(|| output::time(applies_at));
                let when = applies_at.as_ref().map_or("now".into(), |at| format!("from {at}"));
                text += &format!("; a running worker asks for {periods}, which applies {when}");
                request["applies_at"] = json!(applies_at);
                shorter.push(request);
            }
            (object["endpoint"], object["shorter"]) = (json!(endpoint), json!(shorter));
            output::either(self.json, object, &text);
        }
        Ok(())
    }
}

fn describe_retention(Retention { bodies, keys }: Retention) -> (Value, String) {
    let format_period = |period: Duration| match period.as_millis() % 86_400_000 {
        0 => format!("{}d", period.as_secs() / 86_400),
        _ => format!("{period:?}"),
    };
    (
        json!({ "body_seconds": bodies.as_secs_f64(), "key_seconds": keys.as_secs_f64() }),
        format!("bodies {} and keys {}", format_period(bodies), format_period(keys)),
    )
}
