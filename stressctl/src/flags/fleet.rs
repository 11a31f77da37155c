//! The flags that name the workers, and say how long to wait for them.

use clap::Args;
use serde::Serialize;
use stress_controller::{Builder, Controller, Endpoint};
use stress_launch::{Failure, worker_list};

use super::values::Span;

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Workers")]
#[serde(rename_all = "kebab-case")]
pub struct FleetFlags {
    #[arg(
        long,
        value_name = "A,B,...",
        value_delimiter = ',',
        help = "host:port, [::1]:port, host (port 12345), http://host:port or grpc://host:port for an inference server, or @file with one a line [default: an embedded simulated worker]"
    )]
    pub workers: Vec<String>,
    /// Use only the first N GPUs of each worker
    #[arg(long, value_name = "N")]
    pub gpus: Option<u32>,
    /// How long to wait for a result
    #[arg(long, value_name = "T", default_value = "10s")]
    pub timeout: Span,
    /// How long to wait for a model to be registered, or for a server to load or unload one
    #[arg(long, value_name = "T", default_value = "10m")]
    pub load_timeout: Span,
    /// How long to keep trying a worker
    #[arg(long, value_name = "T", default_value = "10s")]
    pub connect_timeout: Span,
    /// Start without the workers that are out of reach; they are still findings
    #[arg(long)]
    pub ignore_worker_errors: bool,
}

impl FleetFlags {
    /// Reads any `@file`, and leaves the addresses themselves in `workers`.
    pub fn resolve_workers(&mut self) -> Result<Vec<Endpoint>, Failure> {
        let workers =
            worker_list::resolve(&self.workers).map_err(|error| error.about("--workers"))?;
        self.workers = workers.iter().map(Endpoint::to_string).collect();
        Ok(workers)
    }

    /// A controller with all of these but the workers.
    pub fn builder(&self) -> Builder {
        let builder = Controller::builder()
            .timeout(self.timeout.0)
            .load_timeout(self.load_timeout.0)
            .connect_timeout(self.connect_timeout.0)
            .ignore_worker_errors(self.ignore_worker_errors);
        self.gpus.into_iter().fold(builder, Builder::gpus_per_worker)
    }
}
