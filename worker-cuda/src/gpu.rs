//! Gets one GPU ready for work, in its own process.

use std::os::unix::net::UnixStream;

use worker_core::PAGE_BYTES;

use crate::{
    card::{Card, PROFILING_PAGES},
    driver::{self, Attributes, Context, Device, Driver, Stream},
    kernels::Kernels,
    lane::Lane,
    loads::Loads,
    messages::{Assignment, INFER_DEPTH, Inferred, Interval, MOVE_DEPTH, Refusal, Room},
    pages::Pages,
    resnet::Runner,
};

/// Left free for the driver, which allocates when a graph first runs, and for the tests' buffers.
const HEADROOM_BYTES: u64 = 512 << 20;
/// Where the memory is the host's, a quarter of it is left free, and at least this much.
const LEAST_FOR_HOST_BYTES: u64 = 4 << 30;
/// The default cache leaves a fifth of the card to NCCL's process, up to this much.
const MOST_FOR_NCCL_BYTES: u64 = 4 << 30;
/// One ResNet-50.
const LEAST_DEFAULT_PAGES: u32 = 7;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub cache_pages: Option<u32>,
    pub max_batch: u32,
    pub checksums: bool,
    pub plant_wrong_bit: bool,
    pub problem_seed: Option<u32>,
}

/// A GPU that is ready for work.
pub struct Gpu {
    pub card: Card,
    pub settings: Settings,
    pub assignment: Assignment,
    /// The other GPUs that the driver shows.
    pub neighbours: Vec<Device>,
    pub loads: Loads,
    pub resnets: Runner,
    pub weights_lane: Lane<Interval>,
    pub execution_lane: Lane<Inferred>,
}

/// A GPU that has everything but its arena, which takes the memory that is left.
pub struct Prepared {
    assignment: Assignment,
    settings: Settings,
    device: Device,
    neighbours: Vec<Device>,
    attributes: Attributes,
    context: Context,
    stream: Stream,
    loads: Loads,
    resnets: Runner,
}

/// How many pages may be taken, of these free and total bytes.
pub fn spare_pages(attributes: Attributes, (free_bytes, total_bytes): (u64, u64)) -> u64 {
    let for_host =
        if attributes.is_integrated { LEAST_FOR_HOST_BYTES.max(total_bytes / 4) } else { 0 };
    free_bytes.saturating_sub(HEADROOM_BYTES + for_host) / PAGE_BYTES
}

fn refusal(id: u32) -> impl Fn(driver::Error) -> Refusal {
    move |error| {
        if error.is_unavailable() {
            return Refusal::Unavailable;
        }
        if !error.is_out_of_memory() {
            return Refusal::Broken(error.to_string());
        }
        Refusal::TooLittleMemory(format!(
            "GPU {id} has too little free memory: {error}. Is another program using it?"
        ))
    }
}

impl Prepared {
    pub fn new(assignment: Assignment, settings: Settings) -> Result<Self, Refusal> {
        let refuse = refusal(assignment.id);
        let driver = Driver::find().ok_or(Refusal::Broken("the driver has gone".into()))?;
        let mut neighbours = driver.start().map_err(&refuse)?;
        // By UUID, since the numbers shift when a card drops out.
        let is_ours = |device: &Device| device.uuid().is_ok_and(|uuid| uuid == assignment.uuid);
        let ours = neighbours.iter().position(is_ours);
        let ours = ours.ok_or(Refusal::Broken("the driver no longer lists it".into()))?;
        let device = neighbours.remove(ours);

        let prepare = || {
            let (attributes, context) = (device.attributes()?, device.open()?);
            let (kernels, stream) = (Kernels::compile(context)?, context.stream()?);
            Ok(Self {
                loads: Loads::new(context, kernels, settings.checksums)?,
                resnets: Runner::new(context, kernels, stream, settings.max_batch)?,
                assignment,
                settings,
                device,
                neighbours,
                attributes,
                context,
                stream,
            })
        };
        prepare().map_err(refuse)
    }

    /// The cache that this GPU would have by itself.
    pub fn room(&self) -> Result<Room, Refusal> {
        let id = self.assignment.id;
        let (free_bytes, total_bytes) = self.context.memory().map_err(refusal(id))?;
        let pages = spare_pages(self.attributes, (free_bytes, total_bytes));
        let room = (pages as u32).saturating_sub(PROFILING_PAGES);
        let need = match self.settings.cache_pages {
            Some(asked) if asked <= room => return Ok(Room { cache_pages: asked, total_bytes }),
            None if room >= LEAST_DEFAULT_PAGES => {
                let for_nccl = if self.assignment.has_nccl {
                    MOST_FOR_NCCL_BYTES.min(total_bytes / 5)
                } else {
                    0
                };
                let cache_pages =
                    room.saturating_sub((for_nccl / PAGE_BYTES) as u32).max(LEAST_DEFAULT_PAGES);
                return Ok(Room { cache_pages, total_bytes });
            }
            Some(asked) => format!("--cache-pages asks for {asked}"),
            None => format!("one ResNet-50 takes {LEAST_DEFAULT_PAGES}"),
        };
        Err(Refusal::TooLittleMemory(format!(
            "GPU {id} has too little free memory: {} MiB of {} leave room for {room} pages, and {need}",
            free_bytes >> 20,
            total_bytes >> 20,
        )))
    }

    pub fn start(self, cache_pages: u32, supervisor: UnixStream) -> Result<Gpu, Refusal> {
        let Self { device, attributes, context, stream, .. } = self;
        let Assignment { id, clock, .. } = self.assignment;
        let no_thread = |error| Refusal::Broken(format!("cannot start a thread: {error}"));
        let arena_pages = cache_pages + PROFILING_PAGES;
        let card = Card {
            id,
            device,
            attributes,
            context,
            stream,
            clock,
            cache_pages,
            arena: context.allocate(u64::from(arena_pages) * PAGE_BYTES).map_err(refusal(id))?,
            pages: Pages::new(arena_pages),
            spare: Default::default(),
            supervisor: supervisor.into(),
            breakdown: Default::default(),
            unreported: Default::default(),
        };
        Ok(Gpu {
            card,
            settings: self.settings,
            assignment: self.assignment,
            neighbours: self.neighbours,
            loads: self.loads,
            resnets: self.resnets,
            weights_lane: Lane::spawn("load", MOVE_DEPTH, clock).map_err(no_thread)?,
            execution_lane: Lane::spawn("infer", INFER_DEPTH, clock).map_err(no_thread)?,
        })
    }
}
