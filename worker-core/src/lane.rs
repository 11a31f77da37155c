//! The actions that wait for one lane: lowest `earliest` first, then lowest rank, then first come
//! first served.

use std::collections::BTreeMap;

use bytes::Bytes;
use clockwork_proto::{ActionKind, LoadModelFromDisk};

use crate::ConnectionId;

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

#[derive(Debug, Default)]
pub(crate) struct LaneQueue {
    waiting: BTreeMap<(u64, u64, u64), Queued>,
    arrivals: u64,
}

impl LaneQueue {
    pub fn push(&mut self, earliest_ns: u64, rank: u64, action: Queued) {
        self.arrivals += 1;
        self.waiting.insert((earliest_ns, rank, self.arrivals), action);
    }

    /// When the first in line may start.
    pub fn earliest_ns(&self) -> Option<u64> {
        self.waiting.first_key_value().map(|(&(earliest_ns, ..), _)| earliest_ns)
    }

    pub fn first(&self) -> Option<&Queued> {
        self.waiting.values().next()
    }

    pub fn pop_due(&mut self, now_ns: u64) -> Option<Queued> {
        self.waiting
            .first_entry()
            .filter(|first| first.key().0 <= now_ns)
            .map(|first| first.remove())
    }

    pub fn drop_from(&mut self, connection: ConnectionId) -> impl Iterator<Item = Ticket> {
        self.waiting
            .extract_if(.., move |_, action| action.ticket.connection == connection)
            .map(|(_, action)| action.ticket)
    }
}
