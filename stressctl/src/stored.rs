//! Reads back what a run stored, whether it ended or was killed.

pub mod timeline;

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use stress_controller::{
    print::printable,
    report::{Fleet, Interval, Summary},
};

use crate::{
    exit::Failure,
    output::{
        FORMAT,
        run_dir::{INTERVALS, SUMMARY},
    },
};

/// Far more than a summary of 100,000 GPUs takes.
const MAX_DOCUMENT_BYTES: u64 = 1 << 30;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Default, Deserialize)]
struct Header {
    settings: Map<String, Value>,
    #[serde(default)]
    fleet: Fleet,
}

pub struct StoredRun {
    pub settings: Value,
    pub fleet: Fleet,
    /// `None` for a run that was killed in its first minute.
    pub summary: Option<Summary>,
}

impl StoredRun {
    pub fn gpu_count(&self) -> usize {
        let at_the_start = self.fleet.workers.iter().map(|worker| worker.gpus.len()).sum();
        self.summary.as_ref().map_or(at_the_start, |summary| summary.gpus.len())
    }
}

/// The folder itself, if `path` is one of the files in it.
pub fn folder_of(path: &Path) -> PathBuf {
    path.parent().filter(|_| path.is_file()).unwrap_or(path).into()
}

fn bad(path: &Path, problem: impl Display) -> Failure {
    Failure::bad_input(format!("cannot read {path:?}: {}", printable(&problem.to_string(), 500)))
}

fn open_if_there(path: &Path) -> Result<Option<File>, Failure> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(|error| bad(path, error)),
    }
}

/// Checks `format` first, since another version's contents may not parse.
fn parse_versioned<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(json);
    match serde_json::from_slice(json).map_err(|error| error.to_string())? {
        Versioned { format } if format == u64::from(FORMAT) => {
            serde_json::from_slice(json).map_err(|error| error.to_string())
        }
        Versioned { format } => {
            Err(format!("it has format {format}, and this stressctl reads format {FORMAT}"))
        }
    }
}

fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>, Failure> {
    let Some(file) = open_if_there(path)? else { return Ok(None) };
    let mut json = Vec::new();
    file.take(MAX_DOCUMENT_BYTES).read_to_end(&mut json).map_err(|error| bad(path, error))?;
    Ok(Some(json))
}

/// A JSON file of ours, or `None` if there is no such file.
pub fn read_document<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Failure> {
    let parse = |json: Vec<u8>| parse_versioned(&json).map_err(|problem| bad(path, problem));
    read_bytes(path)?.map(parse).transpose()
}

/// Hands over the intervals one at a time, since a day's do not fit in memory.
pub fn read_run(folder: &Path, each: impl FnMut(&Interval)) -> Result<StoredRun, Failure> {
    let summary = read_document(&folder.join(SUMMARY))?;
    let header = match read_intervals(&folder.join(INTERVALS), each)? {
        Some(header) => header,
        None => read_document(&folder.join(SUMMARY))?.ok_or_else(|| {
            Failure::bad_input(format!(
                "{folder:?} holds no run's results: name a folder that --out wrote, with its {SUMMARY} or {INTERVALS}"
            ))
        })?,
    };
    Ok(StoredRun { settings: header.settings.into(), fleet: header.fleet, summary })
}

fn read_intervals(path: &Path, mut each: impl FnMut(&Interval)) -> Result<Option<Header>, Failure> {
    let Some(file) = open_if_there(path)? else { return Ok(None) };
    let (mut lines, mut line, mut header) = (BufReader::new(file), Vec::new(), None);
    for number in 1u64.. {
        line.clear();
        let read = (&mut lines).take(MAX_DOCUMENT_BYTES).read_until(b'\n', &mut line);
        if read.map_err(|error| bad(path, error))? == 0 {
            break;
        }
        let outcome = match header {
            _ if line.trim_ascii().is_empty() => Ok(()),
            None => parse_versioned(&line).map(|parsed| header = Some(parsed)),
            Some(_) => serde_json::from_slice(&line)
                .map(|interval| each(&interval))
                .map_err(|error| error.to_string()),
        };
        match outcome {
            // A crash can cut the last line short.
            Err(_) if header.is_some() && !line.ends_with(b"\n") => break,
            Err(problem) => {
                let problem = problem.replace(" at line 1 column", " at column");
                return Err(bad(path, format!("line {number}: {problem}")));
            }
            Ok(()) => {}
        }
    }
    Ok(header)
}
