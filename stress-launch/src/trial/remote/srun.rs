//! A job for each node of a check. `srun` holds it, so that it ends with the launcher.

use std::{collections::HashMap, env, process::Command, time::Duration};

use crate::{Failure, trial::slurm};

/// What `srun` takes from other variables, though users set these for all their jobs.
const SBATCH_DEFAULTS: [(&str, &str); 3] =
    [("SBATCH_ACCOUNT", "account"), ("SBATCH_QOS", "qos"), ("SBATCH_RESERVATION", "reservation")];
/// They would come between us and the node.
const REDIRECTIONS: [&str; 4] =
    ["SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SLURM_LABELIO"];
/// Waiting does not bring a node back from these.
const OUT_OF_SERVICE: [&str; 5] = ["down", "drain", "fail", "future", "inval"];

pub fn command(options: &[String], script: &str) -> Command {
    let mut command = Command::new("srun");
    command.args(options).args(["/bin/sh", "-c", script]);
    for name in REDIRECTIONS {
        command.env_remove(name);
    }
    command
}

/// What Slurm says of a node.
#[derive(Debug, Default, PartialEq)]
pub struct Node {
    /// Those that are up, with a `*` after the default one.
    partitions: Vec<String>,
    cpus: Option<u32>,
    pub gpus: Option<u32>,
    /// Why no job can start there.
    pub obstacle: Option<String>,
}

pub fn nodes() -> Result<HashMap<String, Node>, Failure> {
    let format = "--format=%N|%P|%a|%T|%c|%G|%E";
    slurm::call(&["sinfo", "--noheader", "--all", "--Node", format]).map(|listing| parse(&listing))
}

fn parse(listing: &str) -> HashMap<String, Node> {
    let mut nodes = HashMap::<_, Node>::new();
    for line in listing.lines() {
        let fields: Vec<_> = line.trim().splitn(7, '|').collect();
        let [name, partition, available, state, cpus, gres, reason] = fields[..] else { continue };
        let node = nodes.entry(name.into()).or_default();
        node.partitions.extend((available == "up").then(|| partition.into()));
        node.cpus = cpus.parse().ok();
        // Such as `gpu:a100:4(S:0,1),gpu:t4:1,shard:8`.
        let gpus = gres.split(',').filter(|entry| entry.starts_with("gpu:"));
        let count = |entry: &str| entry.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok();
        node.gpus = Some(gpus.filter_map(count).sum()).filter(|&gpus| gpus > 0);
        let is_out = OUT_OF_SERVICE.iter().any(|start| state.starts_with(start));
        node.obstacle = is_out.then(|| format!("Slurm has it as {state} ({reason})"));
    }
    nodes
}

/// What all the jobs of a check have in common.
pub struct Jobs<'a> {
    pub name: String,
    pub time: Duration,
    pub partition: Option<&'a str>,
    pub users_options: &'a [String],
}

impl Jobs<'_> {
    /// For all of one node, and all of its GPUs.
    pub fn options(&self, name: &str, node: &Node) -> Vec<String> {
        let whole =
            ["--nodes=1", "--ntasks=1", "--exclusive", "--mem=0", "--mpi=none", "--export=ALL"];
        let mut words = Vec::from(whole.map(String::from));
        // `--exclusive` gives the job every CPU, but its step only those that it asks for.
        words.extend(node.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
        words.push(format!("--time={}", self.time.as_secs().div_ceil(60)));
        words.extend(node.gpus.map(|gpus| format!("--gres=gpu:{gpus}")));
        let usual = node.partitions.iter().find_map(|partition| partition.strip_suffix('*'));
        let partition = self.partition.or(usual).map_or(node.partitions.join(","), String::from);
        words.extend((!partition.is_empty()).then(|| format!("--partition={partition}")));
        for (variable, option) in SBATCH_DEFAULTS {
            words.extend(env::var(variable).map(|value| format!("--{option}={value}")));
        }
        words.extend(self.users_options.iter().cloned());
        words.extend([format!("--job-name={}", self.name), format!("--nodelist={name}")]);
        words
    }

    /// By node, why its job has not begun.
    pub fn waiting(&self) -> HashMap<String, String> {
        let name = format!("--name={}", self.name);
        let words = ["squeue", "--noheader", "--all", "--states=PENDING", &name, "--format=%n|%r"];
        let listing = slurm::call(&words).unwrap_or_default();
        let jobs = listing.lines().filter_map(|line| line.trim().split_once('|'));
        jobs.map(|(node, reason)| (node.into(), format!("its job is PENDING ({reason})"))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_asks_for_every_gpu_in_a_partition_that_has_its_node() {
        let nodes = parse(
            "CLUSTER: x\na|p|up|mixed|64|gpu:a100:4(S:0,1),gpu:1,shard:8|none\na|q|up|mixed|64|gpu:a100:4(S:0,1),gpu:1,shard:8|none\n\
             b|p|up|idle~|8|(null)|none\nb|main*|up|idle~|8|(null)|none\nc|off|down|drained*|8|gpu:8|a|b",
        );
        let jobs = Jobs {
            name: "j".into(),
            time: Duration::from_secs(61),
            partition: None,
            users_options: &[],
        };
        let options = |name| jobs.options(name, &nodes[name]).join(" ");
        assert!(options("a").contains("task=64 --time=2 --gres=gpu:5 --partition=p,q "));
        assert!(
            options("b").contains("--time=2 --partition=main ") && nodes["b"].obstacle.is_none()
        );
        assert_eq!(nodes["c"].obstacle.as_deref(), Some("Slurm has it as drained* (a|b)"));
    }
}
