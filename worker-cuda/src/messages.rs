//! What the supervisor and a GPU's process say to each other. Both are the same program.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use clockwork_proto::{Status, Timing};
use nix::time::{ClockId, clock_gettime};
use worker_core::{Failure, PAGE_BYTES};

/// Set, to its card's UUID, in a process that is to serve one GPU over its standard input.
pub const ROLE_VARIABLE: &str = "WORKER_CUDA_CHILD";
/// Set in a process that is to run one all-reduce.
pub const RANKS_VARIABLE: &str = "WORKER_CUDA_RANKS";
/// The Infers that a process holds: one running and one ready.
pub const INFER_DEPTH: usize = 2;
/// The moves that it holds: two loads, and the evict that made room for each.
pub const MOVE_DEPTH: usize = 4;

/// Lets another process map an allocation.
pub type SharedMemory = [u8; 64];

/// In one write, where serialising to the socket would make one for each field.
pub fn send(mut socket: impl Write, message: &impl BorshSerialize) -> io::Result<()> {
    socket.write_all(&borsh::to_vec(message)?)
}

/// NCCL's path and version, or why the tests that need it are skipped.
pub type FoundNccl = Result<(std::path::PathBuf, String), String>;

/// Names a registered model and all its copies.
pub type ModelKey = u64;

/// The first message to a child. It answers with a [`Room`] or a [`Refusal`], is sent its number of
/// cache pages, and answers with nothing or a refusal. [`Request`]s follow.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Assignment {
    pub id: u32,
    pub uuid: String,
    pub clock: SharedClock,
    /// The other cards' UUIDs, each with whether NVLink joins it to this one, where that is known.
    pub links: BTreeMap<String, bool>,
    /// The machine does not support copies between cards over PCIe.
    pub iommu_translates: bool,
    pub has_nccl: bool,
}

/// The first message to the process of an all-reduce. The controller's orders and replies follow.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Preparation {
    pub library: String,
    /// Each card's number and UUID.
    pub cards: Vec<(u32, String)>,
    pub makes_id: bool,
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Room {
    pub cache_pages: u32,
    pub total_bytes: u64,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Refusal {
    /// These two are no fault of the card's.
    TooLittleMemory(String),
    Unavailable,
    Broken(String),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Request {
    Register { model: ModelKey, path: String, max_batch: u32 },
    Move { model: ModelKey, direction: Direction, pages: Vec<u32> },
    Infer { model: ModelKey, run: Run },
    GiveUpSpareMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Direction {
    Load,
    Evict,
}

#[derive(Default, BorshSerialize, BorshDeserialize)]
pub struct Run {
    pub pages: Vec<u32>,
    pub padded_batch: u32,
    /// The inputs, without padding. With none they are made up, and there is no output.
    pub input: Bytes,
    /// For `burn/nvlink`: the other GPUs that are still working.
    pub peers: Vec<Peer>,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Peer {
    pub id: u32,
    pub uuid: String,
    pub outbox: SharedMemory,
}

/// Each lane's reports come in the order of its requests.
#[derive(BorshSerialize, BorshDeserialize)]
pub enum Report {
    Registered(Result<Profile, Fault>),
    Moved(Result<Interval, Fault>),
    Inferred(Result<Inferred, Fault>),
    Facts(Vec<(String, String)>),
    /// What peers are to copy.
    Outbox(SharedMemory),
    /// A call to the driver failed. What was queued before it is in an unknown state, so this is final.
    Broken(String),
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Profile {
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub weights_bytes: u64,
    pub load_ns: u64,
    pub exec_ns: Vec<(u32, u64)>,
}

impl Profile {
    /// Every burn-in test's: its times are unknown.
    pub fn of_test() -> Self {
        let (weights_bytes, exec_ns) = (PAGE_BYTES, vec![(1, 0)]);
        Self { input_bytes: 0, output_bytes: 0, weights_bytes, load_ns: 0, exec_ns }
    }
}

#[derive(BorshSerialize, BorshDeserialize)]
pub struct Inferred {
    pub copy_input: Interval,
    pub exec: Interval,
    pub copy_output: Interval,
    pub output: Bytes,
}

/// A [`Timing`] that can be sent.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub struct Interval {
    pub begin: u64,
    pub end: u64,
    pub duration: u64,
}

impl Interval {
    pub fn lasting(begin: u64, duration: u64) -> Self {
        Self { begin, end: begin + duration, duration }
    }
}

impl From<Interval> for Timing {
    fn from(Interval { begin, end, duration }: Interval) -> Self {
        Self { begin, end, duration }
    }
}

/// A [`Failure`] that can be sent.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Fault {
    status: i32,
    pub message: String,
}

impl Fault {
    pub fn new(status: Status, message: String) -> Self {
        Self { status: status.0, message }
    }
}

impl From<Fault> for Failure {
    fn from(Fault { status, message }: Fault) -> Self {
        Self { status: Status(status), message }
    }
}

/// The worker's clock, in any process of this machine.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct SharedClock {
    ahead_of_monotonic_ns: u64,
}

impl SharedClock {
    pub fn of(clock: clockwork_io::Clock) -> Self {
        // In this order it can only lag, so no job seems to end after its result is sent.
        Self { ahead_of_monotonic_ns: clock.now_ns().wrapping_sub(monotonic_ns()) }
    }

    pub fn now_ns(self) -> u64 {
        monotonic_ns().wrapping_add(self.ahead_of_monotonic_ns)
    }
}

fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("every system has this clock");
    std::time::Duration::from(now).as_nanos() as u64
}
