//! Takes hold of output files before a run, without harming what an earlier one left.

use std::{
    fs::{File, Permissions, TryLockError},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::Error;

/// An open, locked file that keeps its contents until [`begin`](Self::begin). If it was made for a
/// run that never began, it is removed again.
#[derive(Debug)]
pub(crate) struct ClaimedFile {
    path: PathBuf,
    file: File,
    is_unused_and_new: bool,
}

/// Makes sure that the folder can be written, and that none of these files will be replaced unasked.
pub fn claim_folder(folder: &Path, names: &[&str], overwrite: bool) -> Result<(), Error> {
    let tried = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    tried.map_err(Error::writing(folder))?;
    if !overwrite && names.iter().any(|name| folder.join(name).exists()) {
        return Err(Error::AlreadyThere { path: folder.into() });
    }
    Ok(())
}

impl ClaimedFile {
    pub fn new(path: &Path, overwrite: bool) -> Result<Self, Error> {
        let (cannot, is_new) = (Error::writing(path), !path.exists());
        let file =
            File::options().write(true).create(true).truncate(false).open(path).map_err(cannot)?;
        let metadata = file.metadata().map_err(cannot)?;
        // Some shared file systems have no locks, which is no reason to refuse them.
        if metadata.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(cannot(io::Error::other("it is being written already")));
        }
        if metadata.len() > 0 && !overwrite {
            return Err(Error::AlreadyThere { path: path.into() });
        }
        Ok(Self { path: path.into(), file, is_unused_and_new: is_new })
    }

    /// Empties the file, unless it is a pipe or a device.
    pub fn begin(&mut self) -> Result<(), Error> {
        self.is_unused_and_new = false;
        self.write(|file| if file.metadata()?.is_file() { file.set_len(0) } else { Ok(()) })
    }

    pub fn write(&self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Error> {
        write(&self.file).map_err(Error::writing(&self.path))
    }
}

impl Drop for ClaimedFile {
    fn drop(&mut self) {
        if self.is_unused_and_new {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Replaces a file so that a reader, or a crash, sees either all of the old or all of the new.
/// It keeps the permissions of the old.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    replace_with(path, |file| file.write_all(contents.as_ref()))
}

/// [`replace`], for contents that are made as they are written.
pub(crate) fn replace_with(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    let attempt = || {
        let permissions =
            path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    attempt().map_err(Error::writing(path))
}

/// [`replace`], with rows of cells. A spreadsheet would run a cell that starts like a formula, so an
/// apostrophe comes first in those.
pub fn replace_csv(
    path: &Path,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> Result<(), Error> {
    let as_text = |cell: String| match cell.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{cell}"),
        false => cell,
    };
    replace_with(path, |file| {
        let mut csv = csv::Writer::from_writer(file);
        rows.into_iter().try_for_each(|row| csv.write_record(row.into_iter().map(as_text)))?;
        csv.flush()
    })
}
