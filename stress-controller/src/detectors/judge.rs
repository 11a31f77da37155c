//! Hands what the engine sees to each check.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    checker::{Checker, News},
    custom::{Custom, Detector},
    facts::Facts,
    records::{Records, Stage},
    series::Series,
};
use crate::{
    report::{finding::Finding, kind::Kind},
    settings::Settings,
    types::{Capabilities, Completion, ConfigError, GpuId, Time},
};

/// A finding's kind, worker, GPU and cause.
type Identity = (Kind, Option<String>, Option<u32>, Option<String>);

pub(crate) struct Judge {
    pub records: Records,
    pub(super) checkers: Vec<Box<dyn Checker>>,
    /// Apart from the others, since these alone hear of each action.
    pub(super) custom: Vec<Custom>,
    reported: BTreeSet<Identity>,
}

/// Refuses a run that is sure to leave untested a check that was asked for.
pub(crate) fn check_testable(
    settings: &Settings,
    capabilities: &Capabilities,
) -> Result<(), ConfigError> {
    let mut asked = super::checkers().into_iter().filter(|check| settings.asks_for(check.kind()));
    asked.try_for_each(|check| match check.obstacle(settings, capabilities) {
        Some(why) => {
            Err(ConfigError::new("fail-on", format!("{} cannot be tested: {why}", check.kind())))
        }
        None => Ok(()),
    })
}

impl Judge {
    pub fn new(records: Records, detectors: Vec<Box<dyn Detector>>) -> Self {
        let custom = detectors.into_iter().map(Custom).collect();
        Self { records, checkers: super::checkers(), custom, reported: BTreeSet::new() }
    }

    pub(super) fn each(&mut self, mut visit: impl FnMut(&mut dyn Checker, &mut Records)) {
        self.checkers.iter_mut().for_each(|check| visit(&mut **check, &mut self.records));
        self.custom.iter_mut().for_each(|check| visit(check, &mut self.records));
    }

    pub fn tell(&mut self, news: &News<'_>, now: Time) {
        self.records.now = now;
        self.each(|check, run| check.hear(news, run));
    }

    /// An action of the policy's ended in the measured period.
    pub fn observe(&mut self, done: &Completion) {
        self.custom.iter_mut().for_each(|Custom(detector)| detector.observe(done));
    }

    pub fn facts_read(&mut self, gpu: GpuId, facts: &BTreeMap<String, String>, now: Time) {
        self.records.read_facts(gpu, Facts(facts), now);
        self.tell(&News::Facts(gpu, facts), now);
    }

    pub fn begin_measuring(&mut self, now: Time) {
        (self.records.measured_from, self.records.has_news) = (now, true);
        self.tell(&News::MeasuringBegan, now);
        self.begin_window(now);
    }

    pub fn close_window(&mut self, now: Time) {
        self.records.now = now;
        self.each(|check, run| check.window_closed(run));
        self.begin_window(now);
    }

    fn begin_window(&mut self, now: Time) {
        self.records.controller.begin(now);
        for gpu in &mut self.records.gpus {
            gpu.series.iter_mut().for_each(Series::begin_window);
            (gpu.lanes.load.window, gpu.lanes.infer.window) = Default::default();
        }
    }

    /// What has been found since this was last called.
    pub fn new_findings(&mut self, now: Time) -> Vec<Finding> {
        if !std::mem::take(&mut self.records.has_news) {
            return Vec::new();
        }
        let mut findings = self.examine(Stage::Interval, now, None).findings;
        findings.retain(|found| {
            self.reported.insert((found.kind, found.worker.clone(), found.gpu, found.cause()))
        });
        findings
    }
}
