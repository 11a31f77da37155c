//! When a busy lane's next action may be handed to the device early, to wait there.

use super::{Worker, index, run::Step};
use crate::{Device, Lane, lane::Work};

/// The jobs in front may take this many times their profile, and the next still starts in time.
const SLOWDOWN_ALLOWED: u64 = 10;

impl<D: Device> Worker<D> {
    /// Whether the first in line would fare the same if it were checked now as at its turn.
    pub(super) fn may_start_ahead(&self, lane: Lane) -> bool {
        let state = &self.lanes[index(lane)];
        if state.running.len() >= self.device.depth(lane) {
            return false;
        }
        let Some(next) = state.queue.first() else { return false };
        let in_front = || state.running.iter().map(|running| &running.step);
        let is_independent = match next.work {
            Work::Register(_) => false,
            Work::Load { model } | Work::Evict { model } => !in_front()
                .any(|step| matches!(step, Step::Load { model: loading, .. } if *loading == model)),
            // Its weights may yet arrive before its turn.
            Work::Infer { model, .. } => self.caches[lane.gpu() as usize].resident(model).is_some(),
        };
        let wait_ns: u64 = in_front().filter_map(|step| self.profiled_ns(step)).sum();
        is_independent && next.latest_ns.saturating_sub(self.now_ns) / SLOWDOWN_ALLOWED > wait_ns
    }

    fn profiled_ns(&self, step: &Step) -> Option<u64> {
        let profile = |model| self.registry.get(model).map(|registered| &registered.profile);
        match *step {
            Step::Load { model, .. } => Some(profile(model)?.load_ns),
            Step::Infer { model, padded_batch_size, .. } => {
                profile(model)?.padded(padded_batch_size).map(|(_, time_ns)| time_ns)
            }
            Step::Register(_) | Step::Evict => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::VecDeque,
        task::{Context, Poll, Waker},
    };

    use bytes::Bytes;
    use clockwork_proto::{
        Action, EvictWeights, Fact, Infer, LoadModelFromDisk, LoadWeights, Reply, Status, Timing,
    };

    use crate::{
        ConnectionId, Device, Done, Finished, Job, Lane, ModelProfile, Output, Service, Worker,
    };

    const JOB_NS: u64 = 1_000;
    const WEIGHTS: Lane = Lane::Weights(0);
    const EXECUTION: Lane = Lane::Execution(0);

    /// Holds two jobs a lane, and finishes one when the test says so.
    #[derive(Default)]
    struct TwoDeep {
        held: Vec<(Lane, Done<()>)>,
        finished: VecDeque<(Lane, Finished<()>)>,
    }

    impl Device for TwoDeep {
        type Model = ();

        fn cache_pages(&self) -> Vec<u32> {
            vec![8]
        }

        fn facts(&mut self, _: u32, _: u64) -> Vec<Fact> {
            Vec::new()
        }

        fn depth(&self, _: Lane) -> usize {
            2
        }

        fn start(&mut self, lane: Lane, _: u64, job: Job<'_, ()>) -> Option<Finished<()>> {
            let timing = Timing::default();
            let done = match job {
                Job::Register { .. } => Done::Registered(
                    (),
                    ModelProfile {
                        input_bytes: 4,
                        output_bytes: 4,
                        weights_bytes: 4,
                        load_ns: JOB_NS,
                        exec_ns: vec![(1, JOB_NS)],
                    },
                ),
                Job::Load { .. } | Job::Evict { .. } => Done::Weights(timing),
                Job::Infer { .. } => Done::Inferred {
                    copy_input: timing,
                    exec: timing,
                    copy_output: timing,
                    clock_mhz: (1, 1),
                    output: Bytes::new(),
                },
            };
            self.held.push((lane, done));
            None
        }

        fn poll_finished(&mut self, _: &mut Context<'_>) -> Poll<(Lane, Finished<()>)> {
            self.finished.pop_front().map_or(Poll::Pending, Poll::Ready)
        }
    }

    struct Bench {
        worker: Worker<TwoDeep>,
        now_ns: u64,
    }

    impl Bench {
        /// Three models, of which model 0 is resident.
        fn new() -> Self {
            let mut bench = Self { worker: Worker::new(TwoDeep::default()), now_ns: 1 };
            bench.send(Action::LoadModelFromDisk(LoadModelFromDisk {
                no_of_copies: 3,
                ..Default::default()
            }));
            bench.finish(Lane::Registry);
            bench.send(load(0, 0));
            bench.finish(WEIGHTS);
            bench
        }

        fn send(&mut self, action: Action) {
            self.worker.receive(ConnectionId(1), action, self.now_ns);
        }

        fn held(&self) -> usize {
            self.worker.device().held.len()
        }

        /// Ends the lane's oldest job, and returns each result's id and any error's status.
        fn finish(&mut self, lane: Lane) -> Vec<(i32, Option<Status>)> {
            self.now_ns += JOB_NS;
            let device = self.worker.device_mut();
            let oldest = device.held.iter().position(|held| held.0 == lane).unwrap();
            let outcome = Ok(device.held.remove(oldest).1);
            device.finished.push_back((lane, Finished { at_ns: self.now_ns, outcome }));
            self.worker.poll_device(&mut Context::from_waker(Waker::noop()));
            self.worker.advance(self.now_ns);
            let results = std::iter::from_fn(|| match self.worker.next_output()?.1 {
                Output::Reply(Reply::Error(error)) => Some((error.action_id, Some(error.status))),
                Output::Reply(reply) => Some((reply.id(), None)),
                _ => None,
            });
            results.collect()
        }
    }

    fn load(action_id: i32, model_id: i32) -> Action {
        Action::LoadWeights(LoadWeights { action_id, model_id, ..Default::default() })
    }

    fn infer(action_id: i32, model_id: i32, latest: u64) -> Action {
        Action::Infer(Infer { action_id, model_id, latest, ..Default::default() })
    }

    #[test]
    fn the_device_is_kept_as_full_as_its_depth() {
        let mut bench = Bench::new();
        (1..=3).for_each(|id| bench.send(infer(id, 0, u64::MAX)));
        for (id, held) in [(1, 2), (2, 2), (3, 1)] {
            assert_eq!(bench.held(), held);
            assert_eq!(bench.finish(EXECUTION), [(id, None)]);
        }
    }

    #[test]
    fn a_close_deadline_is_judged_at_the_actions_turn() {
        let mut bench = Bench::new();
        bench.send(infer(1, 0, u64::MAX));
        bench.send(infer(2, 0, bench.now_ns + JOB_NS / 2));
        assert_eq!(bench.finish(EXECUTION), [(1, None), (2, Some(Status::EXEC_TOO_LATE))]);
    }

    #[test]
    fn an_evict_waits_for_the_load_of_its_model() {
        let mut bench = Bench::new();
        bench.send(load(1, 1));
        bench.send(Action::EvictWeights(EvictWeights {
            action_id: 2,
            model_id: 1,
            ..Default::default()
        }));
        assert_eq!(bench.finish(WEIGHTS), [(1, None)]);
        assert_eq!(bench.finish(WEIGHTS), [(2, None)]);
    }

    #[test]
    fn an_infer_finds_weights_that_arrive_before_its_turn() {
        let mut bench = Bench::new();
        bench.send(infer(1, 0, u64::MAX));
        bench.send(load(2, 1));
        bench.send(infer(3, 1, u64::MAX));
        assert_eq!(bench.finish(WEIGHTS), [(2, None)]);
        assert_eq!(bench.finish(EXECUTION), [(1, None)]);
        assert_eq!(bench.finish(EXECUTION), [(3, None)]);
    }
}
