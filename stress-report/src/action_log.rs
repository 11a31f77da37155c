//! `--log-actions`: a tab-separated line for every action.

use std::{
    io::{self, Write},
    path::Path,
};

use stress_controller::{
    Observer,
    print::printable,
    report::{ActionRecord, Fleet, Summary},
};

use crate::{Error, WriteErrors, files::ClaimedFile};

/// An observer that writes the log.
pub struct ActionLog {
    output: ClaimedFile,
    fleet: Fleet,
    /// Records that came before the fleet, whose names they need.
    early: Option<Vec<ActionRecord>>,
    text: Vec<u8>,
    errors: WriteErrors,
}

impl ActionLog {
    /// Opens the file, and leaves its contents alone until the run begins.
    pub fn claim(path: &Path, overwrite: bool, errors: WriteErrors) -> Result<Self, Error> {
        let (output, fleet) = (ClaimedFile::new(path, overwrite)?, Fleet::default());
        Ok(Self {
            output,
            fleet,
            early: Some(Vec::new()),
            text: ActionRecord::LOG_HEADER.into(),
            errors,
        })
    }

    fn begin(&mut self) {
        if let Some(early) = self.early.take() {
            self.errors.keep(self.output.begin());
            self.actions(&early);
        }
    }
}

impl Observer for ActionLog {
    fn started(&mut self, fleet: &Fleet) {
        self.fleet = fleet.clone();
        // A server can list any name, with tabs, line ends and escapes in it.
        self.fleet.models.iter_mut().for_each(|name| *name = printable(name, usize::MAX));
        self.begin();
    }

    fn actions(&mut self, records: &[ActionRecord]) {
        if let Some(early) = &mut self.early {
            return early.extend_from_slice(records);
        }
        records.iter().for_each(|record| record.append_log_line(&self.fleet, &mut self.text));
        self.errors.keep(self.output.write(|mut file| file.write_all(&self.text)));
        self.text.clear();
    }

    fn missed(&mut self, _: u64, actions: u64) {
        if actions > 0 {
            let problem =
                format!("it fell behind the run, and at least {actions} actions are missing");
            self.errors.keep(self.output.write(|_| Err(io::Error::other(problem))));
        }
    }

    fn finished(&mut self, _: &Summary) {
        self.begin();
    }

    fn wants_actions(&self) -> bool {
        true
    }
}
