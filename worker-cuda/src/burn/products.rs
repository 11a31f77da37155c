//! The operands of `kernels/arithmetic.cu`, and what the CPU knows of their products.

use rand::RngExt;

use super::{
    format::{Format, power_of_two},
    problems::{Expected, Kind, LINE_BYTES, Number, Problems, Random},
};
use crate::{driver::Attributes, kernels::THREADS};

const ROWS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// Fused multiply-adds in the kernel's order, whose bits IEEE fixes.
    Scalar(Format),
    /// PTX promises no order of the sums, no rounding, and no subnormals.
    Tensor(Format),
    Int8,
}

impl Products {
    fn format(self) -> Option<Format> {
        match self {
            Self::Scalar(format) | Self::Tensor(format) => Some(format),
            Self::Int8 => None,
        }
    }

    fn element_bytes(self) -> usize {
        self.format().map_or(1, |format| format.bytes)
    }

    fn depth(self) -> usize {
        LINE_BYTES / self.element_bytes()
    }

    fn columns(self) -> usize {
        if matches!(self, Self::Scalar(_) | Self::Tensor(Format::FP64)) { 64 } else { 256 }
    }

    /// The fewest bits under the top of a sum's largest term that any card is known to keep.
    fn kept_bits(self) -> u32 {
        match self.format() {
            Some(Format::FP8) => 13,
            Some(Format::FP64) => 52,
            _ => 23,
        }
    }

    /// One side has as many bits as its format, or as a sum leaves room for. The other has the rest.
    fn exact_bits(self, format: Format) -> [u32; 2] {
        let room = self.kept_bits() - self.depth().ilog2();
        let wide = (format.fraction_bits + 1).min(room - 1);
        [wide, (room - wide).min(wide)]
    }

    fn decode(self, operands: &[u8]) -> Vec<f64> {
        let decode = |bytes: &[u8]| {
            let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            self.format().map_or((bits as i8).into(), |format| format.decode(bits))
        };
        operands.chunks(self.element_bytes()).map(decode).collect()
    }

    fn row(self, kind: Kind, terms: Terms<'_>) -> Vec<Expected> {
        let repeats = kind.repeats();
        let plain = || terms.sums(1, |sum, a, b| sum + a * b).map(|sum| sum * repeats as f64);
        match self {
            Self::Int8 => plain().map(|sum| Expected::Bits((sum as i32 as u32).into())).collect(),
            Self::Scalar(Format::FP64) => terms
                .sums(repeats, |sum, a, b| a.mul_add(b, sum))
                .map(|sum| Expected::Bits(sum.to_bits()))
                .collect(),
            Self::Scalar(_) => terms
                .sums(repeats, |sum, a, b| (a as f32).mul_add(b as f32, sum as f32).into())
                .map(|sum| Expected::float(sum as f32))
                .collect(),
            Self::Tensor(_) if kind == Kind::Exact => {
                plain().map(|value| Expected::Near { value, within: 0.0 }).collect()
            }
            Self::Tensor(format) => {
                let least = format.least_normal();
                // A subnormal is aligned by the least normal exponent.
                let sizes =
                    terms.sums(1, |sum, a, b| sum + a.abs().max(least) * b.abs().max(least));
                let flushed = terms.sums(1, |sum, a, b| {
                    sum + if a.abs().min(b.abs()) < least { (a * b).abs() } else { 0.0 }
                });
                let near = |((value, size), flushed)| self.near(value, size, flushed, repeats);
                plain().zip(sizes).zip(flushed).map(near).collect()
            }
        }
    }

    /// No partial sum is larger than the sum of the terms' sizes, so each cut loses less than
    /// `2^-kept_bits` of that, or the least normal number. A term is cut once, and the running sum
    /// twice for each four terms or more. So there are under two cuts for each term, which for fp64
    /// also covers the CPU's own rounding. Terms with a subnormal operand may be dropped whole.
    fn near(self, value: f64, size: f64, flushed: f64, repeats: usize) -> Expected {
        let (least, largest) = match self.number(0) {
            Number::F64 => (f64::MIN_POSITIVE, f64::MAX),
            _ => (f32::MIN_POSITIVE.into(), f32::MAX.into()),
        };
        let (size, cuts) = (size * repeats as f64, (2 * self.depth() * repeats) as f64);
        let each = size * power_of_two(-i64::from(self.kept_bits())) + least;
        let within = cuts * each + flushed * repeats as f64;
        if size + within < largest { Expected::Near { value, within } } else { Expected::Anything }
    }
}

/// The operands of one row of a product.
struct Terms<'a> {
    left: &'a [f64],
    /// The right operand's rows.
    right: &'a [Vec<f64>],
}

impl Terms<'_> {
    /// Each column's sum, with each term added that many times in a row.
    fn sums(&self, times: usize, add: impl Fn(f64, f64, f64) -> f64) -> std::vec::IntoIter<f64> {
        let mut sums = vec![0.0; self.right[0].len()];
        for (&left, right) in self.left.iter().zip(self.right) {
            for _ in 0..times {
                sums.iter_mut().zip(right).for_each(|(sum, &right)| *sum = add(*sum, left, right));
            }
        }
        sums.into_iter()
    }
}

/// The tensor cores fix which element of the product a thread's sum is.
fn element(sum: usize, thread: usize) -> (usize, usize) {
    let row = thread / 32 * 16 + thread % 32 / 4 + sum / 2 % 2 * 8;
    (row, sum / 4 * 8 + thread % 4 * 2 + sum % 2)
}

/// A line's values are near one exponent, or the largest term would hide the others. In a third of the
/// lines, neighbours nearly cancel.
fn extreme_line(format: Format, is_left: bool, random: &mut Random) -> Vec<u64> {
    let top = format.random_exponent(random);
    let spread = if random.random() { 2 } else { i64::from(format.fraction_bits) + 4 };
    let mut value = || format.random(top - random.random_range(0..=spread), random);
    let mut line = Vec::from_iter((0..LINE_BYTES / format.bytes).map(|_| value()));
    if random.random_ratio(1, 3) {
        for [first, second] in line.as_chunks_mut().0 {
            *second = if is_left { *first & !format.lowest_bit() ^ format.sign() } else { *first };
        }
    }
    line
}

impl Problems for Products {
    fn lines(&self) -> usize {
        ROWS + self.columns()
    }

    fn results(&self) -> usize {
        self.columns() / 2
    }

    fn number(&self, _: usize) -> Number {
        match self.format() {
            None => Number::Integer,
            Some(Format::FP64) => Number::F64,
            Some(_) => Number::F32,
        }
    }

    /// A multiply-add counts as 2.
    fn operations_per_round(&self) -> u64 {
        (2 * ROWS * self.columns() * self.depth() * Kind::Usual.repeats()) as u64
    }

    fn peak_operations_per_clock(&self, attributes: &Attributes) -> u64 {
        let (of_16_bits, fp32) = match attributes.compute_capability {
            (9, 0) => (4096, 256),
            (8, 0) => (2048, 128),
            (10 | 11, _) => (2048, 256),
            (..8, _) => (1024, 128),
            _ => (1024, 256),
        };
        match self {
            Self::Scalar(Format::FP32) => fp32,
            Self::Scalar(_) => fp32 / u64::from(attributes.fp32_to_fp64_ratio.max(1)),
            Self::Tensor(Format::FP64) => 128,
            _ => 2 * of_16_bits / self.element_bytes() as u64,
        }
    }

    fn is_voted_on(&self) -> bool {
        matches!(self, Self::Tensor(_))
    }

    fn add_operands(&self, kind: Kind, random: &mut Random, bytes: &mut Vec<u8>) {
        let is_left_wide: bool = random.random();
        for is_left in (0..self.lines()).map(|line| line < ROWS) {
            let each = 0..self.depth();
            let line = match (self.format(), kind) {
                (None, _) => each.map(|_| random.random()).collect(),
                (Some(format), Kind::Usual) => {
                    // Bell-shaped, and the same on any host.
                    let mut value = || random.random::<[f64; 3]>().iter().sum::<f64>() * 2.0 - 3.0;
                    each.map(|_| format.encode(value())).collect()
                }
                (Some(format), Kind::Exact) if self.is_voted_on() => {
                    let bits = self.exact_bits(format)[usize::from(is_left != is_left_wide)];
                    let mut value = || {
                        let magnitude = random.random_range(1..1i64 << bits);
                        if random.random() { magnitude } else { -magnitude }
                    };
                    each.map(|_| format.encode(value() as f64)).collect()
                }
                (Some(format), _) => extreme_line(format, is_left, random),
            };
            line.iter()
                .for_each(|bits: &u64| bytes.extend(&bits.to_le_bytes()[..self.element_bytes()]));
        }
    }

    fn expected(&self, kind: Kind, operands: &[u8]) -> Vec<Expected> {
        let (values, depth) = (self.decode(operands), self.depth());
        let (left, columns) = values.split_at(ROWS * depth);
        let right_row = |k| Vec::from_iter(columns.iter().copied().skip(k).step_by(depth));
        let right = Vec::from_iter((0..depth).map(right_row));
        let rows = Vec::from_iter(
            left.chunks(depth).map(|left| self.row(kind, Terms { left, right: &right })),
        );
        let threads = THREADS as usize;
        let elements = (0..self.results() * threads).map(|at| element(at / threads, at % threads));
        elements.map(|(row, column)| rows[row][column]).collect()
    }

    fn place(&self, result: usize, thread: usize) -> String {
        let (row, column) = element(result, thread);
        format!("row {row}, column {column}")
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    const TENSORS: [Format; 5] =
        [Format::BF16, Format::FP16, Format::FP8, Format::TF32, Format::FP64];

    fn problem(products: Products, kind: Kind, seed: u64) -> (Vec<f64>, Vec<Expected>) {
        let mut bytes = Vec::new();
        products.add_operands(kind, &mut Random::seed_from_u64(seed), &mut bytes);
        (products.decode(&bytes), products.expected(kind, &bytes))
    }

    #[test]
    fn an_exact_problem_has_no_sum_that_outgrows_the_bits_that_are_kept() {
        for (products, seed) in TENSORS.map(Products::Tensor).into_iter().zip(0..) {
            let (values, _) = problem(products, Kind::Exact, seed);
            let (left, right) = values.split_at(ROWS * products.depth());
            let [left, right] =
                [left, right].map(|side| side.iter().fold(0.0, |a, b| b.abs().max(a)));
            let most = left * right * products.depth() as f64;
            let room = power_of_two(products.kept_bits().into());
            assert!(values.iter().all(|value| value.fract() == 0.0));
            assert!((room / 8.0..room).contains(&most), "{products:?}: {most}");
        }
    }

    #[test]
    fn an_extreme_problem_has_subnormals_cancellation_and_values_near_overflow() {
        for format in TENSORS.into_iter().chain([Format::FP32]) {
            let (values, _) = problem(Products::Tensor(format), Kind::Extreme, 1);
            let top = format.decode(format.encode(f64::MAX));
            let has = |holds: &dyn Fn(f64) -> bool| values.iter().any(|value| holds(value.abs()));
            assert!(values.iter().all(|value| value.is_finite()), "{format:?}");
            assert!(has(&|it| it > 0.0 && it < format.least_normal()) && has(&|it| it > top / 2.0));
            assert!(values.windows(2).any(|pair| pair[0] == -pair[1] && pair[0] != 0.0));
        }
    }

    #[test]
    fn the_bound_is_tight_enough_to_hold_most_extreme_sums_to_their_size() {
        for format in TENSORS {
            let (_, expected) = problem(Products::Tensor(format), Kind::Extreme, 2);
            let is_held = |it: &&Expected| matches!(it, Expected::Near { value, within } if *within < value.abs());
            let share = expected.iter().filter(is_held).count() as f64 / expected.len() as f64;
            assert!(share > if format == Format::FP8 { 0.2 } else { 0.4 }, "{format:?}: {share}");
        }
    }
}
