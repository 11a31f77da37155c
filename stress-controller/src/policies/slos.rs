//! The limits within which a request is met.

use std::time::Duration;

use crate::types::{Completion, ConfigError, Request, Time};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slos {
    pub whole: Option<Duration>,
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
}

impl Slos {
    #[inline]
    pub fn are_given(&self) -> bool {
        self.whole.or(self.ttft).or(self.tpot).is_some()
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        let all = [("slo", self.whole), ("slo-ttft", self.ttft), ("slo-tpot", self.tpot)];
        let zero = all.into_iter().find(|&(_, slo)| slo == Some(Duration::ZERO));
        zero.map_or(Ok(()), |(name, _)| Err(ConfigError::new(name, "the SLO must be more than 0")))
    }

    /// What became of a request that was `due` then, now that its Infer has ended.
    #[inline]
    pub fn judge(&self, due: Time, done: &Completion) -> Request {
        let request = match done.is_ok() {
            true if self.are_met(done.completed_at() - due, done) => Request::met(due),
            true => Request::late(due),
            false if done.was_abandoned() => Request::abandoned(due),
            false => Request::shed(due),
        };
        request.served_by(done)
    }

    #[inline]
    fn are_met(&self, latency: Duration, done: &Completion) -> bool {
        let keeps_pace = |slo| match done.time_per_output_token() {
            Some(time) => time <= slo,
            None => done.output_tokens() == Some(1),
        };
        self.whole.is_none_or(|slo| latency <= slo)
            && self.ttft.is_none_or(|slo| done.time_to_first_token().unwrap_or(latency) <= slo)
            && self.tpot.is_none_or(keeps_pace)
    }
}
