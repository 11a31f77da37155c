//! The `stressctl` command line: flags in, library calls, exit status out.

mod check;
mod config;
mod console;
mod flags;
mod heap;
mod help;
mod interrupt;
mod logging;
mod lone_request;
mod merge;
mod retest;
mod run;
mod search;
mod settings;
mod signals;
mod sweep;
mod terminal;
mod trial;
mod watch;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use stress_launch::{Failure, Program, Status, document::Table, messages, text::leading_key};
use stress_report::{Comparison, History, files};

use crate::flags::{RunFlags, search::SearchFlags, values::Share};

/// Burns GPUs in, and stress-tests the workers and servers that run models on them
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
    /// Set two stored runs, searches, sweeps or trials side by side, and exit with 1 if the second is worse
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
        /// Write the page that draws two sweeps of concurrency together here
        #[arg(long, value_name = "FILE", default_value = "compare.html")]
        out: PathBuf,
    },
    /// Follow each card through stored runs, and exit with 1 if one is wearing
    History {
        /// Folders that --out wrote, or folders that hold such folders
        #[arg(value_name = "DIR", required = true)]
        folders: Vec<PathBuf>,
        /// Write the page with the charts here
        #[arg(long, value_name = "FILE", default_value = "history.html")]
        out: PathBuf,
    },
    /// Make one run and one verdict of the stored runs of several controllers
    Merge(merge::MergeFlags),
    /// Measure throughput against latency, or how the control plane scales
    #[command(subcommand)]
    Sweep(sweep::Sweep),
    #[command(flatten)]
    Trial(trial::Command),
    /// Be a worker for this machine's NVIDIA GPUs
    WorkerCuda(worker_cuda::cli::Flags),
    /// Be a simulated worker
    WorkerSim(worker_sim::cli::Flags),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a folder
    ManPages { folder: PathBuf },
}

impl Cli {
    fn into_command(self) -> Command {
        self.command.unwrap_or(Command::Run(self.run.into()))
    }
}

fn main() -> ExitCode {
    heap::return_large_blocks();
    messages::set_handler(messages::Handler { output: terminal::try_print, note: terminal::say });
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
        Command::Sweep(sweep::Sweep::Concurrency(flags)) => flags.log_level,
        Command::Trial(trial::Command::Start(flags)) => flags.log_level,
        _ => None,
    });
    let ran = match command {
        Command::Run(flags) => run::run(*flags),
        Command::Check(flags) => check::run(*flags),
        Command::Search(flags) => search::run(*flags),
        Command::Report { folder } => rewrite_report(folder),
        Command::Compare { before, after, tolerance, out } => {
            compare(before, after, tolerance, out)
        }
        Command::History { folders, out } => history(&folders, out),
        Command::Merge(flags) => merge::run(flags),
        Command::Sweep(sweep) => sweep::run(sweep),
        Command::Trial(command) => trial::run(command, &Stressctl(Cli::command())),
        Command::Completions { shell } => completions(shell),
        Command::ManPages { folder } => man_pages(folder),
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

struct Stressctl(clap::Command);

impl Program for Stressctl {
    fn case_kinds(&self) -> Vec<String> {
        settings::kinds(&self.0).into_keys().collect()
    }

    fn flags(&self, kind: &str, table: &Table, own_keys: &[&str]) -> Result<Vec<String>, Failure> {
        settings::to_flags(table, settings::kinds(&self.0)[kind], own_keys, |_| false)
    }

    fn check(&self, arguments: &[&str]) -> Result<(), (String, Failure)> {
        let matches = self.0.clone().try_get_matches_from(["stressctl"].iter().chain(arguments));
        let cli = matches.and_then(|matches| Cli::from_arg_matches(&matches)).map_err(|error| {
            let key = settings::blamed_key(&error).unwrap_or_default();
            (key.into(), Failure::bad_input(settings::complaint(&error)))
        })?;
        let checked = match cli.into_command() {
            Command::Run(flags) => run::check(*flags),
            Command::Check(flags) => check::refusals(*flags),
            Command::Search(flags) => search::check(*flags),
            Command::Sweep(sweep) => sweep::check(sweep),
            _ => Ok(()),
        };
        checked
            .map_err(|failure| (leading_key(&failure.message).unwrap_or_default().into(), failure))
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Status, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "stressctl", &mut script);
    terminal::print(String::from_utf8_lossy(&script));
    Ok(Status::Passed)
}

fn man_pages(folder: PathBuf) -> Result<Status, Failure> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
        .map_err(|error| Failure::bad_input(format!("cannot write {folder:?}: {error}")))?;
    Ok(Status::Passed)
}

fn rewrite_report(folder: PathBuf) -> Result<Status, Failure> {
    let path = stress_report::rewrite_report(&folder).map_err(Failure::bad_input)?;
    terminal::print(format!("wrote {path:?}"));
    Ok(Status::Passed)
}

fn compare(
    before: PathBuf,
    after: PathBuf,
    tolerance: Share,
    out: PathBuf,
) -> Result<Status, Failure> {
    let comparison = Comparison::read(before, after, tolerance.0).map_err(Failure::bad_input)?;
    terminal::print(comparison.to_string());
    if let Some(page) = comparison.page() {
        files::replace(&out, page).map_err(|error| Failure::bad_input(error).about("--out"))?;
        terminal::say(format!("wrote {out:?}"));
    }
    Ok(if comparison.is_worse() { Status::Failed } else { Status::Passed })
}

fn history(folders: &[PathBuf], out: PathBuf) -> Result<Status, Failure> {
    let history = History::read(folders).map_err(Failure::bad_input)?;
    let written = history.write_page(&out).inspect(|()| terminal::say(format!("wrote {out:?}")));
    terminal::print(history.to_string());
    written.map_err(|error| Failure::bad_input(error).about("--out"))?;
    Ok(if history.wearing() > 0 { Status::Failed } else { Status::Passed })
}
