//! Splits CSV into rows of bounded size. The `csv` crate has no bound on a row's cells, each of
//! which takes eight bytes however empty, so this drives its parser directly.

use std::io::BufRead;

use csv_core::{ReadRecordResult, Reader, ReaderBuilder, Terminator};

use super::{
    TraceError,
    row::{MAX_ROW_BYTES, Row},
};

/// Two years of minutes.
const MAX_ROW_CELLS: usize = 1 << 20;

pub struct Delimited<R> {
    parser: Box<Reader>,
    text: R,
}

impl<R: BufRead> Delimited<R> {
    /// The text must end in `\n`.
    pub fn new(text: R, delimiter: u8, first_line: u64) -> Self {
        // With `\n` alone as the terminator, the parser's line count is right for CRLF too.
        let mut parser =
            ReaderBuilder::new().delimiter(delimiter).terminator(Terminator::Any(b'\n')).build();
        parser.set_line(first_line);
        Self { parser: Box::new(parser), text }
    }

    /// False at the end of the text.
    pub fn read(&mut self, row: &mut Row) -> Result<bool, TraceError> {
        let mut filled = 0;
        (row.width, row.line) = (0, self.parser.line());
        loop {
            let input = self.text.fill_buf().map_err(|error| TraceError::at(row.line, error))?;
            if filled + row.width == 0 {
                // The parser passes over empty lines.
                let empty_lines = input.iter().take_while(|&&byte| byte == b'\n').count();
                row.line = self.parser.line() + empty_lines as u64;
            }
            let is_at_end = input.is_empty();
            let (outcome, taken, bytes, cells) = self.parser.read_record(
                input,
                &mut row.bytes[filled..],
                &mut row.ends[row.width..],
            );
            self.text.consume(taken);
            filled += bytes;
            row.width += cells;
            let problem = match outcome {
                ReadRecordResult::End => return Ok(false),
                ReadRecordResult::Record if is_at_end => "a quote is never closed",
                ReadRecordResult::Record => return Ok(true),
                ReadRecordResult::OutputFull if !grow(&mut row.bytes, MAX_ROW_BYTES) => {
                    "a row is over 64 MiB; is a quote left open?"
                }
                ReadRecordResult::OutputEndsFull if !grow(&mut row.ends, MAX_ROW_CELLS) => {
                    "a row has over a million cells"
                }
                _ => continue,
            };
            return Err(TraceError::at(row.line, problem));
        }
    }
}

/// False if it is at its limit already.
fn grow<T: Clone + Default>(buffer: &mut Vec<T>, limit: usize) -> bool {
    let length = buffer.len();
    buffer.resize((2 * length).clamp(64, limit), T::default());
    length < limit
}
