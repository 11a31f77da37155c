//! The device times of one kind of work on one GPU, reduced to what the detectors need.

use clockwork_proto::ActionKind;

use super::trend::Trend;
use crate::{Time, stats::Sample};

/// With fewer samples, jitter alone could move a mean past a threshold.
pub(super) const MIN_SAMPLES: u64 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: u64,
    sum: f64,
    squares: f64,
}

impl Moments {
    /// Those of `count` samples of which this much is known.
    pub fn with(count: u64, mean: f64, variance_of_mean: f64) -> Self {
        let samples = count as f64;
        let squares = (variance_of_mean * (samples - 1.0) + mean * mean) * samples;
        Self { count, sum: mean * samples, squares }
    }

    #[inline]
    fn add(&mut self, value: f64) {
        (self.count, self.sum, self.squares) =
            (self.count + 1, self.sum + value, self.squares + value * value);
    }

    pub fn merged(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
        }
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count >= MIN_SAMPLES).then(|| self.sum / self.count as f64)
    }

    pub fn variance_of_mean(&self) -> f64 {
        let count = self.count as f64;
        (self.squares / count - (self.sum / count).powi(2)).max(0.0) / (count - 1.0)
    }
}

/// Work whose times are comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub entry: u32,
    pub kind: ActionKind,
    pub batch: u32,
}

/// A time that is worse than the one that it is compared with.
#[derive(Clone, Copy, Debug)]
pub(super) struct Excess {
    pub ns: f64,
    pub reference_ns: f64,
}

impl Excess {
    pub fn ratio(self) -> f64 {
        self.ns / self.reference_ns
    }
}

/// The worst stretch of slow windows.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlowSpell {
    pub excess: Excess,
    pub is_against_peers: bool,
    /// From the first slow stretch to the last; `None` when only the whole run's mean is slow.
    pub period: Option<(Time, Time)>,
}

#[derive(Debug)]
pub(super) struct Series {
    pub key: Key,
    pub profiled_ns: u64,
    /// Samples since the last window that had enough: alone, and beside a load.
    window: [Moments; 2],
    earlier: Moments,
    pub latest_mean: Option<f64>,
    /// The slow windows in a row so far: how many, and since when.
    pub streak: Option<(u32, Time)>,
    pub slow: Option<SlowSpell>,
    /// From the first full window on.
    trend: Option<Box<Trend>>,
    pub drift: Option<Excess>,
    /// The warm-up's samples: alone, and beside a load in its first half and its second.
    warmup: [Moments; 3],
    /// Weighted means, alone and beside a load, of the windows that had both.
    paired: [Moments; 2],
}

impl Series {
    #[inline]
    pub fn of<'a>(all: &'a mut Vec<Self>, sample: &Sample) -> &'a mut Self {
        let key = Key { entry: sample.entry, kind: sample.kind, batch: sample.batch };
        let index = all.iter().position(|series| series.key == key).unwrap_or_else(|| {
            all.reserve_exact(1);
            all.push(Self::new(key));
            all.len() - 1
        });
        all[index].profiled_ns = sample.profiled_ns;
        &mut all[index]
    }

    fn new(key: Key) -> Self {
        Self {
            key,
            profiled_ns: 0,
            window: Default::default(),
            earlier: Moments::default(),
            latest_mean: None,
            streak: None,
            slow: None,
            trend: None,
            drift: None,
            warmup: Default::default(),
            paired: Default::default(),
        }
    }

    pub fn warm_up(&mut self, time_ns: u64, beside_load: bool, is_second_half: bool) {
        self.warmup[usize::from(beside_load) * (1 + usize::from(is_second_half))]
            .add(time_ns as f64);
    }

    #[inline]
    pub fn add(&mut self, time_ns: u64, beside_load: bool) {
        self.window[usize::from(beside_load)].add(time_ns as f64);
    }

    pub fn whole_run(&self) -> Moments {
        self.earlier.merged(self.window[0]).merged(self.window[1])
    }

    /// Returns whether the window had enough samples; if not, they count toward the next.
    pub fn close_window(&mut self, drift_threshold: f64) -> bool {
        let all = self.window[0].merged(self.window[1]);
        let Some(mean) = all.mean() else { return false };
        let weight = self.window[0].count.min(self.window[1].count);
        for (paired, half) in
            self.paired.iter_mut().zip(std::mem::take(&mut self.window)).filter(|_| weight > 0)
        {
            paired.count += weight;
            paired.sum += half.sum / half.count as f64 * weight as f64;
        }
        (self.earlier, self.latest_mean) = (self.earlier.merged(all), Some(mean));
        let worst = self.drift.map_or(1.0 + drift_threshold, Excess::ratio);
        let rise = self.trend.get_or_insert_default().extend(all);
        self.drift = rise.filter(|rise| rise.ratio() > worst).or(self.drift);
        true
    }

    pub fn is_long_enough_for_drift(&self) -> bool {
        self.trend.as_ref().is_some_and(|trend| trend.is_long_enough())
    }

    /// Infers beside a load against Infers alone, if the run had both close together.
    ///
    /// The stress policy pauses loads in the middle of the warm-up. Both sides of the pause must
    /// be slower, so that a card that merely slows down or speeds up is not taken for this.
    pub fn interference(&self) -> Option<Excess> {
        let [alone, before, after] = self.warmup.map(|moments| moments.mean());
        let in_warmup = || {
            Some(Excess {
                ns: [before, after].into_iter().flatten().reduce(f64::min)?,
                reference_ns: alone?,
            })
        };
        let in_run =
            || Some(Excess { ns: self.paired[1].mean()?, reference_ns: self.paired[0].mean()? });
        in_warmup().or_else(in_run).filter(|_| self.key.kind == ActionKind::Infer)
    }
}
