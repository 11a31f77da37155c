//! Stores a run as it goes.

use std::{io, path::Path};

use serde::Serialize;
use serde_json::{Map, Value};
use stress_controller::{
    Observer,
    report::{Fleet, Interval, Summary},
};

use crate::{
    Error, StoredRun, WriteErrors, bad_list,
    cards::Card,
    files::{self, ClaimedFile},
    gpus_csv, json,
    junit::{self, JUNIT},
    report::{REPORT, card_pages},
    stored::MERGE,
    stored::{INTERVALS, SUMMARY, View},
};

const GPUS: &str = "gpus.csv";
const BAD_GPUS: &str = "bad-gpus.csv";
const BAD_LIST: &str = "bad-gpus.txt";
/// The files that are replaced whole, and that show a folder to hold a run's results.
const SNAPSHOTS: [&str; 6] = [SUMMARY, MERGE, GPUS, BAD_GPUS, BAD_LIST, REPORT];

#[derive(Serialize)]
struct StoredSummary<'a> {
    settings: &'a Value,
    #[serde(flatten)]
    summary: &'a Summary,
}

/// An observer that writes `intervals.jsonl`, `summary.json`, `gpus.csv`, `bad-gpus.csv`,
/// `bad-gpus.txt`, `junit.xml`, `merge.json`, `report.html` and a page for each bad card in a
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

    pub(crate) fn into_run(self) -> Result<StoredRun, Error> {
        self.errors.into_result().map(|()| self.run)
    }

    fn claim(folder: &Path, settings: &impl Serialize, overwrite: bool) -> Result<Self, Error> {
        let settings: Option<Map<_, _>> = serde_json::to_value(settings)
            .and_then(serde_json::from_value)
            .map_err(|error| Error::writing(folder)(error.into()))?;
        files::claim_folder(folder, &SNAPSHOTS, overwrite)?;
        if !overwrite && junit::is_foreign(folder) {
            return Err(Error::AlreadyThere { path: folder.join(JUNIT) });
        }
        let intervals = ClaimedFile::new(&folder.join(INTERVALS), overwrite)?;
        let run = StoredRun::empty(folder, settings.unwrap_or_default().into());
        Ok(Self { run, intervals, has_begun: false, errors: WriteErrors::default() })
    }
}

impl Observer for RunWriter {
    fn started(&mut self, fleet: &Fleet) {
        self.has_begun = true;
        // So that an earlier run's files are never taken for this one's.
        let paths = SNAPSHOTS.into_iter().chain([JUNIT]).map(|name| self.run.folder.join(name));
        for path in paths.filter(|path| path.exists()) {
            self.errors.keep(std::fs::remove_file(&path).map_err(Error::writing(&path)));
        }
        self.errors.keep(card_pages::remove(&self.run.folder));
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

    fn unreachable(&mut self, workers: &[(String, String)]) {
        // An earlier run's other results stay whole, but CI must not read its verdict as this one's.
        let xml = junit::render_unreachable(workers);
        self.errors.keep(files::replace(&self.run.folder.join(JUNIT), xml));
    }

    fn finished(&mut self, summary: &Summary) {
        if !self.has_begun {
            self.started(&Fleet::default());
        }
        // First, so that whoever finds the last summary finds this too.
        if let Some(json) = stress_controller::merge::evidence_json(summary) {
            self.errors.keep(files::replace(&self.run.folder.join(MERGE), json));
        }
        self.checkpoint(summary);
        let (folder, cards) = (&self.run.folder, Card::all(summary));
        let with_findings = cards.iter().filter(|card| !card.findings.is_empty());
        self.errors.keep(gpus_csv::write(&folder.join(GPUS), summary, &cards));
        self.errors.keep(gpus_csv::write(&folder.join(BAD_GPUS), summary, with_findings));
        self.errors.keep(files::replace(&folder.join(JUNIT), junit::render(summary)));
        self.errors.keep(files::replace(&folder.join(BAD_LIST), bad_list::render(summary, &cards)));
        let view = View { summary: Some(summary), ..self.run.view() };
        self.errors.keep(card_pages::write(folder, view));
        let html = view.report_html();
        self.errors.keep(files::replace(&self.run.folder.join(REPORT), html));
    }
}
