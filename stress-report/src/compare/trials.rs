//! Trials side by side, case by case.

use std::{io, path::Path};

use super::Comparison;
use crate::{
    Error,
    folder::{Case, Contents, StoredTrial},
    report::page::text,
};

fn names(cases: &[Case]) -> String {
    Vec::from_iter(cases.iter().map(|case| format!("{}-{}", case.number, case.name))).join(", ")
}

/// The folder itself, or that of a trial's one case.
fn sole_results<'a>(path: &'a Path, trial: Option<&'a StoredTrial>) -> Result<&'a Path, Error> {
    match trial.map(|trial| &trial.cases[..]) {
        None => Ok(path),
        Some([only]) => Ok(&only.folder),
        Some(cases) => {
            let problem =
                format!("it has several cases; name one in its results folder: {}", names(cases));
            Err(Error::reading(path)(io::Error::other(problem)))
        }
    }
}

impl Comparison {
    /// One of the two at least is a trial.
    pub(super) fn add_trials(&mut self, paths: [&Path; 2], tolerance: f64) -> Result<(), Error> {
        let read = |path| (Contents::of(path) == Contents::Trial).then(|| StoredTrial::read(path));
        let (before, after) = (read(paths[0]).transpose()?, read(paths[1]).transpose()?);
        match (&before, &after) {
            (Some(before), Some(after)) if before.cases.len() + after.cases.len() > 2 => {
                self.add_cases([before, after], paths[1], tolerance)?
            }
            (before, after) => {
                let (before, after) = (before.as_ref(), after.as_ref());
                self.add(
                    [sole_results(paths[0], before)?, sole_results(paths[1], after)?],
                    tolerance,
                )?
            }
        }
        // A trial can also fail between its cases, or in one that stores nothing.
        let has_passed = |trial: &StoredTrial| trial.verdict.as_deref() == Some("pass");
        if let Some(after) =
            after.filter(|it| !has_passed(it) && before.as_ref().is_some_and(has_passed))
        {
            let reason = after.reason.map(|it| format!(" ({})", text(&it))).unwrap_or_default();
            self.worse.push(format!("its trial did not pass{reason}"));
        }
        Ok(())
    }

    /// Cases pair by name. Among those of one name, by number and then in order.
    fn add_cases(
        &mut self,
        [before, after]: [&StoredTrial; 2],
        path: &Path,
        tolerance: f64,
    ) -> Result<(), Error> {
        let (mut only_before, mut only_after) =
            (Vec::from_iter(&before.cases), Vec::from_iter(&after.cases));
        let mut pairs = Vec::new();
        for needs_number in [true, false] {
            only_after.retain(|new| {
                let is_twin = |old: &&Case| {
                    old.name == new.name && (old.number == new.number || !needs_number)
                };
                let twin =
                    only_before.iter().position(is_twin).map(|index| only_before.remove(index));
                pairs.extend(twin.map(|old| (old, *new)));
                twin.is_none()
            });
        }
        if pairs.is_empty() {
            let problem = format!(
                "its cases ({}) are none of A's ({})",
                names(&after.cases),
                names(&before.cases)
            );
            return Err(Error::reading(path)(io::Error::other(problem)));
        }
        pairs.sort_by_key(|(_, new)| new.number);
        for (old, new) in pairs {
            let (mut case, name) = (Self::empty(), text(&new.name));
            case.add([&old.folder, &new.folder], tolerance)?;
            self.lines.push(format!("== case {}, {name}\n{case}\n", new.number));
            self.worse.extend(
                case.is_worse()
                    .then(|| format!("case {}, {name} ({})", new.number, case.worse.join(", "))),
            );
        }
        for (side, cases) in [("A", only_before), ("B", only_after)] {
            let note = |case: &Case| {
                format!(
                    "note: only {side} has results for case {}, {}",
                    case.number,
                    text(&case.name)
                )
            };
            self.lines.extend(cases.into_iter().map(note));
        }
        Ok(())
    }
}
