//! Finds a CSV file's header and delimiter, under any title.

use std::io::Read;

use super::{
    Layout, TraceError,
    columns::{Columns, HeaderError},
    delimited::Delimited,
    listed, names,
    row::Row,
    text::Text,
    timestamps,
};

/// The header must be among this many lines that are not blank.
const HEADER_LINES: usize = 50;
/// Tab is last, and wins a tie, so that a single column may hold decimal commas.
const DELIMITERS: [u8; 4] = *b"|,;\t";

pub struct Header {
    pub names: Vec<String>,
    pub columns: Columns,
    pub delimiter: u8,
    /// Its line, or 0 if the file has none.
    pub line: u64,
    /// The byte at which the data starts.
    pub end: usize,
}

/// A line of the file's head that is not blank.
struct Line<'a> {
    number: u64,
    bytes: &'a [u8],
    /// From this line to the end of the head.
    onward: &'a [u8],
}

impl Line<'_> {
    fn cells(&self, delimiter: u8) -> Vec<String> {
        split(self.bytes, delimiter)
    }
}

/// A line that names columns, as a title may too.
struct Candidate<'a> {
    line: &'a Line<'a>,
    /// Among the lines that are not blank.
    index: usize,
    delimiter: u8,
    names: Vec<String>,
    columns: Result<Columns, HeaderError>,
    /// Whether the next line has values where this one says that they are.
    has_data: bool,
    /// As in `Exported,Date,2024-03-01`.
    holds_values: bool,
}

impl Header {
    pub fn find(text: &Text, layout: &Layout) -> Result<Self, TraceError> {
        let lines = lines(&text.head);
        let is_whole = |index: &usize| !text.is_cut() || lines[*index].bytes.ends_with(b"\n");
        let mut candidates: Vec<Candidate> = Vec::new();
        for index in (0..lines.len()).filter(is_whole) {
            let is_sure = |it: &Candidate| it.has_data && !it.holds_values && it.index + 1 < index;
            if candidates.iter().any(is_sure) {
                break;
            }
            let Some(found) = candidate(&lines, index, layout) else { continue };
            if let Some(above) = candidates.last_mut()
                && matches!(
                    (&above.columns, &found.columns),
                    (Ok(Columns::Requests(_)), Ok(Columns::Counts(_)))
                )
                && above.index + 1 == index
            {
                // What looked like its data is the numbers of the minutes.
                above.has_data = false;
            }
            // Files that were joined end to end repeat their header.
            if candidates.iter().all(|earlier| earlier.names != found.names) {
                candidates.push(found);
            }
        }
        candidates.retain(|found| found.has_data || !found.holds_values);
        let best = candidates.into_iter().min_by_key(|found| (!found.has_data, found.holds_values));
        if let Some(Candidate { line, delimiter, names, columns, .. }) = best {
            let columns = columns.map_err(|error| error.at(line.number, &names))?;
            let end = text.head.len() - line.onward.len() + line.bytes.len();
            return Ok(Self { names, columns, delimiter, line: line.number, end });
        }

        let first = lines.first().filter(|_| is_whole(&0));
        match first {
            None if text.is_cut() => Err(TraceError::at(
                lines.first().map_or(1, |line| line.number),
                "no header ends within the first MiB",
            )),
            None => Err(TraceError::Empty),
            Some(first) if timestamps::is_one(first.bytes) && layout.names_no_column() => {
                let columns = Columns::bare();
                Ok(Self { names: vec![String::new()], columns, delimiter: b'\t', line: 0, end: 0 })
            }
            Some(first) => Err(no_header(&lines, first, layout)),
        }
    }
}

fn lines(head: &[u8]) -> Vec<Line<'_>> {
    let mut start = 0;
    let lines = (1..).zip(head.split_inclusive(|&byte| byte == b'\n')).map(|(number, bytes)| {
        start += bytes.len();
        Line { number, bytes, onward: &head[start - bytes.len()..] }
    });
    let is_filler =
        |byte: &u8| byte.is_ascii_whitespace() || *byte == b'"' || DELIMITERS.contains(byte);
    lines.filter(|line| !line.bytes.iter().all(is_filler)).take(HEADER_LINES + 1).collect()
}

/// The first row's cells. One that is cut short gives those that it has.
fn split(text: &[u8], delimiter: u8) -> Vec<String> {
    let mut row = Row::default();
    let _ = Delimited::new(text.chain(&b"\n"[..]), delimiter, 1).read(&mut row);
    row.texts()
}

/// The line split at whichever delimiter makes it a header of the most columns.
fn candidate<'a>(lines: &'a [Line<'a>], index: usize, layout: &Layout) -> Option<Candidate<'a>> {
    let line = &lines[index];
    let with_delimiter = |delimiter| {
        let names = line.cells(delimiter);
        let next = lines.get(index + 1).map_or(Vec::new(), |next| split(next.onward, delimiter));
        let columns = Columns::from_header(&names, &next, layout)?;
        let is_value = |column: usize| next.get(column).is_some_and(|cell| is_value(cell));
        let has_data = match &columns {
            Ok(Columns::Requests(columns)) => is_value(columns.time[0]),
            _ => (0..next.len()).any(is_value),
        };
        let has_minutes = columns.as_ref().map_or_else(HeaderError::is_about_minutes, |columns| {
            matches!(columns, Columns::Counts(_))
        });
        if has_minutes && is_under_a_header(&names, &lines[..index], delimiter) {
            return None;
        }
        let holds_values = !has_minutes && names.iter().any(|name| self::is_value(name));
        Some(Candidate { line, index, delimiter, names, columns, has_data, holds_values })
    };
    DELIMITERS.into_iter().filter_map(with_delimiter).max_by_key(|found| found.names.len())
}

/// Tells a row such as `a,1,2` from the header of minutes 1 and 2: its numbers have names above.
fn is_under_a_header(cells: &[String], above: &[Line], delimiter: u8) -> bool {
    let names_its_values = |names: Vec<String>| {
        let is_named = |(name, cell): (&String, &String)| !is_value(cell) || !name.is_empty();
        names.len() == cells.len()
            && !names.iter().any(|name| is_value(name))
            && names.iter().zip(cells).skip(1).all(is_named)
    };
    !names::is_label(&cells[0]) && above.iter().any(|line| names_its_values(line.cells(delimiter)))
}

/// Whether it starts as a number or a date does.
fn is_value(cell: &str) -> bool {
    cell.trim_start_matches(['"', '\'', '-', '+', '.', ','])
        .starts_with(|c: char| c.is_ascii_digit())
}

/// Offers the columns of the line that is most like a header: all names, over a row with values.
fn no_header(lines: &[Line], first: &Line, layout: &Layout) -> TraceError {
    if first.bytes.trim_ascii_start().starts_with(b"[")
        && first.onward.trim_ascii_start()[1..].trim_ascii_start().starts_with(b"{")
    {
        let problem = "it is one JSON array; put an object on each line, as jq -c '.[]' does";
        return TraceError::at(first.number, problem);
    }
    let widest = |line: &Line| {
        DELIMITERS.map(|it| line.cells(it)).into_iter().max_by_key(Vec::len).unwrap_or_default()
    };
    let has_value = |line: &Line| widest(line).iter().any(|cell| is_value(cell));
    let pairs = lines.windows(2).rev().filter(|pair| !has_value(&pair[0]) && has_value(&pair[1]));
    match pairs.max_by_key(|pair| widest(&pair[0]).len()) {
        Some(pair) => HeaderError::no_time(layout).at(pair[0].number, &widest(&pair[0])),
        None => TraceError::at(
            first.number,
            format!(
                "{} is no header, and none follows. A trace is CSV or JSON lines with a column \
                 called timestamp, or named by --time-column, or with a column of counts for each \
                 minute: 1, 2, 3 and so on",
                listed(&widest(first))
            ),
        ),
    }
}
