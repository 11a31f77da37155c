//! What every check that watches a run must be able to say, and what it is told.

use std::time::Duration;

use clockwork_proto::ActionKind;
use gpu_health::{Conclusion, Finding, Kind, Needs, Standard};

use super::records::{GpuRecord, Records};
use crate::{
    report::Summary,
    stats::Sample,
    types::{Capabilities, Counted, GpuId, Probed, Readings},
};

/// One check. It is never called for each action on a lane: [`Records`] sums those into windows.
///
/// A check that compares cards concludes nothing. It leaves its figures in each card's evidence,
/// and a rule compares those, so that the cards of several runs can be compared in the same way.
#[allow(unused_variables)]
pub(super) trait Checker: Send {
    fn kind(&self) -> Kind;

    fn needs(&self) -> Needs {
        Needs::Work
    }

    /// Why it cannot test, where the settings alone tell.
    fn obstacle(&self, standard: &Standard, capabilities: &Capabilities) -> Option<&'static str> {
        None
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {}

    /// It sets `run.has_changed` on finding something.
    fn window_closed(&mut self, run: &mut Records) {}

    /// Comes before each round of conclusions, and gives the findings that name their own place.
    /// There is no summary for the findings of an interval.
    fn sum_up(&mut self, run: &mut Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        Conclusion::NotApplicable
    }
}

/// What is rare enough to tell every check of.
pub(crate) enum Event<'a> {
    MeasuringBegan,
    /// Its worker went away, and may start afresh.
    Lost(GpuId),
    /// The controller woke this long after it meant to.
    WokeLate(Duration),
    /// A success on a GPU without lanes, whose times have no profile to be summed against.
    Served(&'a Served),
    /// The mean device time of a model's latest Infers, from the server's counters.
    DeviceMean {
        gpu: GpuId,
        entry: u32,
        ns: f64,
    },
    /// All that the server counted for those Infers.
    Counted {
        gpu: GpuId,
        entry: u32,
        counted: &'a Counted,
    },
    /// A server turned an Infer away under load.
    Shed {
        gpu: GpuId,
        entry: u32,
    },
    LoadEnded {
        gpu: GpuId,
        entry: u32,
    },
    Unloaded(&'a Unload),
    /// An LLM server answered the fixed prompts.
    Probed(GpuId, &'a Probed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    WarmUp,
    Measured,
    Drain,
}

pub(crate) struct Served {
    pub sample: Sample,
    pub tokens: Option<std::sync::Arc<crate::types::Answered>>,
    pub period: Period,
    /// For how long nothing of its kind had ended, while it was outstanding.
    pub waited: Duration,
    /// The Infers that were outstanding when it ended, itself included.
    pub concurrency: u32,
    /// Whether a load or an unload was under way at any time while it was.
    pub beside_move: bool,
}

impl Served {
    pub fn is_measured_infer(&self) -> bool {
        self.period == Period::Measured && self.sample.kind == ActionKind::Infer
    }
}

/// A completed unload.
pub(crate) struct Unload {
    pub gpu: GpuId,
    pub entry: u32,
    /// Memory before and after, if it was read.
    pub readings: Option<[Readings; 2]>,
    /// The models that stay.
    pub resident: Vec<u32>,
    /// No other model was loading or unloading.
    pub is_alone: bool,
}

/// A check's own state for a GPU or a series, of which there may be more at any time.
pub(super) fn slot<T: Default>(states: &mut Vec<T>, index: usize) -> &mut T {
    if index >= states.len() {
        states.resize_with(index + 1, T::default);
    }
    &mut states[index]
}
