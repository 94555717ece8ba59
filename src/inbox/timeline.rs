use std::time::SystemTime;

use super::record::Origin;
use super::{Detail, Status};

/// One step in an event's life.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// When it happened, or will.
    pub at: SystemTime,
    /// The status that it is closest to.
    pub status: Status,
    /// What happened, such as `attempt 2 failed`.
    pub what: String,
    /// What the handler returned, or its error. It may hold a sender's text.
    pub note: Option<String>,
}

impl Detail {
    /// The event's life in order, from its arrival to what comes next.
    pub fn timeline(&self) -> Vec<Step> {
        let summary = &self.summary;
        let step =
            |at: SystemTime, status: Status, what: String| Step { at, status, what, note: None };

        let arrival = match self.event.origin {
            Origin::Delivery => "verified and stored".into(),
            Origin::Import => "imported".into(),
            Origin::FollowUp { parent: 0 } => "imported as a follow-up".into(),
            Origin::FollowUp { parent } => format!("stored as a follow-up of event {parent}"),
        };
        let mut steps = vec![step(summary.received_at, Status::Received, arrival)];
        steps.extend(self.history.iter().map(|entry| {
            let n = entry.attempt;
            let (status, what) = match entry.status {
                Status::Received => (Status::Received, "replayed".into()),
                Status::Processing => (Status::Failed, format!("attempt {n} lost its worker")),
                Status::Processed => (Status::Processed, format!("processed in attempt {n}")),
                Status::Failed => (Status::Failed, format!("attempt {n} failed")),
                Status::Dead => (Status::Dead, format!("dead after attempt {n}")),
                other => (other, other.to_string()),
            };
            Step { note: entry.note.clone(), ..step(entry.at, status, what) }
        }));

        let (n, status) = (summary.attempts, summary.status);
        steps.extend(match (status, summary.due_at) {
            (Status::Processing, _) => {
                Some(step(summary.updated_at, status, format!("attempt {n} is running")))
            }
            (Status::Received | Status::Failed, Some(due)) => {
                Some(step(due, Status::Received, format!("attempt {} is due", n.saturating_add(1))))
            }
            _ if summary.erased => {
                Some(step(summary.updated_at, Status::Discarded, "erased".into()))
            }
            _ => None,
        });
        steps
    }
}
