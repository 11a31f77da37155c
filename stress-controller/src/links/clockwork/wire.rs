//! One Clockwork connection's frames and clock, with no I/O.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};
use clockwork_proto::{self as proto, ActionKind, ClockSync, Frame, FrameError, FrameQueue, Reply};

use super::{replies::answer_from, usual};
use crate::{
    engine::{Engine, Session},
    types::{Answer, Job, LinkFailure, MAX_OUTSTANDING, Order, Task, Time},
};

/// Infers wait outside the queue while it holds this much, so that loads need not wait behind
/// their inputs, and so that their timeouts count from when they are sent.
const HOLD_OVER_BYTES: usize = 1 << 20;
/// A worker that reads nothing but keeps talking never times out as a whole, so this ends it.
/// It is twice what the most outstanding actions take.
const MAX_UNSENT_HEADER_BYTES: usize = 200 << 20;
/// What Clockwork's own stress controller asks for.
const MAX_EXEC_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub(crate) struct Wire {
    clock: ClockSync,
    pub unsent: FrameQueue,
    held: VecDeque<(i32, Job)>,
    past: RisingPast,
    page_bytes: u64,
}

/// Clockwork's workers run actions of equal `earliest` in any order, so those that have none get
/// times that rise, and that are long past.
#[derive(Default)]
struct RisingPast(u64);

impl RisingPast {
    /// A worker adds a moving clock offset to each, which this is far more than.
    const STEP_NS: u64 = 1_000_000;
    const DAY_NS: u64 = 86_400_000_000_000;

    /// After 10¹² actions the steps shorten, so that it never comes within a day of now.
    #[inline]
    fn next(&mut self, now_ns: u64) -> u64 {
        let last_ns = if self.0 == 0 { now_ns / 16 } else { self.0 };
        let room_ns = now_ns.saturating_sub(Self::DAY_NS).saturating_sub(last_ns);
        self.0 = last_ns + (room_ns >> 32).clamp(1, Self::STEP_NS);
        self.0
    }
}

impl Wire {
    /// It may take the insides out of `order`.
    #[inline(always)]
    pub fn send(
        &mut self,
        worker: u32,
        order: &mut Order,
        engine: &mut Engine,
        now_ns: u64,
    ) -> Result<(), LinkFailure> {
        let is_backlogged = !self.held.is_empty() || self.unsent.remaining() > HOLD_OVER_BYTES;
        match &mut order.task {
            Task::Run(job) if !is_backlogged => self.run(order.id, job, engine.epoch_ns, now_ns),
            _ => self.send_unusual(worker, order, engine, now_ns),
        }
    }

    #[cold]
    fn send_unusual(
        &mut self,
        worker: u32,
        &mut Order { id: action_id, ref mut task }: &mut Order,
        engine: &mut Engine,
        now_ns: u64,
    ) -> Result<(), LinkFailure> {
        if self.unsent.owned_bytes() > MAX_UNSENT_HEADER_BYTES
            || self.held.len() > 2 * MAX_OUTSTANDING
        {
            return Err(LinkFailure::Closed("it stopped reading".into()));
        }
        let action = match task {
            Task::Run(job) if job.kind == ActionKind::Infer => {
                engine.held(worker, action_id);
                self.held
                    .push_back((action_id, Job { input: job.input.take(), ask: None, ..*job }));
                return Ok(());
            }
            Task::Run(job) => return self.run(action_id, job, engine.epoch_ns, now_ns),
            // It has no deadline, and its answer gives both ends the clock offset.
            Task::Describe { .. } => {
                proto::Action::GetWorkerState(proto::GetWorkerState { action_id })
            }
            Task::Register(model) => proto::Action::LoadModelFromDisk(proto::LoadModelFromDisk {
                action_id,
                model_id: model.first_id,
                earliest: self.past.next(now_ns),
                latest: engine.epoch_ns.saturating_add(model.latest.0),
                no_of_copies: model.copies,
                max_batch_size: model.largest_batch,
                max_exec_duration: MAX_EXEC_NS,
                model_path: std::mem::take(&mut model.path),
            }),
        };
        self.unsent.push(&action, self.clock.stamp(now_ns)).map_err(unsendable)
    }

    /// Queues those of the held Infers for which there is room. Returns whether there were any.
    #[inline]
    pub fn release(
        &mut self,
        worker: u32,
        engine: &mut Engine,
        now_ns: u64,
    ) -> Result<bool, LinkFailure> {
        let before = self.held.len();
        while let Some((id, mut job)) =
            self.held.pop_front_if(|_| self.unsent.remaining() <= HOLD_OVER_BYTES)
        {
            if engine.released(worker, id, &mut job) {
                self.run(id, &mut job, engine.epoch_ns, now_ns)?;
            }
        }
        Ok(self.held.len() < before)
    }

    #[inline(always)]
    fn run(
        &mut self,
        action_id: i32,
        job: &mut Job,
        epoch_ns: u64,
        now_ns: u64,
    ) -> Result<(), LinkFailure> {
        let unix = |time: Time| epoch_ns.saturating_add(time.0);
        let earliest = job.earliest.map_or_else(|| self.past.next(now_ns), unix);
        let Job { gpu: gpu_id, model: model_id, profiled_ns: expected_duration, .. } = *job;
        let (latest, stamp) = (unix(job.latest), self.clock.stamp(now_ns));
        // Each is pushed where it is made, so that the encoder is compiled for that one type.
        let pushed = match job.kind {
            ActionKind::Infer => {
                let infer = proto::Infer {
                    action_id,
                    model_id,
                    gpu_id,
                    earliest,
                    latest,
                    expected_duration,
                    batch_size: job.batch,
                    input_sizes: match &job.input {
                        Some(block) if job.is_compressed => vec![block.len() as u32],
                        _ => Vec::new(),
                    },
                    input: job.input.take().unwrap_or_default(),
                };
                self.unsent.push(&proto::Action::Infer(infer), stamp)
            }
            ActionKind::LoadWeights => {
                let load = proto::LoadWeights {
                    action_id,
                    model_id,
                    gpu_id,
                    earliest,
                    latest,
                    expected_duration,
                };
                self.unsent.push(&proto::Action::LoadWeights(load), stamp)
            }
            _ => {
                let evict = proto::EvictWeights { action_id, model_id, gpu_id, earliest, latest };
                self.unsent.push(&proto::Action::EvictWeights(evict), stamp)
            }
        };
        pushed.map_err(unsendable)
    }

    /// Tells the session of the results that are to come.
    #[inline(never)]
    pub fn look_ahead(worker: u32, mut received: &[u8], session: &mut Session) {
        session.look_ahead(worker, std::iter::from_fn(|| usual::skim(&mut received)));
    }

    /// Gives the session up to `most` results by its short way, and returns how many. It stops at
    /// the first that must go through [`receive`](Self::receive).
    pub fn take_usual(
        &mut self,
        worker: u32,
        received: &mut BytesMut,
        most: u32,
        session: &mut Session,
        now_ns: u64,
    ) -> u32 {
        let (mut rest, mut count, mut last_stamp) = (&received[..], 0, None);
        while count < most
            && let Some((success, stamp, length)) = usual::read(rest)
            && session.succeeded(worker, success)
        {
            (rest, count, last_stamp) = (&rest[length..], count + 1, Some(stamp));
        }
        received.advance(received.len() - rest.len());
        // Of frames that arrive together, the last was the least delayed.
        last_stamp.into_iter().for_each(|stamp| self.clock.observe(stamp, now_ns));
        count
    }

    /// The next whole result in `received`.
    pub fn receive(
        &mut self,
        received: &mut BytesMut,
        now_ns: u64,
    ) -> Result<Option<Answer>, LinkFailure> {
        let frame = Frame::<Reply>::decode(received)
            .map_err(|error| LinkFailure::BadBytes(format!("it sent a bad frame: {error}")))?;
        Ok(frame.map(|Frame { stamp, message }| {
            self.clock.observe(stamp, now_ns);
            answer_from(message, &mut self.page_bytes)
        }))
    }
}

#[cold]
fn unsendable(error: FrameError) -> LinkFailure {
    LinkFailure::Closed(format!("an action cannot be sent: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_rising_and_stay_past_however_long_and_fast_the_run() {
        let now_ns = 1_800_000_000_000_000_000;
        let limit_ns = now_ns - RisingPast::DAY_NS;
        // At the start, as the steps begin to shorten, and where they match 20 million a second.
        for (last_ns, step_ns) in
            [(0, 1_000_000), (limit_ns - (500_000 << 32), 500_000), (limit_ns - (50 << 32), 50)]
        {
            let mut past = RisingPast(last_ns);
            let times: Vec<_> = (0..100_000).map(|count| past.next(now_ns + 50 * count)).collect();
            assert!(
                times.windows(2).all(|pair| (pair[1] - pair[0]).abs_diff(step_ns) <= step_ns / 40)
            );
            assert!(times.iter().all(|&time| time < limit_ns));
        }
    }
}
