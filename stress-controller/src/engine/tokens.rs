//! What only LLM servers tell: tokens, crowding, and their answers to the fixed prompts.

use super::{
    Engine,
    pending::{Pending, Purpose, Work},
    schedule::Phase,
    worker::Connection,
};
use crate::{
    report::Summary,
    types::{Answered, GpuId, Heard, Outcome, Task},
};

impl Engine {
    pub(super) fn record_tokens(&mut self, gpu: GpuId, entry: u32, answer: &Answered) {
        let measured = self.schedule.measured_from..=self.schedule.measured_until;
        if let Some(tokens) = &mut self.tokens {
            tokens.answered((gpu, entry), answer, measured, self.now);
        }
    }

    /// The link dropped a stream on purpose, so it is neither a success nor an error.
    pub(super) fn stream_abandoned(&mut self, action: &Pending, work: Work) {
        let Work { gpu, model, .. } = work;
        self.gpus[gpu.index()].end(action.kind, model, 0, Outcome::Lost, self.now);
        if let (Some(tokens), Phase::Measuring) = (&mut self.tokens, self.schedule.phase) {
            tokens.abandoned(gpu, self.models[model.index()]);
        }
        let mut done = self.completion(action, work, Outcome::Lost, None, Default::default());
        done.was_abandoned = true;
        self.deliver(action, work, done);
    }

    /// Takes the news of a worker with one GPU, once that is known.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub fn hear(&mut self, worker: u32, news: impl FnOnce() -> Vec<Heard>) {
        let Some(&gpu) = self.workers[worker as usize].gpus.values().next() else { return };
        for heard in news() {
            let records = &mut self.judge.records;
            match (heard, &mut self.tokens, &mut records.verifier) {
                (Heard::Note(note), ..) => self.reporter.note(&note),
                (Heard::Crowding(reading), Some(tokens), _) => {
                    tokens.crowding(gpu, reading, self.schedule.phase == Phase::Measuring)
                }
                (Heard::Quiz(quiz), _, Some(verifier)) => {
                    records.has_news |= verifier.observe_quiz(gpu, quiz)
                }
                _ => {}
            }
        }
    }

    /// Once all else has drained, has the fixed prompts asked one last time. Returns whether it did.
    pub(super) fn begin_last_quiz(&mut self) -> bool {
        let is_due = self.tokens.is_some()
            && self.settings.verify.is_some()
            && self.schedule.has_started()
            && self.judge.records.cut_short.is_none();
        if !is_due || std::mem::replace(&mut self.schedule.has_had_last_quiz, true) {
            return false;
        }
        for worker in 0..self.workers.len() {
            let session = &self.workers[worker];
            if matches!(session.connection, Connection::Ready) {
                let task = Task::Describe { wants_residency: false, wants_quiz: true };
                let limit = self.settings.limit_of(task.kind(), &session.capabilities);
                self.send_own(worker as u32, Purpose::LastQuiz, limit, task);
            }
        }
        self.pending.len() > 0
    }

    /// A server that was crowded explains many a finding about it.
    pub(super) fn add_pressure_to_findings(summary: &mut Summary) {
        for gpu in &summary.gpus {
            let Some(pressure) = &gpu.pressure else { continue };
            let figures = [
                ("queue_max", pressure.queue_max),
                ("kv_cache_max", pressure.kv_cache_max),
                ("preemptions", pressure.preemptions.map(|count| count as f64)),
            ];
            let known = figures.into_iter().filter_map(|(key, value)| Some((key, value?)));
            for finding in &mut summary.findings {
                if finding.worker.as_ref() == Some(&gpu.worker) {
                    *finding =
                        known.clone().fold(finding.clone(), |it, (key, n)| it.number(key, n));
                }
            }
        }
    }
}
