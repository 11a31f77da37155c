//! Takes hold of output files before a run, without harming what an earlier one left.

use std::{
    fs::{File, Permissions, TryLockError},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::exit::Failure;

/// An open, locked file that keeps its contents until [`begin`](Self::begin). If it was made for a
/// run that never began, it is removed again.
pub struct ClaimedFile {
    pub path: PathBuf,
    pub file: File,
    is_unused_and_new: bool,
}

fn already_there(flag: &str, path: &Path) -> Failure {
    Failure::bad_input(format!(
        "{flag}: {path:?} holds an earlier run's results; choose another place, or pass --overwrite"
    ))
}

/// Makes sure that `--out` can be written, and that none of these files will be replaced unasked.
pub fn claim_folder(folder: &Path, names: &[&str], overwrite: bool) -> Result<(), Failure> {
    std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(
        |error| Failure::bad_input(format!("--out: cannot write in {folder:?}: {error}")),
    )?;
    if !overwrite && names.iter().any(|name| folder.join(name).exists()) {
        return Err(already_there("--out", folder));
    }
    Ok(())
}

impl ClaimedFile {
    pub fn new(flag: &str, path: &Path, overwrite: bool) -> Result<Self, Failure> {
        let cannot = |error| Failure::bad_input(format!("{flag}: cannot write {path:?}: {error}"));
        let is_new = !path.exists();
        let file =
            File::options().write(true).create(true).truncate(false).open(path).map_err(cannot)?;
        let metadata = file.metadata().map_err(cannot)?;
        // Some shared file systems have no locks, which is no reason to refuse them.
        if metadata.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Failure::bad_input(format!("{flag}: {path:?} is being written already")));
        }
        if metadata.len() > 0 && !overwrite {
            return Err(already_there(flag, path));
        }
        Ok(Self { path: path.into(), file, is_unused_and_new: is_new })
    }

    /// Empties the file, unless it is a pipe or a device.
    pub fn begin(&mut self) -> io::Result<()> {
        self.is_unused_and_new = false;
        if self.file.metadata()?.is_file() { self.file.set_len(0) } else { Ok(()) }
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
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    let mut writer = BufWriter::new(file.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    file.persist(path)?;
    Ok(())
}
