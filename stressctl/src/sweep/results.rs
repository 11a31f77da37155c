//! Shows a sweep's progress and rows, and stores its files after every point.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use indicatif::ProgressBar;

use super::CommonFlags;
use crate::{
    exit::Failure,
    output::{
        claim::{claim_folder, write_atomically},
        console,
        gpus_csv::text_cell,
    },
};

pub struct Results {
    folder: Option<PathBuf>,
    progress: ProgressBar,
    points: usize,
    done: usize,
}

impl Results {
    /// Checks that `files` can be written and that none would be replaced unasked.
    pub fn new(flags: &CommonFlags, files: &[&str], points: usize) -> Result<Self, Failure> {
        if let Some(folder) = &flags.out {
            claim_folder(folder, files, flags.overwrite)?;
        }
        Ok(Self {
            folder: flags.out.clone(),
            progress: console::progress_bar(Some(points as u64)),
            points,
            done: 0,
        })
    }

    pub fn begin_point(&mut self, what: String) {
        self.progress.set_position(self.done as u64);
        self.done += 1;
        let message = format!("point {} of {}: {what}", self.done, self.points);
        if self.progress.is_hidden() {
            console::say(message);
        } else {
            self.progress.set_message(message);
        }
    }

    /// A line of the table. A closed stdout is no reason to stop measuring.
    pub fn print(&self, line: String) {
        let _ = self.progress.suspend(|| writeln!(io::stdout(), "{line}"));
    }

    pub fn save(&self, name: &str, contents: &str) -> Result<(), Failure> {
        self.write(name, |file| file.write_all(contents.as_bytes()))
    }

    pub fn save_csv<const N: usize>(
        &self,
        name: &str,
        columns: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Result<(), Failure> {
        self.write(name, |file| {
            let mut csv = csv::Writer::from_writer(file);
            csv.write_record(columns)?;
            rows.into_iter()
                .try_for_each(|row| csv.write_record(row.map(|cell| text_cell(&cell))))?;
            csv.flush()
        })
    }

    fn write(
        &self,
        name: &str,
        contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let Some(path) = self.folder.as_ref().map(|folder| folder.join(name)) else {
            return Ok(());
        };
        write_atomically(&path, contents)
            .map_err(|error| Failure::failed(format!("cannot write {path:?}: {error}")))
    }
}
