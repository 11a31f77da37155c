//! Plants faults in virtual time, and sees what the verdict makes of them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use stress_controller::{
    Builder, Controller, Observer,
    findings::{Finding, Kind, Verify},
    policies::{OpenLoop, Stress},
    report::{Interval, Summary},
};
use worker_sim::{Fault, Simulator};

const SECOND: Duration = Duration::from_secs(1);
const GPUS: u32 = 4;
const WORKERS: u32 = 2;

/// What a run needs beyond `stressctl`'s defaults, to be able to see a fault.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// The defaults.
    Nothing,
    /// `--verify`, on a model with small inputs.
    Verifying,
    /// A cache that the models fill.
    FullCache,
}

/// A fault as `worker-sim` spells it, its strengths in place of `{}`, and the kinds that name it.
pub type Row = (&'static str, &'static [&'static str], &'static [Kind], Needs);

/// Every strength is over its check's threshold.
#[rustfmt::skip]
pub const FAULTS: &[Row] = &[
    ("slow:by={}",                        &["12%", "30%", "200%"],      &[Kind::SlowGpu], Needs::Nothing),
    ("slow:action=load,by={}",            &["12%", "30%", "200%"],      &[Kind::SlowGpu], Needs::Nothing),
    ("slow-profile:by={}",                &["12%", "30%", "100%"],      &[Kind::SlowGpu], Needs::Nothing),
    ("drift:time=5s,by={}",               &["8%", "20%", "100%"],       &[Kind::Drift], Needs::Nothing),
    ("throttle:by={}",                    &["17%", "30%", "60%"],       &[Kind::Throttled], Needs::Nothing),
    ("interference:by={}",                &["15%", "30%", "100%"],      &[Kind::Interference], Needs::Nothing),
    ("delay:rate=1,time={}",              &["15ms", "200ms", "1900ms"], &[Kind::SlowGpu, Kind::NoProgress], Needs::Nothing),
    ("delay:rate=1,action=evict,time={}", &["500ms", "1900ms", "9s"],   &[Kind::SlowGpu, Kind::NoProgress], Needs::Nothing),
    ("hang:action={}",                    &["infer", "load", "evict"],  &[Kind::Timeout], Needs::Nothing),
    ("drop:{}",                           &["count=1", "rate=1%"],      &[Kind::Timeout], Needs::Nothing),
    ("errors:{}",                         &["count=1", "rate=50%"],     &[Kind::ActionErrors], Needs::Nothing),
    ("wrong-size:{}",                     &["count=1", "rate=1%"],      &[Kind::Protocol], Needs::Nothing),
    ("{}",                                &["flip-bit:count=1", "wrong-output:rate=1%", "nan-output:rate=1"], &[Kind::CorruptOutput], Needs::Verifying),
    ("leak:by={}",                        &["12%", "50%"],              &[Kind::CapacityShrink], Needs::FullCache),
    ("leak:by={}",                        &["12%", "50%"],              &[Kind::CapacityShrink], Needs::Nothing),
];
/// Seconds from the start of the warm-up, which takes one.
pub const STARTS: [u32; 3] = [0, 3, 6];
/// Of eight GPUs.
pub const SICK_GPUS: [u32; 4] = [1, 4, 7, 8];

/// What became of the GPUs of some runs.
#[derive(Debug, Default)]
pub struct Score {
    /// For each sick GPU that was named for its fault: how long after that began.
    pub named_after: Vec<Duration>,
    /// Sick GPUs that got only a finding of another kind.
    pub misnamed: u32,
    /// Sick GPUs with no finding, whose check says that it did not test them.
    pub not_tested: u32,
    /// Each sick GPU that passed.
    pub false_passes: Vec<String>,
    /// Each finding on a sound GPU.
    pub false_alarms: Vec<String>,
}

/// Findings as they were first reported, each with the time since the start of the warm-up.
#[derive(Clone, Default)]
struct Live(Arc<Mutex<Vec<(Duration, Finding)>>>);

impl Observer for Live {
    fn interval(&mut self, interval: &Interval) {
        let at = SECOND + Duration::from_nanos(interval.end_ns);
        self.0.lock().unwrap().extend(interval.findings.iter().map(|found| (at, found.clone())));
    }
}

fn default_run(model: &str, copies: u32) -> Builder {
    Controller::builder().model(model, copies).warmup(SECOND).duration(10 * SECOND)
}

impl Score {
    /// One default run on two workers of four GPUs with 5% jitter, of which the first `sick` have the fault.
    pub fn plant(
        &mut self,
        &(spec, _, kinds, needs): &Row,
        strength: &str,
        start: u32,
        sick: u32,
        seed: u64,
    ) {
        let mut spec = spec.replace("{}", strength);
        if spec.starts_with("slow-profile") {
            // It has no start, and a fleet in which all are alike has nothing to tell it by.
            if start > 0 || sick == WORKERS * GPUS {
                return;
            }
        } else {
            spec += &format!(",from={start}s");
        }
        let place = |index: u32| (index % WORKERS, index / WORKERS);
        let fleet =
            Simulator::builder().workers(WORKERS).gpus(GPUS).seed(seed).fault(Fault::jitter(0.05));
        let fleet = (0..sick).map(place).fold(fleet, |fleet, (worker, gpu)| {
            fleet.fault(spec.parse::<Fault>().unwrap().worker(worker).gpu(gpu))
        });
        let (builder, fleet) = match needs {
            Needs::Nothing => (default_run("resnet50_v2", 40), fleet),
            Needs::FullCache => (default_run("resnet50_v2", 40), fleet.cache_pages(140)),
            Needs::Verifying => {
                (default_run("cifar_wideresnet16_10", 40).verify(Verify::default()), fleet)
            }
        };
        let live = Live::default();
        let builder = builder.seed(seed).interval(SECOND / 2).observer(live.clone());
        let simulation = builder.simulation([fleet.build().unwrap()]).unwrap();
        let (summary, _) = simulation.run(Stress::default()).unwrap();

        for index in 0..WORKERS * GPUS {
            let (worker, gpu) = place(index);
            let (row, worker) =
                (&summary.gpus[(worker * GPUS + gpu) as usize], format!("sim-{worker}"));
            let is_here =
                |found: &&Finding| found.worker.as_ref() == Some(&worker) && found.gpu == Some(gpu);
            let is_named = |found: &Finding| is_here(&found) && kinds.contains(&found.kind);
            let case = format!("{spec} on {sick} GPUs, seed {seed}: {worker} GPU {gpu}");
            if index >= sick {
                let alarms = summary.findings.iter().filter(is_here);
                self.false_alarms.extend(alarms.map(|found| format!("{case}: {}", found.message)));
            } else if summary.findings.iter().any(is_named) {
                let first = live
                    .0
                    .lock()
                    .unwrap()
                    .iter()
                    .find(|(_, found)| is_named(found))
                    .map(|&(at, _)| at);
                self.named_after.push(first.unwrap_or(11 * SECOND).saturating_sub(start * SECOND));
            } else if summary.findings.iter().any(|found| is_here(&found)) {
                self.misnamed += 1;
            } else if kinds.iter().any(|kind| row.not_tested.contains(kind)) {
                self.not_tested += 1;
            } else {
                self.false_passes.push(case);
            }
        }
    }
}

/// A healthy fleet with up to 10% jitter, under a load that the seed picks.
pub fn healthy_run(seed: u64) -> Summary {
    const MODELS: [&str; 5] =
        ["resnet50_v2", "resnet18_v2", "resnet152_v2", "resnext101_64x4d", "cifar_wideresnet16_10"];
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut pick = |least: u32, most: u32| random.random_range(least..=most);
    let (workers, gpus, model) = (pick(1, 3), pick(1, 4), pick(0, 4) as usize);
    let fleet =
        Simulator::builder().workers(workers).gpus(gpus).seed(seed).cache_pages(pick(60, 1376));
    let fleet =
        fleet.fault(Fault::jitter(f64::from(pick(1, 10)) / 100.0)).fault(Fault::shuffle_equals());
    let mut builder = default_run(MODELS[model], pick(1, 40))
        .seed(seed)
        .warmup(pick(0, 2) * SECOND)
        .duration(pick(1, 20) * SECOND);
    let is_open_loop = pick(0, 3) == 0;
    if pick(0, 2) == 0 {
        builder = builder.model(MODELS[(model + 1) % MODELS.len()], pick(1, 10));
    } else if model == 4 && !is_open_loop {
        // An open loop may leave a GPU idle, which would rightly be `incomplete`.
        builder = builder.verify(Verify::default());
    }
    let (batch, infers, loads) = ([1, 1, 4, 16][pick(0, 3) as usize], pick(1, 6), pick(1, 3));
    let simulation = builder.largest_batch(batch).simulation([fleet.build().unwrap()]).unwrap();
    if is_open_loop {
        let policy = OpenLoop::at_rate((workers * gpus * pick(40, 400)).into());
        simulation
            .run(policy.batch(batch).max_infers(infers).max_loads(loads).build().unwrap())
            .unwrap()
            .0
    } else {
        let policy = Stress::builder().batch(batch).max_infers(infers).max_loads(loads);
        simulation.run(policy.churn(pick(0, 5) > 0).build().unwrap()).unwrap().0
    }
}
