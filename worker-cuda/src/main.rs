//! A Clockwork worker for NVIDIA GPUs. `docs/worker-cuda.md` is its manual.
//!
//! `worker-core` follows the protocol, and [`device`] hands its jobs to each GPU's two lanes,
//! [`loads`] and [`infers`]. [`network`] lists the layers, [`weights`] packs them, and [`plan`]
//! turns them into [`kernels`].

mod card;
mod device;
mod driver;
mod gpu;
mod health;
mod infers;
mod kernels;
mod lane;
mod loads;
mod model;
mod network;
mod plan;
mod profile;
mod weights;

use std::{
    convert::Infallible,
    io::{self, Write},
    path::PathBuf,
    process::{self, ExitCode},
    thread,
};

use clap::{Parser, value_parser};
use clockwork_io::Clock;
use clockwork_proto::DEFAULT_PORT;
use worker_core::{ModelDir, Worker};

use crate::{device::CudaDevice, infers::BATCH_SIZES};

const STOPPED: u8 = 1;
const BAD_FLAGS: u8 = 2;
const COULD_NOT_START: u8 = 3;

/// A Clockwork worker that pages ResNets through every NVIDIA GPU that it can see
#[derive(Parser)]
#[command(name = "worker-cuda", version, after_help = "CUDA_VISIBLE_DEVICES chooses the GPUs.")]
struct Flags {
    /// Where to listen; port 0 picks a free one. The protocol has no authentication
    #[arg(long, value_name = "ADDRESS", default_value_t = format!("127.0.0.1:{DEFAULT_PORT}"))]
    listen: String,
    /// A folder of timm ResNet-18 and ResNet-50 safetensors files, which add to the built-in models
    #[arg(long, value_name = "DIR")]
    model_dir: Option<PathBuf>,
    /// 16 MiB pages in each GPU's cache [default: what the card's free memory holds]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cache_pages: Option<u32>,
    /// Check the weights on the device after each load and before each evict
    #[arg(long)]
    checksums: bool,
    /// The largest batch size to profile and offer: 1, 2, 4, 8 or 16
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = batch_size)]
    max_batch: u32,
    /// Exit when standard input closes, so that the worker cannot outlive what started it
    #[arg(long)]
    until_stdin_closes: bool,
}

fn batch_size(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|size| BATCH_SIZES.contains(size)).ok_or("it must be 1, 2, 4, 8 or 16")
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // A lane that lost its thread would leave actions unanswered; a closed connection is clearer.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        process::abort();
    }));

    let Err((code, message)) = serve(flags);
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn serve(flags: Flags) -> Result<Infallible, (u8, String)> {
    let Flags { listen, model_dir, cache_pages, checksums, max_batch, until_stdin_closes } = flags;
    let open = |path: PathBuf| {
        ModelDir::open(&path).map_err(|error| (BAD_FLAGS, format!("--model-dir {path:?}: {error}")))
    };
    let folder = model_dir.map(open).transpose()?;
    let listener = worker_core::bind(&listen).map_err(|error| {
        let is_misspelled = error.kind() == io::ErrorKind::InvalidInput;
        let code = if is_misspelled { BAD_FLAGS } else { COULD_NOT_START };
        (code, format!("cannot listen on {listen:?}: {error}"))
    })?;

    let clock = Clock::start();
    let gpus = gpu::start_all(gpu::Settings { cache_pages, max_batch, checksums }, clock)
        .map_err(|message| (COULD_NOT_START, message))?;
    let cannot_start = |error| (COULD_NOT_START, format!("cannot start: {error}"));
    let device = CudaDevice::new(gpus, folder, max_batch, clock).map_err(cannot_start)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    let runtime = runtime.map_err(cannot_start)?;

    // Nobody reading it is no reason to stop serving.
    let _ = writeln!(io::stdout(), "listening on {}", listener.local_addr().map_err(cannot_start)?);
    if until_stdin_closes {
        let watch = || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(0);
        };
        thread::Builder::new().spawn(watch).map_err(cannot_start)?;
    }
    let serving = worker_core::serve(listener, Worker::new(device), clock);
    runtime.block_on(serving).map_err(|error| (STOPPED, format!("the worker stopped: {error}")))
}
