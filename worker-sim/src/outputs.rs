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
    let mut outputs = vec![0; batch_size * output_bytes];
    let inputs = inputs.chunks((inputs.len() / batch_size).max(1));
    for (input, output) in inputs.zip(outputs.chunks_mut(output_bytes.max(1))) {
        // Multiples of the input's hash: unlike a random generator's stream, they vectorise.
        let (step, mut bits) = (xxh3_64_with_seed(input, model_key) | 1, 0u64);
        let mut two_floats = || {
            bits = bits.wrapping_add(step);
            (bits & MANTISSAS | EXPONENTS).to_le_bytes()
        };
        let (pairs, rest) = output.as_chunks_mut::<8>();
        pairs.fill_with(&mut two_floats);
        rest.copy_from_slice(&two_floats()[..rest.len()]);
    }
    outputs
}
