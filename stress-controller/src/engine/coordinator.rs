//! What a run's engines decide together: when it starts, when measuring begins, and when it ends.
//! No action comes here, and a run on one thread decides the same way, alone.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Waker,
};

use parking_lot::Mutex;

use crate::{
    detectors::Pause,
    types::{GpuId, StartError, Time},
};

/// An engine has no worker left to wait for.
pub(super) struct Readiness {
    pub gpus: usize,
    pub has_ready_worker: bool,
    /// Each with its last failure.
    pub missing: Vec<(String, String)>,
}

/// What one engine has said.
#[derive(Default)]
struct Member {
    readiness: Option<Readiness>,
    measures_from: Option<Time>,
    has_finished: bool,
    pauses: Vec<(GpuId, Pause)>,
    task: Option<Waker>,
}

/// What has been decided.
#[derive(Clone, Copy, Default)]
pub(super) struct Decisions {
    pub started: Option<Time>,
    /// The latest that any engine wants, once all have said.
    pub measured_from: Option<Time>,
    pub must_drain: bool,
    pub is_cut_short: bool,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    decisions: Decisions,
    has_measured: bool,
    /// The worker that has each card.
    owners: HashMap<(String, Option<String>), String>,
    start_error: Option<StartError>,
}

#[derive(Default)]
pub(crate) struct Coordinator {
    state: Mutex<State>,
    /// Counts changes, so that a turn need not take the lock.
    version: AtomicU64,
}

impl Coordinator {
    pub fn members(engines: usize) -> impl Iterator<Item = Membership> {
        let coordinator = Arc::new(Self::default());
        coordinator.state.lock().members.resize_with(engines, Member::default);
        (0..engines).map(move |index| Membership {
            coordinator: coordinator.clone(),
            index,
            share: Default::default(),
            seen_version: 0,
        })
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.lock();
        change(state);
        self.version.fetch_add(1, Ordering::Release);
        state.members.iter().flat_map(|member| &member.task).for_each(Waker::wake_by_ref);
    }

    pub fn pause(&self, engine: usize, pauses: Vec<(GpuId, Pause)>) {
        if !pauses.is_empty() {
            self.change(|state| state.members[engine].pauses = pauses);
        }
    }

    /// Why the run did not start.
    pub fn take_start_error(&self) -> Option<StartError> {
        self.state.lock().start_error.take()
    }
}

/// One engine's way to the coordinator.
pub(crate) struct Membership {
    pub coordinator: Arc<Coordinator>,
    pub index: usize,
    /// Which of the GPUs that the run started with are this engine's, and how many those were.
    pub(super) share: (Range<usize>, usize),
    seen_version: u64,
}

impl Membership {
    /// Has `task` woken at each change.
    pub fn wake_on_change(&self, task: &Waker) {
        self.coordinator.state.lock().members[self.index].task = Some(task.clone());
    }

    #[inline]
    pub(super) fn has_changes(&self) -> bool {
        self.coordinator.version.load(Ordering::Acquire) != self.seen_version
    }

    pub(super) fn changes(&mut self) -> (Decisions, Vec<(GpuId, Pause)>) {
        let state = &mut *self.coordinator.state.lock();
        self.seen_version = self.coordinator.version.load(Ordering::Acquire);
        (state.decisions, std::mem::take(&mut state.members[self.index].pauses))
    }

    /// The run has started, so every engine's GPUs can be counted.
    pub(super) fn count_gpus(&mut self) {
        let members = &self.coordinator.state.lock().members;
        let gpus = |members: &[Member]| -> usize {
            members.iter().flat_map(|member| &member.readiness).map(|it| it.gpus).sum()
        };
        self.share = (gpus(&members[..self.index])..gpus(&members[..=self.index]), gpus(members));
    }

    /// Those of other engines count as they were at the start.
    pub(super) fn gpus_in_run(&self, own: usize) -> usize {
        own + self.share.1 - self.share.0.len()
    }

    /// Returns another worker that has this card, if there is one.
    pub(super) fn claim(&self, card: (String, Option<String>), worker: &str) -> Option<String> {
        let owners = &mut self.coordinator.state.lock().owners;
        Some(owners.entry(card).or_insert_with(|| worker.into()))
            .filter(|it| *it != worker)
            .cloned()
    }

    pub(super) fn refuse(&self, error: StartError, is_strict: bool) {
        self.coordinator.change(|state| {
            if state.decisions.started.is_none() && !state.decisions.must_drain {
                state.start_error = state.start_error.take().filter(|_| !is_strict).or(Some(error));
                state.decisions.must_drain = is_strict;
            }
        });
    }

    /// The run starts, or fails, once every engine is ready.
    pub(super) fn set_readiness(&self, readiness: Option<Readiness>, is_strict: bool, now: Time) {
        let mut state = self.coordinator.state.lock();
        if state.decisions.started.is_some() || state.decisions.must_drain {
            return;
        }
        state.members[self.index].readiness = readiness;
        let all: Option<Vec<_>> = state.members.iter().map(|it| it.readiness.as_ref()).collect();
        let Some(all) = all else { return };
        let workers: Vec<_> = all.iter().flat_map(|it| it.missing.clone()).collect();
        if !all.iter().any(|it| it.has_ready_worker) || (is_strict && !workers.is_empty()) {
            state.start_error.get_or_insert(StartError::Unreachable { workers });
            state.decisions.must_drain = true;
        } else {
            (state.start_error, state.decisions.started) = (None, Some(now));
        }
        drop(state);
        self.coordinator.change(|_| {});
    }

    /// Returns the time that holds for all, which is [`Time::MAX`] until each has given one.
    pub(super) fn measure_from(&self, at: Time) -> Time {
        let mut agreed = None;
        self.coordinator.change(|state| {
            // Alone, an engine knows for itself whether any time has been measured.
            if !state.has_measured || state.members.len() == 1 {
                state.members[self.index].measures_from = Some(at);
                let mut wishes = state.members.iter().map(|member| member.measures_from);
                state.decisions.measured_from = wishes.try_fold(at, |at, it| Some(at.max(it?)));
            }
            agreed = state.decisions.measured_from;
        });
        agreed.unwrap_or(Time::MAX)
    }

    /// Whether measuring does begin at that time, which then can no longer be moved.
    pub(super) fn begin_measuring(&self, at: Time) -> bool {
        let state = &mut *self.coordinator.state.lock();
        let is_agreed = state.decisions.measured_from == Some(at);
        state.has_measured |= is_agreed;
        is_agreed
    }

    /// The run ends once every engine that started with a GPU has finished.
    pub(super) fn finish(&self) {
        self.coordinator.change(|state| {
            state.members[self.index].has_finished = true;
            let is_idle =
                |member: &Member| member.readiness.as_ref().is_some_and(|it| it.gpus == 0);
            state.decisions.must_drain |=
                state.members.iter().all(|member| member.has_finished || is_idle(member));
        });
    }

    pub(super) fn abort(&self) {
        self.coordinator.change(|state| {
            (state.decisions.must_drain, state.decisions.is_cut_short) = (true, true);
            state.start_error = None;
        });
    }
}
