//! What one success tells, with impossible timings left out.

use clockwork_proto::{ActionKind, Reply};

use crate::GpuId;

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
    #[inline]
    pub fn from_reply(reply: &Reply, e2e_ns: u64) -> Self {
        let longest_ns = e2e_ns + e2e_ns / SLACK_SHARE + SLACK_NS;
        let (device_ns, copies_ns, clock_mhz) = match reply {
            Reply::LoadWeights(result) | Reply::EvictWeights(result) => {
                (result.timing.duration, None, 0)
            }
            Reply::Infer(result) => {
                let copies_ns =
                    (result.copy_input_timing.duration, result.copy_output_timing.duration);
                (result.exec_timing.duration, Some(copies_ns), result.gpu_clock)
            }
            _ => (0, None, 0),
        };
        let received_ns = reply.action_received();
        Self {
            e2e_ns,
            device_ns: (1..=longest_ns).contains(&device_ns).then_some(device_ns),
            is_impossible: device_ns > longest_ns,
            in_worker_ns: reply
                .result_sent()
                .checked_sub(received_ns)
                .filter(|&ns| received_ns != 0 && ns <= longest_ns),
            copies_ns: copies_ns.filter(|&(input, output)| {
                input.saturating_add(output).saturating_add(device_ns) <= longest_ns
            }),
            clock_mhz,
        }
    }
}
