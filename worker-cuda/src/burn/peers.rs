//! Copies from each peer's memory, and checks what arrives.
//!
//! A card only ever reads another's outbox, which never changes. So no fault of one can spoil what
//! another holds, and as each reads all the others, every pair is tested both ways.

use std::collections::BTreeMap;

use gpu_health::{
    Facts, LOST_COPY,
    facts::{PeerLink, PeerRate},
};

use super::{
    Action, Check, Stop, TRANSFER_BYTES, TRANSFERS,
    patterns::{Pattern, Span, Sweeper},
    set_up,
    stopwatch::{RecentRate, Stopwatch},
};
use crate::{
    card::Card,
    driver::{Address, Device},
    gpu::Gpu,
    messages::{Peer, Report},
};

struct Link {
    /// The peer's outbox, as this process sees it.
    outbox: Address,
    rate: RecentRate,
}

pub struct Peers {
    copier: Copier,
    /// The UUIDs of the cards whose memory this one can map, and what joins it to each.
    reachable: BTreeMap<String, Option<PeerLink>>,
    /// By the peer's number; or why its outbox could not be mapped.
    links: BTreeMap<u32, Result<Link, String>>,
}

struct Copier {
    sweeper: Sweeper,
    stopwatch: Stopwatch,
    inbox: Span,
    outbox: Span,
}

fn pattern_of(gpu: u32) -> Pattern {
    Pattern::random(gpu.into())
}

impl Peers {
    pub(super) fn new(
        gpu: &Gpu,
        inbox: impl FnOnce() -> Result<Address, Stop>,
    ) -> Result<Self, Stop> {
        let card = &gpu.card;
        let is_reachable = |&&peer: &&Device| card.device.can_reach(peer).unwrap_or(false);
        let reachable = gpu.neighbours.iter().filter(is_reachable);
        let link = |uuid: String| {
            let is_nvlink = gpu.assignment.links.get(&uuid);
            (uuid, is_nvlink.map(|&it| if it { PeerLink::Nvlink } else { PeerLink::Pcie }))
        };
        let mut reachable: BTreeMap<_, _> =
            reachable.filter_map(|peer| peer.uuid().ok()).map(link).collect();
        let why_none = match (gpu.neighbours.is_empty(), reachable.is_empty()) {
            (true, _) => "there is no other GPU",
            (_, true) => "it has no peer access",
            _ => {
                "an IOMMU translates its addresses, so peer copies over PCIe are unsupported: boot with iommu=pt to use them"
            }
        };
        // CUDA offers them all the same.
        reachable
            .retain(|_, link| !gpu.assignment.iommu_translates || *link == Some(PeerLink::Nvlink));
        if reachable.is_empty() {
            return Err(Stop::Skipped(why_none.into()));
        }

        let inbox = Span::movable(inbox()?, TRANSFER_BYTES);
        let copier = set_up(card, || {
            let outbox = Span::movable(card.context.allocate(TRANSFER_BYTES)?, TRANSFER_BYTES);
            let mut sweeper = Sweeper::new(card)?;
            sweeper.write(&[outbox], pattern_of(card.id))?;
            sweeper.finish()?;
            Ok(Copier { sweeper, stopwatch: Stopwatch::new(card.context)?, inbox, outbox })
        })?;
        let shared = card.context.share(copier.outbox.start);
        let shared =
            shared.map_err(|error| Stop::Skipped(format!("cannot share memory: {error}")))?;
        card.report(&Report::Outbox(shared));
        Ok(Self { copier, reachable, links: BTreeMap::new() })
    }
}

impl Copier {
    /// A fault in the outbox is this card's, though its peers may see it first.
    fn check_outbox(&mut self, card: &Card) -> Result<(), Stop> {
        let finding = card.attempt(|| {
            self.sweeper.check(&[self.outbox], pattern_of(card.id))?;
            let finding = self.sweeper.finish()?;
            if finding.is_some() {
                self.sweeper.write(&[self.outbox], pattern_of(card.id))?;
                self.sweeper.finish()?;
            }
            Ok(finding)
        })?;
        finding.map_or(Ok(()), |finding| {
            Err(Stop::WrongMemory(format!("in the buffer that its peers copy, {finding}")))
        })
    }

    /// Gives the device time of one checked copy.
    fn fetch(
        &mut self,
        card: &Card,
        peer: &Peer,
        (from, link): (Address, Option<PeerLink>),
        plants_wrong_bit: bool,
    ) -> Result<u64, Stop> {
        let Self { sweeper, stopwatch, inbox, .. } = self;
        let (stream, pattern) = (&card.stream, pattern_of(peer.id));
        let source = format!("from GPU {} ({})", peer.id, peer.uuid);
        card.attempt_while(&format!("in a copy {source}"), || {
            // Or the last copy would pass for one that never arrived.
            sweeper.write(&[*inbox], pattern.inverted())?;
            stopwatch.around(stream, || stream.copy(from, inbox.start, TRANSFER_BYTES))?;
            if plants_wrong_bit {
                sweeper.plant_wrong_bit(*inbox)?;
            }
            sweeper.check(&[*inbox], pattern)?;
            let Some(finding) = sweeper.finish()? else { return stopwatch.elapsed_ns().map(Ok) };

            if link != Some(PeerLink::Nvlink)
                && u64::from(finding.mismatch.words) >= TRANSFER_BYTES / 16
            {
                return Ok(Err(Stop::Wrong(format!("a copy {source} {LOST_COPY}"))));
            }
            let offset = (finding.mismatch.address - inbox.start).min(TRANSFER_BYTES - 8);
            let is_right_there = sweeper.read::<u64>(from + offset)? == finding.mismatch.expected;
            let there = if is_right_there { "right" } else { "wrong too" };
            let what =
                format!("after a copy {source}, {finding}; the peer's own word reads {there}");
            Ok(Err(Stop::Wrong(what)))
        })?
    }
}

impl Check for Peers {
    /// From one peer, so that it stays the same when another drops out.
    fn work(&self) -> u64 {
        TRANSFERS * TRANSFER_BYTES
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        self.copier.check_outbox(card)?;
        let (bytes, mut why_none) = (self.work(), "no peer is working".to_owned());
        let (mut total_ns, mut tested, mut rates) = (0, Vec::new(), Vec::new());
        for peer in action.peers {
            let Some(&kind) = self.reachable.get(&peer.uuid) else { continue };
            let link = self.links.entry(peer.id).or_insert_with(|| {
                let outbox = card.context.map(peer.outbox).map_err(|error| {
                    let why = format!("cannot map the memory of GPU {}: {error}", peer.id);
                    tracing::warn!("GPU {}: {why}", card.id);
                    why
                })?;
                Ok(Link { outbox, rate: RecentRate::default() })
            });
            match link {
                Err(why) => why_none.clone_from(why),
                Ok(Link { outbox, rate }) => {
                    let fetch =
                        |_| self.copier.fetch(card, peer, (*outbox, kind), action.plants_wrong_bit);
                    let device_ns = (0..TRANSFERS).map(fetch).sum::<Result<u64, _>>()?;
                    total_ns += device_ns;
                    tested.push(kind);
                    rates.push(PeerRate { gpu: peer.id, gb_s: rate.note(bytes, device_ns) });
                }
            }
        }
        let mean_ns = total_ns.checked_div(tested.len() as u64).ok_or(Stop::Skipped(why_none))?;
        // One peer without NVLink is enough to keep the mean from NVLink's rate.
        let peer_link = tested.into_iter().min().flatten();
        card.state(Facts {
            peer_gb_s: Some(rates.into_iter().collect()),
            peer_link,
            ..Default::default()
        });
        Ok(mean_ns)
    }
}
