//! Finds the models for a run that names none.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use super::{
    repository::{Repository, State},
    server::link_failure,
};
use crate::{
    settings::Settings,
    types::{Endpoint, LinkFailure, StartError},
};

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// The models that every server can run, and notes on any that are left out.
pub(super) async fn common_models(
    workers: &[Endpoint],
    repositories: &[Arc<Repository>],
    settings: &Settings,
    may_load: bool,
) -> Result<(BTreeSet<String>, Vec<String>), StartError> {
    let deadline = Instant::now() + settings.connect_timeout;
    let mut asking = JoinSet::new();
    for (index, repository) in repositories.iter().cloned().enumerate() {
        asking.spawn(async move { (index, usable_models(&repository, may_load, deadline).await) });
    }
    let mut answers = asking.join_all().await;
    answers.sort_by_key(|&(index, _)| index);

    let (mut lists, mut unreachable, mut refused) = (Vec::new(), Vec::new(), None);
    for (index, answer) in answers {
        let worker = workers[index].to_string();
        match answer {
            Ok(list) => lists.push(list),
            Err(LinkFailure::Refused(reason)) => {
                refused.get_or_insert(StartError::Refused { worker, reason });
            }
            Err(failure) => unreachable.push((worker, failure.to_string())),
        }
    }
    if lists.is_empty() || (lists.len() < workers.len() && !settings.ignore_worker_errors) {
        return Err(refused.unwrap_or(StartError::Unreachable { workers: unreachable }));
    }
    let all: BTreeSet<_> = lists.iter().flatten().cloned().collect();
    let (common, partial): (BTreeSet<_>, _) =
        all.into_iter().partition(|name| lists.iter().all(|list| list.contains(name)));
    if common.is_empty() {
        let reason = "has no model in common with all the others".into();
        return Err(StartError::Refused { worker: workers[0].to_string(), reason });
    }
    let note = format!("models that only some of the servers have are left out: {partial:?}");
    let notes = repositories.iter().flat_map(|each| std::mem::take(&mut *each.notes.lock()));
    Ok((common, notes.chain((!partial.is_empty()).then_some(note)).collect()))
}

async fn usable_models(
    repository: &Repository,
    may_load: bool,
    deadline: Instant,
) -> Result<BTreeSet<String>, LinkFailure> {
    let mut last = LinkFailure::Silent("the connection attempt got no answer".into());
    let survey = loop {
        match timeout_at(deadline, repository.survey(may_load)).await {
            Ok(Ok(survey)) => break survey,
            Ok(Err(error)) => last = link_failure(&error),
            Err(_) => return Err(last),
        }
        if matches!(last, LinkFailure::Refused(_)) || Instant::now() + RETRY_AFTER > deadline {
            return Err(last);
        }
        sleep(RETRY_AFTER).await;
    };
    let (listed, can_load) = (survey.index.len(), may_load && survey.refusal.is_none());
    let usable = survey.index.into_iter().filter(|(_, it)| can_load || it.state == State::Ready);
    let (decoupled, usable): (BTreeSet<_>, _) =
        usable.map(|(name, _)| name).partition(|name| repository.habits(name).is_decoupled);
    let note = format!("decoupled models answer only on a stream, and are left out: {decoupled:?}");
    repository.notes.lock().extend((!decoupled.is_empty()).then_some(note));
    let reason = match survey.refusal {
        _ if !usable.is_empty() => return Ok(usable),
        _ if !decoupled.is_empty() => "has only decoupled models, which need a stream".into(),
        _ if listed == 0 => "lists no model; name one with --model".into(),
        Some(refusal) => format!("has no model loaded, and does not load any: {refusal}"),
        None => format!(
            "has none of its {listed} models loaded; --model or --all-models allows loading them"
        ),
    };
    Err(LinkFailure::Refused(reason))
}
