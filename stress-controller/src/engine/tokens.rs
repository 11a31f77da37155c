//! What only LLM servers tell: tokens, crowding, and their answers to the fixed prompts.

use super::{
    Engine,
    pending::{Pending, Purpose, Work},
    schedule::Phase,
    worker::Connection,
};
use crate::{
    collector::{Entry, GpuEntry},
    types::{Notice, Outcome, Task},
};

impl Engine {
    /// The link dropped a stream on purpose, so it is neither a success nor an error.
    pub(super) fn stream_abandoned(&mut self, action: &Pending, work: Work) {
        let Work { gpu, model, .. } = work;
        self.gpus[gpu.index()].end(action.kind, model, 0, Outcome::Lost, self.now);
        if self.schedule.phase == Phase::Measuring {
            self.write_of(gpu, GpuEntry::Abandoned { entry: self.workload.models[model.index()] });
        }
        let mut done = self.completion(action, &work, Outcome::Lost, None);
        done.was_abandoned = true;
        self.deliver(action, work, done);
    }

    /// Takes the notices of a worker with one GPU, once that is known.
    pub fn take_notices(&mut self, worker: u32, notices: impl FnOnce() -> Vec<Notice>) {
        let Some(&gpu) = self.workers[worker as usize].gpus.values().next() else { return };
        let is_measured = self.schedule.phase == Phase::Measuring;
        for notice in notices() {
            match notice {
                Notice::Note(note) => self.journal.note(&note),
                Notice::QueueReading(reading) => {
                    self.write_of(gpu, GpuEntry::QueueReading { reading, is_measured })
                }
                Notice::UnloadsFreeNothing => self.write(Entry::UnloadsFreeNothing),
                Notice::Probed(probe) => self.write_of(gpu, GpuEntry::Probed(probe)),
            }
        }
    }

    /// Once all else has drained, has the fixed prompts asked one last time. Returns whether it did.
    pub(super) fn begin_last_probe(&mut self) -> bool {
        let is_due = self.workers.capabilities.kind.is_llm()
            && self.settings.verify.is_some()
            && self.schedule.has_started()
            && !self.schedule.is_cut_short;
        if !is_due || std::mem::replace(&mut self.schedule.has_had_last_probe, true) {
            return false;
        }
        for worker in 0..self.workers.len() {
            let session = &self.workers[worker];
            if matches!(session.connection, Connection::Ready) {
                let task = Task::Describe { wants_residency: false, wants_probe: true };
                let limit = self.settings.limit_of(task.kind(), &session.capabilities);
                self.send_own(worker as u32, Purpose::LastProbe, limit, task);
            }
        }
        self.pending.len() > 0
    }
}
