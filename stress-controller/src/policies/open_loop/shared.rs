//! Shares one schedule among the policies of a run's threads. Each reads all of it and keeps its
//! part, so the traffic is the same however many there are.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::{
    Cx,
    traffic::{Due, Traffic},
};
use crate::types::{Content, ModelId, Time};

const REQUESTS_PER_PIECE: usize = 1024;
/// 2⁶⁴ over the golden ratio, whose multiples fall evenly into any ranges.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// It is freed once every reader has passed it.
#[derive(Debug, Default)]
struct Piece {
    requests: Vec<Due>,
    next: OnceLock<Option<Arc<Piece>>>,
}

impl Drop for Piece {
    /// One at a time, since a reader that was far behind would otherwise overflow the stack.
    fn drop(&mut self) {
        let mut next = self.next.take().flatten();
        while let Some(mut piece) = next.and_then(Arc::into_inner) {
            next = piece.next.take().flatten();
        }
    }
}

#[derive(Debug)]
pub(super) struct SharedSchedule {
    traffic: Arc<Mutex<Traffic>>,
    /// `None` at the end.
    piece: Option<Arc<Piece>>,
    place: usize,
    /// The requests are this reader's for which `turn` falls within `share`.
    turn: u64,
    share: Range<u128>,
    start: Time,
    next: Option<Due>,
}

impl SharedSchedule {
    pub fn new(traffic: Traffic) -> Self {
        Self::of(Arc::new(Mutex::new(traffic)), Some(Arc::default()))
    }

    fn of(traffic: Arc<Mutex<Traffic>>, piece: Option<Arc<Piece>>) -> Self {
        Self { traffic, piece, place: 0, turn: 0, share: 0..0, start: Time::MAX, next: None }
    }

    pub fn fork(&self) -> Self {
        Self::of(self.traffic.clone(), self.piece.clone())
    }

    /// Starts the schedule at that time.
    pub fn begin(&mut self, cx: Cx, start: Time) {
        self.traffic.lock().begin(cx);
        let [from, until] =
            [cx.share().start, cx.share().end].map(|at| (at * 2f64.powi(64)) as u128);
        (self.start, self.share) = (start, from..until);
        self.piece.take_if(|_| from == until);
        self.advance();
    }

    #[inline]
    pub fn peek(&self) -> Option<(Time, ModelId, Content)> {
        self.next.map(|(offset, model, content)| (self.start + offset, model, content))
    }

    #[inline]
    pub fn advance(&mut self) {
        self.next = None;
        while let (None, Some(piece)) = (self.next, &self.piece) {
            let Some(&request) = piece.requests.get(self.place) else {
                (self.piece, self.place) = (self.piece_after(piece), 0);
                continue;
            };
            (self.place, self.turn) = (self.place + 1, self.turn.wrapping_add(SPREAD));
            self.next = self.share.contains(&self.turn.into()).then_some(request);
        }
    }

    /// Whoever comes first also makes the piece after that, so that the others need not wait.
    #[cold]
    fn piece_after(&self, piece: &Piece) -> Option<Arc<Piece>> {
        let is_shared = Arc::strong_count(&self.traffic) > 1;
        let extend = |piece: &Piece, traffic: &mut Traffic| {
            piece.next.get_or_init(|| {
                // Alone it takes few, so that making them holds no request up.
                let count = if is_shared { REQUESTS_PER_PIECE } else { 16 };
                let requests: Vec<_> = traffic.take(count).collect();
                (!requests.is_empty()).then(|| Arc::new(Piece { requests, next: OnceLock::new() }))
            });
        };
        if piece.next.get().is_none() {
            extend(piece, &mut self.traffic.lock());
        }
        let next = piece.next.get()?.clone()?;
        if is_shared && let Some(mut traffic) = self.traffic.try_lock() {
            extend(&next, &mut traffic);
        }
        Some(next)
    }
}
