//! What `--help` says after the flags.

use stress_controller::findings::{Kind, Severity};

const EXAMPLES: &str = "\
Examples:
  stressctl check                              # are this machine's GPUs healthy?
  stressctl --duration 5s                      # try it on an embedded simulated worker
  stressctl --workers gpu1,gpu2 --duration 1h --verify --expect-gpus 8 --out burn-in
  stressctl --workers @fleet.txt --fail-on slow-gpu --require 'infer.e2e.p99<15ms'
  stressctl --workers http://localhost:8000 --model resnet50 --cycles 10
  stressctl --config burn-in/summary.json --verify=false --out again
  stressctl compare burn-in again
  stressctl search --workers gpu1 --slo 15ms";

pub const CHECK: &str = "\
Examples:
  stressctl check                              # this machine's GPUs, in a minute
  stressctl check --level passive              # no GPU work, as for a Slurm prolog
  stressctl check --level long --duration 8h --workers gpu1,gpu2 --expect-gpus 8 --out burn-in
  stressctl check --level standard --mode ssh --nodes 'gpu[01-32]' --out intake
  stressctl check --retest intake --out again  # the nodes that did not pass, as before

A check also fails on link-degraded, below-spec, throttled, overheating and slow-gpu, unless allowed.
Exit status: 0 passed, 1 ran and failed, 2 bad flags or files, 3 could not start or found no GPU";

pub fn closing_text() -> String {
    format!(
        "{EXAMPLES}\n\nKinds of finding, for --fail-on and --allow (* is a warning by default):\n{}\n\
         Exit status: 0 passed, 1 ran and failed, 2 bad flags or files, 3 could not start",
        finding_kinds()
    )
}

/// A line for each.
fn finding_kinds() -> String {
    let line = |kind: Kind| {
        let mark = if kind.default_severity() == Severity::Warning { '*' } else { ' ' };
        format!(" {mark}{kind:17} {}\n", kind.meaning())
    };
    Kind::built_in().map(line).collect()
}
