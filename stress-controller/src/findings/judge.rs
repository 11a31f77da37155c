//! Hands what the engine sees to each detector.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use clockwork_proto::ActionKind;

use super::{
    Cause, Finding, Kind, Place, Thresholds, bottleneck::Bottleneck, clocks::ClockWatch,
    incidents::Incidents, series::Series, verifier::Verifier,
};
use crate::{GpuId, Time, builder::Settings, stats::Sample};

/// The detectors look at the run in steps of this length, whatever the reporting interval.
pub(crate) const WINDOW: Duration = Duration::from_millis(500);
/// Trouble that lasts this many windows in a row is a finding, however long the run.
pub(super) const SUSTAINED_WINDOWS: u32 = 4;

/// What is known of one GPU.
pub(super) struct Watch {
    pub place: Place,
    /// Like GPUs have the same `name` fact, and so the same number here.
    pub make: usize,
    pub series: Vec<Series>,
    pub clock: ClockWatch,
    /// Loads and Infers from the end of the warm-up on.
    pub successes: u64,
    pub failures: u64,
    pub first_ecc_count: Option<u64>,
}

/// A finding's kind, worker, GPU and cause.
type Identity = (Kind, Option<String>, Option<u32>, Option<String>);

pub(crate) struct Judge {
    pub(super) thresholds: Thresholds,
    pub(super) gpus: Vec<Watch>,
    makes: BTreeMap<Option<String>, usize>,
    pub(super) incidents: Incidents,
    pub bottleneck: Bottleneck,
    pub verifier: Option<Verifier>,
    #[cfg(feature = "http")]
    pub servers: super::servers::ServerWatches,
    /// Something was found since the last interval.
    pub has_news: bool,
    reported: BTreeSet<Identity>,
}

impl Judge {
    pub fn new(settings: &Settings) -> Self {
        Self {
            thresholds: settings.thresholds.clone(),
            gpus: Vec::new(),
            makes: BTreeMap::new(),
            incidents: Incidents::default(),
            bottleneck: Bottleneck::default(),
            verifier: settings
                .verify
                .clone()
                .map(|verify| Verifier::new(verify, settings.is_for_servers)),
            #[cfg(feature = "http")]
            servers: Default::default(),
            has_news: false,
            reported: BTreeSet::new(),
        }
    }

    pub fn add_gpu(&mut self, place: Place) {
        let clock = ClockWatch::default();
        self.gpus.push(Watch {
            place,
            make: 0,
            series: Vec::new(),
            clock,
            successes: 0,
            failures: 0,
            first_ecc_count: None,
        });
        self.verifier.iter_mut().for_each(Verifier::add_gpu);
    }

    /// `sample` says what happened, and is called only the first time.
    pub fn incident(
        &mut self,
        place: Place,
        cause: Cause,
        now: Time,
        sample: impl FnOnce() -> String,
    ) {
        self.has_news |= self.incidents.record(place, cause, now, sample);
    }

    pub fn cache_shrank(&mut self, place: Place, held: u32, total: u32, now: Time) {
        self.has_news |= self.incidents.record_shrink(place, held, total, now);
    }

    /// `listed` is sorted. Each GPU that is `known` from earlier should be in it, and `expected` in all.
    pub fn gpus_listed(
        &mut self,
        worker: u32,
        listed: &[u32],
        known: impl Iterator<Item = u32>,
        expected: Option<u32>,
        now: Time,
    ) {
        let is_missing = |number: &u32| listed.binary_search(number).is_err();
        let lacking =
            expected.map_or(0, |expected| (expected as usize).saturating_sub(listed.len()));
        for number in known.filter(is_missing) {
            let sample = || "the worker listed this GPU earlier, and no longer does".into();
            self.incident(Place { worker, gpu: Some(number) }, Cause::MissingGpu, now, sample);
        }
        for number in (0..).filter(is_missing).take(lacking.min(4096)) {
            let sample = || {
                format!(
                    "the worker lists {} of the {} GPUs expected",
                    listed.len(),
                    listed.len() + lacking
                )
            };
            self.incident(Place { worker, gpu: Some(number) }, Cause::MissingGpu, now, sample);
        }
    }

    pub fn facts_read(
        &mut self,
        gpu: GpuId,
        place: Place,
        facts: &BTreeMap<String, String>,
        now: Time,
    ) {
        let (watch, next_make) = (&mut self.gpus[gpu.index()], self.makes.len());
        watch.make = *self.makes.entry(facts.get("name").cloned()).or_insert(next_make);
        if let Some(reasons) =
            facts.get("throttle_reasons").filter(|reasons| !matches!(reasons.as_str(), "" | "none"))
        {
            watch.clock.reasons = Some(reasons.clone());
        }
        if let Some(count) =
            facts.get("ecc_uncorrected").and_then(|count| count.trim().parse().ok())
        {
            // The counter starts again when the driver does.
            let first = watch.first_ecc_count.map_or(count, |first| first.min(count));
            watch.first_ecc_count = Some(first);
            if count > first {
                self.incident(place, Cause::Ecc, now, || {
                    format!("its count of uncorrected ECC errors rose from {first} to {count}")
                });
            }
        }
    }

    #[inline]
    pub fn progress(&mut self, gpu: GpuId, kind: ActionKind, succeeded: bool) {
        if kind != ActionKind::EvictWeights {
            let watch = &mut self.gpus[gpu.index()];
            *if succeeded { &mut watch.successes } else { &mut watch.failures } += 1;
        }
    }

    pub fn warm_up(&mut self, sample: &Sample, is_second_half: bool) {
        if let (ActionKind::Infer, Some(device_ns)) = (sample.kind, sample.measured.device_ns) {
            Series::of(&mut self.gpus[sample.gpu.index()].series, sample).warm_up(
                device_ns,
                sample.beside_load,
                is_second_half,
            );
        }
    }

    pub fn begin_measuring(&mut self, now: Time) {
        self.bottleneck.begin(now);
        self.has_news = true;
    }

    #[inline]
    pub fn measure(&mut self, sample: &Sample) {
        if sample.kind == ActionKind::EvictWeights {
            return;
        }
        let watch = &mut self.gpus[sample.gpu.index()];
        watch.successes += 1;
        watch.clock.add(sample.measured.clock_mhz);
        if let Some(device_ns) = sample.measured.device_ns {
            Series::of(&mut watch.series, sample).add(device_ns, sample.beside_load);
        }
        self.bottleneck.add(sample);
    }

    pub fn woke_late(&mut self, by: Duration, now: Time) {
        self.has_news |= self.bottleneck.woke_late(by, now);
    }

    pub fn close_window(&mut self, now: Time) {
        #[cfg(feature = "http")]
        self.servers.close_window();
        self.has_news |= super::timings::close_window(&mut self.gpus, &self.thresholds, now);
        self.has_news |= super::clocks::close_window(&mut self.gpus, self.thresholds.throttle, now);
        self.has_news |= self.bottleneck.close_window(self.gpus.len(), self.thresholds.idle, now);
    }

    pub fn keep_unreported(&mut self, mut findings: Vec<Finding>) -> Vec<Finding> {
        findings.retain(|finding| {
            self.reported.insert((
                finding.kind,
                finding.worker.clone(),
                finding.gpu,
                finding.cause(),
            ))
        });
        findings
    }
}

/// The middle value of each group that has at least two; of two middles, the healthier.
pub(super) fn medians<K: Ord>(
    values: impl Iterator<Item = (K, f64)>,
    higher_is_healthier: bool,
) -> BTreeMap<K, f64> {
    let mut groups = BTreeMap::<K, Vec<f64>>::new();
    for (key, value) in values {
        groups.entry(key).or_default().push(value);
    }
    let median = |(key, mut values): (K, Vec<f64>)| {
        let middle = (values.len() - usize::from(!higher_is_healthier)) / 2;
        (values.len() >= 2).then(|| (key, *values.select_nth_unstable_by(middle, f64::total_cmp).1))
    };
    groups.into_iter().filter_map(median).collect()
}
