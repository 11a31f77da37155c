//! The `stressctl` command line.

mod chart;
mod compare;
mod exit;
mod flags;
mod interrupt;
mod output;
mod report;
mod run;
mod search;
mod stored;
mod sweep;
mod trace;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Keeps every GPU in a fleet busy loading, evicting and running models, and compares the times
/// that workers promise with those that they deliver
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    after_help = "Exit status: 0 passed, 1 ran and failed, 2 bad flags or files, 3 could not start"
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: flags::RunFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Find the highest rate at which requests meet an SLO
    Search(Box<search::SearchFlags>),
    /// Write report.html again from stored results, also those of a run that was killed
    Report(report::ReportFlags),
    /// Set two stored runs side by side, and exit with 1 if the second is worse
    Compare(compare::CompareFlags),
    /// Measure how the control plane scales
    #[command(subcommand)]
    Sweep(sweep::Sweep),
    /// Be a simulated worker
    WorkerSim(worker_sim::cli::Flags),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command {
        None => run::run(cli.run),
        Some(Command::Search(flags)) => search::run(*flags),
        Some(Command::Report(flags)) => report::run(flags),
        Some(Command::Compare(flags)) => compare::run(flags),
        Some(Command::Sweep(sweep)) => sweep::run(sweep),
        Some(Command::WorkerSim(flags)) => return worker_sim::cli::run(flags),
    };
    outcome.unwrap_or_else(exit::Failure::report).into()
}
