//! A `[[workers]]` table: some number of like workers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    MAX_WORKERS,
    resources::{self, Resources},
};
use crate::{Failure, Program, document::Table};

const KEYS: [&str; 12] = [
    "name", "kind", "count", "gpus", "gpu-type", "args", "command", "port", "protocol", "env",
    "image", "mounts",
];
const MAX_GPUS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkerKind {
    Simulated,
    Cuda,
    Command,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub kind: WorkerKind,
    pub count: u32,
    pub gpus: Option<u32>,
    /// Each worker has a whole node, and uses however many GPUs that has.
    #[serde(default)]
    pub takes_all_gpus: bool,
    pub gpu_type: Option<String>,
    /// The program and its first arguments, unless the kind's own is meant.
    pub command: Vec<String>,
    pub args: Vec<String>,
    /// For a command that always listens on the same one.
    pub port: Option<u16>,
    pub http: bool,
    pub env: BTreeMap<String, String>,
    pub image: Option<String>,
    pub mounts: Vec<String>,
    pub resources: Resources,
    /// Each worker's node, where the launcher chose them.
    #[serde(default)]
    pub placed: Vec<String>,
}

impl Group {
    pub fn parse(table: &Table, program: &dyn Program) -> Result<Self, Failure> {
        table.refuse_other_keys(&[&KEYS[..], &resources::KEYS].concat())?;
        // No default: a forgotten kind would pass a fleet of real GPUs on simulated ones.
        let Some(kind_name) = table.choice("kind", &["simulated", "cuda", "command"])? else {
            return Err(table.error("", "kind is missing: \"simulated\", \"cuda\" or \"command\""));
        };
        let (kind, foreign_keys) = match kind_name.as_str() {
            "simulated" => (WorkerKind::Simulated, &["command", "port", "protocol"][..]),
            "cuda" => (WorkerKind::Cuda, &["port", "protocol"][..]),
            _ => (WorkerKind::Command, &[][..]),
        };
        if let Some(key) = foreign_keys.iter().find(|key| table.get(key).is_some()) {
            return Err(table.error(key, format!("{key} is for kind = \"command\"")));
        }
        let takes_all_gpus = table.get("gpus").and_then(|value| value.as_str()) == Some("all");
        let group = Self {
            name: super::name(table)?.unwrap_or(kind_name),
            kind,
            count: table.count("count", MAX_WORKERS)?.unwrap_or(1),
            gpus: if takes_all_gpus { None } else { table.count("gpus", MAX_GPUS)? },
            takes_all_gpus,
            gpu_type: table.text("gpu-type")?,
            command: words(table, "command")?,
            args: words(table, "args")?,
            port: table.count("port", u16::MAX.into())?.map(|port| port as u16),
            http: table.choice("protocol", &["clockwork", "http"])?.is_some_and(|p| p == "http"),
            env: environment(table)?,
            image: table.text("image")?,
            mounts: table.list("mounts")?,
            resources: Resources::parse(table)?,
            placed: Vec::new(),
        };
        if kind == WorkerKind::Command && group.command.is_empty() {
            return Err(table.error("command", "kind = \"command\" needs a command"));
        }
        // Slurm has no way to ask for all GPUs, but gives them to a job that has the whole node.
        if takes_all_gpus && !(kind == WorkerKind::Cuda && group.resources.exclusive) {
            return Err(
                table.error("gpus", "gpus = \"all\" needs kind = \"cuda\" and exclusive = true")
            );
        }
        if kind != WorkerKind::Command {
            group.check_args(program).map_err(|failure| failure.about(table.place("args")))?;
        }
        Ok(group)
    }

    /// Whether its workers are ours, and take a secret from the launcher.
    pub fn takes_a_secret(&self) -> bool {
        self.command.is_empty() && !self.args.iter().any(|word| word.starts_with("--secret-file"))
    }

    /// The real GPUs that each worker needs.
    pub fn real_gpus(&self) -> Option<u32> {
        match self.kind {
            WorkerKind::Simulated if self.gpu_type.is_none() => None,
            WorkerKind::Command if self.gpu_type.is_none() => self.gpus,
            _ => self.gpus.or(Some(1)),
        }
    }

    fn check_args(&self, program: &dyn Program) -> Result<(), Failure> {
        for word in &self.args {
            let flag = word.split('=').next().unwrap_or_default();
            let reason = match flag {
                "--listen" | "--port" | "-p" | "--until-stdin-closes" => "the trial sees to that",
                "--workers" => "set count instead",
                "--gpus" | "-n" => "set gpus instead",
                _ => continue,
            };
            return Err(Failure::bad_input(format!("args cannot hold {flag}: {reason}")));
        }
        if self.kind == WorkerKind::Simulated {
            let args = Vec::from_iter(self.args.iter().map(|word| word.replace("{index}", "0")));
            let words = ["worker-sim"].into_iter().chain(args.iter().map(String::as_str));
            program.check(&Vec::from_iter(words)).map_err(|(_, failure)| failure)?;
        }
        Ok(())
    }
}

/// A list of words, or a string that is split as a shell would, without expanding anything.
fn words(table: &Table, key: &str) -> Result<Vec<String>, Failure> {
    if table.get(key).is_some_and(|value| value.is_array()) {
        return table.list(key);
    }
    Ok(table.parsed(key, "words, with every quote closed", shlex::split)?.unwrap_or_default())
}

fn environment(group: &Table) -> Result<BTreeMap<String, String>, Failure> {
    let Some(table) = group.table("env")? else { return Ok(BTreeMap::new()) };
    let variable = |name: &str| {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(table.error(name, format!("{name:?} cannot be a variable's name")));
        }
        Ok((name.into(), table.text(name)?.unwrap_or_default()))
    };
    table.keys().map(variable).collect()
}
