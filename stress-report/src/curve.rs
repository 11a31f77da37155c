//! Throughput against latency, over closed loops of growing concurrency.

pub(crate) mod page;
mod point;
mod table;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stress_controller::report::{Summary, Verdict};

pub(crate) use self::point::Point;
use crate::{Error, files, json, report::REPORT, stored::folder_of};

pub(crate) const JSON: &str = "concurrency.json";
const CSV: &str = "concurrency.csv";
const CHART: &str = "concurrency.svg";
const HIGHEST_CHOSEN: u32 = 4096;
/// Twice the concurrency for less than this factor of throughput is no gain.
const LEAST_GAIN: f64 = 1.1;
/// Throughputs that differ by less than this factor are as good as each other.
const AS_GOOD: f64 = 1.02;
/// The SLO's limit is narrowed until the concurrencies on its two sides are this close.
const PRECISION: f64 = 1.25;

/// The points of `stressctl sweep concurrency`. It prints as their table.
///
/// It can pick each concurrency. The caller does the running, in real or virtual time.
#[derive(Debug, Serialize, Deserialize)]
pub struct Curve {
    verdict: Verdict,
    /// The concurrency with the most throughput for its latency, unless that is the highest tried.
    pub(crate) knee: Option<u32>,
    /// The lowest concurrency with the most throughput within the SLO.
    pub(crate) best: Option<u32>,
    /// The percentage of a point's requests that must be met, if there is an SLO.
    pub(crate) percentile: Option<f64>,
    pub(crate) settings: Value,
    /// By concurrency.
    pub(crate) points: Vec<Point>,
}

impl Curve {
    /// The files that [`save`](Self::save) writes.
    pub const FILES: [&str; 4] = [JSON, CSV, CHART, REPORT];

    /// With a `percentile`, a point is within the SLO if that percentage of its requests is met.
    /// `settings` are stored with the points.
    pub fn new(percentile: Option<f64>, settings: Value) -> Self {
        let (verdict, points) = (Verdict::Incomplete, Vec::new());
        Self { verdict, knee: None, best: None, percentile, settings, points }
    }

    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        json::read(&folder_of(path).join(JSON))
    }

    /// Where, in the curve's folder, a point's run is to be stored.
    pub fn point_folder(folder: &Path, concurrency: u32) -> PathBuf {
        folder.join(format!("concurrency-{concurrency}"))
    }

    /// The concurrency to try next: twice the last until that gains nothing, and then those that
    /// narrow down the SLO's limit.
    pub fn next_concurrency(&self) -> Option<u32> {
        let doublings =
            Vec::from_iter(self.points.iter().filter(|it| it.concurrency.is_power_of_two()));
        let Some(&last) = doublings.last() else { return Some(1) };
        let flat =
            doublings.windows(2).rev().take_while(|pair| !self.gains(pair[0], pair[1], LEAST_GAIN));
        // One flat step may be chance, unless the SLO is missed as well.
        let enough = if last.within_slo == Some(false) { 1 } else { 2 };
        if last.verdict == Verdict::Pass
            && flat.count() < enough
            && last.concurrency < HIGHEST_CHOSEN
        {
            return Some(2 * last.concurrency);
        }
        let place = self.points.iter().rposition(|it| it.within_slo == Some(true))?;
        let (within, beyond) = (&self.points[place], self.points.get(place + 1)?);
        let (low, high) = (within.concurrency, beyond.concurrency);
        let is_wide = high > low + 1 && f64::from(high) > PRECISION * f64::from(low);
        (is_wide && self.gains(within, beyond, AS_GOOD)).then_some(low.midpoint(high))
    }

    /// Adds the run that had this many Infers outstanding on each GPU.
    pub fn record(&mut self, concurrency: u32, summary: &Summary) {
        self.points.retain(|it| it.concurrency != concurrency);
        self.points.push(Point::new(concurrency, summary, self.percentile));
        self.points.sort_by_key(|it| it.concurrency);

        let sound = self.points.iter().filter(|it| it.verdict == Verdict::Pass);
        let sound = Vec::from_iter(sound.filter_map(|it| Some((it, self.throughput(it)?))));
        // In a closed loop, latency is concurrency over throughput.
        let for_its_latency = |&(it, rate): &(&Point, f64)| rate * rate / f64::from(it.concurrency);
        let knee = sound.iter().max_by(|a, b| for_its_latency(a).total_cmp(&for_its_latency(b)));
        let highest = self.points.last().map(|it| it.concurrency);
        let knee = knee.map(|(it, _)| it.concurrency).filter(|&it| Some(it) != highest);

        let mut within = sound.iter().filter(|(it, _)| it.within_slo == Some(true));
        let most = within.clone().map(|&(_, rate)| rate).fold(0.0, f64::max);
        self.best = within.find(|&&(_, rate)| AS_GOOD * rate >= most).map(|(it, _)| it.concurrency);
        self.knee = knee;
    }

    /// Whether no point has been recorded.
    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }

    /// Says that no point is to follow.
    pub fn conclude(&mut self) {
        let has_passed = self.points.iter().all(|it| it.verdict == Verdict::Pass)
            && (self.percentile.is_none() || self.best.is_some());
        self.verdict = if has_passed { Verdict::Pass } else { Verdict::Fail };
    }

    /// Incomplete until it is concluded. Then a pass if every point passed and, where there is an
    /// SLO, one is within it.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Stores the points so far, with a chart and a report.
    pub fn save(&self, folder: &Path) -> Result<(), Error> {
        json::write(&folder.join(JSON), self)?;
        files::replace_csv(&folder.join(CSV), self.csv_rows())?;
        files::replace(&folder.join(CHART), page::main_chart(&[("", self)]))?;
        files::replace(&folder.join(REPORT), page::render(self))
    }

    /// Whether its throughput is in tokens. Otherwise it is in requests.
    pub(crate) fn counts_tokens(&self) -> bool {
        let mut served = self.points.iter().filter(|it| it.latency_ns.is_some()).peekable();
        served.peek().is_some() && served.all(|it| it.output_per_second.is_some())
    }

    pub(crate) fn throughput(&self, point: &Point) -> Option<f64> {
        point.throughput(self.counts_tokens())
    }

    pub(crate) fn point(&self, concurrency: Option<u32>) -> Option<&Point> {
        self.points.iter().find(|it| Some(it.concurrency) == concurrency)
    }

    fn gains(&self, from: &Point, to: &Point, factor: f64) -> bool {
        self.throughput(to) > Some(factor * self.throughput(from).unwrap_or(0.0))
    }
}
