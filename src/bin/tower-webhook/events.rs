//! The `events` commands: opens the store, and finds the events that a command names.

use serde_json::json;
use tower_webhook::inbox::{Action, Detail, Filter, InboxStore, Stats, Summary};
use tower_webhook::store::{PostgresStore, SqliteStore};

use crate::args::{Events, EventsCommand, Filters, Selection};
use crate::{Answer, Error, import, output, show};

/// How many events to ask the store for at once.
pub(crate) const PAGE: usize = 500;

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(args: Events, json: bool) -> Answer {
    let (url, endpoint) = (args.database.url()?, args.endpoint);
    if url.starts_with("postgres") {
        let store = PostgresStore::open(&url).await.map_err(Error::wrong_call)?;
        Session { store, endpoint, json }.run(args.command).await
    } else if url.starts_with("sqlite:") {
        let store = SqliteStore::open(&url).await.map_err(Error::wrong_call)?;
        Session { store, endpoint, json }.run(args.command).await
    } else {
        Err(Error::wrong_call("the store's URL must be sqlite://PATH or postgres://…"))
    }
}

/// An open store, with the options that all the commands share.
pub(crate) struct Session<S> {
    pub(crate) store: S,
    endpoint: Option<String>,
    pub(crate) json: bool,
}

/// The events that a [`Selection`] stands for.
pub(crate) enum Selected {
    Named(Vec<Summary>),
    Matching(Box<Filter>),
}

impl<S: InboxStore> Session<S> {
    async fn run(&self, command: EventsCommand) -> Answer {
        match command {
            EventsCommand::List { filter, limit, before, after } => {
                self.list(Filter { before, after, ..self.filter(filter) }, limit).await?;
            }
            EventsCommand::Show { id, number, body, raw } => {
                let detail = self.detail(&self.find(&id, number).await?).await?;
                if raw {
                    show::raw_body(&detail)?;
                } else {
                    let follow_ups = self.store.follow_ups(&[detail.summary.number]).await?;
                    show::detail(&detail, &follow_ups, body, self.json);
                    let endpoint = &detail.summary.endpoint;
                    if self.store.endpoint(endpoint).await?.is_paused {
                        output::note(&format!("{endpoint} is paused, so no attempt will start."));
                    }
                }
            }
            EventsCommand::Stats => show::stats(&self.stats().await?, self.json),
            EventsCommand::Causes(filter) => {
                show::causes(&self.store.dead_causes(&self.filter(filter)).await?, self.json);
            }
            EventsCommand::Replay { change, force } => {
                let action = if force { Action::ReplayRepeatingEffects } else { Action::Replay };
                return self.change(action, change).await;
            }
            EventsCommand::Discard(change) => return self.change(Action::Discard, change).await,
            EventsCommand::Erase(change) => return self.change(Action::Erase, change).await,
            EventsCommand::Pause => self.set_paused(true).await?,
            EventsCommand::Resume => self.set_paused(false).await?,
            EventsCommand::Prune(args) => return self.prune(args).await,
            EventsCommand::Retention { confirm } => self.show_retention(confirm).await?,
            EventsCommand::Export(selection) => return self.export(selection).await,
            EventsCommand::Import(args) => {
                return import::run(&self.store, self.endpoint.as_deref(), args, self.json).await;
            }
        }
        Ok(true)
    }

    /// The value of `--endpoint`. A name that is mistyped must not look like a change that worked.
    pub(crate) async fn require_endpoint(&self) -> Result<&str, Error> {
        let known: Vec<String> =
            self.store.stats().await?.into_iter().map(|s| s.endpoint).collect();
        let choices = format!("This store has: {}", known.join(", "));
        match &self.endpoint {
            Some(name) if known.contains(name) => Ok(name),
            Some(name) => Err(Error::failed(format!("there is no endpoint {name:?}. {choices}"))),
            None => Err(Error::wrong_call(format!("give --endpoint. {choices}"))),
        }
    }

    async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        let endpoint = self.require_endpoint().await?;
        let text = if paused {
            self.store.pause(endpoint).await?;
            format!(
                "{endpoint} is paused. Running handlers finish, and deliveries are still stored."
            )
        } else {
            self.store.resume(endpoint).await?;
            format!("{endpoint} is active.")
        };
        output::either(self.json, json!({ "endpoint": endpoint, "paused": paused }), &text);
        Ok(())
    }

    async fn export(&self, selection: Selection) -> Answer {
        let (mut events, mut next) = match self.select(selection).await? {
            Selected::Named(events) => (events, None),
            Selected::Matching(filter) => (Vec::new(), Some(Filter { after: Some(0), ..*filter })),
        };
        let (mut exported, mut pruned) = (0_u64, 0_u64);
        loop {
            for event in &events {
                let detail = self.detail(event).await?;
                if detail.summary.pruned {
                    pruned += 1;
                } else {
                    output::object(&detail.event.to_export());
                    exported += 1;
                }
            }
            let Some(filter) = next.filter(|_| !output::is_closed()) else { break };
            let page = self.store.page(&filter).await?;
            (events, next) = (page.items.into_iter().rev().collect(), page.next);
        }
        if pruned > 0 {
            output::note(&format!("{pruned} left out, because their bodies are gone."));
        } else if exported == 0 {
            output::note("No events match.");
        }
        Ok(exported > 0)
    }

    /// Finds all named events first, so that a mistyped id changes nothing.
    pub(crate) async fn select(&self, selection: Selection) -> Result<Selected, Error> {
        if selection.ids.is_empty() {
            let filter = self.filter(selection.filter);
            return match filter.is_empty() {
                true => Err(Error::wrong_call("name some ids, or a filter such as --status dead")),
                false => Ok(Selected::Matching(Box::new(filter))),
            };
        }
        let mut events = Vec::new();
        for id in &selection.ids {
            events.push(self.find(id, selection.number).await?);
        }
        events.sort_by_key(|event| event.number);
        events.dedup_by_key(|event| event.number);
        Ok(Selected::Named(events))
    }

    async fn detail(&self, event: &Summary) -> Result<Detail, Error> {
        let detail = self.store.detail(event.number).await?;
        detail.ok_or_else(|| Error::failed(format!("{:?} has just been pruned", event.id)))
    }

    async fn find(&self, id: &str, is_number: bool) -> Result<Summary, Error> {
        let missing = || Error::failed(format!("no event is stored under {id:?}"));
        if is_number {
            let number = id
                .trim()
                .parse()
                .map_err(|_| Error::wrong_call(format!("{id:?} is not a number")))?;
            let found = self.store.detail(number).await?.map(|detail| detail.summary);
            return found.filter(|event| self.covers(&event.endpoint)).ok_or_else(missing);
        }
        let mut found = Vec::new();
        for id in [id, id.trim()] {
            if found.is_empty() {
                let filter = Filter {
                    id: Some(id.to_owned()),
                    endpoint: self.endpoint.clone(),
                    ..Filter::default()
                };
                found = self.store.list(&filter).await?;
            }
        }
        if found.len() > 1 {
            let places: Vec<String> = found
                .iter()
                .map(|event| format!("{} (number {})", event.endpoint, event.number))
                .collect();
            return Err(Error::wrong_call(format!(
                "{id:?} is in {}; add --endpoint, or use --number",
                places.join(" and ")
            )));
        }
        found.pop().ok_or_else(missing)
    }

    pub(crate) async fn stats(&self) -> Result<Vec<Stats>, Error> {
        let mut all = self.store.stats().await?;
        all.retain(|stats| self.covers(&stats.endpoint));
        Ok(all)
    }

    fn covers(&self, endpoint: &str) -> bool {
        self.endpoint.as_ref().is_none_or(|only| only == endpoint)
    }

    fn filter(&self, filters: Filters) -> Filter {
        let Filters {
            status,
            unhandled,
            event_type,
            tenant,
            since,
            until,
            unchanged_since,
            containing,
            cause,
        } = filters;
        Filter {
            endpoint: self.endpoint.clone(),
            status,
            unhandled,
            event_type,
            tenant,
            since,
            until,
            unchanged_since,
            containing,
            cause,
            limit: PAGE,
            ..Filter::default()
        }
    }
}
