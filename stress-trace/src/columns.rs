//! Which column holds what, from the flags and the header.

use super::{Layout, TraceError, lengths::ROLES, listed, names, quoted, timestamps};

#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("the column {0} is not named by a plain minute")]
    GarbledMinute(String),
    #[error("minute {1} follows minute {0}")]
    MissingMinute(u32, u32),
    #[error("it lists functions, but has no columns of counts for minutes 1, 2, 3 and so on")]
    NoMinutes,
    #[error("it has a column of counts for each minute, so only --model-column applies")]
    StrayFlag,
    #[error("both {0} and {1} could be the {2}; choose with --{2}-column")]
    TwoColumns(String, String, &'static str),
    #[error(
        "no column is known to be the time; name it with --time-column, and the model's with --model-column"
    )]
    NoTime,
    #[error("--{0}-column {1} names no column")]
    NoSuchColumn(&'static str, String),
    #[error("--time-column can be given twice at most: for the date, and then the time of day")]
    ManyTimes,
    #[error(
        "{0} is when requests ended; name how long they took with --duration-column, or take it for their arrival with --time-column"
    )]
    OnlyEnds(String),
    #[error("--count-interval needs a column of counts; name it with --count-column")]
    NothingToSpread,
    #[error(
        "a row that counts requests has no one length or prompt; pass --count-column '' if each is one"
    )]
    CountedLengths,
}

impl HeaderError {
    pub fn no_time(layout: &Layout) -> Self {
        layout.time.first().map_or(Self::NoTime, |name| Self::NoSuchColumn("time", quoted(name)))
    }

    pub fn is_about_minutes(&self) -> bool {
        matches!(
            self,
            Self::GarbledMinute(_) | Self::MissingMinute(..) | Self::NoMinutes | Self::StrayFlag
        )
    }

    pub fn at(self, line: u64, header: &[String]) -> TraceError {
        match self.is_about_minutes() {
            true => TraceError::at(line, self),
            false => TraceError::at(line, format!("{self}. The columns are {}", listed(header))),
        }
    }
}

/// A column of times or durations.
#[derive(Clone, Copy)]
pub struct Timed {
    pub column: usize,
    /// How many of its unit make a second, if a flag or the header says.
    pub per_second: Option<f64>,
}

#[derive(Default)]
pub struct RequestColumns {
    /// One column, or the date's and then the time of day's.
    pub time: Vec<usize>,
    /// How many of the time's unit make a second, if a flag or the header says.
    pub per_second: Option<f64>,
    pub is_time_guessed: bool,
    pub is_called_date: bool,
    pub duration: Option<Timed>,
    pub model: Vec<usize>,
    pub count: Option<usize>,
    /// Those of the prompt and of the answer.
    pub lengths: [Option<usize>; 2],
    /// The prompt itself, or the ids of its blocks.
    pub text: Option<usize>,
}

pub struct CountColumns {
    /// Each minute's number and its column, in order of time.
    pub minutes: Vec<(u32, usize)>,
    /// Those before the counts, or all the others if the counts come first.
    pub labels: Vec<usize>,
    pub model: Vec<usize>,
}

pub enum Columns {
    Requests(RequestColumns),
    Counts(CountColumns),
}

impl Layout {
    pub(super) fn names_no_column(&self) -> bool {
        self.time.is_empty() && self.model.is_empty() && !self.has_row_flags()
    }

    /// Whether it says something that only a row with its own time can have.
    fn has_row_flags(&self) -> bool {
        let names_lengths =
            [&self.prompt, &self.output, &self.text].into_iter().flatten().any(|it| !it.is_empty());
        self.count.is_some()
            || self.duration.is_some()
            || self.count_interval.is_some()
            || names_lengths
    }
}

impl Columns {
    /// For a file of nothing but times.
    pub fn bare() -> Self {
        Self::Requests(RequestColumns { time: vec![0], ..Default::default() })
    }

    /// `None` if the names are no header at all. `first` is the row under them.
    pub fn from_header(
        names: &[String],
        first: &[String],
        layout: &Layout,
    ) -> Option<Result<Self, HeaderError>> {
        let table = Table { names, first, layout };
        if layout.time.is_empty()
            && let Some(minutes) = table.minutes()
        {
            return Some(
                minutes.and_then(|minutes| table.count_columns(minutes)).map(Self::Counts),
            );
        }
        let times = table.times().transpose()?;
        Some(times.and_then(|times| table.request_columns(&times)).map(Self::Requests))
    }
}

/// The top of a table, and what the user says of it.
struct Table<'a> {
    names: &'a [String],
    first: &'a [String],
    layout: &'a Layout,
}

impl Table<'_> {
    fn called(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<usize> {
        (0..self.names.len()).filter(|&column| is_wanted(&self.names[column])).collect()
    }

    fn only(&self, found: &[usize], role: &'static str) -> Result<Option<usize>, HeaderError> {
        match *found {
            [a, b, ..] => {
                Err(HeaderError::TwoColumns(quoted(&self.names[a]), quoted(&self.names[b]), role))
            }
            _ => Ok(found.first().copied()),
        }
    }

    /// The column with the first of these names that any has.
    fn usual(&self, usual: &[&str], role: &'static str) -> Result<Option<usize>, HeaderError> {
        let mut found = usual.iter().map(|usual| self.called(|name| names::plain(name) == *usual));
        self.only(&found.find(|found| !found.is_empty()).unwrap_or_default(), role)
    }

    /// The column that a flag names: exactly, or else in any case.
    fn named(&self, wanted: &str, role: &'static str) -> Result<usize, HeaderError> {
        let mut found = self.called(|name| name == wanted.trim());
        if found.is_empty() {
            found = self.called(|name| name.to_lowercase() == wanted.trim().to_lowercase());
        }
        self.only(&found, role)?.ok_or_else(|| HeaderError::NoSuchColumn(role, quoted(wanted)))
    }

    fn timed(&self, column: usize) -> Timed {
        Timed { column, per_second: names::unit_in(&self.names[column]) }
    }

    /// `NAME` or `NAME:UNIT`.
    fn named_with_unit(&self, wanted: &str, role: &'static str) -> Result<Timed, HeaderError> {
        self.named(wanted, role).map(|column| self.timed(column)).or_else(|error| {
            let parts =
                wanted.rsplit_once(':').and_then(|(name, unit)| Some((name, names::unit(unit)?)));
            let (name, per_second) = parts.ok_or(error)?;
            Ok(Timed { column: self.named(name, role)?, per_second: Some(per_second) })
        })
    }

    fn named_models(&self) -> Result<Vec<usize>, HeaderError> {
        let wanted = self.layout.model.iter().filter(|name| !name.is_empty());
        wanted.map(|name| self.named(name, "model")).collect()
    }

    /// `None` if no column is the time.
    fn times(&self) -> Result<Option<Vec<Timed>>, HeaderError> {
        if let Some(first) = self.layout.time.first() {
            if matches!(self.named_with_unit(first, "time"), Err(HeaderError::NoSuchColumn(..))) {
                return Ok(None);
            }
            let named = self.layout.time.iter().map(|name| self.named_with_unit(name, "time"));
            return named.collect::<Result<_, _>>().map(Some);
        }
        let guesses = [names::is_timestamp, names::is_arrival, names::is_end];
        let mut found = guesses.into_iter().map(|guess| self.called(guess));
        let found = found.find(|found| !found.is_empty()).unwrap_or_default();
        let columns = match self.date_and_time_of_day() {
            Some(pair) if !found.is_empty() && found.iter().all(|it| pair.contains(it)) => {
                pair.into()
            }
            _ => Vec::from_iter(self.only(&found, "time")?),
        };
        Ok((!columns.is_empty()).then(|| columns.into_iter().map(|it| self.timed(it)).collect()))
    }

    /// They are known by their first values, so their names do not matter.
    fn date_and_time_of_day(&self) -> Option<[usize; 2]> {
        let holding = |is_wanted: &dyn Fn(&str, &str) -> bool| {
            let cells = self.names.iter().zip(self.first).enumerate();
            let mut found = cells.filter(|(_, (name, cell))| is_wanted(name, cell)).map(|it| it.0);
            found.next().filter(|_| found.next().is_none())
        };
        let is_date = |name: &str, cell: &str| timestamps::is_day(cell, names::is_date(name));
        let is_time =
            |name: &str, cell: &str| timestamps::is_time_of_day(cell) && !names::is_duration(name);
        Some([holding(&is_date)?, holding(&is_time)?])
    }

    fn request_columns(&self, times: &[Timed]) -> Result<RequestColumns, HeaderError> {
        let (layout, is_time_guessed) = (self.layout, self.layout.time.is_empty());
        let (&[time] | &[_, time]) = times else { return Err(HeaderError::ManyTimes) };
        let time_name = &self.names[time.column];
        let duration = match layout.duration.as_deref() {
            Some("") => None,
            Some(name) => Some(self.named_with_unit(name, "duration")?),
            None if names::is_end(time_name) => {
                match self.only(&self.called(names::is_duration), "duration")? {
                    None if is_time_guessed => {
                        return Err(HeaderError::OnlyEnds(quoted(time_name)));
                    }
                    found => found.map(|column| self.timed(column)),
                }
            }
            None => None,
        };
        let model = match layout.model.is_empty() {
            true => Vec::from_iter(self.usual(&names::MODELS, "model")?),
            false => self.named_models()?,
        };
        let count = match layout.count.as_deref() {
            Some("") => None,
            Some(name) => Some(self.named(name, "count")?),
            None => self.usual(&names::COUNTS, "count")?,
        };
        if count.is_none() && layout.count_interval.is_some() {
            return Err(HeaderError::NothingToSpread);
        }
        let length = |role: usize| match [&layout.prompt, &layout.output][role].as_deref() {
            Some("") => Ok(None),
            Some(_) if count.is_some() => Err(HeaderError::CountedLengths),
            Some(name) => self.named(name, ROLES[role]).map(Some),
            None if count.is_some() => Ok(None),
            None => self.usual(names::LENGTHS[role], ROLES[role]),
        };
        let text = match layout.text.as_deref() {
            Some("") => None,
            Some(_) if count.is_some() => return Err(HeaderError::CountedLengths),
            Some(name) => Some(self.named(name, "text")?),
            None if count.is_some() => None,
            // A column of numbers that is called `prompt` holds lengths.
            None => self.usual(&names::TEXTS, "text")?.filter(|&column| {
                self.first.get(column).is_none_or(|cell| cell.parse::<f64>().is_err())
            }),
        };
        let is_mooncake = is_time_guessed && self.names.iter().any(|name| name == names::MOONCAKE);
        let per_second = time.per_second.or(is_mooncake.then_some(1e3));
        let time = times.iter().map(|it| it.column).collect();
        let is_called_date = names::is_date(time_name);
        Ok(RequestColumns {
            time,
            per_second,
            is_time_guessed,
            is_called_date,
            duration,
            model,
            count,
            lengths: [length(0)?, length(1)?],
            text,
        })
    }

    /// `None` if this is no table of counts for each minute.
    fn minutes(&self) -> Option<Result<Vec<(u32, usize)>, HeaderError>> {
        let numbered = self.names.iter().zip(0..);
        let mut minutes: Vec<(u32, usize)> =
            numbered.filter_map(|(name, column)| Some((name.parse().ok()?, column))).collect();
        minutes.sort_unstable();
        let gap = minutes.windows(2).find(|pair| pair[1].0 - pair[0].0 != 1);
        let has_label = self.names.iter().any(|name| name.starts_with(char::is_alphabetic));
        if minutes.len() >= 2 && has_label && gap.is_none() {
            let garbled = self.garbled_minute(minutes[0]).map(quoted);
            return Some(garbled.map(HeaderError::GarbledMinute).map_or(Ok(minutes), Err));
        }
        let error = gap.map_or(HeaderError::NoMinutes, |pair| {
            HeaderError::MissingMinute(pair[0].0, pair[1].0)
        });
        self.names
            .iter()
            .any(|name| name.eq_ignore_ascii_case("hashfunction"))
            .then_some(Err(error))
    }

    /// A column that was surely meant as a minute, and that would otherwise be skipped as a label.
    fn garbled_minute(&self, (first, column): (u32, usize)) -> Option<&String> {
        let is_garbled = |&(index, name): &(usize, &String)| {
            let name = name.to_lowercase();
            let is_label =
                ["hash", "func", "trigger", "model", "name"].iter().any(|word| name.contains(word));
            name.parse::<u32>().is_err()
                && (name.starts_with(char::is_numeric)
                    || (first > 1 && index + 1 == column && !is_label))
        };
        self.names.iter().enumerate().find(is_garbled).map(|(_, name)| name)
    }

    fn count_columns(&self, minutes: Vec<(u32, usize)>) -> Result<CountColumns, HeaderError> {
        if self.layout.has_row_flags() {
            return Err(HeaderError::StrayFlag);
        }
        let labels = match minutes.iter().map(|minute| minute.1).min() {
            Some(first @ 1..) => (0..first).collect(),
            _ => self.called(|name| name.parse::<u32>().is_err()),
        };
        Ok(CountColumns { minutes, labels, model: self.named_models()? })
    }
}
