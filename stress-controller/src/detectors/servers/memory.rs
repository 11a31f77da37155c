//! The `memory-growth` finding.
//!
//! Memory is read just before and just after each unload. While one model moves at a time, each
//! change is that model's: what it adds by loading and serving, less what its unload gives back,
//! is what the cycle left behind. The server as a whole is judged apart from that, by comparing
//! moments at which it held the same models.

use std::collections::{BTreeMap, BTreeSet};

use gpu_health::{Conclusion, Finding, Kind, Stage, Standard};

use super::{
    growth::Growth,
    trace::{Trace, median},
};
use crate::{
    detectors::{
        checker::{Checker, Event, Unload, slot},
        records::{GpuRecord, Records},
    },
    report::{Memory, MemorySample, Summary},
    types::{Capabilities, Gauge, Size, Time},
};

const MAX_SAMPLES: usize = 1024;
const MAX_MODEL_SETS: usize = 64;
/// Where most models seem to leak, one is named only if it leaks this many times their median.
const STANDS_OUT: f64 = 3.0;
/// Where the machine's other work hides more than this a reload, its memory clears nobody.
const COARSEST_MACHINE_BYTES: f64 = 8.0 * 1024.0 * 1024.0;

/// The moments at which one model had just gone and one set of others stayed.
#[derive(Default)]
struct SameModels {
    /// Bytes, and how many unloads there had been.
    last: Option<(u64, u64)>,
    steps: Trace,
    step_count: u64,
    unloads: u64,
}

/// One gauge's readings.
#[derive(Default)]
struct GaugeHistory {
    last: Option<u64>,
    /// What each loaded model has added, where that is known.
    added: BTreeMap<u32, f64>,
    left_behind: BTreeMap<u32, Trace>,
    model_sets: BTreeMap<(u32, Vec<u32>), SameModels>,
    unloads: u64,
    /// For the chart: which unload, when, of what, and bytes. Thinned by halves as they fill.
    samples: Vec<(u64, Time, u32, u64)>,
    thinnings: u32,
}

#[derive(Default)]
struct MemoryWatch {
    /// Since the last reading.
    loaded: BTreeSet<u32>,
    gauges: BTreeMap<Gauge, GaugeHistory>,
}

impl MemoryWatch {
    /// No change from before this can be told to be any model's.
    fn lose_track(&mut self) {
        for history in self.gauges.values_mut() {
            (history.last, history.added) = (None, BTreeMap::new());
            history.model_sets.values_mut().for_each(|set| set.last = None);
        }
    }

    fn unloaded(&mut self, unload: &Unload, now: Time) {
        let Some([before, after]) = &unload.readings else { return self.lose_track() };
        let loaded = std::mem::take(&mut self.loaded);
        for (&(gauge, before), &(same, after)) in before.iter().zip(after) {
            if gauge == same {
                self.gauges.entry(gauge).or_default().add(unload, &loaded, [before, after], now);
            }
        }
    }
}

/// By GPU.
#[derive(Default)]
pub(in crate::detectors) struct MemoryGrowth(Vec<MemoryWatch>);

impl Checker for MemoryGrowth {
    fn kind(&self) -> Kind {
        Kind::MemoryGrowth
    }

    fn obstacle(&self, standard: &Standard, capabilities: &Capabilities) -> Option<&'static str> {
        if !capabilities.is_server() {
            Some("it is for inference servers")
        } else if !standard.watches_memory && capabilities.kind.is_llm() {
            Some("an LLM server's metrics page does not show its engine's memory: add --pid")
        } else if !standard.watches_memory {
            Some("there is no source of memory figures: add --metrics or --pid")
        } else {
            (!capabilities.can_load).then_some("it needs reloads: add --model or --all-models")
        }
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        match *event {
            Event::LoadEnded { gpu, entry } => {
                slot(&mut self.0, gpu.index()).loaded.extend([entry])
            }
            Event::Unloaded(unload) => {
                slot(&mut self.0, unload.gpu.index()).unloaded(unload, run.now)
            }
            Event::Lost(gpu) => slot(&mut self.0, gpu.index()).lose_track(),
            _ => {}
        }
    }

    fn sum_up(&mut self, run: &mut Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let Some(summary) = summary else { return Vec::new() };
        for (gpu, watch) in run.gpus.iter().zip(&self.0) {
            let sample = |&(unload, at, entry, bytes): &(u64, Time, u32, u64)| MemorySample {
                unload,
                at_ns: at.0,
                model: run.standard.model(entry).into(),
                bytes,
            };
            summary.memory.extend(watch.gauges.iter().map(|(&gauge, history)| Memory {
                worker: run.card(gpu).worker.clone(),
                source: gauge.name().into(),
                bytes_per_reload:
                    history.whole(gauge).map(|(growth, unloads)| growth.bytes_per_step / unloads),
                samples: history.samples.iter().map(sample).collect(),
            }));
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if !run.capabilities.is_server()
            || !run.capabilities.can_load
            || run.stage == Stage::Interval
        {
            return Conclusion::NotApplicable;
        }
        let (mut findings, mut is_tested) = (Vec::<Finding>::new(), false);
        let mut why_not = match run.capabilities.kind.is_llm() {
            true => {
                "it takes at least 5 cycles of each model, after vLLM's cache of adapters is known to be full: raise --cycles"
            }
            false => "it takes at least 5 cycles of each model: raise --cycles",
        };
        for (&gauge, history) in self.0.get(gpu.index).iter().flat_map(|watch| &watch.gauges) {
            if gauge == Gauge::Machine {
                why_not = "the whole machine's memory needs 10 cycles of each model and a quiet machine; --pid needs neither";
            }
            let Some(whole) = history.whole(gauge) else { continue };
            is_tested |= gauge != Gauge::Machine || whole.0.resolution <= COARSEST_MACHINE_BYTES;
            for finding in history.findings(gauge, whole, run) {
                // A process and its tree show the same leak.
                let is_same =
                    |known: &Finding| gauge == Gauge::Process && known.model == finding.model;
                if !findings.iter().any(is_same) {
                    findings.push(finding);
                }
            }
        }
        Conclusion::of(findings, is_tested, why_not)
    }
}

impl GaugeHistory {
    fn add(
        &mut self,
        unload: &Unload,
        loaded: &BTreeSet<u32>,
        [before, after]: [u64; 2],
        now: Time,
    ) {
        self.added.retain(|entry, _| !loaded.contains(entry));
        if let (Some(last), Some(&entry), 1) = (self.last, loaded.first(), loaded.len())
            && unload.is_alone
        {
            self.added.insert(entry, before as f64 - last as f64);
        }
        if let Some(added) = self.added.remove(&unload.entry).filter(|_| unload.is_alone) {
            let left = added + after as f64 - before as f64;
            self.left_behind.entry(unload.entry).or_default().push(left);
        }
        self.last = unload.is_alone.then_some(after);
        self.unloads += 1;

        let key = (unload.entry, unload.resident.clone());
        if unload.is_alone
            && (self.model_sets.len() < MAX_MODEL_SETS || self.model_sets.contains_key(&key))
        {
            let set = self.model_sets.entry(key).or_default();
            if let Some((bytes, unloads)) = set.last.replace((after, self.unloads)) {
                set.steps.push(after as f64 - bytes as f64);
                set.step_count += 1;
                set.unloads += self.unloads - unloads;
            }
        }

        if self.unloads.trailing_zeros() >= self.thinnings {
            self.samples.push((self.unloads, now, unload.entry, after));
        }
        if self.samples.len() == MAX_SAMPLES {
            self.thinnings += 1;
            self.samples.retain(|sample| sample.0.trailing_zeros() >= self.thinnings);
        }
    }

    /// The server's growth a round, and the unloads in a round. Of the sets of models, the middle one.
    fn whole(&self, gauge: Gauge) -> Option<(Growth, f64)> {
        let judge = |set: &SameModels| {
            let unloads = set.unloads as f64 / set.step_count as f64;
            Some((Growth::of(&set.steps, gauge.least_steps())?, unloads))
        };
        let mut all: Vec<_> = self.model_sets.values().filter_map(judge).collect();
        let rank =
            |(growth, unloads): &(Growth, f64)| (growth.goes_on, growth.bytes_per_step / unloads);
        all.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal));
        all.get(all.len().checked_sub(1)? / 2).copied()
    }

    fn findings(
        &self,
        gauge: Gauge,
        (whole, unloads): (Growth, f64),
        run: &Records,
    ) -> Vec<Finding> {
        let judge = |(&entry, left)| Some((entry, Growth::of(left, gauge.least_steps())?));
        let judged: Vec<_> = self.left_behind.iter().filter_map(judge).collect();
        // What one model seems to keep may be what the next one's turn frees.
        let is_real = |(_, growth): &&(u32, Growth)| {
            growth.goes_on && whole.bytes_per_step >= growth.bytes_per_step / 2.0
        };
        let mut named: Vec<_> = judged.iter().filter(is_real).collect();
        // What grows with time or with Infers shows in every model's turn.
        if judged.len() > 1 && 2 * named.len() > judged.len() {
            let all: Vec<_> = judged.iter().map(|(_, growth)| growth.bytes_per_step).collect();
            named.retain(|(_, growth)| growth.bytes_per_step > STANDS_OUT * median(&all));
        }

        let finding = |bytes: f64, reloads: u64, of_what: &str| {
            let (what, size) = (gauge.description(), Size(bytes));
            let message =
                format!("{what} grew by {size} a reload over the last {reloads} {of_what}");
            Finding::new(message)
                .count("bytes_per_reload", bytes as i64)
                .count("reloads", reloads)
                .text("source", gauge.name())
        };
        if named.is_empty() && whole.goes_on {
            let reloads = (whole.steps as f64 * unloads).round() as u64;
            let of_what = if judged.is_empty() {
                "reloads, of models that loaded side by side; one load at a time tells them apart"
            } else {
                "reloads, and no one model accounts for it"
            };
            return vec![finding(whole.bytes_per_step / unloads, reloads, of_what)];
        }
        let name = |&(entry, growth): &(u32, Growth)| {
            finding(growth.bytes_per_step, growth.steps, "reloads of this model")
                .model(run.standard.model(entry))
        };
        named.into_iter().map(name).collect()
    }
}
