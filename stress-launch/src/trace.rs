//! Reads a trace of arrivals, whole and before the run, in either of its two forms.

mod columns;
mod counts;
mod requests;
mod rows;
mod timestamps;

use std::{path::Path, time::Duration};

use stress_controller::{policies::Arrival, print::printable};

use self::{columns::Columns, rows::Rows};

/// Seconds from the start, and the trace's number for the model.
type Event = (f64, Option<u32>);

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read it: {0}")]
    Read(#[from] std::io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it has a header, but no requests")]
    NoRequests,
    #[error("line {0}: {1}")]
    Line(u64, String),
}

pub struct Trace {
    /// From the first request to the last, or over all the minutes that are counted.
    pub seconds: f64,
    pub requests: u64,
    /// By number, for a trace that names its models.
    pub model_names: Vec<String>,
    /// Whether some requests leave their model open.
    pub has_unnamed: bool,
    events: Box<dyn Iterator<Item = Event> + Send>,
}

impl Trace {
    /// The seed places requests that the file only counts.
    pub fn read(path: &Path, seed: u64) -> Result<Self, TraceError> {
        let (mut rows, columns) = Rows::open(path)?;
        let trace = match columns {
            Columns::Requests(columns) => requests::read(&mut rows, &columns)?,
            Columns::Counts(columns) => counts::read(&mut rows, &columns, seed)?,
        };
        if trace.requests == 0 { Err(TraceError::NoRequests) } else { Ok(trace) }
    }

    pub fn arrivals(self, speed: f64) -> impl Iterator<Item = Arrival> + Send {
        self.events.map(move |(seconds, model)| {
            model.into_iter().fold(Arrival::after(replayed(seconds, speed)), Arrival::model)
        })
    }
}

/// How long after the start something comes, at this speed.
pub fn replayed(seconds: f64, speed: f64) -> Duration {
    Duration::try_from_secs_f64(seconds / speed).unwrap_or(Duration::MAX)
}

/// A cell, for a message.
fn quoted(cell: &[u8]) -> String {
    format!("\"{}\"", printable(&String::from_utf8_lossy(cell), 60))
}

#[cfg(test)]
mod tests;
