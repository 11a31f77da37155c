//! Sends a pattern to the host and back, and checks what returns.

use gpu_health::Facts;

use super::{
    Action, Check, Stop, TRANSFER_BYTES, TRANSFERS,
    patterns::{Finding, Pattern, Span, Sweeper},
    set_up,
    stopwatch::{RecentRate, Stopwatch},
};
use crate::{
    card::Card,
    driver::{self, Address, Exchange},
};

struct Way {
    stopwatch: Stopwatch,
    rate: RecentRate,
}

pub struct Pcie {
    sweeper: Sweeper,
    buffer: Span,
    /// On the card's NUMA node, since this process runs there.
    host: Exchange,
    to_host: Way,
    to_device: Way,
    /// It has the links to itself, so its rates are the card's own.
    is_alone: bool,
}

impl Pcie {
    pub(super) fn new(card: &Card, inbox: Address, is_alone: bool) -> Result<Self, Stop> {
        let way = || {
            Stopwatch::new(card.context)
                .map(|stopwatch| Way { stopwatch, rate: Default::default() })
        };
        set_up(card, || {
            Ok(Self {
                sweeper: Sweeper::new(card)?,
                buffer: Span::movable(inbox, TRANSFER_BYTES),
                host: card.context.exchange(&vec![0; TRANSFER_BYTES as usize])?,
                to_host: way()?,
                to_device: way()?,
                is_alone,
            })
        })
    }

    fn round_trip(
        &mut self,
        card: &Card,
        pattern: Pattern,
        plants_wrong_bit: bool,
    ) -> driver::Result<Option<Finding>> {
        let Self { sweeper, buffer, host, to_host, to_device, .. } = self;
        let (stream, bytes) = (&card.stream, TRANSFER_BYTES as usize);
        sweeper.write(&[*buffer], pattern)?;
        to_host.stopwatch.around(stream, || stream.download(buffer.start, bytes, host))?;
        // Or what was sent would pass for a copy that never came back.
        sweeper.write(&[*buffer], pattern.inverted())?;
        to_device.stopwatch.around(stream, || stream.send(host, bytes, buffer.start))?;
        if plants_wrong_bit {
            sweeper.plant_wrong_bit(*buffer)?;
        }
        sweeper.check(&[*buffer], pattern)?;
        sweeper.finish()
    }

    fn blame(&self, finding: &Finding) -> Stop {
        let offset =
            (finding.mismatch.address - self.buffer.start).min(TRANSFER_BYTES - 8) as usize;
        let expected = finding.mismatch.expected.to_le_bytes();
        let reached_host = self.host.read().is_ok_and(|host| host[offset..].starts_with(&expected));
        let end = if reached_host { "device" } else { "host" };
        Stop::Wrong(format!("after a copy to the {end}, {finding}"))
    }
}

impl Check for Pcie {
    fn work(&self) -> u64 {
        TRANSFERS * TRANSFER_BYTES
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        // A load would take a share of the link.
        let _reserved = card.pages.reserve(|_| true);
        let (mut to_host_ns, mut to_device_ns) = (0, 0);
        for transfer in 0..TRANSFERS {
            let pattern = Pattern::random(action.number * TRANSFERS + transfer);
            let finding = card.attempt(|| {
                let finding = self.round_trip(card, pattern, action.plants_wrong_bit)?;
                to_host_ns += self.to_host.stopwatch.elapsed_ns()?;
                to_device_ns += self.to_device.stopwatch.elapsed_ns()?;
                Ok(finding)
            })?;
            if let Some(finding) = finding {
                return Err(self.blame(&finding));
            }
        }
        let bytes = self.work();
        let facts = Facts {
            pcie_to_host_gb_s: Some(self.to_host.rate.note(bytes, to_host_ns)),
            pcie_to_device_gb_s: Some(self.to_device.rate.note(bytes, to_device_ns)),
            ..Default::default()
        };
        if self.is_alone {
            card.state(facts);
        }
        // The slower way, so that the faster cannot hide it.
        Ok(to_host_ns.max(to_device_ns))
    }
}
