//! `overheating`: a card or its memory is over its own limit, whether or not it has slowed down.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind};

pub(super) const RULE: Rule = Rule::new(Kind::Overheating, Needs::Facts, |case| case.each(judge))
    .unless(|it| {
        it.workers.is_server().then_some("an inference server does not report its temperature")
    });

/// For a card whose limits are unknown. None is meant to run hotter.
const HIGHEST_LIMITS_C: [f64; 2] = [100.0, 110.0];

fn judge(card @ Evidence { facts, .. }: &Evidence) -> Conclusion {
    let model = card.catalogue();
    let parts = [
        (
            "it",
            "temperature",
            &facts.temperature_c,
            &facts.temperature_limit_c,
            model.map(|it| it.temperature_limit_c),
        ),
        (
            "its memory",
            "memory-temperature",
            &facts.memory_temperature_c,
            &facts.memory_temperature_limit_c,
            model.and_then(|it| it.memory_temperature_limit_c),
        ),
    ];
    let findings = parts.into_iter().zip(HIGHEST_LIMITS_C).filter_map(
        |((part, cause, read, own, listed), highest)| {
            let limit = own.highest().copied().filter(|&it| it > 0.0).or(listed).unwrap_or(highest);
            let &degrees = read.highest().filter(|&&degrees| degrees > limit)?;
            let finding = Finding::new(format!(
                "{part} reached {degrees:.0} °C, over its limit of {limit:.0} °C"
            ));
            Some(
                finding
                    .text("cause", cause)
                    .number("temperature_c", degrees)
                    .number("limit_c", limit),
            )
        },
    );
    Conclusion::of(findings, !facts.temperature_c.is_empty(), "its temperature could not be read")
}
