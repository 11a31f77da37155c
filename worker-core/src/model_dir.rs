use std::{
    io,
    path::{Component, Path, PathBuf},
};

/// The one folder in which a controller may have files opened.
#[derive(Clone, Debug)]
pub struct ModelDir {
    root: PathBuf,
    /// As it was given, since controllers may spell it that way.
    spelled: PathBuf,
}

impl ModelDir {
    /// Fails unless `path` is a folder.
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = path.canonicalize()?;
        if !root.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(Self { root, spelled: std::path::absolute(path)? })
    }

    /// The regular file that `path` names inside the folder, links followed. A relative path
    /// starts at the folder.
    pub fn file(&self, path: &str) -> Option<PathBuf> {
        let path = Path::new(path);
        let inside =
            path.strip_prefix(&self.root).or(path.strip_prefix(&self.spelled)).unwrap_or(path);
        // Refused by its spelling alone, so that the answer says nothing about what lies outside.
        if !inside.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return None;
        }
        let file = self.root.join(inside).canonicalize().ok()?;
        (file.starts_with(&self.root) && file.is_file()).then_some(file)
    }
}
