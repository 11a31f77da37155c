//! `config-mismatch`: a card's power limit is set under its default.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind};

pub(super) const RULE: Rule =
    Rule::new(Kind::ConfigMismatch, Needs::Facts, |case| case.each(judge));

/// The two figures may have been rounded differently.
const SLACK_W: f64 = 1.0;

fn judge(Evidence { facts, .. }: &Evidence) -> Conclusion {
    let limits = facts.power_limit_w.lowest().zip(facts.power_limit_default_w.last());
    let lowered = limits.filter(|&(limit, &default)| limit + SLACK_W < default);
    let finding = lowered.map(|(&limit, &default)| {
        Finding::new(format!(
            "its power limit is {limit:.0} W, under its default of {default:.0} W"
        ))
        .remedy("Unless that is meant, raise it with nvidia-smi -pl.")
        .text("cause", "power-limit")
        .number("power_limit_w", limit)
        .number("power_limit_default_w", default)
    });
    Conclusion::of(finding, limits.is_some(), "the power limit could not be read")
}
