//! What every check must be able to say.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use clockwork_proto::ActionKind;

use super::{
    records::{GpuRecord, Records},
    share::{Card, Host},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    stats::Sample,
    types::{Capabilities, Counted, GpuId, Readings},
};

/// Checks look at the run in steps of this length, whatever the reporting interval.
pub(crate) const WINDOW: Duration = Duration::from_millis(500);
/// Trouble that lasts this many windows in a row is a finding, however long the run.
pub(super) const SUSTAINED_WINDOWS: u32 = 4;

/// What a check can say of one GPU.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Conclusion {
    /// It saw enough that it would have found the fault, and did not.
    Passed,
    /// It found these.
    Found(Vec<Finding>),
    /// It saw too little. The text says why, and what would mend that.
    NotTested(Cow<'static, str>),
    /// This GPU cannot have the fault.
    NotApplicable,
}

impl Conclusion {
    /// Silence is a pass only if the check saw enough.
    pub(super) fn of(
        findings: impl IntoIterator<Item = Finding>,
        saw_enough: bool,
        why_not: &'static str,
    ) -> Self {
        let findings = Vec::from_iter(findings);
        match saw_enough {
            _ if !findings.is_empty() => Self::Found(findings),
            true => Self::Passed,
            false => Self::NotTested(why_not.into()),
        }
    }
}

/// One check. It is never called for each action on a lane: [`Records`] sums those into windows.
#[allow(unused_variables)]
pub(super) trait Checker: Send {
    fn kind(&self) -> Kind;

    /// Why it cannot test, where the settings alone tell.
    fn obstacle(&self, settings: &Settings, capabilities: &Capabilities) -> Option<&'static str> {
        None
    }

    /// Whether a GPU that completed no work is untested, whatever [`conclude`](Self::conclude) says.
    fn needs_work(&self) -> bool {
        true
    }

    /// Whether a card's facts are enough for it, so that it can test in a passive check.
    fn judges_facts(&self) -> bool {
        false
    }

    /// Whether it judges speed by the burn-in tests, beside which no other work is timed.
    fn judges_tests(&self) -> bool {
        false
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {}

    /// It sets `run.has_news` on finding something.
    fn window_closed(&mut self, run: &mut Records) {}

    /// Comes before each round of conclusions, and gives the findings that take the whole fleet to
    /// tell. There is no summary for the findings of an interval.
    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion;

    /// Whether other workers' GPUs bear on what it says. A merge then makes the check again, from
    /// what it saved of each GPU and worker. Any other check's conclusions stand.
    fn spans_fleet(&self, run: &Records) -> bool {
        false
    }

    /// If it spans the fleet, those of its findings that it cannot make again.
    fn settled(&self, run: &Records) -> Vec<Finding> {
        Vec::new()
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {}

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {}

    fn save_worker(&self, worker: u32, host: &mut Host) {}

    fn restore_worker(&mut self, worker: u32, host: &Host) {}
}

/// What is rare enough to tell every check of.
pub(crate) enum News<'a> {
    MeasuringBegan,
    Facts(GpuId, &'a BTreeMap<String, String>),
    /// The numbers of the GPUs that a worker lists, in order.
    Listed {
        worker: u32,
        gpus: &'a [u32],
    },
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
