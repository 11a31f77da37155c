//! Azure Functions' trace: a row for each function, with its count of requests in each minute.
//!
//! A day has a billion requests, so only the counts are kept, and each minute's requests are placed
//! at random as the replay reaches them.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    Trace, TraceError,
    columns::CountColumns,
    models::Models,
    quoted,
    rows::Rows,
    spread::earliest_of,
    totals::{self, Totals},
};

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

    fn pop(&mut self) {
        if self.small.pop() == Some(LARGE) {
            self.large.pop();
        }
    }

    fn ends_in_its_sum(&self) -> bool {
        let counts = self.clone().counts();
        counts.split_last().is_some_and(|(last, others)| *last == others.iter().sum::<u64>())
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
pub fn parse_count(cell: &[u8]) -> Option<u32> {
    if let [digit @ b'0'..=b'9'] = cell {
        return Some(u32::from(digit - b'0'));
    }
    let text = str::from_utf8(cell).ok()?.trim();
    // 5.0 is five, as pandas saves it, but 5.000 may be five thousand.
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
    whole.unwrap_or(text).parse().ok().or_else(|| with_exponent(text))
}

/// R saves 100000 as `1e+05`.
#[cold]
fn with_exponent(text: &str) -> Option<u32> {
    let number: f64 = text.parse().ok().filter(|_| text.contains(['e', 'E']))?;
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

pub fn read(rows: &mut Rows, columns: &CountColumns, seed: u64) -> Result<Trace, TraceError> {
    let (mut minutes, mut requests) = (vec![Minute::default(); columns.minutes.len()], 0);
    let (mut models, mut row_models) = (Models::default(), Vec::new());
    let (mut totals, mut busy_rows) = (Totals::default(), 0);
    let (mut last_line, mut last_requests, mut last_may_be_total) = (0, 0, false);
    while rows.advance()? {
        if minutes[0].small.len() * minutes.len() > MAX_CELLS {
            return Err(rows.problem("a trace can have 1.5 billion counts"));
        }
        let labels = columns.labels.iter().map(|&column| rows.cell(column));
        if totals::labels_say_so(labels.clone()) {
            totals.leave_out(rows.line());
            continue;
        }
        (last_line, last_requests) = (rows.line(), 0);
        last_may_be_total = totals::labels_allow_it(labels);
        if !columns.model.is_empty() {
            row_models.push(models.number(rows, &columns.model)?);
        }
        for (minute, &(number, column)) in minutes.iter_mut().zip(&columns.minutes) {
            let cell = rows.row.get(column);
            let count = parse_count(cell).ok_or_else(|| {
                rows.problem(match cell.trim_ascii() {
                    [] => format!("minute {number} has no count"),
                    cell => format!(
                        "the count {} for minute {number} is no whole number from 0 to {} in plain digits",
                        quoted(cell),
                        u32::MAX
                    ),
                })
            })?;
            minute.push(count);
            last_requests += u64::from(count);
        }
        requests += last_requests;
        busy_rows += u64::from(last_requests > 0);
    }

    let [first, last] = [0, minutes.len() - 1].map(|index| columns.minutes[index].0);
    let mut understood = vec![format!("counts from minutes {first} to {last}")];
    understood.push(match &*columns.model {
        [] => "a model for each row".into(),
        model => format!("models from {}", rows.names(model)),
    });
    let used = columns.minutes.iter().map(|minute| minute.1).chain(columns.model.iter().copied());
    understood.extend(rows.left_out(used).map(|names| format!("columns left out: {names}")));
    if busy_rows > 1 && 2 * last_requests == requests && minutes.iter().all(Minute::ends_in_its_sum)
    {
        if last_may_be_total {
            minutes.iter_mut().for_each(Minute::pop);
            requests -= last_requests;
            row_models.pop();
            totals.leave_out(last_line);
        } else if busy_rows > 2 {
            understood.push(format!(
                "line {last_line} is the sum of the rows above, and is replayed too: if it is a total, call it Total"
            ));
        }
    }
    understood.extend(totals.clause());

    let (model_names, renumbered) = models.sorted();
    let has_unnamed = row_models.iter().any(Option::is_none);
    let models = if columns.model.is_empty() { minutes[0].small.len() } else { model_names.len() };
    let seconds = 60.0 * minutes.len() as f64;
    let events =
        minutes.into_iter().zip(0..).flat_map(move |(minute, index): (_, u32)| MinuteEvents {
            remaining: RemainingCounts::new(minute.counts()),
            now: 60.0 * f64::from(index),
            end: 60.0 * f64::from(index + 1),
            random: Xoshiro256PlusPlus::seed_from_u64(seed ^ (u64::from(index) << 32)),
        });
    let events = events.map(move |(seconds, row): (f64, u32)| match row_models.get(row as usize) {
        Some(model) => (seconds, model.map(|model| renumbered[model.index()].index() as u32)),
        None => (seconds, Some(row)),
    });
    Ok(Trace {
        seconds,
        requests,
        models,
        model_names,
        has_unnamed,
        understood,
        events: Box::new(events),
        lengths: Vec::new(),
        prompts: Vec::new(),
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
    /// The time, and the function's row.
    type Item = (f64, u32);

    fn next(&mut self) -> Option<Self::Item> {
        let left = Some(self.remaining.total).filter(|&left| left > 0)?;
        self.now = earliest_of(left, self.now..self.end, &mut self.random);
        Some((self.now, self.remaining.take(self.random.random_range(0..left))))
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
