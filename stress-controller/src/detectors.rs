//! Watches a run, and gathers the evidence that `gpu-health` judges. It knows no protocol and no
//! policy, and sends nothing.

// From the bottom up. `tests/rooms.rs` checks that no module uses itself through another.
mod incidents;
mod records;

mod checker;
mod streak;

mod custom;
mod outputs;
mod reported;
mod servers;
mod timing;

mod stored;

use std::collections::{BTreeMap, BTreeSet};

use gpu_health::{Case, Finding, Kind, Scope, Stage, evidence::Outcome};

pub use self::custom::Detector;
use self::{checker::Checker, custom::Custom, outputs::Verifier};
pub(crate) use self::{
    checker::{Event, Period, Served, Unload},
    incidents::{Incident, Place},
    outputs::{EMPTY, float_flaw},
    records::{ControllerTime, Pause, RECOVERY, Records},
    stored::{Retest, RunEvidence},
};
use crate::{
    report::{Summary, for_merge::Histograms},
    settings::Settings,
    types::{Capabilities, Completion, ConfigError, GpuId, Time},
};

/// The built-in checks that watch the run as it goes. The others are `gpu-health`'s rules.
fn checkers(capabilities: &Capabilities) -> Vec<Box<dyn Checker>> {
    let own = if capabilities.is_server() { servers::checkers() } else { timing::of_gpus() };
    let memory = Box::new(servers::MemoryGrowth::default()) as _;
    [reported::checkers(), timing::of_any(), vec![memory], own].into_iter().flatten().collect()
}

/// Refuses a run that is sure to leave untested a check that was asked for.
pub(crate) fn check_testable(
    settings: &Settings,
    capabilities: &Capabilities,
) -> Result<(), ConfigError> {
    let (standard, checkers) = (settings.standard(capabilities), checkers(capabilities));
    let own =
        checkers.iter().filter_map(|it| Some((it.kind(), it.obstacle(&standard, capabilities)?)));
    let refused = gpu_health::obstacles(&standard).chain(own).find(|it| standard.asks_for(it.0));
    refused.map_or(Ok(()), |(kind, why)| {
        Err(ConfigError::new("fail-on", format!("{kind} cannot be tested: {why}")))
    })
}

/// A finding's kind, worker, GPU and cause.
type Identity = (Kind, Option<String>, Option<u32>, Option<String>);

pub(crate) struct Detectors {
    pub records: Records,
    pub verifier: Option<Verifier>,
    checkers: Vec<Box<dyn Checker>>,
    /// Apart from the others, since these alone are told of each action.
    custom: Vec<Custom>,
    reported: BTreeSet<Identity>,
}

impl Detectors {
    pub fn new(records: Records, custom: Vec<Box<dyn Detector>>) -> Self {
        Self {
            verifier: records.settings.verify.as_ref().map(|it| Verifier::new(it.tolerance)),
            checkers: checkers(&records.capabilities),
            custom: custom.into_iter().map(Custom).collect(),
            reported: BTreeSet::new(),
            records,
        }
    }

    fn each(&mut self, mut visit: impl FnMut(&mut dyn Checker, &mut Records)) {
        self.checkers.iter_mut().for_each(|check| visit(&mut **check, &mut self.records));
        self.custom.iter_mut().for_each(|check| visit(check, &mut self.records));
    }

    pub fn add_gpu(&mut self, worker: u32, number: u32) {
        self.records.add_gpu(worker, number);
        self.verifier.iter_mut().for_each(Verifier::add_gpu);
    }

    pub fn notify(&mut self, event: &Event<'_>, now: Time) {
        self.records.now = now;
        self.each(|check, run| check.on_event(event, run));
    }

    /// An action of the policy's ended in the measured period.
    pub fn observe(&mut self, done: &Completion) {
        self.custom.iter_mut().for_each(|Custom(detector)| detector.observe(done));
    }

    pub fn facts_read(&mut self, gpu: GpuId, facts: &BTreeMap<String, String>, now: Time) {
        self.records.read_facts(gpu, facts.iter().collect(), now);
        self.custom.iter_mut().for_each(|Custom(detector)| detector.facts_read(gpu, facts));
    }

    pub fn begin_measuring(&mut self, now: Time) {
        (self.records.measured_from, self.records.has_changed) = (now, true);
        self.notify(&Event::MeasuringBegan, now);
        self.records.begin_window(now);
    }

    pub fn close_window(&mut self, now: Time) {
        self.records.now = now;
        self.each(|check, run| check.window_closed(run));
        self.records.begin_window(now);
    }

    /// Brings the evidence up to date with what each check now concludes.
    fn sum_up(&mut self, stage: Stage, now: Time, mut summary: Option<&mut Summary>) {
        self.records.update_evidence(stage, now);
        let mut findings = Vec::new();
        self.each(|check, run| {
            let found = check.sum_up(run, summary.as_deref_mut());
            findings.extend(found.into_iter().map(|it| run.standard.complete(check.kind(), it)));
        });
        let run = &self.records;
        let case = Case::new(&run.fleet, &run.standard, stage);
        let mut concluded = vec![BTreeMap::new(); run.gpus.len()];
        let custom = self.custom.iter().map(|check| check as &dyn Checker);
        for check in self.checkers.iter().map(|check| &**check).chain(custom) {
            let obstacle = check.obstacle(&run.standard, &run.capabilities);
            let scope = Scope { kind: check.kind(), needs: check.needs(), obstacle };
            for (gpu, outcomes) in run.gpus.iter().zip(&mut concluded) {
                let outcome: &mut Outcome = outcomes.entry(scope.kind).or_default();
                case.weigh(scope, run.card(gpu), check.conclude(gpu, run), outcome, &mut findings);
            }
        }
        let fleet = &mut self.records.fleet;
        fleet.findings = findings;
        fleet.cards.iter_mut().zip(concluded).for_each(|(card, all)| card.concluded = all);
        self.verifier.iter().for_each(|verifier| verifier.count_checks(&mut fleet.cards));
    }

    /// What has been found since this was last called.
    pub fn new_findings(&mut self, now: Time) -> Vec<Finding> {
        if !std::mem::take(&mut self.records.has_changed) {
            return Vec::new();
        }
        self.sum_up(Stage::Interval, now, None);
        let Records { fleet, standard, .. } = &self.records;
        let wrong = self.verifier.iter().flat_map(|it| it.findings(&fleet.cards, standard));
        let mut findings =
            gpu_health::judge(fleet, standard, Stage::Interval, wrong.collect()).findings;
        findings.retain(|found| {
            self.reported.insert((found.kind, found.worker.clone(), found.gpu, found.cause()))
        });
        findings
    }

    /// Fills in all that is judgement. With histograms, the summary also carries the evidence, for
    /// whoever stores the run.
    pub fn conclude(
        &mut self,
        summary: &mut Summary,
        stage: Stage,
        now: Time,
        to_store: Option<(Histograms, u64)>,
    ) {
        let answers = summary.tokens.as_ref().map_or(0, |tokens| tokens.answers);
        self.records.fleet.has_worked = summary.load.count + summary.infer.count + answers > 0;
        self.sum_up(stage, now, Some(summary));
        let (run, verifier) = (&self.records, self.verifier.as_ref());
        if let Some((histograms, epoch_ns)) = to_store {
            summary.for_merge =
                (&RunEvidence::of(run, verifier, summary, histograms, epoch_ns)).into();
        }
        for (row, index) in stored::rows(summary, &run.fleet) {
            run.gpus[index].sensors.fill_in(row);
        }
        stored::judge(summary, &run.fleet, &run.standard, verifier, stage);
    }
}
