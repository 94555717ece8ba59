//! Handlers by type, follow-ups, and completing in a transaction of one's own.

use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Executor};
use tower_webhook::inbox::store::Change;
use tower_webhook::inbox::{
    Attempt, Failure, InboxQuery, InboxStore, Permanent, RetryAfter, Status,
};
use tower_webhook::store::MemoryStore;
use tower_webhook::testing::{event, run_handler, run_worker};
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::Effects;
use crate::support::servers::SqliteFile;
use crate::support::*;

#[tokio::test]
async fn the_most_specific_pattern_wins_and_the_rest_can_be_replayed() {
    let store = MemoryStore::new();
    let inbox = Inbox::new("test", store.clone());
    let handlers = |patterns: &[&'static str]| {
        patterns.iter().fold(inbox.handlers(()), |handlers, &pattern| {
            handlers
                .on(pattern, move |_: VerifiedWebhook, _, ()| async move { anyhow::Ok(pattern) })
        })
    };
    let patterns = ["a.*", "a.b.c", "a.b.*"];
    for (event_type, note) in [
        ("a.b.c", "a.b.c"),
        ("A.B.D", "a.b.*"),
        ("a.b.c.d", "a.b.*"),
        ("a.x", "a.*"),
        ("ñ", "unhandled"),
    ] {
        let event = event(json!({ "type": event_type })).id(event_type);
        let ran = run_worker(handlers(&patterns).worker(), event).await;
        assert_eq!((ran.status, ran.note.as_deref()), (Status::Processed, Some(note)));
    }

    let number = [find(&store, "ñ").await.unwrap().number];
    assert_eq!(store.replay(&number).await.unwrap(), number);
    let untyped = run_worker(handlers(&["*"]).worker(), event("{}")).await;
    assert_eq!(untyped.note, find(&store, "ñ").await.unwrap().note.filter(|note| note == "*"));
    assert!(store.replay(&number).await.unwrap().is_empty());

    let (app, seen) = recording(layer().event_types(handlers(&patterns).event_types()));
    for event_type in ["a.x", "b"] {
        send(&app, delivery("1", json!({ "type": event_type }).to_string())).await;
    }
    assert_eq!(seen.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_anywhere_in_the_chain_says_what_happens_next() {
    async fn handler(
        event: VerifiedWebhook,
        _: Attempt<MemoryStore>,
        (): (),
    ) -> anyhow::Result<()> {
        match event.event_type().unwrap() {
            "parse" => event.parse::<u8>().map(drop)?,
            "deep parse" => event.parse::<u8>().map(drop).context("inner").context("outer")?,
            "permanent" => Err(Permanent::new("declined")).context("could not charge")?,
            "later" => anyhow::bail!(RetryAfter::new(Duration::from_secs(900), "busy")),
            _ => anyhow::bail!("no"),
        }
        Ok(())
    }
    for (event_type, status, note, delay) in [
        ("parse", Status::Dead, "expected u8", None),
        ("deep parse", Status::Dead, "expected u8", None),
        ("permanent", Status::Dead, "could not charge: declined", None),
        ("later", Status::Failed, "busy", Some(900..901)),
        ("other", Status::Failed, "no", Some(4..7)),
    ] {
        let store = MemoryStore::new();
        let ran =
            run_handler(&store, (), handler, event(json!({ "type": event_type })).id("1")).await;
        assert!(ran.status == status && ran.note.as_ref().unwrap().ends_with(note), "{ran:?}");
        let stored = find(&store, "1").await.unwrap();
        let wait = stored.due_at.map(|at| at.duration_since(stored.updated_at).unwrap().as_secs());
        assert!(wait.zip(delay).is_none_or(|(wait, delay)| delay.contains(&wait)), "{wait:?}");
    }
}

crate::on_stores!([memory, sqlite, postgres]:
    follow_ups_come_with_the_success_once_and_fail_by_themselves,
    one_replica_hears_of_each_death,
);

async fn follow_ups_come_with_the_success_once_and_fail_by_themselves<S: InboxStore>(store: S) {
    let (inbox, keys) = (Inbox::new("test", store.clone()), Seen::new());
    let worker = || {
        let parent = async |event: VerifiedWebhook<Value>, mut attempt: Attempt<S>, _| {
            if event["transaction"] == true {
                attempt.transaction().await?;
            }
            attempt.follow_up("mail", &"it's ñ")?;
            attempt.follow_up("mail", &"down")?;
            attempt.follow_up("nobody's", &())?;
            if event["fails"] == true { Err("no")? } else { Ok::<_, Failure>(()) }
        };
        let mail = async |text: String, attempt: Attempt<S>, keys: Seen<String>| {
            keys.push(attempt.idempotency_key());
            if text == "down" { Err("the mail server is down") } else { Ok(text) }
        };
        let handlers = inbox.handlers(keys.clone()).on("*", parent).on_follow_up("mail", mail);
        handlers.worker().backoff(Duration::MAX, Duration::MAX)
    };

    for transaction in [false, true] {
        let failing = event(json!({ "transaction": transaction, "fails": true }));
        assert_eq!(run_worker(worker(), failing).await.follow_ups, []);

        // A delivery of a follow-up's name does not reach its handler.
        let id = transaction.to_string();
        let parent = event(json!({ "type": "mail", "transaction": transaction })).id(&id);
        let ran = run_worker(worker(), parent.clone()).await;
        let notes: Vec<_> =
            ran.follow_ups.iter().map(|ran| (ran.status, ran.note.as_deref().unwrap())).collect();
        let unwanted = "no handler takes this follow-up; add one with `on_follow_up`";
        let expected = [
            (Status::Processed, "it's ñ"),
            (Status::Failed, "the mail server is down"),
            (Status::Failed, unwanted),
        ];
        assert_eq!((ran.status, notes), (Status::Processed, expected.to_vec()));

        let number = [find(&store, &id).await.unwrap().number];
        assert_eq!(store.replay_repeating_effects(&number).await.unwrap(), number);
        assert_eq!(run_worker(worker(), parent).await, ran, "a replay sends nothing again");
    }
    assert_eq!(
        (keys.count(), keys.all().into_iter().collect::<std::collections::HashSet<_>>().len()),
        (4, 4)
    );
}

async fn one_replica_hears_of_each_death(store: impl InboxStore) {
    let (inbox, deaths) = (Inbox::new("test", store.clone()), Seen::new());
    inbox.import([event("{}").id("crashes")]).await.unwrap();
    let mut state = store.claim(claim_request(1, ms(0))).await.unwrap().remove(0).state;
    (state.crashes, state.is_isolated) = (3, true);
    let change = Change::new(state.token, state);
    store.apply(&[change]).await.unwrap();
    inbox.import(["fails", "panics"].map(|id| event("{}").id(id))).await.unwrap();

    let workers = [(); 3].map(|()| {
        let deaths = deaths.clone();
        let worker = Inbox::new("test", store.clone()).worker(async |event: VerifiedWebhook, _| {
            assert_eq!(event.id(), "fails");
            Err::<(), _>("no".into())
        });
        start(worker.max_attempts(1).on_dead(move |event| {
            let deaths = deaths.clone();
            async move { _ = deaths.push(event.id) }
        }))
    });
    deaths.reaches(3).await;
    futures_util::future::join_all(workers.map(Running::stop)).await;
    let mut ids = deaths.all();
    ids.sort();
    assert_eq!(ids, ["crashes", "fails", "panics"]);
}

/// `commit` runs statements in a transaction of the application's own.
async fn completes_in_its_own_transaction<S: Effects, F>(
    store: S,
    commit: impl Fn(String) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = sqlx::Result<()>> + Send,
{
    let handler = move |event: VerifiedWebhook, mut attempt: Attempt<S>, store: S| {
        let commit = commit.clone();
        async move {
            attempt.follow_up("mail", &"'; $1 ? \\ ñ")?;
            let sql = format!("INSERT INTO effects VALUES (1); {}", attempt.completion_sql());
            assert!(
                attempt.follow_up("late", &()).is_err() && attempt.transaction().await.is_err()
            );
            match event.event_type().unwrap() {
                "forgets" => {}
                "stale" => {
                    store.execute("UPDATE webhook_inbox_states SET token = 1, status = 'dead', due_at = NULL WHERE status = 'processing'").await;
                    commit(sql).await.unwrap_err();
                }
                "twice" => commit(sql.clone()).await.and(commit(sql).await)?,
                _ => commit(sql).await?,
            }
            Ok::<_, Failure>("mine")
        }
    };
    for (event_type, status, effects) in [
        ("commits", Status::Processed, 1),
        ("twice", Status::Processed, 1),
        ("forgets", Status::Failed, 0),
        ("stale", Status::Dead, 0),
    ] {
        let before = store.effects().await;
        let ran = run_handler(
            &store,
            store.clone(),
            handler.clone(),
            event(json!({ "type": event_type })),
        )
        .await;
        assert_eq!((ran.status, store.effects().await - before), (status, effects), "{ran:?}");
        let payloads: Vec<Value> = ran.follow_ups.into_iter().map(|ran| ran.payload).collect();
        assert_eq!(payloads, vec![json!("'; $1 ? \\ ñ"); effects as usize]);
        assert_eq!(ran.note.as_deref() == Some("mine"), event_type == "commits");
    }
}

macro_rules! committing {
    ($store:expr) => {{
        let pool = $store.pool().clone();
        move |sql: String| {
            let pool = pool.clone();
            async move {
                let mut transaction = pool.begin().await?;
                transaction.execute(AssertSqlSafe(sql)).await?;
                transaction.commit().await
            }
        }
    }};
}

#[tokio::test]
async fn a_handler_completes_in_its_own_transaction_on_sqlite() {
    let file = SqliteFile::new();
    let store = file.connect().await;
    completes_in_its_own_transaction(store.clone(), committing!(store)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_completes_in_its_own_transaction_on_postgres() {
    let store = crate::support::servers::postgres().await;
    completes_in_its_own_transaction(store.clone(), committing!(store)).await;
}
