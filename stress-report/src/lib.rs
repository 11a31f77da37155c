//! Stores, reads back, renders, compares and merges the runs of a [`stress_controller`] controller, in the
//! files that `stressctl` uses, and [searches](Search) for the highest rate that meets an SLO.
//!
#![doc = concat!("```\n", include_str!("../examples/stored_runs.rs"), "```")]

pub mod action_log;
mod bad_list;
pub mod cards;
pub mod chart;
mod compare;
mod curve;
mod error;
pub mod files;
mod folder;
mod gpus_csv;
mod history;
pub mod hosts;
pub mod json;
pub mod junit;
mod merge;
mod report;
pub mod request_log;
mod search;
mod stored;
mod writer;

pub use compare::Comparison;
pub use curve::Curve;
pub use error::{Error, WriteErrors};
pub use history::History;
pub use merge::merge;
pub use report::rewrite_report;
pub use search::{Probe, Search, SearchSettings};
pub use stored::StoredRun;
pub use writer::RunWriter;
