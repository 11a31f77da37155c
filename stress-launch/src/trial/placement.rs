//! Puts a trial's workers on named nodes, and says which of an experiment's keys a mode ignores.

use std::collections::HashSet;

use super::store::Mode;
use crate::{
    Failure,
    experiment::{Experiment, group::Group},
    messages::say,
    worker_list,
};

/// `nodes` are those of `--nodes`, which the experiment's only group takes.
pub fn place(experiment: &mut Experiment, mode: Mode, nodes: &[String]) -> Result<(), Failure> {
    if mode == Mode::Local && !nodes.is_empty() {
        return Err(Failure::bad_input("--nodes needs --mode ssh or --mode slurm"));
    }
    let mut with_cards = HashSet::new();
    for group in &mut experiment.groups {
        let subject = format!("group {:?}", group.name);
        let nodes = match mode {
            Mode::Ssh if nodes.is_empty() => own_nodes(group).map_err(|e| e.about(&subject))?,
            _ => nodes.to_vec(),
        };
        if let Some(unused) = nodes.get(group.count as usize..).filter(|rest| !rest.is_empty()) {
            let (count, unused) = (group.count, unused.join(", "));
            say(format!("note: {subject} has {count} worker(s), so none runs on {unused}"));
        }
        group.placed = nodes.iter().cycle().take(group.count as usize).cloned().collect();
        // Over ssh nothing shares out a node's cards or ports.
        let needs_own_node = group.real_gpus().is_some() || group.port.is_some();
        if mode == Mode::Ssh
            && needs_own_node
            && let Some(node) = group.placed.iter().find(|&node| !with_cards.insert(node.clone()))
        {
            let problem = format!("{subject}: two workers would share the GPUs or port of {node}");
            return Err(Failure::bad_input(problem));
        }
        note_ignored_keys(group, mode, &subject);
    }
    let controller = experiment.controller.keys_in_use();
    if mode != Mode::Slurm && !controller.is_empty() {
        say(format!("note: the controller runs here, without its {}", controller.join(", ")));
    }
    Ok(())
}

fn own_nodes(group: &Group) -> Result<Vec<String>, Failure> {
    let excluded = worker_list::nodes(&group.resources.exclude)?;
    let mut nodes = worker_list::nodes(&group.resources.nodes)?;
    nodes.retain(|node| !excluded.contains(node));
    match nodes.is_empty() {
        true => Err(Failure::bad_input("--mode ssh needs --nodes, or nodes in the file")),
        false => Ok(nodes),
    }
}

fn note_ignored_keys(group: &Group, mode: Mode, subject: &str) {
    let mut keys = group.resources.keys_in_use();
    keys.extend(group.gpu_type.as_ref().map(|_| "gpu-type"));
    keys.extend(group.image.as_ref().map(|_| "image"));
    keys.retain(|key| mode == Mode::Local || !["nodes", "exclude"].contains(key));
    if mode != Mode::Slurm && !keys.is_empty() {
        let place = if mode == Mode::Local { "here" } else { "over ssh" };
        say(format!("note: {subject} runs {place} without its {}", keys.join(", ")));
    }
}
