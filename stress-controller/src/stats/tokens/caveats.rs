//! What a reader of an LLM server's figures should know.

use super::{TokenRecorder, TokenTally};
use crate::types::Count;

/// Beyond a shared prefix a chat template comes from the cache, and little else should.
const MOST_CACHED: f64 = 0.5;

/// Lengths that the server counted, beside those that were asked for.
#[derive(Default)]
pub(super) struct Fidelity {
    count: u64,
    asked: u64,
    counted: u64,
    shorter: u64,
    longer: u64,
}

impl Fidelity {
    pub fn add(&mut self, asked: Option<u32>, counted: Option<u32>, slack: f64) {
        let Some((asked, counted)) = asked.zip(counted) else { return };
        self.count += 1;
        self.asked += u64::from(asked);
        self.counted += u64::from(counted);
        self.shorter += u64::from(f64::from(counted) < f64::from(asked) * (1.0 - slack));
        self.longer += u64::from(f64::from(counted) > f64::from(asked) * (1.0 + slack));
    }

    fn caveat(&self, what: &str, [if_shorter, if_longer]: [&str; 2]) -> Option<String> {
        let (off, how, why) = match (self.shorter, self.longer) {
            (0, 0) => return None,
            (0, longer) => (longer, "longer", if_longer),
            (shorter, _) => (shorter, "shorter", if_shorter),
        };
        let mean = |sum: u64| sum as f64 / self.count as f64;
        Some(format!(
            "{} of {} {what} were {how} than was asked: the server counted {:.1} tokens on average, where {:.1} were asked for; {why}",
            Count(off),
            Count(self.count),
            mean(self.counted),
            mean(self.asked)
        ))
    }
}

impl TokenRecorder {
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let TokenTally { answers, short, unmeasured, input, output_within, .. } = self.fleet;
        let (cached_share, all) = (self.cached as f64 / input.sum, Count(answers));
        let is_cut = |(keeps, model): (bool, &TokenTally<_>)| keeps && model.short > 0;
        let has_cuts = self.keep_lengths().zip(&self.models).any(is_cut);
        [
            (input.missing > 0).then(|| format!(
                "{} of {all} answers came with no usage, so token counts, tokens a second and their TPOT are unknown",
                Count(input.missing)
            )),
            self.prompts.caveat("prompts", [
                "it may be cutting them to fit its context",
                "a chat template adds some",
            ]),
            has_cuts.then(|| format!(
                "{} of {all} answers were short, on a server that otherwise keeps to the length, so they meet no SLO; a gateway may be hiding broken streams, or the context may be full",
                Count(short)
            )),
            self.outputs.caveat("answers", [
                "it may ignore ignore_eos, or have run out of context",
                "it may ignore max_tokens",
            ]).filter(|_| !has_cuts),
            (input.missing == 0 && cached_share > MOST_CACHED).then(|| format!(
                "the server's cache supplied {:.0}% of the prompts' tokens, which shortens TTFT",
                100.0 * cached_share
            )),
            (unmeasured > 0).then(|| format!(
                "{} of {all} answers are unmeasured: their tokens came together, so they have no TPOT or ITL and miss --slo-tpot; they were probably buffered by a proxy (nginx needs proxy_buffering off)",
                Count(unmeasured)
            )),
            (answers == 0 && output_within.sum > 0.0).then(|| {
                "no answer ended in the measured period: raise --duration, or lower --output-tokens"
                    .into()
            }),
        ]
        .into_iter()
        .flatten()
    }
}
