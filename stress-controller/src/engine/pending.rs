//! The one table of outstanding actions, by id, and those that were given up on.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use super::Sink;
use crate::types::{ActionKind, GpuId, ModelId, Time};

/// Ids are 31 bits.
const ID_MASK: u32 = i32::MAX as u32;
const FIRST_CAPACITY: usize = 64;
const MAX_OVERDUE: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pending {
    pub id: i32,
    pub worker: u32,
    pub kind: ActionKind,
    pub submitted: Time,
    pub expires: Time,
    pub purpose: Purpose,
}

impl Pending {
    #[inline]
    pub fn work(&self) -> Option<&Work> {
        match &self.purpose {
            Purpose::Work(work) => Some(work),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    Work(Work),
    /// A step of the handshake; for a registration, which entry of the settings' models.
    Handshake(u32),
    Probe,
    LastProbe,
    /// An order for that GPU's whole node.
    Collective(GpuId),
}

/// A policy's action.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub gpu: GpuId,
    pub model: ModelId,
    pub batch: u32,
    pub tag: u64,
    pub sink: Sink,
    pub may_be_late: bool,
    pub has_input: bool,
    pub sending: Sending,
    /// Which seeded input it carries, if its output is to be checked.
    pub checked_input: Option<u8>,
    /// Its place in a conversation, once the link has told.
    pub turn: u16,
    /// The GPU's `load_changes` at submission.
    pub load_changes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sending {
    AtOnce,
    /// Its link is holding it back behind other inputs, or did.
    Held,
    Released,
}

/// What a load or an evict moves.
type Moved = Option<(GpuId, ModelId)>;

/// An action lives in the slot that its id's low bits name. Ids count up and skip those whose slot
/// is taken, so a lookup is one index, and an id that wraps round never meets a live one.
pub(super) struct PendingTable {
    slots: Vec<Option<Pending>>,
    len: usize,
    next_id: u32,
    ids_passed: u64,
    /// No action's expiry needs looking at before this.
    pub next_expiry: Time,
    /// The latest that timed out or were lost, whose results may still come: by worker and id.
    overdue: HashMap<(u32, i32), Moved>,
    overdue_order: VecDeque<(u32, i32)>,
}

impl PendingTable {
    pub fn new(first_id: u32) -> Self {
        Self {
            slots: vec![None; FIRST_CAPACITY],
            len: 0,
            next_id: first_id & ID_MASK,
            ids_passed: 0,
            next_expiry: Time::MAX,
            overdue: HashMap::new(),
            overdue_order: VecDeque::new(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.slots.iter().flatten()
    }

    /// Stores the action under a new id, which it returns.
    #[inline(always)]
    pub fn insert(&mut self, action: Pending) -> i32 {
        self.next_expiry = self.next_expiry.min(action.expires);
        if self.len >= self.slots.len() / 4 * 3 {
            self.grow();
        }
        loop {
            let id = self.next_id as i32;
            self.next_id = (self.next_id + 1) & ID_MASK;
            self.ids_passed += 1;
            let slot = self.slot(id);
            if slot.is_none() {
                *slot = Some(Pending { id, ..action });
                self.len += 1;
                return id;
            }
        }
    }

    /// Removes the action, if it is outstanding on that worker.
    pub fn take(&mut self, id: i32, worker: u32) -> Option<Pending> {
        self.take_if(id, worker, |_| true)
    }

    #[inline(always)]
    pub fn take_if(
        &mut self,
        id: i32,
        worker: u32,
        matches: impl FnOnce(&Pending) -> bool,
    ) -> Option<Pending> {
        let action =
            self.slot(id).take_if(|it| it.id == id && it.worker == worker && matches(it))?;
        self.len -= 1;
        Some(action)
    }

    pub fn get_mut(&mut self, id: i32, worker: u32) -> Option<&mut Pending> {
        self.slot(id).as_mut().filter(|action| action.id == id && action.worker == worker)
    }

    /// Removes the actions that match, oldest first.
    pub fn take_where(&mut self, mut matches: impl FnMut(&mut Pending) -> bool) -> Vec<Pending> {
        let mut taken: Vec<_> = self
            .slots
            .iter_mut()
            .filter_map(|slot| slot.take_if(|action| matches(action)))
            .collect();
        self.len -= taken.len();
        taken.sort_unstable_by_key(|action| std::cmp::Reverse(self.age(action.id)));
        taken
    }

    /// One pass over the table costs less than keeping every action in a heap, since in a healthy
    /// run it happens once for each timeout's length. `postpone` may give an action more time.
    pub fn take_expired(&mut self, now: Time, postpone: impl Fn(&mut Pending)) -> Vec<Pending> {
        let mut next = Time::MAX;
        let expired = self.take_where(|action| {
            postpone(action);
            if action.expires > now {
                next = next.min(action.expires);
            }
            action.expires <= now
        });
        // Spaced out by the table's size, so that passes never take much of the time.
        self.next_expiry = next.max(now + Duration::from_nanos(200 * self.slots.len() as u64));
        expired
    }

    /// Remembers an action that was given up on. Returns the worker of one that had to be forgotten.
    pub fn add_overdue(&mut self, action: &Pending) -> Option<u32> {
        let moved = match action.purpose {
            Purpose::Work(work) if action.kind != ActionKind::Infer => Some((work.gpu, work.model)),
            _ => None,
        };
        self.overdue.insert((action.worker, action.id), moved);
        self.overdue_order.push_back((action.worker, action.id));
        let is_full = self.overdue_order.len() > MAX_OVERDUE;
        let oldest = self.overdue_order.pop_front_if(|_| is_full)?;
        self.overdue.remove(&oldest).map(|_| oldest.0)
    }

    pub fn take_overdue(&mut self, id: i32, worker: u32) -> Option<Moved> {
        self.overdue.remove(&(worker, id))
    }

    /// Whether the count has passed this id, so that it may have been sent.
    pub fn has_passed(&self, id: i32) -> bool {
        id >= 0 && u64::from(self.age(id)) < self.ids_passed
    }

    fn age(&self, id: i32) -> u32 {
        self.next_id.wrapping_sub(1).wrapping_sub(id as u32) & ID_MASK
    }

    #[inline]
    fn slot(&mut self, id: i32) -> &mut Option<Pending> {
        let mask = self.slots.len() - 1;
        &mut self.slots[id as usize & mask]
    }

    /// Ids that differ in their low bits still differ with one bit more, so none collide.
    #[cold]
    fn grow(&mut self) {
        let doubled = vec![None; 2 * self.slots.len()];
        for action in std::mem::replace(&mut self.slots, doubled).into_iter().flatten() {
            *self.slot(action.id) = Some(action);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn action(worker: u32) -> Pending {
        let kind = ActionKind::GetWorkerState;
        Pending {
            id: 0,
            worker,
            kind,
            submitted: Time::ZERO,
            expires: Time::MAX,
            purpose: Purpose::Probe,
        }
    }

    #[test]
    fn ids_wrap_to_zero_and_survive_growth() {
        let mut table = PendingTable::new(ID_MASK - 99);
        let ids: Vec<_> = (0..300).map(|worker| table.insert(action(worker))).collect();
        assert_eq!((ids[99], ids[100]), (i32::MAX, 0));
        assert!(table.has_passed(i32::MAX) && table.has_passed(199));
        assert!(!table.has_passed(200) && !table.has_passed(-1));
        assert!(table.take(ids[5], 6).is_none(), "another worker cannot answer it");
        assert!(table.take(ids[5], 5).is_some() && table.take(ids[5], 5).is_none());
        let order: Vec<_> = table.take_where(|_| true).iter().map(|action| action.worker).collect();
        assert_eq!(order, (0..300).filter(|&worker| worker != 5).collect::<Vec<_>>());
    }

    #[test]
    fn a_live_id_is_skipped_when_the_count_comes_round_again() {
        let mut table = PendingTable::new(7);
        let stuck = table.insert(action(0));
        table.next_id = 7;
        assert_eq!((stuck, table.insert(action(1))), (7, 8));
        assert_eq!(table.take(stuck, 0).unwrap().worker, 0);
    }
}
