//! A trace's rows of data, whether it is CSV or JSON lines.

use std::{fmt::Display, path::Path};

use super::{
    Layout, TraceError,
    columns::{Columns, HeaderError},
    delimited::Delimited,
    header::Header,
    json_lines::{self, JsonLines},
    listed,
    row::Row,
    text::{Stream, Text},
};

enum Source {
    Csv(Delimited<Stream>),
    Json(JsonLines),
}

pub struct Rows {
    source: Source,
    header: Vec<String>,
    pub row: Row,
}

impl Rows {
    /// Stops just before the first row of data.
    pub fn open(path: &Path, layout: &Layout) -> Result<(Self, Columns), TraceError> {
        let text = Text::open(path)?;
        let (source, header, columns) = if json_lines::is_start(&text.head) {
            let (lines, keys, first) = JsonLines::open(text.stream_from(0))?;
            let columns = Columns::from_header(&keys, &first.texts(), layout)
                .unwrap_or_else(|| Err(HeaderError::no_time(layout)))
                .map_err(|error| error.at(first.line, &keys))?;
            (Source::Json(lines), keys, columns)
        } else {
            let Header { names, columns, delimiter, line, end } = Header::find(&text, layout)?;
            let rows = Delimited::new(text.stream_from(end), delimiter, line + 1);
            (Source::Csv(rows), names, columns)
        };
        Ok((Self { source, header, row: Row::default() }, columns))
    }

    /// Moves to the next row that holds data, if there is one.
    pub fn advance(&mut self) -> Result<bool, TraceError> {
        loop {
            match &mut self.source {
                Source::Json(lines) => return lines.read(&mut self.header, &mut self.row),
                Source::Csv(rows) => {
                    if !rows.read(&mut self.row)? {
                        return Ok(false);
                    }
                }
            }
            if self.row.joined().trim_ascii().is_empty() || self.repeats_header() {
                continue;
            }
            let (width, found) = (self.header.len(), self.row.width);
            if (width..found).any(|index| !self.cell(index).is_empty()) {
                return Err(
                    self.problem(format!("it has {found} cells, and the header has {width}"))
                );
            }
            return Ok(true);
        }
    }

    /// Files that were joined end to end do, each with its byte-order mark.
    fn repeats_header(&self) -> bool {
        // Most rows start with a digit, and most headers do not.
        let is_digit = |first: Option<&u8>| first.is_some_and(u8::is_ascii_digit);
        is_digit(self.cell(0).first()) == is_digit(self.header[0].as_bytes().first())
            && self.header.iter().enumerate().all(|(column, name)| {
                String::from_utf8_lossy(self.cell(column)).trim_start_matches('\u{feff}').trim()
                    == name
            })
            && !self.header.iter().all(String::is_empty)
    }

    /// Empty if the row is short.
    #[inline]
    pub fn cell(&self, index: usize) -> &[u8] {
        self.row.get(index).trim_ascii()
    }

    /// The line on which the row starts.
    pub fn line(&self) -> u64 {
        self.row.line
    }

    pub fn problem(&self, problem: impl Display) -> TraceError {
        TraceError::at(self.line(), problem)
    }

    pub fn name(&self, column: usize) -> &str {
        &self.header[column]
    }

    /// What these columns are called, for a message.
    pub fn names(&self, columns: &[usize]) -> String {
        match &*self.header {
            [only] if only.is_empty() => "the only column".into(),
            header => listed(columns.iter().map(|&column| &header[column])),
        }
    }

    /// What the other columns are called, if there are any.
    pub fn left_out(&self, used: impl IntoIterator<Item = usize>) -> Option<String> {
        let mut is_used = vec![false; self.header.len()];
        used.into_iter().for_each(|column| is_used[column] = true);
        let others = self.header.iter().zip(is_used).filter(|(_, is_used)| !is_used);
        Some(listed(others.map(|(name, _)| name))).filter(|names| !names.is_empty())
    }
}
