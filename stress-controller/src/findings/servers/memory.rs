//! The `memory-growth` finding.
//!
//! Memory is read just before and just after each unload. While one model moves at a time, each
//! change is that model's: what it adds by loading and serving, less what its unload gives back,
//! is what the cycle left behind. The server as a whole is judged apart from that, by comparing
//! moments at which it held the same models.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    growth::Growth,
    trace::{Trace, median},
};
use crate::{
    Time,
    findings::{Finding, Kind, Names, Place, timings::Timings},
    print::Size,
    report::{Memory, MemorySample, Summary},
};

const MAX_SAMPLES: usize = 1024;
const MAX_LINEUPS: usize = 64;
/// Where most models seem to leak, one is named only if it leaks this many times their median.
const STANDS_OUT: f64 = 3.0;
/// Where the machine's other work hides more than this a reload, its memory clears nobody.
const COARSEST_MACHINE_BYTES: f64 = 8.0 * 1024.0 * 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gauge {
    ProcessTree,
    Process,
    Gpu,
    Machine,
}

impl Gauge {
    pub fn name(self) -> &'static str {
        match self {
            Self::ProcessTree => "process-tree",
            Self::Process => "process_resident_memory_bytes",
            Self::Gpu => "nv_gpu_memory_used_bytes",
            Self::Machine => "nv_cpu_memory_used_bytes",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::ProcessTree | Self::Process => "the server's memory",
            Self::Gpu => "GPU memory",
            Self::Machine => "the whole machine's memory",
        }
    }

    fn least_steps(self) -> usize {
        if self == Self::Machine { 9 } else { 4 }
    }
}

pub(crate) type Readings = Vec<(Gauge, u64)>;

/// A completed unload.
pub(crate) struct Unload {
    pub entry: u32,
    pub at: Time,
    /// Before and after.
    pub readings: [Readings; 2],
    /// The models that stay.
    pub resident: Vec<u32>,
    /// No other model was loading or unloading.
    pub is_alone: bool,
}

/// The moments at which one model had just gone and one set of others stayed.
#[derive(Default)]
struct Lineup {
    /// Bytes, and how many unloads there had been.
    last: Option<(u64, u64)>,
    steps: Trace,
    step_count: u64,
    unloads: u64,
}

/// One gauge's readings.
#[derive(Default)]
struct Ledger {
    last: Option<u64>,
    /// What each loaded model has added, where that is known.
    added: BTreeMap<u32, f64>,
    left_behind: BTreeMap<u32, Trace>,
    lineups: BTreeMap<(u32, Vec<u32>), Lineup>,
    unloads: u64,
    /// For the chart: which unload, when, of what, and bytes. Thinned by halves as they fill.
    samples: Vec<(u64, Time, u32, u64)>,
    thinnings: u32,
}

#[derive(Default)]
pub(crate) struct MemoryWatch {
    /// Since the last reading.
    loaded: BTreeSet<u32>,
    ledgers: BTreeMap<Gauge, Ledger>,
}

impl MemoryWatch {
    pub fn load_ended(&mut self, entry: u32) {
        self.loaded.insert(entry);
    }

    /// No change from before this can be told to be any model's.
    pub fn lose_track(&mut self) {
        for ledger in self.ledgers.values_mut() {
            (ledger.last, ledger.added) = (None, BTreeMap::new());
            ledger.lineups.values_mut().for_each(|lineup| lineup.last = None);
        }
    }

    pub fn unloaded(&mut self, unload: &Unload) {
        let (loaded, [before, after]) = (std::mem::take(&mut self.loaded), &unload.readings);
        for (&(gauge, before), &(same, after)) in before.iter().zip(after) {
            if gauge == same {
                self.ledgers.entry(gauge).or_default().add(unload, &loaded, before, after);
            }
        }
    }

    pub(super) fn conclude(
        &self,
        place: Place,
        names: &Names<'_>,
        summary: &mut Summary,
        found: &mut Timings,
    ) {
        let mut findings = Vec::<Finding>::new();
        for (&gauge, ledger) in &self.ledgers {
            let whole = ledger.whole(gauge);
            let of_gauge = whole.map(|whole| ledger.findings(gauge, whole, place, names));
            for finding in of_gauge.into_iter().flatten() {
                // A process and its tree show the same leak.
                let is_same =
                    |known: &Finding| gauge == Gauge::Process && known.model == finding.model;
                if !findings.iter().any(is_same) {
                    findings.push(finding);
                }
            }
            let is_fine_enough = |(growth, _): &(Growth, f64)| {
                gauge != Gauge::Machine || growth.resolution <= COARSEST_MACHINE_BYTES
            };
            found.tested.extend(whole.filter(is_fine_enough).map(|_| Kind::MemoryGrowth));
            let sample = |&(unload, at, entry, bytes): &(u64, Time, u32, u64)| MemorySample {
                unload,
                at_ns: at.0,
                model: names.settings.models[entry as usize].path.clone(),
                bytes,
            };
            summary.memory.push(Memory {
                worker: names.workers[place.worker as usize].into(),
                source: gauge.name().into(),
                bytes_per_reload: whole.map(|(growth, unloads)| growth.bytes_per_step / unloads),
                samples: ledger.samples.iter().map(sample).collect(),
            });
        }
        found.findings.extend(findings);
    }
}

impl Ledger {
    fn add(&mut self, unload: &Unload, loaded: &BTreeSet<u32>, before: u64, after: u64) {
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
        if unload.is_alone && (self.lineups.len() < MAX_LINEUPS || self.lineups.contains_key(&key))
        {
            let lineup = self.lineups.entry(key).or_default();
            if let Some((bytes, unloads)) = lineup.last.replace((after, self.unloads)) {
                lineup.steps.push(after as f64 - bytes as f64);
                lineup.step_count += 1;
                lineup.unloads += self.unloads - unloads;
            }
        }

        if self.unloads.trailing_zeros() >= self.thinnings {
            self.samples.push((self.unloads, unload.at, unload.entry, after));
        }
        if self.samples.len() == MAX_SAMPLES {
            self.thinnings += 1;
            self.samples.retain(|sample| sample.0.trailing_zeros() >= self.thinnings);
        }
    }

    /// The server's growth a round, and the unloads in a round. Of the lineups, the middle one.
    fn whole(&self, gauge: Gauge) -> Option<(Growth, f64)> {
        let judge = |lineup: &Lineup| {
            let unloads = lineup.unloads as f64 / lineup.step_count as f64;
            Some((Growth::of(&lineup.steps, gauge.least_steps())?, unloads))
        };
        let mut all: Vec<_> = self.lineups.values().filter_map(judge).collect();
        let rank =
            |(growth, unloads): &(Growth, f64)| (growth.goes_on, growth.bytes_per_step / unloads);
        all.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal));
        all.get(all.len().checked_sub(1)? / 2).copied()
    }

    fn findings(
        &self,
        gauge: Gauge,
        (whole, unloads): (Growth, f64),
        place: Place,
        names: &Names<'_>,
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
            names
                .finding(Kind::MemoryGrowth, Some(place), message)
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
                .model(&names.settings.models[entry as usize].path)
        };
        named.into_iter().map(name).collect()
    }
}
