//! `--log-actions`: a tab-separated line for every action.

use std::{io::Write, path::Path};

use stress_controller::{
    Observer, Outcome,
    report::{ActionRecord, Fleet, Summary},
};

use super::{WriteErrors, claim::ClaimedFile};
use crate::exit::Failure;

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
    pub fn claim(path: &Path, overwrite: bool, errors: WriteErrors) -> Result<Self, Failure> {
        let output = ClaimedFile::new("--log-actions", path, overwrite)?;
        Ok(Self {
            output,
            fleet: Fleet::default(),
            early: Some(Vec::new()),
            text: Vec::new(),
            errors,
        })
    }

    fn begin(&mut self) {
        if let Some(early) = self.early.take() {
            let outcome =
                self.output.begin().and_then(|()| self.output.file.write_all(HEADER.as_bytes()));
            self.errors.check(&self.output.path, outcome);
            self.actions(&early);
        }
    }

    /// By hand, since `write!` would not keep up with millions of actions a second.
    fn append(&mut self, record: &ActionRecord) {
        let (outcome, status) = match record.outcome {
            Outcome::Succeeded => ("succeeded", None),
            Outcome::Failed(status) => ("failed", Some(i64::from(status.0))),
            Outcome::TimedOut => ("timed_out", None),
            Outcome::Lost => ("lost", None),
            _ => ("failed", None),
        };
        let (submitted, completed) = (record.submitted.as_nanos(), record.completed.as_nanos());
        let mut digits = [itoa::Buffer::new(); 9];
        let numbers = [
            Some(record.id.into()),
            record.gpu.map(i64::from),
            record.model.map(|model| model.index() as i64),
            record.batch.map(i64::from),
            status,
            Some(submitted as i64),
            Some(completed as i64),
            Some((completed - submitted) as i64),
            record.device_ns.map(|ns| ns as i64),
        ];
        let mut numbers = numbers.into_iter();
        let [id, gpu, model_id, batch, status, submitted, completed, e2e, exec] = digits
            .each_mut()
            .map(|digits| numbers.next().flatten().map_or("", |number| digits.format(number)));
        let worker = self.fleet.workers.get(record.worker).map_or("", |worker| &worker.worker);
        let model = record.model.and_then(|model| self.fleet.model_path(model)).unwrap_or_default();
        for field in [
            id,
            record.kind.name(),
            worker,
            gpu,
            model,
            model_id,
            batch,
            outcome,
            status,
            submitted,
            completed,
            e2e,
        ] {
            self.text.extend_from_slice(field.as_bytes());
            self.text.push(b'\t');
        }
        self.text.extend_from_slice(exec.as_bytes());
        self.text.push(b'\n');
    }
}

impl Observer for ActionLog {
    fn started(&mut self, fleet: &Fleet) {
        self.fleet = fleet.clone();
        self.begin();
    }

    fn actions(&mut self, records: &[ActionRecord]) {
        if let Some(early) = &mut self.early {
            return early.extend_from_slice(records);
        }
        self.text.clear();
        records.iter().for_each(|record| self.append(record));
        self.errors.check(&self.output.path, (&self.output.file).write_all(&self.text));
    }

    fn missed(&mut self, _: u64, actions: u64) {
        if actions > 0 {
            self.errors.check(
                &self.output.path,
                Err(format!(
                    "writing fell behind the run, and at least {actions} actions are missing"
                )),
            );
        }
    }

    fn finished(&mut self, _: &Summary) {
        self.begin();
    }

    fn wants_actions(&self) -> bool {
        true
    }
}
