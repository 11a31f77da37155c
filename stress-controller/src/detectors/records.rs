//! What the checks have to go on.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use clockwork_proto::ActionKind;

use super::{
    burn::{Burns, LinkUser},
    controller_bound::ControllerTime,
    facts::Facts,
    incidents::{Incident, Incidents, Place, WRONG_ON_EVERY_SM, WRONG_RESULT},
    no_progress::Failing,
    sensors::Sensors,
    series::{Key, Series, WarmUp},
    verifier::Verifier,
};
use crate::{
    report::{GpuSummary, Summary, finding::Finding, kind::Kind, next_action::NextAction},
    settings::Settings,
    stats::{Stretch, Sums},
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
    pub(super) has_tests: bool,
    /// By worker.
    pub(super) link_users: Vec<LinkUser>,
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
    pub(super) burns: Box<Burns>,
    pub(super) sensors: Box<Sensors>,
    /// Another program has used it at some time in the run.
    pub(super) is_busy: bool,
}

impl GpuRecord {
    /// Whether it ran burn-in tests, and too few Infers apart from them to be timed.
    pub(super) fn has_only_burned(&self) -> bool {
        let is_timed = |series: &Series| {
            series.key.kind == ActionKind::Infer && series.whole_run().mean().is_some()
        };
        self.has_burned() && !self.series.iter().any(is_timed)
    }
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

impl LaneRecord {
    /// All of their time counts as work, since a test's device time covers only a part of what it does.
    fn add_burning(&mut self, sums: &Sums) {
        self.successes += sums.count;
        self.window.count += sums.count;
        let LaneTime { work_ns, outstanding_ns, in_worker_ns, device_ns, .. } = &mut self.window;
        for sum in [work_ns, outstanding_ns, in_worker_ns, device_ns] {
            *sum = sum.saturating_add(sums.e2e_ns);
        }
    }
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
    /// Its worker's connection had more inputs to send than it could take.
    pub is_backlogged: bool,
}

impl Records {
    pub fn new(settings: Arc<Settings>, capabilities: Capabilities, workers: Vec<String>) -> Self {
        Self {
            verifier: settings.verify.clone().map(Verifier::new),
            has_tests: settings.has_tests(),
            link_users: vec![LinkUser::default(); workers.len()],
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
        let burns = Box::new(self.new_burns());
        self.gpus.push(GpuRecord { index: self.gpus.len(), place, burns, ..Default::default() });
        self.verifier.iter_mut().for_each(Verifier::add_gpu);
    }

    pub(super) fn read_facts(&mut self, id: GpuId, facts: Facts<'_>, now: Time) {
        let (gpus, next) = (self.gpus.len(), self.makes.len() + 1);
        let gpu = &mut self.gpus[id.index()];
        if let Some(name) = facts.text("name") {
            gpu.make = *self.makes.entry(name.into()).or_insert(next);
        }
        gpu.is_busy |= facts.count("other_processes") > Some(0);
        gpu.sensors.read(facts, now, gpus);
        self.read_tests(id, facts);
    }

    /// By its worker's name and its number.
    pub(super) fn by_place(&self) -> HashMap<(&str, u32), &GpuRecord> {
        let named = self.gpus.iter().map(|gpu| (&*self.workers[gpu.place.worker as usize], gpu));
        named.filter_map(|(worker, gpu)| Some(((worker, gpu.place.gpu?), gpu))).collect()
    }

    /// Each of the summary's GPUs with its record.
    pub(super) fn rows<'a>(
        &'a self,
        summary: Option<&'a mut Summary>,
    ) -> impl Iterator<Item = (&'a mut GpuSummary, &'a GpuRecord)> {
        let by_place = if summary.is_some() { self.by_place() } else { HashMap::new() };
        let rows = summary.into_iter().flat_map(|summary| &mut summary.gpus);
        rows.filter_map(move |row| {
            let gpu = *by_place.get(&(row.worker.as_str(), row.gpu))?;
            Some((row, gpu))
        })
    }

    /// `sample` says what happened, and is called only the first time.
    pub fn incident(
        &mut self,
        place: Place,
        incident: Incident,
        now: Time,
        sample: impl FnOnce() -> String,
    ) {
        self.has_news |= match incident {
            // An inference server's statuses are HTTP's.
            Incident::Error(status @ (WRONG_RESULT | WRONG_ON_EVERY_SM))
                if self.capabilities.has_lanes =>
            {
                let message = sample();
                self.incidents.record(place, Incident::wrong(status, &message), now, || message)
            }
            _ => self.incidents.record(place, incident, now, sample),
        };
    }

    pub fn cache_shrank(&mut self, place: Place, held: u32, total: u32, now: Time) {
        self.has_news |= self.incidents.record_shrink(place, held, total, now);
    }

    fn series_of(&mut self, gpu: GpuId, kind: ActionKind, sums: &Sums) -> &mut Series {
        let key = Key { entry: sums.like.entry, kind, batch: sums.like.batch };
        let all = &mut self.gpus[gpu.index()].series;
        let index = all.iter().position(|series| series.key == key).unwrap_or_else(|| {
            all.reserve_exact(1);
            all.push(Series::new(self.series_count, key));
            self.series_count += 1;
            all.len() - 1
        });
        all[index].profiled_ns = sums.like.profiled_ns;
        &mut all[index]
    }

    /// Takes in a GPU's like loads or Infers.
    pub fn add(&mut self, gpu: GpuId, kind: ActionKind, sums: &Sums) {
        match sums.like.stretch {
            Stretch::EarlyWarmUp | Stretch::LateWarmUp => self.warm_up(gpu, kind, sums),
            Stretch::Measured | Stretch::Overrun => self.measure(gpu, kind, sums),
            Stretch::Burning => self.gpus[gpu.index()].lanes[kind].add_burning(sums),
        }
    }

    fn warm_up(&mut self, gpu: GpuId, kind: ActionKind, sums: &Sums) {
        if kind == ActionKind::Infer && sums.device_count() > 0 {
            let WarmUp { before, alone, after } = &mut self.series_of(gpu, kind, sums).warmup;
            let beside = if sums.like.stretch == Stretch::LateWarmUp { after } else { before };
            beside.add_all(sums.beside_load);
            alone.add_all(sums.alone);
        }
    }

    fn measure(&mut self, id: GpuId, kind: ActionKind, sums: &Sums) {
        let gpu = &mut self.gpus[id.index()];
        gpu.clock_mhz = (gpu.clock_mhz.0 + sums.clock_mhz, gpu.clock_mhz.1 + sums.clocks);
        let LaneRecord { window, successes, .. } = &mut gpu.lanes[kind];
        (*successes, window.count) = (*successes + sums.count, window.count + sums.count);
        window.work_ns = window.work_ns.saturating_add(match sums.like.profiled_ns {
            0 => sums.device_ns(),
            each_ns => each_ns.saturating_mul(sums.count),
        });
        window.outstanding_ns += sums.stamped.e2e_ns;
        window.in_worker_ns += sums.stamped.in_worker_ns;
        window.device_ns += sums.stamped.device_ns;
        if sums.device_count() > 0 {
            let open = &mut self.series_of(id, kind, sums).open;
            open.beside.add_all(sums.beside_load);
            open.alone.add_all(sums.alone);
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
        found.action.get_or_insert(NextAction::usual_for(kind));
        if let Some(Place { worker, gpu }) = place {
            (found.worker, found.gpu) = (Some(self.workers[worker as usize].clone()), gpu);
        }
        if found.remedy.is_empty() { found.remedy(kind.remedy()) } else { found }
    }
}
