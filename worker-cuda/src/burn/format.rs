//! The formats of operands, and random values in each.

use rand::RngExt;

use super::problems::Random;

/// A binary floating-point format. Its bits fill `bytes` from the top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub bytes: usize,
    exponent_bits: u32,
    pub fraction_bits: u32,
}

impl Format {
    pub const BF16: Self = Self { bytes: 2, exponent_bits: 8, fraction_bits: 7 };
    pub const FP16: Self = Self { bytes: 2, exponent_bits: 5, fraction_bits: 10 };
    /// E4M3, which has no infinity, and one NaN of each sign.
    pub const FP8: Self = Self { bytes: 1, exponent_bits: 4, fraction_bits: 3 };
    pub const TF32: Self = Self { bytes: 4, exponent_bits: 8, fraction_bits: 10 };
    pub const FP32: Self = Self { bytes: 4, exponent_bits: 8, fraction_bits: 23 };
    pub const FP64: Self = Self { bytes: 8, exponent_bits: 11, fraction_bits: 52 };

    fn bias(self) -> i64 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    fn magnitude_bits(self) -> u32 {
        self.exponent_bits + self.fraction_bits
    }

    fn padding(self) -> u32 {
        8 * self.bytes as u32 - 1 - self.magnitude_bits()
    }

    fn largest_magnitude(self) -> u64 {
        let not_finite = if self == Self::FP8 { 1 } else { 1 << self.fraction_bits };
        (1 << self.magnitude_bits()) - 1 - not_finite
    }

    /// As it is stored, with its bias.
    pub fn highest_exponent(self) -> i64 {
        (self.largest_magnitude() >> self.fraction_bits) as i64
    }

    pub fn least_normal(self) -> f64 {
        power_of_two(1 - self.bias())
    }

    pub fn sign(self) -> u64 {
        1 << (8 * self.bytes - 1)
    }

    pub fn lowest_bit(self) -> u64 {
        1 << self.padding()
    }

    /// A finite number. The fraction is taken from the top of `bits`.
    fn join(self, is_negative: bool, exponent: i64, bits: u64) -> u64 {
        let exponent = exponent.clamp(0, self.highest_exponent()) as u64;
        let magnitude = exponent << self.fraction_bits | bits >> (64 - self.fraction_bits);
        (u64::from(is_negative) * self.sign())
            | magnitude.min(self.largest_magnitude()) << self.padding()
    }

    /// Cuts off the bits that do not fit.
    pub fn encode(self, value: f64) -> u64 {
        let bits = value.abs().to_bits();
        self.join(value < 0.0, (bits >> 52) as i64 - 1023 + self.bias(), bits << 12)
    }

    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::FP64 {
            return f64::from_bits(bits);
        }
        let magnitude = (bits & !self.sign()) >> self.padding();
        let exponent = (magnitude >> self.fraction_bits).max(1);
        let significand = magnitude - ((exponent - 1) << self.fraction_bits);
        let scale = power_of_two(exponent as i64 - self.bias() - i64::from(self.fraction_bits));
        significand as f64 * if bits & self.sign() == 0 { scale } else { -scale }
    }

    /// Any exponent, with more of the lowest and the highest.
    pub fn random_exponent(self, random: &mut Random) -> i64 {
        match random.random_range(0..16) {
            0 => 0,
            1 => self.highest_exponent(),
            _ => random.random_range(0..=self.highest_exponent()),
        }
    }

    /// One in four ends in zeros, or in ones: those are what carries and ties are made of.
    pub fn random(self, exponent: i64, random: &mut Random) -> u64 {
        let (bits, tail) =
            (random.random::<u64>(), u64::MAX >> random.random_range(0..self.fraction_bits));
        let bits = match random.random_range(0..8) {
            0 => bits & !tail,
            1 => bits | tail,
            _ => bits,
        };
        self.join(random.random(), exponent, bits)
    }
}

pub fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_finite_value_of_16_bits_decodes_as_another_library_reads_it() {
        for bits in 0..=u16::MAX {
            for (format, value) in [
                (Format::BF16, bf16::from_bits(bits).to_f64()),
                (Format::FP16, f16::from_bits(bits).to_f64()),
            ] {
                assert!(!value.is_finite() || format.decode(bits.into()) == value, "{bits:#x}");
                let is_normal = value.is_finite() && value.abs() >= format.least_normal();
                assert!(!is_normal || format.encode(value) == u64::from(bits), "{bits:#x}");
            }
        }
    }

    #[test]
    fn the_largest_values_are_those_of_the_standards() {
        let largest = |format: Format| format.decode(format.join(false, i64::MAX, u64::MAX));
        let formats = [Format::FP8, Format::FP16, Format::FP32, Format::FP64];
        assert_eq!(formats.map(largest), [448.0, 65504.0, f32::MAX.into(), f64::MAX]);
    }
}
