//! Each test's rates over a fleet's like cards.

use std::collections::{BTreeMap, BTreeSet};

use gpu_health::{
    Test,
    facts::key,
    text::{Nanos, printable},
};

use super::{GpuSummary, Summary};

/// What the cards of one model reached in one test.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spread<'a> {
    /// Such as `bf16`.
    pub test: &'static str,
    /// Such as `TFLOP/s`.
    pub unit: &'static str,
    /// The highest floor that any of them was held to.
    pub floor: Option<f64>,
    /// At least one, from the lowest. A card that fell under its floor has the rate that it fell to.
    pub rates: Vec<(f64, &'a GpuSummary)>,
}

impl Spread<'_> {
    /// The lowest, the median and the highest.
    pub fn figures(&self) -> [f64; 3] {
        [0, self.rates.len() / 2, self.rates.len() - 1].map(|rank| self.rates[rank].0)
    }

    /// The median of the power that the cards reached, where the test ran for long enough to tell.
    pub fn power_w(&self) -> Option<f64> {
        let mut all =
            Vec::from_iter(self.rates.iter().filter_map(|(_, gpu)| gpu.rates[self.test].power_w));
        all.sort_by(f64::total_cmp);
        all.get(all.len() / 2).copied()
    }

    /// For an all-reduce, such as `network: 8 bytes took 31.0 us, over IB`.
    pub fn connections(&self) -> Option<String> {
        let rates = self.rates.iter().map(|(_, gpu)| &gpu.rates[self.test]);
        let mut latencies = Vec::from_iter(rates.clone().filter_map(|rate| rate.latency_ns));
        latencies.sort_unstable();
        let median = Nanos(*latencies.get(latencies.len() / 2)? as f64);
        let transports = BTreeSet::from_iter(rates.filter_map(|rate| rate.transport.as_deref()));
        let over = match printable(&Vec::from_iter(transports).join(" or "), 200) {
            names if names.is_empty() => names,
            names => format!(", over {names}"),
        };
        Some(format!("{}: 8 bytes took {median}{over}", self.test))
    }

    /// How many cards were under their floors.
    pub fn low(&self) -> usize {
        self.rates.iter().filter(|(_, gpu)| gpu.rates[self.test].is_low()).count()
    }
}

impl Summary {
    /// By the cards' model, a spread for each test that gave any of them a rate.
    pub fn spreads(&self) -> BTreeMap<&str, Vec<Spread<'_>>> {
        let mut by_model = BTreeMap::<_, Vec<_>>::new();
        for gpu in self.gpus.iter().filter(|gpu| !gpu.rates.is_empty()) {
            by_model
                .entry(gpu.facts.get(key::NAME).map_or("", String::as_str))
                .or_default()
                .push(gpu);
        }
        let spreads =
            |cards: Vec<_>| Test::ALL.iter().filter_map(|&test| spread(test, &cards)).collect();
        by_model.into_iter().map(|(model, cards)| (model, spreads(cards))).collect()
    }
}

fn spread<'a>(test: Test, cards: &[&'a GpuSummary]) -> Option<Spread<'a>> {
    let all = || cards.iter().filter_map(|&gpu| Some((gpu.rates.get(test.name())?, gpu)));
    let mut rates = Vec::from_iter(all().filter_map(|(rate, gpu)| Some((rate.reached()?, gpu))));
    rates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let floor = all().filter_map(|(rate, _)| rate.floor).reduce(f64::max);
    (!rates.is_empty()).then_some(Spread { test: test.name(), unit: test.unit().0, floor, rates })
}
