//! An axis: its range, and ticks at round numbers.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

const MOST_TICKS: usize = 9;
/// Beyond these, ranges overflow.
const LARGEST: f64 = 1e30;
const SMALLEST: f64 = 1e-30;

/// How one direction of a chart is drawn.
#[derive(Clone, Debug)]
pub struct Axis {
    pub(super) label: String,
    is_log: bool,
    ticks: Vec<(f64, String)>,
    pub(super) marks: Vec<(f64, String)>,
}

impl Axis {
    /// A linear axis that includes 0. Put the unit in the label.
    pub fn new(label: impl Into<String>) -> Self {
        Self { label: label.into(), is_log: false, ticks: Vec::new(), marks: Vec::new() }
    }

    /// The same on a logarithmic scale.
    pub fn log(self) -> Self {
        Self { is_log: true, ..self }
    }

    /// These ticks and their names, in place of round numbers.
    pub fn ticks(self, ticks: impl IntoIterator<Item = (f64, String)>) -> Self {
        let ticks = ticks.into_iter().filter(|tick| self.shows(tick.0)).collect();
        Self { ticks, ..self }
    }

    /// On an x axis: an upright line where each of these periods begins, with its name.
    pub fn marks(self, marks: impl IntoIterator<Item = (f64, String)>) -> Self {
        let marks = marks.into_iter().filter(|mark| self.shows(mark.0)).collect();
        Self { marks, ..self }
    }

    pub(super) fn shows(&self, value: f64) -> bool {
        value.abs() <= LARGEST && (!self.is_log || value >= SMALLEST)
    }

    pub(super) fn scale(&self, values: impl Iterator<Item = f64>) -> Scale {
        let (low, high) = values
            .chain(self.ticks.iter().map(|tick| tick.0))
            .map(|value| (value, value))
            .reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
            .unwrap_or((1.0, 1.0));
        let mut axis = self.clone();
        if !axis.ticks.is_empty() && low < high {
            return Scale { axis, range: low..high };
        }
        let (range, ticks) =
            if self.is_log { log_ticks(low, high) } else { linear_ticks(low, high) };
        if axis.ticks.is_empty() {
            axis.ticks = ticks.into_iter().map(|tick| (tick, round_number(tick))).collect();
        }
        Scale { axis, range }
    }
}

/// 1, 2, 5, 10, 20 and so on, by index; 0 gives 1.
fn one_two_five(index: i32) -> f64 {
    [1.0, 2.0, 5.0][index.rem_euclid(3) as usize] * 10f64.powi(index.div_euclid(3))
}

/// The index of the first of [`one_two_five`] that is not under `value`.
fn index_from(value: f64) -> i32 {
    let decade = 3 * value.log10().floor() as i32;
    (decade..decade + 3).find(|&index| one_two_five(index) >= value).unwrap_or(decade + 3)
}

fn linear_ticks(low: f64, high: f64) -> (Range<f64>, Vec<f64>) {
    let low = low.min(0.0);
    let high = if high.max(0.0) - low < SMALLEST { 1.0 } else { high.max(0.0) };
    let step = one_two_five(index_from((high - low) / (MOST_TICKS - 1) as f64));
    let (first, last) = ((low / step).floor() as i32, (high / step - 1e-9).ceil() as i32);
    let ticks = (first..=last).map(|index| f64::from(index) * step).collect();
    (f64::from(first) * step..f64::from(last) * step, ticks)
}

fn log_ticks(low: f64, high: f64) -> (Range<f64>, Vec<f64>) {
    let first = index_from(low * 1.000_001) - 1;
    let last = index_from(high).max(first + 1);
    let count = (last - first) as usize + 1;
    let stride = if count <= MOST_TICKS { 1 } else { 3 * count.div_ceil(3 * MOST_TICKS) as i32 };
    let ticks = (first..=last).filter(|index| index % stride == 0).map(one_two_five).collect();
    (one_two_five(first)..one_two_five(last), ticks)
}

fn round_number(value: f64) -> String {
    let (divisor, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|&(divisor, _)| value.abs() >= divisor)
        .unwrap_or((1.0, ""));
    // The narrower type prints without the error that the arithmetic left.
    format!("{}{suffix}", (value / divisor) as f32)
}

/// An axis fitted to its data.
pub(super) struct Scale {
    pub axis: Axis,
    range: Range<f64>,
}

impl Ranged for Scale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let place = |value: f64| if self.axis.is_log { value.ln() } else { value };
        let (low, high) = (place(self.range.start), place(self.range.end));
        from + (f64::from(to - from) * (place(*value) - low) / (high - low)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let is_minor = hint.weight().allow_light_points();
        self.axis.ticks.iter().filter(|_| !is_minor).map(|tick| tick.0).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Scale {
    fn format_ext(&self, value: &f64) -> String {
        let tick = self.axis.ticks.iter().find(|tick| tick.0 == *value);
        tick.map_or_else(String::new, |tick| super::label(&tick.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(axis: Axis, values: &[f64]) -> String {
        let names = axis.scale(values.iter().copied()).axis.ticks.into_iter().map(|tick| tick.1);
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_cover_the_data() {
        assert_eq!(ticks(Axis::new(""), &[0.21, 0.58]), "0 0.1 0.2 0.3 0.4 0.5 0.6");
        assert_eq!(ticks(Axis::new(""), &[2400.0]), "0 500 1k 1.5k 2k 2.5k");
        assert_eq!(ticks(Axis::new(""), &[0.0]), "0 0.2 0.4 0.6 0.8 1");
        assert_eq!(ticks(Axis::new("").log(), &[3.0, 40.0]), "2 5 10 20 50");
        assert_eq!(ticks(Axis::new("").log(), &[1.0]), "1 2");
        assert_eq!(ticks(Axis::new("").log(), &[1.0, 2e5]), "1 10 100 1k 10k 100k");
    }
}
