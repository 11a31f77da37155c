//! The history of one fact, in bounded memory.

use serde::{Deserialize, Serialize};

use super::Value;

/// The first, last, lowest and highest reading of one fact.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Stored", from = "Stored", bound = "T: Value")]
pub struct Track<T> {
    first: Option<T>,
    /// The last, the lowest and the highest. Most facts never change, and so need none.
    changed: Option<Box<[T; 3]>>,
    /// The latest reading of the card left it out.
    is_stale: bool,
}

impl<T> Default for Track<T> {
    fn default() -> Self {
        Self { first: None, changed: None, is_stale: false }
    }
}

impl<T: Value> Track<T> {
    /// Takes in a reading.
    pub fn add(&mut self, value: Option<T>) {
        self.is_stale = value.is_none();
        let Some(value) = value else { return };
        let Some(first) = &self.first else { return self.first = Some(value) };
        if self.last() != Some(&value) {
            let unchanged = || Box::new([first; 3].map(T::clone));
            let [last, lowest, highest] = &mut **self.changed.get_or_insert_with(unchanged);
            if value < *lowest {
                lowest.clone_from(&value);
            } else if value > *highest {
                highest.clone_from(&value);
            }
            *last = value;
        }
    }

    /// Whether it has never been read.
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// The first value that was read.
    pub fn first(&self) -> Option<&T> {
        self.first.as_ref()
    }

    /// The last value that was read, however long ago.
    pub fn last(&self) -> Option<&T> {
        self.nth(0)
    }

    /// The value in the card's latest reading.
    pub fn current(&self) -> Option<&T> {
        self.last().filter(|_| !self.is_stale)
    }

    /// The lowest value that was read.
    pub fn lowest(&self) -> Option<&T> {
        self.nth(1)
    }

    /// The highest value that was read.
    pub fn highest(&self) -> Option<&T> {
        self.nth(2)
    }

    fn nth(&self, index: usize) -> Option<&T> {
        self.changed.as_ref().map(|values| &values[index]).or(self.first())
    }
}

impl Track<u64> {
    /// How far a counter rose in the run.
    pub fn rise(&self) -> u64 {
        self.highest()
            .zip(self.first())
            .map_or(0, |(highest, first)| highest.saturating_sub(*first))
    }
}

/// Values are stored as they are sent.
#[derive(Serialize, Deserialize)]
struct Stored {
    first: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_lowest_highest: Option<[String; 3]>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_stale: bool,
}

impl<T: Value> From<Track<T>> for Stored {
    fn from(Track { first, changed, is_stale }: Track<T>) -> Self {
        let last_lowest_highest = changed.map(|values| values.each_ref().map(T::spell));
        Self {
            first: first.map(|it| it.spell()).unwrap_or_default(),
            last_lowest_highest,
            is_stale,
        }
    }
}

impl<T: Value> From<Stored> for Track<T> {
    fn from(Stored { first, last_lowest_highest, is_stale }: Stored) -> Self {
        let parse = |texts: [String; 3]| {
            texts.iter().map(|text| T::parse(text)).collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        Self { first: T::parse(&first), changed: last_lowest_highest.and_then(parse), is_stale }
    }
}
