//! An interval's histograms and outcomes, for a metrics exporter.

use clockwork_proto::ActionKind;

use super::{Recorder, index};
use crate::{report::tallies::Tallies, stats::tally::Percentiles, types::Outcome};

impl Recorder {
    pub fn unanswered(&mut self, kind: ActionKind, outcome: Outcome) {
        self.unanswered[index(kind)].count(outcome);
    }

    /// Those of the interval that is ending.
    pub fn take_tallies(&mut self) -> Tallies {
        let times = self.interval.as_ref().map(|kinds| {
            kinds.each_ref().map(|kind| kind.percentiles.each_ref().map(Percentiles::buckets))
        });
        let requests = self.requests.as_ref().map(|counter| counter.latency_buckets());
        Tallies {
            times: times.unwrap_or_default(),
            request_latency: requests.unwrap_or_default(),
            unanswered: std::mem::take(&mut self.unanswered),
            ..Default::default()
        }
    }
}
