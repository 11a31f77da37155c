//! The actions that wait for one lane: lowest `earliest` first, then lowest rank, then first come
//! first served.

use std::collections::BTreeMap;

use bytes::Bytes;
use clockwork_proto::{ActionKind, LoadModelFromDisk};

use crate::{ConnectionId, few::Few};

/// Who asked for what, and when: all that a result needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub connection: ConnectionId,
    pub action_id: i32,
    pub kind: ActionKind,
    pub received_ns: u64,
    /// What the action counts against [`IO_BYTES`](crate::limits::IO_BYTES) until it ends.
    pub io_bytes: u64,
}

#[derive(Debug)]
pub(crate) enum Work {
    Register(Box<LoadModelFromDisk>),
    Load { model: i32 },
    Evict { model: i32 },
    Infer { model: i32, batch_size: u32, padded_batch_size: u32, input: Bytes },
}

#[derive(Debug)]
pub(crate) struct Queued {
    pub ticket: Ticket,
    pub latest_ns: u64,
    pub work: Work,
}

/// `earliest`, rank and arrival.
type Place = (u64, u64, u64);

#[derive(Debug, Default)]
pub(crate) struct LaneQueue {
    /// Most actions belong behind all that came before, and need no sorting.
    in_order: Few<(Place, Queued)>,
    overtaking: BTreeMap<Place, Queued>,
    arrivals: u64,
}

impl LaneQueue {
    #[inline]
    pub fn push(&mut self, earliest_ns: u64, rank: u64, action: Queued) {
        self.arrivals += 1;
        let place = (earliest_ns, rank, self.arrivals);
        if self.in_order.back().is_none_or(|(last, _)| *last < place) {
            self.in_order.push_back((place, action));
        } else {
            self.overtaking.insert(place, action);
        }
    }

    /// Whatever overtakes is ahead of the last of `in_order`, so that one is the last to leave.
    #[inline]
    fn head(&self) -> Option<(&Place, &Queued)> {
        let (place, action) = self.in_order.front()?;
        let overtaking = self.overtaking.first_key_value();
        overtaking.filter(|(other, _)| *other < place).or(Some((place, action)))
    }

    /// When the first in line may start.
    #[inline]
    pub fn earliest_ns(&self) -> Option<u64> {
        self.head().map(|(&(earliest_ns, ..), _)| earliest_ns)
    }

    #[inline]
    pub fn first(&self) -> Option<&Queued> {
        self.head().map(|(_, action)| action)
    }

    #[inline]
    pub fn pop_due(&mut self, now_ns: u64) -> Option<Queued> {
        let (place, _) = self.head().filter(|(place, _)| place.0 <= now_ns)?;
        let first = if self.in_order.front().is_some_and(|(first, _)| first == place) {
            self.in_order.pop_front()
        } else {
            self.overtaking.pop_first()
        };
        first.map(|(_, action)| action)
    }

    pub fn drop_from(&mut self, connection: ConnectionId) -> Vec<Ticket> {
        let (mut before, mut dropped) = (std::mem::take(self), Vec::new());
        while let Some(&(earliest_ns, rank, _)) = before.head().map(|(place, _)| place)
            && let Some(action) = before.pop_due(u64::MAX)
        {
            if action.ticket.connection == connection {
                dropped.push(action.ticket);
            } else {
                self.push(earliest_ns, rank, action);
            }
        }
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_of_arrival_leaves_sorted_and_a_closed_connection_leaves_no_trace() {
        for case in 0..4u64.pow(6) {
            // Six actions of three `earliest` and two connections.
            let digit = |index: u32| case / 4u64.pow(index) % 4;
            let earliest_ns = |index| digit(index) % 3;
            let mut queue = LaneQueue::default();
            for index in 0..6 {
                let ticket = Ticket {
                    connection: ConnectionId(digit(index) / 3),
                    action_id: index as i32,
                    kind: ActionKind::EvictWeights,
                    received_ns: 0,
                    io_bytes: 0,
                };
                let action = Queued { ticket, latest_ns: 0, work: Work::Evict { model: 0 } };
                queue.push(earliest_ns(index), 0, action);
            }
            let mut expected: Vec<_> = (0..6).collect();
            expected.sort_by_key(|&index| earliest_ns(index));
            let pop = |queue: &mut LaneQueue| Some(queue.pop_due(2)?.ticket.action_id as u32);
            for index in expected.drain(..(case % 7) as usize) {
                assert_eq!(queue.earliest_ns(), Some(earliest_ns(index)));
                assert_eq!(pop(&mut queue), Some(index));
            }
            let dropped = expected.extract_if(.., |index| digit(*index) == 3).count();
            assert_eq!(queue.drop_from(ConnectionId(1)).len(), dropped);
            assert_eq!(std::iter::from_fn(|| pop(&mut queue)).collect::<Vec<_>>(), expected);
        }
    }
}
