//! What a server counts for itself.

/// Sums over a model's Infers, which give only their means.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counted {
    pub count: u64,
    /// Queue, input copy, execution and output copy, summed over the Infers.
    pub parts_ns: [f64; 4],
    /// Execution, with a batch of Infers counted once.
    pub busy_ns: f64,
    /// Infers that a cache answered, which are in none of the above.
    pub cache_hits: u64,
    pub cache: Cache,
}

/// Where a model has a response cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Cache {
    #[default]
    None,
    Own,
    /// In a step, whose hits are not counted. Every request is new to it.
    InStep,
    /// The same, but requests come round again.
    InStepWithRepeats,
}

impl Counted {
    /// `None` if nothing was counted, or the counters started again.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let parts_ns = std::array::from_fn(|part| self.parts_ns[part] - earlier.parts_ns[part]);
        let count = self.count.checked_sub(earlier.count)?;
        let cache_hits = self.cache_hits.checked_sub(earlier.cache_hits)?;
        let busy_ns = self.busy_ns - earlier.busy_ns;
        let since = Self { count, parts_ns, busy_ns, cache_hits, ..*self };
        let is_sound = parts_ns.iter().chain([&since.busy_ns]).all(|ns| (0.0..1e18).contains(ns));
        // No real Infer takes under a nanosecond, and no real server runs this many between two looks.
        let has_changes = if count > 0 { since.device_mean_ns() >= 1.0 } else { cache_hits > 0 };
        (is_sound && has_changes && count.max(cache_hits) < 1 << 32).then_some(since)
    }

    pub fn device_mean_ns(&self) -> f64 {
        self.parts_ns[2] / self.count as f64
    }
}

/// A measure of a server's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gauge {
    ProcessTree,
    Process,
    Gpu,
    Machine,
}

impl Gauge {
    pub fn name(self) -> &'static str {
        match self {
            Self::ProcessTree => "process-tree",
            Self::Process => "process_resident_memory_bytes",
            Self::Gpu => "nv_gpu_memory_used_bytes",
            Self::Machine => "nv_cpu_memory_used_bytes",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::ProcessTree | Self::Process => "the server's memory",
            Self::Gpu => "GPU memory",
            Self::Machine => "the whole machine's memory",
        }
    }

    pub fn least_steps(self) -> usize {
        if self == Self::Machine { 9 } else { 4 }
    }
}

pub(crate) type Readings = Vec<(Gauge, u64)>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum GaugeError {
    #[error("its metrics page {0}")]
    Page(String),
    #[error("there is no process {0} on this machine")]
    NoProcess(u32),
    #[error("the processes cannot be listed: {0}")]
    Processes(String),
    #[error("{0:?} stayed loaded, since another model needed it")]
    StillLoaded(String),
}
