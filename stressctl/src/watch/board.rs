//! How the run stands, kept up from its reports for the live view and the metrics.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use gpu_health::facts::key;
use parking_lot::{Mutex, MutexGuard};
use stress_controller::{
    Observer,
    findings::{Finding, Severity},
    report::{
        Distribution, Fleet, GpuStatus, Interval, Stats, Summary, Verdict,
        tallies::{Buckets, Unanswered},
    },
};
use stress_report::cards::is_cut_short;

use super::Plan;

/// The facts that are kept of each card.
pub const FACTS: [&str; 6] =
    [key::NAME, key::SERIAL, key::UUID, key::PCI_ADDRESS, key::TEMPERATURE_C, key::POWER_W];

/// From best to worst. No GPU passes before the run is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Pass,
    Running,
    #[default]
    Untested,
    Warning,
    Missing,
    Fail,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Pass, Self::Running, Self::Untested, Self::Warning, Self::Missing, Self::Fail];

    pub fn name(self) -> &'static str {
        ["pass", "running", "untested", "warning", "missing", "fail"][self as usize]
    }

    fn of(finding: &Finding) -> Self {
        if finding.severity == Severity::Failure { Self::Fail } else { Self::Warning }
    }
}

#[derive(Default)]
pub struct Gpu {
    /// If not, it is known only from a finding.
    pub is_listed: bool,
    /// What it is if it has no finding.
    progress: State,
    found: Option<State>,
    pub infers: u64,
    pub errors: u64,
    pub infer_device_ns: f64,
    pub facts: [Option<String>; FACTS.len()],
    pub label: String,
}

#[derive(Default)]
pub struct Worker {
    pub name: String,
    pub gpus: BTreeMap<u32, Gpu>,
    found: Option<State>,
}

impl Worker {
    /// Each GPU's number and state. A worker that lists none stands for them itself.
    pub fn states(&self) -> impl Iterator<Item = (Option<u32>, State)> {
        let gpus = self.gpus.iter().map(|(&number, gpu)| match gpu.is_listed {
            true => (Some(number), gpu.found.max(self.found).unwrap_or(gpu.progress)),
            false => (Some(number), State::Missing),
        });
        gpus.chain(self.gpus.is_empty().then_some((None, State::Missing)))
    }
}

#[derive(Default)]
pub struct Histogram {
    pub buckets: Buckets,
    pub sum_ns: f64,
}

impl Histogram {
    pub fn add(&mut self, buckets: &Buckets, times: &Option<Distribution>) {
        self.buckets.0.iter_mut().zip(buckets.0).for_each(|(total, more)| *total += more);
        let count: u64 = buckets.0.iter().sum();
        self.sum_ns += times.as_ref().map_or(0.0, |times| times.mean * count as f64);
    }
}

/// One kind of action over the measured period.
#[derive(Default)]
pub struct Totals {
    /// Succeeded, failed, timed out and lost.
    pub outcomes: [u64; 4],
    pub device: Histogram,
    pub e2e: Histogram,
}

impl Totals {
    fn add(&mut self, stats: &Stats, [device, e2e]: &[Buckets; 2], unanswered: Unanswered) {
        let Unanswered { timed_out, lost, .. } = unanswered;
        let more = [stats.count, stats.errors.saturating_sub(timed_out + lost), timed_out, lost];
        self.outcomes.iter_mut().zip(more).for_each(|(total, more)| *total += more);
        self.device.add(device, &stats.exec_ns);
        self.e2e.add(e2e, &stats.e2e_ns);
    }
}

#[derive(Default)]
pub struct Board {
    pub plan: Plan,
    /// It rises with every change.
    pub version: u64,
    /// When measuring began or will begin. `None` while connecting.
    pub measured_from: Option<Instant>,
    /// How far each worker has come, until then.
    pub starting: BTreeMap<String, String>,
    pub verdict: Option<Verdict>,
    pub workers: Vec<Worker>,
    by_name: HashMap<String, usize>,
    pub findings: Vec<Finding>,
    /// Without its GPUs.
    pub last_interval: Interval,
    pub missed_intervals: u64,
    /// LoadWeights, Infer and EvictWeights.
    pub totals: [Totals; 3],
    /// Met, missed and dropped.
    pub requests: Option<[u64; 3]>,
    pub request_latency: Histogram,
    pub tokens: super::tokens::TokenTotals,
    /// By burn-in test: the fleet's median, and its unit.
    pub rates: BTreeMap<String, (f64, String)>,
    pub last_note: Option<String>,
}

impl Board {
    pub fn counts(&self) -> [usize; State::ALL.len()] {
        let mut counts = [0; _];
        self.workers.iter().flat_map(Worker::states).for_each(|it| counts[it.1 as usize] += 1);
        counts
    }

    pub fn gpu(&self, worker: &str, number: u32) -> Option<&Gpu> {
        self.workers[*self.by_name.get(worker)?].gpus.get(&number)
    }

    fn worker(&mut self, name: &str) -> &mut Worker {
        let index = self.by_name.get(name).copied().unwrap_or_else(|| {
            self.by_name.insert(name.into(), self.workers.len());
            self.workers.push(Worker { name: name.into(), ..Default::default() });
            self.workers.len() - 1
        });
        &mut self.workers[index]
    }

    fn listed(&mut self, worker: &str, number: u32) -> &mut Gpu {
        let gpu = self.worker(worker).gpus.entry(number).or_default();
        gpu.is_listed = true;
        gpu
    }

    fn add_findings(&mut self, findings: &[Finding]) {
        for finding in findings {
            let Some(worker) = &finding.worker else { continue };
            let worker = self.worker(worker);
            let found = match finding.gpu {
                Some(number) => &mut worker.gpus.entry(number).or_default().found,
                None => &mut worker.found,
            };
            *found = Some(State::of(finding)).max(*found);
        }
        self.findings.extend_from_slice(findings);
    }

    fn add_interval(&mut self, interval: &Interval) {
        let (kinds, tallies) =
            ([&interval.load, &interval.infer, &interval.evict], &interval.tallies);
        for (kind, totals) in self.totals.iter_mut().enumerate() {
            totals.add(kinds[kind], &tallies.times[kind], tallies.unanswered[kind]);
        }
        if let Some(more) = &interval.requests {
            let [met, missed, dropped] = self.requests.unwrap_or_default();
            self.requests = Some([met + more.met, missed + more.missed, dropped + more.dropped]);
            self.request_latency.add(&tallies.request_latency, &more.latency_ns);
        }
        self.tokens.add(interval);
        for row in &interval.gpus {
            let gpu = self.listed(&row.worker, row.gpu);
            gpu.infers += row.infer.count;
            gpu.errors += row.load.errors + row.infer.errors;
            let mean_ns = row.infer.exec_ns.as_ref().map_or(0.0, |times| times.mean);
            gpu.infer_device_ns += mean_ns * row.infer.count as f64;
            if row.load.count + row.infer.count > 0 {
                gpu.progress = State::Running;
            }
        }
        self.add_findings(&interval.findings);
        let from = Instant::now().checked_sub(Duration::from_nanos(interval.end_ns));
        self.measured_from = from.or(self.measured_from);
        let last = &mut self.last_interval;
        (last.load, last.infer) = (interval.load.clone(), interval.infer.clone());
        (last.end_ns, last.requests) = (interval.end_ns, interval.requests.clone());
    }

    /// Its findings replace the intervals', since a later one can explain an earlier one away.
    fn take_summary(&mut self, summary: &Summary) {
        for worker in &mut self.workers {
            worker.found = None;
            worker.gpus.retain(|_, gpu| gpu.is_listed);
            worker.gpus.values_mut().for_each(|gpu| gpu.found = None);
        }
        self.findings.clear();
        self.add_findings(&summary.findings);

        let (is_over, is_whole) = (summary.verdict != Verdict::Incomplete, !is_cut_short(summary));
        let mut rates = BTreeMap::<_, Vec<_>>::new();
        for row in &summary.gpus {
            let gpu = self.listed(&row.worker, row.gpu);
            (gpu.facts, gpu.label) =
                (FACTS.map(|key| row.facts.get(key).cloned()), row.card_label());
            if is_over {
                let has_passed = is_whole && row.status == GpuStatus::Pass;
                gpu.progress = if has_passed { State::Pass } else { State::Untested };
            }
            for (test, rate) in &row.rates {
                rates.entry((test, &rate.unit)).or_default().extend(rate.value);
            }
        }
        let median = |((test, unit), mut values): ((&String, &String), Vec<f64>)| {
            values.sort_by(f64::total_cmp);
            Some((test.clone(), (*values.get(values.len() / 2)?, unit.clone())))
        };
        self.rates = rates.into_iter().filter_map(median).collect();
        self.verdict = is_over.then_some(summary.verdict);
    }
}

/// As an observer it has a thread of its own, so whoever holds the lock never holds up the run.
#[derive(Clone)]
pub struct SharedBoard(Arc<Mutex<Board>>);

impl SharedBoard {
    pub fn new(plan: Plan) -> Self {
        Self(Arc::new(Mutex::new(Board { plan, ..Default::default() })))
    }

    pub fn read(&self) -> MutexGuard<'_, Board> {
        self.0.lock()
    }

    fn change(&self) -> MutexGuard<'_, Board> {
        let mut board = self.0.lock();
        board.version += 1;
        board
    }
}

impl Observer for SharedBoard {
    fn starting(&mut self, worker: &str, state: &str) {
        self.change().starting.insert(worker.into(), state.into());
    }

    fn started(&mut self, fleet: &Fleet) {
        let mut board = self.change();
        board.measured_from = Instant::now().checked_add(board.plan.warmup);
        for worker in &fleet.workers {
            board.worker(&worker.worker);
            for &number in &worker.gpus {
                board.listed(&worker.worker, number);
            }
        }
    }

    fn note(&mut self, text: &str) {
        self.change().last_note = Some(text.into());
    }

    fn interval(&mut self, interval: &Interval) {
        self.change().add_interval(interval);
    }

    fn checkpoint(&mut self, summary: &Summary) {
        self.change().take_summary(summary);
    }

    fn missed(&mut self, intervals: u64, _: u64) {
        self.change().missed_intervals += intervals;
    }

    fn finished(&mut self, summary: &Summary) {
        self.checkpoint(summary);
    }
}
