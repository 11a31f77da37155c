//! Connects to workers, gives up on them, and reconnects.

use std::time::Duration;

use super::{
    Engine, Event,
    residency::Held,
    schedule::Phase,
    state_probe::Probe,
    worker::{Connection, WorkerSession},
};
use crate::{
    detectors::{Incident, News, Place},
    stats::TokenRecorder,
    types::{Capabilities, LinkCommand, LinkFailure, ModelId, Outcome, StartError, Time},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn set_worker_deadline(&mut self, worker: u32, deadline: Time) {
        self.workers[worker as usize].deadline = deadline;
        self.next_worker_deadline = self.next_worker_deadline.min(deadline);
    }

    /// How long an attempt to connect and hear the worker's state may go on.
    pub(super) fn attempt_deadline(&self) -> Time {
        let is_first = self.schedule.phase == Phase::Connecting;
        let from = if is_first { self.schedule.connecting_from } else { self.now };
        from + self.settings.connect_timeout
    }

    pub(super) fn tend_workers(&mut self) {
        self.next_worker_deadline = Time::MAX;
        self.schedule.connecting_from = self.schedule.connecting_from.min(self.now);
        if self.schedule.phase >= Phase::Draining {
            return;
        }
        for worker in 0..self.workers.len() as u32 {
            let session = &mut self.workers[worker as usize];
            if session.deadline > self.now {
                self.next_worker_deadline = self.next_worker_deadline.min(session.deadline);
                continue;
            }
            session.deadline = Time::MAX;
            match session.connection {
                Connection::Down => self.connect(worker),
                Connection::Connecting => self.drop_link(
                    worker,
                    LinkFailure::Silent("the connection attempt got no answer".into()),
                ),
                Connection::Handshake(_) => {}
                Connection::Ready => self.send_probe(worker),
            }
        }
        self.start_if_ready();
    }

    fn connect(&mut self, worker: u32) {
        let deadline = self.attempt_deadline();
        let session = &mut self.workers[worker as usize];
        if self.now >= deadline && !session.last_failure.is_empty() {
            session.is_excused = true;
            return;
        }
        session.connection = Connection::Connecting;
        tracing::debug!(parent: &session.span, "connecting");
        self.link_commands.push((worker, LinkCommand::Connect));
        self.set_worker_deadline(worker, deadline);
    }

    pub fn link_up(&mut self, worker: u32, capabilities: Capabilities) {
        let session = &mut self.workers[worker as usize];
        if matches!(session.connection, Connection::Connecting)
            && self.schedule.phase < Phase::Draining
        {
            (session.connected_at, session.last_heard, session.deadline) =
                (self.now, self.now, Time::MAX);
            session.capabilities = capabilities;
            tracing::debug!(parent: &session.span, "connected, and asking for its state");
            if capabilities.is_llm && self.tokens.is_none() {
                self.tokens = Some(Box::new(TokenRecorder::new(self.settings.models.len())));
                let known = &mut self.judge.records.capabilities;
                (known.is_llm, known.streams) = (true, capabilities.streams);
            }
            self.begin_handshake(worker);
        }
    }

    /// Says which entries of the settings' models stay loaded on a worker that can move others.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub fn fix_models(&mut self, worker: u32, entries: Vec<u32>) {
        self.workers[worker as usize].fixed = entries;
    }

    /// Ends a connection or an attempt, completes what it had outstanding, and plans the next.
    pub fn drop_link(&mut self, worker: u32, failure: LinkFailure) {
        let session = &mut self.workers[worker as usize];
        let was = std::mem::replace(&mut session.connection, Connection::Down);
        if matches!(was, Connection::Down) {
            return;
        }
        let reason = failure.to_string();
        // An attempt that the deadline cut short says less than the refusal before it.
        if session.last_failure.is_empty()
            || !matches!((&was, &failure), (Connection::Connecting, LinkFailure::Silent(_)))
        {
            session.last_failure.clone_from(&reason);
        }
        session.probe = Probe::default();
        session.backoff = (session.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        tracing::debug!(parent: &session.span, reason, retry_in = ?session.backoff, "disconnected");
        let retry_at = (self.now + session.backoff).min(self.attempt_deadline());
        self.set_worker_deadline(worker, retry_at);
        self.link_commands.push((worker, LinkCommand::Disconnect));

        let place = Place { worker, gpu: None };
        match (&failure, &was) {
            (LinkFailure::Closed(_), Connection::Ready) => {
                self.incident(place, Incident::Disconnect, || reason)
            }
            (LinkFailure::BadBytes(_), _) => {
                self.incident(place, Incident::Protocol("bad-bytes"), || reason)
            }
            (LinkFailure::Refused(_), _) if self.schedule.phase == Phase::Connecting => {
                self.worker_refused(worker, &reason)
            }
            _ => {}
        }
        if !matches!(was, Connection::Connecting) {
            self.lose_gpus(worker);
        }
    }

    fn worker_refused(&mut self, worker: u32, reason: &str) {
        let session = &mut self.workers[worker as usize];
        (session.is_excused, session.deadline) = (true, Time::MAX);
        self.schedule.start_error.get_or_insert_with(|| StartError::Refused {
            worker: session.name.clone(),
            reason: reason.into(),
        });
        self.next_worker_deadline = self.now;
    }

    fn lose_gpus(&mut self, worker: u32) {
        let gpus = self.workers[worker as usize].gpus.values().copied();
        let lost: Vec<_> =
            gpus.filter(|gpu| std::mem::take(&mut self.gpus[gpu.index()].is_ready)).collect();
        let actions = self.pending.take_where(|action| action.worker == worker);
        self.abandon(actions, Outcome::Lost);
        for gpu in lost {
            for model in (0..self.models.len() as u32).map(ModelId) {
                let pages = self.gpu(gpu).profile(model).pages;
                self.gpus[gpu.index()].update(model, pages, |slot| slot.held = Held::Unknown);
            }
            self.judge.tell(&News::Lost(gpu), self.now);
            if self.schedule.has_started() {
                self.events.push_back(Event::GpuLost(gpu));
            }
        }
    }

    /// Starts the run, or fails it, once there is no worker left to wait for.
    pub(super) fn start_if_ready(&mut self) {
        if self.schedule.phase != Phase::Connecting {
            return;
        }
        let is_ready = |session: &WorkerSession| matches!(session.connection, Connection::Ready);
        let is_strict = !self.settings.ignore_worker_errors;
        if is_strict && self.schedule.start_error.is_some() {
            return self.begin_drain();
        }
        if !self.workers.iter().all(|session| is_ready(session) || session.is_excused) {
            return;
        }
        let missing: Vec<_> = (0..)
            .zip(&self.workers)
            .filter(|(_, session)| !is_ready(session))
            .map(|(worker, _)| worker)
            .collect();
        if missing.len() == self.workers.len() || (is_strict && !missing.is_empty()) {
            let named = |&worker: &u32| {
                (
                    self.workers[worker as usize].name.clone(),
                    self.workers[worker as usize].last_failure.clone(),
                )
            };
            let workers = missing.iter().map(named).collect();
            self.schedule.start_error.get_or_insert(StartError::Unreachable { workers });
            return self.begin_drain();
        }
        self.schedule.start_error = None;
        for worker in missing {
            let session = &self.workers[worker as usize];
            if !session.has_been_ready {
                let failure = session.last_failure.clone();
                self.incident(Place { worker, gpu: None }, Incident::MissingWorker, || failure);
            }
            self.set_worker_deadline(worker, self.now + LONGEST_BACKOFF);
        }
        self.start();
    }
}
