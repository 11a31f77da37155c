//! What a job asks Slurm for.

use serde::{Deserialize, Serialize};

use crate::{Failure, document::Table};

pub const KEYS: [&str; 8] =
    ["partition", "cpus", "memory", "nodes", "exclude", "features", "exclusive", "sbatch"];

const MEMORY_FORM: &str = "a whole size with its unit, such as 512M or 16G, or all";

/// A trial could not find, follow or stop a job that changed these.
const OUR_OPTIONS: [(&str, Option<&str>); 10] = [
    ("--job-name", Some("-J")),
    ("--array", Some("-a")),
    ("--output", Some("-o")),
    ("--error", Some("-e")),
    ("--chdir", Some("-D")),
    ("--wait", Some("-W")),
    ("--clusters", Some("-M")),
    ("--wrap", None),
    ("--test-only", None),
    ("--requeue", None),
];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub partition: Option<String>,
    pub cpus: Option<u32>,
    pub memory: Option<String>,
    pub nodes: Vec<String>,
    pub exclude: Vec<String>,
    pub features: Vec<String>,
    pub exclusive: bool,
    pub sbatch: Vec<String>,
}

impl Resources {
    pub fn parse(table: &Table) -> Result<Self, Failure> {
        let sbatch = table.list("sbatch")?;
        for word in &sbatch {
            if !word.starts_with('-') || word == "--" || word == "-" {
                let problem =
                    format!("write each option as one word like --qos=high, not {word:?}");
                return Err(table.error("sbatch", problem));
            }
            let is_ours = |(long, short): &(&str, Option<&str>)| {
                word.split('=').next() == Some(long) || short.is_some_and(|s| word.starts_with(s))
            };
            if OUR_OPTIONS.iter().any(is_ours) {
                let problem = format!("{word:?} would keep stressctl from tracking the job");
                return Err(table.error("sbatch", problem));
            }
        }
        Ok(Self {
            partition: table.text("partition")?,
            cpus: table.count("cpus", u16::MAX.into())?,
            memory: table.parsed("memory", MEMORY_FORM, memory)?,
            nodes: table.list("nodes")?,
            exclude: table.list("exclude")?,
            features: table.list("features")?,
            exclusive: table.switch("exclusive")?,
            sbatch,
        })
    }

    pub fn keys_in_use(&self) -> Vec<&'static str> {
        let are_set = [
            self.partition.is_some(),
            self.cpus.is_some(),
            self.memory.is_some(),
            !self.nodes.is_empty(),
            !self.exclude.is_empty(),
            !self.features.is_empty(),
            self.exclusive,
            !self.sbatch.is_empty(),
        ];
        KEYS.into_iter().zip(are_set).filter_map(|(key, is_set)| is_set.then_some(key)).collect()
    }
}

/// As `--mem` spells it.
fn memory(text: &str) -> Option<String> {
    if text == "all" {
        return Some("0".into());
    }
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(0));
    let unit = unit.trim().to_ascii_uppercase();
    let unit = unit.trim_end_matches("IB").trim_end_matches('B');
    let amount = digits.parse::<u32>().ok().filter(|&amount| amount > 0)?;
    ["K", "M", "G", "T"].contains(&unit).then(|| format!("{amount}{unit}"))
}
