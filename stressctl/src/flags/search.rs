//! A search's flags.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use stress_launch::Failure;
use stress_report::{Search, SearchSettings};

use super::{
    FleetFlags, LoadFlags, VerdictFlags,
    traffic::{ColumnFlags, TrafficFlags},
    values::{RunLength, Share, Span},
};

#[derive(Args, Clone, Debug, Serialize)]
#[command(mut_arg("no_infer", |flag| flag.hide(true)))]
#[serde(rename_all = "kebab-case")]
pub struct SearchFlags {
    /// This percentage of requests must meet the SLO
    #[arg(long, value_name = "P", default_value_t = 99.0, value_parser = percentage)]
    pub percentile: f64,
    /// How sure of that a probe must be to pass, or of the opposite to fail, as a percentage
    #[arg(long, value_name = "P", default_value_t = 99.0, value_parser = percentage)]
    pub confidence: f64,
    /// Stop when a rate that passed and one that did not are this close
    #[arg(long, value_name = "SHARE", default_value = "5%")]
    pub precision: Share,
    /// The first rate to try [default: 250, or 50 in each SLO if that is less; a trace's own rate; on
    /// servers at most half of what they do one request at a time]
    #[arg(long, value_name = "N")]
    pub start_rate: Option<f64>,
    /// Try no rate under this [default: one in 5 SLOs]
    #[arg(long, value_name = "N")]
    pub min_rate: Option<f64>,
    /// Try no rate over this
    #[arg(long, value_name = "N", default_value_t = SearchSettings::default().max_rate)]
    pub max_rate: f64,
    /// End a probe that is still undecided after this long [default: 10s, or longer where the
    /// SLO or a low rate needs it]
    #[arg(long, value_name = "T")]
    pub probe_cap: Option<Span>,
    /// End after this long with the bounds found so far, or `forever` [default: 15m on servers, and
    /// otherwise forever]
    #[arg(long, value_name = "T")]
    pub time_limit: Option<RunLength>,
    /// Replay this trace in each probe, and find the highest speed at which it meets the SLO
    #[arg(long, value_name = "FILE", conflicts_with = "arrivals")]
    pub trace: Option<String>,
    /// Discard this much of each probe
    #[arg(long, value_name = "T", default_value = "500ms")]
    pub warmup: Span,
    /// Store search.json, search.svg and report.html in this folder
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    pub out: Option<PathBuf>,
    /// Replace an earlier search's results
    #[arg(long)]
    #[serde(skip)]
    pub overwrite: bool,
    /// off, error, warn, info or debug [default: warn, or $RUST_LOG]
    #[arg(long, value_name = "LEVEL")]
    #[serde(skip)]
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: TrafficFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub columns: ColumnFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub fleet: FleetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub load: LoadFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub verdict: VerdictFlags,
}

/// `99`, `99%` or `p99`.
pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_start_matches(['p', 'P']).trim_end_matches('%');
    number.parse().map_err(|_| "expected a percentage from 50 to 99.999, such as 99 or 99.9")
}

impl SearchFlags {
    pub fn settings(&self) -> Result<SearchSettings, Failure> {
        let [_, ttft, tpot] = self.traffic.slos.limits();
        if !self.traffic.slos.are_given() {
            return Err(Failure::bad_input(
                "a search needs an --slo over 0, such as --slo 15ms, or --slo-ttft or --slo-tpot",
            ));
        }
        if self.load.no_infer {
            return Err(Failure::bad_input("--no-infer: a search's requests are Infers"));
        }
        let mut settings = SearchSettings::default();
        (settings.percentile, settings.confidence) = (self.percentile, self.confidence);
        (settings.min_rate, settings.max_rate) = (self.min_rate, self.max_rate);
        (settings.start_rate, settings.precision) = (self.start_rate, self.precision.0);
        settings.probe_cap = self.probe_cap.map(|cap| cap.0);
        (settings.slo_ttft, settings.slo_tpot) = (ttft, tpot);
        settings.time_limit = self.time_limit.and_then(|limit| limit.0);
        self.search(&settings).map(|_| settings)
    }

    pub fn search(&self, settings: &SearchSettings) -> Result<Search, Failure> {
        Search::new(self.traffic.slos.limits()[0].unwrap_or_default(), settings)
            .map_err(|error| Failure::bad_input(format!("--{error}")))
    }
}
