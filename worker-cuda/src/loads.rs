//! The weights lane: loads, evicts and the checksums around them.

use std::sync::Arc;

use worker_core::{Done, Failure, PAGE_BYTES};

use crate::{
    card::Card,
    driver::{Context, Event, Pinned, Result, Stream},
    kernels::{CHECKSUM_BLOCKS, Kernels, MAX_PAGES},
    lane::{Outcome, Timeline, Work},
    model::Model,
};

/// Two loads, and the evict that made room for each.
pub const DEPTH: usize = 4;
/// A NaN.
const POISON: u32 = u32::MAX;

type BlockSums = [u64; CHECKSUM_BLOCKS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Load,
    Evict,
}

#[derive(Clone)]
pub struct Move {
    pub direction: Direction,
    pub model: Arc<Model>,
    pub pages: Vec<u32>,
}

pub struct Slot {
    begin: Event,
    copied: Event,
    done: Event,
    /// With checksums on, each page's [`BlockSums`].
    sums: Option<Pinned>,
}

pub struct Loads {
    kernels: Kernels,
    stream: Stream,
    /// The pages that hold only poison, by number; those past the end hold who knows what.
    poisoned: Vec<bool>,
}

impl Loads {
    pub fn new(context: Context, kernels: Kernels, checksums: bool) -> Result<(Self, Vec<Slot>)> {
        let slot = |_| {
            let sums = checksums.then(|| context.pin(&[0; size_of::<BlockSums>() * MAX_PAGES]));
            Ok(Slot {
                begin: context.event()?,
                copied: context.event()?,
                done: context.waking_event()?,
                sums: sums.transpose()?,
            })
        };
        let slots = (0..DEPTH).map(slot).collect::<Result<_>>()?;
        Ok((Self { kernels, stream: context.stream()?, poisoned: Vec::new() }, slots))
    }

    /// Copies are identical, so what a page held before could pass for a load that never arrived.
    fn poison(&mut self, card: &Card, pages: &[u32]) -> Result<()> {
        for &page in pages {
            if !std::mem::replace(self.is_poisoned(page), true) {
                self.stream.fill(card.page_address(page), PAGE_BYTES, POISON)?;
            }
        }
        Ok(())
    }

    fn is_poisoned(&mut self, page: u32) -> &mut bool {
        let page = page as usize;
        self.poisoned.resize(self.poisoned.len().max(page + 1), false);
        &mut self.poisoned[page]
    }

    fn copy(&mut self, card: &Card, job: &Move, slot: &Slot) -> Result<()> {
        self.stream.record(&slot.begin)?;
        for (part, &page) in job.model.parts().zip(&job.pages) {
            *self.is_poisoned(page) = false;
            self.stream.upload(&job.model.weights, part, card.page_address(page))?;
        }
        self.stream.record(&slot.copied)
    }

    fn sum(&self, card: &Card, job: &Move, sums: &mut Pinned) -> Result<()> {
        // The slot's last job very likely left the right answers here.
        sums.write(&[0; size_of::<BlockSums>() * MAX_PAGES]);
        let places = (sums.address()..).step_by(size_of::<BlockSums>());
        job.model.parts().zip(&job.pages).zip(places).try_for_each(|((part, &page), place)| {
            self.kernels.checksum(&self.stream, card.page_address(page), part.len() as u32, place)
        })
    }
}

impl Work for Loads {
    type Job = Move;
    type Slot = Slot;

    fn submit(&mut self, card: &Card, job: &Move, slot: &mut Slot) -> Result<()> {
        if job.direction == Direction::Load {
            if slot.sums.is_some() {
                // An evict has done this, except on first use and after a ClearCache or a reload.
                self.poison(card, &job.pages)?;
            }
            self.copy(card, job, slot)?;
        }
        match (&mut slot.sums, job.direction) {
            (None, Direction::Evict) => return Ok(()),
            (None, Direction::Load) => {}
            (Some(sums), Direction::Load) => self.sum(card, job, sums)?,
            (Some(sums), Direction::Evict) => {
                self.sum(card, job, sums)?;
                self.poison(card, &job.pages)?;
            }
        }
        self.stream.record(&slot.done)
    }

    fn finish(card: &Card, job: &Move, slot: &Slot, timeline: &mut Timeline) -> Outcome {
        if job.direction == Direction::Load {
            let timing =
                card.attempt(|| timeline.wait(&slot.done)?.timing(&slot.begin, &slot.copied))?;
            verify(card, job, slot)?;
            return Ok(Done::Weights(timeline.after_previous(timing)));
        }
        if slot.sums.is_some()
            && card.attempt(|| slot.done.wait()).is_ok()
            && let Err(failure) = verify(card, job, slot)
        {
            card.report_later(failure);
        }
        Ok(Done::Weights(timeline.instant()))
    }

    /// An evict never fails: its pages are free already, and Clockwork's controllers would abort.
    fn refuse(job: &Move, failure: Failure, timeline: &mut Timeline) -> Outcome {
        match job.direction {
            Direction::Load => Err(failure),
            Direction::Evict => Ok(Done::Weights(timeline.instant())),
        }
    }
}

fn verify(card: &Card, job: &Move, slot: &Slot) -> std::result::Result<(), Failure> {
    let Some(pinned) = &slot.sums else { return Ok(()) };
    let mut sums: [BlockSums; MAX_PAGES] = [[0; CHECKSUM_BLOCKS]; MAX_PAGES];
    pinned.read(bytemuck::cast_slice_mut(sums.as_flattened_mut()));
    let found = sums.iter().map(|blocks| blocks.iter().copied().fold(0, u64::wrapping_add));
    let bad: Vec<_> = (found.zip(&job.model.checksums).zip(&job.pages))
        .filter(|((found, expected), _)| found != *expected)
        .map(|(_, page)| format!("page {page}"))
        .collect();
    let when = match job.direction {
        _ if bad.is_empty() => return Ok(()),
        Direction::Load => "after a load",
        Direction::Evict => "before an evict: the weights changed while resident",
    };
    Err(card.fault(&format!("checksum mismatch in {} {when}", bad.join(", "))))
}
