//! The real worker as a program of its own.

use std::process::ExitCode;

use clap::Parser;

/// A Clockwork worker that runs ResNets and burn-in tests on every NVIDIA GPU that it can see
#[derive(Parser)]
#[command(name = "worker-cuda", version)]
struct Command {
    #[command(flatten)]
    flags: worker_cuda::cli::Flags,
}

fn main() -> ExitCode {
    worker_cuda::cli::run(Command::parse().flags)
}
