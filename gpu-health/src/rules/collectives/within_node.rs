//! `allreduce`: a node's own cards, held to like nodes and to the floor.

use super::{conclude, describe, on_every_node};
use crate::{
    Finding, Kind, NextAction, Test,
    collective::nodes::{LikeNodes, Node},
};

const REMEDY: &str = "Check the links between its cards (nvidia-smi nvlink -s, nvidia-smi topo -m), ACS and the fabric manager.";

pub(super) fn findings(like: &LikeNodes) -> Vec<Finding> {
    let found = Vec::from_iter(like.nodes.iter().map(|&node| of_node(node, like)));
    let kinds = Vec::from_iter(found.iter().map(|all| all.first().map(|it| (it.kind, it.gpu))));
    let is_alike = !like.has_baseline
        && kinds.iter().all(|kind| *kind == kinds[0] && matches!(kind, Some((_, None))));
    let all = found.into_iter().flatten();
    all.map(|it| if is_alike { on_every_node(it, like) } else { it }).collect()
}

fn of_node(node: Node, like: &LikeNodes) -> Vec<Finding> {
    let (good, bad): (Vec<_>, Vec<_>) = node.trials().partition(|it| it.reaches(like.least()));
    let finding = describe(Test::Allreduce, &bad, like).remedy(REMEDY);
    // A slow trial that the next does not repeat may have met other work.
    if bad.is_empty() || (finding.kind == Kind::BelowSpec && !good.is_empty()) {
        return Vec::new();
    }
    let cards = node.seen.gpus.len();
    let mut finding = conclude(finding, &format!("over its {cards} cards"), like);
    if finding.kind == Kind::LinkDegraded && !good.is_empty() {
        finding.message += "; it passed when it was tried again";
        finding.action = Some(NextAction::Retest);
    }
    // Every card gets a copy of one sum. If only some copies are wrong, the sum itself was right.
    let saw = |gpu: &&u32| bad.iter().any(|trial| trial.wrong_on.contains(gpu));
    let wrong_on = Vec::from_iter(node.seen.gpus.iter().filter(saw).map(|&gpu| Some(gpu)));
    let places = if (1..cards).contains(&wrong_on.len()) { wrong_on } else { vec![None] };
    places.into_iter().map(|gpu| finding.clone().at(node.name(), gpu)).collect()
}
