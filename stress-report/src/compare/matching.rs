//! Which card of one run is which of the other.

use std::collections::HashMap;

use crate::cards::Card;
use gpu_health::facts::key;

/// By their places in the two lists of cards.
pub struct Matching {
    pub pairs: Vec<[usize; 2]>,
    pub unpaired: [Vec<usize>; 2],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Key<'a> {
    identity: Option<&'a str>,
    site: Option<&'a str>,
    worker_on_host: Option<usize>,
    number: Option<u32>,
}

/// What a card is known by, wherever it sits.
pub fn identity<'a>(card: &Card<'a>) -> Option<&'a str> {
    card.fact(key::UUID).or(card.fact(key::SERIAL))
}

/// From the surest. A trial's workers have other ports each time, so the last ones leave those out.
fn keys<'a>(card: &Card<'a>, worker_on_host: usize) -> [Option<Key<'a>>; 5] {
    let (identity, none) = (identity(card), Key::default());
    let at = |site| Key { site: Some(site), number: card.number, ..none };
    [
        Some(Key { identity, ..at(card.worker) }),
        identity.map(|_| Key { identity, ..none }),
        Some(at(card.worker)),
        Some(at(card.host())),
        Some(Key { worker_on_host: Some(worker_on_host), ..at(card.host()) }),
    ]
}

impl Matching {
    /// A key pairs two cards only if no other card that is left has it.
    pub fn of(sides: [&[Card]; 2]) -> Self {
        let keys = sides.map(|cards| {
            let mut by_host = HashMap::<_, HashMap<_, _>>::new();
            Vec::from_iter(cards.iter().map(|card| {
                let workers = by_host.entry(card.host()).or_default();
                let next = workers.len();
                keys(card, *workers.entry(card.worker).or_insert(next))
            }))
        });
        let (mut pairs, mut left) = (Vec::new(), sides.map(|cards| vec![true; cards.len()]));
        for round in 0..keys[0].first().map_or(0, |keys| keys.len()) {
            let mut holders = HashMap::<_, [Vec<usize>; 2]>::new();
            for (side, keys) in keys.iter().enumerate() {
                for (index, keys) in keys.iter().enumerate().filter(|it| left[side][it.0]) {
                    keys[round]
                        .iter()
                        .for_each(|&key| holders.entry(key).or_default()[side].push(index));
                }
            }
            for [before, after] in holders.values() {
                if let (&[before], &[after]) = (&before[..], &after[..]) {
                    (left[0][before], left[1][after]) = (false, false);
                    pairs.push([before, after]);
                }
            }
        }
        pairs.sort_by_key(|&[_, after]| after);
        Self { pairs, unpaired: left.map(|left| (0..left.len()).filter(|&it| left[it]).collect()) }
    }
}
