//! Shares a run's workers among engines, one to a thread, with the collector on one more.

use std::{
    fmt, io,
    num::NonZero,
    ops::Range,
    panic::resume_unwind,
    str::FromStr,
    sync::Arc,
    thread::{self, Scope, ScopedJoinHandle},
};

use crossbeam_channel::{Receiver, Select};
use tokio_util::sync::CancellationToken;

use super::{
    driver::{Driver, Outlet, Part},
    observer::Observers,
};
use crate::{
    collector::{Collector, Entry, InStep},
    engine::{Coordinator, Policy},
    report::Summary,
    types::{Capabilities, ConfigError, StartError, Time},
};

const MAX_THREADS: usize = 256;
/// Sixteen workers of eight H200s ask for 320,000 actions a second, and four servers can ask for as
/// much CPU. Either leaves a core room for bursts.
const WORKERS_PER_THREAD: usize = 16;
const SERVERS_PER_THREAD: usize = 4;
/// An engine that is this many batches ahead of the collector waits for it.
const MAX_UNREAD_BATCHES: usize = 32;

/// How many threads share a run's workers. It parses from and prints as `auto` or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threads {
    /// One for every 16 workers or 4 servers, up to the cores that the process may use.
    Auto,
    /// This many, from 1 to 256, but no more than there are workers.
    Count(usize),
}

impl Threads {
    pub(super) fn checked(self) -> Result<Self, ConfigError> {
        match self {
            Self::Count(count) if !(1..=MAX_THREADS).contains(&count) => Err(ConfigError::new(
                "threads",
                format!("expected auto, or a number of threads from 1 to {MAX_THREADS}"),
            )),
            _ => Ok(self),
        }
    }

    fn count(self, workers: usize, capabilities: &Capabilities, cores: usize) -> usize {
        let each = if !capabilities.is_server() { WORKERS_PER_THREAD } else { SERVERS_PER_THREAD };
        match self {
            Self::Auto => workers.div_ceil(each).min(cores).min(MAX_THREADS),
            Self::Count(count) => count.min(workers),
        }
    }

    /// A policy for each thread, or this one alone if it does not opt in.
    pub(super) fn policies<P: Policy>(
        self,
        policy: P,
        workers: usize,
        capabilities: &Capabilities,
    ) -> Vec<P> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let mut policies = vec![policy];
        while policies.len() < self.count(workers, capabilities, cores)
            && let Some(fork) = policies[0].fork()
        {
            policies.push(fork);
        }
        policies
    }
}

impl FromStr for Threads {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim() {
            text if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            text => Self::Count(text.parse().unwrap_or(0)).checked(),
        }
    }
}

impl fmt::Display for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Count(count) => count.fmt(f),
        }
    }
}

/// Gives the first policy back the others.
pub(super) fn join<P: Policy>(policies: impl Iterator<Item = P>) -> P {
    let joined = policies.reduce(|mut first, fork| {
        first.join(fork);
        first
    });
    joined.expect("a run has at least one policy")
}

/// Each thread's workers.
pub(super) fn shares(workers: usize, threads: usize) -> Vec<Range<usize>> {
    let start = |thread: usize| (thread * workers).div_ceil(threads);
    (0..threads).map(|thread| start(thread)..start(thread + 1)).collect()
}

/// Dropping this, or a panic on any of its threads, ends them all.
pub(super) async fn run(
    parts: Vec<Part>,
    collector: Collector,
    mut observers: Observers,
) -> Result<Summary, StartError> {
    let abandoned = CancellationToken::new();
    let _abandon_on_drop = abandoned.clone().drop_guard();
    let coordinator = parts[0].session.lock().engine.membership.coordinator.clone();
    let running = tokio::task::spawn_blocking(move || {
        let collector = thread::scope(|scope| {
            let engines = abandoned.child_token();
            let _end_engines = engines.clone().drop_guard();
            let spawned = parts.into_iter().map(|part| spawn(scope, part, engines.clone()));
            let (threads, batches): (Vec<_>, Vec<_>) = spawned.collect::<io::Result<_>>()?;
            let collector = collect(&batches, collector, &coordinator, &mut observers);
            threads
                .into_iter()
                .for_each(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            Ok(collector)
        });
        let mut collector = collector.map_err(StartError::System)?;
        if abandoned.is_cancelled() {
            return Err(StartError::System(io::ErrorKind::Interrupted.into()));
        }
        let outcome =
            coordinator.take_start_error().map_or_else(|| Ok(collector.summary(true)), Err);
        let outcome = observers.finish(outcome);
        observers.join();
        outcome.map(Arc::unwrap_or_clone)
    });
    running.await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        Err(error) => Err(StartError::System(error.into())),
    })
}

type Batches = Receiver<Vec<(Time, Entry)>>;

/// Starts an engine's thread, which ends at once when `ended` is cancelled.
fn spawn<'a>(
    scope: &'a Scope<'a, '_>,
    part: Part,
    ended: CancellationToken,
) -> io::Result<(ScopedJoinHandle<'a, ()>, Batches)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (sender, batches) = crossbeam_channel::bounded(MAX_UNREAD_BATCHES);
    let mut driver = {
        let _entered = runtime.enter();
        Driver::new(part, Outlet::Collector(sender))?
    };
    let thread = thread::Builder::new().name("engine".into()).spawn_scoped(scope, move || {
        // As a task, since waking the future of `block_on` itself costs a system call each time.
        let task = runtime.spawn(ended.clone().run_until_cancelled_owned(async move {
            driver.run_until(|_| false).await;
            driver.wind_up().await;
        }));
        let outcome = runtime.block_on(task);
        // A name lookup that hangs should not hold up the end.
        runtime.shutdown_background();
        if let Err(error) = outcome {
            ended.cancel();
            resume_unwind(error.into_panic());
        }
    })?;
    Ok((thread, batches))
}

/// Reads until every engine has ended.
fn collect(
    engines: &[Batches],
    collector: Collector,
    coordinator: &Coordinator,
    observers: &mut Observers,
) -> Collector {
    let mut in_step = InStep::new(collector, engines.len());
    loop {
        let (awaited, mut select) = (Vec::from_iter(in_step.awaited()), Select::new());
        if awaited.is_empty() {
            return in_step.collector;
        }
        awaited.iter().for_each(|&engine| _ = select.recv(&engines[engine]));
        let ready = select.select();
        let engine = awaited[ready.index()];
        read(&mut in_step, engine, ready.recv(&engines[engine]).ok(), coordinator);
        in_step.collector.reports.drain(..).for_each(|report| observers.publish(report));
    }
}

/// Passes on the pauses that a window asks for.
pub(super) fn read(
    in_step: &mut InStep,
    engine: usize,
    entries: Option<Vec<(Time, Entry)>>,
    coordinator: &Coordinator,
) {
    if in_step.read(engine, entries) {
        for engine in 0..in_step.engines() {
            coordinator.pause(engine, in_step.collector.take_pauses(engine));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_keeps_a_small_fleet_on_one_thread_and_a_large_one_within_the_cores() {
        let auto = |workers, capabilities| Threads::Auto.count(workers, &capabilities, 8);
        assert_eq!([1, 16, 17, 1000].map(|count| auto(count, Capabilities::WORKER)), [1, 1, 2, 8]);
        assert_eq!([4, 5].map(|count| auto(count, Capabilities::SERVER)), [1, 2]);
        assert_eq!(Threads::Count(12).count(3, &Capabilities::WORKER, 2), 3);
    }

    #[test]
    fn shares_lie_end_to_end_and_differ_by_one_at_most() {
        assert_eq!(shares(10, 4), [0..3, 3..5, 5..8, 8..10]);
    }
}
