//! The command line that `worker-sim` and `stressctl worker-sim` share. Not a stable API.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clockwork_io::Secret;
use clockwork_proto::DEFAULT_PORT;

use crate::{
    Fault, Simulator,
    simulator::{DEFAULT_CACHE_PAGES, MAX_THREADS},
};

const BAD_FLAGS: u8 = 2;
const COULD_NOT_START: u8 = 3;

/// The simulated worker's flags.
#[derive(Debug, clap::Args)]
#[command(after_long_help = crate::fault::help())]
pub struct Flags {
    /// Where to listen; port 0 picks a free one. Without --secret-file, anyone who can reach it can use it
    #[arg(long, value_name = "ADDRESS", default_value_t = format!("127.0.0.1:{DEFAULT_PORT}"))]
    listen: String,
    /// Serve only controllers that hold the secret in this file; - is a line of standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Listen on this port of 127.0.0.1
    #[arg(short, long, conflicts_with = "listen")]
    port: Option<u16>,
    /// GPUs in each worker
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    gpus: u32,
    /// Host this many workers, on consecutive ports (or free ones, with port 0)
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: u32,
    /// Threads to share the workers among; auto is one for each core, and only those with work start
    #[arg(long, value_name = "N|auto", default_value = "auto", value_parser = threads)]
    threads: u32,
    /// 16 MiB pages in each GPU's cache
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CACHE_PAGES)]
    cache_pages: u32,
    /// A folder of PATH.measurements files, which add to the built-in models
    #[arg(long, value_name = "DIR")]
    model_dir: Option<PathBuf>,
    /// Plant a fault, such as slow:gpu=1,by=30%,from=5s (see --help); may be repeated
    #[arg(long = "fault", value_name = "SPEC")]
    faults: Vec<Fault>,
    /// Seeds the faults' randomness
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Exit when standard input closes, so that the worker cannot outlive what started it
    #[arg(long)]
    until_stdin_closes: bool,
}

fn threads(text: &str) -> Result<u32, String> {
    if text == "auto" {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        return Ok(cores.min(MAX_THREADS as usize) as u32);
    }
    text.parse().map_err(|_| format!("give a number from 1 to {MAX_THREADS}, or auto"))
}

/// Serves until the process is ended.
pub fn run(flags: Flags) -> ExitCode {
    // A program that embeds this may have set up logging already.
    let _ = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .try_init();
    let fail = |code, message: String| {
        let _ = writeln!(io::stderr(), "error: {message}");
        ExitCode::from(code)
    };

    let mut builder = Simulator::builder()
        .gpus(flags.gpus)
        .workers(flags.workers)
        .threads(flags.threads)
        .cache_pages(flags.cache_pages)
        .seed(flags.seed);
    if let Some(folder) = flags.model_dir {
        builder = builder.model_dir(folder);
    }
    let simulator =
        match flags.faults.into_iter().fold(builder, |builder, fault| builder.fault(fault)).build()
        {
            Ok(simulator) => simulator,
            Err(error) => return fail(BAD_FLAGS, error.to_string()),
        };
    let secret = match flags.secret_file.as_deref().map(Secret::read).transpose() {
        Ok(secret) => secret,
        Err(error) => return fail(BAD_FLAGS, format!("--secret-file: {error}")),
    };
    let address = flags.port.map_or(flags.listen, |port| format!("127.0.0.1:{port}"));
    let server = match simulator.listen_with(&address, secret) {
        Ok(server) => server,
        Err(error) => {
            let code = if error.kind() == io::ErrorKind::InvalidInput {
                BAD_FLAGS
            } else {
                COULD_NOT_START
            };
            return fail(code, format!("cannot listen on {address:?}: {error}"));
        }
    };

    let lines: String =
        server.addresses().iter().map(|address| format!("listening on {address}\n")).collect();
    // Nobody reading them is no reason to stop serving.
    let _ = io::stdout().write_all(lines.as_bytes());
    if flags.until_stdin_closes {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        return ExitCode::SUCCESS;
    }
    fail(1, format!("the worker stopped: {}", server.wait()))
}
