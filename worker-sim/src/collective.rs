//! `allreduce` and `network`. Workers do not reach each other: each replies with what its own faults
//! allow, and the controller takes the worst of a group's replies.

use clockwork_proto::{Status, Timing};
use gpu_health::{
    Test,
    collective::{Measured, Message, Order, Reply, SOCKETS},
};
use worker_core::{Done, Failure};

use crate::{burn, device::SimulatedDevice, fault::Kind, ports};

const MS: u64 = 1_000_000;
const PREPARE_NS: u64 = 10 * MS;

impl SimulatedDevice {
    /// When the lane is free again, and the outcome.
    pub fn collective<M>(
        &mut self,
        test: Test,
        gpu: u32,
        at_ns: u64,
        input: &[u8],
    ) -> (u64, Result<Done<M>, Failure>) {
        // The id tells the others whether its maker is behind the slow uplink.
        let own_id = vec![u8::from(self.planted.is_active(Kind::SlowUplink, 0, at_ns))];
        let (duration_ns, reply) = match Order::read(input, self.cards.len()) {
            Err(why) => return (at_ns, Err(Failure::new(Status::RUNTIME_ERROR, why))),
            Ok(Order::Prepare { gpus, makes_id, .. }) => {
                self.prepared = gpus;
                (PREPARE_NS, Reply::Ready(if makes_id { own_id } else { Vec::new() }))
            }
            Ok(_) if self.prepared.is_empty() => (0, Reply::Failed("it was not prepared".into())),
            Ok(Order::Run { id, measure_ms, limit_ms, .. }) => {
                let gpus = std::mem::take(&mut self.prepared);
                if self.struck(Kind::HungTest, test, &gpus, at_ns).is_empty() {
                    let measured = self.measure(test, &gpus, id != own_id, at_ns);
                    for &gpu in &gpus {
                        self.cards[gpu as usize].working_until_ns = at_ns + measure_ms * MS;
                    }
                    (measure_ms * MS, Reply::Measured(measured))
                } else {
                    (
                        limit_ms * MS,
                        Reply::Failed(format!(
                            "it hung, and was ended after {} s",
                            limit_ms / 1000
                        )),
                    )
                }
            }
        };
        let (exec, clock_mhz) = (Timing::lasting(at_ns, duration_ns), self.clock_mhz(gpu, at_ns));
        let done = Done::Inferred {
            copy_input: Timing::lasting(exec.begin, 0),
            exec,
            copy_output: Timing::lasting(exec.end, 0),
            clock_mhz: (clock_mhz, clock_mhz),
            output: reply.encode().into(),
        };
        (exec.end, Ok(done))
    }

    /// Those of the cards that such a fault strikes in this trial.
    fn struck(&mut self, kind: Kind, test: Test, gpus: &[u32], at_ns: u64) -> Vec<u32> {
        let is_struck = |&gpu: &u32| {
            !self
                .planted
                .strikes_where(gpu, at_ns, |it| it.kind == kind && it.strikes_test(test))
                .is_empty()
        };
        gpus.iter().copied().filter(is_struck).collect()
    }

    fn measure(&mut self, test: Test, gpus: &[u32], crosses_uplink: bool, at_ns: u64) -> Measured {
        let wrong_on = self.struck(Kind::WrongResult, test, gpus, at_ns);
        let is_network = test == Test::Network;
        let has = |kind, gpu| is_network && self.planted.is_active(kind, gpu, at_ns);
        let slowdown = |&gpu: &u32| {
            let causes = [(Kind::PortDown, 2.0), (Kind::SlowPort, 4.0), (Kind::Sockets, 10.0)];
            let own = causes.into_iter().filter(|&(kind, _)| has(kind, gpu)).map(|it| it.1);
            own.product::<f64>() * self.slowdown(test, gpu, at_ns)
        };
        let uplink = if crosses_uplink { 4.0 } else { 1.0 };
        let (transport, latency_ns) = match is_network {
            false => ("P2P", 15_000),
            true if has(Kind::Sockets, 0) => (SOCKETS, 120_000),
            true => ("IB", 30_000),
        };
        let ports = gpus.iter().filter(|_| transport == "IB").take(8).map(|&gpu| ports::name(gpu));
        Measured {
            gb_s: burn::rate(test) / gpus.iter().map(slowdown).fold(uplink, f64::max),
            latency_ns,
            wrong: wrong_on.first().map(|gpu| format!("GPU {gpu} got a sum with bits 0x10 wrong")),
            wrong_on,
            transport: Some(transport.into()),
            is_forced: false,
            ports: ports.collect(),
        }
    }
}
