//! What the tests share.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use stress_controller::{
    Builder, Controller, Observer, Policy,
    findings::Kind,
    policies::Stress,
    report::{ActionRecord, Interval, Summary},
};
use worker_sim::Simulator;

pub const SECOND: Duration = Duration::from_secs(1);

pub fn simulator(gpus: u32, faults: &[&str]) -> worker_sim::Builder {
    faults.iter().fold(Simulator::builder().gpus(gpus), |builder, fault| {
        builder.fault(fault.parse().unwrap())
    })
}

/// The length of `stressctl`'s default run, with no model yet.
pub fn ten_seconds() -> Builder {
    Controller::builder().warmup(SECOND).duration(10 * SECOND)
}

/// `stressctl`'s defaults.
pub fn usual() -> Builder {
    ten_seconds().model("resnet50_v2", 40)
}

/// Runs in virtual time, and checks what must hold of every run.
pub fn simulate<P: Policy>(
    builder: Builder,
    workers: impl IntoIterator<Item = worker_sim::Builder>,
    policy: P,
) -> (Summary, P) {
    let workers = workers.into_iter().map(|worker| worker.build().unwrap());
    let (summary, policy) = builder.simulation(workers).unwrap().run(policy).unwrap();
    let actions = &summary.actions;
    assert_eq!(actions.sent, actions.succeeded + actions.failed + actions.timed_out + actions.lost);
    (summary, policy)
}

pub fn stress(builder: Builder, worker: worker_sim::Builder) -> Summary {
    simulate(builder, [worker], Stress::default()).0
}

/// Each finding's kind and GPU.
pub fn found(summary: &Summary) -> Vec<(Kind, Option<u32>)> {
    summary.findings.iter().map(|finding| (finding.kind, finding.gpu)).collect()
}

/// An observer that keeps what it sees.
#[derive(Clone, Default)]
pub struct Tape(Arc<Mutex<(Vec<ActionRecord>, Vec<Interval>)>>);

impl Tape {
    pub fn records(&self) -> Vec<ActionRecord> {
        self.0.lock().unwrap().0.clone()
    }

    pub fn intervals(&self) -> Vec<Interval> {
        self.0.lock().unwrap().1.clone()
    }
}

impl Observer for Tape {
    fn actions(&mut self, records: &[ActionRecord]) {
        self.0.lock().unwrap().0.extend_from_slice(records);
    }

    fn interval(&mut self, interval: &Interval) {
        self.0.lock().unwrap().1.push(interval.clone());
    }

    fn wants_actions(&self) -> bool {
        true
    }
}
