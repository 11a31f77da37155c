//! Expands LZ4 inputs on other threads, while the worker's own goes on reading.
//!
//! What arrives meanwhile waits behind them, and the worker's time stands still. So it sees the same
//! events, in the same order and at the same times, as if it had done the work itself.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
};

use clockwork_proto::{Action, Infer, MAX_BODY_BYTES};
use tokio::task::{JoinHandle, spawn_blocking};
use worker_core::{ConnectionId, Inputs, Output, Service};

use crate::{digests::Fingerprint, misbehaviour::Misbehaving};

/// No connection is read while this much waits: about 75 images.
const WAITING_BYTES: usize = 64 << 20;
/// What any event counts for, so that their number is bounded too.
const EVENT_BYTES: usize = 1 << 10;
/// A smaller input takes less time to expand than to hand over.
const LEAST_INPUT_BYTES: usize = 32 << 10;

/// The digests of an Infer's blocks. The worker makes any that are missing, or finds the fault.
#[derive(Default)]
struct Digests {
    known: Vec<Option<u64>>,
    underway: Vec<(usize, Fingerprint, JoinHandle<Option<u64>>)>,
    /// Of the inputs, once they are expanded.
    bytes: usize,
}

enum Event {
    Opened,
    Received(Action, Digests),
    Closed,
}

pub(crate) struct Expanding {
    worker: Misbehaving,
    has_helpers: bool,
    waiting: VecDeque<(ConnectionId, Event, u64)>,
    waiting_bytes: usize,
}

impl Expanding {
    /// The helpers are the blocking threads of the Tokio runtime that serves this.
    pub fn new(worker: Misbehaving, has_helpers: bool) -> Self {
        Self { worker, has_helpers, waiting: VecDeque::new(), waiting_bytes: 0 }
    }

    /// Does nothing for an Infer that the worker will refuse without looking into its blocks.
    fn begin(&self, infer: &Infer, now_ns: u64) -> Option<Digests> {
        let model = self.worker.model(infer.model_id)?;
        let digester = model.digester();
        let expanded = digester.input_bytes.saturating_mul(infer.batch_size as usize);
        if infer.latest < now_ns
            || !model.takes(infer.batch_size)
            || digester.input_bytes < LEAST_INPUT_BYTES
            || expanded > MAX_BODY_BYTES
        {
            return None;
        }
        let mut digests = Digests { bytes: expanded, ..Digests::default() };
        for (index, block) in Inputs::new(infer, digester.input_bytes).ok()?.blocks().enumerate() {
            let fingerprint = digester.fingerprint(&block);
            digests.known.push(fingerprint.recall());
            if digests.known[index].is_none() {
                let expanding = spawn_blocking(move || digester.expand(&block).ok());
                digests.underway.push((index, fingerprint, expanding));
            }
        }
        Some(digests)
    }

    fn arrive(&mut self, connection: ConnectionId, event: Event, now_ns: u64) {
        let is_ready =
            !matches!(&event, Event::Received(_, digests) if !digests.underway.is_empty());
        if is_ready && self.waiting.is_empty() {
            return self.deliver(connection, event, now_ns);
        }
        self.waiting_bytes += event.bytes();
        self.waiting.push_back((connection, event, now_ns));
    }

    fn deliver(&mut self, connection: ConnectionId, event: Event, at_ns: u64) {
        match event {
            Event::Opened => self.worker.opened(connection, at_ns),
            Event::Closed => self.worker.closed(connection),
            Event::Received(action, digests) => {
                self.worker.device_mut().known_digests = digests.known;
                self.worker.receive(connection, action, at_ns);
                self.worker.device_mut().known_digests.clear();
            }
        }
    }
}

impl Event {
    fn bytes(&self) -> usize {
        match self {
            Self::Received(Action::Infer(infer), digests) => {
                EVENT_BYTES + infer.input.len() + 4 * infer.input_sizes.len() + digests.bytes
            }
            Self::Received(Action::LoadModelFromDisk(register), _) => {
                EVENT_BYTES + register.model_path.len()
            }
            _ => EVENT_BYTES,
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self::Received(_, Digests { known, underway, .. }) = self else {
            return Poll::Ready(());
        };
        while let Some((index, fingerprint, expanding)) = underway.last_mut() {
            if let Ok(Some(digest)) = ready!(Pin::new(expanding).poll(cx)) {
                fingerprint.remember(digest);
                known[*index] = Some(digest);
            }
            underway.pop();
        }
        Poll::Ready(())
    }
}

impl Service for Expanding {
    fn opened(&mut self, connection: ConnectionId, now_ns: u64) {
        self.arrive(connection, Event::Opened, now_ns);
    }

    #[inline]
    fn receive(&mut self, connection: ConnectionId, action: Action, now_ns: u64) {
        let digests = match &action {
            Action::Infer(infer)
                if self.has_helpers && !infer.input.is_empty() && !infer.input_sizes.is_empty() =>
            {
                self.begin(infer, now_ns)
            }
            _ if self.waiting.is_empty() => return self.worker.receive(connection, action, now_ns),
            _ => None,
        };
        self.arrive(connection, Event::Received(action, digests.unwrap_or_default()), now_ns);
    }

    fn closed(&mut self, connection: ConnectionId) {
        self.arrive(connection, Event::Closed, 0);
    }

    fn poll_device(&mut self, cx: &mut Context<'_>) {
        while let Some((connection, event, at_ns)) =
            self.waiting.pop_front_if(|(_, event, _)| event.poll_ready(cx).is_ready())
        {
            self.waiting_bytes -= event.bytes();
            self.deliver(connection, event, at_ns);
        }
    }

    fn advance(&mut self, now_ns: u64) {
        self.worker.advance(self.waiting.front().map_or(now_ns, |&(.., at_ns)| at_ns));
    }

    fn next_deadline_ns(&self) -> Option<u64> {
        self.worker.next_deadline_ns().filter(|_| self.waiting.is_empty())
    }

    #[inline]
    fn next_output(&mut self) -> Option<(ConnectionId, Output)> {
        self.worker.next_output()
    }

    #[inline]
    fn is_reading(&self, now_ns: u64) -> bool {
        self.waiting_bytes < WAITING_BYTES && self.worker.is_reading(now_ns)
    }

    #[inline]
    fn clock_skew_ns(&self) -> i64 {
        self.worker.clock_skew_ns()
    }
}

#[cfg(test)]
mod tests;
