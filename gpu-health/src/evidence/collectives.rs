//! What a node did in the tests that join cards.

use serde::{Deserialize, Serialize};

use super::Evidence;
use crate::Test;

/// One node in one such test. It is kept with the first of its cards that took part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Collectives {
    /// The cards that took part.
    pub gpus: Vec<u32>,
    /// In order. The rounds are few, and so are these.
    pub trials: Vec<Trial>,
    /// Why it stopped taking part, if it did. That says nothing of its links.
    pub left: Option<Left>,
}

/// Why a node took no further part.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Left {
    /// A sound machine may be unable to, as when its cards are in exclusive mode.
    Unable(String),
    /// Its worker did not answer, or could not get ready.
    Absent(String),
}

/// Whom a node joined in one all-reduce.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum With {
    /// No other node.
    #[default]
    Itself,
    /// That worker, each with all of its cards.
    Partner(String),
    /// That worker, each with one card, and so through that card's own port.
    #[allow(missing_docs)]
    Rail { partner: String, gpu: u32 },
    /// This many like nodes in all.
    Fleet(usize),
}

/// One all-reduce, as one of its nodes took part in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    /// Who else took part.
    pub with: With,
    /// The lowest bus bandwidth that any of them measured, if all came to its end.
    pub gb_s: Option<f64>,
    /// The time for 8 bytes.
    pub latency_ns: Option<u64>,
    /// Why it did not come to its end.
    pub failure: Option<String>,
    /// A wrong sum that any of them saw.
    pub wrong: Option<String>,
    /// This node's own cards that saw one.
    pub wrong_on: Vec<u32>,
    /// Some other node saw one.
    pub is_wrong_elsewhere: bool,
    /// What NCCL chose on this node.
    pub transport: Option<String>,
    /// The user's settings left it no other choice.
    pub is_forced: bool,
    /// The ports that it used on this node.
    pub ports: Vec<String>,
}

impl Trial {
    /// The other node, if this was a pair with all of their cards.
    pub fn partner(&self) -> Option<&str> {
        if let With::Partner(partner) = &self.with { Some(partner) } else { None }
    }

    /// Whether it came to its end with right sums, at that rate or more.
    pub(crate) fn reaches(&self, least_gb_s: f64) -> bool {
        self.wrong.is_none() && self.gb_s >= Some(least_gb_s)
    }
}

impl Collectives {
    /// The names of the other workers in its trials.
    pub fn partners_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.trials.iter_mut().filter_map(|trial| match &mut trial.with {
            With::Partner(partner) | With::Rail { partner, .. } => Some(partner),
            _ => None,
        })
    }
}

impl Evidence {
    /// Its node's trials of that test, if they are kept with this card.
    pub fn trials(&self, test: Test) -> &[Trial] {
        self.collectives.get(&test).map_or(&[], |it| &it.trials)
    }
}
