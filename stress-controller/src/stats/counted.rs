//! What an inference server has counted for a model's Infers, which gives only their means.

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counted {
    pub count: u64,
    /// Queue, input copy, execution and output copy, summed over the Infers.
    pub parts_ns: [f64; 4],
    /// Execution, with a batch of Infers counted once.
    pub busy_ns: f64,
}

impl Counted {
    /// `None` if nothing was counted, or the counters started again.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let parts_ns = std::array::from_fn(|part| self.parts_ns[part] - earlier.parts_ns[part]);
        let count = self.count.checked_sub(earlier.count).filter(|&count| count > 0)?;
        let since = Self { count, parts_ns, busy_ns: self.busy_ns - earlier.busy_ns };
        let is_sound = parts_ns.iter().chain([&since.busy_ns]).all(|ns| (0.0..1e18).contains(ns));
        // No real Infer takes under a nanosecond, and no real server runs this many between two looks.
        (is_sound && since.device_mean_ns() >= 1.0 && count < 1 << 32).then_some(since)
    }

    pub fn device_mean_ns(&self) -> f64 {
        self.parts_ns[2] / self.count as f64
    }
}
