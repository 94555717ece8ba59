//! The cases of the inbox suite that cover what workers share, and what they recover from.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use super::case::{ANSWERS, Case, LAPSED, LONG, change, succeed};
use crate::inbox::lifecycle::Transition;
use crate::inbox::store::{Change, ClaimRequest, Lease, Retention, WorkerRecord};
use crate::inbox::{Filter, InboxStore, Status, StoredEvent};
use crate::runtime::random;

pub(super) async fn check_lane_ranges([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let mut lanes: Vec<String> = (10..60).map(|n| format!("follow-up mail {n}")).collect();
    lanes.extend(["a", "a", "z", "z"].map(String::from));
    let create_event =
        |(index, lane): (usize, String)| StoredEvent { lane, ..a.event(&index.to_string()) };
    a.insert(&lanes.into_iter().enumerate().map(create_event).collect::<Vec<_>>()).await;
    let claim_lanes = async |skip_lanes: &[Range<String>], limit: usize| {
        let request = b.request(limit, LONG);
        let request = ClaimRequest { after_lane: "a", skip_lanes, background_limit: 2, ..request };
        let claimed = b.store.claim(request).await.expect(ANSWERS);
        let mut lanes: Vec<String> = claimed.into_iter().map(|event| event.state.lane).collect();
        lanes.sort();
        lanes
    };
    let limited = claim_lanes(&[], 8).await;
    assert_eq!(limited, ["follow-up mail 10", "follow-up mail 11"], "the background limit applies");
    let skipped = ["follow-up mail ".to_owned().."follow-up mail!".to_owned()];
    assert_eq!(claim_lanes(&skipped, 4).await, ["a", "a", "z", "z"], "a range of lanes is skipped");
}

pub(super) async fn check_newest_first([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&["1", "2", "3"].map(|id| a.event(id))).await;
    a.insert(&[StoredEvent { lane: "a".into(), ..a.event("other lane") }]).await;
    let skip_lanes = &["a".to_owned().."b".to_owned()];
    let request = ClaimRequest { is_newest_first: true, skip_lanes, ..b.request(1, LONG) };
    assert_eq!(b.store.claim(request).await.expect(ANSWERS)[0].event.id, "3");
}

pub(super) async fn check_missing_completion([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&[a.event("x")]).await;
    let state = a.claim_one(LONG).await;
    let success = Change { expects_completion: true, ..change(&state, succeed()) };
    assert!(b.store.apply(&[success]).await.expect(ANSWERS).is_empty(), "the completion is lost");
    assert_eq!(a.state(state.number).await, state);
}

pub(super) async fn check_worker_records([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let started_at = a.store.now().await.expect(ANSWERS);
    let record = WorkerRecord {
        id: random(),
        patterns: vec!["it's.*".into()],
        follow_ups: vec!["ñ".into()],
        body_retention: None,
        key_retention: Some(LONG),
        retention_since: started_at,
        renewed_at: SystemTime::UNIX_EPOCH,
    };
    let list_records = async || b.store.list_workers(&b.endpoint).await.expect(ANSWERS);
    a.store.renew_worker(&a.endpoint, &record).await.expect(ANSWERS);
    let stored = list_records().await.remove(0);
    assert!(stored.renewed_at >= started_at);
    assert_eq!(stored, WorkerRecord { renewed_at: stored.renewed_at, ..record.clone() });

    b.store.confirm_retention(&b.endpoint).await.expect(ANSWERS);
    a.store.renew_worker(&a.endpoint, &record).await.expect(ANSWERS);
    let since: Vec<SystemTime> = list_records().await.iter().map(|r| r.retention_since).collect();
    assert_eq!(since, [SystemTime::UNIX_EPOCH], "a renewal keeps a confirmation");

    for (age, expected_count) in [(Duration::ZERO, 1), (WorkerRecord::LIFETIME + LONG, 0)] {
        a.store
            .prune(&a.endpoint, Retention::default(), started_at + age, 10)
            .await
            .expect(ANSWERS);
        assert_eq!(list_records().await.len(), expected_count, "only an old record is pruned");
    }
}

pub(super) async fn check_dead_notices([a, b]: [Case<'_, impl InboxStore>; 2]) {
    a.insert(&["due", "leased", "none"].map(|id| a.event(id))).await;
    let mut dead = Vec::new();
    for notify_in in [Some(LAPSED), Some(LONG), None] {
        let death = change(&a.claim_one(LONG).await, Transition::Dead { error: "no".into() });
        dead.push(death.state.lease());
        a.store.apply(&[Change { notify_in, ..death }]).await.expect(ANSWERS);
    }
    let claim_notices = async |lease: Duration| {
        b.store.claim_dead_notices(&b.endpoint, lease, 10).await.expect(ANSWERS)
    };
    assert_eq!(claim_notices(LAPSED).await, [dead[0].number], "only a due notice is claimed");
    a.store.remove_dead_notice(Lease { token: 0, ..dead[0] }).await.expect(ANSWERS);
    assert_eq!(claim_notices(LAPSED).await, [dead[0].number], "a stale token removes nothing");
    a.store.remove_dead_notice(dead[0]).await.expect(ANSWERS);
    assert!(claim_notices(LAPSED).await.is_empty(), "a removed notice is gone");

    a.insert(&[a.event("again")]).await;
    let death = change(&a.claim_one(LONG).await, Transition::Dead { error: "no".into() });
    a.store.apply(&[Change { notify_in: Some(LAPSED), ..death }]).await.expect(ANSWERS);
    let counts = [claim_notices(LONG).await.len(), claim_notices(LONG).await.len()];
    assert_eq!(counts, [1, 0], "a claim leases the notice");
}

pub(super) async fn check_unhandled_counts([a, b]: [Case<'_, impl InboxStore>; 2]) {
    for (id, event_type) in [("1", Some("t")), ("2", Some("t")), ("3", None), ("done", Some("t"))] {
        a.insert(&[StoredEvent { event_type: event_type.map(Into::into), ..a.event(id) }]).await;
        let transition = if id == "done" { succeed() } else { Transition::Unhandled };
        a.apply(&a.claim_one(LONG).await, transition).await;
    }
    let get_counts = async || {
        let all = b.store.stats().await.expect(ANSWERS).into_iter();
        Vec::from_iter(all.filter(|stats| stats.endpoint == b.endpoint).flat_map(|s| s.unhandled))
    };
    assert_eq!(get_counts().await, [(String::new(), 1), ("t".into(), 2)]);
    let found = b.list(Filter { unhandled: true, ..Filter::default() }).await;
    assert!(found.iter().map(|event| &event.id).eq(["3", "2", "1"]));

    a.store.replay(&[found[0].number]).await.expect(ANSWERS);
    a.store.erase(&[found[1].number]).await.expect(ANSWERS);
    assert_eq!(get_counts().await, [("t".into(), 1)], "only replayable events count");
}

pub(super) async fn check_erasure_of_key_holder([a, b]: [Case<'_, impl InboxStore>; 2]) {
    let order_key = Some(random());
    a.insert(&["first", "second"].map(|id| StoredEvent { order_key, ..a.event(id) })).await;
    let running = a.claim_one(LONG).await;
    let lease_end = a.find("first").await.due_at;
    b.store.erase(&[running.number]).await.expect(ANSWERS);
    let erased = a.find("first").await;
    assert_eq!((erased.erased, erased.due_at), (true, lease_end), "its lease runs on");
    assert!(a.apply(&running, succeed()).await.is_none(), "the attempt has lost its token");
    assert!(b.claim(10, LONG).await.is_empty(), "the erased event still holds the key");

    let ended = b.apply(&b.state(running.number).await, Transition::Lapse).await;
    assert_eq!(ended.map(|state| state.status), Some(Status::Discarded));
    assert_eq!(b.claim(10, LONG).await.len(), 1, "the key is released");
}
