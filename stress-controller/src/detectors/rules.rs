//! The settings by which a run was judged, so that a merge can judge by the same.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::records::Records;
use crate::{
    report::{finding::Severity, kind::Kind},
    settings::{ModelSpec, Settings, Thresholds, Verify},
    types::{Capabilities, ConfigError, nanos},
};

#[derive(Serialize, Deserialize)]
pub(super) struct Rules {
    pub models: Vec<(String, u32)>,
    batch: u32,
    /// It makes the inputs whose outputs are compared.
    seed: u64,
    duration_ns: Option<u64>,
    level: Option<String>,
    pub verify: bool,
    verify_tolerance: Option<f64>,
    requirements: Vec<String>,
    severities: BTreeMap<Kind, Severity>,
    fails_on_warnings: bool,
    slow_threshold: f64,
    throttle_threshold: f64,
    watches_memory: bool,
    pub is_open_loop: bool,
    has_lanes: bool,
    has_profile: bool,
    is_llm: bool,
    streams: bool,
}

impl Rules {
    pub fn of(run: &Records) -> Self {
        let Records { settings, capabilities, .. } = run;
        Self {
            models: settings.models.iter().map(|it| (it.path.clone(), it.copies)).collect(),
            batch: settings.batch,
            seed: settings.seed,
            duration_ns: settings.duration.map(nanos),
            level: settings.level.map(|level| level.to_string()),
            verify: settings.verify.is_some(),
            verify_tolerance: settings.verify.as_ref().and_then(|verify| verify.tolerance),
            requirements: settings.requirements.iter().map(ToString::to_string).collect(),
            severities: settings.severities.clone(),
            fails_on_warnings: settings.fails_on_warnings,
            slow_threshold: settings.thresholds.slow,
            throttle_threshold: settings.thresholds.throttle,
            watches_memory: settings.watches_memory,
            is_open_loop: run.is_open_loop,
            has_lanes: capabilities.has_lanes,
            has_profile: capabilities.has_profile,
            is_llm: capabilities.is_llm,
            streams: capabilities.streams,
        }
    }

    /// The first that differs, with both values.
    pub fn difference(&self, other: &Self) -> Option<(String, Value, Value)> {
        let [Ok(Value::Object(own)), Ok(other)] = [self, other].map(serde_json::to_value) else {
            return None;
        };
        let (key, own) = own.into_iter().find(|(key, value)| other[key] != *value)?;
        Some((key.clone(), own, other[key].clone()))
    }

    pub fn settings(&self) -> Result<Settings, ConfigError> {
        let model =
            |(path, copies): &(String, u32)| ModelSpec { path: path.clone(), copies: *copies };
        let (slow, throttle) = (self.slow_threshold, self.throttle_threshold);
        let verify = Verify { tolerance: self.verify_tolerance, ..Default::default() };
        let settings = Settings {
            models: self.models.iter().map(model).collect(),
            duration: self.duration_ns.map(Duration::from_nanos),
            level: self.level.as_deref().map(str::parse).transpose()?,
            verify: self.verify.then_some(verify),
            requirements: self
                .requirements
                .iter()
                .map(|it| it.parse())
                .collect::<Result<_, _>>()?,
            severities: self.severities.clone(),
            fails_on_warnings: self.fails_on_warnings,
            thresholds: Thresholds { slow, throttle, ..Default::default() },
            watches_memory: self.watches_memory,
            ..Default::default()
        };
        settings.thresholds.check().map(|()| settings)
    }

    pub fn capabilities(&self) -> Capabilities {
        let Self { has_lanes, has_profile, is_llm, streams, .. } = *self;
        Capabilities { has_lanes, has_profile, is_llm, streams, ..Capabilities::WORKER }
    }
}
