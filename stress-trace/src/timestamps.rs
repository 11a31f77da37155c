//! Times as ISO dates, epoch numbers or seconds from the start. A file must keep to one form.

use std::{ops::Range, sync::LazyLock};

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use regex_lite::Regex;

use self::TimeError::{OtherForm, Unusable};
use super::{TraceError, names::MINUTES_PER_SECOND};

/// From 1998 to 2103. With only these years, a number's size tells its unit.
const EPOCH_SECONDS: Range<f64> = 0.9e9..4.2e9;
/// Three years.
const MOST_SECONDS_FROM_START: f64 = 1e8;
/// The days by which spreadsheets number the years 2000 to 2063.
const SPREADSHEET_DAYS: Range<f64> = 36_526.0..60_000.0;

/// What a cell is or lacks.
#[derive(Debug, thiserror::Error)]
pub enum TimeError {
    #[error("is {0}, but the first is {1}")]
    OtherForm(&'static str, &'static str),
    #[error("{0}")]
    Unusable(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Zoned,
    Unzoned,
    Epoch { per_second: f64 },
    Number,
}

impl Form {
    fn name(self) -> &'static str {
        match self {
            Self::Zoned => "a date with a time zone",
            Self::Unzoned => "a date without a time zone",
            Self::Epoch { per_second: 1.0 } => "in epoch seconds",
            Self::Epoch { per_second: 1e3 } => "in epoch milliseconds",
            Self::Epoch { per_second: 1e6 } => "in epoch microseconds",
            Self::Epoch { per_second: MINUTES_PER_SECOND } => "in epoch minutes",
            Self::Epoch { .. } => "in epoch nanoseconds",
            Self::Number => "a count from the start",
        }
    }
}

/// Reads one column's times. Some ambiguities can only be settled once all have been seen.
#[derive(Default)]
pub struct Clock {
    per_second: Option<f64>,
    form: Option<Form>,
    has_decimal_comma: bool,
    has_decimal_point: bool,
    /// The first such as 1,234, with its line.
    ambiguous_comma: Option<(u64, String)>,
    /// The first time, with its line, for as long as all could be a spreadsheet's days.
    ambiguous_days: Option<(u64, String)>,
}

pub fn is_one(line: &[u8]) -> bool {
    !line.contains(&b',') && Clock::default().seconds(line.trim_ascii(), || 0).is_ok()
}

impl Clock {
    pub fn new(per_second: Option<f64>) -> Self {
        Self { per_second, ..Self::default() }
    }

    /// Seconds from some fixed moment.
    pub fn seconds(&mut self, cell: &[u8], line: impl Fn() -> u64) -> Result<f64, TimeError> {
        let text = String::from_utf8_lossy(cell);
        let text = text.trim().trim_matches(['"', '\'']);
        let (form, seconds) = match self.number(text, &line) {
            Some(number) => self.scale(text, number)?,
            None => date(text)?,
        };
        if form != Form::Number || self.per_second.is_some() || !SPREADSHEET_DAYS.contains(&seconds)
        {
            self.ambiguous_days = None;
        } else if self.form.is_none() {
            self.ambiguous_days = Some((line(), text.into()));
        }
        match *self.form.get_or_insert(form) {
            _ if self.has_decimal_comma && self.has_decimal_point => {
                Err(Unusable("has a different decimal mark from those before it"))
            }
            first if first != form => Err(OtherForm(form.name(), first.name())),
            _ => Ok(seconds),
        }
    }

    fn number(&mut self, text: &str, line: impl Fn() -> u64) -> Option<f64> {
        let Some((whole, fraction)) = text.split_once(',') else {
            let number = text.parse().ok().filter(|number: &f64| number.is_finite())?;
            self.has_decimal_point |= text.contains('.');
            return Some(number);
        };
        let number = format!("{whole}.{fraction}").parse().ok()?;
        if whole.len() > 3 || whole.starts_with('0') || fraction.len() != 3 {
            self.has_decimal_comma = true;
        } else if self.ambiguous_comma.is_none() {
            self.ambiguous_comma = Some((line(), text.into()));
        }
        Some(number)
    }

    fn scale(&self, text: &str, number: f64) -> Result<(Form, f64), TimeError> {
        let units =
            self.per_second.as_ref().map_or(&[1.0, 1e3, 1e6, 1e9][..], std::slice::from_ref);
        let from_start = number / units[0];
        match units
            .iter()
            .copied()
            .find(|per_second| EPOCH_SECONDS.contains(&(number / per_second)))
        {
            Some(_) if text.split_once(['e', 'E']).is_some_and(|(digits, _)| digits.len() <= 7) => {
                Err(Unusable(
                    "has lost its last digits, as a spreadsheet does; save the column in full",
                ))
            }
            Some(per_second) => Ok((Form::Epoch { per_second }, number / per_second)),
            None if from_start.abs() < MOST_SECONDS_FROM_START => Ok((Form::Number, from_start)),
            None => Err(Unusable(
                "is too large for seconds from the start, and is no epoch time; give its unit, as in --time-column NAME:us",
            )),
        }
    }

    /// How the times were read.
    pub fn form(&self) -> &'static str {
        match (self.form, self.per_second) {
            (Some(Form::Zoned), _) => "dates with a time zone",
            (Some(Form::Unzoned), _) => "dates",
            (Some(epoch @ Form::Epoch { .. }), _) => epoch.name(),
            (_, Some(MINUTES_PER_SECOND)) => "in minutes",
            (_, Some(1e3)) => "in milliseconds",
            (_, Some(1e6)) => "in microseconds",
            (_, Some(1e9)) => "in nanoseconds",
            _ => "in seconds",
        }
    }

    pub fn is_in_seconds(&self) -> bool {
        match self.form {
            Some(Form::Number) => self.per_second.unwrap_or(1.0) == 1.0,
            form => form == Some(Form::Epoch { per_second: 1.0 }),
        }
    }

    /// A length of time, in seconds.
    pub fn length(&mut self, cell: &[u8], line: impl Fn() -> u64) -> Option<f64> {
        let number = self.number(String::from_utf8_lossy(cell).trim(), line)?;
        let has_two_marks = self.has_decimal_comma && self.has_decimal_point;
        Some(number / self.per_second.unwrap_or(1.0))
            .filter(|seconds| !has_two_marks && (0.0..MOST_SECONDS_FROM_START).contains(seconds))
    }

    /// Fails if the file as a whole is ambiguous.
    pub fn finish(self) -> Result<(), TraceError> {
        if let Some((line, text)) = self.ambiguous_comma.filter(|_| !self.has_decimal_comma) {
            return Err(TraceError::Line(
                line,
                format!(
                    "the comma in \"{text}\" could mark thousands or decimals; use a decimal point and no separator"
                ),
            ));
        }
        self.ambiguous_days.map_or(Ok(()), |(line, text)| {
            Err(TraceError::Line(line, format!("\"{text}\" could be seconds or a spreadsheet's date; pass --time-column NAME:s, or save ISO dates")))
        })
    }
}

fn date(text: &str) -> Result<(Form, f64), TimeError> {
    let is_year_first = text.bytes().take(4).filter(u8::is_ascii_digit).count() == 4;
    if !is_year_first {
        let has_date = text.matches(['/', '.', '-']).count() >= 2
            && text.starts_with(|c: char| c.is_ascii_digit());
        return Err(Unusable(match text {
            "" => "is empty",
            _ if is_time_of_day(text) => {
                "is a time of day with no date; name both, as in --time-column date --time-column time"
            }
            _ if has_date => {
                "is no ISO date, and other dates leave the order of day and month open; save it as 2024-01-31 23:59:59.5"
            }
            _ => "is neither an ISO date nor a number",
        }));
    }
    iso_date(text)
        .or_else(|| iso_date(&padded(text)?))
        .ok_or(Unusable("is neither a valid ISO date nor a number"))
}

fn iso_date(text: &str) -> Option<(Form, f64)> {
    let iso = text.replace('/', "-").replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
    let (form, time) = match iso.parse::<DateTime>() {
        _ if has_zone(&iso) => (Form::Zoned, iso.parse::<Timestamp>()),
        civil => (Form::Unzoned, civil.and_then(|civil| Offset::UTC.to_timestamp(civil))),
    };
    Some((form, time.ok()?.as_duration().as_secs_f64()))
}

/// The ISO form of a date as spreadsheets write it: with no leading zeros, or on a 12-hour clock.
fn padded(text: &str) -> Option<String> {
    static LOOSE_DATE: LazyLock<Regex> = LazyLock::new(|| {
        let date = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)";
        let time = r"(\d\d?)(:\d\d[\d:.,]*)(?:[ \x{a0}\x{202f}]?([AaPp][Mm]))?(.*)";
        Regex::new(&format!(r"^{date}(?:[T, \x{{a0}}]+{time})?$")).expect("a valid pattern")
    });
    let parts = LOOSE_DATE.captures(text)?;
    let part = |index| parts.get(index).map_or("", |part| part.as_str());
    let date = format!("{}-{:0>2}-{:0>2}", part(1), part(2), part(3));
    let Ok(hour) = part(4).parse::<u8>() else { return Some(date) };
    let hour = match &*part(6).to_ascii_lowercase() {
        "" => hour,
        _ if !(1..=12).contains(&hour) => return None,
        "am" => hour % 12,
        _ => hour % 12 + 12,
    };
    Some(format!("{date}T{hour:02}{}{}", part(5), part(7)))
}

/// Such as `9:00` or `21:00:00.5`.
pub fn is_time_of_day(text: &str) -> bool {
    text.split_once(':').is_some_and(|(hour, rest)| {
        hour.len() <= 2 && hour.parse::<u8>().is_ok() && rest.starts_with(char::is_numeric)
    })
}

/// Whether it is a day with no time, such as `2024-03-01` or `1/3/2024`. In a column that is called
/// a date, so are `20240301` and a midnight.
pub fn is_day(cell: &str, is_called_date: bool) -> bool {
    let cell = if is_called_date { &day(cell) } else { cell };
    let parts = || cell.split(['-', '/', '.']);
    let is_number = |part: &str| part.parse::<u16>().is_ok();
    cell.len() <= 10 && parts().count() == 3 && parts().all(is_number)
}

/// A date's cell in the usual form, from `20240301` or `2024-03-01 00:00:00` too.
pub fn day(cell: &str) -> String {
    match cell.len() == 8 && cell.bytes().all(|byte| byte.is_ascii_digit()) {
        true => format!("{}-{}-{}", &cell[..4], &cell[4..6], &cell[6..]),
        false => cell
            .split_once([' ', 'T'])
            .filter(|(_, time)| time.bytes().all(|byte| b"0:.".contains(&byte)))
            .map_or(cell, |(day, _)| day)
            .into(),
    }
}

/// Whether anything after the date's own ten characters gives an offset.
fn has_zone(iso: &str) -> bool {
    iso.bytes().skip(10).any(|byte| matches!(byte, b'Z' | b'z' | b'+' | b'-'))
}
