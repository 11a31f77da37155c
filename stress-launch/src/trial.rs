//! A trial: one go at an experiment. `docs/experiments.md` is its manual.
//!
//! `start` writes the trial's directory (`store`) and starts a `controller` process, which runs the
//! cases and ends the trial whether or not the launcher is still there. Each worker runs under a
//! `keeper`, which publishes its address and its end. They share only that directory.
//! With several controllers, the first also has each case's `shares` run, and merges them.
//!
//! A check of named nodes needs no directory: `fleet` holds its workers from the launcher itself.

mod assignment;
mod controller;
mod deputy;
pub mod fleet;
mod inspect;
mod keeper;
mod launcher;
mod local;
mod logs;
mod network;
mod order;
mod placement;
mod process;
mod remains;
mod remote;
mod roster;
mod secret;
mod shares;
mod slurm;
mod start;
mod stop;
mod store;
mod worker_command;

use std::path::PathBuf;

use clap::{Args, Subcommand};

pub(crate) use self::remains::Remains;
pub use self::store::Mode;
use self::store::Trial;
use crate::{Failure, Program, Status, experiment::catalog};

#[derive(Subcommand)]
pub enum Command {
    /// Start an experiment's workers and controller, here, over ssh or on Slurm, and run its cases
    Start(start::StartFlags),
    /// Show how a trial stands
    Status(TrialFlags),
    /// Print a trial's logs
    Logs(logs::LogsFlags),
    /// Drain a trial's controller, then stop its workers
    Stop(TrialFlags),
    /// List experiments
    Find(catalog::FindFlags),
    #[command(hide = true)]
    TrialController { folder: PathBuf },
    #[command(hide = true)]
    TrialDeputy { folder: PathBuf },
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

pub fn run(command: Command, program: &Program) -> Result<Status, Failure> {
    match command {
        Command::Start(flags) => start::start(flags, program),
        Command::Status(flags) => inspect::status(&flags.open()?),
        Command::Logs(flags) => logs::logs(&flags),
        Command::Stop(flags) => stop::stop(&flags.open()?),
        Command::Find(flags) => catalog::find(flags, program),
        Command::TrialController { folder } => controller::run(&Trial::open(folder)?),
        Command::TrialDeputy { folder } => deputy::run(&Trial::open(folder)?),
        Command::TrialNode => remote::node::run(),
        Command::TrialWorker { folder, group, index } => {
            keeper::run(&Trial::open(folder)?, group, index)
        }
    }
}
