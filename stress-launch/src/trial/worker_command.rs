//! The command line and environment of one worker.

use std::path::Path;

use super::store::{Mode, Plan};
use crate::experiment::group::{Group, WorkerKind};

const CUDA_WORKER: &str = "worker-cuda";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Whether the command is told its port. Any other prints `listening on ADDRESS`, or has a fixed one.
pub fn is_given_a_port(group: &Group) -> bool {
    let mut words = group.command.iter().chain(&group.args);
    group.kind == WorkerKind::Command
        && words.any(|word| word.contains("{port}") || word.contains("{address}"))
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
        let names: Vec<_> = group.env.keys().map(String::as_str).collect();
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
            let beside = Path::new(&plan.program).with_file_name(CUDA_WORKER);
            let is_beside = image.is_none() && beside.exists();
            words.push(if is_beside { beside.display().to_string() } else { CUDA_WORKER.into() });
        }
        WorkerKind::Cuda | WorkerKind::Command => {}
    }
    words.extend((group.kind != WorkerKind::Command).then(|| "--listen={address}".into()));
    words.extend(group.args.iter().cloned());
    words
}

/// Slurm shares out the cards on a node. Locally, workers take them in order.
pub fn local_devices(plan: &Plan, group: usize, index: u32) -> Option<(&'static str, String)> {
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
    Some((VISIBLE_DEVICES, devices.join(",")))
}
