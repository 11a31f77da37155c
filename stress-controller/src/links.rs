//! Carries the engine's orders to workers and their answers back: a folder for each protocol. It
//! never decides what to send, and never judges what comes back.

pub(crate) mod clockwork;
#[cfg(feature = "http")]
pub(crate) mod servers;
#[cfg(feature = "sim")]
pub(crate) mod sim;

use std::{pin::Pin, task::Waker};

use crate::{
    engine::{Engine, Session},
    types::Time,
};

/// What could not be put back as it was found, and on which worker.
pub(crate) type Restoring<'a> = Pin<Box<dyn Future<Output = Vec<(u32, String)>> + Send + 'a>>;

/// All of an engine's connections, served by its driver's one task.
pub(crate) trait Links: Send {
    /// Feeds the session what has arrived, and has `task` woken when more does.
    fn receive(&mut self, session: &mut Session, task: &Waker);

    /// Carries out the engine's orders and commands. Returns whether nothing waits to be written.
    fn send(&mut self, engine: &mut Engine, task: &Waker) -> bool;

    /// After the run: puts the workers back as they were found, if they were changed.
    fn restore(&mut self) -> Option<Restoring<'_>> {
        None
    }
}

/// Reads the clock, and sets the engine's by it. Returns Unix time.
#[inline]
pub(crate) fn sync_clock(clock: &clockwork_io::Clock, engine: &mut Engine) -> u64 {
    let now_ns = clock.now_ns();
    engine.set_time(Time(now_ns - clock.started_ns()));
    now_ns
}
