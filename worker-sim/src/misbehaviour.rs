//! The faults that lie between a sound worker and the wire: lost, late and damaged results, and
//! connections that stall or end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use clockwork_proto::{Action, ClearCacheResult, ErrorResult, Reply};
use worker_core::{ConnectionId, Output, Service, Worker, limits};

use crate::{
    device::{Model, SimulatedDevice},
    fault::Kind,
    planted::{Planted, Strike},
};

const ON_ACTIONS: [Kind; 8] = [
    Kind::Hang,
    Kind::Errors,
    Kind::Drop,
    Kind::Delay,
    Kind::Garbage,
    Kind::Duplicate,
    Kind::UnknownId,
    Kind::WrongType,
];
const ON_CONNECTIONS: [Kind; 3] = [Kind::Disconnect, Kind::Freeze, Kind::StopReading];

pub(crate) struct Misbehaving {
    worker: Worker<SimulatedDevice>,
    now_ns: u64,
    connections: BTreeSet<ConnectionId>,
    /// The actions whose results are to be tampered with.
    marked: BTreeMap<(ConnectionId, i32), Strike>,
    /// By the time of their release, then by a running count.
    delayed: BTreeMap<(u64, u64), (ConnectionId, Reply)>,
    delays: u64,
    outputs: VecDeque<(ConnectionId, Output)>,
}

impl Misbehaving {
    pub fn new(worker: Worker<SimulatedDevice>) -> Self {
        Self {
            worker,
            now_ns: 0,
            connections: BTreeSet::new(),
            marked: BTreeMap::new(),
            delayed: BTreeMap::new(),
            delays: 0,
            outputs: VecDeque::new(),
        }
    }

    pub fn model(&self, id: i32) -> Option<&Model> {
        self.worker.model(id).map(Box::as_ref)
    }

    pub fn device_mut(&mut self) -> &mut SimulatedDevice {
        self.worker.device_mut()
    }

    fn planted(&self) -> &Planted {
        &self.worker.device().planted
    }

    fn is_active(&self, kind: Kind, now_ns: u64) -> bool {
        self.planted().is_active(kind, 0, now_ns)
    }

    /// Lets the faults have an action. Returns whether the worker should get it all the same.
    fn intercept(&mut self, connection: ConnectionId, action: &Action, now_ns: u64) -> bool {
        let gpu = match action {
            Action::LoadWeights(action) => action.gpu_id,
            Action::EvictWeights(action) => action.gpu_id,
            Action::Infer(action) => action.gpu_id,
            _ => return true,
        };
        let planted = &mut self.worker.device_mut().planted;
        let mut strike = planted.strikes(&ON_ACTIONS, gpu, action.kind(), now_ns).first().copied();
        if strike.is_none() && matches!(action, Action::Infer(_)) {
            strike =
                planted.strikes(&[Kind::WrongSize], gpu, action.kind(), now_ns).first().copied();
        }
        let Some(strike) = strike else { return true };
        match strike.kind {
            Kind::Hang => return false,
            Kind::Errors => {
                let error = ErrorResult {
                    action_id: action.id(),
                    action_type: action.kind().action_type(),
                    status: strike.status,
                    message: "a planted fault".into(),
                    action_received: now_ns,
                    result_sent: 0,
                };
                self.outputs.push_back((connection, Output::Reply(Reply::Error(error))));
                return false;
            }
            _ => self.marked.insert((connection, action.id()), strike),
        };
        true
    }

    fn tamper(&mut self, connection: ConnectionId, mut reply: Reply) {
        if let Reply::GetWorkerState(state) = &mut reply {
            let is_missing =
                |gpu: i32| self.planted().is_active(Kind::MissingGpu, gpu as u32, self.now_ns);
            state.worker_memory_info.gpus.retain(|gpu| !is_missing(gpu.id));
        }
        let strike = self.marked.remove(&(connection, reply.id()));
        let stray = |action_id| {
            Reply::ClearCache(ClearCacheResult {
                action_id,
                action_received: reply.action_received(),
                result_sent: 0,
            })
        };
        let mut send = |output| self.outputs.push_back((connection, output));
        match strike.map(|strike| (strike.kind, strike.time_ns)) {
            Some((Kind::Drop, _)) => return,
            Some((Kind::Garbage, _)) => return send(Output::Raw(Bytes::from_static(&[0xa5; 64]))),
            Some((Kind::Delay, delay_ns)) if self.delayed.len() < limits::QUEUED_ACTIONS => {
                self.delays += 1;
                self.delayed.insert(
                    (self.now_ns.saturating_add_signed(delay_ns), self.delays),
                    (connection, reply),
                );
                return;
            }
            Some((Kind::Duplicate, _)) => send(Output::Reply(reply.clone())),
            Some((Kind::UnknownId, _)) => send(Output::Reply(stray(reply.id() ^ (1 << 30)))),
            Some((Kind::WrongType, _)) => reply = stray(reply.id()),
            Some((Kind::WrongSize, _)) => {
                if let Reply::Infer(result) = &mut reply {
                    result.output = [&result.output[..], &[0; 4]].concat().into();
                }
            }
            _ => {}
        }
        send(Output::Reply(reply));
    }
}

impl Service for Misbehaving {
    fn opened(&mut self, connection: ConnectionId, now_ns: u64) {
        self.worker.device_mut().planted.start_clock(now_ns);
        self.advance(now_ns);
        self.connections.insert(connection);
        if self.is_active(Kind::Disconnect, now_ns) {
            self.outputs.push_back((connection, Output::Close));
        }
    }

    #[inline]
    fn receive(&mut self, connection: ConnectionId, action: Action, now_ns: u64) {
        if self.planted().is_empty() {
            return self.worker.receive(connection, action, now_ns);
        }
        self.advance(now_ns);
        if self.intercept(connection, &action, now_ns) {
            self.worker.receive(connection, action, now_ns);
        }
    }

    fn closed(&mut self, connection: ConnectionId) {
        self.connections.remove(&connection);
        self.marked.retain(|&(owner, _), _| owner != connection);
        self.delayed.retain(|_, (owner, _)| *owner != connection);
        self.worker.closed(connection);
    }

    fn advance(&mut self, now_ns: u64) {
        let before_ns = std::mem::replace(&mut self.now_ns, now_ns);
        self.worker.advance(now_ns);
        if self
            .planted()
            .periods(Kind::Disconnect)
            .any(|(begin_ns, _)| before_ns < begin_ns && begin_ns <= now_ns)
        {
            self.outputs
                .extend(self.connections.iter().map(|&connection| (connection, Output::Close)));
        }
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now_ns) {
            let (connection, reply) = due.remove();
            self.outputs.push_back((connection, Output::Reply(reply)));
        }
    }

    fn next_deadline_ns(&self) -> Option<u64> {
        if self.planted().is_empty() {
            return self.worker.next_deadline_ns();
        }
        let edges = ON_CONNECTIONS
            .into_iter()
            .flat_map(|kind| self.planted().periods(kind))
            .flat_map(<[u64; 2]>::from);
        let edges = edges.filter(|&edge_ns| edge_ns > self.now_ns && edge_ns != u64::MAX);
        edges
            .chain(self.delayed.keys().next().map(|&(at_ns, _)| at_ns))
            .chain(self.worker.next_deadline_ns())
            .min()
    }

    #[inline]
    fn next_output(&mut self) -> Option<(ConnectionId, Output)> {
        if self.planted().is_empty() {
            return self.worker.next_output();
        }
        if self.is_active(Kind::Freeze, self.now_ns) {
            return None;
        }
        while let Some((connection, Output::Reply(reply))) = self.worker.next_output() {
            self.tamper(connection, reply);
        }
        self.outputs.pop_front()
    }

    #[inline]
    fn is_reading(&self, now_ns: u64) -> bool {
        !self.is_active(Kind::Freeze, now_ns) && !self.is_active(Kind::StopReading, now_ns)
    }

    #[inline]
    fn clock_skew_ns(&self) -> i64 {
        self.planted().of_kind(Kind::Skew).fold(0, |sum, fault| fault.time_ns.saturating_add(sum))
    }
}
