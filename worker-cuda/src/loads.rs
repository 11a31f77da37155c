//! The weights lane: loads, evicts and the checksums around them.

use clockwork_proto::Status;
use parking_lot::Mutex;
use worker_core::PAGE_BYTES;

use crate::{
    card::Card,
    driver::{self, Context, Event, Exchange, Stream},
    kernels::{CHECKSUM_BLOCKS, Kernels, MAX_PAGES},
    lane::{Submitted, Timeline},
    messages::{Direction, Fault, Interval, MOVE_DEPTH},
    pages::Contents,
    workload::Weights,
};

/// A NaN.
const POISON: u32 = u32::MAX;

type BlockSums = [u64; CHECKSUM_BLOCKS];

pub struct Move {
    pub direction: Direction,
    pub weights: &'static Weights,
    pub pages: Vec<u32>,
}

struct Slot {
    begin: Event,
    copied: Event,
    done: Event,
    /// With checksums on, each page's [`BlockSums`].
    sums: Option<Exchange>,
}

pub struct Loads {
    kernels: Kernels,
    stream: Stream,
    slots: Vec<Mutex<Slot>>,
}

impl Loads {
    pub fn new(context: Context, kernels: Kernels, checksums: bool) -> driver::Result<Self> {
        let slot = |_| {
            let sums =
                checksums.then(|| context.exchange(&[0; size_of::<BlockSums>() * MAX_PAGES]));
            Ok(Mutex::new(Slot {
                begin: context.event()?,
                copied: context.event()?,
                done: context.waking_event()?,
                sums: sums.transpose()?,
            }))
        };
        let slots = (0..MOVE_DEPTH).map(slot).collect::<driver::Result<_>>()?;
        Ok(Self { kernels, stream: context.stream()?, slots })
    }

    pub fn submit(
        &'static self,
        card: &'static Card,
        job: Move,
        slot: usize,
    ) -> Submitted<Interval> {
        let (slot, moving) = (&self.slots[slot], card.pages.begin_move(&job.pages));
        card.attempt(|| self.enqueue(card, &job, &mut slot.lock()))?;
        Ok(Box::new(move |timeline| {
            let outcome = finish(card, &job, &slot.lock(), timeline);
            drop(moving);
            outcome
        }))
    }

    fn enqueue(&self, card: &Card, job: &Move, slot: &mut Slot) -> driver::Result<()> {
        if job.direction == Direction::Load {
            if slot.sums.is_some() {
                // An evict has done this, except on first use and after a ClearCache or a reload.
                self.poison(card, &job.pages)?;
            }
            self.copy(card, job, slot)?;
        }
        match (&mut slot.sums, job.direction) {
            (None, Direction::Evict) => {
                for &page in &job.pages {
                    card.pages.replace(page, Contents::Unknown);
                }
                return Ok(());
            }
            (None, Direction::Load) => {}
            (Some(sums), Direction::Load) => self.sum(card, job, sums)?,
            (Some(sums), Direction::Evict) => {
                self.sum(card, job, sums)?;
                self.poison(card, &job.pages)?;
            }
        }
        self.stream.record(&slot.done)
    }

    /// Copies are identical, so what a page held before could pass for a load that never arrived.
    fn poison(&self, card: &Card, pages: &[u32]) -> driver::Result<()> {
        for &page in pages {
            if !matches!(card.pages.replace(page, Contents::Poison), Contents::Poison) {
                self.stream.fill(card.page_address(page), PAGE_BYTES, POISON)?;
            }
        }
        Ok(())
    }

    fn copy(&self, card: &Card, job: &Move, slot: &Slot) -> driver::Result<()> {
        self.stream.record(&slot.begin)?;
        for (index, &page) in job.pages.iter().enumerate() {
            card.pages.replace(page, Contents::Weights(job.weights, index));
            job.weights.upload(&self.stream, index, card.page_address(page))?;
        }
        self.stream.record(&slot.copied)
    }

    fn sum(&self, card: &Card, job: &Move, sums: &mut Exchange) -> driver::Result<()> {
        // The slot's last job very likely left the right answers here.
        let zeros = [0; size_of::<BlockSums>() * MAX_PAGES];
        sums.write(&zeros)?;
        sums.lend(&self.stream, job.pages.len() * size_of::<BlockSums>(), |start| {
            let places = (start..).step_by(size_of::<BlockSums>());
            job.pages.iter().zip(places).enumerate().try_for_each(|(index, (&page, place))| {
                let bytes = job.weights.part(index).len() as u32;
                self.kernels.checksum(&self.stream, card.page_address(page), bytes, place)
            })
        })
    }
}

fn finish(
    card: &Card,
    job: &Move,
    slot: &Slot,
    timeline: &mut Timeline,
) -> Result<Interval, Fault> {
    if job.direction == Direction::Load {
        let timing =
            card.attempt(|| timeline.wait(&slot.done)?.timing(&slot.begin, &slot.copied))?;
        verify(card, job, slot)?;
        return Ok(timeline.after_previous(timing));
    }
    if slot.sums.is_some()
        && card.attempt(|| slot.done.wait()).is_ok()
        && let Err(fault) = verify(card, job, slot)
    {
        card.report_later(fault);
    }
    Ok(timeline.instant())
}

fn verify(card: &Card, job: &Move, slot: &Slot) -> Result<(), Fault> {
    let Some(pinned) = &slot.sums else { return Ok(()) };
    let mut sums: [BlockSums; MAX_PAGES] = [[0; CHECKSUM_BLOCKS]; MAX_PAGES];
    bytemuck::cast_slice_mut(sums.as_flattened_mut())
        .copy_from_slice(card.attempt(|| pinned.read())?);
    let found = sums.iter().map(|blocks| blocks.iter().copied().fold(0, u64::wrapping_add));
    let bad: Vec<_> = (found.zip(&job.weights.checksums).zip(&job.pages))
        .filter(|((found, expected), _)| found != *expected)
        .map(|(_, page)| format!("page {page}"))
        .collect();
    let when = match job.direction {
        _ if bad.is_empty() => return Ok(()),
        Direction::Load => "after a load",
        Direction::Evict => "before an evict: the weights changed while resident",
    };
    let message = format!("GPU {}: checksum mismatch in {} {when}", card.id, bad.join(", "));
    tracing::error!("{message}");
    Err(Fault::new(Status::RUNTIME_ERROR, message))
}
