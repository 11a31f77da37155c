//! The `sbatch` commands of a trial.

use std::{collections::BTreeSet, path::Path, time::Duration};

use super::{ARRAY_SIZE, Role, array_size, call};
use crate::{
    Failure,
    experiment::resources::Resources,
    trial::store::{self, Trial},
    worker_list::node_name,
};

/// Everything else is an argument, so no name, path or value is ever read by a shell.
pub const SCRIPT: &str = "#!/bin/sh\nexec \"$@\"\n";
const SCRIPT_NAME: &str = "job.sh";
/// Slurm's limit is only a backstop: it leaves the controller time to drain and clean up.
const MARGIN: Duration = Duration::from_secs(180);

pub fn write_script(trial: &Trial) -> Result<(), Failure> {
    let path = trial.folder.join(SCRIPT_NAME);
    std::fs::write(&path, SCRIPT).map_err(|error| store::cannot("write", &path, error))
}

/// Returns the job's id.
pub fn submit(command: &[String]) -> Result<String, Failure> {
    // `ID` or `ID;CLUSTER`, after anything that a site's plugins print.
    let answer = call(command)?;
    Ok(answer.lines().last().and_then(|line| line.split(';').next()).unwrap_or_default().into())
}

/// `controller` is the id of that job, once it has one.
pub fn command(
    trial: &Trial,
    role: Role,
    controller: Option<&str>,
    is_dry_run: bool,
) -> Result<Vec<String>, Failure> {
    let (plan, folder) = (&trial.plan, trial.folder.display().to_string());
    // The first job to start may have to wait that long for the last.
    let minutes =
        (trial.start_timeout() + plan.experiment.time_limit() + MARGIN).as_secs().div_ceil(60);
    let mut words =
        Vec::from(["sbatch", "--parsable", "--nodes=1", "--ntasks=1"].map(String::from));
    words.push(format!("--time={minutes}"));

    let (log, arguments) = match role {
        Role::Controller => {
            words.extend(options(&plan.experiment.controller, None, is_dry_run)?);
            let log = log_pattern(&trial.folder.join("logs"), "controller.log", "controller.log");
            (log, vec!["trial-controller".into(), folder.clone()])
        }
        Role::Secondaries => {
            words.push(format!("--array=1-{}", trial.controllers() - 1));
            words.extend(options(&plan.experiment.controller, None, is_dry_run)?);
            let log =
                log_pattern(&trial.folder.join("logs"), "controller-%a.log", "controller.log");
            (log, vec!["trial-secondary".into(), folder.clone()])
        }
        Role::Workers { group: number, first } => {
            let group = &plan.experiment.groups[number];
            // In a queue of its own, the controller could come long after the workers' time began.
            let is_apart = group.resources.partition != plan.experiment.controller.partition;
            words.extend(
                controller.filter(|_| is_apart).map(|id| format!("--dependency=after:{id}")),
            );
            words.push(format!("--array=0-{}", (group.count - first).min(array_size(trial)) - 1));
            let kind = group.gpu_type.as_ref().map(|kind| format!("{kind}:")).unwrap_or_default();
            words.extend(group.real_gpus().map(|gpus| format!("--gres=gpu:{kind}{gpus}")));
            let node = plan.node_of(number, first).map(node_name);
            words.extend(options(&group.resources, node, is_dry_run)?);
            // Task 5 of the second array is worker 1005.
            let name = match first {
                _ if node.is_some() => format!("{first}.log"),
                0 => "%a.log".into(),
                _ => format!("{}%3a.log", first / ARRAY_SIZE),
            };
            let arguments =
                ["trial-worker".into(), folder.clone(), number.to_string(), first.to_string()];
            (log_pattern(&trial.group_logs(number), &name, "slurm.log"), arguments.into())
        }
    };
    // These come last, so that they win over any abbreviation among a user's options.
    words.extend([
        format!("--job-name={}", role.job_name(trial)),
        format!("--output={log}"),
        "--open-mode=append".into(),
        "--no-requeue".into(),
        format!("--chdir={folder}"),
        format!("{folder}/{SCRIPT_NAME}"),
        plan.program.clone(),
    ]);
    words.extend(arguments);
    Ok(words)
}

/// In `--output`, `%` starts a pattern, unless a backslash anywhere has turned all patterns off.
fn log_pattern(folder: &Path, pattern: &str, plain_name: &str) -> String {
    match folder.display().to_string() {
        folder if folder.contains('\\') => format!("{}/{plain_name}", folder.replace('\\', r"\\")),
        folder => format!("{}/{pattern}", folder.replace('%', "%%")),
    }
}

fn options(
    resources: &Resources,
    node: Option<&str>,
    is_dry_run: bool,
) -> Result<Vec<String>, Failure> {
    let mut words = Vec::new();
    words.extend(resources.partition.iter().map(|name| format!("--partition={name}")));
    words.extend(resources.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
    words.extend(resources.memory.iter().map(|size| format!("--mem={size}")));
    words.extend(resources.exclusive.then(|| "--exclusive".into()));
    if !resources.features.is_empty() {
        words.push(format!("--constraint={}", resources.features.join("&")));
    }
    let nodes = node.map_or(resources.nodes.join(","), String::from);
    let mut exclude = resources.exclude.clone();
    // Before 23.02, --nodelist asks for every node in it at once, so the others are excluded instead.
    match nodes.contains([',', '[', ' ']).then(|| all_nodes_but(&nodes)) {
        Some(Ok(others)) => exclude.extend(others),
        Some(Err(_)) if is_dry_run => exclude.push(format!("<every node but {nodes}>")),
        Some(Err(failure)) => return Err(failure),
        None => words.extend((!nodes.is_empty()).then(|| format!("--nodelist={nodes}"))),
    }
    if !exclude.is_empty() {
        words.push(format!("--exclude={}", exclude.join(",")));
    }
    words.extend(resources.sbatch.iter().cloned());
    Ok(words)
}

fn all_nodes_but(list: &str) -> Result<Vec<String>, Failure> {
    let all = call(&["sinfo", "--noheader", "--all", "--Node", "--format=%N"])?;
    let mut others: BTreeSet<_> = all.lines().map(str::trim).collect();
    // With SLURM_CLUSTERS set, a heading comes first.
    others.retain(|line| !line.contains(' '));
    let wanted = call(&["scontrol", "--", "show", "hostnames", list])?;
    for node in wanted.split_whitespace().collect::<BTreeSet<_>>() {
        if !others.remove(node) {
            return Err(Failure::bad_input(format!("nodes: Slurm knows no node {node:?}")));
        }
    }
    Ok(others.into_iter().map(Into::into).collect())
}
