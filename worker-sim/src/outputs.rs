//! What a simulated model computes: finite little-endian f32 that depend only on the model's path
//! and the input.

use std::cell::RefCell;

use bytes::Bytes;

/// Two floats' mantissas, and the exponent that puts both between 1 and 2.
const MANTISSAS: u64 = 0x007f_ffff_007f_ffff;
const EXPONENTS: u64 = 0x3f80_0000_3f80_0000;
/// A longer output repeats, since copying is cheaper than computing.
const PERIOD_BYTES: usize = 4096;

/// Larger outputs are not held on to.
const KEPT_BYTES: usize = 1 << 20;

thread_local! {
    /// The last digests and their outputs, since a broadcast gives every worker the same input.
    static LAST: RefCell<(Bytes, Bytes)> = RefCell::default();
}

/// One output for each of the inputs' [digests](crate::digests).
pub(crate) fn of(digests: Bytes, output_bytes: usize) -> Bytes {
    let all_bytes = digests.len() / size_of::<u64>() * output_bytes;
    if all_bytes > KEPT_BYTES {
        return compute(&digests, output_bytes);
    }
    LAST.with_borrow_mut(|last| {
        if last.0 != digests || last.1.len() != all_bytes {
            // Freed first, so that the new ones can have memory that is still in the cache.
            last.1 = Bytes::new();
            last.1 = compute(&digests, output_bytes);
            last.0 = digests;
        }
        last.1.clone()
    })
}

fn compute(digests: &[u8], output_bytes: usize) -> Bytes {
    let (digests, _) = digests.as_chunks();
    let mut outputs = Vec::with_capacity(digests.len() * output_bytes);
    for &digest in digests {
        // Multiples of the input's hash: unlike a random generator's stream, they vectorise.
        let (step, mut bits) = (u64::from_le_bytes(digest) | 1, 0u64);
        let period = [(); PERIOD_BYTES / 8].map(|()| {
            bits = bits.wrapping_add(step);
            (bits & MANTISSAS | EXPONENTS).to_le_bytes()
        });
        for start in (0..output_bytes).step_by(PERIOD_BYTES) {
            let bytes = PERIOD_BYTES.min(output_bytes - start);
            outputs.extend_from_slice(&period.as_flattened()[..bytes]);
        }
    }
    outputs.into()
}
