//! What comes before a run of `stressctl`: reading its experiments, settings and worker lists, and
//! starting its workers, here, over ssh or on Slurm.
//!
//! **This crate is internal to `stressctl`.** Any release may change any of it.

#![allow(missing_docs)]

pub mod document;
mod experiment;
mod failure;
mod host_range;
pub mod retest;
pub mod settings;
pub mod signals;
pub mod small_file;
pub mod terminal;
mod text;
pub mod trial;
pub mod worker_list;

pub use failure::{Failure, Status};
pub use stress_trace as trace;

/// The program whose commands are an experiment's cases.
pub struct Program {
    pub command: clap::Command,
    /// Finds what a command would refuse, without running it.
    pub check: fn(&clap::ArgMatches) -> Result<(), Failure>,
}
