//! An engine's share of the statistics. It records each success once, and is emptied into the
//! run's [`Recorder`](super::Recorder) at every window and interval.

use clockwork_io::prefetch;
use clockwork_proto::ActionKind;

use super::{
    requests::RequestSums,
    sample::Sample,
    sketch::{FineSketch, Sketch},
    sums::{Likeness, Stretch, Sums},
    tally::{EVICT, INFER, QUANTILES, index},
};
use crate::types::{ByLane, GpuId};

/// Of Infers' device and end-to-end times on one GPU, over the run so far.
pub(super) type GpuPercentiles = [[u64; QUANTILES.len()]; 2];

#[derive(Default)]
struct GpuSums {
    lanes: ByLane<Vec<Sums>>,
    /// Infers' device and end-to-end times. These stay for the whole run.
    sketches: [Sketch; 2],
}

#[derive(Default)]
pub(super) struct ModelSums {
    /// By kind, device and end-to-end times.
    pub times: [[FineSketch; 2]; 3],
    pub evicts: Option<Sums>,
}

/// Where the time went that was not execution, over the actions that tell.
#[derive(Clone, Copy, Default)]
pub(super) struct PartSums {
    pub stamped: u64,
    pub network_ns: u64,
    pub queue_ns: u64,
    pub copied: u64,
    pub input_copy_ns: u64,
    pub output_copy_ns: u64,
}

/// All that was recorded since the last one was taken.
#[derive(Default)]
pub(crate) struct Accumulated {
    pub work: Vec<(GpuId, ActionKind, Sums)>,
    pub(super) models: Vec<(usize, Box<ModelSums>)>,
    pub(super) parts: [PartSums; 2],
    pub(super) impossible_timings: u64,
    pub requests: Option<Box<RequestSums>>,
    /// Only when a summary is to follow.
    pub percentiles: Vec<(GpuId, GpuPercentiles)>,
}

pub(crate) struct Accumulator {
    gpus: Vec<GpuSums>,
    models: Vec<Option<Box<ModelSums>>>,
    parts: [PartSums; 2],
    impossible_timings: u64,
    /// From the first request on.
    pub requests: Option<RequestSums>,
}

impl Accumulator {
    pub fn new(models: usize) -> Self {
        let (gpus, parts, impossible_timings, requests) = Default::default();
        let models = (0..models).map(|_| None).collect();
        Self { gpus, models, parts, impossible_timings, requests }
    }

    pub fn add_gpu(&mut self) {
        self.gpus.push(GpuSums::default());
    }

    #[inline]
    pub fn prefetch_record(&self, gpu: GpuId) {
        prefetch(&self.gpus[gpu.index()]);
    }

    #[inline]
    pub fn prefetch_sums(&self, gpu: GpuId) {
        let GpuSums { lanes, sketches } = &self.gpus[gpu.index()];
        lanes.load.last().into_iter().chain(lanes.infer.last()).for_each(prefetch);
        sketches.iter().filter_map(Sketch::last_count).for_each(prefetch);
    }

    #[inline(always)]
    pub fn success(&mut self, sample: &Sample, stretch: Stretch) {
        let Sample { entry, batch, profiled_ns, measured, .. } = *sample;
        let (like, kind) = (Likeness { entry, batch, profiled_ns, stretch }, index(sample.kind));
        if stretch.is_counted() {
            let model = self.models[entry as usize].get_or_insert_with(new_model);
            let [device, e2e] = &mut model.times[kind];
            e2e.record(measured.e2e_ns);
            if let Some(device_ns) = measured.device_ns {
                device.record(device_ns);
            }
            if kind == EVICT {
                model.evicts.get_or_insert_with(|| Sums::new(like)).add(sample);
            }
        }
        if kind == EVICT {
            return;
        }
        let gpu = &mut self.gpus[sample.gpu.index()];
        let lane = &mut gpu.lanes[sample.kind];
        let known = lane.iter().position(|sums| sums.like == like);
        let place = known.unwrap_or_else(|| open(lane, like));
        lane[place].add(sample);
        if !stretch.is_counted() {
            return;
        }
        if kind == INFER {
            gpu.sketches[1].record(measured.e2e_ns);
        }
        let Some(mut on_device_ns) = measured.device_ns else {
            self.impossible_timings += u64::from(measured.is_impossible);
            return;
        };
        if kind == INFER {
            gpu.sketches[0].record(on_device_ns);
        }
        let parts = &mut self.parts[kind];
        if let Some((input_ns, output_ns)) = measured.copies_ns {
            parts.copied += 1;
            parts.input_copy_ns += input_ns;
            parts.output_copy_ns += output_ns;
            on_device_ns += input_ns + output_ns;
        }
        if let Some(in_worker_ns) = measured.in_worker_ns {
            parts.stamped += 1;
            parts.network_ns += measured.e2e_ns.saturating_sub(in_worker_ns.max(on_device_ns));
            parts.queue_ns += in_worker_ns.saturating_sub(on_device_ns);
        }
    }

    pub fn take(&mut self, is_for_summary: bool) -> Accumulated {
        let mut taken = Accumulated {
            parts: std::mem::take(&mut self.parts),
            impossible_timings: std::mem::take(&mut self.impossible_timings),
            requests: self.requests.as_mut().map(|requests| Box::new(requests.take())),
            ..Default::default()
        };
        let models = self.models.iter_mut().enumerate();
        taken.models.extend(models.filter_map(|(entry, model)| Some((entry, model.take()?))));
        for (gpu, id) in self.gpus.iter_mut().zip((0..).map(GpuId)) {
            for kind in [ActionKind::LoadWeights, ActionKind::Infer] {
                taken.work.extend(gpu.lanes[kind].drain(..).map(|sums| (id, kind, sums)));
            }
            if is_for_summary {
                let of = |sketch: &Sketch| QUANTILES.map(|share| sketch.quantile(share));
                taken.percentiles.push((id, gpu.sketches.each_ref().map(of)));
            }
        }
        taken
    }
}

#[cold]
fn new_model() -> Box<ModelSums> {
    Box::default()
}

#[cold]
fn open(lane: &mut Vec<Sums>, like: Likeness) -> usize {
    // Most lanes only ever have one.
    lane.reserve_exact(1);
    lane.push(Sums::new(like));
    lane.len() - 1
}
