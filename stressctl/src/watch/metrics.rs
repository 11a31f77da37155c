//! The board as Prometheus's text.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};
use stress_controller::{
    findings::Severity,
    print::printable,
    report::{Verdict, tallies::Buckets},
};

use super::{
    board::{Board, FACTS, Gpu, Histogram, SharedBoard, State, Totals},
    tokens::TokenTotals,
};

const ACTIONS: [&str; 3] = ["load", "infer", "evict"];
const OUTCOMES: [&str; 4] = ["succeeded", "failed", "timed_out", "lost"];
const LABEL_CHARS: usize = 100;

pub fn render(board: &SharedBoard) -> Result<String, fmt::Error> {
    let (mut registry, mut text) = (Registry::with_prefix("stressctl"), String::new());
    registry.register_collector(Box::new(Metrics(board.clone())));
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

struct Metrics(SharedBoard);

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (board, mut families) = (self.0.read(), Families(encoder));
        families.of_the_run(&board)?;
        families.of_the_fleet(&board)?;
        families.of_tokens(&board.tokens)?;
        families.of_each_gpu(&board)
    }
}

trait Sample {
    const TYPE: MetricType;

    fn write(&self, encoder: MetricEncoder) -> fmt::Result;
}

struct Counter(f64);
struct Gauge(f64);

impl Sample for Counter {
    const TYPE: MetricType = MetricType::Counter;

    fn write(&self, mut encoder: MetricEncoder) -> fmt::Result {
        encoder.encode_counter::<NoLabelSet, _, u64>(&self.0, None)
    }
}

impl Sample for Gauge {
    const TYPE: MetricType = MetricType::Gauge;

    fn write(&self, mut encoder: MetricEncoder) -> fmt::Result {
        encoder.encode_gauge(&self.0)
    }
}

impl Sample for &Histogram {
    const TYPE: MetricType = MetricType::Histogram;

    fn write(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let bounds = Buckets::bounds_ns().map(|ns| ns as f64 / 1e9).into_iter();
        let buckets = Vec::from_iter(bounds.chain([f64::INFINITY]).zip(self.buckets.0));
        let count = self.buckets.0.iter().sum();
        encoder.encode_histogram::<NoLabelSet>(self.sum_ns / 1e9, count, &buckets, None)
    }
}

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn add<L: EncodeLabelSet, S: Sample>(
        &mut self,
        (name, help): (&str, &str),
        samples: impl IntoIterator<Item = (L, S)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, S::TYPE)?;
        samples.into_iter().try_for_each(|(labels, it)| it.write(family.encode_family(&labels)?))
    }

    fn add_one<S: Sample>(&mut self, (name, help): (&str, &str), sample: Option<S>) -> fmt::Result {
        let encoder = self.0.encode_descriptor(name, help, None, S::TYPE)?;
        sample.map_or(Ok(()), |sample| sample.write(encoder))
    }

    fn of_the_run(&mut self, board: &Board) -> fmt::Result {
        let now = match (board.verdict, board.measured_from) {
            (Some(Verdict::Pass), _) => "pass",
            (Some(_), _) => "fail",
            (None, Some(_)) => "running",
            (None, None) => "connecting",
        };
        let states = ["connecting", "running", "pass", "fail"];
        self.add(
            ("run_state", "1 for the state that the run is in."),
            states.map(|state| ([("state", state)], Gauge(u8::from(state == now).into()))),
        )?;
        self.add_one(
            ("measured_seconds", "How much of the measured period the figures cover."),
            Some(Gauge(board.last_interval.end_ns as f64 / 1e9)),
        )?;
        self.add_one(
            ("planned_seconds", "How long the measured period is to be."),
            board.plan.duration.map(|length| Gauge(length.as_secs_f64())),
        )?;
        self.add_one(
            ("missed_intervals", "Intervals that the counters lack, since they fell behind."),
            Some(Counter(board.missed_intervals as f64)),
        )?;

        let mut findings = BTreeMap::<_, f64>::new();
        for it in &board.findings {
            let severity = if it.severity == Severity::Failure { "failure" } else { "warning" };
            *findings.entry((it.kind, severity, it.worker.as_deref(), it.gpu)).or_default() += 1.0;
        }
        let findings = findings.into_iter().map(|((kind, severity, worker, gpu), count)| {
            let kind = [("kind", kind.to_string()), ("severity", severity.into())];
            ((kind, place(worker.unwrap_or_default(), gpu)), Gauge(count))
        });
        self.add(("findings", "What has been found so far, and where."), findings)
    }

    fn of_the_fleet(&mut self, board: &Board) -> fmt::Result {
        let by_action = || ACTIONS.into_iter().zip(&board.totals);
        let actions = by_action().flat_map(|(action, totals)| {
            OUTCOMES.into_iter().zip(totals.outcomes).map(move |(outcome, count)| {
                ([("action", action), ("outcome", outcome)], Counter(count as f64))
            })
        });
        self.add(("actions", "Actions that ended in the measured period."), actions)?;
        let histograms = |pick: fn(&Totals) -> &Histogram| {
            by_action().map(move |(action, totals)| ([("action", action)], pick(totals)))
        };
        self.add(
            ("action_duration_seconds", "From submission to result, of actions that succeeded."),
            histograms(|totals| &totals.e2e),
        )?;
        self.add(
            ("action_device_seconds", "The device time that workers reported."),
            histograms(|totals| &totals.device),
        )?;

        let fates =
            ["met", "missed", "dropped"].into_iter().zip(board.requests.into_iter().flatten());
        self.add(
            ("requests", "Open-loop requests that have ended."),
            fates.map(|(outcome, count)| ([("outcome", outcome)], Counter(count as f64))),
        )?;
        self.add_one(
            ("request_duration_seconds", "From when a request was due until it was served."),
            board.requests.map(|_| &board.request_latency),
        )?;
        let counts = State::ALL.into_iter().zip(board.counts());
        self.add(
            ("gpus", "GPUs in each state. A worker that lists none counts as one that is missing."),
            counts.map(|(state, count)| ([("state", state.name())], Gauge(count as f64))),
        )
    }

    fn of_tokens(&mut self, totals: &TokenTotals) -> fmt::Result {
        let Some(answers) = totals.answers else { return Ok(()) };
        for (about, count) in [
            (("answers", "LLM answers that ended properly."), Some(answers)),
            (("short_answers", "Those that ended before their length."), Some(totals.short)),
            (("unmeasured_answers", "Those whose tokens came together."), Some(totals.unmeasured)),
            (("input_tokens", "Their prompts' tokens."), totals.counted[0]),
            (("output_tokens", "Their tokens."), totals.counted[1]),
        ] {
            self.add_one(about, count.map(|count| Counter(count as f64)))?;
        }
        let histograms = [
            ("ttft_seconds", "From when a request was due until its first token."),
            ("itl_seconds", "Each gap between two chunks."),
            ("tpot_seconds", "Each answer's time for a token after the first."),
        ];
        for (about, histogram) in histograms.into_iter().zip(&totals.times) {
            self.add_one(about, Some(histogram))?;
        }
        self.add_one(
            ("server_queue_requests", "The longest queue that a server last reported."),
            totals.pressure.queue_max.map(Gauge),
        )?;
        self.add_one(
            ("server_kv_cache_ratio", "The fullest KV cache that a server last reported."),
            totals.pressure.kv_cache_max.map(Gauge),
        )
    }

    fn of_each_gpu(&mut self, board: &Board) -> fmt::Result {
        let states = board.workers.iter().flat_map(|worker| {
            worker.states().map(|(gpu, state)| {
                ((place(&worker.name, gpu), [("state", state.name())]), Gauge(1.0))
            })
        });
        self.add(("gpu_state", "1, with the GPU's state as a label."), states)?;

        let all =
            board.workers.iter().flat_map(|worker| worker.gpus.iter().map(move |it| (worker, it)));
        let listed = all.filter(|(_, (_, gpu))| gpu.is_listed);
        let gpus = || {
            listed.clone().map(|(worker, (&number, gpu))| (place(&worker.name, Some(number)), gpu))
        };
        let counters =
            |read: fn(&Gpu) -> f64| gpus().map(move |(at, gpu)| (at, Counter(read(gpu))));
        self.add(("gpu_infers", "Infers that succeeded."), counters(|gpu| gpu.infers as f64))?;
        self.add(
            ("gpu_errors", "Loads and Infers that failed, timed out or were lost."),
            counters(|gpu| gpu.errors as f64),
        )?;
        self.add(
            ("gpu_infer_device_seconds", "The device time of its Infers."),
            gpus()
                .filter(|it| it.1.infer_device_ns > 0.0)
                .map(|(at, gpu)| (at, Counter(gpu.infer_device_ns / 1e9))),
        )?;

        let cards = gpus().filter_map(|(at, gpu)| {
            let [names @ .., _, _] = &gpu.facts;
            let known = FACTS
                .into_iter()
                .zip(names)
                .filter_map(|(key, value)| Some((key, printable(value.as_ref()?, LABEL_CHARS))));
            Some(((at, Some(Vec::from_iter(known)).filter(|it| !it.is_empty())?), Gauge(1.0)))
        });
        self.add(("gpu_info", "1, with what identifies the card as labels."), cards)?;
        let sensor = |from_end: usize| {
            gpus().filter_map(move |(at, gpu)| {
                Some((at, Gauge(gpu.facts[FACTS.len() - from_end].as_ref()?.parse().ok()?)))
            })
        };
        self.add(("gpu_temperature_celsius", "As of the last saved summary."), sensor(2))?;
        self.add(("gpu_power_watts", "As of the last saved summary."), sensor(1))
    }
}

/// Prometheus takes an empty label for none.
fn place(worker: &str, gpu: Option<u32>) -> impl EncodeLabelSet {
    ([("worker", worker)], [("gpu", gpu)])
}
