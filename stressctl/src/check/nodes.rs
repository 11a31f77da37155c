//! The flags that have a check start its own workers on other machines.

use std::{ffi::OsString, time::Duration};

use clap::Args;
use serde::Serialize;
use stress_controller::{Builder, Endpoint, findings::Kind};
use stress_launch::{
    Failure,
    retest::Retest,
    trial::{
        Mode,
        fleet::{Fleet, Request},
    },
    worker_list::{self, node_name},
};
use tokio_util::sync::CancellationToken;

use crate::flags::{FleetFlags, VerdictFlags, values::Span};

const SSH_START_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const SLURM_START_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Nodes")]
#[serde(rename_all = "kebab-case")]
pub struct NodeFlags {
    /// How to start a worker on each of --nodes [default: as --retest's run did, or local]
    #[arg(long, value_parser = crate::trial::modes())]
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<Mode>,
    /// The machines to test, such as gpu[01-32] or @file; nothing need be installed on them
    #[arg(long, value_name = "LIST", conflicts_with_all = ["workers", "retest"])]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<String>,
    /// Go on without the nodes that have no worker by then [default: 5m; on Slurm 30m]
    #[arg(long, value_name = "T")]
    #[serde(skip_serializing_if = "Option::is_none")]
    start_timeout: Option<Span>,
    /// The Slurm partition [default: one that has the node]
    #[arg(long, value_name = "NAME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    partition: Option<String>,
    /// One more option for each node's job, such as --srun=--reservation=intake; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    srun: Vec<String>,
    /// Make no secret, so that anyone who can reach the nodes' workers can use them
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    no_secret: bool,
}

/// The user's own, which ssh would not carry to the nodes.
fn nccl_settings() -> Vec<(String, String)> {
    let text =
        |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    std::env::vars_os().filter_map(text).filter(|(name, _)| name.starts_with("NCCL_")).collect()
}

impl NodeFlags {
    pub fn are_remote(&self) -> bool {
        matches!(self.mode, Some(Mode::Ssh | Mode::Slurm))
    }

    /// The workers as results name them: each after its node, if the check starts them.
    pub fn resolve(
        &mut self,
        fleet: &mut FleetFlags,
        verdict: &VerdictFlags,
        retest: Option<&mut Retest>,
    ) -> Result<Vec<Endpoint>, Failure> {
        if let Some(retest) = retest {
            self.mode = self.mode.or(retest.mode);
            if self.are_remote() {
                retest.name_by_node();
                self.nodes.clone_from(&retest.workers);
                fleet.workers.clear();
            } else if retest.mode.is_some() {
                return Err(Failure::bad_input(
                    "--mode: that run's workers were on other machines",
                ));
            }
        }
        self.refuse_mistakes(fleet, verdict)?;
        if !self.are_remote() {
            return fleet.resolve_workers();
        }
        self.nodes = worker_list::nodes(&self.nodes).map_err(|error| error.about("--nodes"))?;
        self.workers()
    }

    fn refuse_mistakes(&self, fleet: &FleetFlags, verdict: &VerdictFlags) -> Result<(), Failure> {
        let (is_remote, is_slurm) = (self.are_remote(), self.mode == Some(Mode::Slurm));
        let is_for_nodes = !self.nodes.is_empty() || self.start_timeout.is_some() || self.no_secret;
        let mistakes = [
            (
                !is_remote && is_for_nodes,
                "--nodes, --start-timeout and --no-secret need --mode ssh or --mode slurm",
            ),
            (
                !is_slurm && (self.partition.is_some() || !self.srun.is_empty()),
                "--partition and --srun need --mode slurm",
            ),
            (
                self.srun.iter().any(|word| !word.starts_with('-') || word == "--"),
                "--srun: write each option as one word, like --srun=--qos=high",
            ),
            (
                is_remote && self.nodes.is_empty(),
                "--mode: it needs --nodes, or --retest with a run of other machines",
            ),
            (
                is_remote && fleet.secret_file.is_some(),
                "--secret-file: with --mode, the check makes a secret of its own",
            ),
            (
                is_remote && verdict.allow.contains(&Kind::MissingWorker),
                "--allow: a node that was not tested cannot pass; leave it out of --nodes",
            ),
        ];
        let first = mistakes.into_iter().find(|&(is_made, _)| is_made);
        first.map_or(Ok(()), |(_, problem)| Err(Failure::bad_input(problem)))
    }

    fn workers(&self) -> Result<Vec<Endpoint>, Failure> {
        self.nodes.iter().map(|node| node_name(node).parse().map_err(Failure::bad_input)).collect()
    }

    pub fn start(
        &self,
        worker: &[String],
        length: Duration,
        interrupt: &CancellationToken,
    ) -> Result<Fleet, Failure> {
        let mode = self.mode.unwrap_or(Mode::Local);
        let usual = if mode == Mode::Slurm { SLURM_START_TIMEOUT } else { SSH_START_TIMEOUT };
        let request = Request {
            mode,
            nodes: &self.nodes,
            worker,
            env: nccl_settings(),
            has_secret: !self.no_secret,
            start_timeout: self.start_timeout.map_or(usual, |span| span.0),
            length,
            partition: self.partition.as_deref(),
            srun: &self.srun,
        };
        Fleet::start(&request, interrupt)
    }

    /// The nodes that came are tested, and each of the others fails the run as `missing-worker`.
    pub fn reach(
        &self,
        fleet: &Fleet,
        expects_slurms_counts: bool,
        builder: Builder,
    ) -> Result<Builder, Failure> {
        let mut builder = fleet.secret.clone().into_iter().fold(builder, Builder::shared_secret);
        for (place, (worker, node)) in self.workers()?.into_iter().zip(&fleet.nodes).enumerate() {
            builder = builder.route(worker, node.route.clone());
            if let Some(count) = node.gpus.filter(|_| expects_slurms_counts) {
                builder = builder.expect_gpus_of(place, count);
            }
        }
        Ok(builder.ignore_worker_errors(true))
    }
}
