//! The burn-in tests, as models whose Infers take as long as their work would.

use clockwork_proto::{ActionKind, Timing};
use gpu_health::{Test, WRONG_ON_EVERY_SM, WRONG_RESULT, collective::MESSAGE_BYTES};
use worker_core::{Failure, ModelProfile};

use crate::{device::SimulatedDevice, fault::Kind};

const ACTION_NS: u64 = 50_000_000;
/// The power cap lets go this long after the arithmetic that called for it.
const CAPPED_FOR_NS: u64 = 300_000_000;

/// Operations or bytes in a nanosecond, on a sound card.
pub(crate) fn rate(test: Test) -> f64 {
    match test {
        Test::Bf16 | Test::Fp16 => 100e3,
        Test::Fp8 | Test::Int8 => 200e3,
        Test::Tf32 => 50e3,
        Test::Fp32 | Test::Fp64Tensor => 14e3,
        Test::Fp64 => 7e3,
        Test::Functions => 400.0,
        Test::OnChip => 4000.0,
        Test::Memory => 800.0,
        Test::Pcie => 12.0,
        Test::Nvlink => 140.0,
        Test::HostCopies => 6.0,
        Test::Allreduce => 120.0,
        Test::Network => 40.0,
    }
}

pub(crate) fn work(test: Test) -> u64 {
    (rate(test) * ACTION_NS as f64) as u64
}

/// Every test's. Its Infers promise no time.
pub(crate) fn profile(test: Test) -> ModelProfile {
    let bytes = if test.is_collective() { MESSAGE_BYTES as u64 } else { 0 };
    let (weights_bytes, load_ns, exec_ns) = (1, 1_400_000, vec![(1, 0)]);
    ModelProfile { input_bytes: bytes, output_bytes: bytes, weights_bytes, load_ns, exec_ns }
}

impl SimulatedDevice {
    pub fn why_skipped(&self, test: Test, gpu: u32, now_ns: u64) -> Option<&'static str> {
        if matches!(test, Test::Nvlink | Test::HostCopies | Test::Allreduce)
            && self.cards.len() == 1
        {
            return Some("there is no other GPU");
        }
        let mut faults = self.planted.active(Kind::SkipTest, gpu, now_ns);
        faults.any(|fault| fault.strikes_test(test)).then_some("the card lacks it")
    }

    /// How many times longer than on a sound card the test takes.
    pub fn slowdown(&self, test: Test, gpu: u32, now_ns: u64) -> f64 {
        let faults = self.planted.active(Kind::SlowTest, gpu, now_ns);
        faults.filter(|fault| fault.strikes_test(test)).map(|fault| 1.0 + fault.by).product()
    }

    /// In GB/s to each of a few peers. A pair is as slow as its slower end.
    pub fn peer_rates(&self, gpu: u32, now_ns: u64) -> impl Iterator<Item = (u32, f64)> {
        const MOST_PEERS: usize = 15;
        let own = self.slowdown(Test::Nvlink, gpu, now_ns);
        let peers = (0..self.cards.len() as u32).filter(move |&peer| peer != gpu).take(MOST_PEERS);
        peers.map(move |peer| {
            (peer, rate(Test::Nvlink) / own.max(self.slowdown(Test::Nvlink, peer, now_ns)))
        })
    }

    /// When the lane is free again, and the time that is counted.
    pub fn burn(&mut self, test: Test, gpu: u32, at_ns: u64) -> (u64, Result<Timing, Failure>) {
        if self.why_skipped(test, gpu, at_ns).is_some() {
            return (at_ns + ACTION_NS, Ok(Timing::lasting(at_ns, 0)));
        }
        let mut slowdown = self.slowdown(test, gpu, at_ns);
        if test == Test::Nvlink {
            let rates: Vec<_> = self.peer_rates(gpu, at_ns).map(|(_, rate)| rate).collect();
            slowdown = rate(Test::Nvlink) * rates.len() as f64 / rates.iter().sum::<f64>();
        }
        // As on a real board, cards share their links' switches.
        let (user, until_ns) = self.links_in_use;
        if test.is_link() && user != gpu && at_ns < until_ns {
            slowdown *= 2.0;
        }
        let sound_ns = (ACTION_NS as f64 * slowdown).min(1e15) as u64;
        let exec = self.timing(gpu, ActionKind::Infer, at_ns, sound_ns);
        // Only one of the two directions is counted.
        let end_ns = if matches!(test, Test::Pcie | Test::HostCopies) {
            exec.end.saturating_add(exec.duration)
        } else {
            exec.end
        };
        let card = &mut self.cards[gpu as usize];
        match test {
            _ if test.is_link() => self.links_in_use = (gpu, end_ns),
            _ if test.is_copy() => {}
            _ if test == Test::Memory => card.memory_actions += 1,
            _ => card.capped_until_ns = end_ns.saturating_add(CAPPED_FOR_NS),
        }
        card.has_copied_to_peers |= test == Test::Nvlink;
        (end_ns, self.wrong_result(test, gpu, at_ns).map_or(Ok(exec), Err))
    }

    fn wrong_result(&mut self, test: Test, gpu: u32, at_ns: u64) -> Option<Failure> {
        let is_arithmetic = !test.is_copy() && test != Test::Memory;
        let kinds = &[Kind::WrongResult, Kind::UntriedKernel][..1 + usize::from(is_arithmetic)];
        let strikes = self.planted.strikes_where(gpu, at_ns, |fault| {
            kinds.contains(&fault.kind) && fault.strikes_test(test)
        });
        let (status, what) = match strikes.first()?.kind {
            Kind::UntriedKernel => (WRONG_ON_EVERY_SM, "every SM gave the same wrong answer"),
            _ if is_arithmetic => {
                (WRONG_RESULT, "SM 17 gave a wrong answer; with seed 4242 again, it repeated")
            }
            _ if test == Test::Memory => {
                (WRONG_RESULT, "address 0x2a4000 has bits 0x10 wrong, and a second read agrees")
            }
            _ => (WRONG_RESULT, "a copy arrived with bits 0x10 wrong"),
        };
        Some(Failure::new(status, format!("{test}: {what}")))
    }
}
