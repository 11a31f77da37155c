//! The operands of `kernels/arithmetic.cu`, and the answers. Small integers keep every sum exact,
//! in any order.

use gpu_health::Test;
use half::bf16;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::kernels::THREADS;

const ROWS: usize = 64;
const LINE_BYTES: usize = 128;
const REPEATS: i32 = 16;
/// 1, 2 and 3 in E4M3.
const FP8_MAGNITUDES: [u8; 3] = [0x38, 0x40, 0x44];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Bf16,
    Fp8,
    Tf32,
    Fp32,
    Fp64,
    Int8,
}

impl Format {
    pub fn test(self) -> Test {
        match self {
            Self::Bf16 => Test::Bf16,
            Self::Fp8 => Test::Fp8,
            Self::Tf32 => Test::Tf32,
            Self::Fp32 => Test::Fp32,
            Self::Fp64 => Test::Fp64,
            Self::Int8 => Test::Int8,
        }
    }

    pub fn uses_tensor_cores(self) -> bool {
        !matches!(self, Self::Fp32 | Self::Fp64)
    }

    /// What one block does between two checks, counting a multiply-add as 2.
    pub fn operations_per_round(self) -> u64 {
        (2 * ROWS * self.columns() * self.depth() * REPEATS as usize) as u64
    }

    fn columns(self) -> usize {
        if self.uses_tensor_cores() { 256 } else { 64 }
    }

    fn depth(self) -> usize {
        match self {
            Self::Fp8 | Self::Int8 => LINE_BYTES,
            Self::Bf16 => LINE_BYTES / 2,
            Self::Tf32 | Self::Fp32 => LINE_BYTES / 4,
            Self::Fp64 => LINE_BYTES / 8,
        }
    }

    /// As large as stays exact, since more bits draw more power. Tensor cores keep only about 13
    /// bits of an fp8 sum.
    fn largest_operand(self) -> i32 {
        match self {
            Self::Fp8 => FP8_MAGNITUDES.len() as i32,
            Self::Bf16 | Self::Tf32 | Self::Fp32 | Self::Int8 => 127,
            Self::Fp64 => 1 << 22,
        }
    }

    fn encode(self, value: i32, bytes: &mut Vec<u8>) {
        match self {
            Self::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            Self::Fp8 => {
                let sign = u8::from(value < 0) << 7;
                bytes.push(sign | FP8_MAGNITUDES[value.unsigned_abs() as usize - 1]);
            }
            Self::Tf32 | Self::Fp32 => bytes.extend((value as f32).to_le_bytes()),
            Self::Fp64 => bytes.extend(f64::from(value).to_le_bytes()),
            Self::Int8 => bytes.push(value as u8),
        }
    }

    fn absorb(self, digest: u32, sum: i64) -> u32 {
        let word =
            |digest: u32, word: u32| (digest.rotate_left(13) ^ word).wrapping_mul(0x9e37_79b1);
        match self {
            Self::Int8 => word(digest, sum as u32),
            Self::Fp64 => {
                let bits = (sum as f64).to_bits();
                word(word(digest, bits as u32), (bits >> 32) as u32)
            }
            _ => word(digest, (sum as f32).to_bits()),
        }
    }
}

/// How many problems a test takes in turn.
pub const PROBLEMS: u64 = 8;

pub struct Problem {
    format: Format,
    /// The left operand's rows, then the right one's columns. None is 0.
    lines: Vec<Vec<i32>>,
}

impl Problem {
    pub fn new(format: Format, seed: u64) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut operand = || {
            let magnitude = random.random_range(1..=format.largest_operand());
            if random.random() { magnitude } else { -magnitude }
        };
        let line = |_| std::iter::repeat_with(&mut operand).take(format.depth()).collect();
        Self { format, lines: (0..ROWS + format.columns()).map(line).collect() }
    }

    pub fn operands(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.lines.iter().flatten().for_each(|&value| self.format.encode(value, &mut bytes));
        bytes
    }

    /// What each thread's sums should come to.
    pub fn digests(&self) -> Vec<u32> {
        let digest = |thread: usize| {
            (0..self.format.columns() / 2).fold(0, |digest, sum| {
                let row = thread / 32 * 16 + thread % 32 / 4 + sum / 2 % 2 * 8;
                let column = sum / 4 * 8 + thread % 4 * 2 + sum % 2;
                let product: i64 = self.terms(row, column).sum();
                self.format.absorb(digest, i64::from(REPEATS) * product)
            })
        };
        (0..THREADS as usize).map(digest).collect()
    }

    fn terms(&self, row: usize, column: usize) -> impl Iterator<Item = i64> {
        let pairs = self.lines[row].iter().zip(&self.lines[ROWS + column]);
        pairs.map(|(&left, &right)| i64::from(left) * i64::from(right))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_running_sum_outgrows_the_bits_that_the_hardware_keeps() {
        use Format::*;
        for (format, bits) in
            [(Bf16, 23), (Fp8, 13), (Tf32, 23), (Fp32, 24), (Fp64, 53), (Int8, 31)]
        {
            for problem in (0..PROBLEMS).map(|seed| Problem::new(format, seed)) {
                for element in 0..ROWS * format.columns() {
                    let terms = || problem.terms(element % ROWS, element / ROWS);
                    let (_, peak) = terms().fold((0, 0), |(sum, peak), term| {
                        (sum + term, i64::max(peak, (sum + term).abs()))
                    });
                    // An instruction may add its own terms in any order.
                    let unordered: i64 = terms().map(i64::abs).sum();
                    assert!(i64::from(REPEATS) * peak + unordered < 1 << bits, "{format:?}");
                }
            }
        }
    }
}
