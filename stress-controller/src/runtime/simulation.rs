//! Runs a session in virtual time.

use std::{
    ops::Range,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{self, Poll, Wake, Waker},
    thread::{self, Thread},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use worker_sim::{Simulator, VirtualWorker};

use super::{
    builder::Builder,
    controller::Stopper,
    events::Relay,
    handle::{Handle, Shared},
    observer::SharedObserver,
    threads,
};
use crate::{
    collector::InStep,
    engine::{Engine, Hooked, Policy, Reader, Session},
    links::sim::{SimulatedServer, VirtualLink, server::ServerLink, worker::WorkerLink},
    report::{Summary, observer::Report},
    types::{Capabilities, ConfigError, LinkCommand, StartError, Time},
};

/// Virtual time begins on 1 January 2026.
const EPOCH_NS: u64 = 1_767_225_600_000_000_000;

/// A run against simulated workers in virtual time, from [`Builder::simulation`].
///
/// The same settings, seeds and policy give the same run. The workers are named `sim-0`, `sim-1`
/// and so on, and 25 µs away. Observers are called on the caller's thread and miss nothing.
/// With [`Builder::threads`] the engines take turns there too.
#[derive(Debug)]
#[must_use]
pub struct Simulation {
    builder: Builder,
    workers: Vec<Simulator>,
    servers: Vec<SimulatedServer>,
    bytes_per_second: f64,
    stopper: Stopper,
}

impl Builder {
    /// Checks the settings for a run in virtual time. `workers` take the place of any addresses.
    pub fn simulation(
        mut self,
        workers: impl IntoIterator<Item = Simulator>,
    ) -> Result<Simulation, ConfigError> {
        self.settings.watches_memory = false;
        Simulation::new(self, workers.into_iter().collect(), Vec::new())
    }

    /// The same for inference servers. For our own tests: not a stable API.
    pub fn server_simulation(
        mut self,
        servers: Vec<SimulatedServer>,
    ) -> Result<Simulation, ConfigError> {
        self.settings.watches_memory = servers.iter().any(|server| server.leak.is_some());
        Simulation::new(self, Vec::new(), servers)
    }
}

impl Simulation {
    fn new(
        builder: Builder,
        workers: Vec<Simulator>,
        servers: Vec<SimulatedServer>,
    ) -> Result<Self, ConfigError> {
        if workers.is_empty() && servers.is_empty() {
            return Err(ConfigError::new("workers", "there must be at least one simulated worker"));
        }
        let stopper = Stopper(Default::default());
        let mut simulation =
            Self { builder, workers, servers, bytes_per_second: f64::INFINITY, stopper };
        simulation.builder.check(&simulation.capabilities())?;
        Ok(simulation)
    }

    fn capabilities(&self) -> Capabilities {
        if self.servers.is_empty() { Capabilities::WORKER } else { Capabilities::SERVER }
    }

    /// Limits the way to each worker. For our own tests: not a stable API.
    pub fn bandwidth(self, bytes_per_second: f64) -> Self {
        Self { bytes_per_second, ..self }
    }

    /// Something that can stop the run, as from an observer.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Runs the policy to the end of the duration, or until it finishes. With neither, it never returns.
    pub fn run<P: Policy>(self, policy: P) -> Result<(Summary, P), StartError> {
        let (mut driver, mut sessions) = self.start(policy);
        let mut all: Vec<_> = sessions.iter_mut().map(|session| session as &mut Session).collect();
        while !all.iter().all(|session| session.engine.schedule.is_over()) {
            driver.turn(&mut all);
        }
        let summary = driver.conclude(&mut all)?;
        Ok((summary, threads::join(sessions.into_iter().map(|session| session.hooks.policy))))
    }

    /// Runs async code that holds a [`Handle`], and finishes the run when it returns.
    ///
    /// It needs no runtime. Time moves on whenever the code waits, so it should wait only for what
    /// the handle gives it, such as [`Handle::sleep_until`]; join futures instead of spawning them.
    pub fn run_async<T>(
        self,
        code: impl AsyncFnOnce(Handle) -> T,
    ) -> Result<(Summary, T), StartError> {
        let (mut driver, mut sessions) = self.start(Relay::default());
        let mut session = sessions.remove(0);
        while !session.engine.schedule.has_started() && !session.engine.schedule.is_over() {
            driver.turn(&mut [&mut session]);
        }
        if let Some(error) = session.engine.membership.coordinator.take_start_error() {
            return Err(error);
        }
        let (session, (publish, summary)) = (Arc::new(Mutex::new(session)), watch::channel(None));
        let (stopper, signal) = (driver.stopper.clone(), Arc::default());
        let handle = Handle(Arc::new(Shared {
            session: session.clone(),
            clock: None,
            stopper,
            signal,
            summary,
        }));
        // Within a runtime's task, its budget would put wake-ups off until we return.
        let mut code = pin!(tokio::task::coop::unconstrained(async {
            let product = code(handle.clone()).await;
            (handle.finish().await, product)
        }));
        let woken = Arc::new(Woken(AtomicBool::new(true), thread::current()));
        let waker = Waker::from(woken.clone());
        loop {
            if woken.0.swap(false, Ordering::AcqRel) {
                if let Poll::Ready(ended) =
                    code.as_mut().poll(&mut task::Context::from_waker(&waker))
                {
                    return Ok(ended);
                }
            } else if publish.borrow().is_some() {
                thread::park();
            } else {
                let session = &mut *session.lock();
                if session.engine.schedule.is_over() {
                    publish.send_replace(Some(driver.conclude(&mut [session])?));
                } else {
                    driver.turn(&mut [session]);
                }
            }
        }
    }

    fn start<P: Policy>(mut self, policy: P) -> (VirtualDriver, Vec<Session<Hooked<P>>>) {
        let (capabilities, settings) = (self.capabilities(), &mut self.builder.settings);
        settings.batch = settings.batch.max(policy.largest_batch());
        let workers = self.workers.iter().flat_map(VirtualWorker::fleet);
        let workers =
            workers.map(|worker| Box::new(WorkerLink::new(worker, self.bytes_per_second)) as _);
        let servers = self.servers.into_iter().zip(settings.seed << 16..);
        let servers = servers.map(|(server, seed)| Box::new(ServerLink::new(server, seed)) as _);
        let links: Vec<_> = workers.chain(servers).collect();
        let names = (0..links.len()).map(|index| format!("sim-{index}")).collect();
        let policies = self.builder.threads.policies(policy, links.len(), &capabilities);
        let shares = threads::shares(links.len(), policies.len());
        let (engines, collector) = self.builder.engines(names, &shares, capabilities, EPOCH_NS);
        let driver = VirtualDriver {
            links,
            in_step: collector.map(|collector| InStep::new(collector, shares.len())),
            shares,
            observers: self.builder.observers,
            stopper: self.stopper,
        };
        let session = |(engine, policy)| Session::new(engine, policy);
        (driver, engines.into_iter().zip(policies).map(session).collect())
    }
}

struct Woken(AtomicBool, Thread);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
        self.1.unpark();
    }
}

struct VirtualDriver {
    links: Vec<Box<dyn VirtualLink>>,
    /// Each engine's links.
    shares: Vec<Range<usize>>,
    /// If there are several engines.
    in_step: Option<InStep>,
    observers: Vec<SharedObserver>,
    stopper: Stopper,
}

impl VirtualDriver {
    /// Moves time on to when something is next due, and does it.
    fn turn(&mut self, sessions: &mut [&mut Session]) {
        if self.stopper.0.is_cancelled() {
            sessions.iter_mut().for_each(|session| session.engine.stop());
        }
        let engines = || sessions.iter().map(|session| &session.engine);
        let is_idle = |engine: &Engine| {
            engine.out.events.is_empty()
                && engine.out.orders.is_empty()
                && engine.out.link_commands.is_empty()
        };
        if engines().all(is_idle) {
            let running = engines().filter(|engine| !engine.schedule.is_over());
            let links = self.links.iter().map(|link| link.due());
            let next = running.map(Engine::next_deadline).chain(links).min().unwrap_or(Time::MAX);
            sessions.iter_mut().for_each(|session| session.engine.set_time(next));
            // So that the pauses that a window asks for begin at once, as on one thread.
            self.collect(sessions);
        }
        for (session, share) in sessions.iter_mut().zip(&self.shares) {
            Self::serve(session, &mut self.links[share.clone()]);
        }
        self.collect(sessions);
    }

    fn serve(session: &mut Session, links: &mut [Box<dyn VirtualLink>]) {
        session.engine.follow();
        session.dispatch();
        let now = session.engine.now;
        for (link, index) in links.iter_mut().zip(0..).filter(|(link, _)| link.due() <= now) {
            link.take_usual(index, session);
            while let Some(received) = link.receive(index, &mut session.engine).transpose() {
                match received {
                    Ok(answer) => session.engine.answered(index, answer),
                    Err(failure) => {
                        link.command(index, LinkCommand::Disconnect, &mut session.engine);
                        session.engine.drop_link(index, failure);
                    }
                }
                session.dispatch();
                link.take_usual(index, session);
            }
        }
        session.tick();

        let engine = &mut session.engine;
        let mut outbox = std::mem::take(&mut engine.out.orders);
        for (index, order) in outbox.drain(..) {
            if let Err(failure) = links[index as usize].send(index, order, engine) {
                engine.drop_link(index, failure);
            }
        }
        engine.out.orders = outbox;
        for (index, command) in std::mem::take(&mut engine.out.link_commands) {
            links[index as usize].command(index, command, engine);
        }
        engine.out.flushed();
    }

    /// Gives the collector what the engines wrote, and the observers what it makes of that.
    fn collect(&mut self, sessions: &mut [&mut Session]) {
        let reports = match (&mut self.in_step, &mut sessions[0].engine.journal.reader) {
            (Some(in_step), _) => {
                for (index, Session { engine, .. }) in sessions.iter_mut().enumerate() {
                    if let entries @ Some(_) = engine.journal.take_batch(true) {
                        threads::read(in_step, index, entries, &engine.membership.coordinator);
                    }
                }
                std::mem::take(&mut in_step.collector.reports)
            }
            (None, Reader::Here(collector)) => std::mem::take(&mut collector.reports),
            (None, _) => Vec::new(),
        };
        reports.iter().for_each(|report| self.show(report));
    }

    fn show(&self, report: &Report) {
        for mut observer in self.observers.iter().map(|observer| observer.lock()) {
            if !matches!(report, Report::Actions(_)) || observer.wants_actions() {
                report.show(&mut *observer);
            }
        }
    }

    fn conclude(&mut self, sessions: &mut [&mut Session]) -> Result<Summary, StartError> {
        if let Some(error) = sessions[0].engine.membership.coordinator.take_start_error() {
            return Err(error);
        }
        sessions.iter_mut().for_each(|session| session.engine.hand_over(true));
        self.collect(sessions);
        let summary = Arc::new(match &mut self.in_step {
            Some(in_step) => in_step.collector.summary(true),
            None => sessions[0].engine.summary(),
        });
        self.show(&Report::Finished(summary.clone()));
        Ok(Arc::unwrap_or_clone(summary))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use worker_sim::Simulator;

    use super::*;
    use crate::{
        policies::{HealthCheck, Level},
        report::Kind,
        runtime::controller::Controller,
    };

    #[test]
    fn a_controller_that_stands_still_blames_no_gpu() {
        for stops_at_ms in [3400, 8800, 9700] {
            let length = Duration::from_secs(12);
            let policy = HealthCheck::new(Level::Quick).lasting(length).unwrap();
            let workers = [Simulator::builder().gpus(2).build().unwrap()];
            let simulation = Controller::builder().health_check(&policy).simulation(workers);
            let (mut driver, mut sessions) = simulation.unwrap().start(policy);
            let session = &mut sessions[0];
            while session.engine.now < Time::ZERO + Duration::from_millis(stops_at_ms) {
                driver.turn(&mut [session]);
            }
            session.engine.set_time(session.engine.now + Duration::from_secs(3));
            while !session.engine.schedule.is_over() {
                driver.turn(&mut [session]);
            }
            let summary = driver.conclude(&mut [session]).unwrap();
            let mut kinds: Vec<_> = summary.findings.iter().map(|found| found.kind).collect();
            // A test whose turn fell in the pause has no result.
            kinds.retain(|&kind| kind != Kind::Incomplete);
            assert_eq!(kinds, [Kind::ControllerBound], "{stops_at_ms}\n{summary}");
        }
    }
}
