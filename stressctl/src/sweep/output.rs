//! Shows a sweep's progress and rows, and stores its files after every point.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use stress_launch::Failure;
use stress_report::{Error, files};

use super::CommonFlags;
use crate::{console, flags::unusable_output, terminal};

pub struct Output {
    folder: Option<PathBuf>,
    progress: ProgressBar,
    points: usize,
    done: usize,
}

impl Output {
    /// Checks that the files can be written and that none would be replaced unasked.
    pub fn new(flags: &CommonFlags, names: &[&str], points: usize) -> Result<Self, Failure> {
        let claim = |folder: &PathBuf| files::claim_folder(folder, names, flags.overwrite);
        flags.out.iter().try_for_each(claim).map_err(|error| unusable_output("--out", error))?;
        let progress = console::progress_bar(Some(points as u64));
        Ok(Self { folder: flags.out.clone(), progress, points, done: 0 })
    }

    pub fn begin_point(&mut self, what: String) {
        self.progress.set_position(self.done as u64);
        self.done += 1;
        let message = format!("point {} of {}: {what}", self.done, self.points);
        if self.progress.is_hidden() {
            terminal::say(message);
        } else {
            self.progress.set_message(message);
        }
    }

    /// A line of the table.
    pub fn print(&self, line: String) {
        self.progress.suspend(|| terminal::print(line));
    }

    pub fn save(&self, name: &str, contents: String) -> Result<(), Failure> {
        self.write(name, |path| files::replace(path, contents))
    }

    /// `header` has commas between its columns.
    pub fn save_csv(
        &self,
        name: &str,
        header: &str,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Result<(), Failure> {
        let header = std::iter::once(header.split(',').map(Into::into).collect());
        self.write(name, |path| files::replace_csv(path, header.chain(rows)))
    }

    fn write(
        &self,
        name: &str,
        to: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        self.folder
            .as_ref()
            .map_or(Ok(()), |folder| to(&folder.join(name)))
            .map_err(Failure::failed)
    }
}

pub fn decimals(figure: f64) -> String {
    format!("{figure:.6}")
}
