//! What the checks have to go on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use clockwork_proto::ActionKind;

use super::{
    controller_bound::ControllerTime,
    incidents::{Incident, Incidents, Place},
    no_progress::Failing,
    series::{Key, Series, WarmUp},
    verifier::Verifier,
};
use crate::{
    report::{finding::Finding, kind::Kind},
    settings::Settings,
    stats::Sample,
    types::{ByLane, Capabilities, GpuId, Time},
};

pub(crate) struct Records {
    pub settings: Arc<Settings>,
    pub capabilities: Capabilities,
    pub workers: Vec<String>,
    pub gpus: Vec<GpuRecord>,
    pub(super) incidents: Incidents,
    pub verifier: Option<Verifier>,
    pub controller: ControllerTime,
    /// An open loop offers what it offers, so idle lanes are no sign of anything.
    pub is_open_loop: bool,
    /// As of the last window, news or summing up.
    pub now: Time,
    pub measured_from: Time,
    pub(super) stage: Stage,
    pub cut_short: Option<String>,
    /// Something was found since the last interval.
    pub has_news: bool,
    pub(super) has_infers: bool,
    makes: BTreeMap<String, usize>,
    series_count: usize,
}

/// What conclusions are being drawn for. Some are drawn only from the run as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Interval,
    Checkpoint,
    End,
}

#[derive(Default)]
pub(crate) struct GpuRecord {
    pub(super) index: usize,
    pub place: Place,
    /// Like GPUs have the same `name` fact, and so the same number here; 0 without one.
    pub(super) make: usize,
    pub lanes: ByLane<LaneRecord>,
    pub(super) series: Vec<Series>,
    /// The Infers' clocks since they were last taken: their sum and their count.
    pub(super) clock_mhz: (u64, u64),
    /// The pause in loads that a check asks for, which the engine takes away.
    pub pause: Option<Pause>,
    pub cache_pages: u32,
    /// When a load last succeeded that left the cache full, or nearly.
    pub cache_full_at: Option<Time>,
    /// The failures since the last success of each kind of action.
    pub(super) failing: BTreeMap<ActionKind, Failing>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pause {
    /// It ends when this many more Infers have run alone, or at that time.
    pub infers: u32,
    pub until: Time,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LaneRecord {
    pub window: LaneTime,
    /// In the measured period.
    pub(super) successes: u64,
    /// The longest that one action is profiled to take.
    pub longest_ns: u64,
}

/// Sums over a lane's successes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LaneTime {
    pub(super) count: u64,
    /// Their profiled time, or else their device time.
    pub(super) work_ns: u64,
    /// These three are over those that carry the worker's timestamps.
    pub(super) outstanding_ns: u64,
    pub(super) in_worker_ns: u64,
    pub(super) device_ns: u64,
    /// For how long the lane had anything outstanding; 0 if it was the controller that held it up.
    pub wanted: Duration,
}

impl Records {
    pub fn new(settings: Arc<Settings>, capabilities: Capabilities, workers: Vec<String>) -> Self {
        Self {
            verifier: settings.verify.clone().map(Verifier::new),
            settings,
            capabilities,
            workers,
            gpus: Vec::new(),
            incidents: Incidents::default(),
            controller: ControllerTime::default(),
            is_open_loop: false,
            now: Time::ZERO,
            measured_from: Time::MAX,
            stage: Stage::Interval,
            cut_short: None,
            has_news: false,
            has_infers: false,
            makes: BTreeMap::new(),
            series_count: 0,
        }
    }

    pub fn add_gpu(&mut self, place: Place) {
        self.gpus.push(GpuRecord { index: self.gpus.len(), place, ..Default::default() });
        self.verifier.iter_mut().for_each(Verifier::add_gpu);
    }

    pub(super) fn set_make(&mut self, gpu: GpuId, name: &str) {
        let next = self.makes.len() + 1;
        self.gpus[gpu.index()].make = *self.makes.entry(name.into()).or_insert(next);
    }

    /// `sample` says what happened, and is called only the first time.
    pub fn incident(
        &mut self,
        place: Place,
        incident: Incident,
        now: Time,
        sample: impl FnOnce() -> String,
    ) {
        self.has_news |= self.incidents.record(place, incident, now, sample);
    }

    pub fn cache_shrank(&mut self, place: Place, held: u32, total: u32, now: Time) {
        self.has_news |= self.incidents.record_shrink(place, held, total, now);
    }

    #[inline]
    fn series_of(&mut self, sample: &Sample) -> &mut Series {
        let key = Key { entry: sample.entry, kind: sample.kind, batch: sample.batch };
        let all = &mut self.gpus[sample.gpu.index()].series;
        let index = all.iter().position(|series| series.key == key).unwrap_or_else(|| {
            all.reserve_exact(1);
            all.push(Series::new(self.series_count, key));
            self.series_count += 1;
            all.len() - 1
        });
        all[index].profiled_ns = sample.profiled_ns;
        &mut all[index]
    }

    pub fn warm_up(&mut self, sample: &Sample, is_second_half: bool) {
        if let (ActionKind::Infer, Some(device_ns)) = (sample.kind, sample.measured.device_ns) {
            let WarmUp { before, alone, after } = &mut self.series_of(sample).warmup;
            let beside = if is_second_half { after } else { before };
            (if sample.beside_load { beside } else { alone }).add(device_ns);
        }
    }

    #[inline]
    pub fn measure(&mut self, sample: &Sample) {
        let (gpu, measured) = (&mut self.gpus[sample.gpu.index()], &sample.measured);
        gpu.succeeded(sample.kind);
        if sample.kind == ActionKind::EvictWeights {
            return;
        }
        gpu.clock_mhz.0 += u64::from(measured.clock_mhz);
        gpu.clock_mhz.1 += u64::from(measured.clock_mhz != 0);
        let (lane, device_ns) = (&mut gpu.lanes[sample.kind], measured.device_ns.unwrap_or(0));
        lane.successes += 1;
        let window = &mut lane.window;
        window.count += 1;
        let work_ns = if sample.profiled_ns != 0 { sample.profiled_ns } else { device_ns };
        window.work_ns = window.work_ns.saturating_add(work_ns);
        if let Some(in_worker_ns) = measured.in_worker_ns {
            window.outstanding_ns += measured.e2e_ns;
            window.in_worker_ns += in_worker_ns.max(device_ns);
            window.device_ns += device_ns;
        }
        if device_ns != 0 {
            self.series_of(sample).open.side(sample.beside_load).add(device_ns);
        }
    }

    /// The lane by which a GPU counts as tested: Infers, unless the run has none.
    pub(super) fn main_lane(&self) -> ActionKind {
        if self.has_infers { ActionKind::Infer } else { ActionKind::LoadWeights }
    }

    pub(super) fn has_worked(&self, gpu: &GpuRecord) -> bool {
        gpu.lanes[self.main_lane()].successes > 0
    }

    pub(super) fn model_path(&self, entry: u32) -> &str {
        &self.settings.models[entry as usize].path
    }

    pub(super) fn finding(&self, kind: Kind, place: Option<Place>, message: String) -> Finding {
        self.complete(kind, place, Finding::new(message))
    }

    /// Fills in what its maker left out.
    pub(super) fn complete(&self, kind: Kind, place: Option<Place>, mut found: Finding) -> Finding {
        (found.kind, found.severity) = (kind, self.settings.severity(kind));
        if let Some(Place { worker, gpu }) = place {
            (found.worker, found.gpu) = (Some(self.workers[worker as usize].clone()), gpu);
        }
        if found.remedy.is_empty() { found.remedy(kind.remedy()) } else { found }
    }
}
