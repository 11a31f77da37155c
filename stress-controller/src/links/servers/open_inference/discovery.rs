//! Finds the models for a run that names none.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::{TryFutureExt, future::join_all};
use tokio::time::Instant;

use super::{
    repository::{Repository, State},
    server::link_failure,
};
use crate::{
    links::servers::http::discovery::{in_common, none_loaded, patiently, reached},
    settings::Settings,
    types::{Endpoint, LinkFailure, StartError},
};

/// The models that every server can run, and notes on any that are left out.
pub(super) async fn common_models(
    workers: &[Endpoint],
    repositories: &[Arc<Repository>],
    settings: &Settings,
    may_load: bool,
) -> Result<(BTreeSet<String>, Vec<String>), StartError> {
    let deadline = Instant::now() + settings.connect_timeout;
    let mut asking = Vec::new();
    for repository in repositories {
        asking.push(usable_models(repository, may_load, deadline));
    }
    let (common, note) = in_common(workers, &reached(workers, join_all(asking).await, settings)?)?;
    let notes = repositories.iter().flat_map(|each| std::mem::take(&mut *each.notes.lock()));
    Ok((common, notes.chain(note).collect()))
}

async fn usable_models(
    repository: &Repository,
    may_load: bool,
    deadline: Instant,
) -> Result<BTreeSet<String>, LinkFailure> {
    let survey = || repository.survey(may_load).map_err(|error| link_failure(&error));
    let survey = patiently(deadline, survey).await?;
    let (listed, can_load) = (survey.index.len(), may_load && survey.refusal.is_none());
    let usable = survey.index.into_iter().filter(|(_, it)| can_load || it.state == State::Ready);
    let (decoupled, usable): (BTreeSet<_>, _) =
        usable.map(|(name, _)| name).partition(|name| repository.quirks(name).is_decoupled);
    let note = format!("decoupled models answer only on a stream, and are left out: {decoupled:?}");
    repository.notes.lock().extend((!decoupled.is_empty()).then_some(note));
    let reason = match survey.refusal {
        _ if !usable.is_empty() => return Ok(usable),
        _ if !decoupled.is_empty() => "has only decoupled models, which need a stream".into(),
        Some(refusal) if listed > 0 => {
            format!("has no model loaded, and does not load any: {refusal}")
        }
        _ => none_loaded(listed),
    };
    Err(LinkFailure::Refused(reason))
}
