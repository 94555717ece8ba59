//! `events list`.

use tower_webhook::inbox::{Filter, InboxStore, Summary};

use crate::events::{PAGE, Session};
use crate::{Error, output, show};

const ROWS: usize = 50;

impl<S: InboxStore> Session<S> {
    pub(crate) async fn list(&self, filter: Filter, limit: Option<usize>) -> Result<(), Error> {
        let mut left = limit.unwrap_or(if self.json { usize::MAX } else { ROWS });
        let (mut next, mut rows) = (Some(filter.clone()), Vec::new());
        let progress = output::progress("found; Ctrl-C stops the search".into());
        while let Some(rest) = next.take_if(|_| left > 0 && !output::is_closed()) {
            let page = self.store.page(&Filter { limit: PAGE.min(left), ..rest }).await?;
            left -= page.items.len();
            progress.inc(page.items.len() as u64);
            next = page.next;
            // A search towards newer events finds its pages in the wrong order for printing.
            if self.json && filter.after.is_none() {
                progress.suspend(|| print_json(&page.items));
            } else {
                rows.extend(page.items);
            }
        }
        progress.finish_and_clear();

        rows.sort_unstable_by_key(|event| std::cmp::Reverse(event.number));
        if self.json {
            print_json(&rows);
            return Ok(());
        }
        let (Some(newest), Some(oldest)) = (rows.first(), rows.last()) else {
            output::note("No events match.");
            return Ok(());
        };
        show::summaries(&rows);

        let has_older = filter.after.is_some() || next.is_some();
        let has_newer = filter.before.is_some() || (filter.after.is_some() && next.is_some());
        let total = match has_older || has_newer {
            true => self.store.count(&Filter { before: None, after: None, ..filter }).await?,
            false => rows.len() as u64,
        };
        let mut note = format!("{} of {total} matching events.", rows.len());
        if total > rows.len() as u64 {
            note.extend(
                has_older.then(|| format!(" For older ones, use --before {}.", oldest.number)),
            );
            note.extend(
                has_newer.then(|| format!(" For newer ones, use --after {}.", newest.number)),
            );
        }
        output::note(&note);
        Ok(())
    }
}

fn print_json(events: &[Summary]) {
    events.iter().for_each(|event| output::object(&show::summary_json(event)));
}
