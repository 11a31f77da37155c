//! What one GPU holds, and what it has outstanding.

use std::time::Duration;

use clockwork_proto::{ActionKind, Status};

use crate::{
    collector::Facts,
    detectors::Pause,
    types::{ByLane, ModelId, Outcome, Residency, Time},
};

/// What the worker holds, leaving outstanding actions aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Held {
    #[default]
    No,
    Yes,
    /// The worker is to be asked.
    Unknown,
    /// A state request that was sent since then will settle it.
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
    pub(super) takes_no_infers: bool,
}

impl Slot {
    #[inline]
    pub fn residency(self) -> Residency {
        match self.held {
            _ if self.moves > 0 && self.is_loading => Residency::Loading,
            _ if self.moves > 0 => Residency::Evicting,
            Held::No => Residency::Absent,
            Held::Yes => Residency::Resident,
            Held::Unknown | Held::Asked => Residency::Unknown,
        }
    }

    #[inline]
    fn claims_pages(self) -> bool {
        if self.moves > 0 { self.is_loading } else { self.held != Held::No }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Lane {
    pub outstanding: u32,
    /// When it last ended an action, or was given one while it had none.
    pub(super) waiting_since: Time,
    /// For how long it has had something outstanding, over the whole run, until `waiting_since`.
    wanted_ns: u64,
    /// The same, when a window last closed.
    wanted_before: Duration,
    /// Until then it is the policy that makes it wait.
    pub(super) scheduled_until: Time,
}

impl Lane {
    /// For how long it has had something outstanding since this was last called.
    pub(super) fn take_wanted(&mut self, now: Time) -> Duration {
        let open = if self.outstanding > 0 { now - self.waiting_since } else { Duration::ZERO };
        let total = Duration::from_nanos(self.wanted_ns) + open;
        total.saturating_sub(std::mem::replace(&mut self.wanted_before, total))
    }
}

#[derive(Default)]
pub(crate) struct GpuState {
    pub worker: u32,
    pub number: u32,
    pub is_ready: bool,
    pub(super) models_overlap: bool,
    pub loads: u32,
    pub lanes: ByLane<Lane>,
    pub pause: Pause,
    /// Changes whenever a load begins or ends, to tell which Infers ran beside none.
    pub(super) load_changes: u32,
    /// 0 if the worker does not say.
    pub total_pages: u32,
    pub usable_pages: u32,
    pub claimed_pages: u64,
    /// When to try the whole cache again, after it shrank.
    pub(super) shrunk_until: Time,
    pub slots: Vec<Slot>,
    /// A bit for each kind of action that has failed since its last success.
    pub(super) failing: u8,
    /// When a load last succeeded that left the cache full, or nearly, if that is yet to be told.
    pub(super) cache_full_at: Option<Time>,
    /// Until then a burn-in test may have slowed it.
    pub(super) recovered_at: Time,
    /// The seeded inputs that it was sent, and when its share of the budget has paid for them.
    pub(super) checks: (u64, Time),
    pub(super) facts: Facts,
}

impl GpuState {
    /// Whether a cache that had lost a tenth of its pages, or this many, would be full by now.
    #[inline]
    pub(super) fn is_nearly_full(&self, pages: u32) -> bool {
        let slack = (self.total_pages / 10).max(pages);
        self.total_pages > 0 && self.claimed_pages + u64::from(slack) > u64::from(self.total_pages)
    }

    /// Changes a slot, keeping the page count in step.
    #[inline(always)]
    pub(super) fn update(&mut self, model: ModelId, pages: u32, change: impl FnOnce(&mut Slot)) {
        let slot = &mut self.slots[model.index()];
        self.claimed_pages -= u64::from(pages) * u64::from(slot.claims_pages());
        change(slot);
        self.claimed_pages += u64::from(pages) * u64::from(slot.claims_pages());
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, kind: ActionKind, model: ModelId, pages: u32, now: Time) {
        let lane = &mut self.lanes[kind];
        if lane.outstanding == 0 {
            lane.waiting_since = now;
        }
        lane.outstanding += 1;
        if kind == ActionKind::Infer {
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

    /// Records an action's end. Returns whether it leaves the model's residency unknown.
    #[inline(always)]
    pub(super) fn end(
        &mut self,
        kind: ActionKind,
        model: ModelId,
        pages: u32,
        outcome: Outcome,
        now: Time,
    ) -> bool {
        let lane = &mut self.lanes[kind];
        lane.outstanding -= 1;
        lane.wanted_ns += now.0 - std::mem::replace(&mut lane.waiting_since, now).0;
        let slot = self.slots[model.index()];
        if kind == ActionKind::Infer {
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
            _ => Held::Unknown,
        };
        self.update(model, pages, |slot| *slot = Slot { moves: slot.moves - 1, held, ..*slot });
        held == Held::Unknown
    }
}
