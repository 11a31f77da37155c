//! Finds NCCL where the user says, in a Python environment or on the system.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use crate::{driver::Nccl, messages::FoundNccl};

const FILE: &str = "libnccl.so.2";
const HOW_TO_GET_IT: &str =
    "NCCL was not found: pip install nvidia-nccl-cu12, install libnccl2, or give --nccl PATH";

/// The error is about the path that the user gave.
pub fn find_nccl(given: Option<&Path>) -> Result<FoundNccl, String> {
    let load = |path: PathBuf| Nccl::load(&path).and_then(|nccl| Ok((path, nccl.version()?)));
    match given {
        Some(path) if path == "none" => Ok(Err("--nccl is none".into())),
        Some(path) => {
            let path = std::path::absolute(path).map_err(|error| error.to_string())?;
            let file = if path.is_dir() { under(&path).into_iter().next() } else { Some(path) };
            load(file.ok_or(format!("it holds no {FILE}"))?).map(Ok)
        }
        None => {
            // The user's jobs would take an active environment's before the system's.
            let active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
                .into_iter()
                .filter_map(env::var_os)
                .map(PathBuf::from);
            let on_path =
                Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
            let pythons = on_path
                .iter()
                .filter(|bin| bin.join("python3").exists())
                .filter_map(|it| it.parent());
            let others =
                pythons.map(PathBuf::from).chain(env::home_dir().map(|home| home.join(".local")));
            let others = others.chain(["/usr/local".into()]).filter(|prefix| prefix.is_absolute());
            let paths = active
                .flat_map(|it| under(&it))
                .chain([FILE.into()])
                .chain(others.flat_map(|it| under(&it)));
            Ok(paths.filter_map(|path| load(path).ok()).next().ok_or(HOW_TO_GET_IT.into()))
        }
    }
}

/// The libraries in a folder, in an installation, or in a Python environment's packages.
fn under(folder: &Path) -> Vec<PathBuf> {
    let pythons = fs::read_dir(folder.join("lib")).into_iter().flatten().flatten();
    let pythons =
        pythons.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    let packages =
        pythons.flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.path().join(name)));
    let wheels = packages.chain([folder.into()]).map(|packages| packages.join("nvidia/nccl/lib"));
    let folders = [folder.into(), folder.join("lib")].into_iter().chain(wheels);
    folders.map(|folder| folder.join(FILE)).filter(|file| file.is_file()).collect()
}
