//! LLM servers' figures: for the fleet, each model, each server and the interval.

mod caveats;
mod export;
mod pressure;
mod turns;

use std::ops::RangeInclusive;

use self::{caveats::Fidelity, pressure::PressureRecord, turns::Turns};
use super::{
    sketch::Sketch,
    tally::{Percentiles, Spread},
};
use crate::{
    report::{Interval, Pressure, Tokens},
    types::{Answered, GpuId, QueueReading, Stream, Time, nanos},
};

/// A prompt is only about as long as was asked, since tokenizers differ.
const PROMPT_SLACK: f64 = 0.1;
/// A model keeps to lengths if at least one answer in this many does. Any may reach one by chance.
const KEEPS_ONE_IN: u64 = 10;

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

/// Which of an answer's figures belong to a period.
#[derive(Clone, Copy)]
struct Belonging {
    is_counted: bool,
    has_ttft: bool,
    /// Earlier gaps were in the warm-up.
    gaps_from: Time,
    has_input: bool,
    output_share: f64,
}

#[derive(Default)]
struct TokenTally<Q> {
    answers: u64,
    abandoned: u64,
    short: u64,
    unmeasured: u64,
    input: Total,
    output: Total,
    /// What was read, and what came, within the period.
    input_within: Total,
    output_within: Total,
    ttft: Times<Q>,
    itl: Times<Q>,
    tpot: Times<Q>,
}

impl<Q: Quantiles> TokenTally<Q> {
    fn add(&mut self, answer: &Answered, part: Belonging) {
        let (counted, stream) = (answer.counted, answer.stream.as_ref());
        if part.has_input {
            self.input_within.add(counted.prompt);
        }
        if part.output_share > 0.0 {
            self.output_within.add(counted.output.map(|all| part.output_share * f64::from(all)));
        }
        self.ttft.extend(stream.filter(|_| part.has_ttft).map(|stream| nanos(stream.to_first)));
        if !part.is_counted {
            return;
        }
        self.answers += 1;
        self.short += u64::from(answer.is_short);
        self.input.add(counted.prompt);
        self.output.add(counted.output);
        if let Some(stream) = stream {
            self.unmeasured += u64::from(stream.is_unmeasured);
            self.itl.extend(gaps_from(stream, part.gaps_from));
            self.tpot.extend(time_per_token_from(answer, part.gaps_from));
        }
    }

    fn report(&self, period_ns: u64) -> Tokens {
        let [ttft_ns, itl_ns, tpot_ns] = [&self.ttft, &self.itl, &self.tpot]
            .map(|Times(spread, quantiles)| spread.distribution(|share| quantiles.get(share)));
        let rate = |all: Total, within: Total| {
            let tokens = all.get().and(within.get()).filter(|_| period_ns > 0)?;
            Some(tokens * 1e9 / period_ns as f64)
        };
        Tokens {
            answers: self.answers,
            abandoned: self.abandoned,
            short: Some(self.short),
            unmeasured: Some(self.unmeasured),
            input: self.input.get().map(|sum| sum as u64),
            output: self.output.get().map(|sum| sum as u64),
            input_per_second: rate(self.input, self.input_within),
            output_per_second: rate(self.output, self.output_within),
            ttft_ns,
            itl_ns,
            tpot_ns,
            turns: Vec::new(),
        }
    }
}

#[derive(Default)]
struct ServerRecord {
    tally: TokenTally<Sketch>,
    /// For the interval, then for the run.
    pressures: [PressureRecord; 2],
    last_preemptions: Option<f64>,
}

#[derive(Default)]
pub(crate) struct TokenRecorder {
    fleet: TokenTally<Percentiles>,
    interval: TokenTally<Percentiles>,
    models: Vec<TokenTally<Percentiles>>,
    /// By model, in any phase: the answers that had a length to keep, and those that kept it.
    held: Vec<(u64, u64)>,
    servers: Vec<ServerRecord>,
    prompts: Fidelity,
    outputs: Fidelity,
    cached: u64,
    turns: Turns,
}

impl TokenRecorder {
    pub fn new(count: usize) -> Self {
        let models = (0..count).map(|_| Default::default()).collect();
        Self { models, held: vec![(0, 0); count], ..Default::default() }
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
        let stream = answer.stream.as_ref();
        let part = Belonging {
            is_counted: measured.contains(&answer.due.unwrap_or(now)),
            // By when it was asked, so that neither a cold start counts nor a slow end is left out.
            has_ttft: stream.is_some_and(|it| measured.contains(&(it.first - it.to_first))),
            gaps_from: *measured.start(),
            has_input: measured.contains(&stream.map_or(now, |stream| stream.first)),
            output_share: stream.map_or(0.0, |stream| share_within(stream, &measured)),
        };
        self.fleet.add(answer, part);
        self.models[entry as usize].add(answer, part);
        self.server(gpu).tally.add(answer, part);
        if measured.contains(&now) {
            let whole = Belonging { is_counted: true, has_input: true, output_share: 1.0, ..part };
            self.interval.add(answer, whole);
        }
        if part.has_ttft {
            self.turns.add(answer);
        }
        let (held, kept) = &mut self.held[entry as usize];
        *held += u64::from(answer.is_held);
        *kept += u64::from(answer.is_held && !answer.is_short);
        if part.is_counted {
            self.prompts.add(answer.asked.prompt, answer.counted.prompt, PROMPT_SLACK);
            self.outputs.add(answer.asked.output, answer.counted.output, 0.0);
            self.cached += u64::from(answer.cached.unwrap_or(0));
        }
    }

    /// For each model, whether it has been seen to keep to the lengths that it is asked for.
    pub fn keep_lengths(&self) -> impl Iterator<Item = bool> {
        self.held.iter().map(|&(held, kept)| kept > 0 && kept * KEEPS_ONE_IN >= held)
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
        if is_measured {
            server.pressures.iter_mut().for_each(|record| record.add(reading, before));
        }
    }

    /// Gives the interval that is ending its tokens and its pressure.
    pub fn close_interval(&mut self, interval: &mut Interval) {
        let tally = std::mem::take(&mut self.interval);
        interval.tokens = Some(tally.report(interval.length_ns));
        interval.tallies.token_times = [tally.ttft, tally.itl, tally.tpot].map(|it| it.1.buckets());
        let records = self.servers.iter_mut().map(|it| std::mem::take(&mut it.pressures[0]));
        interval.pressure = records.filter_map(|record| record.pressure).reduce(Pressure::join);
    }

    pub fn of_fleet(&self, measured_ns: u64) -> Tokens {
        Tokens { turns: self.turns.report(), ..self.fleet.report(measured_ns) }
    }

    pub fn of_model(&self, entry: usize, measured_ns: u64) -> Tokens {
        self.models[entry].report(measured_ns)
    }

    pub fn of_server(&self, gpu: GpuId, measured_ns: u64) -> (Tokens, Option<Pressure>) {
        let unheard = ServerRecord::default();
        let server = self.servers.get(gpu.index()).unwrap_or(&unheard);
        (server.tally.report(measured_ns), server.pressures[1].pressure.clone())
    }
}

fn gaps_from(stream: &Stream, from: Time) -> impl Iterator<Item = u64> {
    stream.measured_gaps().filter(move |&(began, _)| began >= from).map(|(_, gap)| gap.ns())
}

/// An answer that began earlier is taken at the pace that it had from then on.
fn time_per_token_from(answer: &Answered, from: Time) -> Option<u64> {
    let (whole, stream) = (nanos(answer.time_per_token()?), answer.stream.as_ref()?);
    if stream.first >= from {
        return Some(whole);
    }
    let mean_gap = |from| {
        let (count, sum) = gaps_from(stream, from).fold((0, 0), |all, ns| (all.0 + 1, all.1 + ns));
        (sum > 0).then(|| sum as f64 / f64::from(count))
    };
    Some((whole as f64 * mean_gap(from)? / mean_gap(Time::ZERO)?).round() as u64)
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
