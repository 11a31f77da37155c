//! What a folder of results holds: a run, a search, or a trial's cases.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use crate::{
    Error, curve, json, search,
    stored::{INTERVALS, SUMMARY, folder_of},
};

/// Where in a trial's folder its cases' are.
pub const CASES: &str = "results";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Run,
    Search,
    Curve,
    Trial,
    /// Such as another sweep's results.
    Other,
}

impl Contents {
    pub fn of(path: &Path) -> Self {
        let has = |name| folder_of(path).join(name).exists();
        match () {
            _ if has(INTERVALS) => Self::Run,
            _ if has(search::JSON) => Self::Search,
            _ if has(curve::JSON) => Self::Curve,
            _ if has(SUMMARY) => Self::Run,
            _ if has("trial.json") => Self::Trial,
            _ => Self::Other,
        }
    }
}

/// What the launcher's `state.json` says, and the cases that stored a run or a search.
#[derive(Deserialize)]
pub struct StoredTrial {
    /// `None` until it has ended.
    pub verdict: Option<String>,
    pub reason: Option<String>,
    #[serde(skip)]
    pub cases: Vec<Case>,
}

pub struct Case {
    pub number: usize,
    pub name: String,
    pub folder: PathBuf,
}

impl StoredTrial {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let (folder, results) = (folder_of(path), folder_of(path).join(CASES));
        let mut trial: Self = json::read(&folder.join("state.json"))?;
        let entries = results.exists().then(|| results.read_dir()).transpose();
        for entry in entries.map_err(Error::reading(&results))?.into_iter().flatten() {
            trial.cases.extend(Case::at(entry.map_err(Error::reading(&results))?.path()));
        }
        if trial.cases.is_empty() {
            let problem = "no case of this trial stored a run or a search";
            return Err(Error::reading(folder)(io::Error::other(problem)));
        }
        trial.cases.sort_by_key(|case| case.number);
        Ok(trial)
    }
}

impl Case {
    fn at(folder: PathBuf) -> Option<Self> {
        let (number, name) = folder.file_name()?.to_str()?.split_once('-')?;
        let (number, name) = (number.parse().ok()?, name.into());
        let has_results = folder.is_dir()
            && matches!(Contents::of(&folder), Contents::Run | Contents::Search | Contents::Curve);
        has_results.then_some(Self { number, name, folder })
    }
}
