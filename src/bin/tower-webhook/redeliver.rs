//! GitHub never retries, so this asks it to.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use http::Method;
use serde_json::{Value, json};

use crate::args::Github;
use crate::github::{self, Api};
use crate::{Answer, Error, output};

/// GitHub asks for this much between requests that change something.
const PAUSE: Duration = Duration::from_secs(1);

/// One try at a delivery. All tries at one delivery share a `guid`.
struct Attempt {
    id: u64,
    guid: String,
    event: String,
    at: SystemTime,
    succeeded: bool,
    is_first: bool,
}

pub(crate) fn run(args: &Github, json: bool) -> Answer {
    let api = Api::new(args)?;
    let deliveries = format!("{}/{}/deliveries", api.base, hook_path(args)?);
    let mut attempts = list(&api, &deliveries, args.since)?;

    // A delivery counts by its first try, so that one which always fails ages out in the end.
    let mut settled: HashSet<String> =
        attempts.iter().filter(|a| a.succeeded).map(|a| a.guid.clone()).collect();
    attempts.sort_by_key(|attempt| attempt.at);
    attempts.retain(|attempt| attempt.is_first && settled.insert(attempt.guid.clone()));

    let mut refused = 0;
    for (index, attempt) in attempts.iter().enumerate() {
        let mut result = "would be requested".to_owned();
        if !args.dry_run {
            std::thread::sleep(if index == 0 { Duration::ZERO } else { PAUSE });
            let response =
                api.call(&Method::POST, &format!("{deliveries}/{}/attempts", attempt.id))?;
            refused += usize::from(!response.status().is_success());
            result = if response.status().is_success() {
                "requested".into()
            } else {
                github::describe(&response)
            };
        }
        let Attempt { id, guid, event, .. } = attempt;
        let text = format!("{}/{} {guid} {event}: {result}", index + 1, attempts.len());
        output::either(
            json,
            json!({ "guid": guid, "delivery_id": id, "event": event, "result": result }),
            &text,
        );
    }
    if attempts.is_empty() && !json {
        output::line("Every delivery has had a successful attempt.");
    }
    Ok(refused == 0)
}

fn hook_path(args: &Github) -> Result<String, Error> {
    let is_name = |name: &str| {
        name.contains(|c: char| c != '.')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let hook = args.hook.unwrap_or_default();
    match (args.repo.as_deref().map(str::trim), args.org.as_deref().map(str::trim)) {
        (Some(repo), _)
            if repo
                .split_once('/')
                .is_some_and(|(owner, name)| is_name(owner) && is_name(name)) =>
        {
            Ok(format!("repos/{repo}/hooks/{hook}"))
        }
        (_, Some(org)) if is_name(org) => Ok(format!("orgs/{org}/hooks/{hook}")),
        (None, None) => Ok("app/hook".to_owned()),
        _ => Err(Error::wrong_call("--repo takes OWNER/NAME, and --org a name")),
    }
}

/// Reads every page before anything is asked for, since any of them may hold the success.
fn list(api: &Api, deliveries: &str, since: SystemTime) -> Result<Vec<Attempt>, Error> {
    let progress = output::progress("deliveries read".into());
    let (mut attempts, mut visited) = (Vec::new(), HashSet::new());
    let mut next = Some(format!("{deliveries}?per_page=100"));
    while let Some(url) = next.filter(|url| visited.insert(url.clone())) {
        let response = api.call(&Method::GET, &url)?;
        if !response.status().is_success() {
            let hint = "check the name, the hook's id, and that the token may read webhooks";
            return Err(Error::failed(format!("{}; {hint}", github::describe(&response))));
        }
        let page = response
            .body()
            .as_array()
            .and_then(|page| page.iter().map(attempt).collect::<Option<Vec<_>>>());
        let page = page.ok_or(Error::failed("GitHub's answer is not a list of deliveries"))?;
        progress.inc(page.len() as u64);
        // The newest come first.
        next =
            github::next_page(&response).filter(|_| page.iter().all(|attempt| attempt.at >= since));
        attempts
            .extend(page.into_iter().filter(|attempt| attempt.at >= since || attempt.succeeded));
    }
    Ok(attempts)
}

fn attempt(value: &Value) -> Option<Attempt> {
    Some(Attempt {
        id: value["id"].as_u64()?,
        guid: value["guid"].as_str()?.to_owned(),
        event: value["event"].as_str().unwrap_or_default().to_owned(),
        at: value["delivered_at"].as_str()?.parse::<jiff::Timestamp>().ok()?.try_into().ok()?,
        succeeded: matches!(value["status_code"].as_u64(), Some(200..300)),
        is_first: value["redelivery"] != true,
    })
}
