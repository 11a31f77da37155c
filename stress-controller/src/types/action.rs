use bytes::Bytes;
use clockwork_proto::ActionKind;

use super::{
    fleet::ModelId,
    time::Time,
    tokens::{Ask, MAX_TOKENS},
};

/// How many actions may be outstanding over the whole fleet, and how many timers may be set. On
/// several threads, each may have this many.
pub const MAX_OUTSTANDING: usize = 1 << 20;

/// Something to ask of one GPU.
#[derive(Clone, Debug)]
#[must_use]
pub struct Action {
    pub(crate) kind: ActionKind,
    pub(crate) model: ModelId,
    pub(crate) batch: u32,
    pub(crate) input: Option<Bytes>,
    pub(crate) earliest: Option<Time>,
    pub(crate) latest: Option<Time>,
    pub(crate) may_be_late: bool,
    pub(crate) tag: u64,
    pub(crate) ask: Option<Box<Ask>>,
}

impl Action {
    #[inline]
    fn new(kind: ActionKind, model: ModelId) -> Self {
        Self {
            kind,
            model,
            batch: 1,
            input: None,
            earliest: None,
            latest: None,
            may_be_late: false,
            tag: 0,
            ask: None,
        }
    }

    /// Copies the model's weights into the GPU's cache.
    #[inline]
    pub fn load(model: ModelId) -> Self {
        Self::new(ActionKind::LoadWeights, model)
    }

    /// Frees the model's pages at once, which fails any Infer that is running on it.
    #[inline]
    pub fn evict(model: ModelId) -> Self {
        Self::new(ActionKind::EvictWeights, model)
    }

    /// Runs a resident model on one input.
    #[inline]
    pub fn infer(model: ModelId) -> Self {
        Self::new(ActionKind::Infer, model)
    }

    /// For an Infer: how many inputs.
    #[inline]
    pub fn batch(mut self, size: u32) -> Self {
        self.batch = size;
        self
    }

    /// For an Infer: the whole batch's input, which is shared and not copied. Without it, the
    /// controller sends seeded inputs if it was told to, and otherwise the worker makes one up.
    /// For an inference server it is a whole request, as JSON.
    #[inline]
    pub fn input(mut self, input: impl Into<Bytes>) -> Self {
        self.input = Some(input.into());
        self
    }

    /// Do not start before this time. A lane runs the lowest `earliest` first, and actions without
    /// one go before all others, in the order sent. The timeout counts from this time.
    #[inline]
    pub fn earliest(mut self, time: Time) -> Self {
        self.earliest = Some(time);
        self
    }

    /// Fail rather than start after this time. The default is when the action would time out.
    #[inline]
    pub fn latest(mut self, time: Time) -> Self {
        self.latest = Some(time);
        self
    }

    /// Declares a "too late" result expected: it is then neither an error in the statistics nor a
    /// finding.
    #[inline]
    pub fn may_be_late(mut self) -> Self {
        self.may_be_late = true;
        self
    }

    /// For an Infer on an LLM server: when its request was meant to arrive, from which TTFT runs.
    pub fn due(mut self, time: Time) -> Self {
        self.ask.get_or_insert_default().due = Some(time);
        self
    }

    /// For an Infer on an LLM server: about how long its prompt is, from 1 to
    /// [`MAX_TOKENS`](crate::MAX_TOKENS), in place of the run's length.
    pub fn prompt_tokens(mut self, count: u32) -> Self {
        self.ask.get_or_insert_default().content.lengths.prompt = Some(count.clamp(1, MAX_TOKENS));
        self
    }

    /// The same for its answer.
    pub fn output_tokens(mut self, count: u32) -> Self {
        self.ask.get_or_insert_default().content.lengths.output = Some(count.clamp(1, MAX_TOKENS));
        self
    }

    /// For an Infer on an LLM server: which of the trace's prompts it has, as with
    /// [`Arrival::prompt`](crate::policies::Arrival::prompt).
    pub fn trace_prompt(mut self, number: u32) -> Self {
        self.ask.get_or_insert_default().content.prompt = Some(number);
        self
    }

    /// Any number of the caller's, given back by [`Completion::tag`](crate::Completion::tag).
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }
}

/// Why an action, timer or message was not accepted. Nothing will complete for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refused {
    /// The GPU's worker is not connected at present.
    #[error("the GPU is not connected")]
    GpuGone,
    /// The run is draining or over.
    #[error("the run is ending")]
    Stopping,
    /// [`MAX_OUTSTANDING`] actions, timers or messages are waiting already.
    #[error("the limit of {MAX_OUTSTANDING} outstanding actions, timers or messages is reached")]
    Full,
    /// The id is from another controller.
    #[error("the GPU or model is not one of this controller's")]
    UnknownId,
    /// The batch size is 0, or over the largest in the model's [`Profile`](crate::Profile).
    #[error(
        "the batch size is 0, or over the largest for which the model is registered; that is 32 at most, unless Builder::largest_batch asks for more"
    )]
    BatchSize,
    /// The input is over the protocol's limit of 256 MiB.
    #[error("the input is over the limit of 256 MiB")]
    InputTooLarge,
}
