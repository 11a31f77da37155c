//! The workers of a sweep: those given, or simulated ones in a process of their own.

use std::{
    io::{self, BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use stress_controller::{Builder, Endpoint};
use stress_launch::Failure;

use super::CommonFlags;
use crate::flags::FleetFlags;

/// Far more than one controller can keep busy.
const MOST_THREADS: usize = 64;

/// Empty if the workers are to be simulated.
pub struct Pool(Vec<Endpoint>);

/// Workers for one point. Simulated ones end when this is dropped.
pub struct Workers {
    pub addresses: Vec<Endpoint>,
    simulator: Option<Child>,
}

impl Pool {
    /// Also gives the counts to measure: those asked for, or as many of `usual` as there are workers for.
    pub fn new(flags: &mut CommonFlags, usual: &[u32]) -> Result<(Self, Vec<u32>), Failure> {
        if flags.fleet.ignore_worker_errors {
            return Err(Failure::bad_input(
                "--ignore-worker-errors: a sweep needs every worker, or its counts would be wrong",
            ));
        }
        if flags.fleet.threads.is_some() {
            return Err(Failure::bad_input("--threads: a sweep measures a single thread"));
        }
        let pool = Self(flags.fleet.resolve_workers()?);
        let mut counts = flags.counts.clone();
        if counts.is_empty() {
            counts.extend(usual.iter().map(|&count| pool.at_most(count)));
        } else if let Some(count) = counts.iter().find(|&&count| pool.at_most(count) < count) {
            let problem =
                format!("--counts asks for {count} workers, and --workers lists {}", pool.0.len());
            return Err(Failure::bad_input(problem));
        }
        counts.sort_unstable();
        counts.dedup();
        Ok((pool, counts))
    }

    pub fn at_most(&self, count: u32) -> u32 {
        if self.0.is_empty() { count } else { count.min(self.0.len() as u32) }
    }

    /// The first `count` of those given, or that many new simulated ones with `gpus` each.
    pub fn take(&self, count: u32, gpus: u32) -> Result<Workers, Failure> {
        if !self.0.is_empty() {
            return Ok(Workers { addresses: self.0[..count as usize].to_vec(), simulator: None });
        }
        let cannot = |cause| {
            Failure::could_not_start(cause).about(format!("cannot start {count} simulated workers"))
        };
        let mut command = Command::new(std::env::current_exe().map_err(cannot)?);
        command.args(["worker-sim", "--listen", "127.0.0.1:0", "--until-stdin-closes"]);
        command.args(["--workers", &count.to_string(), "--gpus", &gpus.to_string()]);
        // One core is left to the controller, which is what a sweep measures.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        command.args([
            "--threads",
            &(cores - 1).clamp(1, count as usize).min(MOST_THREADS).to_string(),
        ]);
        // Out of Ctrl-C's reach, so that they are still there to be drained.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().map_err(cannot)?;
        let lines =
            child.stdout.take().into_iter().flat_map(|stdout| BufReader::new(stdout).lines());
        let addresses =
            lines.map_while(|line| line.ok()?.strip_prefix("listening on ")?.parse().ok());
        let workers =
            Workers { addresses: addresses.take(count as usize).collect(), simulator: Some(child) };
        if workers.addresses.len() < count as usize {
            return Err(cannot(io::Error::other("their process ended")));
        }
        Ok(workers)
    }
}

impl Workers {
    /// A run of one copy of `model` on them.
    pub fn builder(&self, fleet: &FleetFlags, model: &str) -> Builder {
        fleet.builder().workers(self.addresses.clone()).model(model, 1)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Some(simulator) = &mut self.simulator {
            let _ = simulator.kill();
            let _ = simulator.wait();
        }
    }
}
