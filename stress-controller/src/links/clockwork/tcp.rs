//! The links to Clockwork workers, all served by the driver's one task.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use bytes::Buf;
use clockwork_io::{Clock, Secret, Socket};
use clockwork_proto::FrameQueue;

use super::{wake::WakeSet, wire::Wire};
use crate::{
    engine::{Engine, LOOK_AHEAD, Session},
    links::{Links, sync_clock},
    types::{Capabilities, Endpoint, LinkCommand, LinkFailure},
};

/// One read can hold thousands of results, and their times should not all be the first one's.
const RESULTS_PER_CLOCK_READ: u32 = 16;
/// Answers to a long read go out in parts, so that the worker has work while we read on. Each part
/// is as long as all before it.
const RESULTS_IN_FIRST_WRITE: u32 = 12 * RESULTS_PER_CLOCK_READ;
/// How a TLS alert begins, which is all that a worker with a secret says to a controller without.
const TLS_ALERT: &[u8] = &[21, 3, 3, 0, 2];

/// How workers are reached, beyond what their names say.
#[derive(Clone, Default)]
pub(crate) struct Access {
    pub secret: Option<Secret>,
    /// Where a worker really listens, or why it listens nowhere.
    pub routes: HashMap<Endpoint, Result<Endpoint, String>>,
}

impl Access {
    fn connect(&self, worker: &Endpoint) -> State {
        let route = self.routes.get(worker).cloned().unwrap_or_else(|| Ok(worker.clone()));
        let secret = self.secret.clone();
        State::Connecting(Box::pin(async move {
            let Endpoint { host, port, .. } = route.map_err(LinkFailure::Refused)?;
            Socket::connect((host, port), secret).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => LinkFailure::Refused("holds another secret".into()),
                _ => closed(error),
            })
        }))
    }
}

enum State {
    Closed,
    Connecting(Pin<Box<dyn Future<Output = Result<Socket, LinkFailure>> + Send>>),
    Open(Socket),
}

/// What each link has to send. Apart from the sockets, so that it can fill while one is being read.
struct Outgoing {
    wires: Vec<Wire>,
    /// The links that have something to send, and whether each is in that list.
    unflushed: Vec<u32>,
    is_unflushed: Vec<bool>,
    /// The link that is being served borrows this, which so stays in the cache. It is empty otherwise.
    spare: FrameQueue,
    clock: Clock,
}

pub(crate) struct TcpLinks {
    endpoints: Vec<Endpoint>,
    access: Access,
    states: Vec<State>,
    outgoing: Outgoing,
    wake_set: WakeSet,
    woken: Vec<u32>,
}

impl Outgoing {
    fn encode(&mut self, engine: &mut Engine, now_ns: u64) {
        let (mut outbox, mut failures) = (std::mem::take(&mut engine.out.orders), Vec::new());
        for &mut (link, ref mut order) in &mut outbox {
            if let Err(failure) = self.wires[link as usize].send(link, order, engine, now_ns) {
                failures.push((link, failure));
            }
            if !std::mem::replace(&mut self.is_unflushed[link as usize], true) {
                self.unflushed.push(link);
            }
        }
        outbox.clear();
        engine.out.orders = outbox;
        for (link, failure) in failures {
            engine.drop_link(link, failure);
        }
    }

    /// Lends the spare queue, or takes it back, unless the link has something left to send.
    fn swap_spare(&mut self, link: u32) -> bool {
        let unsent = &mut self.wires[link as usize].unsent;
        let is_empty = !unsent.has_remaining();
        if is_empty {
            std::mem::swap(unsent, &mut self.spare);
        }
        is_empty
    }
}

/// What does not fit is sent when the socket has room, which wakes this link again.
#[inline]
fn write(
    (link, socket, wire): (u32, &mut Socket, &mut Wire),
    engine: &mut Engine,
    cx: &mut Context<'_>,
) -> Result<(), LinkFailure> {
    loop {
        let _ = socket.poll_send(cx, &mut wire.unsent).map_err(closed)?;
        if !wire.release(link, engine, engine.epoch_ns + engine.now.0)? {
            return Ok(());
        }
    }
}

fn closed(error: io::Error) -> LinkFailure {
    LinkFailure::Closed(error.to_string())
}

impl TcpLinks {
    pub fn new(endpoints: Vec<Endpoint>, access: Access, clock: Clock) -> Self {
        let count = endpoints.len();
        let wires = std::iter::repeat_with(Wire::default).take(count).collect();
        Self {
            endpoints,
            access,
            states: std::iter::repeat_with(|| State::Closed).take(count).collect(),
            outgoing: Outgoing {
                wires,
                unflushed: Vec::new(),
                is_unflushed: vec![false; count],
                spare: FrameQueue::new(),
                clock,
            },
            wake_set: WakeSet::new(count),
            woken: Vec::new(),
        }
    }

    fn serve(&mut self, link: u32, session: &mut Session) -> Result<(), LinkFailure> {
        let (state, outgoing) = (&mut self.states[link as usize], &mut self.outgoing);
        let cx = &mut Context::from_waker(&self.wake_set.wakers[link as usize]);
        if let State::Connecting(connecting) = state {
            let Poll::Ready(socket) = connecting.as_mut().poll(cx) else { return Ok(()) };
            *state = State::Open(socket?);
            sync_clock(&outgoing.clock, &mut session.engine);
            session.engine.link_up(link, Capabilities::WORKER);
        }
        let State::Open(socket) = state else { return Ok(()) };

        let received = socket.poll_receive(cx).map_err(closed)?;
        let mut now_ns = sync_clock(&outgoing.clock, &mut session.engine);
        let has_spare = outgoing.swap_spare(link);
        let (mut taken, mut next_write) = (0u32, RESULTS_IN_FIRST_WRITE);
        loop {
            let (wire, frames) = (&mut outgoing.wires[link as usize], &mut socket.received);
            if taken.is_multiple_of(LOOK_AHEAD) && session.gains_by_looking_ahead() {
                Wire::look_ahead(link, frames, session);
            }
            let mut results = 0;
            while results < RESULTS_PER_CLOCK_READ {
                session.dispatch();
                let most = RESULTS_PER_CLOCK_READ - results;
                results += wire.take_usual(link, frames, most, session, now_ns);
                if results == RESULTS_PER_CLOCK_READ || frames.is_empty() {
                    break;
                }
                let Some(answer) = wire.receive(frames, now_ns)? else { break };
                session.engine.answered(link, answer);
                results += 1;
            }
            session.dispatch();
            outgoing.encode(&mut session.engine, now_ns);
            if results < RESULTS_PER_CLOCK_READ || frames.is_empty() {
                break;
            }
            taken += results;
            if taken >= next_write {
                write((link, socket, &mut outgoing.wires[link as usize]), &mut session.engine, cx)?;
                next_write = 2 * taken;
            }
            now_ns = sync_clock(&outgoing.clock, &mut session.engine);
        }
        socket.lend_buffer();
        if socket.received.len() == TLS_ALERT.len() + 2 && socket.received.starts_with(TLS_ALERT) {
            return Err(LinkFailure::Refused("asks for a secret: give --secret-file".into()));
        }
        if received == Poll::Ready(0) {
            let cut = if socket.received.is_empty() { "" } else { " in the middle of a frame" };
            return Err(LinkFailure::Closed(format!("the worker closed the connection{cut}")));
        }
        write((link, socket, &mut outgoing.wires[link as usize]), &mut session.engine, cx)?;
        if has_spare {
            outgoing.swap_spare(link);
        }
        if socket.may_be_readable(cx) {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }
}

impl Links for TcpLinks {
    /// Gives each link that woke one read, and sends at once what that leads to.
    fn receive(&mut self, session: &mut Session, task: &Waker) {
        let mut woken = std::mem::take(&mut self.woken);
        self.wake_set.take(&mut woken, task);
        for link in woken.drain(..) {
            if let Err(failure) = self.serve(link, session) {
                sync_clock(&self.outgoing.clock, &mut session.engine);
                self.states[link as usize] = State::Closed;
                session.engine.drop_link(link, failure);
                session.dispatch();
            }
        }
        self.woken = woken;
    }

    fn send(&mut self, engine: &mut Engine, _: &Waker) -> bool {
        if !engine.out.orders.is_empty() {
            self.outgoing.encode(engine, self.outgoing.clock.now_ns());
        }
        for (link, command) in engine.out.link_commands.drain(..) {
            self.outgoing.wires[link as usize] = Wire::default();
            self.states[link as usize] = match command {
                LinkCommand::Disconnect => State::Closed,
                LinkCommand::Connect => {
                    self.wake_set.wakers[link as usize].wake_by_ref();
                    self.access.connect(&self.endpoints[link as usize])
                }
            };
        }
        let Outgoing { wires, unflushed, is_unflushed, .. } = &mut self.outgoing;
        unflushed.retain(|&link| {
            let (state, wire) = (&mut self.states[link as usize], &mut wires[link as usize]);
            let cx = &mut Context::from_waker(&self.wake_set.wakers[link as usize]);
            if wire.unsent.has_remaining()
                && let State::Open(socket) = state
                && let Err(failure) = write((link, socket, wire), engine, cx)
            {
                *state = State::Closed;
                engine.drop_link(link, failure);
            }
            is_unflushed[link as usize] =
                matches!(state, State::Open(_)) && wire.unsent.has_remaining();
            is_unflushed[link as usize]
        });
        unflushed.is_empty()
    }
}
