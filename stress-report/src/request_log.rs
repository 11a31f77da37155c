//! `--log-requests`: a JSON line for every Infer.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::Serialize;
use stress_controller::{
    Observer,
    report::{ActionRecord, Fleet, RequestRecord},
};

use crate::{Error, WriteErrors, files::ClaimedFile};

/// An observer that writes the log. Its clones add later runs to the same file.
#[derive(Clone)]
pub struct RequestLog {
    /// With whether a run has begun in it.
    output: Arc<Mutex<(ClaimedFile, bool)>>,
    fleet: Fleet,
    concurrency: Option<u32>,
    errors: WriteErrors,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    concurrency: Option<u32>,
    worker: Option<&'a str>,
    gpu: Option<u32>,
    model: Option<&'a str>,
    outcome: &'a str,
    sent_ns: u64,
    ended_ns: u64,
    e2e_ns: u64,
    #[serde(flatten)]
    request: &'a RequestRecord,
}

impl RequestLog {
    /// Opens the file, and leaves its contents alone until the run begins.
    pub fn claim(path: &Path, overwrite: bool, errors: WriteErrors) -> Result<Self, Error> {
        let output = Arc::new(Mutex::new((ClaimedFile::new(path, overwrite)?, false)));
        Ok(Self { output, fleet: Fleet::default(), concurrency: None, errors })
    }

    /// A clone for one point of a sweep, whose lines say which.
    pub fn at_concurrency(&self, count: u32) -> Self {
        Self { concurrency: Some(count), ..self.clone() }
    }

    fn line<'a>(&'a self, record: &'a ActionRecord) -> Option<Line<'a>> {
        let (sent_ns, ended_ns) = (record.submitted.as_nanos(), record.completed.as_nanos());
        Some(Line {
            request: record.request.as_deref()?,
            concurrency: self.concurrency,
            worker: self.fleet.workers.get(record.worker).map(|it| &*it.worker),
            gpu: record.gpu,
            model: record.model.and_then(|model| self.fleet.model_path(model)),
            outcome: record.outcome_name(),
            sent_ns,
            ended_ns,
            e2e_ns: ended_ns - sent_ns,
        })
    }
}

impl Observer for RequestLog {
    fn started(&mut self, fleet: &Fleet) {
        self.fleet = fleet.clone();
        let (file, has_begun) = &mut *self.output.lock();
        if !std::mem::replace(has_begun, true) {
            self.errors.keep(file.begin());
        }
    }

    fn actions(&mut self, records: &[ActionRecord]) {
        self.errors.keep(self.output.lock().0.write(|mut file| {
            let mut text = Vec::new();
            for line in records.iter().filter_map(|record| self.line(record)) {
                serde_json::to_writer(&mut text, &line)?;
                text.push(b'\n');
            }
            file.write_all(&text)
        }));
    }

    fn missed(&mut self, _: u64, actions: u64) {
        if actions > 0 {
            let problem =
                format!("it fell behind the run, and up to {actions} requests are missing");
            self.errors.keep(self.output.lock().0.write(|_| Err(io::Error::other(problem))));
        }
    }

    fn wants_actions(&self) -> bool {
        true
    }

    fn wants_requests(&self) -> bool {
        true
    }
}
