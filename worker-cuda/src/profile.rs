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
/// Jobs in a lane at once, as in a run. A lone Infer would also be timed waiting for its launch.
const AHEAD: usize = 2;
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
    let moving = |direction| Move { direction, model: model.clone(), pages: pages.clone() };
    let load_ns = typical_ns(&gpu.card, &gpu.loads, || moving(Direction::Load))?;
    let time_infers = || {
        let exec_ns = batches.iter().map(|&padded_batch| {
            let network = model.network;
            let run = || Run { network, pages: pages.clone(), padded_batch, input: Bytes::new() };
            typical_ns(&gpu.card, &gpu.infers, run)
        });
        exec_ns.collect::<Result<_, _>>().map(|exec_ns| Times { load_ns, exec_ns })
    };
    if !gpu.has_checksums {
        return time_infers();
    }

    // Checksums share the card with Infers, so a promise made without them would make a sound card
    // look slow. Nobody reads these Infers' outputs, so their own pages can be churned.
    thread::scope(|scope| {
        let timing = scope.spawn(time_infers);
        let mut churn = [Direction::Evict, Direction::Load].map(moving).into_iter().cycle();
        let next = |_| (!timing.is_finished()).then(|| churn.next()).flatten();
        let churned = keep_busy(&gpu.card, &gpu.loads, next);
        churned.and(timing.join().expect("a panic ends the process"))
    })
}

fn typical_ns<W: Work>(
    card: &Card,
    lane: &Queue<W>,
    job: impl Fn() -> W::Job,
) -> Result<u64, Failure> {
    let began = Instant::now();
    let next = |sent| (sent < AHEAD || began.elapsed() < WARM_UP + SAMPLING).then(&job);
    let mut times_ns = keep_busy(card, lane, next)?;
    let warming = times_ns.len() as f64 * WARM_UP.div_duration_f64(WARM_UP + SAMPLING);
    Ok(median(times_ns.split_off(warming.ceil() as usize)))
}

/// Runs jobs until `next`, which is told how many have been sent, has none. Gives their times.
fn keep_busy<W: Work>(
    card: &Card,
    lane: &Queue<W>,
    mut next: impl FnMut(usize) -> Option<W::Job>,
) -> Result<Vec<u64>, Failure> {
    let (replies, outcomes) = crossbeam_channel::bounded(AHEAD);
    let (mut sent, mut times_ns) = (0, Vec::new());
    loop {
        while sent < times_ns.len() + AHEAD
            && let Some(job) = next(sent)
        {
            let reply = replies.clone();
            lane.push(job, move |outcome| drop(reply.send(outcome)));
            sent += 1;
        }
        if times_ns.len() == sent {
            return Ok(times_ns);
        }
        let hung = |_| card.fault(&format!("a profiling run took over {PATIENCE:?}"));
        let (Done::Weights(timing) | Done::Inferred { exec: timing, .. }) =
            outcomes.recv_timeout(PATIENCE).map_err(hung)??
        else {
            unreachable!("a lane registers nothing")
        };
        times_ns.push(timing.duration);
    }
}

/// The lower one of an even number: of two cards, the faster.
fn median(mut values: Vec<u64>) -> u64 {
    values.sort_unstable();
    values[(values.len() - 1) / 2]
}
