//! One event: its page, its downloads, and the actions on it.

use askama::Template;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};

use super::format;
use super::page::{Failed, Frame, SCRIPT, STYLE, Visit, render};
use crate::inbox::store::Origin;
use crate::inbox::{Action, Bulk, Detail, Filter, InboxQuery, StoredEvent, Summary};
use crate::payload::json::{self, Layout};
use crate::payload::{PackedHeaders, View};
use crate::runtime::offload;

/// A browser takes seconds to lay out more text than this.
const SHOWN_BYTES: usize = 4 << 20;

#[derive(Template)]
#[template(path = "event.html")]
struct Event<'a> {
    frame: &'a Frame,
    /// The link to this page.
    here: String,
    detail: &'a Detail,
    summary: &'a Summary,
    /// The event's follow-ups.
    events: Vec<Summary>,
    payload: String,
    is_cut: bool,
    /// What became of the operator's last action.
    notice: Option<&'static str>,
    /// The name of the action that the operator is asked to confirm.
    confirms: Option<(&'static str, Action)>,
}

pub(super) async fn show<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let detail = find(&store, &visit).await?;
        let summary = &detail.summary;
        // The script that keeps the page fresh does not replace the payload.
        let (mut payload, mut is_cut) = (String::new(), false);
        if visit.field("live").is_none() {
            let event = detail.event.clone();
            (payload, is_cut) = offload(event.body.len(), move || readable(&event)).await;
        }
        let notice = match (visit.field("changed"), visit.field("done").as_deref()) {
            (Some(_), _) => Some(
                "The event had already changed, perhaps through your own first click, so the action \
                 was not applied again. This is its current state.",
            ),
            (_, Some("replay" | "force-replay")) => Some("The event was replayed."),
            (_, Some("discard")) => Some("The event was discarded."),
            (_, Some("erase")) => Some("The event and its follow-ups were erased."),
            _ => None,
        };
        let mut confirmable = [("discard", Action::Discard), ("erase", Action::Erase)].into_iter();
        let event = Event {
            frame: &visit.frame,
            here: visit.frame.link(&format!("/events/{}", summary.number)),
            detail: &detail,
            summary,
            events: store.follow_ups(&[summary.number]).await?,
            payload,
            is_cut,
            notice,
            confirms: confirmable.find(|(name, action)| {
                visit.field(name).is_some() && action.check(summary).is_ok()
            }),
        };
        Ok(render(StatusCode::OK, &event))
    };
    visit.answer(page).await
}

pub(super) async fn body<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    visit.answer(download(&store, &visit, "body", |event| event.body)).await
}

pub(super) async fn export<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let line = |event: StoredEvent| format!("{}\n", event.to_export()).into();
    visit.answer(download(&store, &visit, "jsonl", line)).await
}

/// A double click, the Back button or a stale page must not act twice, so an action applies only to
/// the state that its page showed.
pub(super) async fn act<Q: InboxQuery>(State(store): State<Q>, visit: Visit) -> Response {
    let page = async {
        let action = visit.action()?;
        let Some(token) = visit.number("shown") else {
            let advice = "Open the event's page, and try again.";
            return Err(Failed(StatusCode::BAD_REQUEST, advice.into()));
        };
        let shown = Summary { token, ..find(&store, &visit).await?.summary };
        let (number, name) = (shown.number, visit.parameter("action"));
        if Bulk::new(action, Filter::default()).apply(&store, vec![shown]).await?.is_empty() {
            return Ok(visit.frame.redirect(&format!("/events/{number}?changed")));
        }
        tracing::info!(number, action = name, "event changed on the dashboard");
        Ok(visit.frame.redirect(&format!("/events/{number}?done={name}")))
    };
    visit.answer(page).await
}

async fn find(store: &impl InboxQuery, visit: &Visit) -> Result<Detail, Failed> {
    let detail = store.detail(visit.parameter("number").parse().unwrap_or(-1)).await?;
    let missing = "There is no such event. It may have been pruned.";
    detail.ok_or(Failed(StatusCode::NOT_FOUND, missing.into()))
}

async fn download(
    store: &impl InboxQuery,
    visit: &Visit,
    extension: &str,
    content: fn(StoredEvent) -> Bytes,
) -> Result<Response, Failed> {
    let Detail { summary, event, .. } = find(store, visit).await?;
    if summary.pruned {
        return Err(Failed(StatusCode::GONE, "The event's body has been pruned or erased.".into()));
    }
    let file = format!("attachment; filename=\"event-{}.{extension}\"", summary.number);
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, &file)];
    Ok((headers, offload(event.body.len(), move || content(event)).await).into_response())
}

/// The body as text, indented if it is JSON, and whether it had to be cut.
fn readable(event: &StoredEvent) -> (String, bool) {
    let headers = PackedHeaders::from_lines(event.headers.clone().into());
    let view = View::packed("", &headers, &event.body);
    let json = view.document().and_then(|_| view.json_bytes());
    let whole = json.as_deref().unwrap_or(&event.body);
    let mut shown = whole[..whole.len().min(SHOWN_BYTES)].to_vec();
    if json.is_some() {
        shown = json::reformat(&shown, Layout::Indented("  "));
    }
    // Indenting makes ordinary JSON up to twice as long, and deeply nested JSON far longer.
    let is_cut = whole.len() > SHOWN_BYTES || shown.len() > 2 * SHOWN_BYTES;
    shown.truncate(2 * SHOWN_BYTES);
    (String::from_utf8_lossy(&shown).into_owned(), is_cut)
}

impl Event<'_> {
    fn allows(&self, action: Action) -> bool {
        action.check(self.summary).is_ok()
    }

    /// Whether a worker may still change the event or a follow-up, so that the page must keep up.
    fn is_live(&self) -> bool {
        let is_unfinished = |event: &Summary| event.due_at.is_some();
        self.confirms.is_none()
            && (is_unfinished(self.summary) || self.events.iter().any(is_unfinished))
    }

    fn parent(&self) -> Option<i64> {
        match self.detail.event.origin {
            Origin::FollowUp { parent: parent @ 1.. } => Some(parent),
            _ => None,
        }
    }
}
