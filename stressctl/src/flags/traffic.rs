//! The flags of open-loop load.

use std::time::Duration;

use clap::Args;
use serde::Serialize;
use stress_controller::{
    policies::{Arrivals, OpenLoop, OpenLoopBuilder, Popularity},
    print::Count,
};
use stress_launch::Failure;
use stress_trace::{self as trace, Layout, Trace};

use super::{
    LoadFlags, RunFlags,
    share::Portion,
    slos::SloFlags,
    values::{Span, Spelled},
};
use crate::terminal::say;

/// So that a trace's last request falls within the measured period.
const PAST_THE_LAST: Duration = Duration::from_millis(1);
/// So that a trace of one moment leaves time to measure something.
const SHORTEST_REPLAY: Duration = Duration::from_millis(100);
const USUAL_MAX_BACKLOG: u32 = 100_000;

/// Those that only a run has. A search picks its own rates.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Open loop")]
#[serde(rename_all = "kebab-case")]
pub struct OpenLoopFlags {
    /// Offer N requests a second over the fleet, instead of keeping every GPU busy
    #[arg(long, value_name = "N", conflicts_with_all = ["no_infer", "ColumnFlags"])]
    pub rate: Option<f64>,
    /// Replay the arrivals in this CSV or JSON lines file, with no warm-up and to its end unless told otherwise
    #[arg(long, value_name = "FILE", conflicts_with_all = ["rate", "arrivals", "no_infer"])]
    pub trace: Option<String>,
    /// Replay the trace X times as fast [default: 1]
    #[arg(long, value_name = "X", requires = "trace", conflicts_with = "rate")]
    pub speed: Option<f64>,
    #[command(flatten)]
    #[serde(flatten)]
    pub columns: ColumnFlags,
    /// Load what fits before the first request
    #[arg(long)]
    pub preload: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: TrafficFlags,
}

/// What a trace's columns hold, where their names do not say.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Open loop")]
#[serde(rename_all = "kebab-case")]
pub struct ColumnFlags {
    /// The trace's times, in min, s, ms, us or ns if numbers. Twice for a date and a time of day
    #[arg(long, value_name = "NAME[:UNIT]", requires = "trace")]
    pub time_column: Vec<String>,
    /// The trace's models, or '' for none. Several are joined
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub model_column: Vec<String>,
    /// How many requests each of the trace's rows stands for, or '' for one
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub count_column: Option<String>,
    /// Spread each row's count over this long [default: the least gap between the trace's times]
    #[arg(long, value_name = "T", requires = "trace")]
    pub count_interval: Option<Span>,
    /// How long each request took, if the trace's times are ends, or '' if they are not
    #[arg(long, value_name = "NAME[:UNIT]", requires = "trace")]
    pub duration_column: Option<String>,
    /// For LLM servers, each request's prompt tokens, or '' for none
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub prompt_column: Option<String>,
    /// For LLM servers, each request's output tokens, or '' for none
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub output_column: Option<String>,
    /// For LLM servers, each request's prompt, messages or hash_ids, or '' for none
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub text_column: Option<String>,
}

impl ColumnFlags {
    /// Gives the servers the trace's prompts, and also returns how many those are.
    pub fn read(
        &self,
        path: &str,
        traffic: &TrafficFlags,
        load: &mut LoadFlags,
    ) -> Result<(Trace, usize), Failure> {
        let mut trace = Trace::read(path.as_ref(), &self.layout(load), load.seed)
            .map_err(|error| unfit_trace(path, error))?;
        if traffic.popularity.is_some() && !trace.has_unnamed {
            return Err(unfit_trace(
                path,
                "it gives each request's model, so --popularity has nothing to pick",
            ));
        }
        let prompts = std::mem::take(&mut trace.prompts);
        let count = prompts.len();
        load.for_servers = load.for_servers.take().map(|servers| servers.trace_prompts(prompts));
        Ok((trace, count))
    }

    fn layout(&self, load: &LoadFlags) -> Layout {
        let llm = &load.servers.llm;
        // A length that a flag gives, or that these workers have no use for, is not looked for.
        let column = |named: &Option<String>, is_settled: bool| {
            named.clone().or((is_settled || load.for_servers.is_none()).then(String::new))
        };
        let has_prompts = llm.prompt_tokens.is_some() || llm.prompts.is_some();
        Layout {
            time: self.time_column.clone(),
            model: self.model_column.clone(),
            count: self.count_column.clone(),
            duration: self.duration_column.clone(),
            count_interval: self.count_interval.map(|span| span.0),
            prompt: column(&self.prompt_column, has_prompts),
            text: column(
                &self.text_column,
                has_prompts || llm.prefix_tokens.is_some() || llm.turns.is_some(),
            ),
            output: column(&self.output_column, llm.output_tokens.is_some()),
        }
    }
}

/// Unset ones stay unset in the stored settings, so that a closed loop's can be run again.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Open loop")]
#[serde(rename_all = "kebab-case")]
pub struct TrafficFlags {
    #[command(flatten)]
    #[serde(flatten)]
    pub slos: SloFlags,
    /// poisson, constant, or gamma:CV for bursts [default: poisson]
    #[arg(long, value_name = "KIND")]
    pub arrivals: Option<Spelled<Arrivals>>,
    /// uniform or zipf:S, over the model copies [default: uniform]
    #[arg(long, value_name = "KIND")]
    pub popularity: Option<Spelled<Popularity>>,
    /// Drop requests while this many are waiting [default: 100000]
    #[arg(long, value_name = "N")]
    pub max_backlog: Option<u32>,
}

impl TrafficFlags {
    pub fn apply(&self, builder: OpenLoopBuilder, load: &LoadFlags) -> OpenLoopBuilder {
        let mut builder = builder
            .arrivals(self.arrivals.as_ref().map(|kind| kind.0).unwrap_or_default())
            .popularity(self.popularity.as_ref().map(|kind| kind.0).unwrap_or_default())
            .max_loads(load.max_loads)
            .batch(load.batch)
            .churn(!load.no_churn);
        let [slo, ttft, tpot] = self.slos.limits();
        builder = slo.into_iter().fold(builder, OpenLoopBuilder::slo);
        builder = ttft.into_iter().fold(builder, OpenLoopBuilder::slo_ttft);
        builder = tpot.into_iter().fold(builder, OpenLoopBuilder::slo_tpot);
        builder = load.max_infers.into_iter().fold(builder, OpenLoopBuilder::max_infers);
        builder = self.max_backlog.into_iter().fold(builder, OpenLoopBuilder::max_backlog);
        load.max_resident.into_iter().fold(builder, OpenLoopBuilder::max_resident)
    }
}

impl RunFlags {
    /// The open loop that the flags ask for, if they do.
    pub fn open_loop(&mut self, portion: Portion) -> Result<Option<OpenLoop>, Failure> {
        self.open_loop.traffic.slos.check(self.fleet.timeout, &mut self.load)?;
        let builder = match (self.open_loop.rate, self.open_loop.trace.clone()) {
            (Some(rate), _) => OpenLoop::at_rate(portion.of(rate)),
            (None, Some(path)) => self.replay(&path, portion)?,
            (None, None) => {
                self.load.max_infers.get_or_insert(super::USUAL_MAX_INFERS);
                return self.open_loop.refuse_strays().map(|()| None);
            }
        };
        let mut builder = self.open_loop.traffic.apply(builder, &self.load);
        if !portion.is_whole() {
            let most = self.open_loop.traffic.max_backlog.unwrap_or(USUAL_MAX_BACKLOG);
            builder = builder.max_backlog(portion.of_count(most.into()) as u32);
        }
        Ok(Some(builder.preload(self.open_loop.preload || self.load.no_churn).build()?))
    }

    /// Reads the trace, and has the run end no later than it does.
    fn replay(&mut self, path: &str, portion: Portion) -> Result<OpenLoopBuilder, Failure> {
        let speed = self.open_loop.speed.unwrap_or(1.0);
        if !(1e-6..=1e9).contains(&speed) {
            return Err(Failure::bad_input(format!(
                "--speed must be from 0.000001 to a billion, not {speed}"
            )));
        }
        let (mut trace, _) =
            self.open_loop.columns.read(path, &self.open_loop.traffic, &mut self.load)?;
        let whole = whole_milliseconds(trace::replayed(trace.seconds, speed))
            .saturating_add(PAST_THE_LAST)
            .max(SHORTEST_REPLAY);
        say(describe(&trace, Some(whole)));
        let Some(measured) = whole.checked_sub(self.length.warmup.0).filter(|left| !left.is_zero())
        else {
            return Err(unfit_trace(
                path,
                format!("it takes {}, all of it within --warmup", Span(whole)),
            ));
        };
        self.length.duration.0 =
            Some(self.length.duration.0.map_or(measured, |asked| asked.min(measured)));
        let names = std::mem::take(&mut trace.model_names);
        Ok(OpenLoop::replaying(portion.requests(trace.arrivals(speed))).model_names(names))
    }
}

pub fn unfit_trace(path: &str, problem: impl std::fmt::Display) -> Failure {
    Failure::bad_input(format!("--trace {path:?}: {problem}"))
}

fn whole_milliseconds(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis().try_into().unwrap_or(u64::MAX))
}

/// One line on what was understood, so that a misreading shows before its figures do.
pub fn describe(trace: &Trace, replay: Option<Duration>) -> String {
    let counted = |count: u64, noun: &str| {
        format!("{} {noun}{}", Count(count), if count == 1 { "" } else { "s" })
    };
    let models = match (trace.models as u64, trace.has_unnamed) {
        (0, _) => "no named model".into(),
        (models, true) => counted(models, "model") + " and some unnamed",
        (models, false) => counted(models, "model"),
    };
    // To the nearest millisecond.
    let length = whole_milliseconds(trace::replayed(trace.seconds + 0.0005, 1.0));
    format!(
        "the trace has {} for {models} over {}{}: {}",
        counted(trace.requests, "request"),
        Span(length),
        replay.map(|it| format!(", and takes {} at this speed", Span(it))).unwrap_or_default(),
        trace.understood.join("; ")
    )
}

impl OpenLoopFlags {
    fn refuse_strays(&self) -> Result<(), Failure> {
        let given = [
            ("arrivals", self.traffic.arrivals.is_some()),
            ("popularity", self.traffic.popularity.is_some()),
            ("max-backlog", self.traffic.max_backlog.is_some()),
            ("preload", self.preload),
        ];
        super::refuse_given(&given, "open-loop load: add --rate or --trace")
    }
}
