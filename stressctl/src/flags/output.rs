//! The flags that say where results go.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use stress_launch::Failure;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// How to print live statistics
    #[arg(long, value_name = "F", default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Store the results in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write a tab-separated line for every action
    #[arg(long, value_name = "FILE")]
    pub log_actions: Option<PathBuf>,
    /// Replace an earlier run's results
    #[arg(long)]
    pub overwrite: bool,
    /// off, error, warn, info or debug [default: warn, or $RUST_LOG]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<tracing::level_filters::LevelFilter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Clockwork,
    Jsonl,
}

/// Why the place that `flag` names cannot take results.
pub fn unusable_output(flag: &str, error: stress_report::Error) -> Failure {
    let is_taken = matches!(error, stress_report::Error::AlreadyThere { .. });
    let hint = if is_taken { "; choose another place, or pass --overwrite" } else { "" };
    Failure::bad_input(format!("{flag}: {error}{hint}"))
}
