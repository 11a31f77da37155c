//! Connects to workers, gives up on them, and reconnects.

use std::time::Duration;

use super::{
    Engine, Event,
    coordinator::Readiness,
    residency::Held,
    schedule::Phase,
    state_probe::Probe,
    worker::{Connection, WorkerSession},
};
use crate::{
    collector::{Entry, GpuEntry},
    detectors::Incident,
    types::{
        ActionKind, ByLane, Capabilities, LinkCommand, LinkFailure, ModelId, Outcome, StartError,
        Time, nanos, printable,
    },
};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

impl Engine {
    /// How long an attempt to connect and read the worker's state may go on.
    pub(super) fn attempt_deadline(&self) -> Time {
        let is_first = self.schedule.phase == Phase::Connecting;
        let from = if is_first { self.schedule.connecting_from } else { self.now };
        from + self.settings.connect_timeout
    }

    pub(super) fn tend_workers(&mut self) {
        self.workers.next_deadline = Time::MAX;
        self.schedule.connecting_from = self.schedule.connecting_from.min(self.now);
        if self.schedule.phase >= Phase::Draining {
            return;
        }
        for worker in 0..self.workers.len() as u32 {
            let deadline = self.workers[worker as usize].deadline;
            if deadline > self.now {
                self.workers.next_deadline = self.workers.next_deadline.min(deadline);
                continue;
            }
            let session = &mut self.workers[worker as usize];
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
        let is_first = session.last_failure.is_empty();
        session.connection = Connection::Connecting;
        tracing::debug!(parent: &session.span, "connecting");
        self.out.link_commands.push((worker, LinkCommand::Connect));
        self.workers.set_deadline(worker, deadline);
        if is_first {
            self.tell_of_start(worker, "connecting".into());
        }
    }

    /// Says how far a worker has come, until the run starts.
    pub(super) fn tell_of_start(&mut self, worker: u32, state: String) {
        let told = &mut self.workers[worker as usize].told_state;
        if self.schedule.phase == Phase::Connecting && *told != state {
            told.clone_from(&state);
            self.write(Entry::Starting { worker: self.workers.first + worker, state });
        }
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
            let [load, infer] = [ActionKind::LoadWeights, ActionKind::Infer]
                .map(|kind| nanos(self.settings.limit_of(kind, &capabilities)));
            session.limit_ns = ByLane { load, infer };
            if capabilities.kind.is_llm() && !self.workers.capabilities.kind.is_llm() {
                self.workers.capabilities.kind = capabilities.kind;
                self.write(Entry::IsLlm(capabilities.kind));
            }
            self.begin_handshake(worker);
        }
    }

    /// Says which entries of the settings' models stay loaded on a worker that can move others.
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
        self.workers.set_deadline(worker, retry_at);
        self.out.link_commands.push((worker, LinkCommand::Disconnect));

        self.tell_of_start(worker, printable(&self.workers[worker as usize].last_failure, 300));
        let place = self.workers.place_of(worker);
        match (&failure, &was) {
            (LinkFailure::Closed(_), Connection::Ready) => {
                self.incident(place, Incident::Disconnect, reason)
            }
            (LinkFailure::BadBytes(_), _) => {
                self.incident(place, Incident::Protocol("bad-bytes"), reason)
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
        let error = StartError::Refused { worker: session.name.clone(), reason: reason.into() };
        self.membership.refuse(error, !self.settings.ignore_worker_errors);
        self.workers.next_deadline = self.now;
    }

    fn lose_gpus(&mut self, worker: u32) {
        let gpus = self.workers[worker as usize].gpus.values().copied();
        let lost: Vec<_> =
            gpus.filter(|gpu| std::mem::take(&mut self.gpus[gpu.index()].is_ready)).collect();
        let actions = self.pending.take_where(|action| action.worker == worker);
        self.abandon(actions, Outcome::Lost);
        for gpu in lost {
            for model in (0..self.workload.models.len() as u32).map(ModelId) {
                let pages = self.gpu(gpu).profile(model).pages;
                self.gpus[gpu.index()].update(model, pages, |slot| slot.held = Held::Unknown);
            }
            self.write_of(gpu, GpuEntry::Lost);
            if self.schedule.has_started() {
                self.out.events.push_back(Event::GpuLost(gpu));
            }
        }
    }

    /// Says whether there is a worker left to wait for. Once no engine has one, the run starts or fails.
    pub(super) fn start_if_ready(&mut self) {
        if self.schedule.phase != Phase::Connecting {
            return;
        }
        let missing = self.workers.iter().filter(|session| !session.is_ready());
        let named = |session: &WorkerSession| (session.name.clone(), session.last_failure.clone());
        let readiness = missing.clone().all(|session| session.is_excused).then(|| Readiness {
            gpus: self.gpus.len(),
            has_ready_worker: self.workers.iter().any(WorkerSession::is_ready),
            missing: missing.map(named).collect(),
        });
        self.membership.set_readiness(readiness, !self.settings.ignore_worker_errors, self.now);
        self.follow();
    }

    pub(super) fn go_without_missing_workers(&mut self) {
        for worker in 0..self.workers.len() as u32 {
            let session = &self.workers[worker as usize];
            if session.is_ready() {
                continue;
            }
            if !session.has_been_ready {
                let failure = session.last_failure.clone();
                self.incident(self.workers.place_of(worker), Incident::MissingWorker, failure);
            }
            self.workers.set_deadline(worker, self.now + LONGEST_BACKOFF);
        }
    }
}
