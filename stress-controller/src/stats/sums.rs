//! Sums over like successes, which is all that is kept of them for each action.

use super::sample::Sample;

/// Which part of the run some successes belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stretch {
    EarlyWarmUp,
    LateWarmUp,
    Measured,
    /// Measured, but a burn-in test's, or close enough behind one to have been slowed by it.
    Burning,
    /// Answers in the drain to requests that were due before it. They are judged and not counted.
    Overrun,
}

impl Stretch {
    #[inline]
    pub fn is_counted(self) -> bool {
        matches!(self, Self::Measured | Self::Burning)
    }
}

/// What successes of one kind must have in common to be summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Likeness {
    pub entry: u32,
    pub batch: u32,
    pub profiled_ns: u64,
    pub stretch: Stretch,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Extremes {
    pub min: u64,
    pub max: u64,
}

impl Extremes {
    const NONE: Self = Self { min: u64::MAX, max: 0 };

    #[inline(always)]
    fn add(&mut self, ns: u64) {
        (self.min, self.max) = (self.min.min(ns), self.max.max(ns));
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeviceSums {
    pub count: u64,
    pub ns: u64,
    pub squares: f64,
}

/// Over those that carry the worker's timestamps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StampedSums {
    pub e2e_ns: u64,
    pub in_worker_ns: u64,
    pub device_ns: u64,
}

/// No time is longer than its action took, so none of these can overflow in a window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sums {
    pub like: Likeness,
    pub count: u64,
    pub e2e_ns: u64,
    pub e2e: Extremes,
    pub device: Extremes,
    pub stamped: StampedSums,
    pub beside_load: DeviceSums,
    pub alone: DeviceSums,
    pub clocks: u64,
    pub clock_mhz: u64,
}

impl Sums {
    pub fn new(like: Likeness) -> Self {
        let (e2e, device) = (Extremes::NONE, Extremes::NONE);
        let (count, e2e_ns, stamped, beside_load, alone, clocks, clock_mhz) = Default::default();
        Self { like, count, e2e_ns, e2e, device, stamped, beside_load, alone, clocks, clock_mhz }
    }

    #[inline(always)]
    pub fn add(&mut self, Sample { measured, beside_load, .. }: &Sample) {
        self.count += 1;
        self.e2e_ns += measured.e2e_ns;
        self.e2e.add(measured.e2e_ns);
        if let Some(ns) = measured.device_ns {
            let side = if *beside_load { &mut self.beside_load } else { &mut self.alone };
            // From a signed integer it takes one instruction.
            let float = ns as i64 as f64;
            (side.count, side.ns) = (side.count + 1, side.ns + ns);
            side.squares += float * float;
            self.device.add(ns);
        }
        if let Some(in_worker_ns) = measured.in_worker_ns {
            let device_ns = measured.device_ns.unwrap_or(0);
            self.stamped.e2e_ns += measured.e2e_ns;
            self.stamped.in_worker_ns += in_worker_ns.max(device_ns);
            self.stamped.device_ns += device_ns;
        }
        if measured.clock_mhz != 0 {
            self.clocks += 1;
            self.clock_mhz += u64::from(measured.clock_mhz);
        }
    }

    pub fn device_count(&self) -> u64 {
        self.alone.count + self.beside_load.count
    }

    pub fn device_ns(&self) -> u64 {
        self.alone.ns + self.beside_load.ns
    }
}
