//! The rules of an event's life, with no clock and no database.
//!
//! ```text
//!            claim              succeed
//! received ─────────► processing ───────► processed
//!    ▲  hand back, lapse │  ▲ │ dead
//!    └───────────────────┤  │ └─────────► dead
//!          retry, snooze ▼  │ wake, claim
//!                        failed
//! ```
//!
//! An operator's replay leads back to `received`, and a discard or an erasure to `discarded`. A
//! claim is the only step that stores take by themselves, since it must pick its events and take
//! them at once.

use std::time::Duration;

use super::store::{Change, Completion, NewEntry, Queue, State, UNHANDLED_NOTE};
use super::{Action, Skip, Status, lane};
use crate::text::storable;

/// After this many crashes in a row, an event is a suspect. Suspects run one at a time.
const SUSPECT_CRASHES: u32 = 2;
/// From this many on, a crash makes the event dead if it happens while the event runs alone.
const FATAL_CRASHES: u32 = 4;

const UNCONFIRMED: &str = "the handler returned `Ok`, but the statement from `completion_sql` was not \
    committed; run it last in your transaction, and then commit";

const LONGEST_NOTE: usize = 2048;

/// What happened to an event.
#[derive(Clone, Debug)]
pub(crate) enum Transition {
    Succeed(Completion),
    /// The handler succeeded, and was to commit the completion in a transaction of its own.
    Confirm {
        note: Option<String>,
        has_follow_ups: bool,
    },
    /// No handler wants the event. That has no effect, so a replay needs no force.
    Unhandled,
    Retry {
        error: String,
    },
    /// Waits without counting a failure.
    Snooze {
        delay: Duration,
        error: String,
    },
    Dead {
        error: String,
    },
    /// The handler ended the worker's transaction, so some of its writes may have committed.
    EndedTransaction {
        error: String,
    },
    /// The worker gave the event up, for example at shutdown. The attempt is not counted.
    HandBack,
    /// Only other workers have this handler. The attempt is not counted.
    LeaveTo {
        handler: String,
    },
    /// The handler's transaction conflicted with another. The attempt is not counted, and the
    /// worker waits for `delay` before it hands the event back.
    Conflict {
        delay: Duration,
    },
    /// The lease ran out, which is how a crash shows.
    Lapse,
    /// The time for a retry has come.
    Wake,
    Operator(Action),
}

/// When a failed event is tried again, and when it is given up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) max_attempts: u32,
    pub(crate) max_wait: Duration,
    pub(crate) first_backoff: Duration,
    pub(crate) longest_backoff: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_attempts: 25,
            max_wait: Duration::from_secs(7 * 24 * 3600),
            first_backoff: Duration::from_secs(5),
            longest_backoff: Duration::from_secs(6 * 3600),
        }
    }
}

/// The change that `transition` makes to `state`, or `None` if it does not apply there.
/// `random` becomes the new token, and spreads out retries.
pub(crate) fn next(
    state: &State,
    transition: &Transition,
    policy: &Policy,
    random: i64,
) -> Option<Change> {
    let next = State { token: random, completion: None, is_isolated: false, ..state.clone() };
    let mut change = apply_transition(Change::new(state.token, next), state, transition, policy)?;
    change.expects_completion = state.completion.is_some();
    change.releases_order_key = state.order_key.is_some()
        && state.status == Status::Processing
        && !matches!(change.state.status, Status::Processing | Status::Received);
    Some(change)
}

fn apply_transition(
    change: Change,
    state: &State,
    transition: &Transition,
    policy: &Policy,
) -> Option<Change> {
    use Transition::*;

    let (is_running, random) = (state.status == Status::Processing, change.state.token);
    if let Operator(action) = *transition {
        allows(action, state.status, state.pruned, state.erased, state.needs_force).ok()?;
        return Some(match action {
            Action::Replay | Action::ReplayRepeatingEffects => change.replay(),
            Action::Discard => change.discard(),
            Action::Erase => change.erase(state.completion.is_some()),
        });
    }
    // The handler's writes are committed, so the event is done, whatever else a worker reports.
    if let Some(completion) = &state.completion {
        let note = match transition {
            Confirm { note, .. } => note,
            _ => &completion.note,
        };
        return Some(change.succeed(note.as_deref(), completion));
    }

    Some(match transition {
        _ if is_running && state.erased => change.discard(),
        Succeed(done) if is_running => change.succeed(done.note.as_deref(), done),
        Confirm { .. } if is_running => change.retry(UNCONFIRMED, policy, random),
        Unhandled if is_running => change.conclude(Status::Processed, Some(UNHANDLED_NOTE)),
        Retry { error } if is_running => change.retry(error, policy, random),
        Snooze { delay, error } if is_running => change.snooze(*delay, error, policy),
        Dead { error } if is_running => change.conclude(Status::Dead, Some(error)),
        EndedTransaction { error } if is_running => {
            change.conclude(Status::Dead, Some(error)).need_force()
        }
        HandBack | Conflict { .. } if is_running => change.hand_back(),
        LeaveTo { handler } if is_running => change.leave_to(handler),
        Lapse if is_running => change.lapse(state.is_isolated),
        Wake if state.queue == Some(Queue::Delayed) => change.enqueue(),
        _ => return None,
    })
}

/// What a claim does to each event that it takes. The SQL stores do the same in one statement.
pub(crate) fn claim(state: &State, token: i64, lease: Duration) -> Change {
    let attempts = state.attempts.saturating_add(1);
    let next = State {
        token,
        status: Status::Processing,
        queue: None,
        attempts,
        is_isolated: false,
        ..state.clone()
    };
    Change { due_in: Some(lease), ..Change::new(state.token, next) }
}

/// Records whether a running attempt is alone in its process. It keeps the token and the lease.
pub(super) fn set_isolated(state: &State, is_isolated: bool) -> Change {
    Change::new(state.token, State { is_isolated, ..state.clone() })
}

/// Whether an operator may apply `action` to an event in this state.
pub(super) fn allows(
    action: Action,
    status: Status,
    pruned: bool,
    erased: bool,
    needs_force: bool,
) -> Result<(), Skip> {
    use Status::{Dead, Failed, Processing, Received};

    match (action, status) {
        // Only a process that knows only format 2 can make an erased event dead.
        (Action::Discard, Dead) => Ok(()),
        _ if erased => Err(Skip::Erased),
        (Action::Erase, _) | (Action::Discard, Received | Failed) => Ok(()),
        (Action::Discard, _) | (_, Received | Processing) => Err(Skip::Status(status)),
        _ if pruned => Err(Skip::Pruned),
        (Action::Replay, _) if needs_force => Err(Skip::NeedsForce),
        (Action::Replay | Action::ReplayRepeatingEffects, _) => Ok(()),
    }
}

/// `Some` if one more crash could make the event dead, so that it must run alone. The value is the
/// number of such attempts that crashed while other handlers were running after all.
pub(super) fn count_failed_isolations(state: &State) -> Option<u32> {
    state.crashes.checked_sub(FATAL_CRASHES - 1)
}

impl Change {
    fn succeed(self, note: Option<&str>, done: &Completion) -> Self {
        let change = self.conclude(Status::Processed, note).need_force();
        Self { follow_ups: done.follow_ups.clone(), ..change }
    }

    fn retry(mut self, error: &str, policy: &Policy, random: i64) -> Self {
        let doubled = 2_u32.saturating_pow(self.state.failures);
        self.state.failures = self.state.failures.saturating_add(1);
        if self.state.failures >= policy.max_attempts {
            return self.conclude(Status::Dead, Some(error));
        }
        let delay = policy.first_backoff.saturating_mul(doubled).min(policy.longest_backoff);
        // Events that failed together should not return together.
        let percent = 80 + (random.unsigned_abs() % 41) as u32;
        self.conclude(Status::Failed, Some(error)).delay(delay / 100 * percent)
    }

    /// The limit applies to the sum of the delays and not to the event's age, which a backlog or a
    /// wrong clock would also raise.
    fn snooze(mut self, delay: Duration, error: &str, policy: &Policy) -> Self {
        if self.state.waited >= policy.max_wait {
            let limit = policy.max_wait;
            let error = format!("gave up after waiting for {limit:?} in all: {error}");
            return self.conclude(Status::Dead, Some(&error));
        }
        self.state.waited = self.state.waited.saturating_add(delay.max(Duration::from_secs(1)));
        // There may be 100,000 waits, so the history gets only the 1st, 2nd, 4th, 8th and so on.
        let is_kept = self.state.attempts.saturating_sub(self.state.failures).is_power_of_two();
        let change = self.conclude(Status::Failed, Some(error)).delay(delay);
        Self { entry: change.entry.filter(|_| is_kept), ..change }
    }

    fn hand_back(mut self) -> Self {
        self.state.attempts = self.state.attempts.saturating_sub(1);
        self.requeue()
    }

    fn leave_to(mut self, handler: &str) -> Self {
        self.state.lane =
            lane::format_handler_group(handler) + lane::get_own_lane(&self.state.lane);
        self.hand_back()
    }

    /// A crash does not count as a failure, because most likely another event caused it.
    fn lapse(mut self, was_isolated: bool) -> Self {
        self.state.crashes = self.state.crashes.saturating_add(1);
        if was_isolated {
            let error = format!(
                "its worker stopped during each of its last {} attempts; it may be crashing the \
                 process",
                self.state.crashes
            );
            return self.conclude(Status::Dead, Some(&error));
        }
        self.log(Status::Processing, None).requeue()
    }

    fn replay(self) -> Self {
        let mut change = self.log(Status::Received, None);
        change.state = State {
            status: Status::Received,
            attempts: 0,
            failures: 0,
            crashes: 0,
            waited: Duration::ZERO,
            note: None,
            replayed: true,
            ..change.state
        };
        change.enqueue()
    }

    fn discard(mut self) -> Self {
        (self.state.status, self.state.queue) = (Status::Discarded, None);
        self.log(Status::Discarded, None)
    }

    /// An event whose handler has committed counts as processed, but its follow-ups are not stored.
    ///
    /// A running event keeps its order key until its worker reports or its lease expires. The new
    /// token already prevents its commit.
    fn erase(mut self, has_completion: bool) -> Self {
        let mut change = match self.state.status {
            Status::Processed | Status::Discarded => self,
            _ if has_completion => self.conclude(Status::Processed, None).need_force(),
            Status::Processing if self.state.order_key.is_some() => {
                // A process that only knows format 2 would otherwise run it again, with no body.
                self.state.crashes = FATAL_CRASHES;
                self
            }
            _ => self.discard(),
        };
        change.state = State { note: None, pruned: true, erased: true, ..change.state };
        change
    }

    /// Ends an attempt that had a result.
    fn conclude(mut self, status: Status, note: Option<&str>) -> Self {
        let note = note.map(|note| storable(note, LONGEST_NOTE));
        self.state = State { status, queue: None, crashes: 0, note: note.clone(), ..self.state };
        self.log(status, note)
    }

    fn need_force(mut self) -> Self {
        self.state.needs_force = true;
        self
    }

    fn delay(mut self, delay: Duration) -> Self {
        (self.state.queue, self.due_in) = (Some(Queue::Delayed), Some(delay));
        self
    }

    /// Makes the event due, behind the others with its order key, and apart from first attempts.
    fn enqueue(mut self) -> Self {
        self.state.lane = lane::format_retry_lane(&self.state.lane);
        let queue = Queue::of_new(self.state.order_key);
        (self.state.queue, self.due_in) = (Some(queue), Some(Duration::ZERO));
        self
    }

    /// Makes an event that was running due again. It keeps its turn on its order key.
    fn requeue(mut self) -> Self {
        let queue =
            if self.state.crashes < SUSPECT_CRASHES { Queue::Ready } else { Queue::Suspect };
        (self.state.status, self.state.queue) = (Status::Received, Some(queue));
        Self { due_in: Some(Duration::ZERO), ..self }
    }

    fn log(self, status: Status, note: Option<String>) -> Self {
        Self { entry: Some(NewEntry { attempt: self.state.attempts, status, note }), ..self }
    }
}

#[cfg(test)]
mod tests;
