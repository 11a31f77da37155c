//! The flags that say what fails a run.

use std::path::PathBuf;

use clap::Args;
use serde::{Serialize, Serializer};
use stress_controller::{
    Builder,
    findings::{Kind, Requirement, Severity, Thresholds, Verify},
};
use stress_launch::Failure;
use stress_report::StoredRun;

use super::values::{self, Share, Span, Spelled};

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Verdict")]
#[serde(rename_all = "kebab-case")]
pub struct VerdictFlags {
    /// Send seeded inputs, and compare the outputs across time, copies and GPUs
    #[arg(long)]
    pub verify: bool,
    /// Let outputs differ by this share of their largest value, for unlike cards [default: bit for bit]
    #[arg(long, value_name = "SHARE", requires = "verify")]
    pub verify_tolerance: Option<Share>,
    /// Megabytes of input a second that --verify may send over the fleet
    #[arg(long, value_name = "MB", default_value_t = Verify::default().bytes_per_second / 1_000_000)]
    pub verify_budget: u64,
    /// Fail unless this holds, such as 'infer.e2e.p99<15ms'; may be repeated
    #[arg(long, value_name = "EXPR")]
    pub require: Vec<Spelled<Requirement>>,
    /// Make this kind of finding a failure, and fail if it cannot be tested; or `warning`, to fail
    /// on any warning that is found. May be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub fail_on: Vec<values::FailOn>,
    /// Make this kind of finding a warning; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub allow: Vec<Kind>,
    /// Fail if a worker has fewer GPUs than this: one count for all, or one for each worker
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[serde(serialize_with = "one_or_a_list")]
    pub expect_gpus: Vec<u32>,
    /// Count the cards that passed in this stored run, of a known good machine, as peers
    #[arg(long, value_name = "DIR")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<PathBuf>,
    /// slow-gpu: device time this far over like GPUs' or the profile
    #[arg(long, value_name = "SHARE", default_value_t = Share(Thresholds::default().slow))]
    pub slow_threshold: Share,
    /// drift: a steady rise in device time of this much
    #[arg(long, value_name = "SHARE", default_value_t = Share(Thresholds::default().drift))]
    pub drift_threshold: Share,
    /// throttled: the clock this far under its settled value or its peers'
    #[arg(long, value_name = "SHARE", default_value_t = Share(Thresholds::default().throttle))]
    pub throttle_threshold: Share,
    /// interference: Infers this much slower beside a load
    #[arg(long, value_name = "SHARE", default_value_t = Share(Thresholds::default().interference))]
    pub interference_threshold: Share,
    /// controller-bound: GPUs kept waiting for this share of the time
    #[arg(long, value_name = "SHARE", default_value_t = Share(Thresholds::default().idle))]
    pub idle_threshold: Share,
    /// no-progress: a lane completes nothing for this long while work waits
    #[arg(long, value_name = "T", default_value_t = Span(Thresholds::default().stall))]
    pub stall_threshold: Span,
}

fn one_or_a_list<S: Serializer>(counts: &[u32], serializer: S) -> Result<S::Ok, S::Error> {
    if counts.len() > 1 {
        counts.serialize(serializer)
    } else {
        counts.first().serialize(serializer)
    }
}

impl VerdictFlags {
    pub fn apply(&self, mut builder: Builder, workers: usize) -> Result<Builder, Failure> {
        let asked = self.fail_on.iter().filter_map(|fail_on| fail_on.0);
        if let Some(kind) = asked.clone().find(|kind| self.allow.contains(kind)) {
            return Err(Failure::bad_input(format!(
                "{kind} is given to both --fail-on and --allow"
            )));
        }
        builder = asked.fold(builder, |it, of| it.severity(of, Severity::Failure));
        builder = builder.fail_on_warnings(self.fail_on.iter().any(|fail_on| fail_on.0.is_none()));
        builder = self.allow.iter().fold(builder, |it, &of| it.severity(of, Severity::Warning));
        if self.verify {
            let mut verify = Verify::default();
            verify.bytes_per_second = self.verify_budget.saturating_mul(1_000_000);
            verify.tolerance = self.verify_tolerance.map(|share| share.0);
            builder = builder.verify(verify);
        }
        let mut thresholds = Thresholds::default();
        thresholds.slow = self.slow_threshold.0;
        thresholds.drift = self.drift_threshold.0;
        thresholds.throttle = self.throttle_threshold.0;
        thresholds.interference = self.interference_threshold.0;
        thresholds.idle = self.idle_threshold.0;
        thresholds.stall = self.stall_threshold.0;

        if let Some(folder) = &self.baseline {
            let run = StoredRun::read(folder).and_then(|run| run.evidence());
            builder = builder
                .baseline(&run.map_err(|error| Failure::bad_input(error).about("--baseline"))?)?;
        }
        for Spelled(requirement) in &self.require {
            builder = builder.require(requirement.clone());
        }
        let builder = builder.thresholds(thresholds);
        match self.expect_gpus[..] {
            [count] => Ok(builder.expect_gpus(count)),
            ref counts if counts.is_empty() || counts.len() == workers => {
                Ok((0..).zip(counts).fold(builder, |it, (at, &count)| it.expect_gpus_of(at, count)))
            }
            _ => Err(Self::unfit_counts(workers)),
        }
    }

    pub fn unfit_counts(workers: usize) -> Failure {
        Failure::bad_input(format!(
            "--expect-gpus: give one count, or one for each worker ({workers})"
        ))
    }
}
