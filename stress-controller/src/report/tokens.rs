use serde::{Deserialize, Serialize};

use super::Distribution;

/// An LLM server's answers that ended properly. Counts are the server's own, and are `None` if it
/// left them out of any answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tokens {
    /// How many answers the figures cover: those that ended in the period, or in an open loop's
    /// summary those that were due in it.
    pub answers: u64,
    /// Streams that were dropped part-way on purpose, and are in no other figure.
    pub abandoned: u64,
    /// Answers that ended before the length that was asked. Older stored runs lack it.
    pub short: Option<u64>,
    /// Answers whose chunks came together, and that are in neither TPOT nor ITL. Older stored runs
    /// lack it.
    pub unmeasured: Option<u64>,
    /// The prompts' tokens.
    pub input: Option<u64>,
    /// The answers' tokens.
    pub output: Option<u64>,
    /// The prompts' tokens, each counted when its answer began; in an interval, when it ended.
    pub input_per_second: Option<f64>,
    /// In a summary, the tokens that came within the period, whenever their answers ended. In an
    /// interval, those of the answers that ended in it.
    pub output_per_second: Option<f64>,
    /// From when a request was due until its first token. None that was due in the warm-up counts.
    pub ttft_ns: Option<Distribution>,
    /// Each gap between two chunks that held tokens.
    pub itl_ns: Option<Distribution>,
    /// For each answer: from its first token to its last, over one fewer than its tokens.
    pub tpot_ns: Option<Distribution>,
    /// For the whole of a run of conversations: each of their first 64 turns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<Turn>,
}

/// The answers that had one place in their conversations, and were asked in the measured period.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// From 1.
    pub turn: u32,
    /// How many there were.
    pub answers: u64,
    /// Their prompts' tokens, earlier turns included.
    pub input: Option<u64>,
    /// Those that the server says came from its cache.
    pub cached: Option<u64>,
    /// From when a request was due until its first token.
    pub ttft_ns: Option<Distribution>,
}

impl Turn {
    /// The tokens of a prompt, and the share of them that came from the cache.
    pub fn mean_prompt(&self) -> (Option<f64>, Option<f64>) {
        let input = self.input.filter(|&it| it > 0).map(|it| it as f64);
        let share = self.cached.zip(input).map(|(cached, input)| cached as f64 / input);
        (input.map(|input| input / self.answers as f64), share)
    }
}

impl Tokens {
    /// Whether any answer came as a stream, and so has times of its tokens.
    pub fn is_streamed(&self) -> bool {
        self.ttft_ns.is_some() || self.itl_ns.is_some()
    }
}

/// How hard pressed an LLM server says that it was, from its metrics page.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pressure {
    /// The most requests that were seen waiting in its queue.
    pub queue_max: Option<f64>,
    /// Their mean number.
    pub queue_mean: Option<f64>,
    /// The highest share of its KV cache that was seen in use, from 0 to 1.
    pub kv_cache_max: Option<f64>,
    /// How often it stopped a request to make room.
    pub preemptions: Option<u64>,
}

impl Pressure {
    /// The higher of each reading, and the preemptions of both.
    pub fn join(self, other: Self) -> Self {
        let higher = |a: Option<f64>, b| a.into_iter().chain(b).reduce(f64::max);
        let preemptions = self.preemptions.into_iter().chain(other.preemptions);
        Self {
            queue_max: higher(self.queue_max, other.queue_max),
            queue_mean: higher(self.queue_mean, other.queue_mean),
            kv_cache_max: higher(self.kv_cache_max, other.kv_cache_max),
            preemptions: preemptions.reduce(u64::saturating_add),
        }
    }
}
