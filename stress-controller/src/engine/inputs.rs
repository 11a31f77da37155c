//! Seeded inputs: finite little-endian f32 from -1 to 1.

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::types::SEEDED_INPUTS;

/// Every input is a window on one shared buffer, each starting a float further on.
pub(super) struct Inputs {
    seed: u64,
    floats: Bytes,
}

impl Inputs {
    pub fn new(seed: u64) -> Self {
        Self { seed, floats: Bytes::new() }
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
}
