//! The `stressctl` command line.

mod chart;
mod compare;
mod config;
mod exit;
mod experiment;
mod flags;
mod heap;
mod interrupt;
mod output;
mod report;
mod run;
mod search;
mod small_file;
mod stored;
mod sweep;
mod trace;
mod trial;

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
    #[command(flatten)]
    Trial(trial::Command),
    /// Be a simulated worker
    WorkerSim(worker_sim::cli::Flags),
}

impl Cli {
    /// Finds what the command would refuse, without running it.
    fn check(self) -> Result<(), exit::Failure> {
        match self.command {
            None => run::check(self.run),
            Some(Command::Search(flags)) => search::check(*flags),
            Some(Command::Sweep(sweep)) => sweep::check(sweep),
            Some(_) => Ok(()),
        }
    }
}

fn main() -> ExitCode {
    heap::return_large_blocks();
    let (cli, config) = match config::parse_command_line() {
        Ok(parsed) => parsed,
        Err(failure) => return failure.report().into(),
    };
    let outcome = match cli.command {
        None => run::run(cli.run),
        Some(Command::Search(flags)) => search::run(*flags),
        Some(Command::Report(flags)) => report::run(flags),
        Some(Command::Compare(flags)) => compare::run(flags),
        Some(Command::Sweep(sweep)) => sweep::run(sweep),
        Some(Command::Trial(command)) => trial::run(command),
        Some(Command::WorkerSim(flags)) => return worker_sim::cli::run(flags),
    };
    outcome.unwrap_or_else(|failure| config.locate(failure).report()).into()
}
