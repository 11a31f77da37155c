//! One card's part in an all-reduce, with every sum checked.

use std::time::{Duration, Instant};

use super::{
    patterns::{Pattern, Span, Sweeper},
    stopwatch::Stopwatch,
};
use crate::driver::{self, Address, Communicator, Context, Device, Stream};

/// A message grows from the first size to the second, unless a slow link makes it take too long.
const SIZES: [u64; 2] = [256 << 10, 256 << 20];
const GROWTH: u64 = 4;
/// By then the link's latency is no part of its rate.
const LONG_ENOUGH_NS: u64 = 25_000_000;
/// Sums that are queued together. The first only lines the ranks up, and is not counted.
const BATCH: usize = 4;
const SMALL_SUMS: u64 = 20;

/// Why a card came to no result.
pub enum Halt {
    Driver(driver::Error),
    Nccl(String),
}

impl From<driver::Error> for Halt {
    fn from(error: driver::Error) -> Self {
        Self::Driver(error)
    }
}

impl From<String> for Halt {
    fn from(error: String) -> Self {
        Self::Nccl(error)
    }
}

/// What one card saw.
pub struct Seen {
    pub gb_s: f64,
    pub latency_ns: u64,
    pub wrong: Option<String>,
}

/// A card that has all that it needs, since an allocation beside a running sum can deadlock.
pub struct Rank {
    pub context: Context,
    stream: Stream,
    sweeper: Sweeper,
    /// A sweeper stops writing after a wrong word, which would spoil the next sum for every rank.
    writer: Sweeper,
    stopwatches: Vec<Stopwatch>,
    from: Address,
    to: Address,
    /// How many large sums came before, which is the same on every rank.
    sums: u64,
    wrong: Option<String>,
}

/// A rank's place in its group.
pub struct Place<'a> {
    pub group: &'a Communicator<'a>,
    pub rank: u64,
    pub ranks: u64,
}

impl Rank {
    pub fn new(device: Device) -> driver::Result<Self> {
        let context = device.open()?;
        let stream = context.stream()?;
        Ok(Self {
            context,
            stream,
            sweeper: Sweeper::on(context, stream)?,
            writer: Sweeper::on(context, stream)?,
            stopwatches: (0..BATCH).map(|_| Stopwatch::new(context)).collect::<Result<_, _>>()?,
            from: context.allocate(SIZES[1])?,
            to: context.allocate(SIZES[1])?,
            sums: 0,
            wrong: None,
        })
    }

    /// Every rank must make the same calls, so they vote on each step. One that has seen a wrong sum
    /// goes on, so that the others do not hang.
    pub fn run(&mut self, place: &Place, length: Duration) -> Result<Seen, Halt> {
        let mut bytes = SIZES[0];
        while bytes < SIZES[1] {
            let is_slow = self.batch(place, bytes)?.into_iter().all(|ns| ns > LONG_ENOUGH_NS);
            if self.does_any(place, is_slow)? {
                break;
            }
            bytes *= GROWTH;
        }
        let (began, mut sums, mut device_ns) = (Instant::now(), 0, 0);
        while sums == 0 || !self.does_any(place, began.elapsed() >= length)? {
            device_ns += self.batch(place, bytes)?.iter().sum::<u64>();
            sums += BATCH as u64 - 1;
        }
        let latency_ns = self.latency_ns(place)?;
        let gb_s = bus_bandwidth(sums * bytes, device_ns, place.ranks);
        Ok(Seen { gb_s, latency_ns, wrong: self.wrong.take() })
    }

    /// The device time of each sum but the first.
    fn batch(&mut self, place: &Place, bytes: u64) -> Result<Vec<u64>, Halt> {
        let [from, to] = [self.from, self.to].map(|start| [Span::movable(start, bytes)]);
        for stopwatch in &self.stopwatches {
            self.sums += 1;
            self.writer.write(&from, term(place.rank, place.ranks, self.sums))?;
            let mut queued = Ok(());
            stopwatch.around(&self.stream, || {
                queued = place.group.sum(self.from, self.to, bytes, &self.stream);
                Ok(())
            })?;
            queued?;
            self.sweeper.check(&to, total(place.ranks, self.sums))?;
        }
        if let Some(finding) = self.sweeper.finish()? {
            self.wrong.get_or_insert(finding.to_string());
        }
        Ok(self.stopwatches[1..].iter().map(Stopwatch::elapsed_ns).collect::<Result<_, _>>()?)
    }

    fn does_any(&mut self, place: &Place, agrees: bool) -> Result<bool, Halt> {
        self.stream.fill(self.from, 8, agrees.into())?;
        place.group.sum(self.from, self.to, 8, &self.stream)?;
        // The fill wrote both halves of the word, so both hold the count.
        let [votes, again] = self.sweeper.read::<[u32; 2]>(self.to)?.map(u64::from);
        if votes != again || !(agrees.into()..place.ranks + u64::from(agrees)).contains(&votes) {
            self.wrong.get_or_insert(format!(
                "a count of {} ranks came to {votes} and {again}",
                place.ranks
            ));
        }
        Ok(votes.min(again) > 0)
    }

    /// The mean time for 8 bytes.
    fn latency_ns(&mut self, place: &Place) -> Result<u64, Halt> {
        let Self { stream, from, to, .. } = *self;
        let mut results = (0..=SMALL_SUMS).map(|index| to + 16 * index);
        let all = results.clone();
        stream.fill(from, 8, 1)?;
        stream.fill(to, 16 * (SMALL_SUMS + 1), 0)?;
        let sum = |to| place.group.sum(from, to, 8, &stream);
        let mut queued = results.by_ref().take(1).try_for_each(sum);
        self.stopwatches[0].around(&stream, || {
            queued = queued.clone().and_then(|()| results.try_for_each(sum));
            Ok(())
        })?;
        queued?;
        for at in all {
            let found = self.sweeper.read::<[u32; 2]>(at)?;
            if found != [place.ranks as u32; 2] {
                self.wrong
                    .get_or_insert(format!("a count of {} ranks came to {found:?}", place.ranks));
            }
        }
        Ok(self.stopwatches[0].elapsed_ns()? / SMALL_SUMS)
    }
}

/// As nccl-tests defines it, in GB/s.
fn bus_bandwidth(bytes: u64, device_ns: u64, ranks: u64) -> f64 {
    bytes as f64 / device_ns.max(1) as f64 * 2.0 * (ranks - 1) as f64 / ranks as f64
}

/// What a rank adds to that sum. The kernels can check only a pattern, so the terms must add up to one.
///
/// One rank has the total, and they take turns at that. The others pair up with a random pattern and
/// its inverse, which add up to -1. One or two constants make up for those.
fn term(rank: u64, ranks: u64, sum: u64) -> Pattern {
    let (role, constants) = ((rank + sum) % ranks, 1 + ranks % 2);
    let (pairs, arbitrary) = ((ranks - 1 - constants) / 2, (constants - 1) * 0x9e37_79b9_7f4a_7c15);
    match role.checked_sub(1 + constants) {
        None if role == 0 => total(ranks, sum),
        None if role == 1 => Pattern::constant(pairs.wrapping_sub(arbitrary)),
        None => Pattern::constant(arbitrary),
        Some(index) if index % 2 == 0 => Pattern::random(sum * ranks + 1 + index / 2),
        Some(index) => Pattern::random(sum * ranks + 1 + index / 2).inverted(),
    }
}

/// Each sum has its own, so that the one before cannot pass for it.
fn total(ranks: u64, sum: u64) -> Pattern {
    Pattern::random(sum * ranks)
}

#[cfg(test)]
mod tests {
    #[test]
    fn bus_bandwidth_is_the_rate_that_each_link_carries() {
        assert_eq!([2, 8].map(|ranks| super::bus_bandwidth(1000, 10, ranks)), [100.0, 175.0]);
    }
}
