//! Reads a JSON object a line as rows. Keys are columns, and nested ones are named `outer.inner`.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    io::{BufRead, Read},
};

use serde::{
    Deserializer as _,
    de::{Error as _, MapAccess, Visitor},
};
use serde_json::{Deserializer, value::RawValue};

use super::{
    TraceError,
    row::{MAX_ROW_BYTES, Row},
    text::Stream,
};

/// Lines may differ in their keys, so the columns are chosen from this much of the file.
const SAMPLE_BYTES: usize = 1 << 20;
/// Keys beyond these limits are passed over: some logs use ids or prompts as keys.
const MAX_KEYS: usize = 10_000;
const MAX_KEY_BYTES: usize = 256;
const MAX_DEPTH: usize = 4;

pub fn is_start(head: &[u8]) -> bool {
    let inside = head.trim_ascii_start().strip_prefix(b"{");
    inside.is_some_and(|inside| inside.trim_ascii_start().starts_with(b"\""))
}

pub struct JsonLines {
    text: Stream,
    lines_read: u64,
    /// Lines that were read ahead for their keys, with their numbers.
    sample: VecDeque<(u64, String)>,
    columns: HashMap<String, usize>,
}

impl JsonLines {
    /// Gives the keys that were seen, and the first line's values.
    pub fn open(text: Stream) -> Result<(Self, Vec<String>, Row), TraceError> {
        let mut this =
            Self { text, lines_read: 0, sample: VecDeque::new(), columns: HashMap::new() };
        let (mut header, mut first, mut later, mut bytes) = (Vec::new(), None, Row::default(), 0);
        while bytes < SAMPLE_BYTES
            && let Some(line) = this.next_line()?
        {
            this.parse(&line, &mut header, &mut later)?;
            first.get_or_insert_with(|| std::mem::take(&mut later));
            bytes += line.1.len();
            this.sample.push_back(line);
        }
        Ok((this, header, first.unwrap_or_default()))
    }

    /// False at the end of the text. New keys are added to the header.
    pub fn read(&mut self, header: &mut Vec<String>, row: &mut Row) -> Result<bool, TraceError> {
        let line =
            self.sample.pop_front().map_or_else(|| self.next_line(), |line| Ok(Some(line)))?;
        line.map_or(Ok(false), |line| self.parse(&line, header, row).map(|()| true))
    }

    fn next_line(&mut self) -> Result<Option<(u64, String)>, TraceError> {
        loop {
            let mut line = Vec::new();
            self.lines_read += 1;
            let read = self.text.by_ref().take(MAX_ROW_BYTES as u64).read_until(b'\n', &mut line);
            match read.map_err(|error| TraceError::at(self.lines_read, error))? {
                0 => return Ok(None),
                MAX_ROW_BYTES => return Err(TraceError::at(self.lines_read, "it is over 64 MiB")),
                _ if line.trim_ascii().is_empty() => {}
                _ => {
                    // Files that were joined end to end repeat their byte-order mark.
                    let text = String::from_utf8_lossy(line.trim_ascii_end());
                    return Ok(Some((self.lines_read, text.trim_start_matches('\u{feff}').into())));
                }
            }
        }
    }

    fn parse(
        &mut self,
        (number, line): &(u64, String),
        header: &mut Vec<String>,
        row: &mut Row,
    ) -> Result<(), TraceError> {
        let (mut values, mut parser) = (Vec::new(), Deserializer::from_str(line));
        let columns = &mut self.columns;
        let object = Object { prefix: "", depth: 1, columns, header, values: &mut values };
        let parsed = parser.deserialize_map(object).and_then(|()| parser.end());
        let unreadable = |error: serde_json::Error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            let cause = stress_controller::print::printable(&cause, 120);
            TraceError::at(*number, format!("each line must be one JSON object: {cause}"))
        };
        parsed.map_err(unreadable)?;

        (row.width, row.line) = (values.len(), *number);
        row.bytes.clear();
        row.ends.clear();
        for value in values {
            match value {
                None | Some("null") => {}
                // A prompt that was cut within a surrogate pair is no reason to refuse its line.
                Some(json) if json.starts_with('"') => row.bytes.extend(
                    serde_json::from_str::<String>(json).as_deref().unwrap_or(json).as_bytes(),
                ),
                // As written, so that no digit is lost.
                Some(json) => row.bytes.extend(json.as_bytes()),
            }
            row.ends.push(row.bytes.len());
        }
        Ok(())
    }
}

/// Puts each of an object's values in its column.
struct Object<'a, 'line> {
    prefix: &'a str,
    depth: usize,
    columns: &'a mut HashMap<String, usize>,
    header: &'a mut Vec<String>,
    values: &'a mut Vec<Option<&'line str>>,
}

impl<'line> Visitor<'line> for Object<'_, 'line> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'line>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self { prefix, depth, columns, header, values } = self;
        while let Some((mut key, value)) = entries.next_entry::<String, &RawValue>()? {
            key.insert_str(0, prefix);
            if key.len() > MAX_KEY_BYTES {
                continue;
            }
            if value.get().starts_with('{') && depth < MAX_DEPTH {
                let inner =
                    Object { prefix: &(key + "."), depth: depth + 1, columns, header, values };
                Deserializer::from_str(value.get())
                    .deserialize_map(inner)
                    .map_err(A::Error::custom)?;
                continue;
            }
            if header.len() < MAX_KEYS && !columns.contains_key(&key) {
                columns.insert(key.clone(), header.len());
                header.push(key.clone());
            }
            let Some(&column) = columns.get(&key) else { continue };
            values.resize(values.len().max(column + 1), None);
            if values[column].replace(value.get()).is_some_and(|other| other != value.get()) {
                return Err(A::Error::custom(format!("the key {key:?} has two values")));
            }
        }
        Ok(())
    }
}
