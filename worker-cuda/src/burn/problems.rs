//! What the host knows of the problems that `kernels/rounds.cuh` works.

use std::fmt;

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{driver::Attributes, kernels::THREADS};

pub type Random = Xoshiro256PlusPlus;

pub const LINE_BYTES: usize = 128;

/// The problems of one action, in the kernel's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Values like a model's, worked over and over. This draws the power, and is what is timed.
    Usual,
    /// The whole range of exponents, with subnormals, cancellation and overflow.
    Extreme,
    /// Sums that never round, so that the CPU knows them even for tensor cores.
    Exact,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Usual, Self::Extreme, Self::Exact];

    /// How often a round adds each product.
    pub fn repeats(self) -> usize {
        if self == Self::Usual { 16 } else { 1 }
    }
}

pub trait Problems: Sync {
    /// Of one problem's operands.
    fn lines(&self) -> usize;

    /// How many each thread has.
    fn results(&self) -> usize;

    fn number(&self, result: usize) -> Number;

    /// What one block does in a round of the first problem.
    fn operations_per_round(&self) -> u64;

    /// For one SM, roughly. It only sets an action's length.
    fn peak_operations_per_clock(&self, attributes: &Attributes) -> u64;

    /// Whether some results have bits that only a like card can confirm.
    fn is_voted_on(&self) -> bool;

    fn add_operands(&self, kind: Kind, random: &mut Random, bytes: &mut Vec<u8>);

    /// For each result, and within that for each thread.
    fn expected(&self, kind: Kind, operands: &[u8]) -> Vec<Expected>;

    /// Such as `row 3, column 5`.
    fn place(&self, result: usize, thread: usize) -> String;
}

impl dyn Problems {
    /// Those of every kind. They depend on nothing but the seed.
    pub fn operands(&self, seed: u32) -> Vec<u8> {
        let (mut random, mut bytes) = (Random::seed_from_u64(seed.into()), Vec::new());
        Kind::ALL.into_iter().for_each(|kind| self.add_operands(kind, &mut random, &mut bytes));
        bytes
    }

    pub fn result_bytes(&self) -> usize {
        if self.number(0) == Number::F64 { 8 } else { 4 }
    }

    /// One block's, with room for one more thread's results.
    pub fn answer_bytes(&self) -> usize {
        self.results() * (THREADS as usize + 1) * self.result_bytes()
    }
}

/// What a result's bits stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Integer,
    F32,
    F64,
}

impl Number {
    fn value(self, bits: u64) -> f64 {
        match self {
            Self::Integer => (bits as i32).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    pub fn spell(self, bits: u64) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::Integer => write!(f, "{bits:#010x}"),
            Self::F32 => write!(f, "{:?} ({bits:#010x})", f32::from_bits(bits as u32)),
            Self::F64 => write!(f, "{:?} ({bits:#018x})", f64::from_bits(bits)),
        })
    }
}

/// What the CPU knows of one result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expected {
    Bits(u64),
    Near {
        value: f64,
        within: f64,
    },
    /// A sum may have overflowed on the way, so only the vote can tell.
    Anything,
}

impl Expected {
    /// IEEE fixes the bits of any result but a NaN.
    pub fn float(value: f32) -> Self {
        match value.is_nan() {
            true => Self::Near { value: f64::NAN, within: 0.0 },
            false => Self::Bits(value.to_bits().into()),
        }
    }

    pub fn admits(self, number: Number, bits: u64) -> bool {
        let found = number.value(bits);
        match self {
            Self::Bits(right) => bits == right,
            Self::Near { value, within } if value.is_finite() => (found - value).abs() <= within,
            Self::Near { value, .. } => found == value || (found.is_nan() && value.is_nan()),
            Self::Anything => true,
        }
    }

    pub fn spell(self, number: Number) -> String {
        match self {
            Self::Bits(bits) => number.spell(bits).to_string(),
            Self::Near { value, within: 0.0 } => format!("{value:?}"),
            Self::Near { value, within } => format!("{value:?} ± {within:.1e}"),
            Self::Anything => "anything".into(),
        }
    }
}
