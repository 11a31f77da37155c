//! Which jobs each GPU's process holds. Every job gets one outcome, in its lane's order, whatever
//! becomes of the process.

mod orders;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use clockwork_io::Clock;
use clockwork_proto::{Status, Timing};
use crossbeam_channel::Sender;
use gpu_health::{Test, facts::TestState};
use tokio::sync::mpsc::UnboundedSender;
use worker_core::{Done, Failure, Finished, Lane};

use super::{
    collectives::Task,
    health::Health,
    link_turns::LinkTurns,
    registration::{Model, Registration},
};
use crate::messages::{
    Direction, Inferred, Interval, ModelKey, Peer, Profile, Report, Request, Run, SharedMemory,
};

/// The least time that a GPU gets to read, compile and profile a model.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(120);

/// What a process has been sent on one lane, and since when the oldest has been its next job.
struct Sent<T> {
    jobs: VecDeque<T>,
    since: Instant,
}

impl<T> Sent<T> {
    fn new() -> Self {
        Self { jobs: VecDeque::new(), since: Instant::now() }
    }

    fn push(&mut self, job: T) {
        if self.jobs.is_empty() {
            self.since = Instant::now();
        }
        self.jobs.push_back(job);
    }

    fn pop(&mut self) -> Option<T> {
        self.since = Instant::now();
        self.jobs.pop_front()
    }

    fn is_stuck(&self, limit: Duration) -> bool {
        !self.jobs.is_empty() && self.since.elapsed() > limit
    }
}

struct SentInfer {
    clock_before_mhz: u32,
    has_link_turn: bool,
}

pub struct Gpu {
    health: Arc<Health>,
    /// The way to its process, which ends when this is dropped; or how all its actions fail.
    requests: Result<Sender<Request>, Failure>,
    moves: Sent<Direction>,
    infers: Sent<SentInfer>,
    /// Infers that wait for a turn at the links, or behind one that does.
    held: VecDeque<(Model, Run)>,
    /// When the first of those began, if it is the order of a collective that is under way.
    order_began_ns: Option<u64>,
    outbox: Option<SharedMemory>,
    /// A fault from a registration that succeeded on other GPUs.
    unreported: Option<Failure>,
}

impl Gpu {
    pub fn new(health: Arc<Health>, requests: Sender<Request>) -> Self {
        Self {
            health,
            requests: Ok(requests),
            moves: Sent::new(),
            infers: Sent::new(),
            held: VecDeque::new(),
            order_began_ns: None,
            outbox: None,
            unreported: None,
        }
    }

    fn send(&self, request: Request) {
        // If the process has died, its reader is about to say so.
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    fn is_left_alone(&self) -> bool {
        self.health.stated.lock().left_alone.is_some()
    }

    fn needs_link_turn(&self, model: Model) -> bool {
        let runs =
            |test| matches!(self.health.stated.lock().tests.get(&test), Some(TestState::Work(_)));
        model.test.is_some_and(|test| test.is_link() && runs(test))
    }
}

pub struct Dispatch {
    gpus: Vec<Gpu>,
    /// The way to the thread that runs collectives, and NCCL's version; or why there are none.
    nccl: Result<(Sender<Task>, String), String>,
    link_turns: LinkTurns,
    registration: Option<Registration>,
    registrations: ModelKey,
    /// To the server's thread. It holds at most what the lanes' depths allow.
    outcomes: UnboundedSender<(Lane, Finished<Model>)>,
    clock: Clock,
}

impl Dispatch {
    pub fn new(
        gpus: Vec<Gpu>,
        nccl: Result<(Sender<Task>, String), String>,
        outcomes: UnboundedSender<(Lane, Finished<Model>)>,
        clock: Clock,
    ) -> Self {
        Self {
            gpus,
            nccl,
            link_turns: LinkTurns::default(),
            registration: None,
            registrations: 0,
            outcomes,
            clock,
        }
    }

    pub fn register(&mut self, path: &str, max_batch: u32) {
        self.registrations += 1;
        let model = Model { key: self.registrations, test: Test::of_model(path) };
        for gpu in &self.gpus {
            gpu.send(Request::Register { model: model.key, path: path.into(), max_batch });
        }
        let answers = self.gpus.iter().map(|gpu| gpu.requests.clone().err().map(Err)).collect();
        self.registration = Some(Registration { model, began: Instant::now(), answers });
        self.conclude_registration();
    }

    pub fn move_weights(&mut self, id: usize, model: Model, direction: Direction, pages: &[u32]) {
        let gpu = &mut self.gpus[id];
        gpu.moves.push(direction);
        gpu.send(Request::Move { model: model.key, direction, pages: pages.into() });
        self.fail_jobs_if_lost(id);
    }

    pub fn infer(&mut self, id: usize, model: Model, run: Run) {
        self.gpus[id].held.push_back((model, run));
        self.fail_jobs_if_lost(id);
        self.send_held(id);
    }

    pub fn on_report(&mut self, id: usize, report: Report) {
        let gpu = &mut self.gpus[id];
        match report {
            _ if gpu.requests.is_err() => {}
            Report::Registered(answer) => self.answer_registration(id, answer.map_err(Into::into)),
            Report::Moved(outcome) => self.finish_move(id, outcome.map_err(Into::into)),
            Report::Inferred(outcome) => {
                self.finish_infer(id, outcome.map_err(Into::into));
                self.send_held(id);
                self.pass_link_turn();
            }
            Report::Facts(facts) => gpu.health.stated.lock().update(facts.into_iter().collect()),
            Report::Outbox(outbox) => gpu.outbox = Some(outbox),
            Report::Broken(why) => self.lose(id, &why),
        }
    }

    /// Gives up the cards that have hung, or that the driver has lost.
    pub fn inspect(&mut self, hang_limit: Duration) {
        let time_limit = REGISTRATION_TIMEOUT.max(hang_limit);
        for id in 0..self.gpus.len() {
            let gpu = &self.gpus[id];
            let is_overdue =
                |it: &Registration| it.answers[id].is_none() && it.began.elapsed() > time_limit;
            if let Some(why) = gpu.health.monitor.facts().lost {
                self.lose(id, &why);
            } else if gpu.moves.is_stuck(hang_limit) || gpu.infers.is_stuck(hang_limit) {
                self.lose(id, &format!("it hung: an action took over {hang_limit:?}"));
            } else if self.registration.as_ref().is_some_and(is_overdue) {
                self.lose(id, &format!("it hung: a registration took over {time_limit:?}"));
            }
        }
        self.pass_link_turn();
    }

    /// Ends the card's process and fails its actions, now and from now on.
    pub fn lose(&mut self, id: usize, why: &str) {
        let gpu = &mut self.gpus[id];
        if gpu.requests.is_err() {
            return;
        }
        gpu.health.stated.lock().lost = Some(why.into());
        let card = gpu.health.facts().uuid.unwrap_or("the card".into());
        let message =
            format!("GPU {id}: {why}; {card} takes no more work until the worker is restarted");
        tracing::error!("{message}");
        let failure = Failure::new(Status::RUNTIME_ERROR, message);
        gpu.requests = Err(failure.clone());
        self.fail_jobs_if_lost(id);
        self.answer_registration(id, Err(failure));
        self.link_turns.leave(id);
        self.pass_link_turn();
    }

    /// For a card that has no process, and is not to blame. Its actions fail.
    pub fn leave_alone(&mut self, id: usize, why: &str) {
        let (gpu, message) = (&mut self.gpus[id], format!("GPU {id} is left alone, since {why}"));
        tracing::warn!("{message}");
        gpu.health.stated.lock().left_alone = Some(why.into());
        gpu.requests = Err(Failure::new(Status::RUNTIME_ERROR, message));
    }

    /// Lets every process end, without calling its card lost.
    pub fn shut_down(&mut self) {
        for gpu in &mut self.gpus {
            gpu.requests = Err(Failure::new(Status::SHUTTING_DOWN, "the worker is stopping"));
        }
    }

    fn fail_jobs_if_lost(&mut self, id: usize) {
        let Err(failure) = self.gpus[id].requests.clone() else { return };
        for _ in 0..self.gpus[id].moves.jobs.len() {
            self.finish_move(id, Err(failure.clone()));
        }
        let gpu = &mut self.gpus[id];
        gpu.order_began_ns = None;
        for _ in 0..gpu.infers.jobs.drain(..).count() + gpu.held.drain(..).count() {
            self.report(Lane::Execution(id as u32), Err(failure.clone()));
        }
    }

    fn send_held(&mut self, id: usize) {
        while let Some(&(model, _)) = self.gpus[id].held.front() {
            if model.test.is_some_and(Test::is_collective) {
                return self.begin_collective(id);
            }
            let has_link_turn = self.gpus[id].needs_link_turn(model);
            // A turn is not spent waiting for the card's other Infers.
            let is_idle = self.gpus[id].infers.jobs.is_empty();
            if has_link_turn && !(is_idle && self.link_turns.take(id, Instant::now())) {
                return;
            }
            let peers =
                if model.test == Some(Test::Nvlink) { self.peers_of(id) } else { Vec::new() };
            let gpu = &mut self.gpus[id];
            let Some((_, run)) = gpu.held.pop_front() else { return };
            gpu.infers.push(SentInfer {
                clock_before_mhz: gpu.health.monitor.clock_mhz(),
                has_link_turn,
            });
            gpu.send(Request::Infer { model: model.key, run: Run { peers, ..run } });
        }
    }

    fn pass_link_turn(&mut self) {
        if let Some(next) = self.link_turns.next() {
            self.send_held(next);
        }
    }

    fn peers_of(&self, id: usize) -> Vec<Peer> {
        let others = self
            .gpus
            .iter()
            .zip(0..)
            .filter(|&(gpu, other)| other as usize != id && gpu.requests.is_ok());
        let peer = |(gpu, id): (&Gpu, _)| {
            Some(Peer { id, uuid: gpu.health.facts().uuid?, outbox: gpu.outbox? })
        };
        others.filter_map(peer).collect()
    }

    fn finish_move(&mut self, id: usize, outcome: Result<Interval, Failure>) {
        let gpu = &mut self.gpus[id];
        let timing = match gpu.moves.pop() {
            None => return,
            Some(Direction::Load) => {
                outcome.and_then(|moved| gpu.unreported.take().map_or(Ok(moved.into()), Err))
            }
            // An evict never fails: its pages are free already, and Clockwork's controllers would
            // abort.
            Some(Direction::Evict) => {
                Ok(outcome.map_or(Timing::lasting(self.clock.now_ns(), 0), Into::into))
            }
        };
        self.report(Lane::Weights(id as u32), timing.map(Done::Weights));
    }

    fn finish_infer(&mut self, id: usize, outcome: Result<Inferred, Failure>) {
        let gpu = &mut self.gpus[id];
        let Some(sent) = gpu.infers.pop() else { return };
        if sent.has_link_turn {
            self.link_turns.leave(id);
        }
        let outcome = outcome.and_then(|inferred| gpu.unreported.take().map_or(Ok(inferred), Err));
        let done =
            outcome.map(|Inferred { copy_input, exec, copy_output, output }| Done::Inferred {
                copy_input: copy_input.into(),
                exec: exec.into(),
                copy_output: copy_output.into(),
                clock_mhz: (sent.clock_before_mhz, gpu.health.monitor.clock_mhz()),
                output,
            });
        self.report(Lane::Execution(id as u32), done);
    }

    fn answer_registration(&mut self, id: usize, answer: Result<Profile, Failure>) {
        if let Some(registration) = &mut self.registration {
            registration.answers[id].get_or_insert(answer);
        }
        self.conclude_registration();
    }

    fn conclude_registration(&mut self) {
        let is_complete = |it: &mut Registration| it.answers.iter().all(Option::is_some);
        let Some(registration) = self.registration.take_if(is_complete) else { return };
        // With no card to profile it on, any model is taken, so that the cards can still be read.
        let is_idle = self.gpus.iter().all(|gpu| gpu.requests.is_err())
            && self.gpus.iter().any(Gpu::is_left_alone);
        let model = registration.model;
        let profile = if is_idle { Ok(Profile::of_test().into()) } else { registration.conclude() };
        match &profile {
            Err(failure) => tracing::warn!("a model was refused: {}", failure.message),
            Ok(_) => {
                for (gpu, answer) in self.gpus.iter_mut().zip(registration.answers) {
                    let Some(Err(Failure { message, .. })) = answer else { continue };
                    if let Some(test) = model.test.filter(|_| !gpu.is_left_alone()) {
                        gpu.health.skip(test, &message);
                    }
                    gpu.unreported.get_or_insert(Failure::new(Status::RUNTIME_ERROR, message));
                }
            }
        }
        let profile = profile.map(|profile| self.offer_collective(model, profile));
        self.report(Lane::Registry, profile.map(|profile| Done::Registered(model, profile)));
    }

    fn report(&self, lane: Lane, outcome: Result<Done<Model>, Failure>) {
        let _ = self.outcomes.send((lane, Finished { at_ns: self.clock.now_ns(), outcome }));
    }
}
