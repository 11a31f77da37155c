//! The JSON that is stored: whole files, and the lines of `intervals.jsonl` and `--format jsonl`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use stress_controller::report::{Fleet, Interval};

use crate::{Error, files};

/// The version of everything that is stored.
pub const FORMAT: u64 = 1;
/// Far more than a summary of 100,000 GPUs takes.
pub(crate) const MAX_BYTES: u64 = 1 << 30;
/// So that a day's run of a large fleet stays small.
const MAX_GPUS: usize = 64;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u64,
        #[serde(flatten)]
        content: T,
    }
    files::replace_with(path, |file| {
        serde_json::to_writer_pretty(&mut *file, &Versioned { format: FORMAT, content })?;
        writeln!(file)
    })
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let mut json = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut json));
    read.and_then(|_| parse(&json)).map_err(Error::reading(path))
}

/// Checks `format` first, since another version's contents may not parse.
pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }
    let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(json);
    match serde_json::from_slice::<Version>(json)?.format {
        FORMAT => Ok(serde_json::from_slice(json)?),
        other => Err(io::Error::other(format!(
            "it has format {other}, and this version reads format {FORMAT}"
        ))),
    }
}

pub fn write_header(output: impl Write, settings: &Value, fleet: &Fleet) -> io::Result<()> {
    write_line(output, &json!({ "format": FORMAT, "settings": settings, "fleet": fleet }))
}

pub fn write_interval(output: impl Write, interval: &Interval) -> io::Result<()> {
    write_line(output, &interval.with_worst_gpus(MAX_GPUS))
}

/// In one write, so that a run that is killed leaves whole lines.
fn write_line(mut output: impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    output.write_all(&line)?;
    output.flush()
}
