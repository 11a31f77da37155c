//! Places requests that a file only counts, at independent and uniform times and in order.

use std::{cmp::Reverse, collections::BinaryHeap, iter::Peekable, ops::Range};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::Event;

/// The first of this many random times within the span.
pub fn earliest_of(count: u64, span: Range<f64>, random: &mut Xoshiro256PlusPlus) -> f64 {
    let share = 1.0 - random.random::<f64>().powf(1.0 / count as f64);
    span.start + (span.end - span.start) * share
}

/// A row whose interval has begun. Times are never negative, so their bits sort as they do.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OpenRow {
    next_bits: u64,
    end_bits: u64,
    model: Option<u32>,
    left: u32,
}

/// Each row's count over the interval that starts at its time. Intervals may overlap.
pub struct Spread<I: Iterator> {
    rows: Peekable<I>,
    open: BinaryHeap<Reverse<OpenRow>>,
    interval: f64,
    random: Xoshiro256PlusPlus,
}

impl<I: Iterator<Item = (Event, u32)>> Spread<I> {
    /// The rows are in order of time.
    pub fn new(rows: I, interval: f64, seed: u64) -> Self {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { rows: rows.peekable(), open: BinaryHeap::new(), interval, random }
    }

    fn place_next(&mut self, left: u32, span: Range<f64>, model: Option<u32>) {
        if left > 0 {
            let end_bits = span.end.to_bits();
            let next_bits = earliest_of(left.into(), span, &mut self.random).to_bits();
            self.open.push(Reverse(OpenRow { next_bits, end_bits, model, left }));
        }
    }
}

impl<I: Iterator<Item = (Event, u32)>> Iterator for Spread<I> {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        while let Some(((start, model), count)) = self.rows.next_if(|((start, _), _)| {
            self.open.peek().is_none_or(|first| start.to_bits() < first.0.next_bits)
        }) {
            self.place_next(count, start..start + self.interval, model);
        }
        let Reverse(row) = self.open.pop()?;
        let now = f64::from_bits(row.next_bits);
        self.place_next(row.left - 1, now..f64::from_bits(row.end_bits), row.model);
        Some((now, row.model))
    }
}
