use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use clockwork_proto::{ActionKind, Status};

use super::{
    fleet::{GpuId, ModelId},
    time::Time,
    tokens::Answered,
};

/// How an action ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The worker did it.
    Succeeded,
    /// The worker sent an error result.
    Failed(Status),
    /// The worker sent a result of the wrong type or size. It counts as failed.
    Invalid,
    /// No result came in time.
    TimedOut,
    /// Its connection, or the run, ended first.
    Lost,
}

/// The one ending of an accepted action.
#[derive(Clone, Debug)]
pub struct Completion {
    pub(crate) gpu: GpuId,
    pub(crate) model: ModelId,
    pub(crate) kind: ActionKind,
    pub(crate) batch: u32,
    pub(crate) tag: u64,
    pub(crate) outcome: Outcome,
    pub(crate) submitted: Time,
    pub(crate) completed: Time,
    pub(crate) device_ns: Option<u64>,
    /// An Infer's output, or an error's message.
    pub(crate) payload: Option<Bytes>,
    pub(crate) tokens: Option<Arc<Answered>>,
    pub(crate) was_abandoned: bool,
}

impl Completion {
    /// The GPU that it was sent to.
    pub fn gpu(&self) -> GpuId {
        self.gpu
    }

    /// The model that it was about.
    pub fn model(&self) -> ModelId {
        self.model
    }

    /// LoadWeights, EvictWeights or Infer.
    pub fn kind(&self) -> ActionKind {
        self.kind
    }

    /// An Infer's batch size.
    pub fn batch(&self) -> u32 {
        self.batch
    }

    /// What [`Action::tag`](crate::Action::tag) was given, or 0.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// How it ended.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Whether it succeeded.
    pub fn is_ok(&self) -> bool {
        self.outcome == Outcome::Succeeded
    }

    /// Whether the worker could not start it by its `latest`.
    pub fn is_too_late(&self) -> bool {
        matches!(self.outcome, Outcome::Failed(status) if status.is_too_late())
    }

    /// When it was submitted.
    pub fn submitted_at(&self) -> Time {
        self.submitted
    }

    /// When it ended, on the controller's clock.
    pub fn completed_at(&self) -> Time {
        self.completed
    }

    /// From submission to its end.
    pub fn end_to_end(&self) -> Duration {
        self.completed - self.submitted
    }

    /// The device time that the worker reported, unless it gave none or an impossible one.
    pub fn device_time(&self) -> Option<Duration> {
        self.device_ns.map(Duration::from_nanos)
    }

    /// For an LLM's answer: from when it was [due](crate::Action::due), or else sent, until its
    /// first token.
    pub fn time_to_first_token(&self) -> Option<Duration> {
        Some(self.tokens.as_ref()?.stream.as_ref()?.to_first)
    }

    /// For an LLM's answer: its tokens, if the server counted them.
    pub fn output_tokens(&self) -> Option<u32> {
        self.tokens.as_ref()?.counted.output
    }

    /// For an LLM's answer of two or more tokens: from the first to the last, over one fewer than
    /// the server counted. It is unknown if the answer's chunks came together.
    pub fn time_per_output_token(&self) -> Option<Duration> {
        self.tokens.as_ref()?.time_per_token()
    }

    /// Whether it is an LLM's answer that ended before the length that was asked.
    pub fn is_short(&self) -> bool {
        self.tokens.as_ref().is_some_and(|answer| answer.is_short)
    }

    /// Whether it is a stream that was dropped part-way on purpose. Its outcome is [`Outcome::Lost`].
    pub fn was_abandoned(&self) -> bool {
        self.was_abandoned
    }

    /// A successful Infer's output. Empty if it was sent without an input. From an inference
    /// server it is the whole response. A streamed answer is not kept.
    pub fn output(&self) -> &[u8] {
        self.payload.as_deref().filter(|_| self.is_ok()).unwrap_or_default()
    }

    /// What the worker said of a failure, cut short and with control characters escaped.
    pub fn error_message(&self) -> Option<&str> {
        let has_message = matches!(self.outcome, Outcome::Failed(_) | Outcome::Invalid);
        std::str::from_utf8(self.payload.as_deref()?).ok().filter(|_| has_message)
    }
}
