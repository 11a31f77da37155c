//! `stressctl merge`, from flags to exit status.

use std::path::PathBuf;

use clap::Args;
use stress_launch::{Failure, Status};
use stress_report::{Error, WriteErrors};

use crate::{console, flags::unusable_output, run, terminal};

#[derive(Args)]
pub struct MergeFlags {
    /// Folders that --out wrote, of runs or checks with like settings and no worker in common
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Store the merged run in this folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Replace an earlier run's results
    #[arg(long)]
    overwrite: bool,
}

pub fn run(MergeFlags { folders, out, overwrite }: MergeFlags) -> Result<Status, Failure> {
    let run = stress_report::merge(&folders, &out, overwrite).map_err(|error| match error {
        Error::Write { .. } | Error::AlreadyThere { .. } => unusable_output("--out", error),
        _ => Failure::bad_input(error),
    })?;
    let summary = run.summary().ok_or_else(|| Failure::failed("the merge has no summary"))?;
    let text = match run.is_check() {
        true => console::closing(summary.health_report(), summary),
        false => console::closing(summary, summary),
    };
    terminal::print(text.trim_end());
    run::status(summary.verdict, WriteErrors::default())
}
