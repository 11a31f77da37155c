//! Trouble that is plain the moment it happens, counted by place and cause.

use std::collections::BTreeMap;

use clockwork_proto::{ActionKind, Status};

use super::{Finding, Kind, Names};
use crate::{Time, print::Count};

/// A worker can make up statuses without end; further ones count with the last that has an entry.
const MAX_STATUSES_PER_PLACE: usize = 32;

/// A worker, by its index, and one of its GPUs or the whole of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub worker: u32,
    pub gpu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    Error(Status),
    Timeout,
    Disconnect,
    MissingWorker,
    MissingGpu,
    Protocol(&'static str),
    Ecc,
    Shrink,
    Stall,
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    NotRestored,
}

struct Incident {
    count: u64,
    first: Time,
    last: Time,
    sample: String,
    /// For a cache that shrank: the least that it held when full, and its size.
    pages: (u32, u32),
}

#[derive(Default)]
pub(super) struct Incidents(BTreeMap<(Place, Cause), Incident>);

impl Incidents {
    /// Returns whether it is the first of its place and cause.
    pub fn record(
        &mut self,
        place: Place,
        mut cause: Cause,
        now: Time,
        sample: impl FnOnce() -> String,
    ) -> bool {
        if matches!(cause, Cause::Error(_)) && !self.0.contains_key(&(place, cause)) {
            let mut statuses =
                self.0.range((place, Cause::Error(Status(i32::MIN)))..(place, Cause::Timeout));
            cause = statuses.nth(MAX_STATUSES_PER_PLACE - 1).map_or(cause, |(&(_, last), _)| last);
        }
        let first =
            || Incident { count: 0, first: now, last: now, sample: sample(), pages: (u32::MAX, 0) };
        let incident = self.0.entry((place, cause)).or_insert_with(first);
        (incident.count, incident.last) = (incident.count + 1, now);
        incident.count == 1
    }

    pub fn record_shrink(&mut self, place: Place, held: u32, total: u32, now: Time) -> bool {
        let is_first = self.record(place, Cause::Shrink, now, String::new);
        self.0
            .entry((place, Cause::Shrink))
            .and_modify(|incident| incident.pages = (incident.pages.0.min(held), total));
        is_first
    }

    /// Whether the worker's connection ended for a reason that is a finding of its own.
    pub fn lost_connection(&self, worker: u32) -> bool {
        [Cause::Disconnect, Cause::Protocol("bad-bytes")]
            .iter()
            .any(|&cause| self.0.contains_key(&(Place { worker, gpu: None }, cause)))
    }

    pub fn findings(&self, names: &Names<'_>) -> impl Iterator<Item = Finding> {
        // A state request that times out beside its GPUs' actions has the same cause.
        let is_repeat = |place: Place, cause| {
            let gpus = (Place { gpu: Some(0), ..place }, Cause::Timeout)
                ..=(Place { gpu: Some(u32::MAX), ..place }, Cause::Timeout);
            cause == Cause::Timeout
                && place.gpu.is_none()
                && self.0.range(gpus).any(|(&(_, cause), _)| cause == Cause::Timeout)
        };
        self.0.iter().filter(move |&(&(place, cause), _)| !is_repeat(place, cause)).map(
            |(&(place, cause), incident)| {
                describe(names, place, cause, incident)
                    .count("count", incident.count)
                    .count("first_at_ns", incident.first.0)
                    .count("last_at_ns", incident.last.0)
            },
        )
    }
}

fn describe(names: &Names<'_>, place: Place, cause: Cause, incident: &Incident) -> Finding {
    let Incident { count, sample, pages: (held, total), .. } = incident;
    let finding = |kind, message| names.finding(kind, Some(place), message);
    let actions = format!("{} action{}", Count(*count), if *count == 1 { "" } else { "s" });
    let times = if *count == 1 { String::new() } else { format!(" ({} times)", Count(*count)) };
    match cause {
        Cause::Error(Status(status)) if names.settings.is_for_servers => {
            // Lower numbers are the link's own, for requests that got no response.
            let with = if status >= 100 { format!(" with HTTP {status}") } else { String::new() };
            finding(Kind::ActionErrors, format!("{actions} failed{with}, such as: {sample}"))
                .count("status", status)
                .text("sample", sample)
        }
        Cause::NotRestored => {
            let mut finding =
                finding(Kind::ActionErrors, format!("it is not as it was found: {sample}"));
            finding.remedy = "Load or unload the models in the notes yourself.".into();
            finding.text("cause", "not-restored")
        }
        Cause::Error(status) => finding(
            Kind::ActionErrors,
            format!("{actions} failed with {status}, such as: {sample}"),
        )
        .count("status", status.0)
        .text("status_name", status.name().unwrap_or("unknown"))
        .text("sample", sample),
        Cause::Timeout => {
            let moves = [ActionKind::LoadWeights, ActionKind::EvictWeights];
            let kind = moves.into_iter().find(|kind| kind.name() == sample);
            let timeout = names.settings.timeout_of(kind.unwrap_or(ActionKind::Infer));
            finding(
                Kind::Timeout,
                format!("{actions} got no result within {timeout:?} (the first: {sample})"),
            )
            .count("timeout_ns", timeout.as_nanos())
        }
        Cause::Disconnect => {
            finding(Kind::Disconnect, format!("the connection ended{times}: {sample}"))
                .text("sample", sample)
        }
        Cause::MissingWorker => {
            finding(Kind::MissingWorker, format!("the run started without it: {sample}"))
                .text("sample", sample)
        }
        Cause::MissingGpu => finding(Kind::MissingGpu, sample.clone()),
        Cause::Protocol(cause) => finding(Kind::Protocol, format!("{sample}{times}"))
            .text("cause", cause)
            .text("sample", sample),
        Cause::Stall => {
            let mut finding = finding(Kind::NoProgress, format!("{sample}{times}"));
            finding.remedy =
                "Check whether the worker, its host or the network froze at that time.".into();
            finding.text("cause", "stall")
        }
        Cause::Ecc => finding(Kind::Ecc, sample.clone()),
        Cause::Shrink => finding(
            Kind::CapacityShrink,
            format!("the cache was full with only {held} of its {total} pages in use"),
        )
        .count("used_pages", *held)
        .count("total_pages", *total),
    }
}
