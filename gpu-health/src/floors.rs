//! The least that each kind of card should reach in each burn-in test.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Evidence, ParseError, Standard, Test,
    catalogue::is_same_name,
    facts::{Capability, PeerLink, TensorPath},
    text::printable,
};

/// Of Hopper's peak, `mma.sync` is reported to reach about this share.
const MMA_SHARE: f64 = 0.6;
/// No copy gets more of a link's raw rate, so a higher floor was meant for a better slot.
const BEST_LINK_SHARE: f64 = 0.85;
/// Of the floor for a copy between two cards. A sound board of eight H100s makes 366 GB/s or more.
const ALLREDUCE_SHARE: f64 = 0.5;
/// Of the peaks that follow from a card's attributes.
const DERIVED_SHARE: f64 = 0.4;
/// Every card has at least 64 fp32 lanes in an SM, and a multiply-add counts as two.
const LEAST_FP32_OPS_PER_CLOCK: f64 = 128.0;

/// Floors by the card's `name` fact, which come before the catalogue's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Floors(BTreeMap<String, BTreeMap<Test, f64>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    names: Vec<String>,
    floors: BTreeMap<Test, f64>,
    /// For whoever reads the file.
    #[serde(default, rename = "source")]
    _source: String,
}

impl Floors {
    /// Adds those of a file. A later floor replaces an earlier one.
    pub fn extend(&mut self, json: &str) -> Result<(), ParseError> {
        let entries: Vec<Entry> = serde_json::from_str(json)
            .map_err(|error| ParseError(printable(&error.to_string(), 300)))?;
        for Entry { names, floors, .. } in entries {
            if let Some((test, floor)) = floors.iter().find(|&(_, &floor)| floor <= 0.0) {
                return Err(ParseError(format!(
                    "the floor for {test} must be over 0, not {floor}"
                )));
            }
            names.into_iter().for_each(|name| self.add(name, &floors));
        }
        Ok(())
    }

    /// Adds `first`'s where there is no other. Returns whether one of its own is lower than what that
    /// standard held any of these cards to.
    pub fn inherit(&mut self, first: &Standard, cards: &[Evidence]) -> bool {
        let is_lower = |card: &Evidence| {
            let own = self.0.iter().find(|(name, _)| is_same_name(name, card.model()));
            own.into_iter()
                .flat_map(|(_, floors)| floors)
                .any(|(&test, &floor)| Some(floor) < card.floor(test, first))
        };
        let is_looser = cards.iter().any(is_lower);
        for (name, floors) in std::mem::replace(&mut self.0, first.floors.0.clone()) {
            self.add(name, &floors);
        }
        is_looser
    }

    fn add(&mut self, name: String, floors: &BTreeMap<Test, f64>) {
        let known = self.0.keys().find(|known| is_same_name(known, &name)).cloned();
        self.0.entry(known.unwrap_or(name)).or_default().extend(floors);
    }

    /// Whether the user gave none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The floor that applies to one card: the listed one, or a cautious one from its attributes.
    pub(crate) fn of(&self, test: Test, evidence: &Evidence) -> Option<f64> {
        let (card, model) = (&evidence.facts, evidence.catalogue());
        let own = self.0.iter().find(|(name, _)| is_same_name(name, evidence.model()));
        // The driver may give a slice the whole card's name and attributes.
        if evidence.is_mig() && !evidence.model().contains("MIG") {
            return None;
        }
        let has_switch = !card.fabric_state.is_empty() || evidence.machine_gpus > 4;
        let switched =
            model.and_then(|it| it.nvswitch_floor).filter(|_| test == Test::Nvlink && has_switch);
        let listed = own.and_then(|(_, floors)| floors.get(&test).copied());
        let listed = listed.or(switched).or_else(|| model?.floors.get(&test).copied());
        // A user's floor may be too close for another test, so it can only lower what is lent.
        let lent = test.floor_lender().and_then(|lender| {
            let own = own.and_then(|(_, floors)| floors.get(&lender).copied());
            Some(model?.floors.get(&lender)?.min(own.unwrap_or(f64::MAX)))
        });
        let listed = listed.or(lent);
        let derived = |peak: Option<f64>| {
            Some(DERIVED_SHARE * peak?).filter(|&floor| floor > 0.0 && !evidence.is_mig())
        };
        match test {
            Test::Nvlink => listed.filter(|_| card.peer_link.last() == Some(&PeerLink::Nvlink)),
            // Only on a board is every card sure to be joined to the others by NVLink.
            Test::Allreduce => listed.or_else(|| {
                let is_joined = card.nvlinks_up.last() > Some(&0) && evidence.machine_gpus >= 4;
                let model = model.filter(|it| is_joined && !it.board.is_empty())?;
                let pair = model.nvswitch_floor.filter(|_| has_switch);
                Some(ALLREDUCE_SHARE * pair.or(model.floors.get(&Test::Nvlink).copied())?)
            }),
            // None is derived, since a narrower hop may lie between the slot and the host.
            Test::Pcie => {
                let peak = card.pcie_link_max.last().map(|link| link.gigabits() / 8.0);
                listed.filter(|floor| peak.is_none_or(|peak| *floor <= BEST_LINK_SHARE * peak))
            }
            Test::Memory => {
                let bus = card.memory_clock_mhz.last().zip(card.memory_bus_bits.last());
                listed.or(derived(bus.map(|(mhz, bits)| 2.0 * mhz * bits / 8e3)))
            }
            Test::Fp32 => {
                let sms = card.sm_count.last().zip(card.clock_max_mhz.last());
                let mhz = sms.map(|(&count, mhz)| count as f64 * mhz);
                listed.or(derived(mhz.map(|mhz| mhz * LEAST_FP32_OPS_PER_CLOCK / 1e6)))
            }
            // None is derived for the rest, since cards of one family are sold with these units cut down.
            _ => {
                let is_held_back = test.has_tensor_paths()
                    && card.tensor_path.last() == Some(&TensorPath::Mma)
                    && card.compute_capability.last() >= Some(&Capability(9, 0));
                listed.map(|floor| if is_held_back { MMA_SHARE * floor } else { floor })
            }
        }
    }
}
