//! What the engine knows of each worker and GPU.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use clockwork_proto::{ActionKind, Status};

use super::{connection::Link, state_probe::Probe};
use crate::{GpuId, ModelId, Outcome, Profile, Residency, Time};

pub(crate) struct WorkerBooks {
    pub name: String,
    pub is_server: bool,
    pub can_load: bool,
    pub(super) link: Link,
    /// When the link next needs attention; what for depends on its state.
    pub(super) deadline: Time,
    pub(super) backoff: Duration,
    pub(super) last_failure: String,
    pub(super) has_been_ready: bool,
    /// The run does not wait for it.
    pub(super) is_excused: bool,
    pub(super) connected_at: Time,
    pub(super) last_heard: Time,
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
}

impl WorkerBooks {
    pub(super) fn new(name: String, entries: Arc<[u32]>, is_server: bool) -> Self {
        Self {
            name,
            is_server,
            can_load: true,
            link: Link::Down,
            deadline: Time::ZERO,
            backoff: Duration::ZERO,
            last_failure: String::new(),
            has_been_ready: false,
            is_excused: false,
            connected_at: Time::ZERO,
            last_heard: Time::ZERO,
            may_owe_forgotten: false,
            probe: Probe::default(),
            gpus: BTreeMap::new(),
            entries,
            model_ids: Vec::new(),
            profiles: Vec::new(),
        }
    }

    #[inline]
    pub fn profile(&self, model: ModelId) -> &Profile {
        &self.profiles[self.entries[model.index()] as usize]
    }
}

/// What the worker holds, leaving outstanding actions aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Held {
    #[default]
    No,
    Yes,
    /// The worker is to be asked.
    Doubted,
    /// A state request that was sent after the doubt arose will settle it.
    Asked,
}

/// One model on one GPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    pub(super) held: Held,
    /// Outstanding loads and evicts, and which kind was sent last.
    pub(super) moves: u32,
    is_loading: bool,
    pub infers: u32,
}

impl Slot {
    #[inline]
    pub fn residency(self) -> Residency {
        match self.held {
            _ if self.moves > 0 && self.is_loading => Residency::Loading,
            _ if self.moves > 0 => Residency::Evicting,
            Held::No => Residency::Absent,
            Held::Yes => Residency::Resident,
            Held::Doubted | Held::Asked => Residency::Unknown,
        }
    }

    #[inline]
    fn claims_pages(self) -> bool {
        if self.moves > 0 { self.is_loading } else { self.held != Held::No }
    }
}

#[derive(Default)]
pub(crate) struct GpuBooks {
    pub worker: u32,
    pub number: u32,
    pub is_ready: bool,
    pub loads: u32,
    pub infers: u32,
    /// Changes whenever a load begins or ends, to tell which Infers ran beside none.
    pub(super) load_changes: u32,
    /// When an action last ended on the weights lane, and on the execution lane.
    pub(super) last_ended: [Time; 2],
    /// 0 if the worker does not say.
    pub total_pages: u32,
    pub usable_pages: u32,
    pub claimed_pages: u64,
    /// When to try the whole cache again, after it shrank.
    pub(super) shrunk_until: Time,
    pub slots: Vec<Slot>,
    pub(super) facts: BTreeMap<String, String>,
}

impl GpuBooks {
    /// Changes a slot, keeping the page count in step.
    #[inline]
    pub(super) fn update(&mut self, model: ModelId, pages: u32, change: impl FnOnce(&mut Slot)) {
        let slot = &mut self.slots[model.index()];
        self.claimed_pages -= u64::from(pages) * u64::from(slot.claims_pages());
        change(slot);
        self.claimed_pages += u64::from(pages) * u64::from(slot.claims_pages());
    }

    #[inline]
    pub(super) fn begin(&mut self, kind: ActionKind, model: ModelId, pages: u32) {
        if kind == ActionKind::Infer {
            self.infers += 1;
            self.slots[model.index()].infers += 1;
            return;
        }
        let is_loading = kind == ActionKind::LoadWeights;
        self.loads += u32::from(is_loading);
        self.load_changes = self.load_changes.wrapping_add(is_loading.into());
        self.update(model, pages, |slot| {
            *slot = Slot { moves: slot.moves + 1, is_loading, ..*slot }
        });
    }

    /// Books an action's end. Returns whether it puts the model's residency in doubt.
    #[inline]
    pub(super) fn end(
        &mut self,
        kind: ActionKind,
        model: ModelId,
        pages: u32,
        outcome: Outcome,
    ) -> bool {
        let slot = self.slots[model.index()];
        if kind == ActionKind::Infer {
            self.infers -= 1;
            self.slots[model.index()].infers -= 1;
            let lacks_weights = matches!(
                outcome,
                Outcome::Failed(Status::WEIGHTS_MISSING | Status::EXEC_WEIGHTS_CHANGED)
            );
            return lacks_weights && slot.residency() == Residency::Resident;
        }
        let is_load = kind == ActionKind::LoadWeights;
        self.loads -= u32::from(is_load);
        self.load_changes = self.load_changes.wrapping_add(is_load.into());
        let held = match outcome {
            Outcome::Succeeded if is_load => Held::Yes,
            Outcome::Succeeded => Held::No,
            Outcome::Failed(Status::CACHE_FULL) if is_load => Held::No,
            Outcome::Failed(Status::NOT_RESIDENT) if !is_load => Held::No,
            Outcome::Failed(status)
                if status.is_too_late() && matches!(slot.held, Held::No | Held::Yes) =>
            {
                slot.held
            }
            _ => Held::Doubted,
        };
        self.update(model, pages, |slot| *slot = Slot { moves: slot.moves - 1, held, ..*slot });
        held == Held::Doubted
    }
}
