//! An experiment file: the workers to start, and the cases to run on them.

pub mod case;
pub mod catalog;
pub mod group;
pub mod resources;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::{case::Case, group::Group, resources::Resources};
use crate::{
    Failure, Program,
    document::{Document, Table},
};

pub const MAX_WORKERS: u32 = 10_000;
const MAX_CONTROLLERS: u32 = 256;
const LONGEST_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);
const LONGEST_SLUG: usize = 64;
const KEYS: [&str; 9] = [
    "format",
    "description",
    "time-limit",
    "start-timeout",
    "ignore-worker-errors",
    "controllers",
    "controller",
    "workers",
    "cases",
];

#[derive(Debug, Serialize, Deserialize)]
pub struct Experiment {
    pub description: String,
    pub time_limit_ms: u64,
    pub start_timeout_ms: Option<u64>,
    pub ignore_worker_errors: bool,
    #[serde(default = "one")]
    pub controllers: u32,
    pub controller: Resources,
    pub groups: Vec<Group>,
    pub cases: Vec<Case>,
}

fn one() -> u32 {
    1
}

impl Experiment {
    /// `count` replaces that of the only group.
    pub fn parse(
        document: &Document,
        count: Option<u32>,
        program: &dyn Program,
    ) -> Result<Self, Failure> {
        let root = document.root()?;
        root.refuse_other_keys(&KEYS)?;
        if root.get("format").is_some() {
            return Err(root.error("format", "format is the file's version: write format = 1"));
        }
        let controller = root.table("controller")?.map(|table| {
            table.refuse_other_keys(&resources::KEYS)?;
            Resources::parse(&table)
        });
        let controller = controller.transpose()?.unwrap_or_default();

        let mut groups: Vec<Group> = Vec::new();
        for table in root.tables("workers")? {
            if count.is_some() && !groups.is_empty() {
                return Err(
                    table.error("", "--count and --nodes need an experiment with one worker group")
                );
            }
            let mut group = Group::parse(&table, program)?;
            group.count = count.unwrap_or(group.count);
            if groups.iter().any(|other| slug(&other.name) == slug(&group.name)) {
                let problem = format!("two groups are called {:?}; set name", slug(&group.name));
                return Err(table.error("name", problem));
            }
            if groups.iter().map(|other| other.count).sum::<u32>() + group.count > MAX_WORKERS {
                return Err(table.error("count", format!("the limit is {MAX_WORKERS} workers")));
            }
            if groups.iter().any(|other| other.http != group.http) {
                return Err(table.error("protocol", "every group must have the same protocol"));
            }
            groups.push(group);
        }
        let cases = root.tables("cases")?;
        for (key, is_empty) in [("workers", groups.is_empty()), ("cases", cases.is_empty())] {
            if is_empty {
                return Err(root.error(key, format!("an experiment needs at least one [[{key}]]")));
            }
        }
        let controllers = root.count("controllers", MAX_CONTROLLERS)?.unwrap_or(1);
        let workers: u32 = groups.iter().map(|group| group.count).sum();
        if controllers > workers {
            let problem = format!("{controllers} controllers cannot share {workers} worker(s)");
            return Err(root.error("controllers", problem));
        }
        let cases = cases
            .iter()
            .map(|table| Case::parse(table, &groups, controllers, program))
            .collect::<Result<_, _>>()?;
        let missing = || root.error("", "time-limit is missing, such as time-limit = \"1h\"");
        Ok(Self {
            description: root.text("description")?.unwrap_or_default(),
            time_limit_ms: milliseconds(&root, "time-limit")?.ok_or_else(missing)?,
            start_timeout_ms: milliseconds(&root, "start-timeout")?,
            ignore_worker_errors: root.switch("ignore-worker-errors")?,
            controllers,
            controller,
            groups,
            cases,
        })
    }

    pub fn time_limit(&self) -> Duration {
        Duration::from_millis(self.time_limit_ms)
    }
}

fn milliseconds(table: &Table, key: &str) -> Result<Option<u64>, Failure> {
    table.parsed(key, "a duration with its unit, from 1ms to 365 days", |text| {
        let time = humantime::parse_duration(text.trim()).ok()?;
        (time.as_millis() > 0 && time <= LONGEST_LIMIT).then_some(time.as_millis() as u64)
    })
}

/// A name in a form that means nothing special in a path, a job's name or a log's pattern.
pub fn slug(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    name.chars().take(LONGEST_SLUG).map(plain).collect()
}

fn name(table: &Table) -> Result<Option<String>, Failure> {
    let is_one_line = |text: &str| !text.is_empty() && !text.contains(char::is_control);
    table.parsed("name", "some text on one line", |text| is_one_line(text).then(|| text.into()))
}
