//! Runs a session in virtual time.

use std::{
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
};
use crate::{
    engine::{Engine, Policy, Session},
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
    #[doc(hidden)]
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
    #[doc(hidden)]
    pub fn bandwidth(self, bytes_per_second: f64) -> Self {
        Self { bytes_per_second, ..self }
    }

    /// Something that can stop the run, as from an observer.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Runs the policy to the end of the duration, or until it finishes. With neither, it never returns.
    pub fn run<P: Policy>(self, policy: P) -> Result<(Summary, P), StartError> {
        let (mut driver, mut session) = self.start(policy);
        while !session.engine.schedule.is_over() {
            driver.turn(&mut session);
        }
        Ok((driver.conclude(&mut session.engine)?, session.policy))
    }

    /// Runs async code that holds a [`Handle`], and finishes the run when it returns.
    ///
    /// It needs no runtime. Time moves on whenever the code waits, so it should wait only for what
    /// the handle gives it, such as [`Handle::sleep_until`]; join futures instead of spawning them.
    pub fn run_async<T>(
        self,
        code: impl AsyncFnOnce(Handle) -> T,
    ) -> Result<(Summary, T), StartError> {
        let (mut driver, mut session) = self.start(Relay::default());
        while !session.engine.schedule.has_started() && !session.engine.schedule.is_over() {
            driver.turn(&mut session);
        }
        if let Some(error) = session.engine.schedule.start_error.take() {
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
                    publish.send_replace(Some(driver.conclude(&mut session.engine)?));
                } else {
                    driver.turn(session);
                }
            }
        }
    }

    fn start<P: Policy>(mut self, policy: P) -> (VirtualDriver, Session<P>) {
        let (capabilities, settings) = (self.capabilities(), &mut self.builder.settings);
        settings.batch = settings.batch.max(policy.largest_batch());
        let workers = self.workers.iter().flat_map(VirtualWorker::fleet);
        let workers =
            workers.map(|worker| Box::new(WorkerLink::new(worker, self.bytes_per_second)) as _);
        let servers = self.servers.into_iter().zip(settings.seed << 16..);
        let servers = servers.map(|(server, seed)| Box::new(ServerLink::new(server, seed)) as _);
        let links: Vec<_> = workers.chain(servers).collect();
        let names = (0..links.len()).map(|index| format!("sim-{index}")).collect();
        let session = Session::new(self.builder.engine(names, capabilities, EPOCH_NS), policy);
        (VirtualDriver { links, observers: self.builder.observers, stopper: self.stopper }, session)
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
    observers: Vec<SharedObserver>,
    stopper: Stopper,
}

impl VirtualDriver {
    /// Moves time on to when something is next due, and does it.
    fn turn<P: Policy>(&mut self, session: &mut Session<P>) {
        let engine = &mut session.engine;
        if self.stopper.0.is_cancelled() {
            engine.stop();
        }
        if engine.events.is_empty() && engine.outbox.is_empty() && engine.link_commands.is_empty() {
            engine.set_time(
                self.links.iter().map(|link| link.due()).fold(engine.next_deadline(), Time::min),
            );
        }
        session.dispatch();
        let now = session.engine.now;
        for (link, index) in self.links.iter_mut().zip(0..).filter(|(link, _)| link.due() <= now) {
            while let Some(received) = link.receive(index, &mut session.engine).transpose() {
                match received {
                    Ok(answer) => session.engine.answered(index, answer),
                    Err(failure) => {
                        link.command(index, LinkCommand::Disconnect, &mut session.engine);
                        session.engine.drop_link(index, failure);
                    }
                }
                session.dispatch();
            }
        }
        session.tick();

        let engine = &mut session.engine;
        let mut outbox = std::mem::take(&mut engine.outbox);
        for (index, order) in outbox.drain(..) {
            if let Err(failure) = self.links[index as usize].send(index, order, engine) {
                engine.drop_link(index, failure);
            }
        }
        engine.outbox = outbox;
        for (index, command) in std::mem::take(&mut engine.link_commands) {
            self.links[index as usize].command(index, command, engine);
        }
        engine.flushed();
        engine.reporter.reports.drain(..).for_each(|report| self.show(&report));
    }

    fn show(&self, report: &Report) {
        for mut observer in self.observers.iter().map(|observer| observer.lock()) {
            if !matches!(report, Report::Actions(_)) || observer.wants_actions() {
                report.show(&mut *observer);
            }
        }
    }

    fn conclude(&self, engine: &mut Engine) -> Result<Summary, StartError> {
        if let Some(error) = engine.schedule.start_error.take() {
            return Err(error);
        }
        let summary = engine.summary(None);
        self.show(&Report::Finished(Box::new(summary.clone())));
        Ok(summary)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use worker_sim::Simulator;

    use super::*;
    use crate::{
        policies::{HealthCheck, Level},
        report::kind::Kind,
        runtime::controller::Controller,
    };

    #[test]
    fn a_controller_that_stands_still_blames_no_gpu() {
        for stops_at_ms in [3400, 8800, 9700] {
            let length = Duration::from_secs(12);
            let policy = HealthCheck::new(Level::Quick).lasting(length).unwrap();
            let workers = [Simulator::builder().gpus(2).build().unwrap()];
            let simulation = Controller::builder().health_check(&policy).simulation(workers);
            let (mut driver, mut session) = simulation.unwrap().start(policy);
            while session.engine.now < Time::ZERO + Duration::from_millis(stops_at_ms) {
                driver.turn(&mut session);
            }
            session.engine.set_time(session.engine.now + Duration::from_secs(3));
            while !session.engine.schedule.is_over() {
                driver.turn(&mut session);
            }
            let summary = driver.conclude(&mut session.engine).unwrap();
            let mut kinds: Vec<_> = summary.findings.iter().map(|found| found.kind).collect();
            // A test whose turn fell in the pause has no result.
            kinds.retain(|&kind| kind != Kind::Incomplete);
            assert_eq!(kinds, [Kind::ControllerBound], "{stops_at_ms}\n{summary}");
        }
    }
}
