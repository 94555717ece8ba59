//! A store whose clock was set back, which leaves rows that were written in the future.

use std::time::{Duration, SystemTime};

use tower_webhook::inbox::Status;

use crate::support::effects::Effects;
use crate::support::rig::{Rig, succeed};
use crate::support::*;

crate::on_stores!([sqlite, postgres]: work_resumes_after_the_clock_is_set_back);

async fn work_resumes_after_the_clock_is_set_back(store: impl Effects) {
    let (rig, minute) = (Rig::new(&store), Duration::from_secs(60));
    let failing = start(rig.worker(async |_, _| Err("no")?).backoff(minute, minute));
    for id in ["failed", "replayed"] {
        rig.deliver(id).await;
        settled(&store, id, Status::Failed).await;
    }
    failing.stop().await;
    rig.deliver("crashed").await;
    store.claim(claim_request(1, minute)).await.unwrap();
    rig.deliver("received").await;

    let an_hour_back = "UPDATE webhook_inbox_states SET due_at = due_at + 3600000, updated_at = updated_at + 3600000";
    store.execute(an_hour_back).await;
    let number = [find(&store, "replayed").await.unwrap().number];
    assert_eq!(store.replay(&number).await.unwrap(), number);

    let (started, lease) = (SystemTime::now(), ms(1000));
    let _worker = start(rig.worker(succeed).lease(lease).poll_interval(ms(20)));
    all_processed(&store, 4).await;
    let finished = find(&store, "crashed").await.unwrap().updated_at;
    assert!(finished >= started + lease - ms(1), "its worker may be alive, and gets a whole lease");
}
