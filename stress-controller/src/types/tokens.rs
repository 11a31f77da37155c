//! What an LLM server is asked, and what its answers show.

use std::time::Duration;

use super::time::Time;

/// The longest prompt, and the longest answer, that can be asked for.
pub const MAX_TOKENS: u32 = 1 << 22;
/// How many prompts `--verify` asks.
pub(crate) const FIXED_PROMPTS: usize = 4;

/// In tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lengths {
    pub prompt: Option<u32>,
    pub output: Option<u32>,
}

/// What a policy says of one Infer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ask {
    pub due: Option<Time>,
    pub content: Content,
}

/// What a request is to hold, in place of what the run's usually do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Content {
    pub lengths: Lengths,
    /// Its number among a trace's prompts.
    pub prompt: Option<u32>,
}

/// What a trace says that one request's prompt was.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TracePrompt {
    /// What the user said.
    Text(String),
    /// A JSON list of chat messages.
    Messages(String),
    /// Blocks of seeded words, which are the same wherever their id is.
    Blocks {
        /// In the prompt's order.
        ids: Vec<u64>,
        /// How long each is.
        tokens: u32,
    },
}

/// The time between two chunks, in microseconds above one bit for [`Gap::is_beside_move`]. Every
/// open stream holds one for each of its chunks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap(u32);

impl Gap {
    pub fn new(length: Duration, is_beside_move: bool) -> Self {
        let micros = ((length.as_nanos() + 500) / 1000).min(u128::from(u32::MAX >> 1)) as u32;
        Self(micros << 1 | u32::from(is_beside_move))
    }

    pub fn ns(self) -> u64 {
        u64::from(self.0 >> 1) * 1000
    }

    /// Whether a load or an unload was under way at any time in it.
    pub fn is_beside_move(self) -> bool {
        self.0 & 1 == 1
    }
}

/// An answer that ended properly.
#[derive(Debug, Default)]
pub(crate) struct Answered {
    /// When it was due, if the policy said.
    pub due: Option<Time>,
    /// Only those that the server was held to.
    pub asked: Lengths,
    /// As the server counted them.
    pub counted: Lengths,
    /// The prompt's tokens that the server says came from its cache.
    pub cached: Option<u32>,
    /// From 1, in a run of conversations.
    pub turn: Option<u16>,
    pub finish_reason: Option<&'static str>,
    /// An embedding has none.
    pub stream: Option<Stream>,
    /// It ended before the length that was asked.
    pub is_short: bool,
    /// It had a length to keep, and the server is not known to ignore that.
    pub is_held: bool,
}

/// When an answer's tokens came.
#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// From when it was due, or else sent.
    pub to_first: Duration,
    pub first: Time,
    pub last: Time,
    pub gaps: Vec<Gap>,
    /// The longest that it waited while the server gave nobody a token.
    pub silence: Duration,
    /// The tokens that came with or before the first, beyond that one, and those of other choices.
    pub untimed_tokens: u32,
    /// Its chunks came together, so their times are not the server's.
    pub is_unmeasured: bool,
}

impl Stream {
    /// Each gap with the time at which it began; none if the stream is unmeasured.
    pub fn measured_gaps(&self) -> impl Iterator<Item = (Time, Gap)> {
        self.gaps
            .iter()
            .filter(|_| !self.is_unmeasured)
            .scan(self.first, |at, &gap| Some((std::mem::replace(at, Time(at.0 + gap.ns())), gap)))
    }
}

impl Answered {
    /// TPOT, which takes the server's count and two tokens.
    pub fn time_per_token(&self) -> Option<Duration> {
        let stream = self.stream.as_ref().filter(|stream| !stream.is_unmeasured)?;
        let later_tokens =
            self.counted.output?.checked_sub(1)?.checked_sub(stream.untimed_tokens)?;
        (stream.last - stream.first).checked_div(later_tokens)
    }

    /// How fast the server went, whatever the answer's length: TPOT, or failing that the mean gap.
    pub fn pace(&self) -> Option<Duration> {
        let stream = self.stream.as_ref().filter(|stream| !stream.is_unmeasured)?;
        let mean_gap = (stream.last - stream.first).checked_div(stream.gaps.len() as u32)?;
        self.time_per_token().or(Some(mean_gap))
    }
}

/// What a model answered to the fixed prompts, on a quiet server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Replies {
    pub hashes: [u64; FIXED_PROMPTS],
    /// Asking again gave the same.
    pub do_repeat: bool,
}

/// One asking of the fixed prompts. `None` stands for a model that failed to answer.
#[derive(Clone, Debug)]
pub(crate) struct Probed {
    pub entry: u32,
    pub replies: Option<Replies>,
    /// For an adapter: where its weights are, and what its base model answers.
    pub adapter: Option<(String, Option<Replies>)>,
}

/// One reading of an LLM server's metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct QueueReading {
    pub waiting: Option<f64>,
    /// From 0 to 1.
    pub kv_cache: Option<f64>,
    /// Since the server started.
    pub preemptions: Option<f64>,
}

/// What a link learns apart from any order.
#[derive(Clone, Debug)]
pub(crate) enum Notice {
    Probed(Probed),
    QueueReading(QueueReading),
    /// So their times mean nothing.
    UnloadsFreeNothing,
    Note(String),
}
