//! The boundary between the protocol's rules and the hardware, real or simulated.

use std::task::{Context, Poll};

use bytes::Bytes;
use clockwork_proto::{Fact, Status, Timing};

use crate::Inputs;

/// The size of a cache page.
pub const PAGE_BYTES: u64 = 16 << 20;

/// A worker's GPUs. All times are nanoseconds on the worker's clock.
pub trait Device {
    /// What the device keeps for a registered model. All its copies share one.
    type Model;

    /// The size of each GPU's cache in pages, in the order of their ids.
    fn cache_pages(&self) -> Vec<u32>;

    /// What to say about a card in a state result.
    fn facts(&mut self, gpu: u32, now_ns: u64) -> Vec<Fact>;

    /// How many jobs the lane may hold at once. With more than one, hardware can begin the next
    /// job without waiting for the host. Such a lane must still run its jobs one at a time and in
    /// order, and report all of them through [`poll_finished`](Self::poll_finished).
    fn depth(&self, _lane: Lane) -> usize {
        1
    }

    /// Places an action that has to wait among those of the same `earliest`: the lowest rank runs
    /// first. The protocol wants them in order of arrival, which one rank for all gives.
    fn rank_among_equals(&mut self, _lane: Lane, _now_ns: u64) -> u64 {
        0
    }

    /// What to hold of an Infer's inputs from its arrival until [`Job::Infer`] hands it back.
    fn keep_inputs(&mut self, _model: &Self::Model, inputs: Inputs<'_>) -> Result<Bytes, Failure> {
        inputs.expand()
    }

    /// Starts a job on a lane that has room for it at `at_ns`.
    ///
    /// A device that knows the outcome already returns it, and the lane stays busy until its
    /// `at_ns`. Any other returns `None`, and later gives it to [`poll_finished`](Self::poll_finished).
    fn start(
        &mut self,
        lane: Lane,
        at_ns: u64,
        job: Job<'_, Self::Model>,
    ) -> Option<Finished<Self::Model>>;

    /// The next job to finish, of those for which [`start`](Self::start) returned `None`.
    fn poll_finished(&mut self, _cx: &mut Context<'_>) -> Poll<(Lane, Finished<Self::Model>)> {
        Poll::Pending
    }

    /// Pages that are free in the cache's books and that the device can no longer use.
    fn lost_pages(&mut self, _gpu: u32, _now_ns: u64) -> u32 {
        0
    }
}

/// A queue that runs one job at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Registers models, for all GPUs.
    Registry,
    /// Loads and evicts on this GPU.
    Weights(u32),
    /// Runs Infers on this GPU.
    Execution(u32),
}

impl Lane {
    /// The lane's GPU. The registry counts as the first one's.
    #[inline]
    pub fn gpu(self) -> u32 {
        match self {
            Self::Weights(gpu) | Self::Execution(gpu) => gpu,
            Self::Registry => 0,
        }
    }
}

/// Work that has passed the protocol's checks.
#[derive(Debug)]
pub enum Job<'a, M> {
    /// Find and profile a model. Ends in [`Done::Registered`].
    Register {
        /// As the controller sent it, so not to be trusted.
        path: &'a str,
        /// Larger batches will not be offered, so they need no profile.
        max_batch_size: u32,
    },
    /// Copy the weights into `pages`, in order. Ends in [`Done::Weights`].
    Load {
        /// The model.
        model: &'a M,
        /// The cache pages that it has been given.
        pages: &'a [u32],
    },
    /// Give up `pages`; the cache already counts them as free. Ends in [`Done::Weights`].
    Evict {
        /// The model.
        model: &'a M,
        /// The cache pages that held it.
        pages: &'a [u32],
    },
    /// Run the model. Ends in [`Done::Inferred`].
    Infer {
        /// The model.
        model: &'a M,
        /// The cache pages that hold it. They may be given away while the job runs, which fails it.
        pages: &'a [u32],
        /// How many inputs were asked for.
        batch_size: u32,
        /// The supported batch size to run.
        padded_batch_size: u32,
        /// `batch_size` uncompressed inputs; or empty, and then the output is empty too.
        input: Bytes,
    },
}

/// How and when a job ended.
#[derive(Debug)]
pub struct Finished<M> {
    /// When the lane is free again.
    pub at_ns: u64,
    /// What came of it.
    pub outcome: Result<Done<M>, Failure>,
}

/// A job's product.
#[derive(Debug)]
pub enum Done<M> {
    /// A model was found.
    Registered(M, ModelProfile),
    /// Weights were loaded or evicted.
    Weights(Timing),
    /// A model ran.
    Inferred {
        /// The copy to the device.
        copy_input: Timing,
        /// The execution.
        exec: Timing,
        /// The copy from the device.
        copy_output: Timing,
        /// The GPU's clock before and after. Clockwork's scheduler divides by it, so never 0.
        clock_mhz: (u32, u32),
        /// `batch_size` outputs, or nothing.
        output: Bytes,
    },
}

/// What becomes an error result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The protocol's reason.
    pub status: Status,
    /// The cause, for a person.
    pub message: String,
}

impl Failure {
    /// A failure with this status.
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }
}

/// A model's sizes and promised times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelProfile {
    /// The size of one input.
    pub input_bytes: u64,
    /// The size of one output.
    pub output_bytes: u64,
    /// The size of the weights.
    pub weights_bytes: u64,
    /// How long a load takes.
    pub load_ns: u64,
    /// Batch sizes ascending from 1, each with its execution time.
    pub exec_ns: Vec<(u32, u64)>,
}

impl ModelProfile {
    /// The cache pages that one copy takes.
    #[inline]
    pub fn pages(&self) -> u32 {
        self.weights_bytes.div_ceil(PAGE_BYTES).try_into().unwrap_or(u32::MAX)
    }

    /// The least supported batch size that holds `batch_size` inputs, with its execution time.
    #[inline]
    pub fn padded(&self, batch_size: u32) -> Option<(u32, u64)> {
        self.exec_ns.iter().copied().find(|&(size, _)| size >= batch_size)
    }
}
