//! Warms a network up and times it, through the same lanes that will run it.

use std::{
    thread,
    time::{Duration, Instant},
};

use crossbeam_channel::Sender;

use super::{
    BATCH_SIZES, ResNet,
    network::{INPUT_BYTES, OUTPUT_BYTES},
};
use crate::{
    loads::Move,
    messages::{Direction, Fault, Inferred, Interval, Profile, Run},
    workload::Workload,
};

/// Long enough for an idle card to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(60);
const SAMPLING: Duration = Duration::from_millis(100);
/// Jobs in a lane at once, as in a run. A lone Infer would also be timed waiting for its launch.
const AHEAD: usize = 2;

/// Where a job sends its device time.
type Reply = Sender<Result<u64, Fault>>;

pub fn measure(model: &'static ResNet, max_batch: u32) -> Result<Profile, Fault> {
    let ResNet { gpu, weights, .. } = *model;
    let pages: Vec<_> = (gpu.card.cache_pages..).take(weights.checksums.len()).collect();
    let push_move = |direction, reply: Reply| {
        let job = Move { direction, weights, pages: pages.clone() };
        gpu.weights_lane.push(
            move |slot| gpu.loads.submit(&gpu.card, job, slot),
            move |moved| drop(reply.send(moved.map(|moved: Interval| moved.duration))),
        );
    };
    let push_infer = |padded_batch, reply: Reply| {
        let run = Run { pages: pages.clone(), padded_batch, ..Run::default() };
        gpu.execution_lane.push(
            move |slot| model.submit(run, slot),
            move |done| drop(reply.send(done.map(|done: Inferred| done.exec.duration))),
        );
    };

    let load_ns = typical_ns(|reply| push_move(Direction::Load, reply))?;
    let time_infers = || {
        let sizes = BATCH_SIZES.into_iter().filter(|&size| size <= max_batch.max(1));
        let timed = sizes.map(|size| Ok((size, typical_ns(|reply| push_infer(size, reply))?)));
        timed.collect::<Result<_, Fault>>()
    };
    let exec_ns = if gpu.settings.checksums {
        // Checksums share the card with Infers, so a promise made without them would make a sound
        // card look slow. Nobody reads these Infers' outputs, so their own pages can be churned.
        thread::scope(|scope| {
            let timing = scope.spawn(time_infers);
            let direction = |sent| [Direction::Evict, Direction::Load][sent % 2];
            let churn = |sent, reply| push_move(direction(sent), reply);
            let churned = keep_busy(|_| !timing.is_finished(), churn);
            churned.and(timing.join().expect("a panic ends the process"))
        })?
    } else {
        time_infers()?
    };
    Ok(Profile {
        input_bytes: INPUT_BYTES.into(),
        output_bytes: OUTPUT_BYTES.into(),
        weights_bytes: weights.bytes(),
        load_ns,
        exec_ns,
    })
}

fn typical_ns(push: impl Fn(Reply)) -> Result<u64, Fault> {
    let began = Instant::now();
    let wants_more = |sent| sent < AHEAD || began.elapsed() < WARM_UP + SAMPLING;
    let mut times_ns = keep_busy(wants_more, |_, reply| push(reply))?;
    let warming = times_ns.len() as f64 * WARM_UP.div_duration_f64(WARM_UP + SAMPLING);
    let times_ns = &mut times_ns[warming.ceil() as usize..];
    Ok(*times_ns.select_nth_unstable((times_ns.len() - 1) / 2).1)
}

/// Runs jobs for as long as `wants_more`, and gives their times. Both are told how many were sent.
fn keep_busy(
    wants_more: impl Fn(usize) -> bool,
    push: impl Fn(usize, Reply),
) -> Result<Vec<u64>, Fault> {
    let (replies, outcomes) = crossbeam_channel::bounded(AHEAD);
    let (mut sent, mut times_ns) = (0, Vec::new());
    loop {
        while sent < times_ns.len() + AHEAD && wants_more(sent) {
            push(sent, replies.clone());
            sent += 1;
        }
        if times_ns.len() == sent {
            return Ok(times_ns);
        }
        times_ns.push(outcomes.recv().expect("a sender is held here")?);
    }
}
