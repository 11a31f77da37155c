//! Tests the arena and all other free memory, a window of pages in each action.
//!
//! Pages that hold weights are tested too, and then loaded again from the host. So the cache needs
//! no room set aside, and a full one hides nothing.

use gpu_health::Facts;
use worker_core::PAGE_BYTES;

use super::{
    Action, Check, Stop,
    patterns::{Finding, Order, Pattern, Span, Sweeper},
    set_up,
    stopwatch::Stopwatch,
};
use crate::{
    card::{Card, PROFILING_PAGES, Spare},
    driver::{self, Address},
    gpu::spare_pages,
    pages::Contents,
};

/// Actions in a second at the memory's peak rate.
const PLANNED_ACTIONS_PER_SECOND: u64 = 40;
/// A smaller window would test the cache, and report its rate.
const LEAST_L2_SIZES: u64 = 8;
/// Moving inversions take the next of these on each pass.
const BACKGROUNDS: [u64; 4] =
    [0, 0x5555_5555_5555_5555, 0x3333_3333_3333_3333, 0x0f0f_0f0f_0f0f_0f0f];
/// The sweeps that read and write, after one that only writes.
const SWEEPS: usize = 7;
const TRAFFIC_PER_BYTE: u64 = 1 + 2 * SWEEPS as u64;

pub struct Memory {
    sweeper: Sweeper,
    stopwatch: Stopwatch,
    arena_pages: u32,
    /// The address of each page: the arena's, then those that it left free.
    pages: Vec<Address>,
    /// What the pages after the arena's hold.
    spare_contents: Vec<Contents>,
    window_pages: u32,
    /// The page at which the next window begins.
    next_page: u32,
    /// In actions that ran to their end.
    pages_tested: u64,
}

impl Memory {
    pub(super) fn new(card: &Card) -> Result<Self, Stop> {
        let arena_pages = card.cache_pages + PROFILING_PAGES;
        let mut pages: Vec<_> = (0..arena_pages).map(|page| card.page_address(page)).collect();
        let (sweeper, stopwatch) = set_up(card, || {
            let tools = (Sweeper::new(card)?, Stopwatch::new(card.context)?);
            pages.extend(take_free_memory(card, &mut card.spare.lock())?);
            Ok(tools)
        })?;

        let traffic = card.attributes.memory_bytes_per_second / PLANNED_ACTIONS_PER_SECOND;
        let bytes = (traffic / TRAFFIC_PER_BYTE).max(LEAST_L2_SIZES * card.attributes.l2_bytes);
        let window_pages = (bytes / PAGE_BYTES).clamp(1, pages.len() as u64) as u32;
        let memory_tested_mib = Some((pages.len() as u64 * PAGE_BYTES) >> 20);
        card.state(Facts { memory_tested_mib, memory_passes: Some(0), ..Default::default() });
        Ok(Self {
            sweeper,
            stopwatch,
            arena_pages,
            spare_contents: vec![Contents::Unknown; pages.len() - arena_pages as usize],
            pages,
            window_pages,
            next_page: 0,
            pages_tested: 0,
        })
    }

    fn passes(&self) -> u64 {
        self.pages_tested / self.pages.len() as u64
    }

    fn contents(&self, card: &Card, page: u32) -> Contents {
        match page.checked_sub(self.arena_pages) {
            Some(spare) => self.spare_contents[spare as usize],
            None => card.pages.contents(page),
        }
    }

    /// Joins neighbours, so that a window takes few launches.
    fn spans(&self, pages: impl Iterator<Item = u32>) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for start in pages.map(|page| self.pages[page as usize]) {
            match spans.last_mut() {
                Some(last) if last.start + last.bytes == start => last.bytes += PAGE_BYTES,
                _ => spans.push(Span { start, bytes: PAGE_BYTES, first_position: start }),
            }
        }
        spans
    }

    fn test(
        &mut self,
        card: &Card,
        window: &[u32],
        action: &Action<'_>,
    ) -> driver::Result<Option<Finding>> {
        // The last pass left these, so this finds bits that fade, and writes that land in another
        // window.
        let is_left = |&page: &u32| matches!(self.contents(card, page), Contents::Addresses);
        let left = self.spans(window.iter().copied().filter(is_left));
        self.sweeper.check(&left, Pattern::POSITIONS)?;

        let background = Pattern::constant(BACKGROUNDS[self.passes() as usize % BACKGROUNDS.len()]);
        let random = Pattern::random(action.number);
        let sweeps: [_; SWEEPS] = [
            (Pattern::POSITIONS.inverted(), Order::Ascending),
            (background, Order::Ascending),
            (background.inverted(), Order::Ascending),
            (background, Order::Descending),
            (random, Order::Descending),
            (random.inverted(), Order::Ascending),
            (Pattern::POSITIONS, Order::Ascending),
        ];
        let (spans, sweeper) = (self.spans(window.iter().copied()), &mut self.sweeper);
        self.stopwatch.around(&card.stream, || {
            let mut held = Pattern::POSITIONS;
            sweeper.write(&spans, held)?;
            if action.plants_wrong_bit {
                sweeper.plant_wrong_bit(spans[0])?;
            }
            sweeps.into_iter().try_for_each(|(next, order)| {
                sweeper.sweep(&spans, std::mem::replace(&mut held, next), next, order)
            })
        })?;
        sweeper.finish()
    }

    /// Puts the weights back, and notes that the other pages hold `left`.
    fn restore(&mut self, card: &Card, window: &[u32], left: Contents) -> driver::Result<()> {
        for &page in window {
            match (self.contents(card, page), page.checked_sub(self.arena_pages)) {
                (Contents::Weights(weights, index), _) => {
                    weights.upload(&card.stream, index, card.page_address(page))?;
                }
                (_, Some(spare)) => self.spare_contents[spare as usize] = left,
                (_, None) => _ = card.pages.replace(page, left),
            }
        }
        // The weights lane has a stream of its own, so this must be over before it has the pages.
        self.sweeper.finish().map(drop)
    }
}

/// What `--cache-pages`, or a fuller card of the same size, kept out of the arena.
fn take_free_memory(card: &Card, spare: &mut Spare) -> driver::Result<Vec<Address>> {
    *spare = Spare::default();
    let count = spare_pages(card.attributes, card.context.memory()?);
    if count == 0 {
        return Ok(Vec::new());
    }
    match card.context.allocate(count * PAGE_BYTES) {
        // Another program took it first. The arena can still be tested.
        Err(error) if error.is_out_of_memory() => Ok(Vec::new()),
        start => {
            let start = *spare.start.insert(start?);
            Ok((0..count).map(|page| start + page * PAGE_BYTES).collect())
        }
    }
}

impl Check for Memory {
    fn work(&self) -> u64 {
        u64::from(self.window_pages) * PAGE_BYTES * TRAFFIC_PER_BYTE
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        let mut spare = card.spare.lock();
        if spare.was_given_up {
            self.pages.truncate(self.arena_pages as usize);
            self.pages.extend(card.attempt(|| take_free_memory(card, &mut spare))?);
            self.spare_contents =
                vec![Contents::Unknown; self.pages.len() - self.arena_pages as usize];
            (self.next_page, self.pages_tested) = (0, 0);
            self.window_pages = self.window_pages.min(self.pages.len() as u32);
            let memory_tested_mib = Some((self.pages.len() as u64 * PAGE_BYTES) >> 20);
            card.state(Facts { memory_tested_mib, ..Default::default() });
        }
        let (first, count, size) = (self.next_page, self.pages.len() as u32, self.window_pages);
        let window: Vec<_> = (first..first + size).map(|page| page % count).collect();
        self.next_page = (first + size) % count;

        let _reserved = card.pages.reserve(|page| (page + count - first) % count < size);
        let (finding, device_ns) = card.attempt(|| {
            let finding = self.test(card, &window, action)?;
            let left = if finding.is_none() { Contents::Addresses } else { Contents::Unknown };
            self.restore(card, &window, left)?;
            Ok((finding, self.stopwatch.elapsed_ns()?))
        })?;
        if let Some(finding) = finding {
            return Err(Stop::Wrong(finding.to_string()));
        }
        self.pages_tested += u64::from(size);
        card.state(Facts { memory_passes: Some(self.passes()), ..Default::default() });
        Ok(device_ns)
    }
}
