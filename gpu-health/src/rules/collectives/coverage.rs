//! Which cards these tests reached, why not the others, and the rates to show.

use std::collections::HashMap;

use crate::{
    Case, Conclusion, Evidence, Pair, Rate, Test,
    collective::{
        blame::Blame,
        nodes::{LikeNodes, Node},
    },
    evidence::{Left, Trial},
    rules::ports::machine,
};

const NO_PARTNER: &str = "there is no like node to pair it with";

/// One test over the fleet.
struct Tested<'a> {
    test: Test,
    nodes: HashMap<&'a str, Shown<'a>>,
    /// By [`machine`]: whether more than one worker is like that.
    has_like: HashMap<(&'a str, usize), (&'a str, bool)>,
}

struct Shown<'a> {
    node: Node<'a>,
    /// Without those that a partner is to blame for.
    own: Vec<&'a Trial>,
    is_alone: bool,
    floor: Option<f64>,
    least: f64,
}

impl<'a> Tested<'a> {
    fn all(case: &Case<'a>) -> Vec<Self> {
        let tests = case.standard.tests().filter(|test| test.is_collective());
        tests.map(|test| Self::of(case, test)).collect()
    }

    fn of(case: &Case<'a>, test: Test) -> Self {
        let (mut nodes, mut has_like) = (HashMap::new(), HashMap::new());
        for like in LikeNodes::all(case.fleet, case.standard, test) {
            let (meetings, places) = (like.meetings(), like.places());
            let blame = Blame::of(&meetings);
            let is_own = |trial: &&Trial| {
                trial
                    .partner()
                    .and_then(|it| places.get(it))
                    .is_none_or(|&it| !blame.is_at_fault(it))
            };
            for &node in &like.nodes {
                let (own, is_alone) =
                    (node.trials().filter(is_own).collect(), like.nodes.len() == 1);
                nodes.insert(
                    node.name(),
                    Shown { node, own, is_alone, floor: like.floor, least: like.least() },
                );
            }
        }
        for card in case.cards() {
            let (first, has_other) =
                has_like.entry(machine(card)).or_insert((&*card.worker, false));
            *has_other |= *first != card.worker;
        }
        Self { test, nodes, has_like }
    }

    fn node_of(&self, card: &Evidence) -> Option<&Shown<'a>> {
        self.nodes.get(&*card.worker).filter(|it| it.node.seen.gpus.contains(&card.gpu))
    }

    fn applies_to(&self, card: &Evidence) -> bool {
        match self.test {
            Test::Network => self.has_like[&machine(card)].1,
            _ => card.machine_gpus > 1,
        }
    }

    /// Why a card that may be sound did not take part.
    fn why_skipped(&self, card: &Evidence) -> Option<String> {
        match self.node_of(card) {
            Some(Shown { node, .. }) if node.trials().count() > 0 => None,
            Some(Shown { node, .. }) if let Some(Left::Unable(why)) = &node.seen.left => {
                Some(why.clone())
            }
            _ if self.test == Test::Network && !self.applies_to(card) => Some(NO_PARTNER.into()),
            _ => card.tests.get(&self.test)?.skipped.clone(),
        }
    }

    fn conclusion(&self, card: &Evidence, is_run_by_any: bool) -> Conclusion {
        let (test, node) = (self.test, self.node_of(card));
        let gap = |why: &str| format!("{test} {why}").into();
        match (node, self.why_skipped(card)) {
            _ if !self.applies_to(card) => Conclusion::NotApplicable,
            (Some(Shown { node, .. }), _) if let Some(Left::Absent(why)) = &node.seen.left => {
                Conclusion::Incomplete(gap(&format!("could not go on: {why}")))
            }
            (Some(Shown { own, .. }), _) if !own.is_empty() => Conclusion::Passed,
            (_, Some(why)) if is_run_by_any && node.is_none() => Conclusion::Incomplete(gap(
                &format!("was skipped, though other nodes ran it: {why}"),
            )),
            (_, Some(why)) => Conclusion::NotTested(gap(&format!("was skipped: {why}"))),
            (Some(Shown { is_alone: true, .. }), _) if test == Test::Network => {
                Conclusion::NotTested(gap(
                    "had no partner with as many working cards, and the same adapters and NCCL",
                ))
            }
            (Some(_), _) => {
                Conclusion::Incomplete(gap("had no trial that could speak for the node"))
            }
            // What kept the card from working has a finding of its own.
            (None, _) if card.has_failed_work || card.why_left_alone().is_some() => {
                Conclusion::NotApplicable
            }
            (None, _) => Conclusion::NotTested(gap("gave no result")),
        }
    }

    fn rate(&self, card: &Evidence) -> Rate {
        let round = |figure: f64| (figure * 1e3).round() / 1e3;
        let mut rate = Rate { skipped: self.why_skipped(card), ..Rate::unknown(self.test) };
        let Some(Shown { node, own, floor, least, .. }) = self.node_of(card) else { return rate };
        let mut measured = Vec::from_iter(own.iter().filter_map(|it| Some((it.gb_s?, *it))));
        measured.sort_by(|a, b| a.0.total_cmp(&b.0));
        if let Some(&(value, trial)) = measured.get(measured.len() / 2) {
            (rate.value, rate.floor) = (Some(round(value)), floor.map(round));
            (rate.latency_ns, rate.transport) = (trial.latency_ns, trial.transport.clone());
        }
        let pair = |trial: &Trial| {
            let result = match (&trial.wrong, &trial.failure) {
                (Some(_), _) => "wrong",
                (_, Some(_)) => "failed",
                _ if trial.reaches(*least) => "passed",
                _ => "slow",
            };
            Some(Pair {
                partner: trial.partner()?.into(),
                value: trial.gb_s.map(round),
                result: result.into(),
            })
        };
        if card.gpu == node.card.gpu {
            rate.pairs = node.trials().filter_map(pair).collect();
        }
        rate
    }
}

pub(super) fn conclusions(case: &Case) -> Vec<Conclusion> {
    let tests = Tested::all(case);
    let were_run =
        Vec::from_iter(tests.iter().map(|it| it.nodes.values().any(|it| !it.own.is_empty())));
    let gravity = |conclusion: &Conclusion| match conclusion {
        Conclusion::Incomplete(_) => 3,
        Conclusion::NotTested(_) => 2,
        other => u8::from(*other == Conclusion::Passed),
    };
    let of_card = |card| {
        let all =
            tests.iter().zip(&were_run).map(|(tested, &was_run)| tested.conclusion(card, was_run));
        all.rev().max_by_key(gravity).unwrap_or(Conclusion::NotApplicable)
    };
    case.cards().map(of_card).collect()
}

/// For each card, its node's rate in each of these tests.
pub(in crate::rules) fn rates(case: &Case) -> Vec<Vec<(String, Rate)>> {
    let tests = Tested::all(case);
    let of_card = |card| tests.iter().map(|it| (it.test.to_string(), it.rate(card))).collect();
    case.cards().map(of_card).collect()
}
