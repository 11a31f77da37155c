//! Holds each window's device times to the profile and to the best like GPUs', for `slow-gpu`.

use gpu_health::{Kind, evidence::Slowness, peers::lowest};

use crate::detectors::{
    checker::{Checker, slot},
    records::Records,
    streak::Streak,
};

/// By series.
#[derive(Default)]
pub(super) struct DeviceTime(Vec<Streak>);

impl Checker for DeviceTime {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn window_closed(&mut self, run: &mut Records) {
        // Each at its slowest plausible, so that a lucky mean sets no standard.
        let peers = lowest(run.gpus.iter().flat_map(|gpu| {
            let means = gpu.series.iter().filter_map(|it| Some((it.task, it.window()?.summary()?)));
            means.map(|(task, mean)| ((gpu.like_group, task), mean.ns + mean.margin()))
        }));
        let limit = 1.0 + run.standard.slow_threshold;
        for (gpu, card) in run.gpus.iter().zip(&mut run.fleet.cards) {
            for (series, evidence) in gpu.series.iter().zip(&mut card.device_times) {
                let Some(mean) = series.window().and_then(|it| it.summary()) else { continue };
                let peers_ns = peers.get(&(gpu.like_group, series.task)).copied();
                let compared = Slowness::of(mean, evidence.profiled_ns, peers_ns);
                let slow = compared.map(|it| (it.excess.ratio(), it)).filter(|it| it.0 > limit);
                run.has_changed |=
                    slot(&mut self.0, series.index).add(slow, run.now, &mut evidence.episode);
            }
        }
    }
}
