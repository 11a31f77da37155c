//! A series of any length, in bounded memory.

const MAX_POINTS: usize = 512;

/// Once it is full, each point is the mean of twice as many values as before.
#[derive(Debug, Default)]
pub(super) struct Trace {
    pub points: Vec<f64>,
    doublings: u32,
    unfinished: (f64, u64),
}

impl Trace {
    pub fn values_per_point(&self) -> f64 {
        f64::from(self.doublings).exp2()
    }

    pub fn push(&mut self, value: f64) {
        let (sum, count) = (self.unfinished.0 + value, self.unfinished.1 + 1);
        self.unfinished = (sum, count);
        if count >> self.doublings > 0 {
            self.points.push(sum / count as f64);
            self.unfinished = (0.0, 0);
        }
        if self.points.len() == MAX_POINTS {
            self.points = self.points.chunks(2).map(mean).collect();
            self.doublings += 1;
        }
    }
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// There must be at least one value.
pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// A standard deviation that a few outliers do not move.
pub(super) fn scatter(values: &[f64]) -> f64 {
    let middle = median(values);
    1.4826 * median(&values.iter().map(|value| (value - middle).abs()).collect::<Vec<_>>())
}

/// In order, and as equal in length as they can be. There must be at least `N` values.
pub(super) fn parts<const N: usize>(values: &[f64]) -> [&[f64]; N] {
    std::array::from_fn(|part| &values[part * values.len() / N..(part + 1) * values.len() / N])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_keeps_its_shape_in_few_points() {
        let mut trace = Trace::default();
        (0..4096).for_each(|value| trace.push(value.into()));
        assert_eq!((trace.points.len(), trace.values_per_point()), (256, 16.0));
        assert_eq!((trace.points[0], trace.points[255]), (7.5, 4087.5));
    }
}
