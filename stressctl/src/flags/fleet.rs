//! The flags that name the workers, and say how long to wait for them.

use std::path::PathBuf;

use clap::Args;
use clockwork_io::Secret;
use serde::Serialize;
use stress_controller::{Builder, Controller, Endpoint, Threads};
use stress_launch::{Failure, retest::Retest, worker_list};

use super::values::{Span, Spelled};

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Workers")]
#[serde(rename_all = "kebab-case")]
pub struct FleetFlags {
    #[arg(
        long,
        value_name = "A,B,...",
        help = "host:port, [::1]:port, host (port 12345), gpu[01-32]:port, dns:NAME:PORT, http://host:port or grpc://host:port for an inference server, or @file with a list, a hostfile or a sheet [default: an embedded simulated worker]"
    )]
    pub workers: Vec<String>,
    /// Test again the workers that did not pass in this stored run, under its settings and among its fleet
    #[arg(long, value_name = "DIR", conflicts_with = "workers")]
    #[serde(skip)]
    pub retest: Option<PathBuf>,
    /// Speak only to workers that hold the secret in this file, and over TLS
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_file: Option<SecretFile>,
    /// Where a worker that a trial has named after its node listens
    #[arg(long, hide = true, value_name = "WORKER=ADDRESS", value_parser = route)]
    #[serde(skip)]
    route: Vec<(Endpoint, Endpoint)>,
    /// Why a worker that is named after its node has no address
    #[arg(long, hide = true, value_name = "WORKER=REASON", value_parser = absence)]
    #[serde(skip)]
    absent: Vec<(Endpoint, String)>,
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
    /// Share the workers among this many threads; auto takes one for every 16 workers or 4 servers, up to the cores [default: auto]
    #[arg(long, value_name = "N|auto")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<Spelled<Threads>>,
}

/// Only its path is stored with results.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct SecretFile {
    path: String,
    /// A failure waits for [`FleetFlags::resolve_workers`], so that `--help` needs no file.
    #[serde(skip)]
    secret: Result<Secret, String>,
}

impl From<String> for SecretFile {
    fn from(path: String) -> Self {
        // Flags are parsed more than once, and handed on to other processes.
        let is_stream = path == "-" || std::fs::metadata(&path).is_ok_and(|file| !file.is_file());
        let secret = match is_stream {
            true => Err("a controller needs its secret in an ordinary file".into()),
            false => Secret::read(path.as_ref()).map_err(|error| error.to_string()),
        };
        Self { path, secret }
    }
}

fn route(text: &str) -> Result<(Endpoint, Endpoint), String> {
    let (worker, address) = text.split_once('=').ok_or("expected WORKER=ADDRESS")?;
    let parse = |text: &str| text.parse::<Endpoint>().map_err(|error| error.to_string());
    Ok((parse(worker)?, parse(address)?))
}

fn absence(text: &str) -> Result<(Endpoint, String), String> {
    let (worker, reason) = text.split_once('=').ok_or("expected WORKER=REASON")?;
    Ok((worker.parse::<Endpoint>().map_err(|error| error.to_string())?, reason.into()))
}

impl FleetFlags {
    /// Reads the run that `--retest` names, once. Only a check can go on with no workers.
    pub fn take_retest(&mut self, is_check: bool) -> Result<Option<Retest>, Failure> {
        let Some(folder) = self.retest.take() else { return Ok(None) };
        let retest = Retest::read(&folder, is_check).map_err(|error| error.about("--retest"))?;
        if retest.workers.is_empty() && !(is_check && retest.settings.contains_key("level")) {
            return Err(Failure::bad_input(
                "--retest: that run had no --workers. `stressctl check --retest` tests this machine's own cards again",
            ));
        }
        self.workers.clone_from(&retest.workers);
        Ok(Some(retest))
    }

    /// Reads any `@file`, and leaves the addresses themselves in `workers`.
    pub fn resolve_workers(&mut self) -> Result<Vec<Endpoint>, Failure> {
        self.take_retest(false)?;
        if let Some(SecretFile { path, secret: Err(problem) }) = &self.secret_file {
            return Err(Failure::bad_input(format!("--secret-file: {path:?}: {problem}")));
        }
        if self.workers.is_empty() && self.secret_file.is_some() {
            return Err(Failure::bad_input(
                "--secret-file: it needs --workers that hold the secret",
            ));
        }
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
            .threads(self.threads.as_ref().map_or(Threads::Auto, |threads| threads.0))
            .ignore_worker_errors(self.ignore_worker_errors);
        let secret = self.secret_file.iter().filter_map(|file| file.secret.clone().ok());
        let builder = secret.fold(builder, Builder::shared_secret);
        let routes = self.route.iter().cloned();
        let builder = routes.fold(builder, |it, (worker, address)| it.route(worker, Ok(address)));
        let absent = self.absent.iter().cloned();
        let builder = absent.fold(builder, |it, (worker, reason)| it.route(worker, Err(reason)));
        self.gpus.into_iter().fold(builder, Builder::gpus_per_worker)
    }

    /// The flags that another process needs to reach the same workers.
    pub fn access(&self) -> impl Iterator<Item = String> {
        let routes = self.route.iter().map(|(worker, to)| format!("--route={worker}={to}"));
        routes.chain(self.secret_file.iter().map(|file| format!("--secret-file={}", file.path)))
    }
}
