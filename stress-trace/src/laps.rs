//! A trace that is played again and again, at any rate, for a search.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use stress_controller::policies::Arrival;

use super::{Event, Trace, TraceError, lengths::Lengths, replayed};

const MAX_REQUESTS: u64 = 10_000_000;

pub struct Laps {
    requests: Arc<[(Event, Lengths)]>,
    /// From the start of one lap to the start of the next.
    seconds: f64,
    prompts: u32,
    /// Each lap's prompts have numbers of their own, so that no cache has seen their blocks.
    next_prompt: Arc<AtomicU32>,
}

impl Laps {
    /// `prompts` is how many the trace had.
    pub fn new(trace: Trace, prompts: usize) -> Result<Self, TraceError> {
        if trace.seconds <= 0.0 || !(2..=MAX_REQUESTS).contains(&trace.requests) {
            return Err(TraceError::NoPace);
        }
        // With a mean gap after the last request.
        let seconds = trace.seconds * trace.requests as f64 / (trace.requests - 1) as f64;
        let lengths = trace.lengths.into_iter().chain(std::iter::repeat(Lengths::default()));
        let requests = trace.events.zip(lengths).collect();
        Ok(Self { requests, seconds, prompts: prompts as u32, next_prompt: Arc::default() })
    }

    /// Those of one lap.
    pub fn requests(&self) -> u64 {
        self.requests.len() as u64
    }

    /// At the trace's own speed.
    pub fn per_second(&self) -> f64 {
        self.requests.len() as f64 / self.seconds
    }

    /// Without end, at a mean of `rate` a second.
    pub fn arrivals(&self, rate: f64) -> impl Iterator<Item = Arrival> + Send + use<> {
        let (requests, next_prompt) = (self.requests.clone(), self.next_prompt.clone());
        let (speed, length, prompts) = (rate / self.per_second(), self.seconds, self.prompts);
        (0u64..).flat_map(move |lap| {
            let (requests, first_prompt) =
                (requests.clone(), next_prompt.fetch_add(prompts, Relaxed));
            (0..requests.len()).map(move |index| {
                let ((seconds, model), lengths) = requests[index];
                let arrival = Arrival::after(replayed(lap as f64 * length + seconds, speed));
                lengths.apply(model.into_iter().fold(arrival, Arrival::model), first_prompt)
            })
        })
    }
}
