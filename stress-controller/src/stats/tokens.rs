//! LLM servers' figures: for the fleet, each model, each server and the interval.

mod export;

use std::ops::RangeInclusive;

use super::{
    sketch::Sketch,
    tally::{Percentiles, Spread},
};
use crate::{
    report::{Pressure, Tokens},
    types::{Answered, Count, GpuId, QueueReading, Stream, Time, nanos},
};

/// A prompt is only about as long as was asked, since tokenizers differ.
const PROMPT_SLACK: f64 = 0.1;
/// Beyond a shared prefix a chat template comes from the cache, and little else should.
const MOST_CACHED: f64 = 0.5;

trait Quantiles: Default {
    fn add(&mut self, ns: u64);
    fn get(&self, share: f64) -> Option<u64>;
}

impl Quantiles for Percentiles {
    fn add(&mut self, ns: u64) {
        self.record(ns);
    }

    fn get(&self, share: f64) -> Option<u64> {
        self.at(share)
    }
}

impl Quantiles for Sketch {
    fn add(&mut self, ns: u64) {
        self.record(ns);
    }

    fn get(&self, share: f64) -> Option<u64> {
        Some(self.quantile(share))
    }
}

#[derive(Default)]
struct Times<Q>(Spread, Q);

impl<Q: Quantiles> Times<Q> {
    fn extend(&mut self, all_ns: impl IntoIterator<Item = u64>) {
        for ns in all_ns {
            self.0.add(ns);
            self.1.add(ns);
        }
    }
}

/// A total that one missing part makes unknown.
#[derive(Clone, Copy, Default)]
struct Total {
    sum: f64,
    missing: u64,
}

impl Total {
    fn add(&mut self, part: Option<impl Into<f64>>) {
        self.missing += u64::from(part.is_none());
        self.sum += part.map_or(0.0, Into::into);
    }

    fn get(self) -> Option<f64> {
        (self.missing == 0).then_some(self.sum)
    }
}

#[derive(Default)]
struct TokenTally<Q> {
    answers: u64,
    abandoned: u64,
    input: Total,
    output: Total,
    /// The output that came within the period.
    within: Total,
    ttft: Times<Q>,
    itl: Times<Q>,
    tpot: Times<Q>,
}

impl<Q: Quantiles> TokenTally<Q> {
    fn add(&mut self, answer: &Answered, is_counted: bool, share_within: f64) {
        if share_within > 0.0 {
            self.within.add(answer.counted.output.map(|tokens| share_within * f64::from(tokens)));
        }
        if !is_counted {
            return;
        }
        self.answers += 1;
        self.input.add(answer.counted.prompt);
        self.output.add(answer.counted.output);
        self.tpot.extend(answer.time_per_token().map(nanos));
        if let Some(stream) = &answer.stream {
            self.ttft.extend([nanos(stream.to_first)]);
            self.itl.extend(stream.gaps.iter().map(|gap| gap.ns()));
        }
    }

    fn report(&self, period_ns: u64) -> Tokens {
        let [ttft_ns, itl_ns, tpot_ns] = [&self.ttft, &self.itl, &self.tpot]
            .map(|Times(spread, quantiles)| spread.distribution(|share| quantiles.get(share)));
        let within = self.output.get().and(self.within.get()).filter(|_| period_ns > 0);
        Tokens {
            answers: self.answers,
            abandoned: self.abandoned,
            input: self.input.get().map(|sum| sum as u64),
            output: self.output.get().map(|sum| sum as u64),
            output_per_second: within.map(|tokens| tokens * 1e9 / period_ns as f64),
            ttft_ns,
            itl_ns,
            tpot_ns,
        }
    }
}

/// Lengths that the server counted, beside those that were asked for.
#[derive(Default)]
struct Fidelity {
    count: u64,
    asked: u64,
    counted: u64,
    shorter: u64,
    longer: u64,
}

impl Fidelity {
    fn add(&mut self, asked: Option<u32>, counted: Option<u32>, slack: f64) {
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

#[derive(Default)]
struct ServerRecord {
    tally: TokenTally<Sketch>,
    pressure: Option<Pressure>,
    queue_readings: u32,
    last_preemptions: Option<f64>,
}

#[derive(Default)]
pub(crate) struct TokenRecorder {
    fleet: TokenTally<Percentiles>,
    interval: TokenTally<Percentiles>,
    models: Vec<TokenTally<Percentiles>>,
    servers: Vec<ServerRecord>,
    prompts: Fidelity,
    outputs: Fidelity,
    cached: u64,
    /// Answers of several tokens that came as one chunk.
    unstreamed: u64,
}

impl TokenRecorder {
    pub fn new(models: usize) -> Self {
        Self { models: (0..models).map(|_| Default::default()).collect(), ..Default::default() }
    }

    fn server(&mut self, gpu: GpuId) -> &mut ServerRecord {
        self.servers.resize_with(self.servers.len().max(gpu.index() + 1), Default::default);
        &mut self.servers[gpu.index()]
    }

    /// An answer ended `now`, in any phase of the run.
    pub fn answered(
        &mut self,
        (gpu, entry): (GpuId, u32),
        answer: &Answered,
        measured: RangeInclusive<Time>,
        now: Time,
    ) {
        let is_counted = measured.contains(&answer.due.unwrap_or(now));
        let share = answer.stream.as_ref().map_or(0.0, |stream| share_within(stream, &measured));
        self.fleet.add(answer, is_counted, share);
        self.models[entry as usize].add(answer, is_counted, share);
        self.server(gpu).tally.add(answer, is_counted, share);
        if measured.contains(&now) {
            self.interval.add(answer, true, 1.0);
        }
        if is_counted {
            self.prompts.add(answer.asked.prompt, answer.counted.prompt, PROMPT_SLACK);
            self.outputs.add(answer.asked.output, answer.counted.output, 0.0);
            self.cached += u64::from(answer.cached);
            let is_one_chunk = answer.stream.as_ref().is_some_and(|it| it.gaps.is_empty());
            self.unstreamed += u64::from(is_one_chunk && answer.counted.output > Some(2));
        }
    }

    pub fn abandoned(&mut self, gpu: GpuId, entry: u32) {
        self.server(gpu).tally.abandoned += 1;
        for tally in [&mut self.fleet, &mut self.interval, &mut self.models[entry as usize]] {
            tally.abandoned += 1;
        }
    }

    /// A reading from before the measured period only tells where the preemptions stood.
    pub fn queue_reading(&mut self, gpu: GpuId, reading: QueueReading, is_measured: bool) {
        let server = self.server(gpu);
        let before = server.last_preemptions;
        server.last_preemptions = reading.preemptions.or(before);
        if !is_measured {
            return;
        }
        let pressure = server.pressure.get_or_insert_default();
        let higher = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(f64::max);
        pressure.queue_max = higher(pressure.queue_max, reading.waiting);
        pressure.kv_cache_max = higher(pressure.kv_cache_max, reading.kv_cache);
        if let Some(waiting) = reading.waiting {
            server.queue_readings += 1;
            let mean = pressure.queue_mean.get_or_insert(0.0);
            *mean += (waiting - *mean) / f64::from(server.queue_readings);
        }
        if let Some(now) = reading.preemptions {
            // A counter that fell has started again.
            let more = before.map_or(0.0, |before| if now < before { now } else { now - before });
            pressure.preemptions =
                Some(pressure.preemptions.unwrap_or(0).saturating_add(more as u64));
        }
    }

    pub fn close_interval(&mut self, length_ns: u64) -> Tokens {
        std::mem::take(&mut self.interval).report(length_ns)
    }

    pub fn of_fleet(&self, measured_ns: u64) -> Tokens {
        self.fleet.report(measured_ns)
    }

    pub fn of_model(&self, entry: usize, measured_ns: u64) -> Tokens {
        self.models[entry].report(measured_ns)
    }

    pub fn of_server(&self, gpu: GpuId, measured_ns: u64) -> (Tokens, Option<Pressure>) {
        let unheard = ServerRecord::default();
        let server = self.servers.get(gpu.index()).unwrap_or(&unheard);
        (server.tally.report(measured_ns), server.pressure.clone())
    }

    /// What a reader of the figures should know.
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let TokenTally { answers, input, within, .. } = self.fleet;
        let cached_share = self.cached as f64 / input.sum;
        [
            (input.missing > 0).then(|| format!(
                "{} of {} answers came with no usage, so token counts, tokens a second and their TPOT are unknown",
                Count(input.missing),
                Count(answers)
            )),
            self.prompts.caveat("prompts", [
                "it may be cutting them to fit its context",
                "a chat template adds some",
            ]),
            self.outputs.caveat("answers", [
                "it may ignore ignore_eos, or have run out of context",
                "it may ignore max_tokens",
            ]),
            (input.missing == 0 && cached_share > MOST_CACHED).then(|| format!(
                "the server's cache supplied {:.0}% of the prompts' tokens, which shortens TTFT",
                100.0 * cached_share
            )),
            (self.unstreamed > 0).then(|| format!(
                "{} answers came in one chunk, so their TTFT is their whole time and their TPOT is 0; a proxy may be buffering them",
                Count(self.unstreamed)
            )),
            (answers == 0 && within.sum > 0.0).then(|| {
                "no answer ended in the measured period: raise --duration, or lower --output-tokens"
                    .into()
            }),
        ]
        .into_iter()
        .flatten()
    }
}

/// Of its chunks. Counting answers whole would move the rate by as much as one lasts of the period.
fn share_within(stream: &Stream, period: &RangeInclusive<Time>) -> f64 {
    let later = stream.gaps.iter().scan(stream.first, |at, gap| {
        at.0 += gap.ns();
        Some(*at)
    });
    let within = later.chain([stream.first]).filter(|at| period.contains(at)).count();
    within as f64 / (stream.gaps.len() + 1) as f64
}
