//! What comes before a run of `stressctl`: reading its experiments, settings and worker lists, and
//! starting its workers, here, over ssh or on Slurm.
//!
//! **This crate is internal to `stressctl`.** Any release may change any of it.

#![allow(missing_docs)]

pub mod document;
pub mod experiment;
mod failure;
mod host_range;
pub mod messages;
pub mod retest;
pub mod text;
pub mod trial;
pub mod worker_list;

use document::Table;
pub use failure::{Failure, Status};

/// The program whose commands are an experiment's cases.
pub trait Program {
    /// The subcommands that can be a case, such as `run` or `sweep cpu`.
    fn case_kinds(&self) -> Vec<String>;

    /// A case's table as `--key=value` words, but for `own_keys`.
    fn flags(&self, kind: &str, table: &Table, own_keys: &[&str]) -> Result<Vec<String>, Failure>;

    /// Finds what it would refuse of these arguments, without running them. The error has the key.
    fn check(&self, arguments: &[&str]) -> Result<(), (String, Failure)>;
}
