//! `stressctl sweep`: how workers fare under more and more load, and how the control plane scales.

mod broadcast;
mod concurrency;
mod cpu;
mod cpu_point;
mod fanout;
mod output;
mod steps;
mod workers;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use stress_launch::{Failure, Status};

use crate::flags::FleetFlags;

#[derive(Subcommand)]
pub enum Sweep {
    /// Throughput against latency, as more and more requests are kept outstanding
    Concurrency(Box<concurrency::Flags>),
    /// The round trip of a synchronous step: one Infer to every worker, and all the results
    Broadcast(broadcast::Flags),
    /// The cost of reaching N workers from cold
    Fanout(fanout::Flags),
    /// The controller's own CPU time and memory for a queue of Infers
    Cpu(cpu::Flags),
    /// One repeat of `sweep cpu`, in a process of its own
    #[command(hide = true)]
    CpuPoint(cpu_point::Flags),
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Sweep", mut_arg("workers", |workers| workers.help("host:port, ... or @file [default: simulated workers in another process]")))]
struct CommonFlags {
    /// The numbers of workers to measure
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=10_000))]
    counts: Vec<u32>,
    /// Write CSV files and SVG charts in this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace an earlier sweep's results
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    fleet: FleetFlags,
}

pub fn run(sweep: Sweep) -> Result<Status, Failure> {
    match sweep {
        Sweep::Concurrency(flags) => return concurrency::run(*flags),
        Sweep::Broadcast(flags) => broadcast::run(flags),
        Sweep::Fanout(flags) => fanout::run(flags),
        Sweep::Cpu(flags) => cpu::run(flags),
        Sweep::CpuPoint(flags) => cpu_point::run(flags),
    }
    .map(|()| Status::Passed)
}

/// Finds what [`run`] would refuse, without connecting or writing.
pub fn check(sweep: Sweep) -> Result<(), Failure> {
    let mut common = match sweep {
        Sweep::Concurrency(flags) => return concurrency::check(*flags),
        Sweep::Broadcast(flags) => flags.common,
        Sweep::Fanout(flags) => flags.common,
        Sweep::Cpu(flags) => flags.check_span().map(|()| flags.common)?,
        Sweep::CpuPoint(_) => return Ok(()),
    };
    workers::Pool::new(&mut common, &[])?;
    let builder = common.fleet.builder().workers(common.fleet.resolve_workers()?);
    Ok(builder.model("zero", 1).build().map(drop)?)
}

fn interrupted() -> Failure {
    Failure::failed("the sweep was interrupted")
}
