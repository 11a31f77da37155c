//! One worker's session: its connection, and its ids and profiles for the run's models.

use std::{
    collections::BTreeMap,
    ops::{Deref, DerefMut, Range},
    sync::Arc,
    time::Duration,
};

use super::{handshake::Handshake, state_probe::Probe};
use crate::{
    detectors::Place,
    types::{ByLane, Capabilities, GpuId, ModelId, Profile, Time},
};

/// An engine's workers. It counts them from 0.
pub(super) struct Workers {
    sessions: Vec<WorkerSession>,
    /// The run's index of the first.
    pub first: u32,
    pub capabilities: Capabilities,
    /// No worker's deadline is earlier.
    pub next_deadline: Time,
}

impl Workers {
    pub fn new(
        names: &[String],
        own: Range<usize>,
        entries: &Arc<[u32]>,
        capabilities: Capabilities,
    ) -> Self {
        let session = |name: &String| WorkerSession::new(name, entries.clone(), capabilities);
        let (first, sessions) = (own.start as u32, names[own].iter().map(session).collect());
        Self { sessions, first, capabilities, next_deadline: Time::ZERO }
    }

    pub fn set_deadline(&mut self, worker: u32, deadline: Time) {
        self.sessions[worker as usize].deadline = deadline;
        self.next_deadline = self.next_deadline.min(deadline);
    }

    /// The whole of a worker.
    pub fn place_of(&self, worker: u32) -> Place {
        Place { worker: self.first + worker, gpu: None }
    }
}

impl Deref for Workers {
    type Target = [WorkerSession];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.sessions
    }
}

impl DerefMut for Workers {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.sessions
    }
}

pub(super) enum Connection {
    /// The next attempt is at the worker's deadline.
    Down,
    /// The attempt is given up at the worker's deadline.
    Connecting,
    Handshake(Box<Handshake>),
    /// The next state probe is at the worker's deadline.
    Ready,
}

pub(crate) struct WorkerSession {
    pub name: String,
    pub capabilities: Capabilities,
    /// When the engine gives an action up, by the settings and the capabilities.
    pub(super) limit_ns: ByLane<u64>,
    /// The parent of all that is logged about it.
    pub(super) span: tracing::Span,
    pub(super) connection: Connection,
    /// When the link next needs attention; what for depends on its state.
    pub(super) deadline: Time,
    pub(super) backoff: Duration,
    pub(super) last_failure: String,
    /// What observers last heard of it while the run was starting.
    pub(super) told_state: String,
    pub(super) has_been_ready: bool,
    /// The run does not wait for it.
    pub(super) is_excused: bool,
    pub(super) connected_at: Time,
    pub(super) last_heard: Time,
    /// When its link last sent an Infer that it had held back, and last one that it had held long.
    pub(super) last_released: Time,
    pub(super) backlogged_at: Option<Time>,
    /// Results may come for ids that the engine has had to forget.
    pub(super) may_owe_forgotten: bool,
    pub(super) probe: Probe,
    pub(super) gpus: BTreeMap<u32, GpuId>,
    /// The engine's `models`.
    entries: Arc<[u32]>,
    /// The worker's id for each [`ModelId`].
    pub(super) model_ids: Vec<i32>,
    /// One for each entry of the settings' models.
    pub(super) profiles: Vec<Profile>,
    /// The entries that it cannot unload.
    pub(super) fixed: Vec<u32>,
}

impl WorkerSession {
    pub(super) fn new(name: &str, entries: Arc<[u32]>, capabilities: Capabilities) -> Self {
        Self {
            name: name.into(),
            capabilities,
            limit_ns: ByLane::default(),
            span: tracing::debug_span!("worker", address = %name),
            connection: Connection::Down,
            deadline: Time::ZERO,
            backoff: Duration::ZERO,
            last_failure: String::new(),
            told_state: String::new(),
            has_been_ready: false,
            is_excused: false,
            connected_at: Time::ZERO,
            last_heard: Time::ZERO,
            last_released: Time::ZERO,
            backlogged_at: None,
            may_owe_forgotten: false,
            probe: Probe::default(),
            gpus: BTreeMap::new(),
            entries,
            model_ids: Vec::new(),
            profiles: Vec::new(),
            fixed: Vec::new(),
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.connection, Connection::Ready)
    }

    #[inline]
    pub fn is_fixed(&self, model: ModelId) -> bool {
        self.fixed.contains(&self.entries[model.index()])
    }

    #[inline]
    pub fn profile(&self, model: ModelId) -> &Profile {
        &self.profiles[self.entries[model.index()] as usize]
    }
}
