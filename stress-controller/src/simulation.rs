//! Runs a session in virtual time: real frames to simulated workers, with no sockets and no waiting.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, BytesMut};
use clockwork_proto::FrameQueue;
use worker_sim::{Simulator, VirtualWorker};

use crate::{
    Builder, ConfigError, Policy, StartError, Stopper, Time,
    engine::{Engine, LinkCommand, LinkFailure},
    link::Wire,
    observer::{Observer, Report, Wanted},
    report::Summary,
    session::Session,
};

/// Virtual time begins on 1 January 2026.
const EPOCH_NS: u64 = 1_767_225_600_000_000_000;
/// Each way, as within a rack. It also keeps time moving for a model that takes none.
const LATENCY_NS: u64 = 25_000;

/// A run against simulated workers in virtual time, from [`Builder::simulation`].
///
/// The same settings, seeds and policy give the same run. The workers are named `sim-0`, `sim-1`
/// and so on, and 25 µs away. Observers are called on the caller's thread and miss nothing.
#[derive(Debug)]
#[must_use]
pub struct Simulation {
    builder: Builder,
    workers: Vec<Simulator>,
    stopper: Stopper,
}

impl Builder {
    /// Checks the settings for a run in virtual time. `workers` take the place of any addresses.
    pub fn simulation(
        self,
        workers: impl IntoIterator<Item = Simulator>,
    ) -> Result<Simulation, ConfigError> {
        let workers: Vec<_> = workers.into_iter().collect();
        if workers.is_empty() {
            return Err(ConfigError::new("workers", "there must be at least one simulated worker"));
        }
        self.settings.check()?;
        Ok(Simulation { builder: self, workers, stopper: Stopper(Default::default()) })
    }
}

impl Simulation {
    /// Something that can stop the run, as from an observer.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Runs the policy to the end of the duration, or until it finishes. With neither, it never returns.
    pub fn run<P: Policy>(self, policy: P) -> Result<(Summary, P), StartError> {
        let Builder { settings, mut observers, .. } = self.builder;
        let mut links: Vec<_> =
            self.workers.iter().flat_map(VirtualWorker::fleet).map(VirtualLink::new).collect();
        let names = (0..links.len()).map(|index| format!("sim-{index}")).collect();
        let mut session =
            Session::new(Engine::new(settings, names, EPOCH_NS, Wanted::by(&observers)), policy);

        let mut now_ns = EPOCH_NS;
        while !session.engine.is_over() {
            session.engine.set_time(Time(now_ns - EPOCH_NS));
            if self.stopper.0.poll(std::task::Waker::noop()) {
                session.engine.stop();
            }
            session.dispatch();
            for (link, index) in links.iter_mut().zip(0..).filter(|(link, _)| link.due_ns <= now_ns)
            {
                if let Err(failure) = link.turn(index, &mut session, now_ns) {
                    link.reset();
                    session.engine.drop_link(index, failure);
                    session.dispatch();
                }
            }
            session.tick();
            let engine = &mut session.engine;
            send(engine, &mut links, now_ns);
            engine.flushed();
            engine.reports.drain(..).for_each(|report| show(&mut observers, &report));
            if engine.events.is_empty()
                && engine.outbox.is_empty()
                && engine.link_commands.is_empty()
            {
                let deadline_ns = EPOCH_NS.saturating_add(engine.next_deadline().0);
                now_ns =
                    links.iter().map(|link| link.due_ns).fold(deadline_ns, u64::min).max(now_ns);
            }
        }

        if let Some(error) = session.engine.take_start_error() {
            return Err(error);
        }
        let summary = session.engine.summary(None);
        show(&mut observers, &Report::Finished(Box::new(summary.clone())));
        Ok((summary, session.policy))
    }
}

fn show(observers: &mut [Box<dyn Observer>], report: &Report) {
    for observer in observers
        .iter_mut()
        .filter(|observer| !matches!(report, Report::Actions(_)) || observer.wants_actions())
    {
        report.show(&mut **observer);
    }
}

fn send(engine: &mut Engine, links: &mut [VirtualLink], now_ns: u64) {
    let mut outbox = std::mem::take(&mut engine.outbox);
    for (index, action) in outbox.drain(..) {
        let link = &mut links[index as usize];
        if let Err(failure) = link.wire.send(&action, now_ns) {
            engine.drop_link(index, failure);
        }
        link.to_worker.write(&mut link.wire.unsent, now_ns);
        link.due_ns = link.due_ns.min(now_ns + LATENCY_NS);
    }
    engine.outbox = outbox;
    for (index, command) in std::mem::take(&mut engine.link_commands) {
        let link = &mut links[index as usize];
        link.reset();
        if command == LinkCommand::Connect {
            link.worker.connect(now_ns);
            (link.is_open, link.due_ns) = (true, now_ns);
            engine.link_up(index);
        }
    }
}

/// One direction of a connection.
#[derive(Default)]
struct Pipe {
    in_flight: BytesMut,
    /// When each write arrives, and its length.
    writes: VecDeque<(u64, usize)>,
    arrived: BytesMut,
}

impl Pipe {
    fn write(&mut self, frames: &mut FrameQueue, now_ns: u64) {
        if frames.has_remaining() {
            self.writes.push_back((now_ns + LATENCY_NS, frames.remaining()));
            self.in_flight.put(frames);
        }
    }

    fn read(&mut self, now_ns: u64) -> &mut BytesMut {
        while let Some((_, len)) = self.writes.pop_front_if(|(at_ns, _)| *at_ns <= now_ns) {
            self.arrived.extend_from_slice(&self.in_flight[..len]);
            self.in_flight.advance(len);
        }
        &mut self.arrived
    }
}

struct VirtualLink {
    worker: VirtualWorker,
    wire: Wire,
    to_worker: Pipe,
    to_controller: Pipe,
    is_open: bool,
    /// When it next needs a turn.
    due_ns: u64,
}

impl VirtualLink {
    fn new(worker: VirtualWorker) -> Self {
        Self {
            worker,
            wire: Wire::default(),
            to_worker: Pipe::default(),
            to_controller: Pipe::default(),
            is_open: false,
            due_ns: u64::MAX,
        }
    }

    fn reset(&mut self) {
        self.worker.disconnect();
        (self.wire, self.to_worker, self.to_controller) = Default::default();
        (self.is_open, self.due_ns) = (false, u64::MAX);
    }

    fn turn<P: Policy>(
        &mut self,
        index: u32,
        session: &mut Session<P>,
        now_ns: u64,
    ) -> Result<(), LinkFailure> {
        if self.is_open {
            let frames = self.worker.turn(self.to_worker.read(now_ns), now_ns);
            self.to_controller.write(
                frames.ok_or_else(|| {
                    LinkFailure::Closed("the worker closed the connection".into())
                })?,
                now_ns,
            );
            while let Some(reply) = self.wire.receive(self.to_controller.read(now_ns), now_ns)? {
                session.engine.result(index, reply);
                session.dispatch();
            }
        }
        let arrivals = [&self.to_worker, &self.to_controller]
            .map(|pipe| pipe.writes.front().map(|&(at_ns, _)| at_ns));
        self.due_ns = arrivals
            .into_iter()
            .flatten()
            .chain(self.worker.next_deadline_ns().filter(|_| self.is_open))
            .min()
            .unwrap_or(u64::MAX);
        Ok(())
    }
}
