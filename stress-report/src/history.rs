//! Follows each card through stored runs, by its UUID, and names those that are wearing.

mod page;
mod read;

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use gpu_health::{
    GpuStatus, Rate,
    wear::{Counter, Gauge, Trend},
};

use self::read::{Identity, Sample};
use crate::{
    Error, files,
    report::page::{NO_WEAR, counted, text},
};

/// A count that starts again with the driver is judged over this much of a card's latest runs.
const COUNTED_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const LISTED_CARDS: usize = 64;

/// What stored runs say of each card over time. It prints as `stressctl history` does.
#[derive(Debug)]
pub struct History {
    runs: usize,
    /// Those that are wearing come first.
    cards: Vec<Card>,
    /// Why some runs or cards were left out.
    notes: Vec<String>,
}

#[derive(Debug)]
struct Card {
    identity: Identity,
    /// At least one, in order of time.
    samples: Vec<Sample>,
    signs: Vec<(Figure, String)>,
}

#[derive(Clone, Copy, Debug)]
enum Figure {
    Counter(Counter),
    Gauge(Gauge),
    Verdicts,
}

impl History {
    /// Reads these stored runs. A folder of runs stands for those in it, and for those of its trials.
    pub fn read(folders: &[PathBuf]) -> Result<Self, Error> {
        let read::Runs { count, cards, notes } = read::all(folders)?;
        let card = |(identity, mut samples): (_, Vec<Sample>)| {
            samples.sort_by_key(|sample| sample.at);
            // A retest or a merge holds cards that another run has too.
            samples.dedup();
            let mut card = Card { identity, samples, signs: Vec::new() };
            card.signs = card.own_signs();
            card
        };
        let mut cards = Vec::from_iter(cards.into_iter().map(card));
        Gauge::all().for_each(|gauge| add_trends(gauge, &mut cards));
        cards.sort_by_cached_key(|card| {
            (card.signs.is_empty(), card.last().place.clone(), card.identity.uuid.clone())
        });
        Ok(Self { runs: count, cards, notes })
    }

    /// How many cards are wearing.
    pub fn wearing(&self) -> usize {
        self.cards.partition_point(|card| !card.signs.is_empty())
    }

    /// Writes a page with a chart of each sign of wear. It replaces only such a page.
    pub fn write_page(&self, path: &Path) -> Result<(), Error> {
        let title = format!("<title>stressctl {}:", page::SUBJECT);
        if path.exists() && !std::fs::read_to_string(path).is_ok_and(|html| html.contains(&title)) {
            return Err(Error::writing(path)(std::io::Error::other("another file is there")));
        }
        files::replace(path, page::render(self))
    }

    fn extent(&self) -> String {
        let times = self.cards.iter().flat_map(|card| [card.samples[0].at, card.last().at]);
        let [from, to] =
            [times.clone().min(), times.max()].map(|it| it.map(day).unwrap_or_default());
        format!(
            "{} in {}, from {from} to {to}",
            counted(self.cards.len(), "card"),
            counted(self.runs, "run")
        )
    }

    fn headline(&self) -> String {
        match self.wearing() {
            0 => NO_WEAR.into(),
            1 => "1 card is wearing".into(),
            count => format!("{} are wearing", counted(count, "card")),
        }
    }

    fn simulation_notice(&self) -> Option<&'static str> {
        let is_simulated =
            self.cards.iter().any(|it| gpu_health::facts::is_simulated(&it.identity.name));
        is_simulated
            .then_some("this history is of simulated cards, and says nothing of real hardware")
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.extent())?;
        for card in self.cards[..self.wearing()].iter().take(LISTED_CARDS) {
            writeln!(f, "\n{}\n  {}", card.title(), card.description())?;
            card.signs.iter().try_for_each(|(_, sign)| writeln!(f, "  {sign}"))?;
        }
        if self.wearing() > LISTED_CARDS {
            writeln!(f, "\nand {} more", self.wearing() - LISTED_CARDS)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))?;
        write!(f, "\n{}", self.headline())?;
        self.simulation_notice().iter().try_for_each(|notice| write!(f, "\n{notice}"))
    }
}

fn day(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()[.."2026-12-31".len()].into()
}

fn add_trends(gauge: Gauge, cards: &mut [Card]) {
    let mut by_model = HashMap::<_, (Vec<_>, Vec<_>)>::new();
    for (index, card) in cards.iter().enumerate() {
        let values = Vec::from_iter(card.series(Figure::Gauge(gauge)).into_iter().map(|it| it.1));
        let like_cards = by_model.entry(card.identity.name.clone()).or_default();
        like_cards.extend(Trend::of(&values).map(|trend| (index, trend)));
    }
    for (indexes, trends) in by_model.into_values() {
        let judged = indexes.into_iter().zip(&trends).zip(gauge.wearing(&trends));
        for ((index, &Trend { from, to, .. }), _) in judged.filter(|&(_, is_wearing)| is_wearing) {
            let ([from, to], way) =
                ([from, to].map(Rate::spell), if to < from { "fell" } else { "rose" });
            let sign = format!("its {gauge} {way} from {from} to {to} {}", gauge.unit());
            cards[index].signs.push((Figure::Gauge(gauge), sign));
        }
    }
}

impl Card {
    fn last(&self) -> &Sample {
        self.samples.last().expect("a card is known from a sample")
    }

    fn title(&self) -> String {
        let serial = self.identity.serial.as_deref().map(|it| format!(" (serial {})", text(it)));
        format!("{}{}", self.last().place, serial.unwrap_or_default())
    }

    fn description(&self) -> String {
        let moved = self.samples.iter().rfind(|it| it.place != self.last().place);
        let moved = moved.map(|it| format!(", which was {} until {}", it.place, day(it.at)));
        format!("{}{}", text(&self.identity.uuid), moved.unwrap_or_default())
    }

    /// A gauge's values are those of the level that it was last read at, since a longer test is hotter.
    fn series(&self, figure: Figure) -> Vec<(SystemTime, f64)> {
        let value = |sample: &Sample| match figure {
            Figure::Counter(counter) => sample.counter(counter).map(|count| count as f64),
            Figure::Gauge(gauge) => sample.gauge(gauge),
            Figure::Verdicts => (sample.status != GpuStatus::Untested)
                .then(|| f64::from(sample.status == GpuStatus::Fail)),
        };
        let Some(last) = self.samples.iter().rfind(|it| value(it).is_some()) else {
            return Vec::new();
        };
        let is_like = |sample: &&Sample| match figure {
            Figure::Gauge(gauge) => {
                sample.level == last.level
                    && (sample.place == last.place || !gauge.depends_on_place())
            }
            _ => true,
        };
        self.samples.iter().filter(is_like).filter_map(|it| Some((it.at, value(it)?))).collect()
    }

    /// Those that need no like cards to show them.
    fn own_signs(&self) -> Vec<(Figure, String)> {
        let is_old = |it: &Sample| it.at + COUNTED_FOR < self.last().at;
        // With the last one before them, which they are counted from.
        let recent = &self.samples[self.samples.partition_point(is_old).saturating_sub(1)..];
        let leap = |&counter: &Counter| {
            let samples = if counter.is_for_life() { &self.samples } else { recent };
            let readings = Vec::from_iter(samples.iter().filter_map(|it| it.counter(counter)));
            let sign = format!("{} since {}", counter.leap(&readings)?, day(samples[0].at));
            Some((Figure::Counter(counter), sign))
        };
        let verdicts = self.series(Figure::Verdicts);
        let failures = verdicts.iter().filter(|it| it.1 > 0.0).count();
        let spells = verdicts.chunk_by(|a, b| a.1 == b.1).filter(|alike| alike[0].1 > 0.0).count();
        let of_runs = format!("{failures} of {}", counted(verdicts.len(), "run"));
        let verdict = match verdicts.last() {
            Some(last) if last.1 > 0.0 => Some(format!("it failed {of_runs}, and the last")),
            _ => (spells > 1).then(|| format!("it failed {of_runs}, and passed in between")),
        };
        Counter::ALL
            .iter()
            .filter_map(leap)
            .chain(verdict.map(|it| (Figure::Verdicts, it)))
            .collect()
    }
}
