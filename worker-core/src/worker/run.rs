//! What happens when an action reaches the head of its lane, and when its job ends.

use clockwork_proto::{
    ActionKind, InferResult, LoadModelFromDisk, LoadModelResult, Reply, Status, Timing,
    WeightsResult,
};

use super::{Worker, index};
use crate::{
    Device, Done, Failure, Finished, Job, Lane,
    lane::{Queued, Ticket, Work},
};

pub(super) struct Running {
    ticket: Ticket,
    began_ns: u64,
    pub step: Step,
}

/// What is left to do once the device has finished.
pub(super) enum Step {
    Register(Box<LoadModelFromDisk>),
    Load { model: i32, version: u64 },
    Evict,
    Infer { model: i32, version: u64, padded_batch_size: u32 },
}

/// What is left to do, and the outcome if the device knows it already.
type Started<M> = (Step, Option<Finished<M>>);

impl<D: Device> Worker<D> {
    pub(super) fn start(&mut self, lane: Lane, action: Queued) {
        let ticket = action.ticket;
        match self.start_job(lane, action) {
            Ok((step, finished)) => {
                let state = &mut self.lanes[index(lane)];
                state.running.push_back(Running { ticket, began_ns: self.now_ns, step });
                if let Some(finished) = finished {
                    state.finished.push_back(finished);
                }
            }
            Err(failure) => self.answer(ticket, Err(failure)),
        }
    }

    fn start_job(&mut self, lane: Lane, action: Queued) -> Result<Started<D::Model>, Failure> {
        let (now_ns, gpu) = (self.now_ns, lane.gpu());
        if now_ns > action.latest_ns {
            let status = match action.ticket.kind {
                ActionKind::LoadWeights => Status::LOAD_TOO_LATE,
                ActionKind::EvictWeights => Status::EVICT_TOO_LATE,
                ActionKind::Infer => Status::EXEC_TOO_LATE,
                _ => Status::REGISTER_TOO_LATE,
            };
            return Err(Failure::new(status, "the action could not start by `latest`"));
        }
        let not_resident = |status, model| {
            Failure::new(status, format!("model {model} is not resident on GPU {gpu}"))
        };

        Ok(match action.work {
            Work::Register(request) => {
                self.registry.check(&request)?;
                let job = Job::Register {
                    path: &request.model_path,
                    max_batch_size: request.max_batch_size,
                };
                let finished = self.device.start(lane, now_ns, job);
                (Step::Register(request), finished)
            }
            Work::Load { model } => {
                let registered = self.registry.require(model, Status::LOAD_UNKNOWN_MODEL)?;
                let (needed, lost) =
                    (registered.profile.pages(), self.device.lost_pages(gpu, now_ns));
                let cache = &mut self.caches[gpu as usize];
                let free = cache.free_pages().saturating_sub(lost);
                let held = cache.begin_load(model, needed, lost).ok_or_else(|| {
                    Failure::new(
                        Status::CACHE_FULL,
                        format!("model {model} needs {needed} pages and GPU {gpu} has {free} free"),
                    )
                })?;
                let job = Job::Load { model: &registered.model, pages: &held.pages };
                (Step::Load { model, version: held.version }, self.device.start(lane, now_ns, job))
            }
            Work::Evict { model } => {
                let registered = self.registry.require(model, Status::EVICT_UNKNOWN_MODEL)?;
                let pages = self.caches[gpu as usize].release(model);
                let pages = pages.ok_or_else(|| not_resident(Status::NOT_RESIDENT, model))?;
                (
                    Step::Evict,
                    self.device.start(
                        lane,
                        now_ns,
                        Job::Evict { model: &registered.model, pages: &pages },
                    ),
                )
            }
            Work::Infer { model, batch_size, padded_batch_size, input } => {
                let registered = self.registry.require(model, Status::INFER_UNKNOWN_MODEL)?;
                let held = self.caches[gpu as usize].resident(model);
                let held = held.ok_or_else(|| not_resident(Status::WEIGHTS_MISSING, model))?;
                let job = Job::Infer {
                    model: &registered.model,
                    pages: &held.pages,
                    batch_size,
                    padded_batch_size,
                    input,
                };
                let step = Step::Infer { model, version: held.version, padded_batch_size };
                (step, self.device.start(lane, now_ns, job))
            }
        })
    }

    pub(super) fn finish(&mut self, lane: Lane, running: Running, finished: Finished<D::Model>) {
        let ticket = running.ticket;
        let outcome = self.result_of(lane.gpu(), running, finished);
        self.answer(ticket, outcome);
    }

    fn result_of(
        &mut self,
        gpu: u32,
        running: Running,
        finished: Finished<D::Model>,
    ) -> Result<Reply, Failure> {
        let Ticket { action_id, received_ns: action_received, .. } = running.ticket;
        let weights = |timing| WeightsResult { action_id, timing, action_received, result_sent: 0 };
        match (running.step, finished.outcome) {
            (Step::Register(request), Ok(Done::Registered(model, profile))) => {
                let timing = Timing::lasting(
                    running.began_ns,
                    finished.at_ns.saturating_sub(running.began_ns),
                );
                let result = self.registry.insert(*request, model, profile)?;
                Ok(Reply::LoadModelFromDisk(LoadModelResult { timing, action_received, ..result }))
            }
            (Step::Load { model, version }, Ok(Done::Weights(timing))) => {
                if !self.caches[gpu as usize].end_load(model, version) {
                    return Err(Failure::new(
                        Status::LOAD_WEIGHTS_CHANGED,
                        "the cache was cleared during the copy",
                    ));
                }
                Ok(Reply::LoadWeights(weights(timing)))
            }
            (Step::Load { model, .. }, Err(failure)) => {
                self.caches[gpu as usize].release(model);
                Err(failure)
            }
            (Step::Evict, Ok(Done::Weights(timing))) => Ok(Reply::EvictWeights(weights(timing))),
            (
                Step::Infer { model, version, .. },
                Ok(Done::Inferred { copy_input, exec, copy_output, clock_mhz, output }),
            ) => {
                if self.caches[gpu as usize]
                    .resident(model)
                    .is_none_or(|held| held.version != version)
                {
                    let message = format!("model {model} was evicted or reloaded while it ran");
                    return Err(Failure::new(Status::EXEC_WEIGHTS_CHANGED, message));
                }
                Ok(Reply::Infer(InferResult {
                    action_id,
                    copy_input_timing: copy_input,
                    exec_timing: exec,
                    copy_output_timing: copy_output,
                    gpu_id: gpu,
                    gpu_clock_before: clock_mhz.0,
                    gpu_clock: clock_mhz.1,
                    action_received,
                    result_sent: 0,
                    output,
                }))
            }
            (_, Err(failure)) => Err(failure),
            (_, Ok(_)) => Err(Failure::new(
                Status::RUNTIME_ERROR,
                "the device finished another kind of job than it was given",
            )),
        }
    }
}
