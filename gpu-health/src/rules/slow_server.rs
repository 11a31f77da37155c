//! `slow-gpu` on a server. With no profile, a model is held to like servers and to its own past.

use std::collections::BTreeMap;

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{
    Conclusion, Kind,
    evidence::{Excess, SUSTAINED_WINDOWS, ServerSpeed},
    peers::lowest,
};

pub(super) const RULE: Rule = Rule::new(Kind::SlowGpu, Needs::Work, judge);

fn judge(case @ &Case { standard, stage, .. }: &Case) -> Ruling {
    let all = case.peers().flat_map(|card| {
        card.server_speeds.iter().filter_map(|it| Some(((card.model(), it.model), it.overall?)))
    });
    let medians = lowest(all.clone().map(|(key, [_, median])| (key, median.ns)));
    let best: BTreeMap<_, _> =
        all.filter(|(key, it)| medians.get(key) == Some(&it[1].ns)).collect();
    let (figure, allowance_ns) = standard.workers.speed_figure();
    let ruling = case.each(|card| {
        if !standard.workers.is_server() {
            return Conclusion::NotApplicable;
        }
        let (mut findings, mut is_tested) = (Vec::new(), false);
        for &ServerSpeed { model, overall, windows, episode } in &card.server_speeds {
            let compared = overall.zip(best.get(&(card.model(), model)));
            is_tested |= compared.is_some() || windows > SUSTAINED_WINDOWS;
            let slower = compared.filter(|&(own, best)| {
                stage > Stage::Interval
                    && own.into_iter().zip(best).all(|(own, best)| {
                        own.ns
                            > best.at_concurrency_of(own) * (1.0 + standard.slow_threshold)
                                + allowance_ns
                    })
            });
            let (excess, against, reference) = match (episode, slower) {
                (Some(episode), _) => (episode.worst, "against {} earlier", "earlier"),
                (_, Some(([_, own], [_, best]))) => (
                    Excess { ns: own.ns, reference_ns: best.ns },
                    "against {} on like servers",
                    "peers",
                ),
                _ => continue,
            };
            let finding = (excess.of_server(standard.model(model), figure, against))
                .remedy("Look for other clients or processes on that server, and for throttling.");
            findings.push(finding.text("reference", reference).during(episode));
        }
        let why_not = "it takes a like server, or 2.5 s of Infers: raise --duration";
        Conclusion::of(findings, is_tested, why_not)
    });
    let is_alone = best.is_empty() && case.cards().any(|card| !card.server_speeds.is_empty());
    let note = "with no like server at work beside it, a server is held only to its own earlier speed: one that was slow from the start would pass";
    Ruling { note: is_alone.then(|| note.into()), ..ruling }
}
