//! A simulated Clockwork worker, reached through real frames.

use std::{collections::VecDeque, time::Duration};

use bytes::{Buf, BufMut, BytesMut};
use clockwork_proto::FrameQueue;
use worker_sim::VirtualWorker;

use super::{LATENCY, VirtualLink};
use crate::{
    engine::{Engine, Session},
    links::clockwork::wire::Wire,
    types::{Answer, Capabilities, LinkCommand, LinkFailure, Order, Time},
};

/// One direction of a connection.
#[derive(Default)]
struct Pipe {
    in_flight: BytesMut,
    /// When each write arrives, and its length.
    writes: VecDeque<(Time, usize)>,
    arrived: BytesMut,
}

impl Pipe {
    fn write(&mut self, frames: &mut FrameQueue, arrives: Time) {
        if frames.has_remaining() {
            self.writes.push_back((arrives, frames.remaining()));
            self.in_flight.put(frames);
        }
    }

    fn read(&mut self, now: Time) -> &mut BytesMut {
        while let Some((_, len)) = self.writes.pop_front_if(|(arrives, _)| *arrives <= now) {
            self.arrived.extend_from_slice(&self.in_flight[..len]);
            self.in_flight.advance(len);
        }
        &mut self.arrived
    }
}

#[derive(Default)]
struct Connection {
    wire: Wire,
    to_worker: Pipe,
    to_controller: Pipe,
    /// Until then the way to the worker is full.
    busy_until: Time,
}

pub(crate) struct WorkerLink {
    worker: VirtualWorker,
    /// Towards the worker.
    bytes_per_second: f64,
    connection: Option<Connection>,
    due: Time,
}

impl WorkerLink {
    pub fn new(worker: VirtualWorker, bytes_per_second: f64) -> Self {
        Self { worker, bytes_per_second, connection: None, due: Time::MAX }
    }
}

impl Connection {
    fn flush(&mut self, bytes_per_second: f64, now: Time) {
        if self.busy_until <= now {
            let unsent = &mut self.wire.unsent;
            self.busy_until =
                now + Duration::from_secs_f64(unsent.remaining() as f64 / bytes_per_second);
            self.to_worker.write(unsent, self.busy_until + LATENCY);
        }
    }
}

impl VirtualLink for WorkerLink {
    fn command(&mut self, index: u32, command: LinkCommand, engine: &mut Engine) {
        self.worker.disconnect();
        (self.connection, self.due) = (None, Time::MAX);
        if command == LinkCommand::Connect {
            self.worker.connect(engine.epoch_ns + engine.now.0);
            (self.connection, self.due) = (Some(Connection::default()), engine.now);
            engine.link_up(index, Capabilities::WORKER);
        }
    }

    fn send(
        &mut self,
        index: u32,
        mut order: Order,
        engine: &mut Engine,
    ) -> Result<(), LinkFailure> {
        let Some(open) = &mut self.connection else { return Ok(()) };
        open.wire.send(index, &mut order, engine, engine.epoch_ns + engine.now.0)?;
        open.flush(self.bytes_per_second, engine.now);
        self.due = self.due.min(engine.now + LATENCY);
        Ok(())
    }

    fn take_usual(&mut self, index: u32, session: &mut Session) {
        if let Some(Connection { wire, to_controller, .. }) = &mut self.connection {
            let now = session.engine.now;
            let now_ns = session.engine.epoch_ns + now.0;
            wire.take_usual(index, to_controller.read(now), u32::MAX, session, now_ns);
        }
    }

    fn receive(&mut self, index: u32, engine: &mut Engine) -> Result<Option<Answer>, LinkFailure> {
        let Some(open) = &mut self.connection else { return Ok(None) };
        let (now, now_ns) = (engine.now, engine.epoch_ns + engine.now.0);
        if let Some(answer) = open.wire.receive(open.to_controller.read(now), now_ns)? {
            return Ok(Some(answer));
        }
        open.flush(self.bytes_per_second, now);
        while open.wire.release(index, engine, now_ns)? {
            open.flush(self.bytes_per_second, now);
        }
        let frames = self.worker.turn(open.to_worker.read(now), now_ns);
        let frames =
            frames.ok_or_else(|| LinkFailure::Closed("the worker closed the connection".into()))?;
        open.to_controller.write(frames, now + LATENCY);

        let arrivals =
            [&open.to_worker, &open.to_controller].map(|pipe| Some(pipe.writes.front()?.0));
        let has_room = open.wire.unsent.has_remaining().then_some(open.busy_until);
        let worker =
            self.worker.next_deadline_ns().map(|ns| Time(ns.saturating_sub(engine.epoch_ns)));
        self.due =
            arrivals.into_iter().chain([has_room, worker]).flatten().min().unwrap_or(Time::MAX);
        Ok(None)
    }

    fn due(&self) -> Time {
        self.due
    }
}
