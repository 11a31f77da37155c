//! `throttled`, from the clock that each Infer's result carries, and from the card's own reasons.

use super::{Case, Needs, Rule, Ruling};
use crate::{
    Conclusion, Evidence, Finding, Kind, Standard,
    evidence::{SUSTAINED_WINDOWS, Throttling, WINDOW},
    peers::highest,
    text::Nanos,
};

pub(super) const RULE: Rule = Rule::new(Kind::Throttled, Needs::Facts, judge).unless(|standard| {
    if standard.workers.is_server() {
        return Some("an inference server does not report its clock");
    }
    (standard.is_shorter_than(SUSTAINED_WINDOWS * WINDOW) && !standard.is_check())
        .then_some("it takes a --duration of 2s")
});

/// Less may be a moment at the limit, and the driver counts a power brake from its first microsecond.
const LEAST_THERMAL_US: u64 = 250_000;

fn judge(case: &Case) -> Ruling {
    // Several runs have no windows in common, so their GPUs are compared at their lowest.
    let cards = case.peers().filter(|_| case.fleet.is_joined || !case.fleet.baseline.is_empty());
    let best = highest(cards.filter_map(|card| Some((card.model(), card.clock.lowest_mhz?))));
    case.each(|card| {
        let lowest = card.clock.lowest_mhz.zip(best.get(card.model()));
        let low =
            lowest.map(|(mhz, &usual_mhz)| Throttling { mhz, usual_mhz, is_against_peers: true });
        conclude(card, low.filter(|it| it.is_fault(case.standard)), case.standard)
    })
}

fn conclude(card: &Evidence, among_runs: Option<Throttling>, standard: &Standard) -> Conclusion {
    let Evidence { clock, slowdowns, .. } = card;
    let is_admitted = slowdowns.faulty_readings >= 2;
    // A short fall may come and go between two readings.
    let capped = Some(slowdowns.capped_when_low).filter(|it| it.1 > 0).unwrap_or(slowdowns.capped);
    let own = clock.episode.map(|it| it.worst).filter(|_| is_admitted || !capped.is_usual());
    let among_runs = among_runs.filter(|_| is_admitted || !slowdowns.capped.is_usual());
    let low = if clock.episode.is_some() { own } else { among_runs };
    let measured = low.map(|Throttling { mhz, usual_mhz, is_against_peers }| {
        let whose = if is_against_peers { "on like GPUs" } else { "earlier" };
        Finding::new(format!("its clock stayed at {mhz:.0} MHz against {usual_mhz:.0} MHz {whose}"))
            .during(clock.episode)
            .count("clock_mhz", mhz as i64)
            .count("reference_mhz", usual_mhz as i64)
    });
    let admitted = || is_admitted.then(|| Finding::new("its clock is held down"));
    let counts = [
        ("heat", "thermal_slowdown_us", card.facts.thermal_slowdown_us.rise(), LEAST_THERMAL_US),
        ("its power supply", "power_brake_us", card.facts.power_brake_us.rise(), 1),
    ];
    let counted =
        counts.into_iter().find(|&(.., us, least)| us >= least).map(|(cause, key, us, _)| {
            let time = Nanos(us as f64 * 1e3);
            Finding::new(format!("{cause} held its clock down for {time}, by the driver's count"))
                .count(key, us)
        });
    let finding = measured.or_else(admitted).map(|mut finding| {
        let Some(reasons) = &slowdowns.reasons else { return finding };
        finding.message += &format!("; the card says: {reasons}");
        finding.text("reasons", reasons)
    });
    let finding = finding.or(counted);
    if standard.is_check() || card.has_only_burned() {
        let why_not = "the card's reasons for throttling could not be read";
        return Conclusion::required(
            finding,
            card.facts.throttle_reasons.current().is_some(),
            why_not,
        );
    }
    let why_not = match (clock.windows, clock.spare_readings, card.lanes.infer.successes) {
        (0, 0, 1..) => "its results carry no clock readings",
        _ => "it takes 2 s of steady Infers: raise --duration",
    };
    Conclusion::of(finding, clock.windows >= SUSTAINED_WINDOWS, why_not)
}
