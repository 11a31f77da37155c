//! The commands that run and inspect an experiment's trials.

use std::path::PathBuf;

use clap::{
    Args, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use regex_lite::Regex;
use stress_launch::{
    Failure, Program, Status,
    experiment::{MAX_WORKERS, catalog},
    trial::{self, Interrupts, Mode, Start, Trial},
};
use strum::VariantNames;
use tracing::level_filters::LevelFilter;

use crate::signals;

#[derive(Subcommand)]
pub enum Command {
    /// Start an experiment's workers and controller, here, over ssh or on Slurm, and run its cases
    Start(StartFlags),
    /// Show how a trial stands
    Status(TrialFlags),
    /// Print a trial's logs
    Logs(LogsFlags),
    /// Drain a trial's controller, then stop its workers
    Stop(TrialFlags),
    /// List experiments
    Find(FindFlags),
    #[command(hide = true)]
    TrialController { folder: PathBuf },
    #[command(hide = true)]
    TrialSecondary { folder: PathBuf },
    #[command(hide = true)]
    TrialWorker { folder: PathBuf, group: usize, index: u32 },
    #[command(hide = true)]
    TrialNode,
}

#[derive(Args)]
pub struct TrialFlags {
    /// The experiment's name, or the path of its file
    #[arg(value_name = "NAME")]
    experiment: String,
    /// The trial's name [default: your latest]
    #[arg(long, value_name = "NAME")]
    trial: Option<String>,
    /// The folder that was given to `start`
    #[arg(long, value_name = "DIR", default_value = "runs")]
    out: PathBuf,
}

impl TrialFlags {
    fn open(&self) -> Result<Trial, Failure> {
        Trial::find(&self.out.join(catalog::name_of(&self.experiment)), self.trial.as_deref())
    }
}

#[derive(Args)]
pub struct StartFlags {
    /// An experiment in experiments/ or built in (see `find`), or the path of its file
    #[arg(value_name = "NAME")]
    experiment: String,
    /// Where to run
    #[arg(long, default_value = "local", value_parser = modes())]
    mode: Mode,
    /// With ssh or slurm, a worker on each of these, such as gpu[01-32] or @file
    #[arg(long, value_name = "LIST")]
    nodes: Vec<String>,
    /// Make no secret, so that anyone who can reach the workers can use them
    #[arg(long)]
    no_secret: bool,
    /// This trial's name [default: user and time]
    #[arg(long, value_name = "NAME", value_parser = trial::folder_name)]
    trial: Option<String>,
    /// Keep the trial in DIR/EXPERIMENT/TRIAL; on Slurm, every node must see it
    #[arg(long, value_name = "DIR", default_value = "runs")]
    out: PathBuf,
    /// The Slurm partition of every worker, and of a controller that names none
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    /// The container image of every worker, on Slurm with Pyxis
    #[arg(long)]
    image: Option<String>,
    /// The number of workers, if the experiment has one group
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_WORKERS.into()))]
    count: Option<u32>,
    /// Leave out these cases, counted from 0
    #[arg(long, value_name = "I,J,...", value_delimiter = ',')]
    skip: Vec<usize>,
    /// Go on without a worker that fails; it still fails the verdict
    #[arg(long)]
    ignore_worker_errors: bool,
    /// After a failure, leave the workers up until `stop` or the time limit
    #[arg(long)]
    keep_on_failure: bool,
    /// off, error, warn, info or debug, for the launcher and every case [default: warn, or $RUST_LOG]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<LevelFilter>,
    /// Return once the trial is started
    #[arg(long)]
    detach: bool,
    /// Print what would be submitted, and start nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
pub struct LogsFlags {
    #[command(flatten)]
    trial: TrialFlags,
    /// Only this log: controller, controller/INDEX, GROUP or GROUP/INDEX [default: all]
    #[arg(long, value_name = "WHOSE")]
    only: Option<String>,
    /// Only the last N lines of each
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
    /// Go on printing until the trial ends
    #[arg(short, long)]
    follow: bool,
}

#[derive(Args)]
pub struct FindFlags {
    /// Matched anywhere in an experiment's name [default: all]
    regex: Option<Regex>,
    /// Print the one matching experiment's file, to copy and edit
    #[arg(long)]
    show: bool,
}

pub fn modes() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(Mode::VARIANTS).try_map(|name| name.parse::<Mode>())
}

pub fn run(command: Command, program: &dyn Program) -> Result<Status, Failure> {
    let stop = || signals::token(&[SIGTERM, SIGINT, SIGHUP]);
    match command {
        Command::Start(flags) => start(flags, program),
        Command::Status(flags) => trial::status(&flags.open()?),
        Command::Logs(LogsFlags { trial, only, tail, follow }) => {
            trial::logs(&trial.open()?, only.as_deref(), tail, follow)
        }
        Command::Stop(flags) => trial::stop(&flags.open()?),
        Command::Find(FindFlags { regex, show }) => catalog::find(regex, show, program),
        Command::TrialController { folder } => {
            let (trial, drain) =
                (Trial::open(folder)?, signals::token(&[SIGUSR1, SIGINT, SIGHUP])?);
            trial::run_controller(&trial, drain, signals::token(&[SIGTERM])?)
        }
        Command::TrialSecondary { folder } => trial::run_secondary(&Trial::open(folder)?, stop()?),
        Command::TrialNode => trial::run_node(stop()?),
        Command::TrialWorker { folder, group, index } => {
            trial::run_supervisor(&Trial::open(folder)?, group, index, stop()?)
        }
    }
}

fn start(flags: StartFlags, program: &dyn Program) -> Result<Status, Failure> {
    let request = Start {
        experiment: flags.experiment,
        mode: flags.mode,
        nodes: flags.nodes,
        no_secret: flags.no_secret,
        trial: flags.trial,
        out: flags.out,
        partition: flags.partition,
        image: flags.image,
        count: flags.count,
        skip: flags.skip,
        ignore_worker_errors: flags.ignore_worker_errors,
        keep_on_failure: flags.keep_on_failure,
        log_level: flags.log_level,
        detach: flags.detach,
        dry_run: flags.dry_run,
    };
    trial::start(request, program, || {
        let interrupts = Interrupts::default();
        let Interrupts { first, repeated } = interrupts.clone();
        signals::on_interrupts(
            [SIGINT, SIGTERM],
            move || first.cancel(),
            move || repeated.cancel(),
        )?;
        Ok(interrupts)
    })
}
