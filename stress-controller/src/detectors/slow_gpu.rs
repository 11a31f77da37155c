//! `slow-gpu` by device time: over the profile, or over that of the best like GPUs.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;
use serde::{Deserialize, Serialize};

use super::{
    checker::{Checker, Conclusion, slot},
    peers::{Spell, Sustained, lowest},
    records::{GpuRecord, Records, Stage},
    series::{Excess, Key, Moments, Series},
    share::Card,
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    types::counting,
};

type Peers = BTreeMap<(usize, Key), f64>;

#[derive(Default)]
pub(super) struct SlowGpu {
    /// By series.
    spells: Vec<Sustained<Slowness>>,
    over_the_run: Peers,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Slowness {
    excess: Excess,
    is_against_peers: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSeries {
    pub model: u32,
    is_infer: bool,
    batch: u32,
    profiled_ns: u64,
    /// The count, the mean and its variance, if there are enough.
    times: Option<(u64, f64, f64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spell: Option<Spell<Slowness>>,
}

/// Each at its slowest plausible, so that a lucky mean sets no standard.
fn best_peers(gpus: &[GpuRecord], times: impl Fn(&Series) -> Option<Moments> + Copy) -> Peers {
    lowest(gpus.iter().flat_map(|gpu| {
        gpu.series.iter().filter_map(move |series| {
            let times = times(series)?;
            Some(((gpu.make, series.key), times.mean()? + times.margin()))
        })
    }))
}

/// A mean against the lower of its profile and its peers'.
fn compare(series: &Series, make: usize, times: Moments, peers: &Peers) -> Option<Slowness> {
    let profile = (series.profiled_ns != 0).then_some((series.profiled_ns as f64, false));
    let peers = peers.get(&(make, series.key)).map(|&ns| (ns, true));
    let (reference_ns, is_against_peers) =
        profile.into_iter().chain(peers).min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(Slowness { excess: Excess { ns: times.mean()?, reference_ns }, is_against_peers })
}

impl Checker for SlowGpu {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn window_closed(&mut self, run: &mut Records) {
        let (peers, limit) =
            (best_peers(&run.gpus, Series::window), 1.0 + run.settings.thresholds.slow);
        for gpu in &run.gpus {
            for series in &gpu.series {
                let Some(window) = series.window() else { continue };
                let compared = compare(series, gpu.make, window, &peers);
                let slow = compared.map(|slow| (slow.excess.ratio(), slow));
                let spell = slot(&mut self.spells, series.index);
                run.has_news |= spell.add(slow.filter(|&(ratio, _)| ratio > limit), run.now);
            }
        }
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        self.over_the_run = best_peers(&run.gpus, |series| Some(series.whole_run()));
        let has_peer = |gpu: &GpuRecord| {
            gpu.series.iter().any(|series| self.over_the_run.contains_key(&(gpu.make, series.key)))
        };
        let has_profile =
            |gpu: &&GpuRecord| gpu.series.iter().any(|series| series.profiled_ns != 0);
        let lone = run.gpus.iter().filter(has_profile).filter(|gpu| !has_peer(gpu)).count();
        if let (Some(summary), 1..) = (summary, lone) {
            summary.notes.push(format!(
                "{} had no like GPU at work beside it, and so is held only to its own profile: a card that was already slow when it was profiled would pass",
                counting(lone as u64, "GPU")
            ));
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if !run.capabilities.has_lanes {
            return Conclusion::NotApplicable;
        }
        let (threshold, mut findings) = (run.settings.thresholds.slow, Vec::new());
        let mut lack = Some("it gave too few device times: raise --duration");
        for series in &gpu.series {
            let times = series.whole_run();
            let overall = compare(series, gpu.make, times, &self.over_the_run);
            if series.key.kind == run.main_lane() && times.mean().is_some() {
                lack = lack.and(match overall {
                    None => Some("it has neither a profile nor a like GPU to be held to"),
                    Some(slow) if times.margin() > threshold * slow.excess.ns => {
                        Some("its times vary too much for so few: raise --duration")
                    }
                    Some(_) => None,
                });
            }
            let overall = overall.filter(|Slowness { excess, .. }| {
                run.stage > Stage::Interval
                    && excess.ratio() > 1.0 + threshold
                    && excess.ns - times.margin() > excess.reference_ns
            });
            let spell = self.spells.get(series.index).copied().unwrap_or_default();
            findings.extend(spell.worst().or(overall).map(|slow| {
                let (against, reference) = match slow.is_against_peers {
                    true => ("against {} on like GPUs", "peers"),
                    false => ("against {} in its profile", "profile"),
                };
                let finding = series.finding(Kind::SlowGpu, slow.excess, against, gpu, run);
                spell.date(finding.text("reference", reference))
            }));
        }
        Conclusion::of(findings, lack.is_none(), lack.unwrap_or_default())
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        let save = |series: &Series| {
            let times = series.whole_run();
            SavedSeries {
                model: series.key.entry,
                is_infer: series.key.kind == ActionKind::Infer,
                batch: series.key.batch,
                profiled_ns: series.profiled_ns,
                times: times.mean().map(|mean| (times.count, mean, times.variance_of_mean())),
                spell: self.spells.get(series.index).and_then(Sustained::save),
            }
        };
        card.series = gpu.series.iter().map(save).collect();
    }

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {
        for saved in &card.series {
            let kind = if saved.is_infer { ActionKind::Infer } else { ActionKind::LoadWeights };
            let key = Key { entry: saved.model, kind, batch: saved.batch };
            let mut series = Series::new(self.spells.len(), key);
            series.profiled_ns = saved.profiled_ns;
            if let Some((count, mean, variance)) = saved.times {
                series.open.alone = Moments::with(count, mean, variance);
            }
            gpu.series.push(series);
            self.spells.push(Sustained::restored(saved.spell));
        }
    }
}
