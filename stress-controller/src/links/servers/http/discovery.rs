//! Asks servers what they have, before the run.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    settings::Settings,
    types::{Endpoint, LinkFailure, StartError},
};

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Asks until the server answers or refuses, since it may be starting.
pub(crate) async fn patiently<T, F: Future<Output = Result<T, LinkFailure>>>(
    deadline: Instant,
    ask: impl Fn() -> F,
) -> Result<T, LinkFailure> {
    let mut last = LinkFailure::Silent("the connection attempt got no answer".into());
    while let Ok(answer) = timeout_at(deadline, ask()).await {
        match answer {
            Ok(_) | Err(LinkFailure::Refused(_)) => return answer,
            Err(failure) => last = failure,
        }
        if Instant::now() + RETRY_AFTER > deadline {
            break;
        }
        sleep(RETRY_AFTER).await;
    }
    Err(last)
}

/// The answers of those that answered, if that is enough to start with. There is at least one.
pub(crate) fn reached<T>(
    workers: &[Endpoint],
    answers: impl IntoIterator<Item = Result<T, LinkFailure>>,
    settings: &Settings,
) -> Result<Vec<T>, StartError> {
    let (mut reached, mut unreachable, mut refused) = (Vec::new(), Vec::new(), None);
    for (worker, answer) in workers.iter().map(Endpoint::to_string).zip(answers) {
        match answer {
            Ok(answer) => reached.push(answer),
            Err(LinkFailure::Refused(reason)) => {
                refused.get_or_insert(StartError::Refused { worker, reason });
            }
            Err(failure) => unreachable.push((worker, failure.to_string())),
        }
    }
    if reached.is_empty() || (reached.len() < workers.len() && !settings.ignore_worker_errors) {
        return Err(refused.unwrap_or(StartError::Unreachable { workers: unreachable }));
    }
    Ok(reached)
}

/// The models that are in every list, and a note on any that are left out.
pub(crate) fn in_common(
    workers: &[Endpoint],
    lists: &[BTreeSet<String>],
) -> Result<(BTreeSet<String>, Option<String>), StartError> {
    let all: BTreeSet<_> = lists.iter().flatten().cloned().collect();
    let (common, partial): (BTreeSet<_>, _) =
        all.into_iter().partition(|name| lists.iter().all(|list| list.contains(name)));
    if common.is_empty() {
        let reason = "has no model in common with all the others".into();
        return Err(StartError::Refused { worker: workers[0].to_string(), reason });
    }
    let note = format!("models that only some of the servers have are left out: {partial:?}");
    Ok((common, (!partial.is_empty()).then_some(note)))
}

/// Why a server cannot run a model that it does not list.
pub(crate) fn unknown<'a>(name: &str, listed: impl Iterator<Item = &'a String>) -> String {
    match listed.min_by_key(|known| strsim::levenshtein(known, name)) {
        Some(nearest) => format!("lists no model {name:?}; the nearest is {nearest:?}"),
        None => format!("lists no model {name:?}, nor any other"),
    }
}

/// Why a run that names no model has none to use.
pub(crate) fn none_loaded(listed: usize) -> String {
    match listed {
        0 => "lists no model; name one with --model".into(),
        _ => format!(
            "has none of its {listed} models loaded; --model or --all-models allows loading them"
        ),
    }
}
