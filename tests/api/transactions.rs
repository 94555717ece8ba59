//! The transaction that a worker gives its handler.

use std::time::Duration;

use tokio::time::sleep;
use tower_webhook::inbox::{Attempt, Failure, Status};
use tower_webhook::{Inbox, VerifiedWebhook};

use crate::support::effects::{Effects, inbox_with_event};
use crate::support::flaky::{Fault, Flaky};
use crate::support::*;

crate::on_stores!([sqlite, postgres]:
    only_the_attempt_that_succeeds_has_an_effect,
    a_worker_that_lost_its_lease_cannot_commit,
    a_commit_whose_answer_is_lost_has_one_effect,
    a_transaction_left_with_another_task_fails_the_attempt,
    an_attempt_that_outlives_its_handler_gives_no_transaction,
    a_handler_that_ends_the_transaction_is_dead_and_needs_force,
    nested_transactions_are_savepoints,
    a_shutdown_during_a_nested_begin_hands_the_event_back,
    a_statement_past_the_time_limit_is_interrupted,
);

async fn only_the_attempt_that_succeeds_has_an_effect<S: Effects>(store: S) {
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: Attempt<S>| {
            S::add(attempt.transaction().await?).await?;
            S::add(attempt.transaction().await?).await?;
            match attempt.number() {
                1 => Err("on purpose")?,
                2 => panic!("on purpose"),
                3 => std::future::pending().await,
                _ => Ok(()),
            }
        },
    );
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)).time_limit(ms(1900)));
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 4);
    assert_eq!(store.effects().await, 2);
}

async fn a_worker_that_lost_its_lease_cannot_commit<S: Effects>(store: S) {
    let (rival, ended) = (store.clone(), Seen::new());
    let record = ended.clone();
    let worker = inbox_with_event(&store).await.worker(
        move |_: VerifiedWebhook, mut attempt: Attempt<S>| {
            let (rival, record) = (rival.clone(), record.clone());
            async move {
                // This worker still believes in its lease.
                steal(&rival).await;
                S::add(attempt.transaction().await?).await?;
                record.push(());
                Ok::<_, Failure>(())
            }
        },
    );
    let worker = start(worker.concurrency(1));
    ended.reaches(1).await;
    worker.stop().await;
    assert_eq!(
        (store.effects().await, find(&store, "1").await.unwrap().status),
        (0, Status::Processing)
    );
}

/// Gives the event another token, as if another worker had taken it over.
async fn steal<S: Effects>(store: &S) {
    store.execute("UPDATE webhook_inbox_states SET token = 1").await;
}

async fn a_commit_whose_answer_is_lost_has_one_effect<S: Effects>(store: S) {
    drop(inbox_with_event(&store).await);
    let flaky = Flaky::new(store.clone());
    let breaker = flaky.clone();
    let worker = Inbox::new("test", flaky.clone()).worker(
        move |_: VerifiedWebhook, mut attempt: Attempt<Flaky<S>>| {
            let breaker = breaker.clone();
            async move {
                S::add(attempt.transaction().await?).await?;
                breaker.set(Fault::LosesAnswers);
                Ok(())
            }
        },
    );
    let worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));
    flaky.lost_answers.reaches(1).await;
    flaky.set(Fault::None);
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 1);
    worker.stop().await;
    assert_eq!(
        (store.effects().await, find(&store, "1").await.unwrap().status),
        (1, Status::Processed)
    );
}

async fn a_transaction_left_with_another_task_fails_the_attempt<S: Effects>(store: S) {
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: Attempt<S>| {
            S::add(attempt.transaction().await?).await?;
            tokio::spawn(async move {
                while attempt.transaction().await.is_ok() {
                    sleep(ms(1)).await;
                }
            });
            Ok(())
        },
    );
    let _worker = start(worker);
    assert!(settled(&store, "1", Status::Failed).await.note.unwrap().contains("another task"));
    assert_eq!(store.effects().await, 0);
}

async fn an_attempt_that_outlives_its_handler_gives_no_transaction<S: Effects>(store: S) {
    let inbox = inbox_with_event(&store).await;
    let (sender, mut attempts) = tokio::sync::mpsc::channel(2);
    let _worker = start(inbox.worker(move |_: VerifiedWebhook, attempt: Attempt<S>| {
        sender.try_send(attempt).unwrap();
        async { Ok(()) }
    }));
    settled(&store, "1", Status::Processed).await;

    let mut attempt = attempts.recv().await.unwrap();
    let error = attempt.transaction().await.err().unwrap().to_string();
    assert!(error.contains("the attempt is over"), "{error}");
    assert_eq!(send(&inbox_app(&inbox, layer()), delivery("2", "{}")).await.status, 200);
}

async fn a_handler_that_ends_the_transaction_is_dead_and_needs_force<S: Effects>(store: S) {
    assert_eq!(store.effects().await, 0);
    let inbox = Inbox::new("test", store.clone());
    let worker = inbox.worker(async |webhook: VerifiedWebhook, mut attempt: Attempt<S>| {
        let transaction = attempt.transaction().await?;
        S::add(transaction).await?;
        match webhook.id() {
            "commits, then fails" => {
                S::run(transaction, "COMMIT").await.ok();
                Err("on purpose")?;
            }
            "commits, then panics" => S::run(transaction, "COMMIT").await.unwrap(),
            "commits" => _ = S::run(transaction, "COMMIT").await,
            "rolls back" => S::run(transaction, "ROLLBACK").await?,
            "fails in a transaction of its own" => {
                S::run(transaction, "COMMIT").await.ok();
                S::run(transaction, "BEGIN").await?;
                S::run(transaction, "SELECT nothing FROM effects").await?;
            }
            "starts afresh" => S::run(transaction, "ROLLBACK; BEGIN").await?,
            _ => S::cancel_nested(transaction).await,
        }
        Ok(())
    });
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));

    let app = inbox_app(&inbox, layer());
    for id in [
        "commits, then fails",
        "commits, then panics",
        "commits",
        "rolls back",
        "starts afresh",
        "fails in a transaction of its own",
        "cancels a nested begin",
    ] {
        send(&app, delivery(id, "{}")).await;
        let dead = settled(&store, id, Status::Dead).await;
        assert!(dead.note.unwrap().contains("with COMMIT, ROLLBACK or a nested"), "{id}");
        assert_eq!((dead.attempts, store.effects().await), (1, 0), "{id}");
        assert!(store.replay(&[dead.number]).await.unwrap().is_empty(), "{id}");
    }
}

async fn nested_transactions_are_savepoints<S: Effects>(store: S) {
    let worker = inbox_with_event(&store).await.worker(
        async |_: VerifiedWebhook, mut attempt: Attempt<S>| {
            S::add_nested(attempt.transaction().await?, true).await?;
            S::add_nested(attempt.transaction().await?, false).await?;
            if attempt.number() == 1 { Err("on purpose")? } else { Ok(()) }
        },
    );
    let _worker = start(worker.backoff(ms(1), ms(1)).poll_interval(ms(5)));
    assert_eq!(settled(&store, "1", Status::Processed).await.attempts, 2);
    assert_eq!(store.effects().await, 1);
}

async fn a_shutdown_during_a_nested_begin_hands_the_event_back<S: Effects>(store: S) {
    let (inbox, stopping) = (inbox_with_event(&store).await, Seen::new());
    let record = stopping.clone();
    let worker = inbox.worker(move |_: VerifiedWebhook, mut attempt: Attempt<S>| {
        let record = record.clone();
        async move {
            // To sqlx, this is the same as a handler that is dropped while it awaits `begin()`.
            S::cancel_nested(attempt.transaction().await?).await;
            record.push(());
            std::future::pending::<Result<(), Failure>>().await
        }
    });
    let worker = start(worker.grace(Duration::ZERO));
    stopping.reaches(1).await;
    worker.stop().await;
    assert_eq!(find(&store, "1").await.unwrap().status, Status::Received);
}

async fn a_statement_past_the_time_limit_is_interrupted<S: Effects>(store: S) {
    let inbox = inbox_with_event(&store).await;
    store.execute("INSERT INTO effects VALUES (0)").await;
    let worker = inbox.worker(async |webhook: VerifiedWebhook, mut attempt: Attempt<S>| {
        let transaction = attempt.transaction().await?;
        // The second event needs this row's lock.
        S::run(transaction, "UPDATE effects SET n = n + 1").await?;
        if webhook.id() == "1" {
            S::run(transaction, S::ENDLESS).await?;
        }
        Ok(())
    });
    let hour = Duration::from_secs(3600);
    let _worker = start(worker.time_limit(ms(1000)).backoff(hour, hour));
    assert!(settled(&store, "1", Status::Failed).await.note.unwrap().contains("time limit"));
    assert_eq!(send(&inbox_app(&inbox, layer()), delivery("2", "{}")).await.status, 200);
    settled(&store, "2", Status::Processed).await;
}
