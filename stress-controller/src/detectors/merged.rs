//! Judges several runs' GPUs as one fleet, with the checks and the conclusion of a single run.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    conclusion::Examination,
    incidents::Place,
    judge::Judge,
    records::{Records, Stage},
    share::Share,
};
use crate::{
    report::{
        Summary,
        finding::{Finding, Severity},
        kind::Kind,
    },
    types::{ConfigError, GpuId, Time},
};

const VOTES_APART: &str = "outputs were compared only within each run: those that stand for its answers under --verify-tolerance were too large or too unlike to keep";

impl Share {
    /// The first setting by which another was judged differently, with both values.
    pub fn difference(&self, other: &Self) -> Option<(String, String, String)> {
        let (key, own, other) = self.rules.difference(&other.rules)?;
        Some((key, own.to_string(), other.to_string()))
    }
}

/// The summary has the shares' GPUs in order, and no judgement yet. `findings` are those that stand
/// as they are. There is at least one share.
pub(crate) fn conclude_merged(
    mut shares: Vec<Share>,
    mut findings: Vec<Finding>,
    summary: &mut Summary,
) -> Result<(), ConfigError> {
    let mut judge = Judge::new(records(&shares)?, Vec::new());
    let Judge { records: run, checkers, .. } = &mut judge;
    checkers.retain(|check| check.spans_fleet(run));
    // A fleet of which a part was cut short never passes, whatever is allowed.
    for finding in findings.iter_mut().filter(|it| it.kind == Kind::Incomplete) {
        if finding.worker.is_none() {
            (finding.severity, run.cut_short) = (Severity::Failure, Some(finding.message.clone()));
        }
    }
    let mut settled = Examination::with(findings);
    let (mut makes, mut first_worker) = (BTreeMap::new(), 0);
    for share in &shares {
        for (host, worker) in share.workers.iter().zip(first_worker..) {
            checkers.iter_mut().for_each(|check| check.restore_worker(worker, host));
        }
        for card in &share.gpus {
            let index = run.gpus.len();
            let number = summary.gpus[index].gpu;
            run.add_gpu(Place { worker: first_worker + card.worker, gpu: Some(number) });
            let (gpu, next) = (&mut run.gpus[index], makes.len() + 1);
            gpu.make = card.make.as_ref().map_or(0, |name| *makes.entry(name).or_insert(next));
            card.restore(gpu);
            checkers.iter_mut().for_each(|check| check.restore(gpu, card));
            settled.set_standings(index, &share.standings[card.standings]);
        }
        first_worker += share.workers.len() as u32;
    }
    let gpus = Vec::from_iter((0..run.gpus.len() as u32).map(GpuId));
    if let Some(verifier) = run.verifier.as_mut().filter(|_| !run.capabilities.is_llm) {
        if !verifier.restore(shares.iter_mut().filter_map(|share| share.votes.take()).collect()) {
            summary.notes.push(VOTES_APART.into());
        }
        for (row, &gpu) in summary.gpus.iter_mut().zip(&gpus) {
            row.outputs_checked = Some(verifier.checks_of(gpu));
        }
    }
    drop(shares);
    judge.conclude_after(settled, summary, &gpus, Stage::End, Time::ZERO);
    Ok(())
}

/// With the workers, and no GPU yet.
fn records(shares: &[Share]) -> Result<Records, ConfigError> {
    let (rules, hosts) = (&shares[0].rules, shares.iter().flat_map(|share| &share.workers));
    let mut settings = rules.settings()?;
    let expected = hosts.clone().enumerate().filter_map(|(at, it)| Some((at, it.expected_gpus?)));
    settings.expect_gpus_of = expected.collect();
    let workers = hosts.map(|host| host.worker.clone()).collect();
    let mut run = Records::new(Arc::new(settings), rules.capabilities(), workers);
    run.is_open_loop = rules.is_open_loop;
    Ok(run)
}
