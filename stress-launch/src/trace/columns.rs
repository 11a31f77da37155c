//! What a trace's header says of its columns.

use csv::ByteRecord;

use super::quoted;

/// Names are compared in lower case, with only their letters and digits.
const TIME_NAMES: [&str; 14] = [
    "time",
    "ts",
    "date",
    "datetime",
    "arrival",
    "arrivaltime",
    "arrivedat",
    "createdat",
    "start",
    "starttime",
    "offset",
    "epoch",
    "unixtime",
    "seconds",
];
const MODEL_NAMES: [&str; 6] = ["model", "modelname", "modelid", "modelpath", "function", "func"];
/// What may follow a time's name, and how many of that make a second.
const UNITS: [(&str, Option<f64>); 13] = [
    ("", None),
    ("utc", None),
    ("s", Some(1.0)),
    ("sec", Some(1.0)),
    ("secs", Some(1.0)),
    ("seconds", Some(1.0)),
    ("ms", Some(1e3)),
    ("millis", Some(1e3)),
    ("milliseconds", Some(1e3)),
    ("us", Some(1e6)),
    ("µs", Some(1e6)),
    ("ns", Some(1e9)),
    ("nanos", Some(1e9)),
];

#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("the column {0} is not named by a plain minute")]
    GarbledMinute(String),
    #[error("minute {1} follows minute {0}")]
    MissingMinute(u32, u32),
    #[error("it lists functions, but has no columns of counts for minutes 1, 2, 3 and so on")]
    NoMinutes,
    #[error("both {0} and {1} could be the {2}; call only the one that is {2}")]
    TwoColumns(String, String, &'static str),
}

pub struct RequestColumns {
    pub time: usize,
    /// How many of the time's unit make a second, if the header says.
    pub per_second: Option<f64>,
    pub model: Option<usize>,
}

pub enum Columns {
    Requests(RequestColumns),
    /// Each minute's number and its column, in order of time.
    Counts(Vec<(u32, usize)>),
}

impl Columns {
    /// For a file of nothing but times.
    pub fn bare() -> Self {
        Self::Requests(RequestColumns { time: 0, per_second: None, model: None })
    }

    /// `None` if the row is no header at all.
    pub fn from_header(cells: &ByteRecord) -> Option<Result<Self, HeaderError>> {
        let lower = |cell| String::from_utf8_lossy(cell).trim().to_lowercase();
        let mut minutes: Vec<(u32, usize)> = cells
            .iter()
            .zip(0..)
            .filter_map(|(cell, index)| Some((lower(cell).parse().ok()?, index)))
            .collect();
        minutes.sort_unstable();
        let is_next = |pair: &[(u32, usize)]| pair[1].0 - pair[0].0 == 1;
        let has_label = cells.iter().any(|cell| lower(cell).starts_with(char::is_alphabetic));
        if minutes.len() >= 2 && has_label && minutes.windows(2).all(is_next) {
            let garbled = garbled_minute(cells, minutes[0]).map(quoted);
            return Some(
                garbled.map(HeaderError::GarbledMinute).map_or(Ok(Self::Counts(minutes)), Err),
            );
        }
        if cells.iter().any(|cell| lower(cell) == "hashfunction") {
            return Some(Err(match minutes.windows(2).find(|pair| !is_next(pair)) {
                Some(pair) => HeaderError::MissingMinute(pair[0].0, pair[1].0),
                None => HeaderError::NoMinutes,
            }));
        }

        let names: Vec<_> = cells
            .iter()
            .map(|cell| lower(cell).replace(|c: char| !c.is_alphanumeric(), ""))
            .collect();
        let named = |is_name: &dyn Fn(&str) -> bool| -> Vec<_> {
            let unit = |name: &str| {
                UNITS.iter().find(|unit| name.strip_suffix(unit.0).is_some_and(is_name))
            };
            names.iter().zip(0..).filter_map(|(name, index)| Some((index, unit(name)?.1))).collect()
        };
        let mut times = named(&|name| name == "timestamp");
        if times.is_empty() {
            times = named(&|name| {
                TIME_NAMES.contains(&name) || (name.ends_with("timestamp") && name.len() <= 20)
            });
        }
        let models: Vec<_> = MODEL_NAMES
            .iter()
            .map(|wanted| (0..names.len()).filter(|&index| names[index] == *wanted).collect())
            .find(|found: &Vec<_>| !found.is_empty())
            .unwrap_or_default();
        let either = |a: usize, b: usize, what| {
            let [a, b] = [a, b].map(|index| quoted(cells[index].trim_ascii()));
            Some(Err(HeaderError::TwoColumns(a, b, what)))
        };
        match (&*times, &*models) {
            ([], _) => None,
            ([a, b, ..], _) => either(a.0, b.0, "timestamp"),
            (_, &[a, b, ..]) => either(a, b, "model"),
            (&[(time, per_second)], _) => Some(Ok(Self::Requests(RequestColumns {
                time,
                per_second,
                model: models.first().copied(),
            }))),
        }
    }
}

/// A column that was surely meant as a minute, and that would otherwise be skipped as a label.
fn garbled_minute(cells: &ByteRecord, (first, column): (u32, usize)) -> Option<&[u8]> {
    let is_garbled = |&(index, cell): &(usize, &[u8])| {
        let name = String::from_utf8_lossy(cell).trim().to_lowercase();
        let is_label =
            ["hash", "func", "trigger", "model", "name"].iter().any(|word| name.contains(word));
        name.parse::<u32>().is_err()
            && (name.starts_with(char::is_numeric)
                || (first > 1 && index + 1 == column && !is_label))
    };
    cells.iter().enumerate().find(is_garbled).map(|(_, cell)| cell)
}
