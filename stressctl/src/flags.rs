//! A stress run's flags. Serialised, they are the `settings` of its stored results.

mod fleet;
mod llm;
mod output;
pub mod search;
mod servers;
pub mod share;
pub mod slos;
pub mod traffic;
pub mod values;
mod verdict;

use clap::{Args, builder::ArgPredicate};
use serde::Serialize;
use stress_controller::{
    Builder, Endpoint,
    http::{RequestKind, Servers},
    policies::{Stress, StressBuilder},
};
use stress_launch::Failure;

use self::values::{RunLength, Span};
pub use self::{
    fleet::FleetFlags,
    output::{Format, OutputFlags, WatchFlags, unusable_output},
    verdict::VerdictFlags,
};
use crate::terminal::say;

const USUAL_MODEL: &str = "resnet50_v2";
const USUAL_COPIES: u32 = 40;
const USUAL_MAX_INFERS: u32 = 2;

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
    #[command(flatten)]
    #[serde(flatten)]
    pub share: share::ShareFlag,
    /// Where results go is no part of what was measured.
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputFlags,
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
    /// Outstanding Infers on each GPU [default: 2; in open loop on an LLM server, 16384]
    #[arg(long, value_name = "N")]
    pub max_infers: Option<u32>,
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

/// Refuses the first of these flags that is given, since it is only `meant_for` something else.
fn refuse_given(flags: &[(&str, bool)], meant_for: &str) -> Result<(), Failure> {
    let refuse =
        |(flag, _): &(_, _)| Err(Failure::bad_input(format!("--{flag} is for {meant_for}")));
    flags.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), refuse)
}

impl LoadFlags {
    /// Fills in the defaults that depend on the kind of worker.
    pub fn resolve(&mut self, workers: &[Endpoint]) -> Result<(), Failure> {
        if !workers.iter().any(Endpoint::is_server) {
            if self.model.is_empty() {
                self.model.push(USUAL_MODEL.into());
            }
            self.max_infers.get_or_insert(USUAL_MAX_INFERS);
            return self.servers.refuse_strays();
        }
        let adapters = self.servers.llm.adapters()?.into_iter().map(|(name, _)| name.to_owned());
        let unnamed: Vec<_> = adapters.filter(|name| !self.model.contains(name)).collect();
        self.model.extend(unnamed);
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

    /// After [`resolve`](Self::resolve): refuses these flags unless the workers may stream tokens.
    pub fn need_tokens_for(&mut self, flags: &[(&str, bool)]) -> Result<(), Failure> {
        let streams = self.servers.llm.kind() != RequestKind::Embeddings;
        if self.for_servers.is_none() || !streams {
            return refuse_given(flags, "LLM servers' chat and completions");
        }
        let api = self.servers.api_for(&[flags, &self.servers.llm.given()].concat())?;
        self.for_servers = self.for_servers.take().map(|servers| servers.api(api));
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

    pub fn stress(&self, cycles: Option<u32>, slos: &slos::SloFlags) -> Result<Stress, Failure> {
        let builder = Stress::builder()
            .max_loads(self.max_loads)
            .max_infers(self.max_infers.unwrap_or(USUAL_MAX_INFERS))
            .batch(self.batch)
            .infers(!self.no_infer)
            .churn(!self.no_churn);
        let builder = cycles.into_iter().fold(builder, |builder, count| builder.cycles(count));
        let builder = self.max_resident.into_iter().fold(builder, |it, most| it.max_resident(most));
        let [slo, ttft, tpot] = slos.limits();
        let builder = slo.into_iter().fold(builder, StressBuilder::slo);
        let builder = ttft.into_iter().fold(builder, StressBuilder::slo_ttft);
        Ok(tpot.into_iter().fold(builder, StressBuilder::slo_tpot).build()?)
    }
}

impl LengthFlags {
    pub fn apply(&self, builder: Builder) -> Builder {
        let builder = builder.warmup(self.warmup.0).interval(self.interval.0);
        self.duration.0.into_iter().fold(builder, Builder::duration)
    }
}
