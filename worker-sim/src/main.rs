//! The simulated worker as a program of its own.

use std::process::ExitCode;

use clap::Parser;

/// A simulated Clockwork GPU worker, for testing controllers with no GPU
#[derive(Parser)]
#[command(name = "worker-sim", version)]
struct Command {
    #[command(flatten)]
    flags: worker_sim::cli::Flags,
}

fn main() -> ExitCode {
    worker_sim::cli::run(Command::parse().flags)
}
