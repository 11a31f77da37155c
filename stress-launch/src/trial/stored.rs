//! What a trial that has run leaves to test again.

use std::path::{Path, PathBuf};

use super::store::{Mode, PLAN, RunStatus, Trial};
use crate::Failure;

pub(crate) struct StoredTrial {
    pub mode: Mode,
    /// The folders of its cases.
    pub runs: Vec<PathBuf>,
    /// Those that it placed workers on.
    pub nodes: Vec<String>,
    /// Its cases may never have heard of these.
    pub lost_nodes: Vec<String>,
}

impl StoredTrial {
    /// `None` unless `folder` is a trial's, or that of one of its cases.
    pub fn of(folder: &Path) -> Result<Option<Self>, Failure> {
        let places = [folder.into(), folder.join("../..")];
        let Some(root) = places.into_iter().find(|it: &PathBuf| it.join(PLAN).exists()) else {
            return Ok(None);
        };
        let is_whole = root == folder;
        let trial = Trial::open(root)?;
        let state = trial.state()?;
        let cases = (0..state.cases.len()).filter(|&case| state.cases[case] != RunStatus::Skipped);
        let lost_nodes = state.lost.iter().map(|lost| {
            let placed = trial.plan.node_of(lost.group, lost.index).map(String::from);
            let ready = trial.ready(lost.group, lost.index);
            placed.or(ready.map(|ready| ready.supervisor.host)).ok_or_else(|| {
                let name = trial.worker_name(lost.group, lost.index);
                Failure::bad_input(format!(
                    "worker {name} never had a node; name them with --nodes"
                ))
            })
        });
        let groups = trial.plan.experiment.groups.iter();
        Ok(Some(Self {
            mode: trial.plan.mode,
            runs: match is_whole {
                true => cases.map(|case| trial.case_results(case)).collect(),
                false => vec![folder.into()],
            },
            nodes: groups.flat_map(|group| group.placed.clone()).collect(),
            lost_nodes: lost_nodes.collect::<Result<_, _>>()?,
        }))
    }
}
