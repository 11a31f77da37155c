//! The least that each kind of card should reach in each burn-in test.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::burn::Test;
use crate::types::{ConfigError, printable};

/// By the card's `name` fact.
#[derive(Clone, Debug)]
pub(crate) struct Floors(BTreeMap<String, BTreeMap<Test, f64>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    names: Vec<String>,
    floors: BTreeMap<Test, f64>,
    /// For whoever reads the file.
    #[serde(default, rename = "source")]
    _source: String,
}

impl Default for Floors {
    fn default() -> Self {
        let mut floors = Self(BTreeMap::new());
        floors.extend(include_str!("floors.json")).expect("the built-in floors are valid");
        floors
    }
}

impl Floors {
    /// A later floor replaces an earlier one.
    pub fn extend(&mut self, json: &str) -> Result<(), ConfigError> {
        let entries: Vec<Entry> = serde_json::from_str(json)
            .map_err(|error| ConfigError::new("floors", printable(&error.to_string(), 300)))?;
        for Entry { names, floors, .. } in entries {
            if let Some((test, floor)) = floors.iter().find(|&(_, &floor)| floor <= 0.0) {
                let problem = format!("the floor for {} must be over 0, not {floor}", test.name());
                return Err(ConfigError::new("floors", problem));
            }
            names.into_iter().for_each(|name| self.0.entry(name).or_default().extend(&floors));
        }
        Ok(())
    }

    pub fn listed(&self, name: &str, test: Test) -> Option<f64> {
        self.0.get(name)?.get(&test).copied()
    }
}
