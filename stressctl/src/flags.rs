//! A stress run's flags. Serialised, they are the `settings` of its stored results.

pub mod search;
mod servers;
pub mod traffic;
pub mod values;

use std::path::PathBuf;

use clap::{Args, ValueEnum, builder::ArgPredicate};
use serde::{Serialize, Serializer};
use stress_controller::{
    Builder, Controller, Endpoint,
    findings::{Kind, Requirement, Severity, Thresholds, Verify},
    http::Servers,
    policies::Stress,
};
use stress_launch::{Failure, terminal::say, worker_list};

use self::values::{RunLength, Share, Span, Spelled};

const USUAL_MODEL: &str = "resnet50_v2";
const USUAL_COPIES: u32 = 40;

#[derive(Args, Clone, Debug, Serialize)]
pub struct RunFlags {
    #[command(flatten)]
    #[serde(flatten)]
    pub fleet: FleetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub load: LoadFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub open_loop: traffic::OpenLoopFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub length: LengthFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub verdict: VerdictFlags,
    /// Where results go is no part of what was measured.
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputFlags,
}

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Workers")]
#[serde(rename_all = "kebab-case")]
pub struct FleetFlags {
    #[arg(
        long,
        value_name = "A,B,...",
        value_delimiter = ',',
        help = "host:port, [::1]:port, host (port 12345), http://host:port or grpc://host:port for an inference server, or @file with one a line [default: an embedded simulated worker]"
    )]
    pub workers: Vec<String>,
    /// Use only the first N GPUs of each worker
    #[arg(long, value_name = "N")]
    pub gpus: Option<u32>,
    /// How long to wait for a result
    #[arg(long, value_name = "T", default_value = "10s")]
    pub timeout: Span,
    /// How long to wait for a model to be registered, or for a server to load or unload one
    #[arg(long, value_name = "T", default_value = "10m")]
    pub load_timeout: Span,
    /// How long to keep trying a worker
    #[arg(long, value_name = "T", default_value = "10s")]
    pub connect_timeout: Span,
    /// Start without the workers that are out of reach; they are still findings
    #[arg(long)]
    pub ignore_worker_errors: bool,
}

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Load")]
#[serde(rename_all = "kebab-case")]
pub struct LoadFlags {
    /// The model's path as the worker knows it; may be repeated. On an inference server its name,
    /// which also allows loading and unloading it [default: resnet50_v2; on a server, what is loaded]
    #[arg(long, value_name = "PATH")]
    pub model: Vec<String>,
    /// Copies of each model; an inference server has one
    #[arg(long, value_name = "N", default_value_t = USUAL_COPIES)]
    pub copies: u32,
    /// Evict a GPU's oldest model while it holds more than this [default: the least of 20, one
    /// fewer than the models, and what fits; in open loop, what fits]
    #[arg(long, value_name = "N")]
    pub max_resident: Option<u32>,
    /// Outstanding loads on each GPU
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub max_loads: u32,
    /// Outstanding Infers on each GPU
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub max_infers: u32,
    /// Batch size
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub batch: u32,
    /// Send real input bytes
    #[arg(long)]
    pub send_inputs: bool,
    /// Loads and evicts only
    #[arg(long, conflicts_with = "no_churn")]
    pub no_infer: bool,
    /// Load what fits, then Infers only
    #[arg(long)]
    pub no_churn: bool,
    /// Seeds all randomness
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub servers: servers::ServerFlags,
    /// What those flags come to, once the workers are known to be servers.
    #[arg(skip)]
    #[serde(skip)]
    for_servers: Option<Servers>,
}

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Length")]
#[serde(rename_all = "kebab-case")]
pub struct LengthFlags {
    /// Run this long before measuring
    #[arg(
        long,
        value_name = "T",
        default_value = "1s",
        default_value_if("trace", ArgPredicate::IsPresent, "0s")
    )]
    pub warmup: Span,
    /// Measure this long, or `forever` (until Ctrl-C)
    #[arg(
        long,
        value_name = "T",
        default_value = "10s",
        default_value_if("trace", ArgPredicate::IsPresent, "forever"),
        default_value_if("cycles", ArgPredicate::IsPresent, "forever")
    )]
    pub duration: RunLength,
    /// Run until each model has been loaded and unloaded N times; --duration is then a time limit,
    /// and there is none by default
    #[arg(long, value_name = "N", conflicts_with = "no_churn")]
    pub cycles: Option<u32>,
    /// Report this often
    #[arg(long, value_name = "T", default_value = "1s")]
    pub interval: Span,
}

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

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// How to print live statistics
    #[arg(long, value_name = "F", default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Store the results in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write a tab-separated line for every action
    #[arg(long, value_name = "FILE")]
    pub log_actions: Option<PathBuf>,
    /// Replace an earlier run's results
    #[arg(long)]
    pub overwrite: bool,
    /// off, error, warn, info or debug [default: $RUST_LOG, or warn]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<tracing::level_filters::LevelFilter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Clockwork,
    Jsonl,
}

fn one_or_a_list<S: Serializer>(counts: &[u32], serializer: S) -> Result<S::Ok, S::Error> {
    if counts.len() > 1 {
        counts.serialize(serializer)
    } else {
        counts.first().serialize(serializer)
    }
}

/// Why the place that `flag` names cannot take results.
pub fn unusable_output(flag: &str, error: stress_report::Error) -> Failure {
    let is_taken = matches!(error, stress_report::Error::AlreadyThere { .. });
    let hint = if is_taken { "; choose another place, or pass --overwrite" } else { "" };
    Failure::bad_input(format!("{flag}: {error}{hint}"))
}

/// Refuses the first of these flags that is given, since it is only `meant_for` something else.
fn refuse_given(flags: &[(&str, bool)], meant_for: &str) -> Result<(), Failure> {
    let refuse =
        |(flag, _): &(_, _)| Err(Failure::bad_input(format!("--{flag} is for {meant_for}")));
    flags.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), refuse)
}

impl FleetFlags {
    /// Reads any `@file`, and leaves the addresses themselves in `workers`.
    pub fn resolve_workers(&mut self) -> Result<Vec<Endpoint>, Failure> {
        let workers =
            worker_list::resolve(&self.workers).map_err(|error| error.about("--workers"))?;
        self.workers = workers.iter().map(Endpoint::to_string).collect();
        Ok(workers)
    }

    /// A controller with all of these but the workers.
    pub fn builder(&self) -> Builder {
        let builder = Controller::builder()
            .timeout(self.timeout.0)
            .load_timeout(self.load_timeout.0)
            .connect_timeout(self.connect_timeout.0)
            .ignore_worker_errors(self.ignore_worker_errors);
        self.gpus.into_iter().fold(builder, Builder::gpus_per_worker)
    }
}

impl LoadFlags {
    /// Fills in the defaults that depend on the kind of worker.
    pub fn resolve(&mut self, workers: &[Endpoint]) -> Result<(), Failure> {
        if !workers.iter().any(Endpoint::is_server) {
            if self.model.is_empty() {
                self.model.push(USUAL_MODEL.into());
            }
            return self.servers.refuse_strays();
        }
        if ![1, USUAL_COPIES].contains(&self.copies) {
            say("note: --copies does not apply to inference servers".into());
        }
        (self.copies, self.send_inputs) = (1, !self.no_infer);
        self.for_servers = Some(self.servers.servers(!self.model.is_empty())?);
        if self.is_read_only() {
            if self.no_infer {
                return Err(Failure::bad_input(
                    "--no-infer needs --model or --all-models, to say what may be unloaded",
                ));
            }
            say("note: sending only Infers, to what is loaded; --model NAME or --all-models allows loading and unloading".into());
        }
        Ok(())
    }

    /// Whether the workers are servers whose models must stay as they are.
    pub fn is_read_only(&self) -> bool {
        self.for_servers.is_some() && self.model.is_empty() && !self.servers.all_models
    }

    /// Call [`resolve`](Self::resolve) first.
    pub fn apply(&self, builder: Builder) -> Builder {
        let builder = self.for_servers.iter().cloned().fold(builder, Builder::servers);
        let builder =
            self.model.iter().fold(builder, |builder, path| builder.model(path, self.copies));
        builder.largest_batch(self.batch).send_inputs(self.send_inputs).seed(self.seed)
    }

    pub fn stress(&self, cycles: Option<u32>) -> Result<Stress, Failure> {
        let builder = Stress::builder()
            .max_loads(self.max_loads)
            .max_infers(self.max_infers)
            .batch(self.batch)
            .infers(!self.no_infer)
            .churn(!self.no_churn);
        let builder = cycles.into_iter().fold(builder, |builder, count| builder.cycles(count));
        let builder = self.max_resident.into_iter().fold(builder, |it, most| it.max_resident(most));
        Ok(builder.build()?)
    }
}

impl LengthFlags {
    pub fn apply(&self, builder: Builder) -> Builder {
        let builder = builder.warmup(self.warmup.0).interval(self.interval.0);
        self.duration.0.into_iter().fold(builder, Builder::duration)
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

        for Spelled(requirement) in &self.require {
            builder = builder.require(requirement.clone());
        }
        let builder = builder.thresholds(thresholds);
        match self.expect_gpus[..] {
            [count] => Ok(builder.expect_gpus(count)),
            ref counts if counts.is_empty() || counts.len() == workers => {
                Ok((0..).zip(counts).fold(builder, |it, (at, &count)| it.expect_gpus_of(at, count)))
            }
            _ => Err(Failure::bad_input(format!(
                "--expect-gpus: give one count, or one for each worker ({workers})"
            ))),
        }
    }
}
