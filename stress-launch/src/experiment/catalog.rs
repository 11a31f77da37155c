//! Finds experiments: by path, in `experiments/`, or built in.

use std::{collections::BTreeSet, path::Path};

use regex_lite::Regex;

use super::Experiment;
use crate::{
    Failure, Program, Status,
    document::{Document, nearest},
    messages::print,
    text::columns,
};

const FOLDER: &str = "experiments";
const BUILT_IN: [(&str, &str); 2] = [
    ("burn-in", include_str!("../../experiments/burn-in.toml")),
    ("smoke", include_str!("../../experiments/smoke.toml")),
];

/// What an experiment's trials are filed under, whether it is given by name or by path.
pub fn name_of(experiment: &str) -> &str {
    let file = experiment.rsplit('/').next().unwrap_or_default();
    file.strip_suffix(".toml").unwrap_or(file)
}

pub fn load(experiment: &str) -> Result<Document, Failure> {
    match name_of(experiment) == experiment {
        true => by_name(experiment),
        false => Document::read(Path::new(experiment)),
    }
}

fn by_name(name: &str) -> Result<Document, Failure> {
    let path = Path::new(FOLDER).join(format!("{name}.toml"));
    if path.exists() {
        return Document::read(&path);
    }
    if let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) {
        return Ok(Document { origin: "built in".into(), text: (*text).into(), is_private: false });
    }
    let names = names();
    let hint = nearest(name, names.iter().map(String::as_str)).unwrap_or_default();
    Err(Failure::bad_input(format!(
        "there is no experiment {name:?} in {FOLDER}/ or built in; the nearest is {hint:?}. A \
         path must end in .toml or hold a /"
    )))
}

fn names() -> BTreeSet<String> {
    let files = std::fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let files =
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
    files
        .filter(|name| !name.starts_with('.'))
        .chain(BUILT_IN.map(|(name, _)| name.into()))
        .collect()
}

/// Lists the experiments that match, or with `show` prints the file of the one that does.
pub fn find(regex: Option<Regex>, show: bool, program: &dyn Program) -> Result<Status, Failure> {
    let mut names = Vec::from_iter(names());
    names.retain(|name| regex.as_ref().is_none_or(|regex| regex.is_match(name)));
    if names.is_empty() {
        return Err(Failure::failed(format!("no experiment in {FOLDER}/ or built in matches")));
    }
    if show {
        let exact = names.iter().find(|name| regex.iter().any(|regex| regex.as_str() == *name));
        let name = exact.or(names.first().filter(|_| names.len() == 1)).ok_or_else(|| {
            Failure::bad_input(format!("--show needs one experiment, and these match: {names:?}"))
        })?;
        print(by_name(name)?.text.trim_end());
        return Ok(Status::Passed);
    }
    let row = |name: String| {
        let described = by_name(&name).and_then(|document| {
            Ok((Experiment::parse(&document, None, program)?.description, document.origin))
        });
        match described {
            Ok((description, origin)) => vec![name, origin, description],
            Err(failure) => vec![name, "not valid".into(), failure.message],
        }
    };
    print(columns(names.into_iter().map(row).collect()));
    Ok(Status::Passed)
}
