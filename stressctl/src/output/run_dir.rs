//! The folder that `--out` names.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::Value;
use stress_controller::{
    Observer,
    report::{Fleet, Interval, Summary},
};

use super::{
    FORMAT, WriteErrors,
    claim::{ClaimedFile, claim_folder, write_atomically},
    gpus_csv, json_lines,
};
use crate::{
    exit::Failure,
    report::{self, REPORT},
    stored::timeline::Timeline,
};

pub const SUMMARY: &str = "summary.json";
pub const INTERVALS: &str = "intervals.jsonl";
const GPUS: &str = "gpus.csv";
/// The files that are replaced whole.
const SNAPSHOTS: [&str; 3] = [SUMMARY, GPUS, REPORT];

#[derive(Serialize)]
struct StoredSummary<'a> {
    format: u32,
    settings: &'a Value,
    #[serde(flatten)]
    summary: &'a Summary,
}

pub struct RunDir {
    folder: PathBuf,
    settings: Value,
    intervals: ClaimedFile,
    timeline: Timeline,
    has_begun: bool,
    errors: WriteErrors,
}

impl RunDir {
    /// Makes sure, before the run, that its results can be stored and will replace none unasked.
    pub fn claim(
        folder: &Path,
        overwrite: bool,
        settings: Value,
        errors: WriteErrors,
    ) -> Result<Self, Failure> {
        claim_folder(folder, &SNAPSHOTS, overwrite)?;
        let intervals = ClaimedFile::new("--out", &folder.join(INTERVALS), overwrite)?;
        Ok(Self {
            folder: folder.into(),
            settings,
            intervals,
            timeline: Timeline::default(),
            has_begun: false,
            errors,
        })
    }

    /// Clears an earlier run's files, so that they are never taken for this one's.
    fn begin(&mut self, fleet: &Fleet) {
        self.has_begun = true;
        for path in SNAPSHOTS.map(|name| self.folder.join(name)).iter().filter(|path| path.exists())
        {
            self.errors.check(path, std::fs::remove_file(path));
        }
        let outcome = self
            .intervals
            .begin()
            .and_then(|()| json_lines::write_header(&self.intervals.file, &self.settings, fleet));
        self.errors.check(&self.intervals.path, outcome);
    }

    fn save(&self, name: &str, write: impl FnOnce(&mut dyn io::Write) -> io::Result<()>) {
        let path = self.folder.join(name);
        self.errors.check(&path, write_atomically(&path, write));
    }
}

impl Observer for RunDir {
    fn started(&mut self, fleet: &Fleet) {
        self.begin(fleet);
    }

    fn interval(&mut self, interval: &Interval) {
        self.timeline.add(interval);
        self.errors.check(
            &self.intervals.path,
            json_lines::write_interval(&self.intervals.file, interval),
        );
    }

    fn checkpoint(&mut self, summary: &Summary) {
        self.save(SUMMARY, |file| {
            serde_json::to_writer_pretty(
                &mut *file,
                &StoredSummary { format: FORMAT, settings: &self.settings, summary },
            )?;
            writeln!(file)
        });
    }

    fn missed(&mut self, intervals: u64, _: u64) {
        if intervals > 0 {
            self.errors.check(
                &self.intervals.path,
                Err(format!("the disk fell behind, and {intervals} intervals are missing")),
            );
        }
    }

    fn finished(&mut self, summary: &Summary) {
        if !self.has_begun {
            self.begin(&Fleet::default());
        }
        self.checkpoint(summary);
        self.save(GPUS, |file| gpus_csv::write(file, summary));
        let page = report::render(&self.settings, &Fleet::default(), Some(summary), &self.timeline);
        self.save(REPORT, |file| file.write_all(page.as_bytes()));
    }
}
