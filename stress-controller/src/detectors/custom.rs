//! Checks of the user's own.

use std::collections::BTreeMap;

use gpu_health::{Conclusion, Kind, Severity};

use super::{
    checker::Checker,
    records::{GpuRecord, Records},
};
use crate::types::{Completion, GpuId, Time};

/// A check of your own, for [`Builder::detector`](crate::Builder::detector). Its findings and its
/// coverage are in the summary and the verdict like those of the built-in ones.
///
/// Hooks run on the controller's task, or beside several threads on one more, and must not block.
#[allow(unused_variables)]
pub trait Detector: Send + 'static {
    /// The kind of its findings, which also sets their severity. With a built-in kind it adds to
    /// that check.
    fn kind(&self) -> Kind {
        Kind::Custom
    }

    /// One of the policy's actions ended in the measured period.
    fn observe(&mut self, done: &Completion) {}

    /// A GPU's [facts](crate::Gpu::facts) were read: at the start, every 5 s, and at the end.
    fn facts_read(&mut self, gpu: GpuId, facts: &BTreeMap<String, String>) {}

    /// Another half second of the measured period has gone by.
    fn window_closed(&mut self, now: Time) {}

    /// What it can say of the GPU so far. It is asked for each summary, and at times in between.
    /// A GPU that completed no work is untested even if this says that it passed.
    fn conclude(&self, gpu: GpuId) -> Conclusion;
}

pub(super) struct Custom(pub Box<dyn Detector>);

impl Checker for Custom {
    fn kind(&self) -> Kind {
        self.0.kind()
    }

    fn window_closed(&mut self, run: &mut Records) {
        self.0.window_closed(run.now);
        // Only asking it would tell.
        run.has_changed = true;
    }

    fn conclude(&self, gpu: &GpuRecord, _: &Records) -> Conclusion {
        let mut conclusion = self.0.conclude(GpuId(gpu.index as u32));
        // Its kind sets the severity.
        if let Conclusion::Found(findings) = &mut conclusion {
            findings.iter_mut().for_each(|finding| finding.severity = Severity::Failure);
        }
        conclusion
    }
}
