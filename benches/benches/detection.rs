//! How often each planted fault is named on the right GPU, and how soon: the table in `docs/findings.md`.

use std::process::ExitCode;

use benches::{
    detection::{FAULTS, Needs, SICK_GPUS, STARTS, Score, healthy_run},
    is_wanted,
};

const HEALTHY_RUNS: u64 = 1000;

fn main() -> ExitCode {
    let mut wrong = Vec::new();
    if is_wanted("faults") {
        println!(
            "| fault | strengths | sick GPUs | named | as another kind | not tested | passed | sound GPUs blamed | median and longest wait |"
        );
        println!("{}|", "| --- ".repeat(9));
    }
    for row @ &(spec, strengths, _, needs) in FAULTS.iter().filter(|_| is_wanted("faults")) {
        let mut score = Score::default();
        let cases = strengths.iter().flat_map(|strength| STARTS.map(|start| (strength, start)));
        let cases =
            cases.flat_map(|(strength, start)| SICK_GPUS.map(|sick| (strength, start, sick)));
        cases.zip(0..).for_each(|((strength, start, sick), seed)| {
            score.plant(row, strength, start, sick, seed)
        });

        let Score { mut named_after, misnamed, not_tested, false_passes, false_alarms } = score;
        named_after.sort();
        let (named, passed, blamed) = (named_after.len(), false_passes.len(), false_alarms.len());
        let sick = named + passed + (misnamed + not_tested) as usize;
        let waits = named_after
            .last()
            .map_or("-".into(), |last| format!("{:?}, {last:?}", named_after[named / 2]));
        let (fault, strengths) = (spec.replace("{}", "…"), strengths.join(", "));
        let needs = match needs {
            Needs::Nothing => "",
            Needs::Verifying => " with `--verify`",
            Needs::FullCache => " with a full cache",
        };
        println!(
            "| `{fault}`{needs} | {strengths} | {sick} | {named} | {misnamed} | {not_tested} | {passed} | {blamed} | {waits} |"
        );
        wrong.extend(false_passes.into_iter().chain(false_alarms));
    }
    if is_wanted("healthy") {
        let before = wrong.len();
        for seed in 0..HEALTHY_RUNS {
            let first = healthy_run(seed).findings.into_iter().next();
            wrong
                .extend(first.map(|found| {
                    format!("healthy seed {seed}: {}: {}", found.kind, found.message)
                }));
        }
        println!("\n{} of {HEALTHY_RUNS} healthy runs had a finding", wrong.len() - before);
    }
    wrong.iter().for_each(|case| eprintln!("{case}"));
    if wrong.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
