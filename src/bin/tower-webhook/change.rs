//! `events replay`, `events discard` and `events erase`.

use std::io::IsTerminal;

use serde_json::json;
use tower_webhook::inbox::{Action, Bulk, Filter, InboxStore, Skip, Summary};

use crate::args::Change;
use crate::events::{Selected, Session};
use crate::{Answer, Error, output, show};

impl<S: InboxStore> Session<S> {
    pub(crate) async fn change(&self, action: Action, args: Change) -> Answer {
        let lacks_yes = action == Action::Erase && !args.yes;
        let is_dry_run = args.dry_run || lacks_yes;
        let verb = match action {
            Action::Discard => "discarded",
            Action::Erase => "erased",
            _ => "replayed",
        };
        let done = if is_dry_run { format!("would be {verb}") } else { verb.to_owned() };
        let selected = self.select(args.selection).await?;
        let mut bulk = match &selected {
            Selected::Named(_) => Bulk::new(action, Filter::default()),
            Selected::Matching(filter) => Bulk::new(action, Filter::clone(filter)),
        };
        if is_dry_run {
            bulk = bulk.dry_run();
        }

        let is_success = match selected {
            Selected::Named(events) => self.change_named(&mut bulk, action, events, &done).await?,
            Selected::Matching(filter) => {
                if action == Action::ReplayRepeatingEffects && !is_dry_run {
                    let started = filter.unchanged_since.unwrap_or(self.store.now().await?);
                    output::note(&format!(
                        "If this is interrupted, run it again with --unchanged-since {}, so that no event is replayed twice.",
                        output::time(started)
                    ));
                }
                let must_ask = !is_dry_run && !args.yes && std::io::stdin().is_terminal();
                // An erasure's preview is the last chance to see that another customer matches too.
                let spellings = if action == Action::Erase && is_dry_run {
                    filter.spellings()
                } else {
                    Vec::new()
                };
                self.change_matching(&mut bulk, must_ask, &done, &spellings).await?
            }
        };
        if lacks_yes && bulk.progress().changed > 0 {
            output::note("Nothing was changed. Add --yes to erase; that cannot be undone.");
        }
        Ok(is_success)
    }

    async fn change_named(
        &self,
        bulk: &mut Bulk,
        action: Action,
        events: Vec<Summary>,
        done: &str,
    ) -> Answer {
        let changed = bulk.apply(&self.store, events.clone()).await?;
        changed.iter().for_each(|event| self.print(event, done, &[]));
        for event in events.iter().filter(|event| !changed.contains(event)) {
            let reason = action.check(event).err().unwrap_or(Skip::Changed);
            output::note(&format!("{} was skipped: {}", event.id, explain(reason)));
        }
        Ok(bulk.progress().skipped == 0 || action == Action::Erase)
    }

    async fn change_matching(
        &self,
        bulk: &mut Bulk,
        must_ask: bool,
        done: &str,
        spellings: &[String],
    ) -> Answer {
        let mut expected = None;
        if must_ask {
            let total = bulk.preview(&self.store).await?.changed;
            if total > 0 && !confirm(&format!("{total} events will be {done}. Go on? [y/N]"))? {
                output::note("Nothing was changed.");
                return Ok(false);
            }
            expected = Some(total);
        }

        let of_total = expected.map(|total| format!("of {total} ")).unwrap_or_default();
        let bar = output::progress(format!("{of_total}{done}"));
        while let Some(changed) = bulk.next_batch(&self.store).await? {
            bar.inc(changed.len() as u64);
            let mut matches = Vec::new();
            for event in &changed {
                matches.push(self.matches(event, spellings).await?);
            }
            bar.suspend(|| {
                changed
                    .iter()
                    .zip(&matches)
                    .for_each(|(event, found)| self.print(event, done, found))
            });
        }
        bar.finish_and_clear();

        let progress = bulk.progress();
        match progress.changed + progress.skipped {
            0 => output::note("No events match."),
            _ => output::note(&format!("{} {done}.", progress.changed)),
        }
        if let Some(reason) = progress.reason {
            let (count, reason) = (progress.skipped, explain(reason));
            output::note(&format!("{count} skipped. At least one was skipped because {reason}."));
        }
        if let Some(missed @ 1..) = expected.map(|total| total.saturating_sub(progress.changed)) {
            output::note(&format!(
                "{missed} changed after they were counted, and were left alone."
            ));
        }
        Ok(progress.changed > 0 || matches!(progress.reason, None | Some(Skip::Erased)))
    }

    async fn matches(&self, event: &Summary, spellings: &[String]) -> Result<Vec<String>, Error> {
        if spellings.is_empty() {
            return Ok(Vec::new());
        }
        let detail = self.store.detail(event.number).await?;
        Ok(detail.iter().flat_map(|detail| show::matches(&detail.event.body, spellings)).collect())
    }

    fn print(&self, event: &Summary, done: &str, matches: &[String]) {
        let mut object = json!({
            "id": event.id, "endpoint": event.endpoint, "number": event.number, "action": done,
        });
        let mut text = format!("{} {done}", event.id);
        if !matches.is_empty() {
            object["matches"] = json!(matches);
            text += &format!("; it contains {}", matches.join(" and "));
        }
        output::either(self.json, object, &text);
    }
}

fn explain(reason: Skip) -> String {
    match reason {
        Skip::NeedsForce => format!("{reason}. Add --force to replay it anyway"),
        _ => reason.to_string(),
    }
}

fn confirm(question: &str) -> Result<bool, Error> {
    output::note(question);
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).map_err(Error::failed)?;
    Ok(["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes)))
}
