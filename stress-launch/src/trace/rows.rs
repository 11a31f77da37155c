//! From a file as people save it to rows of cells, each with its line.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::{
    TraceError,
    columns::{Columns, HeaderError},
    quoted, timestamps,
};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const HEAD_BYTES: u64 = 1 << 20;
/// The header must be among this many lines that are not blank.
const HEADER_LINES: usize = 50;
const MAX_ROW_BYTES: usize = 64 << 20;
/// Tab is first, so that a single column may hold decimal commas.
const DELIMITERS: [u8; 4] = *b"\t;,|";
/// Follows the file, and ends up inside a cell if a quote was left open.
const END: &[u8] = b"\n\0end";

/// Text with a bounded row, and `\n` for a bare `\r` if those end its lines.
struct Text {
    bytes: Box<dyn Read>,
    has_bare_returns: bool,
    row_bytes: usize,
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        if self.has_bare_returns {
            buffer[..count]
                .iter_mut()
                .filter(|byte| **byte == b'\r')
                .for_each(|byte| *byte = b'\n');
        }
        self.row_bytes += count;
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(io::Error::other("a row is over 64 MiB; is a quote left open?"));
        }
        Ok(count)
    }
}

pub struct Rows {
    reader: csv::Reader<Text>,
    header: ByteRecord,
    pub row: ByteRecord,
    /// How many lines come before those that `reader` reads.
    lines_before: u64,
}

fn csv_reader<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    // With `\n` alone as the terminator, the reader's line count is right for CRLF too.
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).terminator(Terminator::Any(b'\n'));
    builder.delimiter(delimiter).buffer_capacity(1 << 16).from_reader(text)
}

fn decoded(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(GZIP_MAGIC);
    let bytes: Box<dyn Read> =
        if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(Box::new(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes)))
}

/// The line split at whichever delimiter makes it a header of the most columns.
fn as_header(line: &[u8]) -> Option<Result<(u8, ByteRecord, Columns), HeaderError>> {
    let split = |&delimiter: &u8| {
        let cells = csv_reader(delimiter, line).into_byte_records().next()?.ok()?;
        Some((delimiter, Columns::from_header(&cells)?, cells))
    };
    let (delimiter, columns, cells) =
        DELIMITERS.iter().rev().filter_map(split).max_by_key(|found| found.2.len())?;
    Some(columns.map(|columns| (delimiter, cells, columns)))
}

fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| byte.is_ascii_whitespace() || DELIMITERS.contains(byte))
}

impl Rows {
    /// Finds the header, under any title, and stops just after it.
    pub fn open(path: &Path) -> Result<(Self, Columns), TraceError> {
        let (mut head, mut rest) = (Vec::new(), decoded(path)?);
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let has_bare_returns = !head.trim_ascii_end().contains(&b'\n') && !head.ends_with(b"\r\n");
        let line_end = if has_bare_returns && head.contains(&b'\r') { b'\r' } else { b'\n' };

        let mut end = 0;
        let lines =
            (1..).zip(head.split_inclusive(|&byte| byte == line_end)).map(|(number, line)| {
                end += line.len();
                (number, line, end)
            });
        let lines: Vec<_> =
            lines.filter(|(_, line, _)| !is_blank(line)).take(HEADER_LINES).collect();
        let &(first_number, first, _) = lines.first().ok_or(TraceError::Empty)?;
        let header =
            lines.iter().find_map(|&(number, line, end)| Some((number, end, as_header(line)?)));
        let (lines_before, start, (delimiter, header, columns)) = match header {
            Some((number, end, found)) => {
                (number, end, found.map_err(|error| TraceError::Line(number, error.to_string()))?)
            }
            None if timestamps::is_one(first) => {
                (0, 0, (b'\t', ByteRecord::from(vec![""]), Columns::bare()))
            }
            None => {
                let problem = "is no header, and none follows. A trace is CSV with a column called \
                    timestamp, or with a column of counts for each minute: 1, 2, 3 and so on";
                let first = quoted(first.trim_ascii());
                return Err(TraceError::Line(first_number, format!("{first} {problem}")));
            }
        };
        let bytes =
            Box::new(Cursor::new(head.split_off(start)).chain(rest).chain(END).chain(&b"\n"[..]));
        let reader = csv_reader(
            delimiter,
            Text { bytes, has_bare_returns: line_end == b'\r', row_bytes: 0 },
        );
        Ok((Self { reader, header, row: ByteRecord::new(), lines_before }, columns))
    }

    /// Moves to the next row that holds data, if there is one.
    pub fn advance(&mut self) -> Result<bool, TraceError> {
        loop {
            self.reader.get_mut().row_bytes = 0;
            let line = self.lines_before + self.reader.position().line();
            let read = self.reader.read_byte_record(&mut self.row);
            let has_row = read.map_err(|error| TraceError::Line(line, error.to_string()))?;
            let cells = self.row.as_slice();
            if !has_row || cells == &END[1..] {
                return Ok(false);
            }
            if cells.trim_ascii_end().ends_with(END) {
                return Err(TraceError::Line(self.line() + 1, "a quote is never closed".into()));
            }
            // Files that were joined end to end repeat their header.
            let is_header = cells.trim_ascii() == self.header.as_slice().trim_ascii();
            if cells.trim_ascii().is_empty() || is_header {
                continue;
            }
            let (width, found) = (self.header.len(), self.row.len());
            if (width..found).any(|index| !self.cell(index).is_empty()) {
                return Err(
                    self.problem(format!("it has {found} cells, and the header has {width}"))
                );
            }
            return Ok(true);
        }
    }

    /// Empty if the row is short.
    #[inline]
    pub fn cell(&self, index: usize) -> &[u8] {
        self.row.get(index).unwrap_or_default().trim_ascii()
    }

    /// The line on which the row starts.
    pub fn line(&self) -> u64 {
        let within = self.row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.lines_before + self.reader.position().line() - 1 - within
    }

    pub fn problem(&self, problem: impl std::fmt::Display) -> TraceError {
        TraceError::Line(self.line(), problem.to_string())
    }
}
