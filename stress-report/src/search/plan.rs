//! A search's settings, and what follows from them.

use std::time::Duration;

use super::{
    binomial::{BinomialTest, Decision},
    rates::{Rates, rounded},
};
use crate::Error;

const SHORTEST_PROBE: Duration = Duration::from_secs(2);
const SLOS_IN_A_PROBE: u32 = 100;
/// An SLO on tokens is far longer than a GPU's, so a probe gets fewer of them.
const TTFTS_IN_A_PROBE: u32 = 20;
/// With only an SLO on TPOT, this many tokens stand for a request.
const TOKENS_IN_A_REQUEST: u32 = 10;
const ANSWERS_TO_SETTLE: u32 = 5;
/// Requests that meet at a server delay each other for about this many times what one takes.
const REQUESTS_IN_A_BURST: u32 = 3;
const USUAL_CAP: Duration = Duration::from_secs(10);
const LOWEST_RATE: f64 = 1e-3;
const HIGHEST_RATE: f64 = 1e7;

/// How a [`Search`](super::Search) goes. Rates are requests a second.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SearchSettings {
    /// The percentage of requests that must meet the SLO: 99.
    pub percentile: f64,
    /// How sure a probe must be to pass or to fail, as a percentage: 99.
    pub confidence: f64,
    /// It ends when a rate that passed and one that did not are this close: 0.05, which is 5%.
    pub precision: f64,
    /// The first rate to try: 250, or 50 in each SLO if that is less.
    pub start_rate: Option<f64>,
    /// The lowest rate to try: one in 5 SLOs, or a quarter of the first if that is less.
    pub min_rate: Option<f64>,
    /// The highest rate to try: 10 million.
    pub max_rate: f64,
    /// When an undecided probe ends: after 10 s, or longer where the SLO or a low rate needs it.
    pub probe_cap: Option<Duration>,
    /// The SLO on the first token to which the probes' policy holds requests, if there is one.
    pub slo_ttft: Option<Duration>,
    /// The same for the time for each later token.
    pub slo_tpot: Option<Duration>,
    /// What one request takes on an idle server. The search then starts no higher than half of what
    /// `servers` could do one request at a time, and climbs in brief probes.
    pub lone_request: Option<Duration>,
    /// How many there are: 1.
    pub servers: usize,
    /// When to end with the bounds that have been found: never.
    pub time_limit: Option<Duration>,
    /// If the probes replay a trace: its requests, all of which a pass takes, and its own rate.
    pub trace: Option<(u64, f64)>,
}

impl Default for SearchSettings {
    fn default() -> Self {
        Self {
            percentile: 99.0,
            confidence: 99.0,
            precision: 0.05,
            start_rate: None,
            min_rate: None,
            max_rate: HIGHEST_RATE,
            probe_cap: None,
            slo_ttft: None,
            slo_tpot: None,
            lone_request: None,
            servers: 1,
            time_limit: None,
            trace: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The SLO that sets the pace: that on tokens, if there is one.
    pub slo: Duration,
    pub whole: Option<Duration>,
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    pub percentile: f64,
    pub test: BinomialTest,
    pub rates: Rates,
    /// No probe is shorter.
    pub shortest: Duration,
    pub lone_request: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub trace: Option<(u64, f64)>,
    cap: Option<Duration>,
}

impl Plan {
    pub fn new(slo: Duration, settings: &SearchSettings) -> Result<Self, Error> {
        let &SearchSettings { percentile, confidence, precision, max_rate: max, .. } = settings;
        let within = |setting, value: f64, least, most| {
            let problem = format!("must be from {least} to {most}, not {value}");
            (least..=most)
                .contains(&value)
                .then_some(value)
                .ok_or(Error::Setting { setting, problem })
        };
        // A fraction such as 0.99 is refused, since it would pass nearly anything.
        within("percentile", percentile, 50.0, 99.999)?;
        within("confidence", confidence, 50.0, 99.999)?;
        let rate = |setting, rate, least| within(setting, rate, least, HIGHEST_RATE);
        let lowest = rate("min-rate", settings.min_rate.unwrap_or(LOWEST_RATE), LOWEST_RATE)?;
        rate("max-rate", max, rate("start-rate", settings.start_rate.unwrap_or(lowest), lowest)?)?;

        let refuse =
            |setting, problem: &str| Err(Error::Setting { setting, problem: problem.into() });
        let (whole, ttft, tpot) =
            (Some(slo).filter(|it| !it.is_zero()), settings.slo_ttft, settings.slo_tpot);
        let on_tokens = ttft.or(tpot.map(|time| time.saturating_mul(TOKENS_IN_A_REQUEST)));
        let (slo, count) = on_tokens.map_or((slo, SLOS_IN_A_PROBE), |slo| (slo, TTFTS_IN_A_PROBE));
        let shortest = SHORTEST_PROBE.max(slo.saturating_mul(count));
        if slo.is_zero() {
            let setting =
                [(ttft, "slo-ttft"), (tpot, "slo-tpot")].into_iter().find(|it| it.0.is_some());
            return refuse(setting.map_or("slo", |it| it.1), "must be over 0");
        } else if precision.is_nan() || precision < 0.001 {
            return refuse("precision", "must be at least 0.1%");
        } else if settings.time_limit == Some(Duration::ZERO) {
            return refuse("time-limit", "must be over 0");
        } else if settings.probe_cap.is_some_and(|cap| cap < shortest) {
            let least = humantime::format_duration(shortest);
            return refuse(
                "probe-cap",
                &format!("must be at least 2s and {count} SLOs, which is {least}"),
            );
        }

        let in_each_slo = |count: f64| rounded(count / slo.as_secs_f64());
        let usual = settings.trace.map_or(in_each_slo(50.0).min(250.0), |(_, rate)| rate);
        let gentle = |time: Duration| rounded(0.5 * settings.servers as f64 / time.as_secs_f64());
        let usual = settings.lone_request.map(gentle).map_or(usual, |rate| rate.min(usual));
        let start = settings.start_rate.unwrap_or(usual.clamp(lowest, max));
        // So slow that requests hardly ever meet, and a miss is no fault of the rate.
        let min = settings.min_rate.unwrap_or(in_each_slo(0.2).min(start / 4.0).max(LOWEST_RATE));
        let test = BinomialTest::new(percentile / 100.0, confidence / 100.0);
        let rates = Rates { min, start, max, precision };
        Ok(Self {
            slo,
            whole,
            ttft,
            tpot,
            percentile,
            test,
            rates,
            shortest,
            lone_request: settings.lone_request,
            time_limit: settings.time_limit,
            trace: settings.trace,
            cap: settings.probe_cap,
        })
    }

    /// An LLM server has not settled at a rate until several answers' time has passed, which its
    /// SLO does not tell. A cap of the user's holds regardless.
    pub fn is_settled(&self, elapsed: Duration, latency: Duration) -> bool {
        self.ttft.or(self.tpot).is_none()
            || elapsed >= latency.saturating_mul(ANSWERS_TO_SETTLE)
            || self.cap.is_some_and(|cap| elapsed >= cap)
    }

    fn trace_requests(&self) -> u64 {
        self.trace.map_or(0, |(requests, _)| requests)
    }

    pub fn fewest_to_pass(&self) -> u64 {
        self.test.fewest_to_pass().max(self.trace_requests())
    }

    /// A part of a trace cannot pass, and fails only with more misses than the whole may have.
    pub fn decide(&self, requests: u64, misses: u64) -> Decision {
        match self.test.decide(requests.max(self.trace_requests()), misses) {
            Decision::Pass if requests < self.trace_requests() => Decision::Undecided,
            decision => decision,
        }
    }

    /// For how long misses may have one cause, where a request was seen to take `latency`.
    pub fn burst(&self, latency: Duration) -> Duration {
        latency.max(self.lone_request.unwrap_or_default()).saturating_mul(REQUESTS_IN_A_BURST)
    }

    /// Whether a pass at this rate takes so long that it is worth a brief look first.
    pub fn is_slow(&self, rate: f64) -> bool {
        let seconds = self.fewest_to_pass() as f64 / rate;
        self.lone_request.is_some() && seconds > USUAL_CAP.max(self.shortest).as_secs_f64()
    }

    /// By default long enough to pass with one miss, however low the rate.
    pub fn cap(&self, rate: f64) -> Duration {
        let requests =
            (1.6 * self.test.fewest_to_pass() as f64).max(1.1 * self.trace_requests() as f64);
        let enough = Duration::from_secs_f64((requests / rate).ceil());
        self.cap.unwrap_or(USUAL_CAP.max(self.shortest.saturating_mul(3) / 2).max(enough))
    }

    /// The same for a server's probe that only one burst keeps from passing.
    pub fn cap_after_a_burst(&self, rate: f64) -> Duration {
        let is_raised = self.lone_request.is_some() && self.cap.is_none();
        self.cap(rate).saturating_mul(if is_raised { 3 } else { 1 })
    }
}
