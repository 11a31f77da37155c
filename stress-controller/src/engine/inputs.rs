//! Seeded inputs: finite little-endian f32 from -1 to 1.

use std::collections::HashMap;

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::types::SEEDED_INPUTS;

/// A prime number of floats, so that no two rows or channels of an image are the same.
const PERIOD_BYTES: usize = 4 * 251;

/// Every input is a window on one shared buffer, each starting a float further on.
pub(super) struct Inputs {
    seed: u64,
    floats: Bytes,
    /// By which input it is, and its length.
    blocks: HashMap<(u8, usize), Bytes>,
}

impl Inputs {
    pub fn new(seed: u64) -> Self {
        Self { seed, floats: Bytes::new(), blocks: HashMap::new() }
    }

    /// The same bytes for the same `which` and `len`, however the buffer has grown in between.
    pub fn get(&mut self, which: u8, len: usize) -> Bytes {
        let needed = len.div_ceil(4) + usize::from(SEEDED_INPUTS);
        if self.floats.len() < 4 * needed {
            let mut random = Xoshiro256PlusPlus::seed_from_u64(!self.seed);
            let floats: Vec<_> =
                (0..needed).map(|_| random.random_range(-1.0..1.0f32).to_le_bytes()).collect();
            self.floats = floats.into_flattened().into();
        }
        let start = 4 * usize::from(which);
        self.floats.slice(start..start + len)
    }

    /// An LZ4 block of an input that repeats itself, and so takes under a hundredth of the bytes.
    pub fn compressed(&mut self, which: u8, len: usize) -> Bytes {
        let period = self.get(which, PERIOD_BYTES);
        let compress = || {
            let input = Vec::from_iter(period.iter().copied().cycle().take(len));
            lz4_flex::block::compress(&input).into()
        };
        self.blocks.entry((which, len)).or_insert_with(compress).clone()
    }
}
