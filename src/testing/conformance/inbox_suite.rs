use std::ops::Range;
use std::time::{Duration, SystemTime};

use futures_util::future::{join, join_all};

use super::case::{ANSWERS, Case, LAPSED, LONG, change, snooze, succeed};
use super::{WriteThrough, query_suite, replica_suite, unique};
use crate::inbox::Status::{Failed, Processed, Processing, Received};
use crate::inbox::lane::to_exact_range;
use crate::inbox::lifecycle::{self, Transition};
use crate::inbox::store::{
    BeginRequest, Claim, ClaimRequest, Committed, Completion, Inserted, Origin, OverdueRequest,
    Queue, State,
};
use crate::inbox::{InboxStore, StoredEvent};
use crate::runtime::random;

/// Checks that an [`InboxStore`] keeps its contract, queries included.
///
/// `a` and `b` are two handles on the same data, as two replicas would have; clones will do. The
/// store need not be empty, and the suite leaves its events behind.
///
/// ```
/// use tower_webhook::{store::MemoryStore, testing::check_inbox_store};
///
/// # #[tokio::main] async fn main() {
/// let store = MemoryStore::new();
/// check_inbox_store(&store, &store.clone()).await;
/// # }
/// ```
///
/// # Panics
///
/// If it does not.
pub async fn check_inbox_store<S: WriteThrough>(a: &S, b: &S) {
    let pair = |name: &str| {
        let endpoint = unique(name);
        [a, b].map(|store| Case { store, endpoint: endpoint.clone() })
    };
    events_come_back_whole(pair("whole")).await;
    keys_are_unique(pair("unique")).await;
    an_insert_can_claim(pair("insert-claim")).await;
    racing_claims_share_nothing(pair("race")).await;
    states_are_kept_as_given(pair("state")).await;
    tokens_fence(pair("fence")).await;
    writes_commit_with_the_success(pair("atomic")).await;
    lanes_take_turns(pair("lanes")).await;
    overdue_events_are_found(pair("overdue")).await;
    order_keys_run_one_at_a_time(pair("order")).await;
    racing_writes_pass_every_turn(pair("order-race")).await;
    replica_suite::check_lane_ranges(pair("ranges")).await;
    replica_suite::check_newest_first(pair("newest")).await;
    replica_suite::check_missing_completion(pair("completion")).await;
    replica_suite::check_worker_records(pair("workers")).await;
    replica_suite::check_dead_notices(pair("notices")).await;
    replica_suite::check_unhandled_counts(pair("unhandled")).await;
    replica_suite::check_erasure_of_key_holder(pair("erase-key")).await;
    query_suite::lists_filter_and_page(pair("list")).await;
    query_suite::replay_and_discard(pair("replay")).await;
    query_suite::searches_read_bodies(pair("search")).await;
    query_suite::erasing_leaves_only_keys(pair("erase")).await;
    query_suite::a_pause_stops_claims(pair("pause")).await;
    query_suite::stats_count(pair("stats")).await;
    query_suite::retention_spares_the_unfinished(pair("prune")).await;
}

async fn events_come_back_whole([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let full = StoredEvent {
        tenant: Some("ten'ant".into()),
        business_key: Some("order \"7\"".into()),
        event_type: Some("ñ雪🦀".into()),
        origin: Origin::Import,
        lane: "la'ne".into(),
        order_key: Some(random()),
        signed_at: Some(SystemTime::UNIX_EPOCH + Duration::from_millis(1_700_000_000_123)),
        headers: "a: \\b\n".into(),
        body: (0..=255).cycle().take(100_000).collect::<Vec<u8>>().into(),
        ..a.event(&"long id ".repeat(2000))
    };
    let large = (0..=250).cycle().take(600_000).collect::<Vec<u8>>().into();
    let events = [
        full,
        StoredEvent { body: "".into(), ..a.event("123") },
        StoredEvent { body: large, ..a.event("large") },
    ];
    a.insert(&events).await;
    a.insert(&[StoredEvent { endpoint: unique("other"), ..a.event("elsewhere") }]).await;

    let request = ClaimRequest { largest_body: 100_000, ..b.request(10, LONG) };
    let mut claimed = b.store.claim(request).await.expect(ANSWERS);
    claimed.sort_by_key(|claimed| claimed.state.number);
    let lengths: Vec<_> = claimed.iter().map(|c| (c.event.body.len(), c.body_len)).collect();
    assert_eq!(lengths, [(100_000, 100_000), (0, 0), (0, 600_000)], "a large body is left out");

    claimed[2].event.body = b.store.body(claimed[2].state.number).await.expect(ANSWERS);
    let found: Vec<StoredEvent> = claimed.into_iter().map(|claimed| claimed.event).collect();
    assert!(
        found == events,
        "a claim returns its endpoint's events as they were stored, numbered in order"
    );
}

async fn keys_are_unique([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let copy = StoredEvent { body: "second".into(), ..a.event("x") };
    assert_eq!(a.insert(&[a.event("x"), copy]).await, [a.event("x").key], "a repeat in a batch");
    assert_eq!(b.insert(&[a.event("x"), a.event("y")]).await, [a.event("y").key], "a later repeat");
    assert_eq!(a.claim(1, LONG).await[0].event.body, "{}", "the first copy counts");

    let (key, former_key) = (a.event("x, scoped").key, Some(a.event("x").key));
    let scoped = StoredEvent { key, former_key, ..a.event("x") };
    assert!(a.insert(std::slice::from_ref(&scoped)).await.is_empty(), "a repeat by its former key");
    assert_eq!(
        a.insert(&[StoredEvent { body: "[]".into(), ..scoped }]).await,
        [key],
        "another body"
    );

    let mut events: Vec<StoredEvent> = (0..200).map(|n| a.event(&n.to_string())).collect();
    let forwards = events.clone();
    events.reverse();
    let (first, second) = join(a.insert(&forwards), b.insert(&events)).await;
    assert_eq!(first.len() + second.len(), 200, "racing inserts store each event once");
}

async fn an_insert_can_claim([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&[a.event("old")]).await;
    let claim = Claim { token: random(), lease: LONG };
    let events = ["x", "old", "y"].map(|id| a.event(id));
    let Inserted { new, is_claimed } = a.store.insert(&events, Some(claim)).await.expect(ANSWERS);
    assert_eq!((new.len(), is_claimed), (2, true), "a repeat is not claimed");
    for id in ["x", "y"] {
        let number = b.find(id).await.number;
        assert!(new.contains(&(a.event(id).key, number)), "an insert returns keys and numbers");
        let expected = lifecycle::claim(&State::new(number, None, ""), claim.token, LONG).state;
        assert_eq!(b.state(number).await, expected, "the state is the one that a claim leaves");
    }
    assert!(b.overdue(&[]).await.is_empty(), "the lease has its length");
    assert_eq!(b.claim(10, LONG).await.len(), 1, "only the older event is left to claim");
}

async fn racing_claims_share_nothing([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&(0..100).map(|n| a.event(&n.to_string())).collect::<Vec<_>>()).await;
    let mut numbers = Vec::new();
    for _ in 0..5 {
        for claimed in join_all([&a, &b, &a, &b].map(|case| case.claim(7, LONG))).await {
            assert!(claimed.len() <= 7, "a claim keeps to its limit");
            numbers.extend(claimed.iter().map(|claimed| claimed.state.number));
        }
    }
    let claims = numbers.len();
    numbers.sort_unstable();
    numbers.dedup();
    assert_eq!((claims, numbers.len()), (100, 100), "each event is claimed once");
}

async fn states_are_kept_as_given([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&[a.event("x")]).await;
    let number = a.find("x").await.number;
    assert_eq!(b.state(number).await, State::new(number, None, ""));

    let mut change = change(&a.claim_one(LONG).await, snooze(LONG));
    change.state = State {
        attempts: 9,
        failures: 5,
        crashes: 3,
        is_isolated: true,
        lane: "an'other".into(),
        note: Some("it's \"ñ\"\n\\".into()),
        replayed: true,
        needs_force: true,
        ..change.state
    };
    assert_eq!(a.store.apply(std::slice::from_ref(&change)).await.expect(ANSWERS), [number]);
    assert_eq!(b.state(number).await, change.state);
    let summary = b.find("x").await;
    assert_eq!(summary.due_at, Some(summary.updated_at + LONG));
    assert_eq!(b.history("x").await, [(1, Failed, Some("later".into()))]);
    assert!(b.claim(1, LONG).await.is_empty(), "a delayed event cannot be claimed");

    let woken = a.apply(&change.state, Transition::Wake).await.expect("its token is current");
    let claimed = b.claim_one(LONG).await;
    let expected =
        State { status: Processing, queue: None, attempts: 10, is_isolated: false, ..woken };
    assert_eq!(claimed, State { token: claimed.token, ..expected }, "a claim keeps the rest");
}

async fn tokens_fence([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&[a.event("x"), a.event("y")]).await;
    let (old, other) = (a.claim_one(LONG).await, a.claim_one(LONG).await);
    b.apply(&old, Transition::Lapse).await.expect("its token is current");
    let new = b.claim_one(LAPSED).await;

    let renewed = a.store.renew(&[old.lease(), new.lease()], LONG).await.expect(ANSWERS);
    assert_eq!(renewed, [new.lease()], "only the latest token renews");
    assert!(a.overdue(&[]).await.is_empty(), "a renewal extends a lease");

    let changes = [change(&old, succeed()), change(&other, succeed())];
    let applied = a.store.apply(&changes).await.expect(ANSWERS);
    assert_eq!(applied, [other.number], "a stale change is refused, and fails no other");
    assert!(b.apply(&new, succeed()).await.is_some(), "a renewal keeps the token");
    assert!(b.apply(&new, snooze(LONG)).await.is_none(), "a token counts once");
    let history = [(1, Processing, None), (2, Processed, Some("done".into()))];
    assert_eq!(a.history("x").await, history, "a refused change adds no history");
}

async fn writes_commit_with_the_success<S: WriteThrough>([a, b]: [Case<'_, S>; 2]) {
    a.insert(&[a.event("x")]).await;
    let old = a.claim_one(LONG).await;
    b.apply(&old, Transition::Lapse).await;
    let new = b.claim_one(LONG).await;

    let follow_up = StoredEvent {
        origin: Origin::FollowUp { parent: new.number },
        event_type: Some("receipt".into()),
        lane: "receipts".into(),
        body: "\"it's $1 ñ\"".into(),
        ..a.event("next")
    };
    let follow_ups = vec![follow_up.clone()];
    let success = Transition::Succeed(Completion { note: Some("done".into()), follow_ups });
    assert!(b.apply(&old, success.clone()).await.is_none() && b.claim(1, LONG).await.is_empty());

    // The attempt, whether to commit it, and whether that is allowed.
    let tries =
        [(&new, false, false), (&old, true, false), (&new, true, true), (&new, true, false)];
    for (state, commits, wins) in tries {
        let request = BeginRequest {
            endpoint: &a.endpoint,
            number: state.number,
            lane: "",
            isolation: None,
            lease: LONG,
        };
        let (mut transaction, _) = a.store.begin(request).await.expect(ANSWERS);
        let name = unique("write");
        let wrote = S::write_retention(&mut transaction, &name).await.expect(ANSWERS);
        let committed = match commits {
            true => a.store.commit(transaction, &change(state, success.clone())).await.ok(),
            false => a.store.rollback(transaction).await.map(|()| None).expect(ANSWERS),
        };
        assert_eq!(committed.is_some(), wins, "only the latest attempt commits, and only once");
        let is_there = b.store.endpoint(&name).await.expect(ANSWERS).retention.is_some();
        assert_eq!(is_there, wins && wrote, "a handler's writes commit if and only if it succeeds");

        if committed == Some(Committed::Completion) {
            let refused = b.apply(&new, Transition::Lapse).await.is_none();
            assert!(refused, "an event with a completion takes only a success");
        }
    }
    let found = b.state(new.number).await;
    if found.completion.is_some() {
        b.apply(&found, Transition::Lapse).await.expect("its token is current");
    }
    let State { status, note, completion, .. } = b.state(new.number).await;
    assert_eq!((status, note.as_deref(), completion), (Processed, Some("done"), None));
    let stored: Vec<StoredEvent> = b.claim(9, LONG).await.into_iter().map(|c| c.event).collect();
    assert!(stored == [follow_up], "a follow-up is stored with the success, and only then");
}

async fn lanes_take_turns([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let event =
        |n: usize| StoredEvent { lane: ["", "b", "c"][n / 10].into(), ..a.event(&n.to_string()) };
    a.insert(&(0..22).map(event).collect::<Vec<_>>()).await;
    let ids = async |after_lane: &str, skip_lanes: &[Range<String>], limit: usize| {
        let request = ClaimRequest { after_lane, skip_lanes, ..b.request(limit, LONG) };
        let mut claimed = b.store.claim(request).await.expect(ANSWERS);
        claimed.sort_by_key(|claimed| claimed.state.number);
        claimed.into_iter().map(|claimed| claimed.event.id).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(ids("", &[], 1).await, "10", "the next lane has the turn");
    assert_eq!(ids("b", &[], 2).await, "0 20", "the turn wraps around");
    assert_eq!(ids("", &["b", "c"].map(to_exact_range), 1).await, "1", "lanes can be left out");
    assert_eq!(ids("z", &[], 6).await, "2 3 11 12 21", "lanes get equal shares");
}

async fn overdue_events_are_found([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let ids = ["lapsed", "running", "retry", "later", "suspect"];
    a.insert(&ids.map(|id| a.event(id))).await;
    a.claim_one(LAPSED).await;
    let running = a.claim_one(LONG).await;
    a.apply(&a.claim_one(LONG).await, snooze(LAPSED)).await;
    a.apply(&a.claim_one(LONG).await, snooze(LONG)).await;
    for _ in 0..2 {
        a.apply(&a.claim_one(LONG).await, Transition::Lapse).await;
    }

    assert_eq!(b.overdue(&[]).await, ["lapsed", "retry", "suspect"]);
    assert_eq!(b.overdue(&[running.token]).await, ["lapsed", "retry", "running", "suspect"]);
    assert!(b.claim(10, LONG).await.is_empty(), "none of them is ready");
    let (endpoint, skip_lanes) = (&b.endpoint, &[to_exact_range("")]);
    let request =
        OverdueRequest { endpoint, now: SystemTime::UNIX_EPOCH, skip_lanes, tokens: &[], limit: 9 };
    assert!(b.store.overdue(request).await.expect(ANSWERS).is_empty(), "a suspect can be skipped");
    let request = ClaimRequest { queue: Queue::Suspect, ..b.request(10, LONG) };
    let claimed = b.store.claim(request).await.expect(ANSWERS);
    assert!(claimed.iter().map(|claimed| &claimed.event.id).eq(["suspect"]));
}

async fn order_keys_run_one_at_a_time([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let (busy, other) = (Some(random()), Some(random()));
    let keys =
        [("1", busy), ("2", busy), ("3", busy), ("4", busy), ("other", other), ("free", None)];
    a.insert(&keys.map(|(id, order_key)| StoredEvent { order_key, ..a.event(id) })).await;
    let claim = async |expected: &[&str], why: &str| {
        let mut claimed = b.claim(10, LONG).await;
        claimed.sort_by_key(|claimed| claimed.state.number);
        let ids: Vec<&str> = claimed.iter().map(|claimed| claimed.event.id.as_str()).collect();
        assert_eq!(ids, expected, "{why}");
        claimed.swap_remove(0).state
    };

    let first = claim(&["1", "other", "free"], "a busy key blocks only itself").await;
    a.apply(&first, Transition::Lapse).await;
    let first = claim(&["1"], "an event keeps its turn after a lapse").await;
    let delayed = a.apply(&first, snooze(LONG)).await.expect("its token is current");
    a.store.discard(&[a.find("2").await.number]).await.expect(ANSWERS);
    let third = claim(&["3"], "neither a retry that waits nor a discard blocks a key").await;

    assert_eq!(a.apply(&delayed, Transition::Wake).await.map(|state| state.status), Some(Failed));
    assert!(b.claim(10, LONG).await.is_empty(), "a retry waits for its key");
    a.apply(&third, succeed()).await;
    assert_eq!(b.claim(10, LONG).await.len(), 1, "a success passes the turn on");
}

async fn racing_writes_pass_every_turn([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let order_key = Some(random());
    let event = |n: usize| [StoredEvent { order_key, ..a.event(&n.to_string()) }];
    a.insert(&event(0)).await;
    for n in 1..=40 {
        let claimed = join_all([&a, &b].map(|case| case.claim(2, LONG))).await.concat();
        assert_eq!(claimed.len(), 1, "an event that arrives as its key is freed gets the turn");
        join(a.insert(&event(n)), b.apply(&claimed[0].state, succeed())).await;
    }
    assert_eq!(a.find("40").await.status, Received);
}
