//! The operands of `kernels/functions.cu`, and what the CPU knows of its results.

use bytemuck::{Pod, Zeroable};
use half::f16;
use rand::RngExt;

use super::{
    format::Format,
    problems::{Expected, Kind, LINE_BYTES, Number, Problems, Random},
};
use crate::{driver::Attributes, kernels::THREADS};

const WARP: usize = 32;
const SETS: usize = LINE_BYTES / size_of::<Operands>();
/// In the kernel's order. The first [`FLOATS`] are floats.
const RESULTS: [&str; 16] = [
    "softmax",
    "log-sum-exp",
    "RMSNorm",
    "exp2",
    "log2",
    "rsqrt",
    "division",
    "square root",
    "conversion from fp64",
    "conversion from an integer",
    "conversion to fp16",
    "conversion to an integer",
    "integer multiplication",
    "integer arithmetic",
    "shuffle",
    "atomic addition",
];
const FLOATS: usize = 10;
/// PTX holds each approximate function to about 2^-22 of its value, and a logarithm near 0 to that
/// much in all. The longest chain adds two such errors and six roundings, which is under half of this.
const ERROR: f64 = 1.0 / (1 << 19) as f64;
const LARGEST_LOGIT: f32 = 16.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operands {
    logit: f32,
    power: f32,
    a: f32,
    b: f32,
    for_half: f32,
    for_integer: f32,
    m: u32,
    n: u32,
}

impl Operands {
    fn new(random: &mut Random) -> Self {
        let float = |exponent: i64, random: &mut Random| {
            f32::from_bits(Format::FP32.random(exponent, random) as u32)
        };
        let any = |random: &mut Random| match random.random_range(0..128) {
            special @ 0..4 => [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY][special],
            // A logarithm shows its operand's low bits only near 1.
            4..16 => float(random.random_range(125..130), random).abs(),
            16..32 => float(Format::FP32.random_exponent(random), random),
            _ => float(Format::FP32.random_exponent(random), random).abs(),
        };
        // A conversion shows the bits that it drops only beside a tie.
        let near_tie = |value: f32, random: &mut Random| match random.random() {
            true => f32::from_bits(
                value.to_bits() & !0x1fff | 0x1000 | (1 << random.random_range(0..13)),
            ),
            false => value,
        };
        Self {
            logit: random.random_range(-LARGEST_LOGIT..LARGEST_LOGIT),
            power: match random.random() {
                true => random.random_range(-152.0..127.9),
                false => float(random.random_range(100..133), random),
            },
            a: any(random),
            b: any(random),
            for_half: near_tie(float(random.random_range(100..145), random), random),
            for_integer: float(random.random_range(124..160), random),
            m: random.random(),
            n: random.random(),
        }
    }
}

/// Within [`ERROR`] of its size. A result that is under the normal range may be 0.
fn near(value: f64, size: f64) -> Expected {
    Expected::Near { value, within: ERROR * size.abs() + f64::from(f32::MIN_POSITIVE) }
}

/// `block` has each thread's operands.
fn expected_of(block: &[Operands]) -> Vec<[Expected; RESULTS.len()]> {
    let (mut bins, mut counters) = ([0u32; THREADS as usize], [0u32; THREADS as usize]);
    for &Operands { m, n, .. } in block {
        let (bin, counter) =
            (&mut bins[(m % THREADS) as usize], &mut counters[(n % THREADS) as usize]);
        (*bin, *counter) = (bin.wrapping_add(n), counter.wrapping_add(m));
    }
    let mut all = Vec::new();
    for warp in block.chunks(WARP) {
        let largest = warp.iter().fold(f32::MIN, |most, it| most.max(it.logit));
        let weight = |logit: f32| f64::from(logit - largest).exp2();
        let total: f64 = warp.iter().map(|it| weight(it.logit)).sum();
        let squares: f64 = warp.iter().map(|it| f64::from(it.logit).powi(2)).sum();
        for &Operands { logit, power, a, b, for_half, for_integer, m, n } in warp {
            let (relative, word) =
                (|value| near(value, value), |word: u32| Expected::Bits(word.into()));
            let log = f64::from(a).log2();
            let mixed = m.wrapping_mul(n).wrapping_add(m / (n >> (m % 32) | 1));
            all.push([
                relative(weight(logit) / total),
                near(f64::from(largest) + total.log2(), (2.0 * LARGEST_LOGIT).into()),
                relative(f64::from(logit) / (squares / WARP as f64 + 1e-6).sqrt()),
                relative(f64::from(power).exp2()),
                near(log, log.abs().max(1.0)),
                relative(f64::from(b).sqrt().recip()),
                Expected::float(a / b),
                Expected::float(a.abs().sqrt()),
                Expected::float((f64::from(a) * f64::from(b) + f64::from(power)) as f32),
                Expected::float((m as i32 >> (n % 32)) as f32),
                word(f16::from_f32(for_half).to_bits().into()),
                word(for_integer.round_ties_even() as i32 as u32),
                word(((u64::from(m) * u64::from(n)) >> 32) as u32),
                word(mixed.wrapping_add(m.count_ones() + n.leading_zeros())),
                word(warp[n as usize % WARP].m),
                word(bins[all.len()] ^ counters[all.len()]),
            ]);
        }
    }
    all
}

pub struct Functions;

impl Problems for Functions {
    fn lines(&self) -> usize {
        THREADS as usize
    }

    fn results(&self) -> usize {
        SETS * RESULTS.len()
    }

    fn number(&self, result: usize) -> Number {
        if result % RESULTS.len() < FLOATS { Number::F32 } else { Number::Integer }
    }

    /// Each result counts as 1.
    fn operations_per_round(&self) -> u64 {
        self.results() as u64 * u64::from(THREADS)
    }

    fn peak_operations_per_clock(&self, _: &Attributes) -> u64 {
        4
    }

    fn is_voted_on(&self) -> bool {
        true
    }

    fn add_operands(&self, _: Kind, random: &mut Random, bytes: &mut Vec<u8>) {
        (0..self.lines() * SETS)
            .for_each(|_| bytes.extend(bytemuck::bytes_of(&Operands::new(random))));
    }

    fn expected(&self, _: Kind, operands: &[u8]) -> Vec<Expected> {
        let all = operands.chunks(size_of::<Operands>()).map(bytemuck::pod_read_unaligned);
        let mut expected = Vec::new();
        for set in 0..SETS {
            let threads = expected_of(&Vec::from_iter(all.clone().skip(set).step_by(SETS)));
            for result in 0..RESULTS.len() {
                expected.extend(threads.iter().map(|results| results[result]));
            }
        }
        expected
    }

    fn place(&self, result: usize, thread: usize) -> String {
        format!("{} in thread {thread}", RESULTS[result % RESULTS.len()])
    }
}
