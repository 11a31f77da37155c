//! What a simulated model computes: finite little-endian f32 that depend only on the model's path
//! and the input.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Two floats' mantissas, and the exponent that puts both between 1 and 2.
const MANTISSAS: u64 = 0x007f_ffff_007f_ffff;
const EXPONENTS: u64 = 0x3f80_0000_3f80_0000;

/// One output for each of the `batch_size` inputs in `inputs`.
pub(crate) fn compute(
    model_key: u64,
    inputs: &[u8],
    batch_size: usize,
    output_bytes: usize,
) -> Vec<u8> {
    let mut outputs = Vec::new();
    for input in inputs.chunks((inputs.len() / batch_size).max(1)).take(batch_size) {
        // Multiples of the input's hash: unlike a random generator's stream, they vectorise.
        let (step, mut bits) = (xxh3_64_with_seed(input, model_key) | 1, 0u64);
        let pairs: Vec<_> = (0..output_bytes.div_ceil(8))
            .map(|_| {
                bits = bits.wrapping_add(step);
                (bits & MANTISSAS | EXPONENTS).to_le_bytes()
            })
            .collect();
        let mut output = pairs.into_flattened();
        output.truncate(output_bytes);
        // A batch of one is written once and never copied.
        if outputs.is_empty() {
            outputs = output;
        } else {
            outputs.append(&mut output);
        }
    }
    outputs
}
