//! The command line and environment of one worker.

use super::{
    order::{Order, Port},
    secret,
    store::{Mode, Plan, Trial},
};
use crate::experiment::group::{Group, WorkerKind};

pub const SECRET_ON_STDIN: &str = "--secret-file=-";
const CUDA_WORKER: &str = "worker-cuda";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

pub fn order(trial: &Trial, number: usize, index: u32) -> Order {
    let (plan, group) = (&trial.plan, &trial.plan.experiment.groups[number]);
    let devices = local_devices(plan, number, index).map(|list| (VISIBLE_DEVICES.into(), list));
    Order {
        mode: plan.mode,
        program: plan.program.clone(),
        words: template(plan, group),
        env: devices.into_iter().chain(group.env.clone()).collect(),
        folder: plan.working_folder.clone(),
        index,
        port: port(group),
        secret: trial.secret_file().map(secret::Source::File),
    }
}

fn port(group: &Group) -> Port {
    let mut words = group.command.iter().chain(&group.args);
    let is_given = group.kind == WorkerKind::Command
        && words.any(|word| word.contains("{port}") || word.contains("{address}"));
    group.port.map_or(if is_given { Port::Given } else { Port::Announced }, Port::Fixed)
}

/// With `{host}`, `{port}`, `{address}` and `{index}` still in it.
pub fn template(plan: &Plan, group: &Group) -> Vec<String> {
    let image = group.image.as_ref().filter(|_| plan.mode == Mode::Slurm);
    let mut words = Vec::new();
    if let Some(image) = image {
        words.extend(["srun".into(), "--unbuffered".into(), format!("--container-image={image}")]);
        let own_binary =
            (group.kind == WorkerKind::Simulated).then(|| format!("{0}:{0}", plan.program));
        let mounts: Vec<_> = group.mounts.iter().cloned().chain(own_binary).collect();
        words.extend(
            (!mounts.is_empty()).then(|| format!("--container-mounts={}", mounts.join(","))),
        );
        // Otherwise the image's own values win.
        let mut names: Vec<_> = group.env.keys().map(String::as_str).collect();
        names.extend(group.real_gpus().map(|_| VISIBLE_DEVICES));
        words.extend((!names.is_empty()).then(|| format!("--container-env={}", names.join(","))));
        words.extend(group.resources.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
    }
    words.extend(group.command.iter().cloned());
    match group.kind {
        WorkerKind::Simulated => {
            words.extend([plan.program.clone(), "worker-sim".into()]);
            words.extend(group.gpus.map(|gpus| format!("--gpus={gpus}")));
        }
        WorkerKind::Cuda if group.command.is_empty() => {
            words.extend(image.is_none().then(|| plan.program.clone()));
            words.push(CUDA_WORKER.into());
        }
        WorkerKind::Cuda | WorkerKind::Command => {}
    }
    words.extend((group.kind != WorkerKind::Command).then(|| "--listen={address}".into()));
    words.extend(group.args.iter().cloned());
    words.extend(plan.has_secret.then(|| SECRET_ON_STDIN.into()));
    words
}

/// Slurm shares out the cards on a node. Locally, workers take them in order.
fn local_devices(plan: &Plan, group: usize, index: u32) -> Option<String> {
    let groups = &plan.experiment.groups;
    let each = groups[group]
        .real_gpus()
        .filter(|_| plan.mode == Mode::Local && !groups[group].takes_all_gpus)?;
    let before = groups[..group].iter().map(|other| other.count * other.real_gpus().unwrap_or(0));
    let first = before.sum::<u32>() + index * each;
    let devices: Vec<_> = match std::env::var(VISIBLE_DEVICES) {
        Ok(all) => {
            all.split(',').skip(first as usize).take(each as usize).map(Into::into).collect()
        }
        Err(_) => (first..first + each).map(|device| device.to_string()).collect(),
    };
    Some(devices.join(","))
}
