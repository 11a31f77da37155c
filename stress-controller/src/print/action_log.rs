//! A line of `--log-actions`. It is here since a release build does not optimise `stress-report`.

use crate::{
    report::{ActionRecord, Fleet},
    types::Outcome,
};

impl ActionRecord {
    /// The first line of an action log.
    pub const LOG_HEADER: &str = "id\taction\tworker\tgpu\tmodel\tmodel_id\tbatch\toutcome\tstatus\tsubmitted_ns\tcompleted_ns\te2e_ns\texec_ns\n";

    /// How it ended, as the logs spell that.
    pub fn outcome_name(&self) -> &'static str {
        match self.outcome {
            Outcome::Succeeded => "succeeded",
            Outcome::Failed(_) | Outcome::Invalid => "failed",
            Outcome::TimedOut => "timed_out",
            Outcome::Lost => "lost",
        }
    }

    /// By hand, since `write!` would not keep up with millions of actions a second.
    pub fn append_log_line(&self, fleet: &Fleet, line: &mut Vec<u8>) {
        let status = if let Outcome::Failed(status) = self.outcome { Some(status.0) } else { None };
        let worker = fleet.workers.get(self.worker).map_or("", |worker| &worker.worker);
        let model = self.model.and_then(|model| fleet.model_path(model)).unwrap_or_default();
        let (submitted, completed) = (self.submitted.as_nanos(), self.completed.as_nanos());
        push_number(line, Some(self.id));
        push_text(line, self.kind.name());
        push_text(line, worker);
        push_number(line, self.gpu);
        push_text(line, model);
        push_number(line, self.model.map(|model| model.index()));
        push_number(line, self.batch);
        push_text(line, self.outcome_name());
        push_number(line, status);
        for ns in [Some(submitted), Some(completed), Some(completed - submitted), self.device_ns] {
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
