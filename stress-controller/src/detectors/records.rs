//! What the checks have to go on.

mod burn;
mod controller_time;
mod sensors;
pub(super) mod series;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use clockwork_proto::ActionKind;
use gpu_health::{
    Evidence, Facts, Fleet, Host, Stage, Standard, Test, WRONG_ON_EVERY_SM, WRONG_RESULT,
    evidence::{Collectives, DeviceTimes, Moment, Task},
};

use self::{
    burn::Burns,
    sensors::Sensors,
    series::{Series, WarmUp},
};
pub(crate) use self::{burn::RECOVERY, controller_time::ControllerTime};
use super::incidents::{Incident, Incidents, Place};
use crate::{
    settings::Settings,
    stats::{Sample, Stretch, Sums},
    types::{ByLane, Capabilities, GpuId, Time},
};

pub(crate) struct Records {
    pub settings: Arc<Settings>,
    pub capabilities: Capabilities,
    pub standard: Standard,
    /// Its cards are in the order of `gpus`.
    pub fleet: Fleet,
    pub gpus: Vec<GpuRecord>,
    pub(super) incidents: Incidents,
    pub controller: ControllerTime,
    /// As of the last window, event or summing up.
    pub now: Time,
    pub measured_from: Time,
    pub(super) stage: Stage,
    pub cut_short: Option<String>,
    /// Something may have been found since the last interval.
    pub has_changed: bool,
    /// A GPU counts as tested by its Infers, unless the run has none.
    pub(super) has_infers: bool,
    burns: Burns,
    like_groups: BTreeMap<String, usize>,
    series_count: usize,
}

/// What is needed while the run goes on, and is no evidence.
#[derive(Default)]
pub(crate) struct GpuRecord {
    pub(super) index: usize,
    pub place: Place,
    /// Like GPUs have the same `name` fact, and so the same number here; 0 without one.
    pub(super) like_group: usize,
    pub window: ByLane<LaneTime>,
    /// In the order of its evidence's device times.
    pub(super) series: Vec<Series>,
    /// The Infers' clocks since they were last taken: their sum and their count.
    pub(super) clock_mhz: (u64, u64),
    /// The pause in loads that a check asks for, which the engine takes away.
    pub pause: Option<Pause>,
    pub cache_pages: u32,
    /// When a load last succeeded that left the cache full, or nearly.
    pub cache_full_at: Option<Time>,
    /// For each kind of action: since when it has only failed, and how often.
    pub failing: BTreeMap<ActionKind, (Time, u64)>,
    pub(super) sensors: Sensors,
    /// When its clock is taken to be back up after a burn-in test.
    recovered_at: Time,
    successes_at_last_reading: u64,
    /// These two are since that reading.
    pub(super) was_clock_low: bool,
    has_copied_alone: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pause {
    /// It ends when this many more Infers have run alone, or at that time.
    pub infers: u32,
    pub until: Time,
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
        let host = |(worker, index)| Host {
            worker,
            expected_gpus: settings.expected_gpus(index),
            ..Default::default()
        };
        Self {
            standard: settings.standard(&capabilities),
            fleet: Fleet {
                hosts: workers.into_iter().zip(0..).map(host).collect(),
                baseline: settings.baseline.for_models(&settings.models),
                ..Default::default()
            },
            settings,
            capabilities,
            gpus: Vec::new(),
            incidents: Incidents::default(),
            controller: ControllerTime::default(),
            now: Time::ZERO,
            measured_from: Time::MAX,
            stage: Stage::Interval,
            cut_short: None,
            has_changed: false,
            has_infers: false,
            burns: Burns::default(),
            like_groups: BTreeMap::new(),
            series_count: 0,
        }
    }

    pub fn worker(&self, index: u32) -> &str {
        &self.fleet.hosts[index as usize].worker
    }

    pub(super) fn card(&self, gpu: &GpuRecord) -> &Evidence {
        &self.fleet.cards[gpu.index]
    }

    /// Why a check of time could not test the GPU: `usual`, unless it did little but burn.
    pub(super) fn why_untimed(&self, gpu: &GpuRecord, usual: &'static str) -> &'static str {
        if self.card(gpu).has_only_burned() {
            "Infers are not timed beside burn-in tests"
        } else {
            usual
        }
    }

    pub(super) fn add_gpu(&mut self, worker: u32, number: u32) {
        let tests = self.standard.tests().map(|test| (test, Default::default())).collect();
        let name = self.worker(worker).into();
        self.fleet.cards.push(Evidence { worker: name, gpu: number, tests, ..Default::default() });
        let place = Place { worker, gpu: Some(number) };
        self.gpus.push(GpuRecord { index: self.gpus.len(), place, ..Default::default() });
    }

    /// A worker gave the numbers of its GPUs, in order.
    pub fn listed(&mut self, worker: u32, gpus: &[u32]) {
        let host = &mut self.fleet.hosts[worker as usize];
        self.has_changed |= host.listed_gpus != gpus;
        host.lists(gpus);
    }

    pub(super) fn read_facts(&mut self, id: GpuId, facts: Facts, now: Time) {
        let (gpus, next) = (self.gpus.len(), self.like_groups.len() + 1);
        let (gpu, card) = (&mut self.gpus[id.index()], &mut self.fleet.cards[id.index()]);
        if let Some(name) = &facts.name {
            gpu.like_group = *self.like_groups.entry(name.clone()).or_insert(next);
        }
        gpu.sensors.read(&facts, now, gpus);
        let successes = card.lanes.load.successes + card.lanes.infer.successes;
        let moment = Moment {
            at_ns: now.0,
            is_measured: now > self.measured_from,
            has_worked: successes
                > std::mem::replace(&mut gpu.successes_at_last_reading, successes),
            is_burning: now < gpu.recovered_at,
            settled_test: self.burns.settled_test(id, now),
            was_clock_low: std::mem::take(&mut gpu.was_clock_low),
            has_copied_alone: std::mem::take(&mut gpu.has_copied_alone),
        };
        card.machine_gpus = self.fleet.hosts[gpu.place.worker as usize].listed_gpus.len();
        self.has_changed |= facts != Facts::default();
        card.read(facts, moment);
    }

    /// A burn-in test's Infer succeeded.
    pub fn burned(&mut self, sample: &Sample, is_measured: bool, now: Time) {
        let (gpu, card) =
            (&mut self.gpus[sample.gpu.index()], &mut self.fleet.cards[sample.gpu.index()]);
        gpu.recovered_at = now + RECOVERY;
        if let Some(test) =
            Test::of_model(self.standard.model(sample.entry)).filter(|_| is_measured)
        {
            let at = (gpu.place.worker, now);
            let is_alone = self.burns.add(test, sample, at, self.standard.is_check(), card);
            // The facts give the latest copies' rates.
            if test == Test::Nvlink {
                gpu.has_copied_alone = is_alone;
            }
        }
    }

    /// What that GPU's node has done so far in a test that joins cards.
    pub fn joined(&mut self, id: GpuId, test: Test, seen: Collectives) {
        // With no other test, this is the work by which its cards count as tested.
        if !seen.trials.is_empty() && self.standard.has_only_collectives() {
            let worker = self.gpus[id.index()].place.worker;
            for (gpu, card) in self.gpus.iter().zip(&mut self.fleet.cards) {
                if gpu.place.worker == worker && seen.gpus.contains(&card.gpu) {
                    card.lanes.infer.successes = 1;
                }
            }
        }
        self.fleet.cards[id.index()].collectives.insert(test, seen);
    }

    /// An action that had waited `since` failed after the warm-up. One alone may be chance.
    pub fn failed(&mut self, id: GpuId, kind: ActionKind, since: Time, now: Time) {
        let longest = Duration::from_nanos(self.fleet.cards[id.index()].lanes[kind].longest_ns);
        let gpu = &mut self.gpus[id.index()];
        let (since, count) = gpu.failing.entry(kind).or_insert((since, 0));
        *count += 1;
        let (place, lasted) = (gpu.place, now - *since);
        if *count >= 2 && lasted >= self.settings.thresholds.stall + longest {
            let sample = format!("no {} succeeded for {lasted:.1?}", kind.name());
            self.incident(place, Incident::Dead, now, sample);
        }
    }

    pub(super) fn begin_window(&mut self, now: Time) {
        self.controller.begin(now);
        for gpu in &mut self.gpus {
            gpu.series.iter_mut().for_each(Series::begin_window);
            gpu.window = Default::default();
        }
    }

    /// Copies into the evidence what has been summed up since.
    pub(super) fn update_evidence(&mut self, stage: Stage, now: Time) {
        (self.stage, self.now, self.fleet.is_cut_short) = (stage, now, self.cut_short.is_some());
        for (gpu, card) in self.gpus.iter().zip(&mut self.fleet.cards) {
            self.has_infers |= card.lanes.infer.successes > 0;
            card.is_cut_short = self.fleet.is_cut_short || stage < Stage::End;
            card.has_failed_work = self.incidents.has_failed_work(gpu.place);
            card.clock.spare_readings = gpu.clock_mhz.1;
            for (series, evidence) in gpu.series.iter().zip(&mut card.device_times) {
                evidence.times = series.whole_run().summary();
            }
        }
    }

    /// `sample` says what happened.
    pub fn incident(&mut self, place: Place, incident: Incident, now: Time, sample: String) {
        let incident = match incident {
            // An inference server's statuses are HTTP's.
            Incident::Error(status @ (WRONG_RESULT | WRONG_ON_EVERY_SM))
                if !self.capabilities.is_server() =>
            {
                Incident::wrong(status, &sample)
            }
            other => other,
        };
        self.has_changed |= self.incidents.record(place, incident, now, sample);
    }

    pub fn cache_shrank(&mut self, place: Place, held: u32, total: u32, now: Time) {
        self.has_changed |= self.incidents.record_shrink(place, held, total, now);
    }

    fn series_of(&mut self, gpu: GpuId, kind: ActionKind, sums: &Sums) -> &mut Series {
        let task = Task {
            model: sums.like.entry,
            is_infer: kind == ActionKind::Infer,
            batch: sums.like.batch,
        };
        let (all, evidence) =
            (&mut self.gpus[gpu.index()].series, &mut self.fleet.cards[gpu.index()].device_times);
        let index = all.iter().position(|series| series.task == task).unwrap_or_else(|| {
            all.reserve_exact(1);
            all.push(Series::new(self.series_count, task));
            evidence.reserve_exact(1);
            evidence.push(DeviceTimes { task, profiled_ns: 0, times: None, episode: None });
            self.series_count += 1;
            all.len() - 1
        });
        evidence[index].profiled_ns = sums.like.profiled_ns;
        &mut all[index]
    }

    /// Takes in a GPU's like loads or Infers.
    pub fn add(&mut self, gpu: GpuId, kind: ActionKind, sums: &Sums) {
        match sums.like.stretch {
            Stretch::EarlyWarmUp | Stretch::LateWarmUp => self.warm_up(gpu, kind, sums),
            Stretch::Measured | Stretch::Overrun => self.measure(gpu, kind, sums),
            Stretch::Burning => self.measure_burning(gpu, kind, sums),
        }
    }

    /// All of their time counts as work, since a test's device time covers only a part of what it does.
    fn measure_burning(&mut self, id: GpuId, kind: ActionKind, sums: &Sums) {
        self.fleet.cards[id.index()].lanes[kind].successes += sums.count;
        let window = &mut self.gpus[id.index()].window[kind];
        window.count += sums.count;
        let LaneTime { work_ns, outstanding_ns, in_worker_ns, device_ns, .. } = window;
        for sum in [work_ns, outstanding_ns, in_worker_ns, device_ns] {
            *sum = sum.saturating_add(sums.e2e_ns);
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
        self.fleet.cards[id.index()].lanes[kind].successes += sums.count;
        let window = &mut gpu.window[kind];
        window.count += sums.count;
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
}
