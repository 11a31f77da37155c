//! Device times, and rates from them.

use std::collections::VecDeque;

use crate::driver::{Context, Event, Result, Stream};

/// Times work on the device.
pub struct Stopwatch {
    begin: Event,
    end: Event,
}

impl Stopwatch {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { begin: context.event()?, end: context.waking_event()? })
    }

    /// Queues the work that is to be timed, without waiting for it.
    pub fn around(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        stream.record(&self.begin)?;
        enqueue()?;
        stream.record(&self.end)
    }

    /// Waits for that work.
    pub fn elapsed_ns(&self) -> Result<u64> {
        self.end.wait()?;
        self.end.ns_since(&self.begin)
    }
}

/// A link's rate in its latest actions, so that one that was disturbed does not speak for it.
#[derive(Default)]
pub struct RecentRate(VecDeque<f64>);

impl RecentRate {
    const ACTIONS: usize = 15;

    /// Adds an action, and gives the median in GB/s.
    pub fn note(&mut self, bytes: u64, device_ns: u64) -> f64 {
        self.0.push_front(bytes as f64 / device_ns.max(1) as f64);
        self.0.truncate(Self::ACTIONS);
        let mut rates = Vec::from(self.0.clone());
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    }
}
