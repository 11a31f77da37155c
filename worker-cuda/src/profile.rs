//! Warms a model up and times it, through the same lanes that will run it.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use worker_core::{Done, Failure, ModelProfile};

use crate::{
    card::Card,
    gpu::Gpu,
    infers::{BATCH_SIZES, Run},
    lane::{Queue, Work},
    loads::{Direction, Move},
    model::Model,
    network::{INPUT_BYTES, OUTPUT_BYTES},
};

/// Long enough for an idle card to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(60);
const SAMPLING: Duration = Duration::from_millis(100);
/// After this a GPU counts as hung, so that it cannot hold up the others' registration for good.
const PATIENCE: Duration = Duration::from_secs(120);

/// The protocol has one profile for a worker, so each time is the median of the GPUs'. A slow card
/// then stands out against it.
pub fn measure(gpus: &[Gpu], model: &Arc<Model>, max_batch: u32) -> Result<ModelProfile, Failure> {
    let batches: Vec<_> =
        BATCH_SIZES.into_iter().filter(|&size| size <= max_batch.max(1)).collect();
    // All at once, as in a run, since cards may share a PCIe switch.
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            gpus.iter().map(|gpu| scope.spawn(|| measure_on(gpu, model, &batches))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    });
    if results.iter().all(Result::is_err) {
        results.iter().try_for_each(|result| result.clone().map(drop))?;
    }
    let mut times = Vec::new();
    for (gpu, result) in gpus.iter().zip(results) {
        match result {
            Ok(measured) => times.push(measured),
            Err(failure) => gpu.card.report_later(failure),
        }
    }
    let exec_ns = |index: usize| median(times.iter().map(|times| times.exec_ns[index]).collect());
    Ok(ModelProfile {
        input_bytes: INPUT_BYTES.into(),
        output_bytes: OUTPUT_BYTES.into(),
        weights_bytes: model.weights.len() as u64,
        load_ns: median(times.iter().map(|times| times.load_ns).collect()),
        exec_ns: batches.iter().enumerate().map(|(index, &size)| (size, exec_ns(index))).collect(),
    })
}

#[derive(Clone)]
struct Times {
    load_ns: u64,
    exec_ns: Vec<u64>,
}

fn measure_on(gpu: &Gpu, model: &Arc<Model>, batches: &[u32]) -> Result<Times, Failure> {
    let pages: Vec<_> = (gpu.card.cache_pages..).take(model.checksums.len()).collect();
    let load = || Move { direction: Direction::Load, model: model.clone(), pages: pages.clone() };
    let load_ns = typical_ns(&gpu.card, &gpu.loads, load)?;
    let exec_ns = batches.iter().map(|&padded_batch| {
        let network = model.network;
        let run = || Run { network, pages: pages.clone(), padded_batch, input: Bytes::new() };
        typical_ns(&gpu.card, &gpu.infers, run)
    });
    Ok(Times { load_ns, exec_ns: exec_ns.collect::<Result<_, _>>()? })
}

fn typical_ns<W: Work>(
    card: &Card,
    lane: &Queue<W>,
    job: impl Fn() -> W::Job,
) -> Result<u64, Failure> {
    let repeat_for = |period| {
        let (began, mut times_ns) = (Instant::now(), Vec::new());
        while times_ns.is_empty() || began.elapsed() < period {
            let (reply, outcome) = crossbeam_channel::bounded(1);
            lane.push(job(), move |outcome| drop(reply.send(outcome)));
            let hung = |_| card.fault(&format!("a profiling run took over {PATIENCE:?}"));
            if let Done::Weights(timing) | Done::Inferred { exec: timing, .. } =
                outcome.recv_timeout(PATIENCE).map_err(hung)??
            {
                times_ns.push(timing.duration);
            }
        }
        Ok(times_ns)
    };
    repeat_for(WARM_UP)?;
    repeat_for(SAMPLING).map(median)
}

/// The lower one of an even number: of two cards, the faster.
fn median(mut values: Vec<u64>) -> u64 {
    values.sort_unstable();
    values[(values.len() - 1) / 2]
}
