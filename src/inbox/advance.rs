//! Takes events through the lifecycle's transitions, in a store that others change too.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::lifecycle::{self, Policy, Transition};
use super::store::{Change, State, StateStore};
use super::{Action, Status};
use crate::error::StoreError;
use crate::runtime::random;

/// A state that keeps changing under us is left alone after this many tries.
const TRIES: usize = 4;

/// A transition, and the state in which it was decided on.
#[derive(Clone)]
pub(super) struct PendingStep {
    pub(super) state: State,
    pub(super) transition: Transition,
    /// The next token. It is chosen once, so that a second try recognises a first that took effect.
    pub(super) token: i64,
    /// The [`Change::notify_in`] to use if the event ends dead.
    pub(super) notify_in: Option<Duration>,
}

impl PendingStep {
    pub(super) fn new(state: State, transition: Transition) -> Self {
        Self { state, transition, token: random(), notify_in: None }
    }

    /// The step for a success whose completion has been committed. It is a success only while the
    /// store has that completion. If a failover has lost it, the event runs again.
    pub(super) fn into_committed(mut self) -> Self {
        if let Transition::Succeed(done) =
            std::mem::replace(&mut self.transition, Transition::HandBack)
        {
            self.state.completion = Some(done);
        }
        self
    }

    pub(super) fn change(&self, policy: &Policy) -> Option<Change> {
        let change = lifecycle::next(&self.state, &self.transition, policy, self.token)?;
        let notify_in = self.notify_in.filter(|_| change.state.status == Status::Dead);
        Some(Change { notify_in, ..change })
    }

    /// A worker's result applies only to its own attempt, whose token an erasure may have replaced.
    /// An operator's action applies to any state that allows it, except a forced replay: if the
    /// store's answer was lost, it must not run twice.
    fn still_holds(&self, current: &State) -> bool {
        current.token == self.state.token
            || (current.erased && current.attempts == self.state.attempts)
            || matches!(self.transition, Transition::Operator(action) if action != Action::ReplayRepeatingEffects)
    }
}

/// Returns the change that each step made, or `None` where it no longer applied.
pub(super) async fn advance(
    store: &impl StateStore,
    steps: &[PendingStep],
    policy: &Policy,
) -> Result<Vec<Option<Change>>, StoreError> {
    let mut made: Vec<Option<Change>> = vec![None; steps.len()];
    let mut open: Vec<(usize, PendingStep, Change)> = (steps.iter().enumerate())
        .filter_map(|(index, step)| Some((index, step.clone(), step.change(policy)?)))
        .collect();

    for _ in 0..TRIES {
        if open.is_empty() {
            break;
        }
        // One change for each event, and in order of number, so that two batches cannot deadlock.
        let first: BTreeMap<i64, &(usize, PendingStep, Change)> =
            open.iter().rev().map(|item| (item.1.state.number, item)).collect();
        let changes: Vec<Change> = first.values().map(|(.., change)| change.clone()).collect();
        let applied = store.apply(&changes).await?;
        let applied: HashSet<usize> =
            applied.iter().filter_map(|number| Some(first.get(number)?.0)).collect();
        for (index, _, change) in open.extract_if(.., |(index, ..)| applied.contains(index)) {
            made[index] = Some(change);
        }
        if open.is_empty() {
            break;
        }

        let numbers: Vec<i64> = open.iter().map(|(_, step, _)| step.state.number).collect();
        let states = store.states(&numbers).await?;
        let states: HashMap<i64, State> = states.into_iter().map(|s| (s.number, s)).collect();
        let reconsider = |(index, mut step, change): (usize, PendingStep, Change)| {
            let current = states.get(&step.state.number)?;
            if current.token == step.token {
                made[index] = Some(Change { state: current.clone(), ..change });
                return None;
            }
            step.state = step.still_holds(current).then(|| current.clone())?;
            step.change(policy).map(|change| (index, step, change))
        };
        open = open.into_iter().filter_map(reconsider).collect();
    }
    Ok(made)
}
