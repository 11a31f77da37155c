//! Reads a trace of arrivals, whole and before the run, in either of its two forms.
//!
//! **This crate is internal to `stressctl`.** Any release may change any of it.

#![allow(missing_docs)]

mod columns;
mod counts;
mod delimited;
mod header;
mod json_lines;
mod laps;
mod lengths;
mod models;
mod names;
mod prompts;
mod requests;
mod row;
mod rows;
mod spread;
mod text;
mod timestamps;
mod totals;

use std::{fmt::Display, path::Path, time::Duration};

use stress_controller::{
    policies::{Arrival, TracePrompt},
    print::printable,
};

pub use self::laps::Laps;
use self::{columns::Columns, lengths::Lengths, rows::Rows};

/// Seconds from the start, and the trace's number for the model.
type Event = (f64, Option<u32>);

/// The most columns that a message names.
const MAX_LISTED: usize = 30;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read it: {0}")]
    Read(#[from] std::io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it has a header, but no requests")]
    NoRequests,
    #[error("a search needs requests at two times or more, and at most 10 million of them")]
    NoPace,
    #[error("line {0}: {1}")]
    Line(u64, String),
}

impl TraceError {
    fn at(line: u64, problem: impl Display) -> Self {
        Self::Line(line, problem.to_string())
    }
}

/// What the user says of the columns. What is not said is guessed, and an empty name means none.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// One column, or the date's and then the time of day's.
    pub time: Vec<String>,
    /// Several are joined.
    pub model: Vec<String>,
    pub count: Option<String>,
    /// With this, the time is when a request ended.
    pub duration: Option<String>,
    /// How long after its time a row's count is spread over.
    pub count_interval: Option<Duration>,
    /// The tokens of each request's prompt.
    pub prompt: Option<String>,
    /// The tokens of each request's answer.
    pub output: Option<String>,
    /// Each request's prompt, or the ids of its blocks.
    pub text: Option<String>,
}

pub struct Trace {
    /// From the first request to the last, or over all the minutes that are counted.
    pub seconds: f64,
    pub requests: u64,
    pub models: usize,
    /// By number, for a trace that names its models.
    pub model_names: Vec<String>,
    /// Whether some requests leave their model open.
    pub has_unnamed: bool,
    /// Clauses that say what was read from which column, and what was left out.
    pub understood: Vec<String>,
    /// By the numbers that arrivals give.
    pub prompts: Vec<TracePrompt>,
    events: Box<dyn Iterator<Item = Event> + Send>,
    /// One for each event, or none at all.
    lengths: Vec<Lengths>,
}

impl Trace {
    /// The seed places requests that the file only counts.
    pub fn read(path: &Path, layout: &Layout, seed: u64) -> Result<Self, TraceError> {
        let (mut rows, columns) = Rows::open(path, layout)?;
        let trace = match columns {
            Columns::Requests(columns) => {
                requests::read(&mut rows, &columns, layout.count_interval, seed)?
            }
            Columns::Counts(columns) => counts::read(&mut rows, &columns, seed)?,
        };
        if trace.requests == 0 { Err(TraceError::NoRequests) } else { Ok(trace) }
    }

    pub fn arrivals(self, speed: f64) -> impl Iterator<Item = Arrival> + Send {
        let mut lengths = self.lengths.into_iter();
        self.events.map(move |(seconds, model)| {
            let arrival = Arrival::after(replayed(seconds, speed));
            lengths
                .next()
                .unwrap_or_default()
                .apply(model.into_iter().fold(arrival, Arrival::model), 0)
        })
    }
}

/// How long after the start something comes, at this speed.
pub fn replayed(seconds: f64, speed: f64) -> Duration {
    Duration::try_from_secs_f64(seconds / speed).unwrap_or(Duration::MAX)
}

/// A cell, for a message.
fn quoted(cell: impl AsRef<[u8]>) -> String {
    format!("\"{}\"", printable(&String::from_utf8_lossy(cell.as_ref()), 60))
}

/// Names of columns, for a message.
fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(MAX_LISTED).map(quoted).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests;
