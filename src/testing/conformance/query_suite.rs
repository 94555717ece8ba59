//! The cases of the inbox suite that cover queries and retention.

use std::time::{Duration, SystemTime};

use super::case::{ANSWERS, Case, LAPSED, LONG, snooze, succeed};
use crate::inbox::Status::{Dead, Discarded, Failed, Processed, Processing, Received};
use crate::inbox::lifecycle::Transition;
use crate::inbox::store::{Claim, EndpointUpdate, Origin, Retention, Rules, State};
use crate::inbox::{Action, Filter, InboxStore, Stats, Status, StoredEvent};

/// Stores one event with each status, under that status's name, and returns their numbers.
async fn one_of_each(case: &Case<'_, impl InboxStore>) -> Vec<i64> {
    for status in [Processing, Processed, Failed, Dead, Discarded, Received] {
        let event_type =
            Some(format!("{}-{}", case.endpoint, status == Dead || status == Processed));
        case.insert(&[StoredEvent { event_type, ..case.event(status.as_str()) }]).await;
        if status == Discarded {
            let number = case.find("discarded").await.number;
            case.store.discard(&[number]).await.expect(ANSWERS);
        } else if status != Received {
            let state = case.claim_one(LONG).await;
            match status {
                Processed => case.apply(&state, succeed()).await,
                Failed => case.apply(&state, snooze(LONG)).await,
                Dead => case.apply(&state, Transition::Dead { error: "note".into() }).await,
                _ => None,
            };
        }
    }
    let mut numbers = Vec::new();
    for status in Status::ALL {
        let summary = case.find(status.as_str()).await;
        assert_eq!(summary.status, status);
        numbers.push(summary.number);
    }
    numbers
}

async fn ids(case: &Case<'_, impl InboxStore>, filter: Filter) -> Vec<String> {
    case.list(filter).await.into_iter().map(|summary| summary.id).collect()
}

async fn stats(case: &Case<'_, impl InboxStore>) -> Stats {
    let all = case.store.stats().await.expect(ANSWERS);
    all.into_iter().find(|stats| stats.endpoint == case.endpoint).expect("the endpoint has figures")
}

pub(super) async fn lists_filter_and_page([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let numbers = one_of_each(&a).await;
    let all = Filter::default;
    let event_type = Some(format!("{}-true", a.endpoint));
    let newest_first = ["received", "discarded", "dead", "failed", "processed", "processing"];

    assert_eq!(ids(&b, all()).await, newest_first);
    assert_eq!(ids(&b, Filter { limit: 2, ..all() }).await, newest_first[..2]);
    let before = Some(numbers[Discarded as usize]);
    assert_eq!(ids(&b, Filter { limit: 2, before, ..all() }).await, newest_first[2..4]);
    let after = Some(numbers[Processed as usize]);
    assert_eq!(ids(&b, Filter { limit: 2, after, ..all() }).await, newest_first[2..4]);
    assert_eq!(ids(&b, Filter { cause: Some("note".into()), ..all() }).await, ["dead"]);
    assert!(ids(&b, Filter { cause: Some("later".into()), ..all() }).await.is_empty());
    assert!(ids(&b, Filter { until: Some(SystemTime::now() - LONG), ..all() }).await.is_empty());
    assert_eq!(ids(&b, Filter { status: Some(Failed), ..all() }).await, ["failed"]);
    assert_eq!(
        ids(&b, Filter { event_type: event_type.clone(), ..all() }).await,
        ["dead", "processed"]
    );
    assert_eq!(
        ids(&b, Filter { since: Some(SystemTime::now() - LONG), ..all() }).await,
        newest_first
    );
    assert!(ids(&b, Filter { since: Some(SystemTime::now() + LONG), ..all() }).await.is_empty());
    assert!(ids(&b, Filter { id: Some("dea\0'%".into()), ..all() }).await.is_empty());

    let anywhere = Filter { event_type, status: Some(Dead), ..all() };
    assert_eq!(b.store.list(&anywhere).await.expect(ANSWERS).len(), 1);

    a.insert(&[StoredEvent { business_key: Some("ours".into()), ..a.event("theirs") }]).await;
    assert_eq!(b.find("ours").await, b.find("theirs").await, "both keys find an event");
    assert!(b.store.detail(i64::MAX).await.expect(ANSWERS).is_none());
}

pub(super) async fn replay_and_discard([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let numbers = one_of_each(&a).await;
    let those = |statuses: &[Status], mut changed: Vec<i64>| {
        let mut expected: Vec<i64> =
            statuses.iter().map(|status| numbers[*status as usize]).collect();
        expected.sort_unstable();
        changed.sort_unstable();
        assert_eq!(changed, expected, "only {statuses:?} change");
    };

    those(&[Received, Failed, Dead], b.store.discard(&numbers).await.expect(ANSWERS));
    assert!(a.claim(10, LONG).await.is_empty(), "a discarded event is not due");
    assert!(a.insert(&[a.event("dead")]).await.is_empty(), "a discarded event keeps its key");
    those(&[Received, Failed, Dead, Discarded], b.store.replay(&numbers).await.expect(ANSWERS));
    those(&[Processed], b.store.replay_repeating_effects(&numbers).await.expect(ANSWERS));

    let claimed = a.claim(10, LAPSED).await;
    assert_eq!(claimed.iter().map(|claimed| claimed.state.attempts).collect::<Vec<_>>(), [1; 5]);
    let history = [(1, Dead, Some("note".into())), (1, Discarded, None), (1, Received, None)];
    assert_eq!(a.history("dead").await, history);
}

pub(super) async fn searches_read_bodies([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let bodies: [(&str, &[u8]); 5] = [
        ("json", r#"{"to":"Ada+x@Example.com","name":"Zoë"}"#.as_bytes()),
        ("form", b"to=ada%2Bx%40example.com&rate=100%25"),
        ("escaped", br#"{"to":"ada\u002Bx@example.com","name":"Zo\u00EB"}"#),
        ("binary", b"\0\xff ADA+x@example.com"),
        ("other", b"{}"),
    ];
    let events = bodies.map(|(id, body)| StoredEvent {
        tenant: Some(id.into()),
        body: body.into(),
        ..a.event(id)
    });
    a.insert(&events).await;

    let containing = |text: &str| Filter { containing: Some(text.into()), ..Filter::default() };
    let email = containing(" ada+X@example.COM ");
    assert_eq!(ids(&b, email.clone()).await, ["binary", "escaped", "form", "json"]);
    assert_eq!(ids(&b, containing("zoë")).await, ["escaped", "json"]);
    assert_eq!(ids(&b, Filter { tenant: Some("form".into()), ..email.clone() }).await, ["form"]);
    for absent in ["", "a_a", "' OR 1=1 --", "303", "\0"] {
        assert!(ids(&b, containing(absent)).await.is_empty(), "{absent:?} is in no body");
    }
    let here = Filter { endpoint: Some(b.endpoint.clone()), ..email };
    assert_eq!(b.store.count(&here).await.expect(ANSWERS), 4);
}

pub(super) async fn erasing_leaves_only_keys([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let mut numbers = one_of_each(&a).await;
    let running = a.state(numbers[Processing as usize]).await;
    let mut parent = numbers[Processed as usize];
    let mut family = Vec::new();
    for id in ["child", "grandchild"] {
        let (origin, headers) = (Origin::FollowUp { parent }, "a: b\n".into());
        a.insert(&[StoredEvent { origin, headers, ..a.event(id) }]).await;
        parent = a.find(id).await.number;
        family.push(parent);
    }
    a.insert(&[a.event("stranger")]).await;

    let erased = b.store.erase(&numbers).await.expect(ANSWERS);
    numbers.extend(family);
    numbers.sort_unstable();
    assert_eq!(erased, numbers, "follow-ups are erased with their parent");
    for number in &numbers {
        let detail = a.store.detail(*number).await.expect(ANSWERS).expect("its key stays");
        let (event, summary) = (detail.event, detail.summary);
        assert!(event.body.is_empty() && event.headers.is_empty(), "{}", event.id);
        assert!(summary.erased && summary.pruned && summary.note.is_none(), "{}", event.id);
        assert!(detail.history.iter().all(|entry| entry.note.is_none()), "{}", event.id);
        assert_eq!(summary.status, if event.id == "processed" { Processed } else { Discarded });
        assert!(a.insert(&[a.event(&event.id)]).await.is_empty(), "a repeat is a duplicate");
    }
    assert!(a.apply(&running, succeed()).await.is_none(), "a running attempt has lost its lease");
    assert!(a.store.replay_repeating_effects(&numbers).await.expect(ANSWERS).is_empty());
    let left = a.claim(10, LONG).await;
    assert!(left.len() == 1 && left[0].event.body == "{}", "only the stranger runs");

    a.insert(&[a.event("stale")]).await;
    let stale = a.state(a.find("stale").await.number).await;
    a.claim_one(LONG).await;
    assert!(a.apply(&stale, Transition::Operator(Action::Erase)).await.is_none());
    assert_eq!(
        a.store.body(stale.number).await.expect(ANSWERS),
        "{}",
        "a refused change erases nothing"
    );
}

pub(super) async fn a_pause_stops_claims([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.store.pause(&a.endpoint).await.expect(ANSWERS);
    let paused_at = stats(&b).await.paused_at;
    assert!(paused_at.is_some() && b.store.endpoint(&b.endpoint).await.expect(ANSWERS).is_paused);

    let claim = Some(Claim { token: 1, lease: LONG });
    let inserted = b.store.insert(&[b.event("x")], claim).await.expect(ANSWERS);
    assert_eq!((inserted.new.len(), inserted.is_claimed), (1, false), "intake goes on");
    assert_eq!(b.state(inserted.new[0].1).await, State::new(inserted.new[0].1, None, ""));
    assert!(b.claim(10, LONG).await.is_empty() && b.claim(1, LONG).await.is_empty());
    a.store.pause(&a.endpoint).await.expect(ANSWERS);
    assert_eq!(stats(&b).await.paused_at, paused_at, "a second pause changes nothing");

    a.store.resume(&a.endpoint).await.expect(ANSWERS);
    assert_eq!((b.claim(10, LONG).await.len(), stats(&b).await.paused_at), (1, None));
}

pub(super) async fn stats_count([a, b]: [Case<'_, impl InboxStore>; 2]) {
    one_of_each(&a).await;
    a.insert(&[a.event("received"), a.event("another")]).await;
    let stats = stats(&b).await;
    assert_eq!(stats.counts, [2, 1, 1, 1, 1, 1], "a repeat is not counted");
    let [first, second] = [Rules::KEY, Rules::TENANT]
        .map(|receiver| EndpointUpdate::AddRules { receiver, worker: Rules::ID_SCOPE });
    for update in [first, second, EndpointUpdate::Progress, EndpointUpdate::Probe] {
        a.store.update_endpoint(&a.endpoint, update).await.expect(ANSWERS);
    }
    let known = b.store.endpoint(&b.endpoint).await.expect(ANSWERS);
    assert_eq!((known.retention, known.due_since), (None, a.find("received").await.due_at));
    let rules = (known.receiver_rules, known.worker_rules);
    assert_eq!(rules, (Rules::KEY | Rules::TENANT, Rules::ID_SCOPE), "rules accumulate");
    assert!(known.has_rules && known.progress_at >= known.due_since);
    assert_eq!(stats.hourly[22] + stats.hourly[23], 7);
    assert_eq!(stats.last_arrival, Some(a.find("another").await.received_at));
    assert_eq!(stats.oldest_waiting, Some(a.find("failed").await.received_at));
}

pub(super) async fn retention_spares_the_unfinished([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let numbers = one_of_each(&a).await;
    let now = b.store.now().await.expect(ANSWERS);
    let prune = async |bodies: Duration, keys: Duration, limit: usize| {
        b.store.prune(&b.endpoint, Retention { bodies, keys }, now, limit).await.expect(ANSWERS)
    };
    let nothing = Retention { bodies: LAPSED, keys: LAPSED };
    let default = Retention::default();
    for (retention, expected) in [(nothing, nothing), (default, default), (nothing, default)] {
        let update = EndpointUpdate::ExtendRetention(retention);
        a.store.update_endpoint(&a.endpoint, update).await.expect(ANSWERS);
        let recorded = b.store.endpoint(&b.endpoint).await.expect(ANSWERS).retention;
        assert_eq!(recorded, Some(expected), "a recorded retention only grows");
    }
    let with_body = a.state(numbers[Processed as usize]).await;

    assert_eq!(b.store.prune("another endpoint", nothing, now, 10).await.expect(ANSWERS), 0);
    assert_eq!(b.store.prune(&b.endpoint, nothing, now - LONG, 10).await.expect(ANSWERS), 0);
    assert_eq!(prune(LONG, LONG, 10).await, 0, "young events stay");
    assert_eq!(prune(LAPSED, LONG, 1).await, 1, "pruning keeps to its limit");
    assert_eq!(prune(LAPSED, LONG, 10).await, 1);

    for (status, number) in Status::ALL.into_iter().zip(&numbers) {
        let detail = a.store.detail(*number).await.expect(ANSWERS).expect("its key stays");
        let finished = matches!(status, Processed | Discarded);
        assert_eq!(
            (detail.summary.pruned, detail.event.body.is_empty()),
            (finished, finished),
            "{status}"
        );
    }
    assert!(a.insert(&[a.event("processed")]).await.is_empty(), "a key outlives its body");
    let pruned = [numbers[Processed as usize], numbers[Discarded as usize]];
    assert!(a.store.replay_repeating_effects(&pruned).await.expect(ANSWERS).is_empty());

    let replay = a.apply(&with_body, Transition::Operator(Action::ReplayRepeatingEffects)).await;
    assert!(replay.is_none(), "pruning changes the token");

    assert_eq!(prune(LAPSED, LAPSED, 10).await, 2);
    assert_eq!(stats(&a).await.counts, [1, 1, 0, 1, 1, 0], "dead and unfinished events stay");
    assert_eq!(a.insert(&[a.event("processed")]).await.len(), 1, "a pruned key counts as new");

    let newest = a.find("processed").await.number;
    a.store.discard(&[newest]).await.expect(ANSWERS);
    let now = b.store.now().await.expect(ANSWERS);
    assert_eq!(b.store.prune(&b.endpoint, nothing, now, 10).await.expect(ANSWERS), 2);
    a.insert(&[a.event("next")]).await;
    assert!(a.find("next").await.number > newest, "a number is never used again");
}
