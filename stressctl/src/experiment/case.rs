//! A `[[cases]]` table: one run, search or sweep.

use std::collections::BTreeMap;

use clap::{Command, CommandFactory, Parser};
use serde::{Deserialize, Serialize};

use super::group::Group;
use crate::{
    Cli,
    config::{document::Table, settings},
    exit::Failure,
};

const RUN: &str = "run";

#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    /// `run`, or a subcommand such as `sweep cpu`.
    pub kind: String,
    /// Each is one `--key=value` or `--key`.
    pub flags: Vec<String>,
}

impl Case {
    pub fn parse(table: &Table, groups: &[Group]) -> Result<Self, Failure> {
        let kinds = kinds();
        let names: Vec<_> = kinds.keys().map(String::as_str).collect();
        let kind = table.choice("kind", &names)?.unwrap_or(RUN.into());
        let flags = settings::to_flags(table, &kinds[&kind], &["name", "kind"], |_| false)?;
        let name = super::name(table)?.unwrap_or_else(|| kind.replace(' ', "-"));
        let case = Self { name, kind, flags };
        if let Some(key) = ["workers", "out"].into_iter().find(|key| case.values(key).count() > 0) {
            return Err(table.error(key, format!("a case cannot set {key}: the trial does")));
        }

        let words = ["stressctl"].into_iter().chain(case.subcommand());
        let words = words.chain(case.flags.iter().map(String::as_str));
        // What a command accepts depends on the number of workers, and on their protocol.
        let schemes = groups.iter().flat_map(|group| {
            std::iter::repeat_n(if group.http { "http://" } else { "" }, group.count as usize)
        });
        let stand_ins: Vec<_> =
            schemes.zip(0..).map(|(scheme, n)| format!("{scheme}w{n}")).collect();
        let stand_ins = format!("--workers={}", stand_ins.join(","));
        let cli = Cli::try_parse_from(words.chain([&stand_ins, "--out=results"]));
        let cli = cli.map_err(|error| {
            table.error(settings::blamed_key(&error).unwrap_or(""), settings::complaint(&error))
        })?;
        cli.check().map_err(|Failure { message, .. }| {
            table.error(settings::leading_key(&message).unwrap_or(""), &message)
        })?;
        Ok(case)
    }

    pub fn subcommand(&self) -> impl Iterator<Item = &str> {
        self.kind.split(' ').filter(|&word| word != RUN)
    }

    pub fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let flags = self.flags.iter().filter(move |flag| settings::leading_key(flag) == Some(key));
        flags.filter_map(|flag| Some(flag.split_once('=')?.1))
    }

    /// Replaces a setting, if this kind of case has it.
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        if kinds().get(&self.kind).is_some_and(|command| settings::flag(command, key).is_some()) {
            self.flags.retain(|flag| settings::leading_key(flag) != Some(key));
            self.flags.push(value.map_or(format!("--{key}"), |value| format!("--{key}={value}")));
        }
    }

    /// A sweep's counts would be wrong if it went on without a worker that it was given.
    pub fn can_lose_workers(&self) -> bool {
        self.subcommand().next() != Some("sweep")
    }

    pub fn allows_missing_workers(&self) -> bool {
        self.values("allow")
            .flat_map(|kinds| kinds.split(','))
            .any(|k| k.trim() == "missing-worker")
    }
}

/// Every command that can be a case, by its kind.
fn kinds() -> BTreeMap<String, Command> {
    let mut kinds = BTreeMap::new();
    let mut unvisited = vec![(String::new(), Cli::command())];
    while let Some((words, command)) = unvisited.pop() {
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            unvisited.push((format!("{words} {}", inner.get_name()), inner.clone()));
        }
        if settings::takes_settings(&command) {
            kinds.insert(if words.is_empty() { RUN } else { words.trim() }.into(), command);
        }
    }
    kinds
}
