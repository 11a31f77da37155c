//! Keeps each card's clock, power and temperature over the run, in bounded memory.

use gpu_health::Facts;

use crate::{
    report::{GpuSummary, Reading},
    types::Time,
};

/// Shared among the fleet's GPUs, within these bounds for each.
const FLEET_POINTS: usize = 8_000;
const FEWEST_POINTS: usize = 4;
const MOST_POINTS: usize = 240;

#[derive(Default)]
pub(in crate::detectors) struct Sensors {
    points: Vec<Reading>,
    /// How many times neighbouring points have been joined.
    joins: u32,
    readings_in_last: u64,
}

fn join(earlier: Reading, later: Reading) -> Reading {
    let pick = |first: Option<f64>, second, keep: fn(f64, f64) -> f64| {
        first.into_iter().chain(second).reduce(keep)
    };
    Reading {
        at_ns: later.at_ns,
        clock_mhz: pick(earlier.clock_mhz, later.clock_mhz, f64::min),
        power_w: pick(earlier.power_w, later.power_w, f64::max),
        temperature_c: pick(earlier.temperature_c, later.temperature_c, f64::max),
    }
}

impl Sensors {
    pub fn read(&mut self, facts: &Facts, now: Time, gpus: usize) {
        let Facts { clock_mhz, power_w, temperature_c, .. } = *facts;
        if clock_mhz.or(power_w).or(temperature_c).is_none() {
            return;
        }
        let reading = Reading { at_ns: now.0, clock_mhz, power_w, temperature_c };
        match self.points.last_mut() {
            Some(last) if self.readings_in_last < 1 << self.joins => {
                (*last, self.readings_in_last) = (join(*last, reading), self.readings_in_last + 1)
            }
            _ => {
                self.points.push(reading);
                self.readings_in_last = 1;
            }
        }
        if self.points.len() > (FLEET_POINTS / gpus).clamp(FEWEST_POINTS, MOST_POINTS) {
            let pairs = self.points.chunks(2);
            self.points = pairs.filter_map(|pair| pair.iter().copied().reduce(join)).collect();
            self.joins += 1;
        }
    }

    pub fn fill_in(&self, row: &mut GpuSummary) {
        let whole = self.points.iter().copied().reduce(join);
        row.peak_power_w = whole.and_then(|whole| whole.power_w);
        row.peak_temperature_c = whole.and_then(|whole| whole.temperature_c);
        row.readings.clone_from(&self.points);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_keeps_few_points_and_its_one_peak() {
        let mut sensors = Sensors::default();
        for second in 0..86_400 {
            let degrees = if second == 50_001 { "91" } else { "60" };
            let facts = Facts::from_iter([("temperature_c", degrees)]);
            sensors.read(&facts, Time(second), 8);
        }
        assert!((MOST_POINTS / 2..=MOST_POINTS).contains(&sensors.points.len()));
        let hot = sensors.points.iter().filter(|point| point.temperature_c == Some(91.0));
        assert_eq!(hot.count(), 1);
    }
}
