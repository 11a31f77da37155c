//! `stressctl start`: from flags and an experiment to a trial's plan.

use std::{fs, io, path::PathBuf, time::SystemTime};

use tracing::level_filters::LevelFilter;

use super::{
    launcher::{self, Interrupts},
    placement, process,
    remote::binary::Binary,
    slurm::{Role, submit},
    store::{self, Mode, Plan, Trial},
    worker_command,
};
use crate::{
    Failure, Program, Status,
    experiment::{Experiment, catalog, group::Group},
    messages::{print, say},
    text::shell_line,
    worker_list,
};

/// The flags of `stressctl start`, whose help says what each means.
pub struct Start {
    pub experiment: String,
    pub mode: Mode,
    pub nodes: Vec<String>,
    pub no_secret: bool,
    pub trial: Option<String>,
    pub out: PathBuf,
    pub partition: Option<String>,
    pub image: Option<String>,
    pub count: Option<u32>,
    pub skip: Vec<usize>,
    pub ignore_worker_errors: bool,
    pub keep_on_failure: bool,
    pub log_level: Option<LevelFilter>,
    pub detach: bool,
    pub dry_run: bool,
}

pub fn folder_name(text: &str) -> Result<String, &'static str> {
    match matches!(text, "" | "." | "..") || text.contains(|c: char| c == '/' || c.is_control()) {
        true => Err("it must be able to name a folder, without / or control characters"),
        false => Ok(text.into()),
    }
}

/// `listen` is called just before anything is started, and gives the user's requests to stop.
pub fn start(
    flags: Start,
    program: &dyn Program,
    listen: impl FnOnce() -> Result<Interrupts, Failure>,
) -> Result<Status, Failure> {
    let document = catalog::load(&flags.experiment)?;
    let nodes = worker_list::nodes(&flags.nodes).map_err(|failure| failure.about("--nodes"))?;
    let count = flags.count.or((!nodes.is_empty()).then_some(nodes.len() as u32));
    let mut experiment = Experiment::parse(&document, count, program)?;
    flags.apply(&mut experiment)?;
    placement::place(&mut experiment, flags.mode, &nodes)?;
    let mut trial = flags.plan(experiment)?;
    if flags.dry_run {
        return dry_run(&trial);
    }
    if flags.mode == Mode::Slurm {
        // What Slurm's absence or a wrong node would show is found before anything is written.
        super::slurm::refuse_other_clusters()?;
        super::slurm::Queue::read(&trial)?;
        Role::all(&trial)
            .try_for_each(|role| submit::command(&trial, role, None, false).map(drop))?;
    }
    claim_folder(&mut trial, flags.trial.is_some())?;
    trial.create(&document)?;
    launcher::launch(&trial, flags.detach, listen()?)
}

impl Start {
    fn plan(&self, experiment: Experiment) -> Result<Trial, Failure> {
        let name = folder_name(catalog::name_of(&self.experiment))
            .map_err(|problem| Failure::bad_input(format!("the experiment's name: {problem}")))?;
        let user = process::user_name();
        let trial = self.trial.clone().unwrap_or_else(|| {
            let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            format!("{}-{}", crate::experiment::slug(&user), time.replace(['-', ':'], ""))
        });
        let folder = text(std::path::absolute(self.out.join(&name).join(trial)))?;
        let plan = Plan {
            id: store::random_id(),
            name,
            user,
            created_unix_ms: SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |age| age.as_millis() as u64),
            mode: self.mode,
            program: text(std::env::current_exe())?,
            working_folder: text(std::env::current_dir())?,
            keep_on_failure: self.keep_on_failure,
            skip: self.skip.clone(),
            has_secret: self.makes_a_secret(&experiment),
            binary: (self.mode == Mode::Ssh).then(Binary::own).transpose()?,
            experiment,
        };
        Ok(Trial { folder: folder.into(), plan })
    }

    /// A case has one secret or none, so every group must take it.
    fn makes_a_secret(&self, experiment: &Experiment) -> bool {
        let mut flags = experiment.cases.iter().flat_map(|case| &case.flags);
        let has_its_own = flags.any(|flag| flag.starts_with("--secret-file="));
        // Workers that are kept on loopback are there to be used by hand.
        if self.no_secret || has_its_own || (self.mode == Mode::Local && self.keep_on_failure) {
            return false;
        }
        let other = experiment.groups.iter().find(|group| !group.takes_a_secret());
        if let Some(Group { name, .. }) = other.filter(|_| self.mode != Mode::Local) {
            say(format!(
                "note: group {name:?} takes no secret, so anyone who can reach a worker can use it"
            ));
        }
        other.is_none()
    }

    fn apply(&self, experiment: &mut Experiment) -> Result<(), Failure> {
        let bad = |problem: &str| Err(Failure::bad_input(problem));
        let cases = experiment.cases.len();
        if let Some(case) = self.skip.iter().find(|&&case| case >= cases) {
            return bad(&format!("--skip: there is no case {case}; they are 0 to {}", cases - 1));
        }
        if (0..cases).all(|case| self.skip.contains(&case)) {
            return bad("--skip leaves no case to run");
        }
        if self.mode != Mode::Slurm && (self.partition.is_some() || self.image.is_some()) {
            return bad("--partition and --image need --mode slurm");
        }

        let controller = &mut experiment.controller;
        controller.partition = controller.partition.take().or(self.partition.clone());
        for group in &mut experiment.groups {
            group.image = self.image.clone().or(group.image.take());
            group.resources.partition = self.partition.clone().or(group.resources.partition.take());
            // Two would race for it, and the loser would publish the winner's address.
            if self.mode == Mode::Local && group.port.is_some() && group.count > 1 {
                return bad(&format!("group {:?} has one port for several workers", group.name));
            }
        }
        experiment.ignore_worker_errors |= self.ignore_worker_errors;
        // A sweep's counts would be wrong without one of its workers, and it has no --log-level.
        for case in experiment.cases.iter_mut().filter(|case| !case.is_sweep()) {
            if experiment.ignore_worker_errors {
                case.set("--ignore-worker-errors".into());
            }
            if let Some(level) = self.log_level {
                case.set(format!("--log-level={level}"));
            }
        }
        Ok(())
    }
}

fn text(path: io::Result<PathBuf>) -> Result<String, Failure> {
    let path =
        path.map_err(|error| Failure::bad_input(format!("cannot resolve a path: {error}")))?;
    path.into_os_string().into_string().map_err(|path| {
        Failure::bad_input(format!("a trial's paths must be UTF-8, unlike {path:?}"))
    })
}

/// Makes a folder that did not exist, so that nothing of an earlier trial is used or lost.
fn claim_folder(trial: &mut Trial, is_named: bool) -> Result<(), Failure> {
    let cannot = |folder: &PathBuf, error| {
        Failure::bad_input(format!("--out: cannot make {folder:?}: {error}"))
    };
    let name = trial.name();
    let parent = trial.folder.parent().map_or(Ok(()), fs::create_dir_all);
    parent.map_err(|error| cannot(&trial.folder, error))?;
    for attempt in 2.. {
        match fs::create_dir(&trial.folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && is_named => {
                let problem = format!("--trial: {:?} exists; choose another name", trial.folder);
                return Err(Failure::bad_input(problem));
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                trial.folder.set_file_name(format!("{name}-{attempt}"));
            }
            made => return made.map_err(|error| cannot(&trial.folder, error)),
        }
    }
    Ok(())
}

fn dry_run(trial: &Trial) -> Result<Status, Failure> {
    let plan = &trial.plan;
    print(format!("# the trial would be in {}", trial.folder.display()));
    if plan.mode == Mode::Slurm {
        print(format!("\n# job.sh\n{}\n# the controller, then each group", submit::SCRIPT));
        for role in Role::all(trial) {
            print(shell_line(&submit::command(trial, role, Some("CONTROLLER"), true)?));
        }
    }
    for group in &plan.experiment.groups {
        let nodes = Some(group.placed.join(",")).filter(|nodes| !nodes.is_empty());
        let nodes = nodes.map(|nodes| format!(", on {nodes}")).unwrap_or_default();
        print(format!("\n# group {}{nodes}: {} of", group.name, group.count));
        let variables = group.env.iter().map(|(name, value)| format!("{name}={value}"));
        let env = (!group.env.is_empty()).then(|| "env".into()).into_iter().chain(variables);
        print(shell_line(&env.chain(worker_command::template(plan, group)).collect::<Vec<_>>()));
    }
    for (number, case) in plan.experiment.cases.iter().enumerate() {
        if plan.skip.contains(&number) {
            print(format!("\n# case {number}, {}: skipped", case.name));
            continue;
        }
        let case = case.on_workers(&plan.experiment.groups, |_| true);
        print(format!("\n# case {number}, {}", case.name));
        let count = trial.controllers();
        let folders = (0..count).map(|share| trial.share_results(number, share));
        let folders = Vec::from_iter(folders.map(|folder| folder.display().to_string()));
        for (share, folder) in folders.iter().enumerate() {
            let (out, share) = (format!("--out={folder}"), format!("--share={share}/{count}"));
            let own = ["--workers=...", &out].into_iter().chain((count > 1).then_some(&*share));
            let words = ["stressctl"].into_iter().chain(case.words()).chain(own);
            print(shell_line(&Vec::from_iter(words)));
        }
        if count > 1 {
            let out = format!("--out={}", trial.case_results(number).display());
            print(shell_line(
                &[vec!["stressctl".into(), "merge".into()], folders, vec![out]].concat(),
            ));
        }
    }
    Ok(Status::Passed)
}
