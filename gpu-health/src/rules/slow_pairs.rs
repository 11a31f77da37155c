//! Blames slow copies between pairs of cards on the card that the pairs have in common.

use std::collections::BTreeMap;

use super::Case;
use crate::Test;

/// For each worker's GPU whose pairs were judged: if it is to blame, its worst rate and with whom.
pub(super) type Blame<'a> = BTreeMap<(&'a str, u32), Option<(f64, String)>>;

/// By the two numbers, the lower first: the rate in the slower direction.
type SlowPairs = BTreeMap<[u32; 2], f64>;

pub(super) fn blame<'a>(case: &Case<'a>) -> Blame<'a> {
    let mut workers = BTreeMap::<&str, (Vec<u32>, SlowPairs)>::new();
    for card in case.cards().filter(|card| !card.peer_gb_s.is_empty()) {
        let floor = card.rate(Test::Nvlink).and(card.floor(Test::Nvlink, case.standard));
        let Some(floor) = floor else { continue };
        let (numbers, slow) = workers.entry(&card.worker).or_default();
        numbers.push(card.gpu);
        for (&peer, &rate) in card.peer_gb_s.iter().filter(|&(_, &rate)| rate < floor) {
            let known = slow.entry([card.gpu.min(peer), card.gpu.max(peer)]).or_insert(rate);
            *known = known.min(rate);
        }
    }
    // With no slow pair to explain it, a low rate is the card's own.
    workers.retain(|_, (_, slow)| !slow.is_empty());
    let of_worker = |(worker, (numbers, slow)): (&'a str, (Vec<u32>, SlowPairs))| {
        let mut culprits = culprits(&slow);
        numbers.into_iter().map(move |number| ((worker, number), culprits.remove(&number)))
    };
    workers.into_iter().flat_map(of_worker).collect()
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
        let with_whom = match &peers[..] {
            [peer] => format!(", with GPU {peer}; either end may be at fault"),
            _ => format!(", with each of GPUs {}", peers.join(", ")),
        };
        (card, (worst, with_whom))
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
