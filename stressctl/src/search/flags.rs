//! A search's flags, and the plan that follows from them.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use serde::Serialize;

use super::{binomial::Test, ladder::Rates};
use crate::{
    exit::Failure,
    flags::{
        FleetFlags, LoadFlags, VerdictFlags,
        traffic::TrafficFlags,
        values::{Share, Span},
    },
};

const SHORTEST_PROBE: Duration = Duration::from_secs(2);
const SLOS_IN_A_PROBE: u32 = 100;
const USUAL_CAP: Duration = Duration::from_secs(10);
/// In the shortest probe, so that the backlog's trend shows.
const INTERVALS: u32 = 20;
const LOWEST_RATE: f64 = 1e-3;
const HIGHEST_RATE: f64 = 1e7;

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
    /// The first rate to try [default: 250, or 50 in each SLO if that is less]
    #[arg(long, value_name = "N")]
    pub start_rate: Option<f64>,
    /// Try no rate under this [default: one in 5 SLOs]
    #[arg(long, value_name = "N")]
    pub min_rate: Option<f64>,
    /// Try no rate over this
    #[arg(long, value_name = "N", default_value_t = HIGHEST_RATE)]
    pub max_rate: f64,
    /// End a probe that is still undecided after this long [default: 10s, or longer where the
    /// SLO or a low rate needs it]
    #[arg(long, value_name = "T")]
    pub probe_cap: Option<Span>,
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
    /// off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "warn")]
    #[serde(skip)]
    pub log_level: tracing::level_filters::LevelFilter,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: TrafficFlags,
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

/// A fraction such as 0.99 is refused, since it would pass nearly anything.
fn percentage(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_start_matches(['p', 'P']).trim_end_matches('%').parse().ok();
    number
        .filter(|number| (50.0..=99.999).contains(number))
        .ok_or_else(|| "expected a percentage from 50 to 99.999, such as 99 or 99.9".into())
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub slo: Duration,
    pub percentile: f64,
    pub test: Test,
    pub rates: Rates,
    /// No probe is shorter.
    pub shortest: Duration,
    cap: Option<Duration>,
}

impl Plan {
    pub fn interval(&self) -> Duration {
        self.shortest / INTERVALS
    }

    /// By default long enough to pass with one miss, however low the rate.
    pub fn cap(&self, rate: f64) -> Duration {
        let enough =
            Duration::from_secs_f64((1.6 * self.test.fewest_to_pass() as f64 / rate).ceil());
        self.cap.unwrap_or(USUAL_CAP.max(self.shortest * 3 / 2).max(enough))
    }
}

impl SearchFlags {
    pub fn plan(&self) -> Result<Plan, Failure> {
        let refuse = |problem: &str| Err(Failure::bad_input(problem));
        let Some(Span(slo)) = self.traffic.slo.filter(|slo| !slo.0.is_zero()) else {
            return refuse("a search needs an --slo over 0, such as --slo 15ms");
        };
        self.traffic.check(self.fleet.timeout)?;
        if self.load.no_infer {
            return refuse("--no-infer: a search's requests are Infers");
        }
        if self.precision.0 < 0.001 {
            return refuse("--precision must be at least 0.1%");
        }
        let shortest = SHORTEST_PROBE.max(slo.saturating_mul(SLOS_IN_A_PROBE));
        let cap = self.probe_cap.map(|cap| cap.0);
        if cap.is_some_and(|cap| cap < shortest) {
            return refuse(&format!(
                "--probe-cap: a probe lasts at least 2s and 100 SLOs, which is {}",
                Span(shortest)
            ));
        }
        let test = Test::new(self.percentile / 100.0, self.confidence / 100.0);
        Ok(Plan { slo, percentile: self.percentile, test, rates: self.rates(slo)?, shortest, cap })
    }

    fn rates(&self, slo: Duration) -> Result<Rates, Failure> {
        let given = [
            ("min-rate", self.min_rate),
            ("start-rate", self.start_rate),
            ("max-rate", Some(self.max_rate)),
        ];
        let mut floor = LOWEST_RATE;
        for (flag, rate) in given.into_iter().filter_map(|(flag, rate)| Some((flag, rate?))) {
            if !(floor..=HIGHEST_RATE).contains(&rate) {
                return Err(Failure::bad_input(format!(
                    "--{flag} must be from {floor} to {HIGHEST_RATE}, not {rate}"
                )));
            }
            floor = rate;
        }
        let in_each_slo = |count: f64| super::ladder::rounded(count / slo.as_secs_f64());
        let lowest = self.min_rate.unwrap_or(LOWEST_RATE);
        let start =
            self.start_rate.unwrap_or(in_each_slo(50.0).min(250.0).clamp(lowest, self.max_rate));
        // So slow that requests hardly ever meet, and a miss is no fault of the rate.
        let min = self.min_rate.unwrap_or(in_each_slo(0.2).min(start / 4.0).max(LOWEST_RATE));
        Ok(Rates { min, start, max: self.max_rate, precision: self.precision.0 })
    }
}
