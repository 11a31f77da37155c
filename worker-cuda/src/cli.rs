//! The command line that `worker-cuda` and `stressctl worker-cuda` share. Not a stable API.

use std::{
    convert::Infallible,
    io::{self, Write},
    path::PathBuf,
    process::{self, ExitCode},
    thread,
    time::Duration,
};

use clap::value_parser;
use clockwork_io::{Clock, Secret};
use clockwork_proto::DEFAULT_PORT;
use worker_core::{Device, ModelDir, Worker};

use crate::{
    child, discovery,
    gpu::Settings,
    messages::{RANKS_VARIABLE, ROLE_VARIABLE},
    ranks,
    resnet::BATCH_SIZES,
    supervisor::{self, PassiveDevice, Supervised},
};

const STOPPED: u8 = 1;
const BAD_FLAGS: u8 = 2;
const COULD_NOT_START: u8 = 3;

/// The real worker's flags.
#[derive(Debug, clap::Args)]
#[command(after_help = "CUDA_VISIBLE_DEVICES chooses the GPUs.")]
pub struct Flags {
    /// Where to listen; port 0 picks a free one. Without --secret-file, anyone who can reach it can use it
    #[arg(long, value_name = "ADDRESS", default_value_t = format!("127.0.0.1:{DEFAULT_PORT}"))]
    listen: String,
    /// Serve only controllers that hold the secret in this file; - is a line of standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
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
    /// Serve every card's facts and nothing else, without touching CUDA
    #[arg(long, conflicts_with_all = ["cache_pages", "checksums"])]
    passive: bool,
    /// Do no work on the cards that another program is using, and only serve their facts
    #[arg(long)]
    leave_busy: bool,
    /// Work only the problems of this seed, which a finding gives [default: new ones in each action]
    #[arg(long, value_name = "SEED")]
    problem_seed: Option<u32>,
    /// NCCL's library, its folder or a Python environment; or none [default: look in Python
    /// environments and the system]
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,
    /// Give a card up once a lane has finished nothing for this long
    #[arg(long, hide = true, value_name = "SECONDS", default_value_t = 30)]
    hang_limit: u32,
    /// Flip a bit in the second Infer of each test, to show that its check can fail
    #[arg(long, hide = true)]
    plant_wrong_bit: bool,
}

fn batch_size(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|size| BATCH_SIZES.contains(size)).ok_or("it must be 1, 2, 4, 8 or 16")
}

/// An exit status, and the one message that goes with it.
type Exit = (u8, String);

/// Serves until the process is ended.
///
/// Each GPU's process is this program run again with the same arguments, which must lead here.
pub fn run(flags: Flags) -> ExitCode {
    // A program that embeds this may have set up logging already.
    let _ = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .try_init();
    // A lane that lost its thread would leave actions unanswered; a closed connection is clearer.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        process::abort();
    }));

    let Err((code, message)) = start(flags);
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn start(flags: Flags) -> Result<Infallible, Exit> {
    let Flags { listen, cache_pages, checksums, max_batch, plant_wrong_bit, problem_seed, .. } =
        flags;
    let open = |path: PathBuf| {
        ModelDir::open(&path).map_err(|error| (BAD_FLAGS, format!("--model-dir {path:?}: {error}")))
    };
    let folder = flags.model_dir.map(open).transpose()?;
    if std::env::var_os(RANKS_VARIABLE).is_some() {
        return ranks::serve()
            .map_err(|error| (STOPPED, format!("an all-reduce lost its worker: {error}")));
    }
    if std::env::var_os(ROLE_VARIABLE).is_some() {
        let settings =
            Settings { cache_pages, max_batch, checksums, plant_wrong_bit, problem_seed };
        return child::serve(settings, folder).map_err(|error| {
            (STOPPED, format!("{ROLE_VARIABLE} is set, but no worker is heard: {error}"))
        });
    }
    let secret = flags.secret_file.as_deref().map(Secret::read).transpose();
    let secret = secret.map_err(|error| (BAD_FLAGS, format!("--secret-file: {error}")))?;
    let listener = worker_core::bind(&listen).map_err(|error| {
        let is_misspelled = error.kind() == io::ErrorKind::InvalidInput;
        let code = if is_misspelled { BAD_FLAGS } else { COULD_NOT_START };
        (code, format!("cannot listen on {listen:?}: {error}"))
    })?;

    let (clock, refused) = (Clock::start(), |message| (COULD_NOT_START, message));
    let watches_stdin = flags.until_stdin_closes;
    if flags.passive {
        let device = PassiveDevice::start(discovery::for_reading().map_err(refused)?);
        return serve(listener, secret, device, clock, watches_stdin.then_some(|| ()));
    }
    let nccl = discovery::find_nccl(flags.nccl.as_deref());
    let nccl = nccl.map_err(|error| (BAD_FLAGS, format!("--nccl: {error}")))?;
    let cards = discovery::for_work()
        .and_then(|all| supervisor::start_all(all, clock, flags.leave_busy, nccl.is_ok()))
        .map_err(refused)?;
    let hang_limit = Duration::from_secs(flags.hang_limit.into());
    let device = Supervised::new(cards, nccl, hang_limit, clock).map_err(cannot_start)?;
    let stop = device.stopper();
    serve(listener, secret, device, clock, watches_stdin.then_some(stop))
}

fn cannot_start(error: io::Error) -> Exit {
    (COULD_NOT_START, format!("cannot start: {error}"))
}

fn serve(
    listener: std::net::TcpListener,
    secret: Option<Secret>,
    device: impl Device,
    clock: Clock,
    when_stdin_closes: Option<impl FnOnce() + Send + 'static>,
) -> Result<Infallible, Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    let runtime = runtime.map_err(cannot_start)?;

    // Nobody reading it is no reason to stop serving.
    let _ = writeln!(io::stdout(), "listening on {}", listener.local_addr().map_err(cannot_start)?);
    if let Some(stop) = when_stdin_closes {
        let watch = || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            stop();
            process::exit(0);
        };
        thread::Builder::new().spawn(watch).map_err(cannot_start)?;
    }
    let serving = worker_core::serve(listener, secret, Worker::new(device), clock);
    runtime.block_on(serving).map_err(|error| (STOPPED, format!("the worker stopped: {error}")))
}
