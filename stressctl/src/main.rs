//! The `stressctl` command line: flags in, library calls, exit status out.

mod check;
mod config;
mod console;
mod flags;
mod heap;
mod help;
mod interrupt;
mod logging;
mod merge;
mod run;
mod search;
mod sweep;
mod watch;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use stress_launch::{Failure, Program, Status, terminal, trial};
use stress_report::Comparison;

use crate::flags::{RunFlags, search::SearchFlags, values::Share};

/// Keeps every GPU in a fleet busy loading, evicting and running models, and compares the times
/// that workers promise with those that they deliver
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, after_help = help::closing_text())]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: RunFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Stress workers and give a verdict, as with no subcommand
    #[command(after_help = help::closing_text())]
    Run(Box<RunFlags>),
    /// Burn GPUs in, and say which part is bad and what to do
    #[command(after_help = help::CHECK)]
    Check(Box<check::CheckFlags>),
    /// Find the highest rate at which requests meet an SLO
    Search(Box<SearchFlags>),
    /// Write report.html again from stored results, also those of a run that was killed
    Report {
        /// A folder that --out wrote, or a trial's
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Set two stored runs, searches or trials side by side, and exit with 1 if the second is worse
    Compare {
        /// The folder of the run to compare against
        #[arg(value_name = "A")]
        before: PathBuf,
        /// The folder of the run to judge
        #[arg(value_name = "B")]
        after: PathBuf,
        /// B may be this much worse than A
        #[arg(long, value_name = "SHARE", default_value = "5%")]
        tolerance: Share,
    },
    /// Make one run and one verdict of the stored runs of several controllers
    Merge(merge::MergeFlags),
    /// Measure how the control plane scales
    #[command(subcommand)]
    Sweep(sweep::Sweep),
    #[command(flatten)]
    Trial(trial::Command),
    /// Be a worker for this machine's NVIDIA GPUs
    WorkerCuda(worker_cuda::cli::Flags),
    /// Be a simulated worker
    WorkerSim(worker_sim::cli::Flags),
}

impl Cli {
    fn into_command(self) -> Command {
        self.command.unwrap_or(Command::Run(self.run.into()))
    }
}

fn main() -> ExitCode {
    heap::return_large_blocks();
    // Asked now, since one that has hung up fails every write and no longer looks like a terminal.
    let is_terminal = std::io::stdout().is_terminal();
    let (cli, places) = match config::parse_command_line() {
        Ok(parsed) => parsed,
        Err(failure) => return ExitCode::from(report(failure) as u8),
    };
    let command = cli.into_command();
    logging::start(match &command {
        Command::Run(flags) => flags.output.log_level,
        Command::Search(flags) => flags.log_level,
        Command::Trial(trial::Command::Start(flags)) => flags.log_level,
        _ => None,
    });
    let ran = match command {
        Command::Run(flags) => run::run(*flags),
        Command::Check(flags) => check::run(*flags),
        Command::Search(flags) => search::run(*flags),
        Command::Report { folder } => rewrite_report(folder),
        Command::Compare { before, after, tolerance } => compare(before, after, tolerance),
        Command::Merge(flags) => merge::run(flags),
        Command::Sweep(sweep) => sweep::run(sweep),
        Command::Trial(command) => trial::run(command, &Program { command: Cli::command(), check }),
        Command::WorkerCuda(flags) => return worker_cuda::cli::run(flags),
        Command::WorkerSim(flags) => return worker_sim::cli::run(flags),
    };
    let status = ran.unwrap_or_else(|failure| report(places.locate(failure)));
    let lost_output = terminal::check_stdout().err().filter(|_| !is_terminal).map(report);
    ExitCode::from(lost_output.map_or(status, |lost| lost.max(status)) as u8)
}

fn report(failure: Failure) -> Status {
    let label = if failure.status == Status::Passed { "" } else { "error: " };
    terminal::say(format!("{label}{failure}"));
    failure.status
}

/// Finds what a command would refuse, without connecting or writing.
fn check(matches: &ArgMatches) -> Result<(), Failure> {
    match Cli::from_arg_matches(matches).map_err(Failure::bad_input)?.into_command() {
        Command::Run(flags) => run::check(*flags),
        Command::Check(flags) => check::refusals(*flags),
        Command::Search(flags) => search::check(*flags),
        Command::Sweep(sweep) => sweep::check(sweep),
        _ => Ok(()),
    }
}

fn rewrite_report(folder: PathBuf) -> Result<Status, Failure> {
    let path = stress_report::rewrite_report(&folder).map_err(Failure::bad_input)?;
    terminal::print(format!("wrote {path:?}"));
    Ok(Status::Passed)
}

fn compare(before: PathBuf, after: PathBuf, tolerance: Share) -> Result<Status, Failure> {
    let comparison = Comparison::read(before, after, tolerance.0).map_err(Failure::bad_input)?;
    terminal::print(comparison.to_string());
    Ok(if comparison.is_worse() { Status::Failed } else { Status::Passed })
}
