//! Trouble that is plain the moment it happens, counted by place and cause.

use std::collections::BTreeMap;

use clockwork_proto::Status;
use gpu_health::{Kind, Test, WRONG_ON_EVERY_SM};

use crate::types::Time;

pub(super) const STALL_REMEDY: &str =
    "Check whether the worker, its host or the network froze at that time.";
/// A worker can make up statuses without end; further ones count with the last that has an entry.
const MAX_STATUSES_PER_PLACE: usize = 32;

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
    Protocol(&'static str),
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
        let test = name.split([':', ' ']).next().and_then(|name| name.parse().ok());
        Self::WrongResult { test, may_be_ours: status == WRONG_ON_EVERY_SM }
    }

    fn kind(self) -> Kind {
        match self {
            Self::Error(_) | Self::NotRestored => Kind::ActionErrors,
            Self::Timeout | Self::Unfinished => Kind::Timeout,
            Self::Disconnect => Kind::Disconnect,
            Self::MissingWorker => Kind::MissingWorker,
            Self::Protocol(_) => Kind::Protocol,
            Self::WrongResult { .. } => Kind::CorruptOutput,
            Self::Shrink => Kind::CapacityShrink,
            Self::Stall | Self::Dead => Kind::NoProgress,
        }
    }
}

pub(super) struct Occurrences {
    pub count: u64,
    pub first: Time,
    pub last: Time,
    pub sample: String,
    /// For a cache that shrank: the least that it held when full, and its size.
    pub pages: (u32, u32),
}

#[derive(Default)]
pub(super) struct Incidents(BTreeMap<(Place, Incident), Occurrences>);

impl Incidents {
    /// Returns whether it is the first of its place and cause.
    pub fn record(&mut self, place: Place, mut cause: Incident, now: Time, sample: String) -> bool {
        if matches!(cause, Incident::Error(_)) && !self.0.contains_key(&(place, cause)) {
            let mut statuses = self
                .0
                .range((place, Incident::Error(Status(i32::MIN)))..(place, Incident::Timeout));
            cause = statuses.nth(MAX_STATUSES_PER_PLACE - 1).map_or(cause, |(&(_, last), _)| last);
        }
        let first =
            || Occurrences { count: 0, first: now, last: now, sample, pages: (u32::MAX, 0) };
        let incident = self.0.entry((place, cause)).or_insert_with(first);
        (incident.count, incident.last) = (incident.count + 1, now);
        incident.count == 1
    }

    pub fn record_shrink(&mut self, place: Place, held: u32, total: u32, now: Time) -> bool {
        let is_first = self.record(place, Incident::Shrink, now, String::new());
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

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = (Place, Incident, &Occurrences)> {
        // Beside its GPUs' timeouts, a state request's and what the drain left have the same cause.
        let is_repeat = |place: Place, incident| {
            let gpus = (Place { gpu: place.gpu.or(Some(0)), ..place }, Incident::Timeout)
                ..=(Place { gpu: place.gpu.or(Some(u32::MAX)), ..place }, Incident::Timeout);
            (incident == Incident::Unfinished
                || incident == Incident::Timeout && place.gpu.is_none())
                && self.0.range(gpus).any(|(&(_, other), _)| other == Incident::Timeout)
        };
        let all = self.0.iter().map(|(&(place, incident), seen)| (place, incident, seen));
        all.filter(move |&(place, incident, _)| {
            incident.kind() == kind && !is_repeat(place, incident)
        })
    }
}
