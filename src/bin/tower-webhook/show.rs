//! Events and figures, for people and as JSON.

use std::collections::BTreeSet;
use std::io::IsTerminal;

use serde_json::{Value, json};
use tower_webhook::inbox::store::Origin;
use tower_webhook::inbox::{DeadCause, Detail, Stats, Status, Summary};

use crate::Error;
use crate::output::{self, shorten, time};

pub(crate) fn summary_json(event: &Summary) -> Value {
    json!({
        "number": event.number,
        "id": event.id,
        "endpoint": event.endpoint,
        "tenant": event.tenant,
        "type": event.event_type,
        "status": event.status.as_str(),
        "attempts": event.attempts,
        "needs_force": event.needs_force,
        "erased": event.erased,
        "note": event.note,
        "received_at": time(event.received_at),
        "updated_at": time(event.updated_at),
        "due_at": event.due_at.map(time),
    })
}

pub(crate) fn summaries(events: &[Summary]) {
    let row = |event: &Summary| {
        vec![
            time(event.received_at),
            event.endpoint.clone(),
            shorten(&event.id, 80),
            shorten(event.event_type.as_deref().unwrap_or("-"), 40),
            event.status.to_string(),
            event.attempts.to_string(),
            // In full, because errors often differ only at their end.
            event.note.clone().unwrap_or_default(),
        ]
    };
    output::table(
        &["RECEIVED", "ENDPOINT", "ID", "TYPE", "STATUS", "ATTEMPTS", "NOTE"],
        events.iter().map(row),
    );
}

pub(crate) fn detail(detail: &Detail, follow_ups: &[Summary], with_body: bool, json: bool) {
    let (event, timeline) = (&detail.event, detail.timeline());
    let body = String::from_utf8_lossy(&event.body);
    let mut object = summary_json(&detail.summary);
    object["provider"] = json!(event.provider);
    object["business_key"] = json!(event.business_key);
    object["lane"] = json!(Some(&event.lane).filter(|lane| !lane.is_empty()));
    object["parent"] = match event.origin {
        Origin::FollowUp { parent } => json!(parent),
        _ => Value::Null,
    };
    object["pruned"] = json!(detail.summary.pruned);
    object["follow_ups"] = follow_ups.iter().map(summary_json).collect();

    if json {
        let steps = timeline
            .iter()
            .map(|step| json!({ "at": time(step.at), "what": step.what, "note": step.note }));
        object["timeline"] = steps.collect();
        if with_body {
            (object["headers"], object["body"]) = (event.headers.lines().collect(), json!(body));
        }
        return output::object(&object);
    }

    let names = [
        "id",
        "business_key",
        "number",
        "endpoint",
        "tenant",
        "lane",
        "provider",
        "type",
        "status",
        "attempts",
    ];
    let fields = names.into_iter().filter(|name| !object[*name].is_null()).map(|name| {
        vec![
            name.to_owned(),
            object[name].as_str().map_or(object[name].to_string(), |text| shorten(text, 500)),
        ]
    });
    output::table(&[], fields);
    output::line("");
    let steps = timeline
        .into_iter()
        .map(|step| vec![time(step.at), step.what, step.note.unwrap_or_default()]);
    output::table(&[], steps);
    if !follow_ups.is_empty() {
        output::line("");
        output::line("Follow-ups:");
        summaries(follow_ups);
    }
    if with_body {
        let text = if detail.summary.pruned {
            format!("\nThe body has been {}.", removal(detail))
        } else {
            format!("\n{}\n{body}", event.headers)
        };
        text.lines().for_each(output::line);
    }
}

fn removal(detail: &Detail) -> &'static str {
    if detail.summary.erased { "erased" } else { "pruned" }
}

/// The places where the body has one of the `spellings`, each with the rest of the value around it.
pub(crate) fn matches(body: &[u8], spellings: &[String]) -> BTreeSet<String> {
    const MOST_PLACES: usize = 3;
    const MOST_AROUND: usize = 40;
    let is_in_value = |byte: &&u8| !b"\"&=<> \r\n".contains(byte);
    let lowered = body.to_ascii_lowercase();
    let places = spellings.iter().flat_map(|text| {
        memchr::memmem::find_iter(&lowered, text).map(|start| (start, start + text.len()))
    });
    let widen = |(start, end): (usize, usize)| {
        let before = body[..start].iter().rev().take(MOST_AROUND).take_while(is_in_value).count();
        let after = body[end..].iter().take(MOST_AROUND).take_while(is_in_value).count();
        String::from_utf8_lossy(&body[start - before..end + after]).into_owned()
    };
    places.take(MOST_PLACES).map(widen).collect()
}

pub(crate) fn raw_body(detail: &Detail) -> Result<(), Error> {
    if std::io::stdout().is_terminal() {
        return Err(Error::wrong_call("--raw is for a file or a pipe; use --body to read it here"));
    } else if detail.summary.pruned {
        return Err(Error::failed(format!("the body has been {}", removal(detail))));
    }
    output::raw(&detail.event.body);
    Ok(())
}

pub(crate) fn causes(causes: &[DeadCause], json: bool) {
    if json {
        causes.iter().for_each(|c| output::object(&json!({ "cause": c.cause, "count": c.count })));
    } else if causes.is_empty() {
        output::note("No dead events match.");
    } else {
        let rows = causes.iter().map(|dead| vec![dead.count.to_string(), dead.cause.clone()]);
        output::table(&["DEAD", "CAUSE"], rows);
    }
}

pub(crate) fn stats(all: &[Stats], json: bool) {
    let waited =
        |stats: &Stats| stats.oldest_waiting.map(|at| at.elapsed().unwrap_or_default().as_secs());
    if json {
        for stats in all {
            let mut object: Value = Status::ALL
                .map(|status| (status.as_str(), stats.count(status)))
                .into_iter()
                .collect();
            (object["endpoint"], object["oldest_waiting_seconds"]) =
                (json!(stats.endpoint), json!(waited(stats)));
            object["last_arrival"] = json!(stats.last_arrival.map(time));
            object["unhandled"] = json!(stats.unhandled);
            object["paused"] = json!(stats.paused_at.is_some());
            object["paused_at"] = json!(stats.paused_at.map(time));
            output::object(&object);
        }
        return;
    }
    let names = Status::ALL.map(|status| status.as_str().to_uppercase());
    let header: Vec<&str> = ["ENDPOINT"]
        .into_iter()
        .chain(names.iter().map(String::as_str))
        .chain(["OLDEST WAITING", "LAST ARRIVAL", "STATE"])
        .collect();
    let row = |stats: &Stats| {
        let age = waited(stats).map_or("-".into(), |seconds| {
            format!("{:#}", jiff::SignedDuration::from_secs(seconds as i64))
        });
        let state =
            stats.paused_at.map_or("active".into(), |at| format!("paused since {}", time(at)));
        [stats.endpoint.clone()]
            .into_iter()
            .chain(stats.counts.map(|count| count.to_string()))
            .chain([age, stats.last_arrival.map_or("-".into(), time), state])
            .collect()
    };
    output::table(&header, all.iter().map(row));

    if all.iter().any(|stats| !stats.unhandled.is_empty()) {
        let rows = all.iter().flat_map(|stats| {
            let to_row = |(event_type, count): (&String, &u64)| {
                vec![stats.endpoint.clone(), count.to_string(), event_type.clone()]
            };
            stats.unhandled.iter().map(to_row)
        });
        output::line("");
        output::table(&["ENDPOINT", "UNHANDLED", "TYPE"], rows);
    }
}
