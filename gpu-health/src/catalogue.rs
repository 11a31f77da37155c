//! What is known of each model of card, from `catalogue.json`.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

use crate::Test;

static CATALOGUE: LazyLock<Vec<Model>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("catalogue.json")).expect("the catalogue is valid")
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    names: Vec<String>,
    /// As the driver reports it.
    pub memory_mib: u64,
    pub sm_count: u64,
    /// The highest at which it is meant to run.
    pub temperature_limit_c: f64,
    pub memory_temperature_limit_c: Option<f64>,
    #[serde(default = "yes")]
    pub has_ecc: bool,
    /// How many are up when all that can be are joined. NVML may answer for more.
    #[serde(default)]
    pub nvlinks: u64,
    /// If it is sold on a board, with its NVLinks wired: how many of them a machine can have.
    #[serde(default)]
    pub board: Vec<usize>,
    /// If every machine wires this many.
    pub pcie_lanes: Option<u32>,
    /// For the links, in the slowest machine that is built with it.
    pub floors: BTreeMap<Test, f64>,
    /// For `nvlink`, where an NVSwitch gives each pair all of its links.
    pub nvswitch_floor: Option<f64>,
    #[serde(rename = "source")]
    _source: String,
}

fn yes() -> bool {
    true
}

/// Whether two names are the same, but for case and spaces.
pub(crate) fn is_same_name(first: &str, second: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase())
    }
    letters(first).eq(letters(second))
}

pub(crate) fn find(name: &str) -> Option<&'static Model> {
    CATALOGUE.iter().find(|model| model.names.iter().any(|known| is_same_name(known, name)))
}
