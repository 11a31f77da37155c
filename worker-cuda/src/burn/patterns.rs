//! The host's side of `kernels/patterns.cu`.

use std::{ffi::CStr, fmt};

use bytemuck::{NoUninit, Pod, Zeroable};

use crate::{
    card::Card,
    driver::{Address, Arguments, Context, Exchange, Function, Result, Stream},
    kernels::THREADS,
};

const PTX: &str = include_str!("../../kernels/patterns.ptx");
const BLOCK_BYTES: u64 = THREADS as u64 * 8 * 16;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Pattern {
    mask: u64,
    kind: u32,
    seed: u32,
}

impl Pattern {
    /// Checks, or writes, nothing.
    pub const NOTHING: Self = Self { mask: 0, kind: 0, seed: 0 };
    pub const POSITIONS: Self = Self { mask: 0, kind: 1, seed: 0 };

    pub fn constant(word: u64) -> Self {
        Self { mask: word, kind: 2, seed: 0 }
    }

    pub fn random(seed: u64) -> Self {
        Self { mask: 0, kind: 3, seed: seed as u32 }
    }

    pub fn inverted(self) -> Self {
        Self { mask: !self.mask, ..self }
    }
}

/// Whole pages of device memory.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: Address,
    pub bytes: u64,
    /// The position that a pattern gives the first word.
    pub first_position: u64,
}

impl Span {
    /// One whose pattern stays right when it is copied to another.
    pub fn movable(start: Address, bytes: u64) -> Self {
        Self { start, bytes, first_position: 0 }
    }
}

#[derive(Clone, Copy)]
pub enum Order {
    Ascending,
    Descending,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct SweepArgs {
    start: Address,
    first_position: u64,
    mismatch: Address,
    check: Pattern,
    write: Pattern,
    step: u32,
    descending: u32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct FlipArgs {
    word: Address,
    bits: u64,
}

impl Arguments for SweepArgs {
    const KERNELS: &[&CStr] = &[c"sweep"];
}

impl Arguments for FlipArgs {
    const KERNELS: &[&CStr] = &[c"flip"];
}

/// The first wrong word that was found.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mismatch {
    pub words: u32,
    step: u32,
    pub address: Address,
    pub expected: u64,
    found: u64,
}

/// A mismatch, and what the word held when it was read again.
pub struct Finding {
    pub mismatch: Mismatch,
    second_read: u64,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mismatch { words, address, expected, found, .. } = self.mismatch;
        let bits = expected ^ found;
        write!(f, "address {address:#x} held {found:#018x} for {expected:#018x} ")?;
        write!(f, "(bits {bits:#x}; wrong words: {words}); a second read ")?;
        match self.second_read {
            again if again == found => write!(f, "agrees"),
            again if again == expected => write!(f, "disagrees, and is right"),
            again => write!(f, "disagrees, with {again:#018x}"),
        }
    }
}

pub struct Sweeper {
    sweep: Function<SweepArgs>,
    flip: Function<FlipArgs>,
    stream: Stream,
    mismatch: Address,
    /// Sweeps since the last [`finish`](Self::finish).
    steps: u32,
    readback: Exchange,
}

impl Sweeper {
    pub fn new(card: &Card) -> Result<Self> {
        Self::on(card.context, card.stream)
    }

    pub fn on(context: Context, stream: Stream) -> Result<Self> {
        let module = context.compile(PTX)?;
        let sweeper = Self {
            sweep: module.function(c"sweep")?,
            flip: module.function(c"flip")?,
            stream,
            mismatch: context.allocate(size_of::<Mismatch>() as u64)?,
            steps: 0,
            readback: context.exchange(&[0; size_of::<Mismatch>()])?,
        };
        sweeper.forget_mismatch().map(|()| sweeper)
    }

    /// Queues a check that each word holds one pattern, and a write of the next.
    pub fn sweep(
        &mut self,
        spans: &[Span],
        check: Pattern,
        write: Pattern,
        order: Order,
    ) -> Result<()> {
        self.steps += 1;
        let launch = |&Span { start, bytes, first_position }| {
            let (mismatch, step, descending) = (self.mismatch, self.steps, order as u32);
            let args =
                SweepArgs { start, first_position, mismatch, check, write, step, descending };
            self.stream.launch(self.sweep, [(bytes / BLOCK_BYTES) as u32, 1, 1], THREADS, &args)
        };
        match order {
            Order::Ascending => spans.iter().try_for_each(launch),
            Order::Descending => spans.iter().rev().try_for_each(launch),
        }
    }

    pub fn write(&mut self, spans: &[Span], pattern: Pattern) -> Result<()> {
        self.sweep(spans, Pattern::NOTHING, pattern, Order::Ascending)
    }

    pub fn check(&mut self, spans: &[Span], pattern: Pattern) -> Result<()> {
        self.sweep(spans, pattern, Pattern::NOTHING, Order::Ascending)
    }

    pub fn plant_wrong_bit(&self, span: Span) -> Result<()> {
        let args = FlipArgs { word: span.start + span.bytes / 2, bits: 1 << 17 };
        self.stream.launch(self.flip, [1, 1, 1], THREADS, &args)
    }

    /// Waits for the sweeps.
    pub fn finish(&mut self) -> Result<Option<Finding>> {
        self.steps = 0;
        let mismatch: Mismatch = self.read(self.mismatch)?;
        if mismatch.words == 0 {
            return Ok(None);
        }
        self.forget_mismatch()?;
        Ok(Some(Finding { mismatch, second_read: self.read(mismatch.address)? }))
    }

    pub fn read<T: Pod>(&mut self, at: Address) -> Result<T> {
        // Or the last answer would pass for a copy that never arrived.
        self.readback.write(&[0xff; size_of::<Mismatch>()])?;
        self.stream.download(at, size_of::<T>(), &mut self.readback)?;
        Ok(bytemuck::pod_read_unaligned(&self.readback.read()?[..size_of::<T>()]))
    }

    fn forget_mismatch(&self) -> Result<()> {
        self.stream.fill(self.mismatch, size_of::<Mismatch>() as u64, 0)
    }
}
