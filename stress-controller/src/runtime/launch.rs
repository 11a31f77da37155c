//! Makes a run in real time ready: its links, and an engine for each thread.

use std::{ops::Range, pin::Pin, sync::Arc};

use clockwork_io::{Clock, reserve_open_files};
use parking_lot::Mutex;

use super::{
    builder::Builder,
    controller::Controller,
    driver::{Driver, Outlet, Part},
    observer::Observers,
    threads,
};
use crate::{
    collector::Collector,
    engine::{Engine, Session},
    links::{Links, clockwork::tcp::TcpLinks},
    report::Summary,
    types::StartError,
};

/// A runtime's and a timer's.
const FILES_PER_THREAD: usize = 8;

pub(super) type Sessions = Vec<Arc<Mutex<Session>>>;
/// Boxed here, so that it is compiled here and not in the caller's crate.
pub(super) type Starting<T> = Pin<Box<dyn Future<Output = Result<T, StartError>> + Send>>;

/// All that a run needs but its engines, which are for its policies to take.
pub(super) struct Launch {
    controller: Controller,
    links: Vec<Box<dyn Links>>,
    pub clock: Clock,
    observers: Observers,
    /// `None` if the only engine has it.
    collector: Option<Collector>,
}

impl Launch {
    pub fn prepare(mut controller: Controller, threads: usize) -> Starting<(Self, Vec<Engine>)> {
        Box::pin(async move {
            let Controller { builder, capabilities, stop, .. } = &mut controller;
            reserve_open_files(builder.workers.len() + FILES_PER_THREAD * (threads - 1))
                .map_err(StartError::System)?;
            let (clock, mut observers) = (Clock::start(), Observers::new());
            let names: Vec<_> = builder.workers.iter().map(ToString::to_string).collect();
            let shares = threads::shares(names.len(), threads);
            // Only servers are asked anything before the engine runs. Other runs end with a summary.
            let interrupt =
                if !capabilities.is_server() { Default::default() } else { stop.clone() };
            let opened = interrupt.run_until_cancelled(open_links(builder, &shares, clock)).await;
            let (links, notes) = opened.unwrap_or_else(|| {
                let stopped = |name: &String| (name.clone(), "the run was told to stop".into());
                Err(StartError::Unreachable { workers: names.iter().map(stopped).collect() })
            })?;
            let (mut engines, collector) =
                builder.engines(names, &shares, *capabilities, clock.started_ns());
            notes.iter().for_each(|note| engines[0].journal.note(note));
            observers.start(std::mem::take(&mut builder.observers)).map_err(StartError::System)?;
            Ok((Self { controller, links, clock, observers, collector }, engines))
        })
    }

    /// Runs them to the end.
    pub fn run(self, sessions: Sessions) -> Starting<Summary> {
        Box::pin(async move {
            match self.into_parts(sessions) {
                (parts, observers, Some(collector)) => {
                    threads::run(parts, collector, observers).await
                }
                (mut parts, observers, None) => {
                    let mut driver = Self::alone(parts.remove(0), observers)?;
                    driver.run_until(|_| false).await;
                    driver.conclude().await
                }
            }
        })
    }

    /// The driver of a run that was prepared for one thread.
    pub fn into_driver(self, session: Arc<Mutex<Session>>) -> Result<Driver, StartError> {
        let (mut parts, observers, _) = self.into_parts(vec![session]);
        Self::alone(parts.remove(0), observers)
    }

    fn alone(part: Part, observers: Observers) -> Result<Driver, StartError> {
        Driver::new(part, Outlet::Observers(observers)).map_err(StartError::System)
    }

    fn into_parts(self, sessions: Sessions) -> (Vec<Part>, Observers, Option<Collector>) {
        let Self { controller: Controller { stop, mut signal, .. }, links, clock, .. } = self;
        // Messages are for the first policy.
        let part = |(session, links)| Part {
            session,
            links,
            clock,
            signal: std::mem::take(&mut signal),
            stop: stop.clone(),
        };
        (sessions.into_iter().zip(links).map(part).collect(), self.observers, self.collector)
    }
}

/// Servers may be asked for their models, which then join the settings, with notes.
async fn open_links(
    builder: &mut Builder,
    shares: &[Range<usize>],
    clock: Clock,
) -> Result<(Vec<Box<dyn Links>>, Vec<String>), StartError> {
    #[cfg(feature = "http")]
    if builder.workers.iter().any(crate::types::Endpoint::is_server) {
        let Builder { workers, servers, settings, .. } = builder;
        return crate::links::servers::open(workers, shares, servers, settings, clock).await;
    }
    let links = |share: &Range<usize>| {
        let workers = builder.workers[share.clone()].to_vec();
        Box::new(TcpLinks::new(workers, builder.access.clone(), clock)) as _
    };
    Ok((shares.iter().map(links).collect(), Vec::new()))
}
