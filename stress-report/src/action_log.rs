//! `--log-actions`: a tab-separated line for every action.

use std::{
    io::{self, Write},
    path::Path,
};

use stress_controller::{
    Observer, Outcome,
    print::printable,
    report::{ActionRecord, Fleet, Summary},
};

use crate::{Error, WriteErrors, files::ClaimedFile};

const HEADER: &str = "id\taction\tworker\tgpu\tmodel\tmodel_id\tbatch\toutcome\tstatus\tsubmitted_ns\tcompleted_ns\te2e_ns\texec_ns\n";

pub struct ActionLog {
    output: ClaimedFile,
    fleet: Fleet,
    /// Records that came before the fleet, whose names they need.
    early: Option<Vec<ActionRecord>>,
    text: Vec<u8>,
    errors: WriteErrors,
}

impl ActionLog {
    pub fn claim(path: &Path, overwrite: bool, errors: WriteErrors) -> Result<Self, Error> {
        let (output, fleet) = (ClaimedFile::new(path, overwrite)?, Fleet::default());
        Ok(Self { output, fleet, early: Some(Vec::new()), text: HEADER.into(), errors })
    }

    fn begin(&mut self) {
        if let Some(early) = self.early.take() {
            self.errors.keep(self.output.begin());
            self.actions(&early);
        }
    }

    /// By hand, since `write!` would not keep up with millions of actions a second.
    fn append(&mut self, record: &ActionRecord) {
        let (outcome, status) = match record.outcome {
            Outcome::Succeeded => ("succeeded", None),
            Outcome::Failed(status) => ("failed", Some(status.0)),
            Outcome::TimedOut => ("timed_out", None),
            Outcome::Lost => ("lost", None),
            _ => ("failed", None),
        };
        let worker = self.fleet.workers.get(record.worker).map_or("", |worker| &worker.worker);
        let model = record.model.and_then(|model| self.fleet.model_path(model)).unwrap_or_default();
        let (submitted, completed) = (record.submitted.as_nanos(), record.completed.as_nanos());
        let line = &mut self.text;
        push_number(line, Some(record.id));
        push_text(line, record.kind.name());
        push_text(line, worker);
        push_number(line, record.gpu);
        push_text(line, model);
        push_number(line, record.model.map(|model| model.index()));
        push_number(line, record.batch);
        push_text(line, outcome);
        push_number(line, status);
        for ns in [Some(submitted), Some(completed), Some(completed - submitted), record.device_ns]
        {
            push_number(line, ns);
        }
        line.pop();
        line.push(b'\n');
    }
}

fn push_text(line: &mut Vec<u8>, cell: &str) {
    line.extend_from_slice(cell.as_bytes());
    line.push(b'\t');
}

fn push_number(line: &mut Vec<u8>, number: Option<impl itoa::Integer>) {
    let mut digits = itoa::Buffer::new();
    push_text(line, number.map_or("", |number| digits.format(number)));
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
        records.iter().for_each(|record| self.append(record));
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
