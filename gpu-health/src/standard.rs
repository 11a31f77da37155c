//! What a run asked of its cards.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Finding, Floors, Kind, Level, NextAction, Severity, Test};

/// What a run's workers are. They are all of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkerKind {
    /// Each GPU runs loads one at a time, and Infers likewise, and promises their sizes and times.
    #[default]
    Clockwork,
    /// It counts as one GPU, runs everything side by side, and promises nothing.
    InferenceServer,
    /// A server that counts tokens, and may rightly take any time over an answer.
    LlmServer {
        /// Its answers come a token at a time.
        streams: bool,
    },
}

impl WorkerKind {
    /// Whether it is an inference server or an LLM server.
    #[inline]
    pub fn is_server(self) -> bool {
        self != Self::Clockwork
    }

    /// Whether it is an LLM server.
    #[inline]
    pub fn is_llm(self) -> bool {
        matches!(self, Self::LlmServer { .. })
    }

    /// Whether its answers come a token at a time.
    pub fn streams(self) -> bool {
        self == Self::LlmServer { streams: true }
    }
}

/// The work that cards were given, and what they are held to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Standard {
    /// If the run is a health check.
    pub level: Option<Level>,
    /// What the workers are.
    pub workers: WorkerKind,
    /// The models' paths. Evidence names a model by its place here.
    pub models: Vec<String>,
    /// How long the run was to measure for, if it was told.
    pub duration_ns: Option<u64>,
    /// In a health check, for how long each card is to run each test on its own.
    #[serde(default)]
    pub planned_ns: BTreeMap<Test, u64>,
    /// An open loop offers what it offers, so idle lanes are no sign of anything.
    pub is_open_loop: bool,
    /// Outputs were compared, which asks for `corrupt-output`.
    pub verify: bool,
    /// A source of servers' memory was given, which asks for `memory-growth`.
    pub watches_memory: bool,
    /// Conditions on the summary's figures, which the controller evaluates.
    pub requirements: Vec<String>,
    /// The user's own floors.
    pub floors: Floors,
    /// How much slower than its profile or its peers a card may be, as a share.
    pub slow_threshold: f64,
    /// How far its clock may fall, as a share.
    pub throttle_threshold: f64,
    /// The kinds that the user made failures or warnings.
    pub severities: BTreeMap<Kind, Severity>,
    /// Every other warning is a failure.
    pub fails_on_warnings: bool,
}

impl Standard {
    /// Whether the run is a health check.
    pub fn is_check(&self) -> bool {
        self.level.is_some()
    }

    /// Whether the run only reads facts.
    pub fn is_passive(&self) -> bool {
        self.level == Some(Level::Passive)
    }

    /// The burn-in tests that are to run.
    pub fn tests(&self) -> impl Iterator<Item = Test> {
        self.models.iter().filter(|_| !self.is_passive()).filter_map(|path| Test::of_model(path))
    }

    /// Whether there are any.
    pub fn has_tests(&self) -> bool {
        self.tests().next().is_some()
    }

    /// Whether its only work is the tests that join cards.
    pub fn has_only_collectives(&self) -> bool {
        self.tests().filter(|test| test.is_collective()).count() == self.models.len().max(1)
    }

    /// Whether it is known to end sooner than that.
    pub fn is_shorter_than(&self, time: Duration) -> bool {
        self.duration_ns.is_some_and(|ns| Duration::from_nanos(ns) < time)
    }

    /// The path of the model at that place.
    pub fn model(&self, entry: u32) -> &str {
        self.models.get(entry as usize).map_or("unknown", String::as_str)
    }

    /// Whether the user asked for this check, and so reads a pass as saying that it was made.
    pub fn asks_for(&self, kind: Kind) -> bool {
        match kind {
            Kind::Requirement | Kind::Incomplete => false,
            Kind::CorruptOutput if self.verify => true,
            Kind::MemoryGrowth if self.watches_memory => true,
            _ => self.severities.get(&kind) == Some(&Severity::Failure),
        }
    }

    /// Gives a finding its kind and severity, and the kind's action and remedy if it has none.
    pub fn complete(&self, kind: Kind, mut finding: Finding) -> Finding {
        use Kind::*;
        let fails_a_check =
            matches!(kind, LinkDegraded | BelowSpec | Throttled | SlowGpu | Overheating);
        let usual = match self.fails_on_warnings || (fails_a_check && self.is_check()) {
            true => Severity::Failure,
            false => kind.default_severity().min(finding.severity),
        };
        (finding.kind, finding.severity) = (kind, *self.severities.get(&kind).unwrap_or(&usual));
        finding.action.get_or_insert(NextAction::usual_for(kind));
        if finding.remedy.is_empty() { finding.remedy(kind.remedy()) } else { finding }
    }
}
