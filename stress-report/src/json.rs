//! The JSON that is stored: whole files, and the lines of `intervals.jsonl` and `--format jsonl`.

use std::{
    io::{self, Write},
    path::Path,
};

use clockwork_io::text;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use stress_controller::report::{Fleet, Interval};

use crate::{Error, files};

/// The version of everything that is stored.
pub const FORMAT: u64 = 1;
/// Far more than a summary of 100,000 GPUs takes.
pub(crate) const MAX_MIB: u64 = 1024;
/// So that a day's run of a large fleet stays small.
const MAX_GPUS: usize = 64;

/// Replaces a file with this content, under the current format's number.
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

/// Reads what [`write()`] wrote.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    text::read(path, MAX_MIB).and_then(|json| parse(&json)).map_err(Error::reading(path))
}

/// Checks `format` first, since another version's contents may not parse.
pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }
    match serde_json::from_str::<Version>(json)?.format {
        FORMAT => Ok(serde_json::from_str(json)?),
        other => Err(io::Error::other(format!(
            "it has format {other}, and this version reads format {FORMAT}"
        ))),
    }
}

/// The first line of `intervals.jsonl`.
pub fn write_header(output: impl Write, settings: &Value, fleet: &Fleet) -> io::Result<()> {
    write_line(output, &json!({ "format": FORMAT, "settings": settings, "fleet": fleet }))
}

/// One of its later lines.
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
