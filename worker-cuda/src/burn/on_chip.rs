//! Patterns in the L2 and L1 caches, shared memory and registers, with `kernels/on_chip.cu`.

use std::{collections::BTreeSet, ffi::CStr};

use bytemuck::{NoUninit, Pod, Zeroable};
use gpu_health::{Test, text::counting};

use super::{
    Action, Check, SCRATCH_BYTES, Stop, set_up,
    sms::{Wrong, planned_clocks, work_up_to},
    stopwatch::Stopwatch,
};
use crate::{
    card::Card,
    driver::{self, Address, Arguments, Exchange, Function, Module},
    kernels::THREADS,
};

/// Those of a thread's registers that hold a pattern.
const HELD_REGISTERS: u64 = 216;
/// No card has a larger L1 cache in an SM.
const L1_BYTES: u64 = 256 << 10;
/// At the start of the scratch memory. The caches' words follow.
const REPORT_BYTES: u64 = 1 << 20;
/// What an SM writes and reads in a clock, roughly. It only sets an action's length.
const PEAK_BYTES_PER_CLOCK: u64 = 24;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct OnChipArgs {
    words: Address,
    reports: Address,
    count: u32,
    rounds: u32,
    seed: u32,
    planted_block: u32,
}

impl Arguments for OnChipArgs {
    const KERNELS: &[&CStr] =
        &[c"on_chip_l2", c"on_chip_l1", c"on_chip_shared", c"on_chip_registers"];
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CellReport {
    sm: u32,
    rounds: u32,
    wrong: u32,
    index: u32,
    expected: u32,
    found: u32,
}

/// One kind of memory.
struct Part {
    name: &'static str,
    function: Function<OnChipArgs>,
    /// As many as the card holds at once.
    blocks: u32,
    /// Each block's.
    words: u32,
    /// How often a round writes or reads each.
    accesses: u64,
    reports: Exchange,
    sms: BTreeSet<u32>,
}

impl Part {
    fn bytes_per_round(&self) -> u64 {
        u64::from(self.blocks) * u64::from(self.words) * 4 * self.accesses
    }

    fn judge(&self, reports: &[CellReport], rounds: u32) -> Option<Wrong> {
        let silent = reports.iter().filter(|report| report.rounds != rounds * THREADS).count();
        if silent > 0 {
            return Some(Wrong::silent(silent, reports.len()));
        }
        let bad = reports.iter().filter(|report| report.wrong > 0);
        let CellReport { index, expected, found, .. } = bad.clone().next()?;
        let count = counting(bad.clone().map(|report| u64::from(report.wrong)).sum(), "read");
        Some(Wrong {
            sms: bad.clone().map(|report| report.sm).collect(),
            is_alike_on_all: bad.count() == reports.len(),
            what: format!(
                "in {count} of {}: word {index} held {found:#010x} instead of {expected:#010x}",
                self.name
            ),
        })
    }
}

pub struct OnChip {
    /// L2 comes first, since what is wrong there is wrong in L1 too.
    parts: [Part; 4],
    /// The largest part makes twice as many rounds. The others make as many as move the same bytes.
    length: u32,
    scratch: Address,
    stopwatch: Stopwatch,
    /// A wrong result from before the first action, which fails that one.
    unreported: Option<Stop>,
}

impl OnChip {
    pub(super) fn new(card: &Card, module: Module, scratch: Address) -> Result<Self, Stop> {
        let (attributes, row_bytes) = (&card.attributes, 4 * u64::from(THREADS));
        let sm_count = u64::from(attributes.sm_count);
        // `bytes` gives one block's, from the number of blocks.
        let part = |name, function: Function<_>, accesses, bytes: &dyn Fn(u64) -> u64| {
            let blocks = attributes.sm_count * function.blocks_per_sm(THREADS)?.max(1);
            let words = (bytes(blocks.into()) / row_bytes) as u32 * THREADS;
            let reports =
                card.context.exchange(&vec![0; blocks as usize * size_of::<CellReport>()])?;
            driver::Result::Ok(Part {
                name,
                function,
                blocks,
                words,
                accesses,
                reports,
                sms: BTreeSet::new(),
            })
        };
        let slice = |all: u64, blocks: u64| {
            all.div_ceil(blocks)
                .next_multiple_of(row_bytes)
                .min((SCRATCH_BYTES - REPORT_BYTES) / blocks)
        };
        let mut this = set_up(card, || {
            let shared =
                module.function(c"on_chip_shared")?.with_shared_memory(attributes.shared_bytes)?;
            let parts = [
                part("the L2 cache", module.function(c"on_chip_l2")?, 3, &|it| {
                    slice(attributes.l2_bytes, it)
                })?,
                part("the L1 cache", module.function(c"on_chip_l1")?, 3, &|it| {
                    slice(sm_count * L1_BYTES, it)
                })?,
                part("shared memory", shared, 3, &|_| attributes.shared_bytes.into())?,
                part("registers", module.function(c"on_chip_registers")?, 2, &|_| {
                    HELD_REGISTERS * row_bytes
                })?,
            ];
            Ok(Self {
                parts,
                length: 1,
                scratch,
                stopwatch: Stopwatch::new(card.context)?,
                unreported: None,
            })
        })?;
        work_up_to(planned_clocks(attributes) * PEAK_BYTES_PER_CLOCK / this.work(), |length| {
            this.length = length;
            let (device_ns, wrong) = this.launch(card, 0, false)?;
            if let Some(wrong) = wrong.filter(|_| this.unreported.is_none()) {
                this.unreported = Some(this.try_again(card, 0, wrong)?);
            }
            Ok(device_ns)
        })?;
        Ok(this)
    }

    /// An even number for each part, so that each pattern is followed by its inverse.
    fn rounds(&self) -> [u32; 4] {
        let bytes = self.parts.each_ref().map(|part| part.bytes_per_round().max(1));
        let most = bytes.into_iter().fold(0, u64::max);
        bytes.map(|bytes| 2 * (u64::from(self.length) * most / bytes).min(1 << 22) as u32)
    }

    fn try_again(&mut self, card: &Card, seed: u32, wrong: Wrong) -> Result<Stop, Stop> {
        let (_, again) = self.launch(card, seed, false)?;
        Ok(wrong.stop(Test::OnChip, card, seed, again))
    }

    fn launch(
        &mut self,
        card: &Card,
        seed: u32,
        plants_wrong_bit: bool,
    ) -> Result<(u64, Option<Wrong>), Stop> {
        let (stream, rounds) = (&card.stream, self.rounds());
        let (reports, words) = (self.scratch, self.scratch + REPORT_BYTES);
        let enqueue = |(part, rounds): (&mut Part, u32)| {
            let planted_block = if plants_wrong_bit { part.blocks / 2 } else { u32::MAX };
            let args =
                OnChipArgs { words, reports, count: part.words, rounds, seed, planted_block };
            let bytes = part.blocks as usize * size_of::<CellReport>();
            stream.fill(reports, bytes as u64, 0)?;
            stream.launch(part.function, [part.blocks, 1, 1], THREADS, &args)?;
            stream.download(reports, bytes, &mut part.reports)
        };
        Ok(card.attempt(|| {
            for part in &mut self.parts {
                // Or the last action's reports would pass for a copy that never arrived.
                part.reports.write(bytemuck::bytes_of(&CellReport::zeroed()))?;
            }
            self.stopwatch
                .around(stream, || self.parts.iter_mut().zip(rounds).try_for_each(enqueue))?;
            let (device_ns, mut wrong) = (self.stopwatch.elapsed_ns()?, None);
            for (part, rounds) in self.parts.iter_mut().zip(rounds) {
                let reports = part.reports.read()?.chunks(size_of::<CellReport>());
                let reports: Vec<CellReport> = reports.map(bytemuck::pod_read_unaligned).collect();
                wrong = wrong.or(part.judge(&reports, rounds));
                part.sms.extend(reports.iter().filter(|it| it.rounds > 0).map(|it| it.sm));
            }
            Ok((device_ns, wrong))
        })?)
    }
}

impl Check for OnChip {
    fn work(&self) -> u64 {
        let parts = self.parts.iter().zip(self.rounds());
        parts.map(|(part, rounds)| part.bytes_per_round() * u64::from(rounds)).sum()
    }

    fn sms_tested(&self) -> Option<usize> {
        self.parts.iter().map(|part| part.sms.len()).min()
    }

    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop> {
        self.unreported.take().map_or(Ok(()), Err)?;
        match self.launch(card, action.seeds[0], action.plants_wrong_bit)? {
            (device_ns, None) => Ok(device_ns),
            (_, Some(wrong)) => Err(self.try_again(card, action.seeds[0], wrong)?),
        }
    }
}
