//! Azure Functions' trace: a row for each function, with its count of requests in each minute.
//!
//! A day has a billion requests, so only the counts are kept, and each minute's requests are placed
//! at random as the replay reaches them.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Event, Trace, TraceError, quoted, rows::Rows};

/// Twenty of Azure's days.
const MAX_CELLS: usize = 1_500_000_000;
/// In a minute's bytes this stands for a count that is in its list of large ones.
const LARGE: u8 = u8::MAX;

/// Every function's count. Nearly all are small, and take one byte.
#[derive(Clone, Default)]
struct Minute {
    small: Vec<u8>,
    large: Vec<u32>,
}

impl Minute {
    #[inline]
    fn push(&mut self, count: u32) {
        self.small.push(count.min(LARGE.into()) as u8);
        if count >= LARGE.into() {
            self.large.push(count);
        }
    }

    fn counts(self) -> Vec<u64> {
        let mut large = self.large.into_iter();
        let count = |small: u8| {
            if small == LARGE { large.next().unwrap_or(0).into() } else { small.into() }
        };
        self.small.into_iter().map(count).collect()
    }
}

#[inline]
fn parse_count(cell: &[u8]) -> Option<u32> {
    if let [digit @ b'0'..=b'9'] = cell {
        return Some(u32::from(digit - b'0'));
    }
    let text = str::from_utf8(cell).ok()?.trim();
    // 5.0 is five, as pandas saves it, but 5.000 may be five thousand.
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
    whole.unwrap_or(text).parse().ok()
}

pub fn read(rows: &mut Rows, columns: &[(u32, usize)], seed: u64) -> Result<Trace, TraceError> {
    let (mut minutes, mut requests) = (vec![Minute::default(); columns.len()], 0);
    while rows.advance()? {
        if minutes[0].small.len() * minutes.len() > MAX_CELLS {
            return Err(rows.problem("a trace can have 1.5 billion counts"));
        }
        if rows.cell(0).eq_ignore_ascii_case(b"total") {
            return Err(rows.problem("a row of totals would count every request twice; remove it"));
        }
        for (minute, &(number, column)) in minutes.iter_mut().zip(columns) {
            let cell = rows.row.get(column).unwrap_or_default();
            let count = parse_count(cell).ok_or_else(|| {
                rows.problem(match cell.trim_ascii() {
                    [] => format!("minute {number} has no count"),
                    cell => format!(
                        "the count {} for minute {number} is no whole number from 0 to {}",
                        quoted(cell),
                        u32::MAX
                    ),
                })
            })?;
            minute.push(count);
            requests += u64::from(count);
        }
    }
    let seconds = 60.0 * minutes.len() as f64;
    let events =
        minutes.into_iter().zip(0..).flat_map(move |(minute, index): (_, u32)| MinuteEvents {
            remaining: RemainingCounts::new(minute.counts()),
            now: 60.0 * f64::from(index),
            end: 60.0 * f64::from(index + 1),
            random: Xoshiro256PlusPlus::seed_from_u64(seed ^ (u64::from(index) << 32)),
        });
    Ok(Trace {
        seconds,
        requests,
        model_names: Vec::new(),
        has_unnamed: false,
        events: Box::new(events),
    })
}

/// One minute's requests, at independent and uniform times, in order.
struct MinuteEvents {
    remaining: RemainingCounts,
    now: f64,
    end: f64,
    random: Xoshiro256PlusPlus,
}

impl Iterator for MinuteEvents {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let left = Some(self.remaining.total).filter(|&left| left > 0)?;
        // The least of `left` uniform numbers.
        let share = 1.0 - self.random.random::<f64>().powf(1.0 / left as f64);
        self.now += (self.end - self.now) * share;
        Some((self.now, Some(self.remaining.take(self.random.random_range(0..left)))))
    }
}

/// Draws functions by their counts, without replacement. It is a Fenwick tree: entry `i`, counted
/// from 1, sums as many counts up to `i` as the lowest set bit of `i` is worth.
struct RemainingCounts {
    sums: Vec<u64>,
    total: u64,
}

impl RemainingCounts {
    fn new(mut sums: Vec<u64>) -> Self {
        let total = sums.iter().sum();
        for index in 0..sums.len() {
            let (sum, parent) = (sums[index], index | (index + 1));
            sums.get_mut(parent).into_iter().for_each(|parent| *parent += sum);
        }
        Self { sums, total }
    }

    /// Removes the request of this rank, and gives its function.
    fn take(&mut self, mut rank: u64) -> u32 {
        let mut before = 0;
        for step in (0..=self.sums.len().ilog2()).rev().map(|bit| 1 << bit) {
            match self.sums.get_mut(before + step - 1) {
                Some(sum) if *sum <= rank => (rank, before) = (rank - *sum, before + step),
                Some(sum) => *sum -= 1,
                None => {}
            }
        }
        self.total -= 1;
        before as u32
    }
}
