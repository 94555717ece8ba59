use super::Transition::*;
use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn running(state: &State) -> State {
    claim(state, 1, SECOND).state
}

fn step(state: &State, transition: Transition) -> Change {
    // With this number, a backoff is not spread.
    next(state, &transition, &Policy::default(), 20).unwrap()
}

/// The state after an attempt that ends so.
fn attempt(state: &State, transition: Transition) -> State {
    step(&running(state), transition).state
}

fn new() -> State {
    State::new(1, None, "acme")
}

fn booked() -> Completion {
    Completion { note: Some("booked".into()), ..Completion::default() }
}

fn retry() -> Transition {
    Retry { error: "no".into() }
}

fn snooze(delay: Duration) -> Transition {
    Snooze { delay, error: "later".into() }
}

fn all() -> [Transition; 14] {
    let error = || "no".to_owned();
    [
        Confirm { note: None, has_follow_ups: false },
        Unhandled,
        Succeed(Completion::default()),
        retry(),
        snooze(SECOND),
        Dead { error: error() },
        EndedTransaction { error: error() },
        HandBack,
        Lapse,
        Wake,
        Operator(Action::Replay),
        Operator(Action::ReplayRepeatingEffects),
        Operator(Action::Discard),
        Operator(Action::Erase),
    ]
}

#[test]
fn each_state_allows_only_its_transitions() {
    let processed = attempt(&new(), Succeed(Completion::default()));
    // One letter for the status after each of `all`: received, processed, failed, dead or discarded
    // (x). A dot is a refusal.
    let table = [
        (new(), "............xx"),
        (running(&new()), "fppffddrr....x"),
        (attempt(&new(), retry()), ".........frrxx"),
        (attempt(&new(), Dead { error: "no".into() }), "..........rrxx"),
        (attempt(&new(), EndedTransaction { error: "no".into() }), "...........rxx"),
        (step(&new(), Operator(Action::Discard)).state, "..........rr.x"),
        (processed.clone(), "...........r.p"),
        (State { pruned: true, ..processed }, ".............p"),
        (step(&new(), Operator(Action::Erase)).state, ".............."),
        (State { completion: Some(Completion::default()), ..running(&new()) }, "pppppppppp...p"),
    ];
    for (state, expected) in table {
        let letter = |transition: Transition| {
            let Some(change) = next(&state, &transition, &Policy::default(), 77) else {
                return '.';
            };
            assert_eq!((change.expected_token, change.state.token), (state.token, 77));
            assert_eq!(change.due_in.is_some(), change.state.queue.is_some());
            assert_eq!(change.state.completion, None, "a completion counts only once");
            b"r?pfdx"[change.state.status as usize] as char
        };
        assert_eq!(String::from_iter(all().map(letter)), expected, "{state:?}");
    }
}

#[test]
fn a_claim_takes_the_event_off_its_queue_under_a_new_token() {
    let Change { expected_token, state, due_in, .. } = claim(&new(), 2, SECOND);
    assert_eq!((expected_token, due_in), (new().token, Some(SECOND)));
    assert_eq!(
        state,
        State { token: 2, status: Status::Processing, queue: None, attempts: 1, ..new() }
    );
}

#[test]
fn an_erasure_leaves_no_note_and_no_body() {
    let state = step(&attempt(&new(), retry()), Operator(Action::Erase)).state;
    assert_eq!((state.note, state.pruned, state.erased), (None, true, true));
}

#[test]
fn failures_back_off_and_the_25th_is_dead() {
    let (mut state, mut delays) = (new(), Vec::new());
    while state.status != Status::Dead {
        let change = step(&running(&state), retry());
        delays.extend(change.due_in.map(|delay| delay.as_secs()));
        state = change.state;
    }
    assert_eq!((state.attempts, &delays[..3], delays[23]), (25, &[5, 10, 20][..], 21_600));

    let spread =
        |random| next(&running(&new()), &retry(), &Policy::default(), random).unwrap().due_in;
    assert_eq!([spread(0), spread(40)], [Some(4 * SECOND), Some(6 * SECOND)]);
}

#[test]
fn only_failures_count_towards_the_limit() {
    let policy = Policy { max_attempts: 2, ..Policy::default() };
    let state =
        [Lapse, snooze(SECOND), HandBack, Lapse].into_iter().fold(new(), |s, t| attempt(&s, t));
    let first = next(&running(&state), &retry(), &policy, 20).unwrap();
    assert_eq!((first.state.attempts, first.due_in), (4, Some(5 * SECOND)));
    assert_eq!(
        next(&running(&first.state), &retry(), &policy, 20).unwrap().state.status,
        Status::Dead
    );
}

#[test]
fn even_the_shortest_waits_end_and_leave_a_short_history() {
    let (mut state, mut entries) = (new(), 0);
    while state.status != Status::Dead {
        let change = step(&running(&state), snooze(Duration::ZERO));
        entries += usize::from(change.entry.is_some());
        state = change.state;
    }
    assert_eq!((state.attempts, entries), (604_801, 21));
    assert_eq!(
        attempt(&new(), snooze(Duration::MAX)).status,
        Status::Failed,
        "one wait is granted"
    );
}

#[test]
fn four_crashes_in_a_row_are_fatal_and_the_last_is_alone() {
    let mut state = new();
    for (queue, alone) in [(Queue::Ready, false), (Queue::Suspect, false), (Queue::Suspect, true)] {
        state = attempt(&state, Lapse);
        assert_eq!((state.queue, count_failed_isolations(&state).is_some()), (Some(queue), alone));
    }
    let isolated = set_isolated(&running(&state), true).state;
    assert_eq!(step(&isolated, Lapse).state.status, Status::Dead);
    let accompanied = attempt(&state, Lapse);
    assert_eq!((accompanied.queue, count_failed_isolations(&accompanied)), (state.queue, Some(1)));
    assert_eq!(attempt(&state, HandBack).queue, Some(Queue::Suspect), "a shutdown clears nothing");
    assert_eq!(attempt(&state, retry()).crashes, 0, "a result clears the count");
    let discarded = step(&state, Operator(Action::Discard)).state;
    assert_eq!(step(&discarded, Operator(Action::Replay)).state.crashes, 0, "so does a replay");
}

#[test]
fn a_completion_decides_the_note() {
    let completion = Some(booked());
    let Change { state, entry, .. } = step(&State { completion, ..running(&new()) }, retry());
    assert_eq!((state.note.as_deref(), state.needs_force), (Some("booked"), true));
    assert_eq!(entry, Some(NewEntry { attempt: 1, status: Status::Processed, note: state.note }));
}

#[test]
fn a_replay_starts_afresh_but_remembers_a_success() {
    let tried = [retry(), snooze(SECOND), Succeed(booked())];
    let state = tried.into_iter().fold(new(), |state, transition| attempt(&state, transition));
    let replayed = step(&state, Operator(Action::ReplayRepeatingEffects)).state;
    let lane = "\u{1f}retry\u{1f}acme".to_owned();
    assert_eq!(replayed, State { token: 20, replayed: true, needs_force: true, lane, ..new() });
    let failed = attempt(&replayed, retry());
    assert_eq!(next(&failed, &Operator(Action::Replay), &Policy::default(), 0), None);
}

#[test]
fn an_event_keeps_its_turn_on_a_key_only_until_it_has_a_result() {
    let keyed = State::new(1, Some(7), "");
    assert_eq!([Lapse, HandBack].map(|t| attempt(&keyed, t).queue), [Some(Queue::Ready); 2]);
    let failed = attempt(&keyed, retry());
    let queues = [Wake, Operator(Action::Replay)].map(|t| step(&failed, t).state.queue);
    assert_eq!(queues, [Some(Queue::Parked); 2]);
}

#[test]
fn a_skipped_event_can_be_replayed_unless_it_once_succeeded() {
    let replay =
        |state: &State| next(state, &Operator(Action::Replay), &Policy::default(), 0).is_some();
    let skipped = attempt(&new(), Unhandled);
    assert_eq!((skipped.status, replay(&skipped)), (Status::Processed, true));
    assert!(!replay(&attempt(&State { needs_force: true, ..new() }, Unhandled)));
}

#[test]
fn a_confirmation_needs_its_completion() {
    let confirm = Confirm { note: Some("mine".into()), has_follow_ups: false };
    assert_eq!(attempt(&new(), confirm.clone()).status, Status::Failed);
    let done =
        step(&State { completion: Some(Completion::default()), ..running(&new()) }, confirm).state;
    assert_eq!((done.status, done.note.as_deref()), (Status::Processed, Some("mine")));
}
