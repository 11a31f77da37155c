//! What a simulated model computes: finite little-endian f32 that depend only on the model's path
//! and the input.

use twox_hash::XxHash3_64;

/// Two floats' mantissas, and the exponent that puts both between 1 and 2.
const MANTISSAS: u64 = 0x007f_ffff_007f_ffff;
const EXPONENTS: u64 = 0x3f80_0000_3f80_0000;
/// A longer output repeats, since copying is cheaper than computing.
const PERIOD_BYTES: usize = 4096;

/// One output for each of the `batch_size` inputs in `inputs`.
pub(crate) fn compute(
    model_key: u64,
    inputs: &[u8],
    batch_size: usize,
    output_bytes: usize,
) -> Vec<u8> {
    let mut outputs = Vec::with_capacity(batch_size * output_bytes);
    for input in inputs.chunks((inputs.len() / batch_size).max(1)).take(batch_size) {
        // Multiples of the input's hash: unlike a random generator's stream, they vectorise.
        let (step, mut bits) = (XxHash3_64::oneshot_with_seed(model_key, input) | 1, 0u64);
        let period = [(); PERIOD_BYTES / 8].map(|()| {
            bits = bits.wrapping_add(step);
            (bits & MANTISSAS | EXPONENTS).to_le_bytes()
        });
        for start in (0..output_bytes).step_by(PERIOD_BYTES) {
            let bytes = PERIOD_BYTES.min(output_bytes - start);
            outputs.extend_from_slice(&period.as_flattened()[..bytes]);
        }
    }
    outputs
}
