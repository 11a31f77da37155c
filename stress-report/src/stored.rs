//! Reads back what a run stored, whether it ended or was killed.

pub mod intervals;
pub mod timeline;
mod view;

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::Value;
use stress_controller::{
    merge::EndedRun,
    print::printable,
    report::{Fleet, Interval, Summary, Verdict},
};

pub(crate) use self::view::View;
use self::{
    intervals::{Header, Intervals},
    timeline::Timeline,
};
use crate::{Error, json};

pub const SUMMARY: &str = "summary.json";
pub const MERGE: &str = "merge.json";
const NAME_CHARS: usize = 200;
pub const INTERVALS: &str = "intervals.jsonl";

/// What a [`RunWriter`](crate::RunWriter) or `stressctl --out` stored, of a run that ended or was
/// killed.
#[derive(Debug)]
pub struct StoredRun {
    pub(crate) folder: PathBuf,
    pub(crate) settings: Value,
    pub(crate) fleet: Fleet,
    pub(crate) summary: Option<Summary>,
    pub(crate) timeline: Timeline,
}

impl StoredRun {
    /// `path` is the run's folder, or a file in it.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read_with(path, |_| ())
    }

    /// Also hands over the intervals, one at a time, since a day's do not fit in memory.
    pub fn read_with(
        path: impl AsRef<Path>,
        mut each: impl FnMut(&Interval),
    ) -> Result<Self, Error> {
        let mut run = Self::empty(folder_of(path.as_ref()), Value::Null);
        let [summary, intervals] = [SUMMARY, INTERVALS].map(|name| run.folder.join(name));
        run.summary = is_there(&summary).then(|| json::read(&summary)).transpose()?;
        let header: Header = match Intervals::open(&intervals)? {
            Some((header, mut file)) => {
                while let Some(interval) = file.read()? {
                    run.timeline.add_in_detail(&interval);
                    each(&interval);
                }
                header
            }
            None if run.summary.is_some() => json::read(&summary)?,
            None => {
                let problem = format!("it holds no run's results: no {SUMMARY} or {INTERVALS}");
                return Err(Error::reading(&run.folder)(io::Error::other(problem)));
            }
        };
        Ok(Self { settings: header.settings.into(), fleet: header.fleet, ..run })
    }

    /// The last that was saved: none if the run was killed in its first seconds.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    /// The settings that were stored with it.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(&self.settings).map_err(|error| Error::reading(&self.folder)(error.into()))
    }

    /// Its summary with the evidence behind it, for [`Builder::baseline`](stress_controller::Builder::baseline).
    pub fn evidence(&self) -> Result<EndedRun, Error> {
        let path = self.folder.join(MERGE);
        let refusal = |path, problem: String| Error::reading(path)(io::Error::other(problem));
        let Some(summary) = self.summary.clone().filter(|it| it.verdict != Verdict::Incomplete)
        else {
            return Err(refusal(&self.folder, "that run was killed, or is still going".into()));
        };
        if !is_there(&path) {
            let problem =
                format!("it has no {MERGE}, and so no evidence: an earlier version stored it");
            return Err(refusal(&self.folder, problem));
        }
        let text = clockwork_io::text::read(&path, json::MAX_MIB).map_err(Error::reading(&path))?;
        EndedRun::new(self.name(), summary, &text).map_err(|problem| refusal(&path, problem))
    }

    /// For messages.
    pub(crate) fn name(&self) -> String {
        printable(&self.folder.display().to_string(), NAME_CHARS)
    }

    pub(crate) fn empty(folder: &Path, settings: Value) -> Self {
        let (fleet, summary, timeline) = Default::default();
        Self { folder: folder.into(), settings, fleet, summary, timeline }
    }

    /// Whether it is a health check.
    pub fn is_check(&self) -> bool {
        self.view().is_check()
    }

    pub(crate) fn view(&self) -> View<'_> {
        let Self { settings, fleet, summary, timeline, .. } = self;
        View { settings, fleet, summary: summary.as_ref(), timeline }
    }
}

/// The folder itself, if `path` is one of the files in it.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|_| path.is_file()).unwrap_or(path)
}

/// Also if that cannot be told, so that reading it says why.
fn is_there(path: &Path) -> bool {
    path.try_exists().unwrap_or(true)
}
