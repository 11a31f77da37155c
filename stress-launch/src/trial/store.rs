//! A trial's directory. Each file has one writer at a time, and is replaced by atomic rename.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    ops::Range,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use stress_report::json;

use super::{process::Process, remote::binary::Binary};
use crate::{
    Failure, Status,
    document::Document,
    experiment::{Experiment, slug},
    text::shell_line,
};

pub const READY: &str = "ready.json";
pub const ENDED: &str = "ended.json";
pub const PLAN: &str = "trial.json";
const STATE: &str = "state.json";
const SECONDARIES: &str = "controllers";
const LOCAL_CONTROLLER: &str = "controller.json";

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    Local,
    Slurm,
    Ssh,
}

/// What the launcher decided. It never changes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Random: it tells this trial's jobs and addresses from those of any other.
    pub id: String,
    pub name: String,
    pub user: String,
    pub created_unix_ms: u64,
    pub mode: Mode,
    /// This program's path.
    pub program: String,
    /// Where the launcher ran, which is what relative paths start from.
    pub working_folder: String,
    pub keep_on_failure: bool,
    pub skip: Vec<usize>,
    pub experiment: Experiment,
    /// Whether the workers serve only those who can read the trial's secret.
    #[serde(default)]
    pub has_secret: bool,
    /// What is copied to nodes, over ssh.
    #[serde(default)]
    pub binary: Option<Binary>,
}

impl Plan {
    /// Unless Slurm chooses it, or the trial is local.
    pub fn node_of(&self, group: usize, index: u32) -> Option<&str> {
        Some(self.experiment.groups.get(group)?.placed.get(index as usize)?)
    }
}

pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(SystemTime::now()))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Submitted,
    WaitingForWorkers,
    Running,
    /// It failed, and its workers are still up.
    Kept,
    Ended,
}

/// How a case, or the whole trial, has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunStatus {
    NotRun,
    Skipped,
    Running,
    Pass,
    Fail,
    CouldNotStart,
}

impl RunStatus {
    pub fn words(self) -> &'static str {
        match self {
            Self::NotRun => "not run",
            Self::Skipped => "skipped",
            Self::Running => "running",
            Self::Pass => "PASS",
            Self::Fail => "FAIL",
            Self::CouldNotStart => "COULD NOT START",
        }
    }

    pub fn status(self) -> Status {
        match self {
            Self::Pass | Self::Skipped => Status::Passed,
            Self::NotRun | Self::Running | Self::Fail => Status::Failed,
            Self::CouldNotStart => Status::CouldNotStart,
        }
    }
}

/// How the trial stands. The controller writes it, or whoever finds the controller gone.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub phase: Phase,
    pub verdict: Option<RunStatus>,
    /// What cut the trial short, or failed it besides its cases.
    pub reason: Option<String>,
    pub cases: Vec<RunStatus>,
    pub lost: Vec<Lost>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lost {
    pub group: usize,
    pub index: u32,
    pub cause: String,
}

/// A worker is listening.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ready {
    pub trial: String,
    pub address: String,
    /// The worker's own, which also leads its process group.
    pub pid: u32,
    #[serde(rename = "keeper")]
    pub supervisor: Process,
}

/// A worker has exited.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ended {
    pub trial: String,
    pub cause: String,
}

pub struct Trial {
    /// Absolute.
    pub folder: PathBuf,
    pub plan: Plan,
}

impl Trial {
    /// Fills in the directory, which the caller has just made.
    pub fn create(&self, experiment: &Document) -> Result<(), Failure> {
        // Both files hold all of the experiment, with any secrets in its `env` and its flags.
        let create = |name| {
            let mode = if experiment.is_private { 0o600 } else { 0o666 };
            fs::File::options().write(true).create_new(true).mode(mode).open(self.folder.join(name))
        };
        // Slurm accepts a job whose log has no folder, and then fails it without a word.
        let groups = 0..self.plan.experiment.groups.len();
        groups
            .flat_map(|group| [self.group_logs(group), self.group_records(group)])
            .chain(self.secondaries().next().map(|_| self.folder.join(SECONDARIES)))
            .try_for_each(fs::create_dir_all)
            .and_then(|()| create("experiment.toml")?.write_all(experiment.text.as_bytes()))
            .map_err(|error| cannot("write in", &self.folder, error))?;
        self.secret_file().map_or(Ok(()), |path| super::secret::create(&path))?;
        let outcome = |case| match self.plan.skip.contains(&case) {
            true => RunStatus::Skipped,
            false => RunStatus::NotRun,
        };
        let cases = (0..self.plan.experiment.cases.len()).map(outcome).collect();
        self.save(&State { cases, ..State::default() })?;
        create(PLAN).map_err(|error| cannot("write in", &self.folder, error))?;
        write(&self.folder.join(PLAN), &self.plan)
    }

    pub fn open(folder: PathBuf) -> Result<Self, Failure> {
        let folder =
            std::path::absolute(&folder).map_err(|error| cannot("find", &folder, error))?;
        Ok(Self { plan: read(&folder.join(PLAN))?, folder })
    }

    /// The trial of this name among an experiment's, or else this user's latest.
    pub fn find(trials: &Path, name: Option<&str>) -> Result<Self, Failure> {
        if let Some(folder) = name.map(|name| trials.join(name)).filter(|f| f.join(PLAN).exists()) {
            return Self::open(folder);
        }
        let folders = fs::read_dir(trials).into_iter().flatten().flatten();
        let mut all: Vec<_> = folders.filter_map(|entry| Self::open(entry.path()).ok()).collect();
        all.sort_by_key(|trial| std::cmp::Reverse(trial.plan.created_unix_ms));
        let user = super::process::user_name();
        if let Some(latest) = all.iter().position(|trial| name.is_none() && trial.plan.user == user)
        {
            return Ok(all.swap_remove(latest));
        }
        let latest: Vec<_> = all.iter().take(5).map(Self::name).collect();
        let hint = match latest.is_empty() {
            true => "--out names the folder that `start` used".into(),
            false => format!("the latest there are {latest:?}"),
        };
        let name = name.map_or("of yours".into(), |name| format!("{name:?}"));
        Err(Failure::bad_input(format!("there is no trial {name} in {trials:?}; {hint}")))
    }

    pub fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// A command such as `stop`, spelled to work from any folder.
    pub fn command_line(&self, command: &str) -> String {
        let out = self.folder.ancestors().nth(2).unwrap_or(&self.folder).display();
        let (trial, out) = (format!("--trial={}", self.name()), format!("--out={out}"));
        let name = &self.plan.name;
        let name = if name.starts_with('-') { format!("./{name}") } else { name.clone() };
        shell_line(&["stressctl", command, &name, &trial, &out])
    }

    pub fn state(&self) -> Result<State, Failure> {
        read(&self.folder.join(STATE))
    }

    pub fn save(&self, state: &State) -> Result<(), Failure> {
        write(&self.folder.join(STATE), state)
    }

    pub fn secret_file(&self) -> Option<PathBuf> {
        self.plan.has_secret.then(|| self.folder.join("secret"))
    }

    pub fn local_controller(&self) -> PathBuf {
        self.folder.join(LOCAL_CONTROLLER)
    }

    pub fn controller_log(&self) -> PathBuf {
        self.folder.join("logs/controller.log")
    }

    pub fn controllers(&self) -> usize {
        self.plan.experiment.controllers as usize
    }

    /// The controllers that have a job of their own, apart from the first.
    pub fn secondaries(&self) -> Range<usize> {
        1..if self.plan.mode == Mode::Slurm { self.controllers() } else { 1 }
    }

    pub fn secondary_record(&self, share: usize) -> PathBuf {
        self.folder.join(SECONDARIES).join(format!("{share}.json"))
    }

    pub fn assignment(&self) -> PathBuf {
        self.folder.join(SECONDARIES).join("assignment.json")
    }

    pub fn share_log(&self, share: usize) -> PathBuf {
        self.folder.join(format!("logs/controller-{share}.log"))
    }

    /// A single controller's are the case's.
    pub fn share_results(&self, case: usize, share: usize) -> PathBuf {
        match self.controllers() {
            1 => self.case_results(case),
            _ => self.case_results(case).join(format!("shares/{share}")),
        }
    }

    pub fn group_logs(&self, group: usize) -> PathBuf {
        self.folder.join("logs").join(self.group_slug(group))
    }

    pub fn worker_log(&self, group: usize, index: u32) -> PathBuf {
        self.group_logs(group).join(format!("{index}.log"))
    }

    pub fn group_records(&self, group: usize) -> PathBuf {
        self.folder.join("workers").join(self.group_slug(group))
    }

    /// `record` is `READY` or `ENDED`.
    pub fn worker_record(&self, group: usize, index: u32, record: &str) -> PathBuf {
        self.group_records(group).join(format!("{index}.{record}"))
    }

    pub fn ready(&self, group: usize, index: u32) -> Option<Ready> {
        let record = read(&self.worker_record(group, index, READY)).ok();
        record.filter(|ready: &Ready| ready.trial == self.plan.id)
    }

    pub fn ended(&self, group: usize, index: u32) -> Option<Ended> {
        let record = read(&self.worker_record(group, index, ENDED)).ok();
        record.filter(|ended: &Ended| ended.trial == self.plan.id)
    }

    pub fn case_results(&self, case: usize) -> PathBuf {
        let name = slug(&self.plan.experiment.cases[case].name);
        self.folder.join("results").join(format!("{case}-{name}"))
    }

    /// Every worker's group and index.
    pub fn workers(&self) -> impl Iterator<Item = (usize, u32)> {
        let groups = self.plan.experiment.groups.iter().enumerate();
        groups.flat_map(|(number, group)| (0..group.count).map(move |index| (number, index)))
    }

    pub fn worker_name(&self, group: usize, index: u32) -> String {
        let name = self.plan.experiment.groups.get(group).map_or("?", |group| &group.name);
        format!("{name}/{index}")
    }

    pub fn start_timeout(&self) -> Duration {
        let default = Duration::from_secs(match self.plan.mode {
            Mode::Local => 120,
            Mode::Ssh => 300,
            Mode::Slurm => 600,
        });
        self.plan.experiment.start_timeout_ms.map_or(default, Duration::from_millis)
    }

    fn group_slug(&self, group: usize) -> String {
        self.plan.experiment.groups.get(group).map_or("_".into(), |group| slug(&group.name))
    }
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Failure> {
    json::write(path, content).map_err(Failure::could_not_start)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Failure> {
    json::read(path).map_err(Failure::bad_input)
}

pub fn cannot(verb: &str, path: &Path, error: io::Error) -> Failure {
    Failure::could_not_start(format!("cannot {verb} {path:?}: {error}"))
}
