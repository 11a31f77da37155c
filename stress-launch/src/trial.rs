//! A trial: one go at an experiment. `docs/experiments.md` is its manual.
//!
//! `start` writes the trial's directory (`store`) and starts a `controller` process, which runs the
//! cases and ends the trial whether or not the launcher is still there. Each worker runs under a
//! `supervisor`, which publishes its address and its end. They share only that directory.
//! With several controllers, the first also has each case's `shares` run, and merges them.
//!
//! A check of named nodes needs no directory: `fleet` holds its workers from the launcher itself.

mod assignment;
mod controller;
pub mod fleet;
mod inspect;
mod launcher;
mod local;
mod logs;
mod network;
mod order;
mod placement;
mod process;
mod remote;
mod roster;
mod secondary;
mod secret;
mod shares;
mod slurm;
mod start;
mod stop;
mod store;
mod stored;
mod supervisor;
mod worker_command;

pub(crate) use self::stored::StoredTrial;
pub use self::{
    controller::run as run_controller,
    inspect::status,
    launcher::Interrupts,
    logs::logs,
    process::host_name,
    remote::node::run as run_node,
    secondary::run as run_secondary,
    start::{Start, folder_name, start},
    stop::stop,
    store::{Mode, Trial},
    supervisor::run as run_supervisor,
};
