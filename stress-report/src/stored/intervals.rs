//! Reads `intervals.jsonl` a line at a time.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::{Map, Value};
use stress_controller::report::{Fleet, Interval};

use super::is_there;
use crate::{Error, json};

#[derive(Deserialize)]
pub struct Header {
    pub settings: Map<String, Value>,
    #[serde(default)]
    pub fleet: Fleet,
}

pub struct Intervals {
    path: PathBuf,
    lines: BufReader<File>,
    line: Vec<u8>,
    number: u64,
}

impl Intervals {
    /// `None` if the file is missing or empty.
    pub fn open(path: &Path) -> Result<Option<(Header, Self)>, Error> {
        if !is_there(path) {
            return Ok(None);
        }
        let lines = BufReader::new(File::open(path).map_err(Error::reading(path))?);
        let mut file = Self { path: path.into(), lines, line: Vec::new(), number: 0 };
        if !file.read_line()? {
            return Ok(None);
        }
        let header = json::parse(&clockwork_io::text::decode(&file.line))
            .map_err(|error| file.damaged(error))?;
        Ok(Some((header, file)))
    }

    pub fn read(&mut self) -> Result<Option<Interval>, Error> {
        if !self.read_line()? {
            return Ok(None);
        }
        match serde_json::from_slice(&self.line) {
            // A crash can cut the last line short.
            Err(_) if !self.line.ends_with(b"\n") => Ok(None),
            parsed => parsed.map(Some).map_err(|error| self.damaged(error.into())),
        }
    }

    /// Passes over blank ones, and returns whether there was another.
    fn read_line(&mut self) -> Result<bool, Error> {
        loop {
            self.line.clear();
            self.number += 1;
            let read =
                (&mut self.lines).take(json::MAX_MIB << 20).read_until(b'\n', &mut self.line);
            let is_over = read.map_err(Error::reading(&self.path))? == 0;
            if is_over || !self.line.trim_ascii().is_empty() {
                return Ok(!is_over);
            }
        }
    }

    fn damaged(&self, error: io::Error) -> Error {
        let problem = error.to_string().replace(" at line 1 column", " at column");
        Error::reading(&self.path)(io::Error::other(format!("line {}: {problem}", self.number)))
    }
}
