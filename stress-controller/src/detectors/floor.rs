//! The floor that applies to one card: the listed one, or a cautious one from its own attributes.

use super::facts::Facts;
use crate::settings::{Floors, Test};

/// Of Hopper's peak, `mma.sync` is reported to reach about this share.
const MMA_SHARE: f64 = 0.6;
/// No copy gets more of a link's raw rate, so a higher floor was meant for a better slot.
const BEST_LINK_SHARE: f64 = 0.85;
/// Of the peaks that follow from a card's attributes.
const DERIVED_SHARE: f64 = 0.4;
/// Every card has at least 64 fp32 lanes in an SM, and a multiply-add counts as two.
const LEAST_FP32_OPS_PER_CLOCK: f64 = 128.0;

pub(super) fn floor(test: Test, facts: Facts<'_>, floors: &Floors) -> Option<f64> {
    let listed = facts.text("name").and_then(|name| floors.listed(name, test));
    let derived = |peak: Option<f64>| Some(DERIVED_SHARE * peak?).filter(|&floor| floor > 0.0);
    let product = |first, second| Some(facts.number(first)? * facts.number(second)?);
    match test {
        Test::Nvlink => listed.filter(|_| facts.text("peer_link") == Some("nvlink")),
        Test::Pcie => {
            let peak = facts.link("pcie_link_max").map(|link| link.gigabits() / 8.0);
            let fits = |floor: &f64| peak.is_none_or(|peak| *floor <= BEST_LINK_SHARE * peak);
            listed.filter(fits).or(derived(peak))
        }
        Test::Memory => {
            let megabits = product("memory_clock_mhz", "memory_bus_bits").map(|once| 2.0 * once);
            listed.or(derived(megabits.map(|megabits| megabits / 8e3)))
        }
        Test::Fp32 => {
            let clocks = product("sm_count", "clock_max_mhz");
            listed.or(derived(clocks.map(|mhz| mhz * LEAST_FP32_OPS_PER_CLOCK / 1e6)))
        }
        // None is derived for the rest, since cards of one family are sold with these units cut down.
        _ => {
            let is_held_back = test.uses_tensor_cores()
                && facts.text("tensor_path") == Some("mma")
                && facts.number("compute_capability") >= Some(9.0);
            listed.map(|floor| if is_held_back { MMA_SHARE * floor } else { floor })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floor_of(test: Test, facts: &str) -> Option<i64> {
        let pairs = facts.split(';').filter_map(|pair| pair.split_once('='));
        let facts = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        floor(test, Facts(&facts), &Floors::default()).map(|floor| floor as i64)
    }

    #[test]
    fn a_listed_floor_gives_way_to_the_slot_the_link_and_the_instructions() {
        for (test, more, expected) in [
            (Test::Bf16, "compute_capability=9.0;tensor_path=wgmma", Some(494)),
            (Test::Bf16, "compute_capability=9.0;tensor_path=mma", Some(296)),
            (Test::Pcie, "pcie_link_max=Gen5 x16", Some(48)),
            (Test::Pcie, "pcie_link_max=Gen4 x16", Some(12)),
            (Test::Nvlink, "peer_link=nvlink", Some(335)),
            (Test::Nvlink, "peer_link=pcie", None),
        ] {
            assert_eq!(floor_of(test, &format!("name=NVIDIA H200;{more}")), expected, "{more}");
        }
    }

    #[test]
    fn an_unlisted_card_gets_a_derived_floor_or_none() {
        let card =
            "name=X;sm_count=132;clock_max_mhz=1980;memory_clock_mhz=2619;memory_bus_bits=5120";
        let floors = [Test::Memory, Test::Fp32, Test::Bf16].map(|test| floor_of(test, card));
        assert_eq!(floors, [Some(1340), Some(13), None]);
        assert_eq!(floor_of(Test::Memory, "memory_clock_mhz=NaN;memory_bus_bits=5120"), None);
        assert_eq!(floor_of(Test::Pcie, "pcie_link_max=Gen0 x16"), None);
    }
}
