//! `events prune`.

use std::time::{Duration, SystemTime};

use serde_json::json;
use tower_webhook::inbox::store::Retention;
use tower_webhook::inbox::{Filter, InboxStore, Status};

use crate::args::Prune;
use crate::events::{PAGE, Session};
use crate::{Answer, Error, output};

impl<S: InboxStore> Session<S> {
    pub(crate) async fn prune(&self, Prune { bodies, keys, dry_run }: Prune) -> Answer {
        let (now, mut all_known) = (self.store.now().await?, true);
        for endpoint in self.stats().await?.into_iter().map(|stats| stats.endpoint) {
            let recorded = self.store.endpoint(&endpoint).await?.retention;
            if (recorded, bodies, keys) == (None, None, None) {
                output::note(&format!(
                    "{endpoint}: no worker has recorded a retention yet; give --bodies and --keys"
                ));
                all_known = false;
                continue;
            }
            let recorded =
                recorded.unwrap_or(Retention { bodies: Duration::MAX, keys: Duration::MAX });
            let retention = Retention {
                bodies: bodies.unwrap_or(recorded.bodies),
                keys: keys.unwrap_or(recorded.keys),
            };
            if dry_run {
                self.preview(&endpoint, retention, now).await?;
                continue;
            }

            let progress = output::progress("bodies and events pruned".into());
            while let pruned @ 1.. = self.store.prune(&endpoint, retention, now, PAGE).await? {
                progress.inc(pruned as u64);
            }
            progress.finish_and_clear();
            let pruned = progress.position();
            let text = format!("{endpoint}: {pruned} pruned, counting bodies and whole events");
            output::either(self.json, json!({ "endpoint": endpoint, "pruned": pruned }), &text);
        }
        Ok(all_known)
    }

    async fn preview(
        &self,
        endpoint: &str,
        retention: Retention,
        now: SystemTime,
    ) -> Result<(), Error> {
        let (mut bodies, mut events) = (0, 0);
        for status in [Status::Processed, Status::Discarded] {
            let older_than = |age: Duration| Filter {
                endpoint: Some(endpoint.to_owned()),
                status: Some(status),
                unchanged_since: now.checked_sub(age).or(Some(SystemTime::UNIX_EPOCH)),
                ..Filter::default()
            };
            events += self.store.count(&older_than(retention.keys)).await?;
            let mut next = Some(older_than(retention.bodies.min(retention.keys)));
            while let Some(filter) = next {
                let page = self.store.groups(&filter).await?;
                bodies += page.items.iter().filter(|g| !g.pruned).map(|g| g.count).sum::<u64>();
                next = page.next;
            }
        }
        output::either(
            self.json,
            json!({ "endpoint": endpoint, "bodies": bodies, "events": events, "dry_run": true }),
            &format!("{endpoint}: {bodies} bodies and {events} whole events would be pruned"),
        );
        Ok(())
    }
}
