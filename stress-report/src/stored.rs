//! Reads back what a run stored, whether it ended or was killed.

pub mod timeline;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use stress_controller::{
    findings::Finding,
    report::{Fleet, Interval, Summary, Verdict},
};

use self::timeline::{Period, Timeline};
use crate::{Error, json};

pub const SUMMARY: &str = "summary.json";
pub const INTERVALS: &str = "intervals.jsonl";

#[derive(Deserialize)]
struct Header {
    settings: Map<String, Value>,
    #[serde(default)]
    fleet: Fleet,
}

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
        let add = |interval: &Interval| {
            run.timeline.add_in_detail(interval);
            each(interval);
        };
        let header = match read_intervals(&intervals, add).map_err(Error::reading(&intervals))? {
            Some(header) => header,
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

    pub(crate) fn empty(folder: &Path, settings: Value) -> Self {
        let (fleet, summary, timeline) = Default::default();
        Self { folder: folder.into(), settings, fleet, summary, timeline }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.summary().map_or(Verdict::Incomplete, |summary| summary.verdict)
    }

    pub(crate) fn is_check(&self) -> bool {
        self.settings["level"].is_string()
    }

    /// Whether two GPUs may have been given different work.
    pub(crate) fn has_mixed_work(&self) -> bool {
        (self.totals().requests.is_some() && self.settings["batch"].as_u64() > Some(1))
            || self.settings["model"].as_array().is_some_and(|all| all.len() > 1)
    }

    /// The summary's figures, or else the intervals'.
    pub(crate) fn totals(&self) -> Period {
        let mut totals = self.timeline.whole.clone();
        if let Some(summary) = &self.summary {
            (totals.length_ns, totals.requests) = (summary.measured_ns, summary.requests.clone());
            (totals.load, totals.infer) = (summary.load.clone(), summary.infer.clone());
            totals.tokens.clone_from(&summary.tokens);
        }
        totals
    }

    pub(crate) fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.summary.iter().flat_map(|summary| &summary.findings).chain(self.later_findings())
    }

    /// Those that came after a killed run's last summary. A final summary has the last word, since
    /// it can explain earlier findings away.
    pub(crate) fn later_findings(&self) -> impl Iterator<Item = &Finding> {
        let saved_ns = self.summary().map_or(0, |summary| summary.measured_ns);
        let all = self.timeline.findings.iter().filter(|_| self.verdict() == Verdict::Incomplete);
        all.filter(move |(end_ns, _)| *end_ns > saved_ns).map(|(_, finding)| finding)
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

fn read_intervals(path: &Path, mut each: impl FnMut(&Interval)) -> io::Result<Option<Header>> {
    if !is_there(path) {
        return Ok(None);
    }
    let (mut lines, mut line, mut header) = (BufReader::new(File::open(path)?), Vec::new(), None);
    for number in 1u64.. {
        line.clear();
        if (&mut lines).take(json::MAX_BYTES).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let parsed = match header {
            _ if line.trim_ascii().is_empty() => Ok(()),
            None => json::parse(&line).map(|parsed| header = Some(parsed)),
            Some(_) => serde_json::from_slice(&line).map(|it| each(&it)).map_err(Into::into),
        };
        match parsed {
            // A crash can cut the last line short.
            Err(_) if header.is_some() && !line.ends_with(b"\n") => break,
            Err(error) => {
                let problem = error.to_string().replace(" at line 1 column", " at column");
                return Err(io::Error::other(format!("line {number}: {problem}")));
            }
            Ok(()) => {}
        }
    }
    Ok(header)
}
