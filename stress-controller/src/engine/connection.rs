//! Connects to workers, gives up on them, and reconnects.

use std::time::Duration;

use super::{
    Engine, Event, LinkCommand, books::Held, handshake::Handshake, lifecycle::Phase,
    state_probe::Probe,
};
use crate::{
    Outcome, StartError, Time,
    findings::{Cause, Place},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) enum Link {
    /// The next attempt is at the worker's deadline.
    Down,
    /// The attempt is given up at the worker's deadline.
    Connecting,
    Handshake(Box<Handshake>),
    /// The next state probe is at the worker's deadline.
    Ready,
}

/// Why a connection ended or never began.
#[derive(Debug)]
pub(crate) enum LinkFailure {
    Closed(String),
    /// The worker sent something that is no frame.
    BadBytes(String),
    /// The engine heard nothing for too long; the timeouts are the finding.
    Silent(String),
    /// The worker cannot run the models as asked, so waiting will not help.
    Refused(String),
}

impl Engine {
    pub(super) fn set_worker_deadline(&mut self, worker: u32, deadline: Time) {
        self.workers[worker as usize].deadline = deadline;
        self.next_worker_deadline = self.next_worker_deadline.min(deadline);
    }

    /// How long an attempt to connect and hear the worker's state may go on.
    pub(super) fn attempt_deadline(&self) -> Time {
        let from = if self.phase == Phase::Connecting { Time::ZERO } else { self.now };
        from + self.settings.connect_timeout
    }

    pub(super) fn tend_workers(&mut self) {
        self.next_worker_deadline = Time::MAX;
        if self.phase >= Phase::Draining {
            return;
        }
        for worker in 0..self.workers.len() as u32 {
            let books = &mut self.workers[worker as usize];
            if books.deadline > self.now {
                self.next_worker_deadline = self.next_worker_deadline.min(books.deadline);
                continue;
            }
            books.deadline = Time::MAX;
            match books.link {
                Link::Down => self.connect(worker),
                Link::Connecting => self.drop_link(
                    worker,
                    LinkFailure::Silent("the connection attempt got no answer".into()),
                ),
                Link::Handshake(_) => {}
                Link::Ready => self.send_probe(worker),
            }
        }
        self.start_if_ready();
    }

    fn connect(&mut self, worker: u32) {
        let deadline = self.attempt_deadline();
        let books = &mut self.workers[worker as usize];
        if self.now >= deadline && !books.last_failure.is_empty() {
            books.is_excused = true;
            return;
        }
        books.link = Link::Connecting;
        self.link_commands.push((worker, LinkCommand::Connect));
        self.set_worker_deadline(worker, deadline);
    }

    pub fn link_up(&mut self, worker: u32) {
        let books = &mut self.workers[worker as usize];
        if matches!(books.link, Link::Connecting) && self.phase < Phase::Draining {
            (books.connected_at, books.last_heard, books.deadline) =
                (self.now, self.now, Time::MAX);
            self.begin_handshake(worker);
        }
    }

    /// Ends a connection or an attempt, completes what it had outstanding, and plans the next.
    pub fn drop_link(&mut self, worker: u32, failure: LinkFailure) {
        let books = &mut self.workers[worker as usize];
        let was = std::mem::replace(&mut books.link, Link::Down);
        if matches!(was, Link::Down) {
            return;
        }
        let (LinkFailure::Closed(reason)
        | LinkFailure::BadBytes(reason)
        | LinkFailure::Silent(reason)
        | LinkFailure::Refused(reason)) = &failure;
        tracing::debug!(worker = books.name, reason, "link down");
        // An attempt that the deadline cut short says less than the refusal before it.
        if books.last_failure.is_empty()
            || !matches!((&was, &failure), (Link::Connecting, LinkFailure::Silent(_)))
        {
            books.last_failure.clone_from(reason);
        }
        books.probe = Probe::default();
        books.backoff = (books.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        let retry_at = (self.now + books.backoff).min(self.attempt_deadline());
        self.set_worker_deadline(worker, retry_at);
        self.link_commands.push((worker, LinkCommand::Disconnect));

        let place = Place { worker, gpu: None };
        match (&failure, &was) {
            (LinkFailure::Closed(_), Link::Ready) => {
                self.judge.incident(place, Cause::Disconnect, self.now, || reason.clone())
            }
            (LinkFailure::BadBytes(_), _) => {
                self.judge
                    .incident(place, Cause::Protocol("bad-bytes"), self.now, || reason.clone())
            }
            (LinkFailure::Refused(_), _) if self.phase == Phase::Connecting => {
                self.worker_refused(worker, reason)
            }
            _ => {}
        }
        if !matches!(was, Link::Connecting) {
            self.lose_gpus(worker);
        }
    }

    fn worker_refused(&mut self, worker: u32, reason: &str) {
        let books = &mut self.workers[worker as usize];
        (books.is_excused, books.deadline) = (true, Time::MAX);
        self.start_error.get_or_insert_with(|| StartError::Refused {
            worker: books.name.clone(),
            reason: reason.into(),
        });
        self.next_worker_deadline = self.now;
    }

    fn lose_gpus(&mut self, worker: u32) {
        #[cfg(feature = "http")]
        self.judge.servers.lose_track(worker);
        let gpus = self.workers[worker as usize].gpus.values().copied();
        let lost: Vec<_> =
            gpus.filter(|gpu| std::mem::take(&mut self.gpus[gpu.index()].is_ready)).collect();
        let actions = self.pending.take_where(|action| action.worker == worker);
        self.abandon(actions, Outcome::Lost);
        for gpu in lost {
            for model in (0..self.models.len() as u32).map(crate::ModelId) {
                let pages = self.gpu(gpu).profile(model).pages;
                self.gpus[gpu.index()].update(model, pages, |slot| slot.held = Held::Doubted);
            }
            if self.has_started() {
                self.events.push_back(Event::GpuLost(gpu));
            }
        }
    }

    /// Starts the run, or fails it, once there is no worker left to wait for.
    pub(super) fn start_if_ready(&mut self) {
        if self.phase != Phase::Connecting {
            return;
        }
        let is_ready = |books: &super::books::WorkerBooks| matches!(books.link, Link::Ready);
        let is_strict = !self.settings.ignore_worker_errors;
        if is_strict && self.start_error.is_some() {
            return self.begin_drain();
        }
        if !self.workers.iter().all(|books| is_ready(books) || books.is_excused) {
            return;
        }
        let missing: Vec<_> = (0..)
            .zip(&self.workers)
            .filter(|(_, books)| !is_ready(books))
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
            self.start_error.get_or_insert(StartError::Unreachable { workers });
            return self.begin_drain();
        }
        self.start_error = None;
        for worker in missing {
            let books = &self.workers[worker as usize];
            if !books.has_been_ready {
                self.judge.incident(
                    Place { worker, gpu: None },
                    Cause::MissingWorker,
                    self.now,
                    || books.last_failure.clone(),
                );
            }
            self.set_worker_deadline(worker, self.now + LONGEST_BACKOFF);
        }
        self.start();
    }
}
