//! How far two runs could differ by chance, going by how their own intervals differ.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::figures::FigureKind;

/// One-sided. It is strict because a comparison tests a dozen figures.
const CONFIDENCE: f64 = 0.995;
/// A run's tail follows what else its machine was doing, which more intervals do not average out.
const TAIL_DEVIATIONS: f64 = 3.0;

/// A running mean and variance, by Welford's method.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variation {
    count: f64,
    pub mean: f64,
    squares: f64,
}

impl Variation {
    pub fn add(&mut self, value: f64) {
        let from_old_mean = value - self.mean;
        self.count += 1.0;
        self.mean += from_old_mean / self.count;
        self.squares += from_old_mean * (value - self.mean);
    }

    /// As if each value had been multiplied by `factor`.
    pub fn scaled(self, factor: f64) -> Self {
        Self { mean: self.mean * factor, squares: self.squares * factor * factor, ..self }
    }

    fn variance(self) -> Option<f64> {
        (self.count >= 2.0).then(|| self.squares / (self.count - 1.0))
    }
}

/// By Welch's t-test. `None` if either run has under two intervals.
pub fn between([first, second]: [Variation; 2], kind: FigureKind) -> Option<f64> {
    let variances = [first.variance()?, second.variance()?];
    let [a, b] = [variances[0] / first.count, variances[1] / second.count];
    let freedom = (a + b).powi(2) / (a * a / (first.count - 1.0) + b * b / (second.count - 1.0));
    // With no variance at all the degrees of freedom are undefined, and there is no noise.
    let quantile = StudentsT::new(0.0, 1.0, freedom.clamp(1.0, 1000.0))
        .map_or(0.0, |t| t.inverse_cdf(CONFIDENCE));
    let deviations = if kind == FigureKind::Tail { TAIL_DEVIATIONS } else { 0.0 };
    Some((quantile * (a + b).sqrt()).max(deviations * (variances[0] + variances[1]).sqrt()))
}
