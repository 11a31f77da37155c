//! Blames slow copies between pairs of cards on the card that the pairs have in common.

use std::collections::BTreeMap;

use super::{checker::slot, facts::Facts, records::Records};
use crate::settings::Test;

const MAX_PEERS: usize = 128;

/// By GPU, the best rate to each peer's number. Other work can only have lowered it.
#[derive(Default)]
pub(super) struct Pairs(pub Vec<BTreeMap<u32, f64>>);

/// For each GPU whose pairs were judged: if it is to blame, its worst rate and with whom.
pub(super) type Blame = BTreeMap<usize, Option<(f64, String)>>;

/// By the two numbers, the lower first: the rate in the slower direction.
type SlowPairs = BTreeMap<[u32; 2], f64>;

impl Pairs {
    pub fn read(&mut self, gpu: usize, facts: Facts<'_>) {
        for pair in facts.text("peer_gb_s").into_iter().flat_map(|all| all.split(',')) {
            let parsed = pair.split_once(':').and_then(|(peer, rate)| {
                Some((peer.trim().parse().ok()?, rate.trim().parse::<f64>().ok()?))
            });
            let peers = slot(&mut self.0, gpu);
            if let Some((peer, rate)) = parsed.filter(|it| it.1.is_finite() && it.1 > 0.0)
                && (peers.len() < MAX_PEERS || peers.contains_key(&peer))
            {
                let best = peers.entry(peer).or_insert(rate);
                *best = best.max(rate);
            }
        }
    }

    pub fn blame(&self, run: &Records) -> Blame {
        let mut workers = BTreeMap::<u32, (Vec<(usize, u32)>, SlowPairs)>::new();
        for (gpu, peers) in run.gpus.iter().zip(&self.0).filter(|(_, peers)| !peers.is_empty()) {
            let nvlink = gpu.tests().find(|&(test, _)| test == Test::Nvlink);
            let floor = nvlink.and_then(|(_, record)| record.own_rate().and(record.floor));
            let Some((floor, number)) = floor.zip(gpu.place.gpu) else { continue };
            let (cards, slow) = workers.entry(gpu.place.worker).or_default();
            cards.push((gpu.index, number));
            for (&peer, &rate) in peers.iter().filter(|&(_, &rate)| rate < floor) {
                let known = slow.entry([number.min(peer), number.max(peer)]).or_insert(rate);
                *known = known.min(rate);
            }
        }
        let of_worker = |(cards, slow): (Vec<(usize, u32)>, SlowPairs)| {
            let mut culprits = culprits(&slow);
            cards.into_iter().map(move |(index, number)| (index, culprits.remove(&number)))
        };
        workers.into_values().flat_map(of_worker).collect()
    }
}

/// Of each slow pair, the card that is in more of them; or both, if neither is.
fn culprits(slow: &SlowPairs) -> BTreeMap<u32, (f64, String)> {
    let mut counts = BTreeMap::<u32, usize>::new();
    slow.keys().flatten().for_each(|&card| *counts.entry(card).or_default() += 1);
    let mut blamed = BTreeMap::<u32, (f64, Vec<String>)>::new();
    for (&[first, second], &rate) in slow {
        for (card, peer) in [(first, second), (second, first)] {
            if counts[&card] >= counts[&peer] {
                let (worst, peers) = blamed.entry(card).or_insert((rate, Vec::new()));
                *worst = worst.min(rate);
                peers.push(peer.to_string());
            }
        }
    }
    let describe = |(card, (worst, peers)): (u32, (f64, Vec<String>))| {
        let whither = match &peers[..] {
            [peer] => format!(", with GPU {peer}; either end may be at fault"),
            _ => format!(", with each of GPUs {}", peers.join(", ")),
        };
        (card, (worst, whither))
    };
    blamed.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_common_card_is_blamed_and_a_lone_pair_blames_both() {
        let blamed = |pairs: &[[u32; 2]]| {
            Vec::from_iter(culprits(&pairs.iter().map(|&pair| (pair, 1.0)).collect()).into_keys())
        };
        assert_eq!(blamed(&[[0, 2], [1, 2], [2, 3]]), [2]);
        assert_eq!(blamed(&[[0, 1], [0, 2], [0, 3], [1, 2], [1, 3]]), [0, 1]);
        assert_eq!(blamed(&[[4, 5]]), [4, 5]);
    }
}
