//! What a run reports. With serde, these are the JSON that `stressctl` stores.
//!
//! Times are nanoseconds. What is unknown, has no samples or does not apply is `None`.

pub(crate) mod for_merge;
mod health;
mod memory;
pub(crate) mod observer;
mod request;
pub(crate) mod requirement;
mod spread;
pub mod tallies;
mod tokens;

use std::collections::BTreeMap;

use gpu_health::facts::{is_simulated, key};
pub(crate) use gpu_health::{Check, Coverage, Finding, Kind, NextAction, Severity};
pub use gpu_health::{GpuStatus, Rate, Verdict};
use serde::{Deserialize, Serialize};

pub use self::{
    health::Reading,
    memory::{Memory, MemorySample},
    observer::READY,
    request::RequestRecord,
    spread::Spread,
    tokens::{Pressure, Tokens, Turn},
};
use crate::types::{ActionKind, ModelId, Outcome, Time};

/// A whole run. `actions` and the findings cover all of it, and the rest its measured period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// Whether the fleet passed.
    pub verdict: Verdict,
    /// When the controller began to connect, in RFC 3339 and UTC. Older stored runs lack it.
    pub started_at: Option<String>,
    /// The version of the library that ran it. Older stored runs lack it.
    pub version: Option<String>,
    /// The length of the measured period.
    pub measured_ns: u64,
    /// A health check's steps, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// Every action of every type, from connecting to closing.
    pub actions: ActionCounts,
    /// LoadWeights over the fleet.
    pub load: Stats,
    /// Infer over the fleet.
    pub infer: Stats,
    /// EvictWeights over the fleet.
    pub evict: Stats,
    /// Where end-to-end time goes.
    pub breakdown: Breakdowns,
    /// The policy's own requests, if it records any.
    pub requests: Option<Requests>,
    /// On LLM servers: tokens over the fleet.
    pub tokens: Option<Tokens>,
    /// Inference servers' memory, if it was watched: one entry for each server and source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<Memory>,
    /// One for each GPU and cause, failures first.
    pub findings: Vec<Finding>,
    /// What became of each kind of check.
    pub checks: BTreeMap<Kind, Check>,
    /// How many GPUs each kind of check tested. It is empty in older stored runs.
    #[serde(default)]
    pub coverage: BTreeMap<Kind, Coverage>,
    /// Those from [`Context::set_figure`](crate::Context::set_figure).
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub figures: BTreeMap<String, f64>,
    /// What the controller and the policy had to say, such as settings that could not take effect.
    pub notes: Vec<String>,
    /// What the controller's process used; `None` in virtual time.
    pub controller: Option<Usage>,
    /// One entry for each model, all its copies together.
    pub models: Vec<ModelSummary>,
    /// By worker, then by number.
    pub gpus: Vec<GpuSummary>,
    #[serde(skip)]
    pub(crate) for_merge: for_merge::ForMerge,
}

/// One step of a health check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Such as `bf16` or `model churn`.
    pub name: String,
    /// When it began, counted from the first connection attempt, as readings are.
    pub from_ns: u64,
}

impl Summary {
    /// Whether any of its cards is one of `worker-sim`'s.
    pub fn is_simulated(&self) -> bool {
        self.gpus.iter().filter_map(|gpu| gpu.facts.get(key::NAME)).any(|name| is_simulated(name))
    }

    /// A server that was under pressure explains many a finding about it.
    pub(crate) fn add_pressure_to_findings(&mut self) {
        for gpu in &self.gpus {
            let Some(pressure) = &gpu.pressure else { continue };
            let figures = [
                ("queue_max", pressure.queue_max),
                ("kv_cache_max", pressure.kv_cache_max),
                ("preemptions", pressure.preemptions.map(|count| count as f64)),
            ];
            let known = figures.into_iter().filter_map(|(key, value)| Some((key, value?)));
            for finding in
                self.findings.iter_mut().filter(|it| it.worker.as_ref() == Some(&gpu.worker))
            {
                *finding = known.clone().fold(finding.clone(), |it, (key, n)| it.number(key, n));
            }
        }
    }
}

/// How actions ended. Once the run is over, `sent` is the sum of the next four.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActionCounts {
    /// Accepted for sending.
    pub sent: u64,
    /// Done by the worker.
    pub succeeded: u64,
    /// Answered with an error, or with a result that breaks the protocol.
    pub failed: u64,
    /// Not answered in time.
    pub timed_out: u64,
    /// Cut off by the end of their connection or of the run.
    pub lost: u64,
    /// Results that came after their action had timed out or been lost.
    pub late: u64,
    /// Of the `failed`, those that a server turned away under load. They are not errors.
    #[serde(default)]
    pub shed: u64,
}

/// One kind of action over some GPUs and some period.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Successes.
    pub count: u64,
    /// Actions that failed, timed out or were lost.
    pub errors: u64,
    /// Successes a second, summed over the GPUs.
    pub per_second: Option<f64>,
    /// Summed device time divided by the period, averaged over the GPUs: 1 at most.
    pub efficiency: Option<f64>,
    /// The mean of the times that the workers promised for the counted actions.
    pub profiled_ns: Option<f64>,
    /// The device time that the workers reported.
    pub exec_ns: Option<Distribution>,
    /// From submission to result, on the controller's clock.
    pub e2e_ns: Option<Distribution>,
    /// The share of Infers that a server's response cache answered, where it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_hit_rate: Option<f64>,
}

/// Some durations. Percentiles are within 0.1% for the fleet and its models, and within 2% for one
/// GPU, which has them only for Infers and only over the whole run. They err upward.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Distribution {
    pub min: u64,
    pub mean: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p50: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p90: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p95: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999: Option<u64>,
    pub max: u64,
}

/// Where end-to-end time goes, for the kinds of action whose timestamps allow it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Breakdowns {
    /// LoadWeights, whose copy counts as execution.
    pub load: Option<Breakdown>,
    /// Infer.
    pub infer: Option<Breakdown>,
}

/// The mean parts of end-to-end time, which add up to it when all are known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Breakdown {
    /// Outside the worker: the network both ways, and the controller itself.
    pub network_ns: Option<f64>,
    /// In the worker and not on the device: waiting for a lane, and the worker's own overhead.
    pub queue_ns: Option<f64>,
    /// Copying the input to the device.
    pub input_copy_ns: Option<f64>,
    /// Device time.
    pub exec_ns: f64,
    /// Copying the output from the device.
    pub output_copy_ns: Option<f64>,
}

/// A policy's own requests. The counts and times are of those that were due in the measured period
/// and have ended, and `offered` is the sum of the next three.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Requests {
    /// All of them.
    pub offered: u64,
    /// Served in time.
    pub met: u64,
    /// Served too late, given up, or failed.
    pub missed: u64,
    /// Turned away by a full backlog.
    pub dropped: u64,
    /// Served at all, in time or not: those that `latency_ns` covers.
    pub served: u64,
    /// Those that waited for their model to be loaded.
    pub cold_starts: u64,
    /// Requests that fell due in the period, a second.
    pub offered_per_second: Option<f64>,
    /// Requests that were served within the period, a second. Those that the drain serves are not.
    pub achieved_per_second: Option<f64>,
    /// Of those, the ones that were served in time.
    pub goodput_per_second: Option<f64>,
    /// Those that had arrived and not ended when this was taken, if the policy announces arrivals.
    pub backlog: Option<u64>,
    /// From when a request was due until it was served.
    pub latency_ns: Option<Distribution>,
    /// From when a request was due until the policy got round to it.
    pub lag_ns: Option<Distribution>,
}

/// What the controller's whole process used during the run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// CPU time in the program.
    pub cpu_user_ns: u64,
    /// CPU time in the kernel.
    pub cpu_system_ns: u64,
    /// The most resident memory that the process has had since it began.
    pub max_rss_bytes: u64,
}

/// One model over the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelSummary {
    /// Its path.
    pub name: String,
    /// Its LoadWeights.
    pub load: Stats,
    /// Its Infers.
    pub infer: Stats,
    /// Its tokens, on LLM servers.
    pub tokens: Option<Tokens>,
}

/// One GPU over the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuSummary {
    /// Its worker's address, as it was spelled.
    pub worker: String,
    /// Its number on that worker.
    pub gpu: u32,
    /// The worst of its own findings and its worker's.
    pub status: GpuStatus,
    /// The checks that apply to it and did not test it.
    #[serde(default)]
    pub not_tested: Vec<Kind>,
    /// When its own run began, if this is a retest that did not test it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tested_at: Option<String>,
    /// What its worker last said of the card.
    pub facts: BTreeMap<String, String>,
    /// What it reached in each burn-in test, such as `bf16` or `memory`.
    #[serde(default)]
    pub rates: BTreeMap<String, Rate>,
    /// The highest temperature that was read.
    pub peak_temperature_c: Option<f64>,
    /// The highest power that was read.
    pub peak_power_w: Option<f64>,
    /// Its sensors over the run: at most 240 points, and fewer in a large fleet.
    #[serde(default)]
    pub readings: Vec<Reading>,
    /// How many of its outputs were compared with another, when verifying.
    pub outputs_checked: Option<u64>,
    /// Its LoadWeights.
    pub load: Stats,
    /// Its Infers.
    pub infer: Stats,
    /// Its tokens, if it is an LLM server.
    pub tokens: Option<Tokens>,
    /// What an LLM server's metrics page said, if it was watched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pressure: Option<Pressure>,
}

/// One interval of the measured period. Every figure is for that interval alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interval {
    /// When it ended, counted from the start of the measured period.
    pub end_ns: u64,
    /// How long it was. Only the last can be shorter than the setting.
    pub length_ns: u64,
    /// LoadWeights over the fleet.
    pub load: Stats,
    /// Infer over the fleet.
    pub infer: Stats,
    /// EvictWeights over the fleet.
    pub evict: Stats,
    /// The requests that ended in it, if the policy records any.
    pub requests: Option<Requests>,
    /// On LLM servers: the answers that ended in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    /// What LLM servers' metrics pages said in it: the highest of any server, and all preemptions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pressure: Option<Pressure>,
    /// Findings that are new. The summary's are final: a later one can explain an earlier one away.
    pub findings: Vec<Finding>,
    /// By worker, then by number.
    pub gpus: Vec<GpuInterval>,
    /// What a metrics exporter needs, and the JSON leaves out.
    #[serde(skip)]
    pub tallies: Box<tallies::Tallies>,
}

/// One GPU in one interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuInterval {
    /// Its worker's address, as it was spelled.
    pub worker: String,
    /// Its worker's place in the list, from 0.
    pub worker_index: usize,
    /// Its number on that worker.
    pub gpu: u32,
    /// Its LoadWeights.
    pub load: Stats,
    /// Its Infers.
    pub infer: Stats,
}

impl Interval {
    /// A copy with only the `count` worst GPUs, still in their order. Worst are those with errors,
    /// then those that did nothing, then those furthest over their profile.
    pub fn with_worst_gpus(&self, count: usize) -> Self {
        let Self {
            end_ns, length_ns, load, infer, evict, requests, tokens, findings, gpus, ..
        } = self;
        let gpus =
            worst(gpus, count, |gpu| badness(&gpu.load, &gpu.infer)).into_iter().cloned().collect();
        let (load, infer, evict) = (load.clone(), infer.clone(), evict.clone());
        Self {
            end_ns: *end_ns,
            length_ns: *length_ns,
            load,
            infer,
            evict,
            requests: requests.clone(),
            tokens: tokens.clone(),
            pressure: self.pressure.clone(),
            findings: findings.clone(),
            gpus,
            tallies: self.tallies.clone(),
        }
    }
}

/// The `count` rows with the greatest key, in their own order.
pub(crate) fn worst<T, K: Ord>(rows: &[T], count: usize, key: impl Fn(&T) -> K) -> Vec<&T> {
    let mut indexes: Vec<_> = (0..rows.len()).collect();
    indexes.sort_by_cached_key(|&index| std::cmp::Reverse(key(&rows[index])));
    indexes.truncate(count);
    indexes.sort_unstable();
    indexes.into_iter().map(|index| &rows[index]).collect()
}

/// Errors, idleness, device time in millionths of the profile, then mean times for want of one.
pub(crate) fn badness(load: &Stats, infer: &Stats) -> (u64, bool, u64, u64) {
    let over_profile =
        |stats: &Stats| Some((1e6 * stats.exec_ns.as_ref()?.mean / stats.profiled_ns?) as u64);
    let slowest = infer.e2e_ns.as_ref().or(load.e2e_ns.as_ref()).map_or(0, |e2e| e2e.mean as u64);
    (
        load.errors + infer.errors,
        load.count + infer.count == 0,
        over_profile(load).max(over_profile(infer)).unwrap_or(0),
        slowest,
    )
}

/// The workers and models with which a run starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fleet {
    /// In the order given.
    pub workers: Vec<FleetWorker>,
    /// The models' paths, in the order given.
    pub models: Vec<String>,
    #[serde(skip)]
    pub(crate) copies: Vec<u32>,
}

impl Fleet {
    /// The path of the model of which this is a copy. `None` for a fleet that was read from a file.
    pub fn model_path(&self, model: ModelId) -> Option<&str> {
        Some(self.models.get(*self.copies.get(model.index())? as usize)?)
    }
}

/// One worker at the start of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FleetWorker {
    /// Its address, as it was spelled.
    pub worker: String,
    /// The numbers of its GPUs that are in use; none if it is out of reach.
    pub gpus: Vec<u32>,
}

/// One action that has ended, the controller's own included.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ActionRecord {
    /// Its id on the wire, which can recur after 2³¹ actions.
    pub id: u32,
    /// What it was.
    pub kind: ActionKind,
    /// Its worker's place in [`Fleet::workers`].
    pub worker: usize,
    /// Its GPU's number on that worker, for a policy's action.
    pub gpu: Option<u32>,
    /// Its model, for a policy's action.
    pub model: Option<ModelId>,
    /// Its batch size, for an Infer.
    pub batch: Option<u32>,
    /// When it was submitted.
    pub submitted: Time,
    /// When it ended.
    pub completed: Time,
    /// How it ended.
    pub outcome: Outcome,
    /// The device time that the worker reported.
    pub device_ns: Option<u64>,
    /// For an Infer, if an observer [wants that](observer::Observer::wants_requests).
    pub request: Option<Box<RequestRecord>>,
}
