//! Starts every GPU that the driver shows, or says in one message why not.

use std::{sync::Arc, thread};

use clockwork_io::Clock;
use worker_core::PAGE_BYTES;

use crate::{
    card::{Card, PROFILING_PAGES},
    driver::{self, Context, Driver},
    health::Health,
    infers::{self, Infers},
    kernels::{Kernels, OLDEST_CUDA},
    lane::Queue,
    loads::{self, Loads},
};

/// Left free for the driver, which allocates when a graph first runs.
const HEADROOM_BYTES: u64 = 512 << 20;
/// One ResNet-50.
const LEAST_DEFAULT_PAGES: u32 = 7;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub cache_pages: Option<u32>,
    pub max_batch: u32,
    pub checksums: bool,
}

/// A GPU that is ready for work.
pub struct Gpu {
    pub card: Arc<Card>,
    pub loads: Queue<Loads>,
    pub infers: Queue<Infers>,
    pub has_checksums: bool,
}

/// A GPU that has everything but its arena, which takes the memory that is left.
struct Prepared {
    id: u32,
    context: Context,
    loads: (Loads, Vec<loads::Slot>),
    infers: (Infers, Vec<infers::Slot>),
    free_bytes: u64,
    total_bytes: u64,
}

/// One GPU that cannot start stops them all, so that a run never passes without it.
pub fn start_all(settings: Settings, clock: Clock) -> Result<Vec<Gpu>, String> {
    let (driver, count) = start_driver()?;
    // Compiling the kernels takes a while on each.
    let prepared = thread::scope(|scope| {
        let prepare = |id| scope.spawn(move || Prepared::new(driver, id, settings));
        let threads: Vec<_> = (0..count).map(prepare).collect();
        let results = threads.into_iter().zip(0..).map(|(thread, id)| {
            thread.join().expect("a panic ends the process").map_err(|error| refusal(id, &error))
        });
        results.collect::<Result<Vec<_>, _>>()
    })?;

    let room = prepared.iter().map(|gpu| gpu.room(settings)).collect::<Result<Vec<_>, _>>()?;
    let sizes: Vec<_> = prepared.iter().map(|gpu| gpu.total_bytes).zip(room).collect();
    let start = |gpu: Prepared| {
        // Clockwork's scheduler needs the same count on every GPU, so like cards take the least.
        let alike = sizes.iter().filter(|(total_bytes, _)| *total_bytes == gpu.total_bytes);
        let pages = alike.map(|&(_, pages)| pages).min().unwrap_or(0);
        gpu.start(pages, settings, clock)
    };
    prepared.into_iter().map(start).collect()
}

fn start_driver() -> Result<(Driver, u32), String> {
    let driver = Driver::find().ok_or(
        "no NVIDIA driver: libcuda.so.1 cannot be loaded. Install the driver or pass it into the \
         container; worker-sim needs no GPU",
    )?;
    let unusable = |error| format!("the NVIDIA driver does not work: {error}");
    let version = driver.version().map_err(unusable)?;
    if version < OLDEST_CUDA {
        let [found, needed] =
            [version, OLDEST_CUDA].map(|(major, minor)| format!("{major}.{minor}"));
        return Err(format!(
            "the NVIDIA driver is for CUDA {found}, and {needed} or later is needed"
        ));
    }
    match driver.start() {
        Ok(count @ 1..) => Ok((driver, count)),
        Err(error) if !error.is_no_device() => Err(unusable(error)),
        _ => Err(match std::env::var_os("CUDA_VISIBLE_DEVICES") {
            Some(list) => {
                format!("no GPU: the driver sees none with CUDA_VISIBLE_DEVICES={list:?}")
            }
            None => "no GPU: the NVIDIA driver sees none".into(),
        }),
    }
}

fn refusal(id: u32, error: &driver::Error) -> String {
    if error.is_out_of_memory() {
        format!("GPU {id} has too little free memory: {error}. Is another program using it?")
    } else {
        format!("GPU {id} cannot start: {error}. CUDA_VISIBLE_DEVICES can leave it out")
    }
}

impl Prepared {
    fn new(driver: Driver, id: u32, settings: Settings) -> driver::Result<Self> {
        let context = driver.open(id)?;
        let kernels = Kernels::compile(context)?;
        let loads = Loads::new(context, kernels, settings.checksums)?;
        let infers = Infers::new(context, kernels, settings.max_batch)?;
        let (free_bytes, total_bytes) = context.memory()?;
        Ok(Self { id, context, loads, infers, free_bytes, total_bytes })
    }

    /// The cache pages that this GPU would have by itself.
    fn room(&self, settings: Settings) -> Result<u32, String> {
        let pages = self.free_bytes.saturating_sub(HEADROOM_BYTES) / PAGE_BYTES;
        let room = (pages as u32).saturating_sub(PROFILING_PAGES);
        let need = match settings.cache_pages {
            Some(asked) if asked <= room => return Ok(asked),
            None if room >= LEAST_DEFAULT_PAGES => return Ok(room),
            Some(asked) => format!("--cache-pages asks for {asked}"),
            None => format!("one ResNet-50 takes {LEAST_DEFAULT_PAGES}"),
        };
        Err(format!(
            "GPU {} has too little free memory: {} MiB of {} leave room for {room} pages, and {need}",
            self.id,
            self.free_bytes >> 20,
            self.total_bytes >> 20,
        ))
    }

    fn start(self, cache_pages: u32, settings: Settings, clock: Clock) -> Result<Gpu, String> {
        let Self { id, context, loads, infers, .. } = self;
        let no_thread = |error| format!("cannot start a thread for GPU {id}: {error}");
        let health = Health::watch(id, context).map_err(no_thread)?;
        let card = context.enter().and_then(|()| Card::new(id, context, health, cache_pages));
        let card = Arc::new(card.map_err(|error| refusal(id, &error))?);
        tracing::info!(
            "GPU {id}: {}, {cache_pages} pages ({} MiB)",
            context.name().unwrap_or_default(),
            (u64::from(cache_pages) * PAGE_BYTES) >> 20,
        );
        Ok(Gpu {
            loads: Queue::spawn("load", &card, loads.0, loads.1, clock).map_err(no_thread)?,
            infers: Queue::spawn("infer", &card, infers.0, infers.1, clock).map_err(no_thread)?,
            has_checksums: settings.checksums,
            card,
        })
    }
}
