//! The least that each kind of card should reach in each burn-in test.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::{Deserialize, Serialize};

use crate::{
    ParseError, Test,
    facts::{Capability, PeerLink, Readings, TensorPath},
    text::printable,
};

/// Of Hopper's peak, `mma.sync` is reported to reach about this share.
const MMA_SHARE: f64 = 0.6;
/// No copy gets more of a link's raw rate, so a higher floor was meant for a better slot.
const BEST_LINK_SHARE: f64 = 0.85;
/// Of the peaks that follow from a card's attributes.
const DERIVED_SHARE: f64 = 0.4;
/// Every card has at least 64 fp32 lanes in an SM, and a multiply-add counts as two.
const LEAST_FP32_OPS_PER_CLOCK: f64 = 128.0;

static BUILT_IN: LazyLock<Floors> = LazyLock::new(|| {
    let mut floors = Floors::default();
    floors.extend(include_str!("floors.json")).expect("the built-in floors are valid");
    floors
});

/// Floors by the card's `name` fact, which come before the built-in ones.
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
            names.into_iter().for_each(|name| self.0.entry(name).or_default().extend(&floors));
        }
        Ok(())
    }

    /// The floor that applies to one card: the listed one, or a cautious one from its attributes.
    pub(crate) fn of(&self, test: Test, card: &Readings) -> Option<f64> {
        let find = |floors: &Self| floors.0.get(card.name.last()?)?.get(&test).copied();
        let listed = find(self).or_else(|| find(&BUILT_IN));
        let derived = |peak: Option<f64>| Some(DERIVED_SHARE * peak?).filter(|&floor| floor > 0.0);
        match test {
            Test::Nvlink => listed.filter(|_| card.peer_link.last() == Some(&PeerLink::Nvlink)),
            Test::Pcie => {
                let peak = card.pcie_link_max.last().map(|link| link.gigabits() / 8.0);
                let fits = |floor: &f64| peak.is_none_or(|peak| *floor <= BEST_LINK_SHARE * peak);
                listed.filter(fits).or(derived(peak))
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
                let is_held_back = test.uses_tensor_cores()
                    && card.tensor_path.last() == Some(&TensorPath::Mma)
                    && card.compute_capability.last() >= Some(&Capability(9, 0));
                listed.map(|floor| if is_held_back { MMA_SHARE * floor } else { floor })
            }
        }
    }
}
