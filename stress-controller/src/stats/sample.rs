//! What one success tells, with impossible timings left out.

use clockwork_proto::ActionKind;

use crate::types::{GpuId, Observation};

/// Device and host clocks differ a little, so a part may exceed the whole by this much.
const SLACK_NS: u64 = 20_000;
const SLACK_SHARE: u64 = 100;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub gpu: GpuId,
    /// Which of the settings' models.
    pub entry: u32,
    pub kind: ActionKind,
    /// The batch size that ran, padding included; 0 unless it is an Infer.
    pub batch: u32,
    /// 0 if unknown.
    pub profiled_ns: u64,
    /// Whether a load was outstanding on the GPU at any time while this was.
    pub beside_load: bool,
    pub measured: Measured,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Measured {
    pub e2e_ns: u64,
    pub device_ns: Option<u64>,
    /// The worker gave a device time longer than the whole action took.
    pub is_impossible: bool,
    /// From the worker's receipt of the action to its sending the result.
    pub in_worker_ns: Option<u64>,
    /// An Infer's input and output copies.
    pub copies_ns: Option<(u64, u64)>,
    /// 0 if unknown.
    pub clock_mhz: u32,
}

impl Measured {
    #[inline(always)]
    pub fn new(seen: &Observation, e2e_ns: u64) -> Self {
        let longest_ns = e2e_ns + e2e_ns / SLACK_SHARE + SLACK_NS;
        let device_ns = seen.device_ns.unwrap_or(0);
        Self {
            e2e_ns,
            device_ns: seen.device_ns.filter(|&ns| ns <= longest_ns),
            is_impossible: device_ns > longest_ns,
            in_worker_ns: seen.in_worker_ns.filter(|&ns| ns <= longest_ns),
            copies_ns: seen.copies_ns.filter(|&(input, output)| {
                input.saturating_add(output).saturating_add(device_ns) <= longest_ns
            }),
            clock_mhz: seen.clock_mhz.unwrap_or(0),
        }
    }
}
