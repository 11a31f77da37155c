//! LLM servers' figures over the measured period, for the metrics.

use stress_controller::report::{Interval, Pressure};

use super::board::Histogram;

#[derive(Default)]
pub struct TokenTotals {
    /// From the first interval that has tokens.
    pub answers: Option<u64>,
    pub short: u64,
    pub unmeasured: u64,
    /// Input and output, for as long as the server has counted all.
    pub counted: [Option<u64>; 2],
    /// TTFT, ITL and TPOT.
    pub times: [Histogram; 3],
    /// The latest.
    pub pressure: Pressure,
}

impl TokenTotals {
    pub fn add(&mut self, interval: &Interval) {
        let Some(more) = &interval.tokens else { return };
        if self.answers.is_none() {
            self.counted = [Some(0); 2];
        }
        *self.answers.get_or_insert(0) += more.answers;
        self.short += more.short.unwrap_or(0);
        self.unmeasured += more.unmeasured.unwrap_or(0);
        for (total, more) in self.counted.iter_mut().zip([more.input, more.output]) {
            *total = total.zip(more).map(|(total, more)| total + more);
        }
        for (which, times) in [&more.ttft_ns, &more.itl_ns, &more.tpot_ns].into_iter().enumerate() {
            self.times[which].add(&interval.tallies.token_times[which], times);
        }
        if let Some(pressure) = &interval.pressure {
            self.pressure = pressure.clone();
        }
    }
}
