//! Reports as text for people. [`Summary`](crate::report::Summary) prints through `Display`.

mod action_log;
mod clockwork;
mod findings;
mod health;
mod summary;
mod table;
mod verdict;

use std::io::Write;

use self::table::LiveTable;
use crate::report::{Interval, observer::Observer};

pub use gpu_health::text::{Count, Nanos, counting, printable};

/// How a [`Printer`] shows an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Aligned columns with units: the fleet's totals, and its GPUs or the worst of them.
    Table,
    /// The lines of Clockwork's stress controller, for every GPU.
    Clockwork,
}

/// An observer that prints each interval. If its output fails, it goes quiet and the run goes on.
#[derive(Debug)]
pub struct Printer<W> {
    format: Format,
    output: Option<W>,
    table: LiveTable,
}

impl<W> Printer<W> {
    /// Prints to `output`, with one write for each interval.
    pub fn new(format: Format, output: W) -> Self {
        Self { format, output: Some(output), table: LiveTable::default() }
    }
}

impl<W: Write + Send + 'static> Observer for Printer<W> {
    fn interval(&mut self, interval: &Interval) {
        let Some(output) = &mut self.output else { return };
        let text = match self.format {
            Format::Table => self.table.render(interval),
            Format::Clockwork => clockwork::render(interval),
        };
        if output.write_all(text.as_bytes()).and_then(|()| output.flush()).is_err() {
            self.output = None;
        }
    }

    fn is_expendable(&self) -> bool {
        true
    }
}
