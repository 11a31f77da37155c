//! The fleet's ids, and what is known of a model.

use std::time::Duration;

/// One GPU of the fleet. It keeps its id when its worker reconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuId(pub(crate) u32);

impl GpuId {
    /// Counts from 0 without gaps, so it can index a `Vec`.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One copy of a model, the same on every worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelId(pub(crate) u32);

impl ModelId {
    /// Counts from 0 without gaps: every model's first copy, then every second copy, and so on.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Whether a GPU holds a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// It does not.
    Absent,
    /// A load is outstanding.
    Loading,
    /// It does.
    Resident,
    /// An evict is outstanding.
    Evicting,
    /// A timeout or an error left it in doubt, or the GPU is gone. The controller asks the worker,
    /// and then calls [`Policy::residency_changed`](crate::Policy::residency_changed).
    Unknown,
}

/// A model's sizes and promised times, as one worker gave them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub(crate) input_bytes: u64,
    pub(crate) output_bytes: u64,
    /// As on the wire, 0 stands for unknown in these three.
    pub(crate) pages: u32,
    pub(crate) load_ns: u64,
    pub(crate) exec_ns: Vec<(u32, u64)>,
}

fn known(time_ns: u64) -> Option<Duration> {
    (time_ns != 0).then(|| Duration::from_nanos(time_ns))
}

impl Profile {
    /// The size of one input.
    pub fn input_bytes(&self) -> u64 {
        self.input_bytes
    }

    /// The size of one output.
    pub fn output_bytes(&self) -> u64 {
        self.output_bytes
    }

    /// The cache pages that one copy takes, if the worker says.
    pub fn pages(&self) -> Option<u32> {
        (self.pages != 0).then_some(self.pages)
    }

    /// The promised load time, if there is one.
    pub fn load_time(&self) -> Option<Duration> {
        known(self.load_ns)
    }

    /// The supported batch sizes, ascending. A batch in between is padded to the next.
    pub fn batch_sizes(&self) -> impl Iterator<Item = u32> + '_ {
        self.exec_ns.iter().map(|&(size, _)| size)
    }

    /// The promised execution time of a batch, padding included, if there is one.
    pub fn exec_time(&self, batch: u32) -> Option<Duration> {
        known(self.padded(batch)?.1)
    }

    #[inline]
    pub(crate) fn padded(&self, batch: u32) -> Option<(u32, u64)> {
        self.exec_ns.iter().copied().find(|&(size, _)| size >= batch && batch > 0)
    }
}
