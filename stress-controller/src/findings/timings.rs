//! Findings about device time: `slow-gpu`, `drift` and `interference`.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;

use super::{
    Finding, Kind, Names, Thresholds,
    judge::{SUSTAINED_WINDOWS, WINDOW, Watch, medians},
    series::{Excess, Key, Series, SlowSpell},
};
use crate::{Time, print::Nanos};

type Peers = BTreeMap<(usize, Key), f64>;

fn peers(gpus: &[Watch], mean: impl Fn(&Series) -> Option<f64> + Copy) -> Peers {
    let means = gpus.iter().flat_map(|gpu| {
        gpu.series.iter().filter_map(move |series| Some(((gpu.make, series.key), mean(series)?)))
    });
    medians(means, false)
}

/// A mean against the lower of its profile and its peers' median, and whether that is the median.
fn compare(series: &Series, make: usize, ns: f64, peers: &Peers) -> Option<(Excess, bool)> {
    let profile = (series.profiled_ns != 0).then_some((series.profiled_ns as f64, false));
    let median = peers.get(&(make, series.key)).map(|&median| (median, true));
    let (reference_ns, is_against_peers) =
        profile.into_iter().chain(median).min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((Excess { ns, reference_ns }, is_against_peers))
}

/// Returns whether anything new was found.
pub(super) fn close_window(gpus: &mut [Watch], thresholds: &Thresholds, now: Time) -> bool {
    let mut is_news = false;
    let mut closed = Vec::new();
    for (gpu, watch) in gpus.iter_mut().enumerate() {
        for (index, series) in watch.series.iter_mut().enumerate() {
            let had_drift = series.drift.is_some();
            closed.extend(series.close_window(thresholds.drift).then_some((gpu, index)));
            is_news |= series.drift.is_some() != had_drift;
        }
    }
    let peers = peers(gpus, |series| series.latest_mean);
    for (gpu, index) in closed {
        let (make, series) = (gpus[gpu].make, &mut gpus[gpu].series[index]);
        let compared = series.latest_mean.and_then(|ns| compare(series, make, ns, &peers));
        let Some((excess, is_against_peers)) =
            compared.filter(|(excess, _)| excess.ratio() > 1.0 + thresholds.slow)
        else {
            series.streak = None;
            continue;
        };
        let (windows, since) = series.streak.get_or_insert((0, now - WINDOW));
        *windows += 1;
        if *windows >= SUSTAINED_WINDOWS {
            is_news |= series.slow.is_none();
            let from = series.slow.and_then(|spell| spell.period).map_or(*since, |(from, _)| from);
            let worst = series.slow.filter(|spell| spell.excess.ratio() > excess.ratio());
            series.slow = Some(SlowSpell {
                period: Some((from, now)),
                ..worst.unwrap_or(SlowSpell { excess, is_against_peers, period: None })
            });
        }
    }
    is_news
}

/// What the timing detectors found, and which of them had enough to go on.
#[derive(Default)]
pub(super) struct Timings {
    pub findings: Vec<Finding>,
    pub tested: Vec<Kind>,
    /// Kinds that were seen, but are left out because another finding explains them.
    pub explained: Vec<Kind>,
}

/// With `whole_run`, a GPU whose mean over the run is slow counts too, however it came about.
pub(super) fn conclude(
    gpus: &[Watch],
    thresholds: &Thresholds,
    names: &Names<'_>,
    whole_run: bool,
) -> Timings {
    let mut timings = Timings::default();
    let run_peers = peers(gpus, |series| series.whole_run().mean());
    for watch in gpus {
        // For each kind, the worst finding and its ratio.
        let mut worst = BTreeMap::<Kind, (f64, Finding)>::new();
        for series in &watch.series {
            let overall = series
                .whole_run()
                .mean()
                .and_then(|ns| compare(series, watch.make, ns, &run_peers));
            let interference = series.interference();
            for (kind, is_tested) in [
                (Kind::SlowGpu, overall.is_some()),
                (Kind::Drift, series.is_long_enough_for_drift()),
                (Kind::Interference, interference.is_some()),
            ] {
                if is_tested && !timings.tested.contains(&kind) {
                    timings.tested.push(kind);
                }
            }
            let overall =
                overall.filter(|(excess, _)| whole_run && excess.ratio() > 1.0 + thresholds.slow);
            let slow = series.slow.or(overall.map(|(excess, is_against_peers)| SlowSpell {
                excess,
                is_against_peers,
                period: None,
            }));
            let interference =
                interference.filter(|excess| excess.ratio() > 1.0 + thresholds.interference);

            // A cause hides its symptoms, unless that would turn a failure into a warning.
            let explains = |cause, holds: bool, symptom| {
                holds && names.settings.severity(cause) >= names.settings.severity(symptom)
            };
            let is_throttled = series.key.kind == ActionKind::Infer && watch.clock.is_throttled();
            let mut report = |kind, excess: Excess, is_explained, finding: &dyn Fn() -> Finding| {
                if is_explained {
                    timings.explained.push(kind);
                } else if worst.get(&kind).is_none_or(|(ratio, _)| excess.ratio() > *ratio) {
                    worst.insert(kind, (excess.ratio(), finding()));
                }
            };
            let describe = |kind, excess, against: &str| {
                describe(names, watch, series.key, kind, excess, against)
            };
            if let Some(excess) = interference {
                report(Kind::Interference, excess, false, &|| {
                    describe(Kind::Interference, excess, "beside a load, against {} alone")
                });
            }
            if let Some(excess) = series.drift {
                let is_explained = explains(Kind::Throttled, is_throttled, Kind::Drift);
                report(Kind::Drift, excess, is_explained, &|| {
                    describe(Kind::Drift, excess, "after rising steadily from {}")
                });
            }
            if let Some(spell) = slow {
                let is_interference = interference.is_some_and(|excess| {
                    spell.excess.ratio() / excess.ratio() <= 1.0 + thresholds.slow
                });
                let causes = [
                    (Kind::Throttled, is_throttled),
                    (Kind::Drift, series.drift.is_some()),
                    (Kind::Interference, is_interference),
                ];
                let is_explained =
                    causes.into_iter().any(|(cause, holds)| explains(cause, holds, Kind::SlowGpu));
                report(Kind::SlowGpu, spell.excess, is_explained, &|| {
                    let (against, reference) = if spell.is_against_peers {
                        ("against {} on like GPUs", "peers")
                    } else {
                        ("against {} in its profile", "profile")
                    };
                    let mut finding =
                        describe(Kind::SlowGpu, spell.excess, against).text("reference", reference);
                    if let Some((from, until)) = spell.period {
                        finding.message += &format!(
                            ", between {} and {} into the run",
                            Nanos(from.0 as f64),
                            Nanos(until.0 as f64)
                        );
                        finding = finding.count("first_at_ns", from.0).count("last_at_ns", until.0);
                    }
                    finding
                });
            }
        }
        timings.findings.extend(worst.into_values().map(|(_, finding)| finding));
    }
    timings
}

/// `against` has a `{}` for the reference time.
fn describe(
    names: &Names<'_>,
    watch: &Watch,
    key: Key,
    kind: Kind,
    excess: Excess,
    against: &str,
) -> Finding {
    let is_infer = key.kind == ActionKind::Infer;
    let work = if is_infer { format!("Infers of batch {}", key.batch) } else { "loads".into() };
    let against = against.replace("{}", &Nanos(excess.reference_ns).to_string());
    let message = format!(
        "{work} took {} {against} (+{:.0}%)",
        Nanos(excess.ns),
        100.0 * (excess.ratio() - 1.0)
    );
    let finding = names
        .finding(kind, Some(watch.place), message)
        .model(&names.settings.models[key.entry as usize].path)
        .text("action", if is_infer { "infer" } else { "load" })
        .count("measured_ns", excess.ns as i64)
        .count("reference_ns", excess.reference_ns as i64)
        .number("ratio", excess.ratio());
    if is_infer { finding.count("batch", key.batch) } else { finding }
}
