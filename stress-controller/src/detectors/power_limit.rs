//! `config-mismatch`: a card's power limit is set under its default.

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
};
use crate::report::kind::Kind;

/// The two figures may have been rounded differently.
const SLACK_W: f64 = 1.0;

/// By GPU: its lowest limit, and its default.
#[derive(Default)]
pub(super) struct PowerLimit(Vec<Option<(f64, f64)>>);

impl Checker for PowerLimit {
    fn kind(&self) -> Kind {
        Kind::ConfigMismatch
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (lowest, facts) = (slot(&mut self.0, gpu.index()), Facts(facts));
        let read = facts.number("power_limit_w").zip(facts.number("power_limit_default_w"));
        if let Some((limit, default)) = read.filter(|now| lowest.is_none_or(|it| now.0 < it.0)) {
            *lowest = read;
            run.has_news |= limit + SLACK_W < default;
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let lowered = self.0[gpu.index].filter(|(limit, default)| limit + SLACK_W < *default);
        let finding = lowered.map(|(limit, default)| {
            let message =
                format!("its power limit is {limit:.0} W, under its default of {default:.0} W");
            (run.finding(Kind::ConfigMismatch, Some(gpu.place), message))
                .remedy("Unless that is meant, raise it with nvidia-smi -pl.")
                .text("cause", "power-limit")
                .number("power_limit_w", limit)
                .number("power_limit_default_w", default)
        });
        Conclusion::of(finding, self.0[gpu.index].is_some(), "the power limit could not be read")
    }
}
