//! Stores a run as it goes.

use std::{io, path::Path};

use serde::Serialize;
use serde_json::{Map, Value};
use stress_controller::{
    Observer,
    report::{Fleet, Interval, Summary},
};

use crate::{
    Error, StoredRun, WriteErrors,
    files::{self, ClaimedFile},
    gpus_csv, json,
    report::REPORT,
    stored::{INTERVALS, SUMMARY},
};

const GPUS: &str = "gpus.csv";
/// The files that are replaced whole.
const SNAPSHOTS: [&str; 3] = [SUMMARY, GPUS, REPORT];

#[derive(Serialize)]
struct StoredSummary<'a> {
    settings: &'a Value,
    #[serde(flatten)]
    summary: &'a Summary,
}

/// An observer that writes `intervals.jsonl`, `summary.json`, `gpus.csv` and `report.html` in a
/// folder, as `stressctl --out` does.
#[derive(Debug)]
pub struct RunWriter {
    run: StoredRun,
    intervals: ClaimedFile,
    has_begun: bool,
    errors: WriteErrors,
}

impl RunWriter {
    /// Makes sure, before the run, that its results can be stored and will replace none.
    /// `settings` are stored with them, and are a struct, a map or `()`.
    pub fn create(folder: impl AsRef<Path>, settings: &impl Serialize) -> Result<Self, Error> {
        Self::claim(folder.as_ref(), settings, false)
    }

    /// Like [`create`](Self::create), but replaces earlier results once the run has started.
    pub fn overwrite(folder: impl AsRef<Path>, settings: &impl Serialize) -> Result<Self, Error> {
        Self::claim(folder.as_ref(), settings, true)
    }

    /// Where to learn, after the run, whether everything was stored.
    pub fn errors(&self) -> WriteErrors {
        self.errors.clone()
    }

    fn claim(folder: &Path, settings: &impl Serialize, overwrite: bool) -> Result<Self, Error> {
        let settings: Option<Map<_, _>> = serde_json::to_value(settings)
            .and_then(serde_json::from_value)
            .map_err(|error| Error::writing(folder)(error.into()))?;
        files::claim_folder(folder, &SNAPSHOTS, overwrite)?;
        let intervals = ClaimedFile::new(&folder.join(INTERVALS), overwrite)?;
        let run = StoredRun::empty(folder, settings.unwrap_or_default().into());
        Ok(Self { run, intervals, has_begun: false, errors: WriteErrors::default() })
    }
}

impl Observer for RunWriter {
    fn started(&mut self, fleet: &Fleet) {
        self.has_begun = true;
        // So that an earlier run's files are never taken for this one's.
        for path in SNAPSHOTS.map(|name| self.run.folder.join(name)).iter().filter(|p| p.exists()) {
            self.errors.keep(std::fs::remove_file(path).map_err(Error::writing(path)));
        }
        self.errors.keep(self.intervals.begin());
        let settings = &self.run.settings;
        self.errors.keep(self.intervals.write(|file| json::write_header(file, settings, fleet)));
    }

    fn interval(&mut self, interval: &Interval) {
        self.run.timeline.add(interval);
        self.errors.keep(self.intervals.write(|file| json::write_interval(file, interval)));
    }

    fn checkpoint(&mut self, summary: &Summary) {
        let stored = StoredSummary { settings: &self.run.settings, summary };
        self.errors.keep(json::write(&self.run.folder.join(SUMMARY), &stored));
    }

    fn missed(&mut self, intervals: u64, _: u64) {
        if intervals > 0 {
            let problem = format!("the disk fell behind, and {intervals} intervals are missing");
            self.errors.keep(self.intervals.write(|_| Err(io::Error::other(problem))));
        }
    }

    fn finished(&mut self, summary: &Summary) {
        if !self.has_begun {
            self.started(&Fleet::default());
        }
        self.checkpoint(summary);
        self.errors.keep(gpus_csv::write(&self.run.folder.join(GPUS), summary));
        self.run.summary = Some(summary.clone());
        self.errors.keep(files::replace(&self.run.folder.join(REPORT), self.run.report_html()));
    }
}
