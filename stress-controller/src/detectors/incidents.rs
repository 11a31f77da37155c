//! Trouble that is plain the moment it happens, counted by place and cause.

use std::collections::BTreeMap;

use clockwork_proto::{ActionKind, Status};

use super::{
    checker::{Checker, Conclusion},
    no_progress::STALL_REMEDY,
    records::{GpuRecord, Records},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind, next_action::NextAction},
    settings::Test,
    types::{Count, Time, counting},
};

/// A worker can make up statuses without end; further ones count with the last that has an entry.
const MAX_STATUSES_PER_PLACE: usize = 32;

/// A burn-in test's result was wrong.
pub(super) const WRONG_RESULT: Status = Status(200);
/// It was wrong on every SM alike, on a family of cards on which its kernel has never run.
pub(super) const WRONG_ON_EVERY_SM: Status = Status(201);

/// A worker, by its index, and one of its GPUs or the whole of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub worker: u32,
    pub gpu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Incident {
    Error(Status),
    Timeout,
    Disconnect,
    MissingWorker,
    MissingGpu,
    Protocol(&'static str),
    Ecc,
    Shrink,
    Stall,
    /// A lane's actions went on failing.
    Dead,
    /// An action was still outstanding when the drain ended.
    Unfinished,
    NotRestored,
    WrongResult {
        test: Option<Test>,
        may_be_ours: bool,
    },
}

impl Incident {
    /// The message begins with the test's name.
    pub(super) fn wrong(status: Status, message: &str) -> Self {
        let name = message.strip_prefix("burn/").unwrap_or(message);
        let test = Test::ALL.into_iter().find(|test| name.starts_with(test.name()));
        Self::WrongResult { test, may_be_ours: status == WRONG_ON_EVERY_SM }
    }

    fn kind(self) -> Kind {
        match self {
            Self::Error(_) | Self::NotRestored => Kind::ActionErrors,
            Self::Timeout | Self::Unfinished => Kind::Timeout,
            Self::Disconnect => Kind::Disconnect,
            Self::MissingWorker => Kind::MissingWorker,
            Self::MissingGpu => Kind::MissingGpu,
            Self::Protocol(_) => Kind::Protocol,
            Self::Ecc => Kind::Ecc,
            Self::WrongResult { .. } => Kind::CorruptOutput,
            Self::Shrink => Kind::CapacityShrink,
            Self::Stall | Self::Dead => Kind::NoProgress,
        }
    }
}

struct Occurrences {
    count: u64,
    first: Time,
    last: Time,
    sample: String,
    /// For a cache that shrank: the least that it held when full, and its size.
    pages: (u32, u32),
}

#[derive(Default)]
pub(super) struct Incidents(BTreeMap<(Place, Incident), Occurrences>);

impl Incidents {
    /// Returns whether it is the first of its place and cause.
    pub fn record(
        &mut self,
        place: Place,
        mut cause: Incident,
        now: Time,
        sample: impl FnOnce() -> String,
    ) -> bool {
        if matches!(cause, Incident::Error(_)) && !self.0.contains_key(&(place, cause)) {
            let mut statuses = self
                .0
                .range((place, Incident::Error(Status(i32::MIN)))..(place, Incident::Timeout));
            cause = statuses.nth(MAX_STATUSES_PER_PLACE - 1).map_or(cause, |(&(_, last), _)| last);
        }
        let first = || Occurrences {
            count: 0,
            first: now,
            last: now,
            sample: sample(),
            pages: (u32::MAX, 0),
        };
        let incident = self.0.entry((place, cause)).or_insert_with(first);
        (incident.count, incident.last) = (incident.count + 1, now);
        incident.count == 1
    }

    pub fn record_shrink(&mut self, place: Place, held: u32, total: u32, now: Time) -> bool {
        let is_first = self.record(place, Incident::Shrink, now, String::new);
        self.0
            .entry((place, Incident::Shrink))
            .and_modify(|incident| incident.pages = (incident.pages.0.min(held), total));
        is_first
    }

    pub fn has(&self, place: Place, incident: Incident) -> bool {
        self.0.contains_key(&(place, incident))
    }

    /// Whether any action failed or timed out there.
    pub fn has_failed_work(&self, place: Place) -> bool {
        let failures = (place, Incident::Error(Status(i32::MIN)))..=(place, Incident::Timeout);
        self.0.range(failures).next().is_some()
    }

    pub fn findings(&self, kind: Kind, run: &Records) -> Vec<Finding> {
        // Beside its GPUs' timeouts, a state request's and what the drain left have the same cause.
        let is_repeat = |place: Place, incident| {
            let gpus = (Place { gpu: place.gpu.or(Some(0)), ..place }, Incident::Timeout)
                ..=(Place { gpu: place.gpu.or(Some(u32::MAX)), ..place }, Incident::Timeout);
            (incident == Incident::Unfinished
                || incident == Incident::Timeout && place.gpu.is_none())
                && self.0.range(gpus).any(|(&(_, other), _)| other == Incident::Timeout)
        };
        let of_kind = self.0.iter().filter(|((_, incident), _)| incident.kind() == kind);
        let finding = |(&(place, incident), seen): (_, &Occurrences)| {
            run.complete(kind, Some(place), describe(incident, seen, run))
                .count("count", seen.count)
                .count("first_at_ns", seen.first.0)
                .count("last_at_ns", seen.last.0)
        };
        of_kind
            .filter(|&(&(place, incident), _)| !is_repeat(place, incident))
            .map(finding)
            .collect()
    }
}

fn describe(incident: Incident, seen: &Occurrences, run: &Records) -> Finding {
    let Occurrences { count, sample, pages: (held, total), .. } = seen;
    let actions = counting(*count, "action");
    let times = if *count == 1 { String::new() } else { format!(" ({} times)", Count(*count)) };
    let quoting = |message| Finding::new(message).text("sample", sample);
    match incident {
        Incident::Error(status) => {
            let name = (run.capabilities.status_name)(status);
            quoting(format!("{actions} failed with {name}, such as: {sample}"))
                .count("status", status.0)
                .text("status_name", status.name().unwrap_or("unknown"))
        }
        Incident::WrongResult { test, may_be_ours } => {
            let results = counting(*count, "wrong result");
            let mut finding = quoting(format!("{results}, such as: {sample}"));
            finding.model = test.map(|test| test.model().into());
            let (cause, action, remedy) = if may_be_ours {
                finding.message += "; this may be our fault, since that kernel has never run on this family of cards";
                (
                    "untried-kernel",
                    NextAction::Retest,
                    "Try a like card that is known to be sound. If it fails too, the test is at fault: please report it.",
                )
            } else if test.is_some_and(Test::is_link) {
                (
                    "wrong-copy",
                    NextAction::Inspect,
                    "Take the card out of service. Check its seating, the other end of the link, and the host's memory.",
                )
            } else {
                (
                    "wrong-result",
                    NextAction::Replace,
                    "Take the card out of service, and send this report to its vendor.",
                )
            };
            finding.text("cause", cause).action(action).remedy(remedy)
        }
        Incident::NotRestored => Finding::new(format!("it is not as it was found: {sample}"))
            .remedy("Load or unload the models in the notes yourself.")
            .text("cause", "not-restored"),
        Incident::Timeout => {
            let moves = [ActionKind::LoadWeights, ActionKind::EvictWeights];
            let kind = moves.into_iter().find(|kind| kind.name() == sample);
            let timeout =
                run.settings.timeout_of(kind.unwrap_or(ActionKind::Infer), &run.capabilities);
            Finding::new(format!(
                "{actions} got no result within {timeout:?} (the first: {sample})"
            ))
            .count("timeout_ns", timeout.as_nanos())
        }
        Incident::Unfinished => Finding::new(format!(
            "{actions} had no result when the run ended (the first: {sample})"
        ))
        .text("cause", "unfinished"),
        Incident::Disconnect => quoting(format!("the connection ended{times}: {sample}")),
        Incident::MissingWorker => quoting(format!("the run started without it: {sample}")),
        Incident::MissingGpu | Incident::Ecc => Finding::new(sample),
        Incident::Protocol(cause) => quoting(format!("{sample}{times}")).text("cause", cause),
        Incident::Stall => {
            Finding::new(format!("{sample}{times}")).remedy(STALL_REMEDY).text("cause", "stall")
        }
        Incident::Dead => Finding::new(sample)
            .remedy("Read the worker's log, and its host's kernel log for a hung GPU.")
            .text("cause", "dead-lane"),
        Incident::Shrink => {
            Finding::new(format!("the cache was full with only {held} of its {total} pages in use"))
                .count("used_pages", *held)
                .count("total_pages", *total)
        }
    }
}

/// A kind that is all incidents, so that any work tests for it.
pub(super) struct Reported(pub Kind);

impl Checker for Reported {
    fn kind(&self) -> Kind {
        self.0
    }

    fn needs_work(&self) -> bool {
        !matches!(self.0, Kind::MissingWorker | Kind::Disconnect)
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        run.incidents.findings(self.0, run)
    }

    fn conclude(&self, _: &GpuRecord, _: &Records) -> Conclusion {
        Conclusion::Passed
    }
}
