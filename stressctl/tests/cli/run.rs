//! A stress run and what it stores.

use crate::support::{read_json, stressctl, worker};

#[test]
fn a_second_run_against_the_same_worker_passes_too() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(3, &[]));
    for out in ["first", "second"] {
        let ran = stressctl(
            folder.path(),
            &format!("--workers {} --warmup 0s --duration 1s --out {out}", worker.address()),
        )
        .expect(0);
        assert!(
            ran.stdout.contains("verdict: PASS") && ran.stderr.contains("3 GPUs ready on 1 worker")
        );
        let summary = read_json(folder.path().join(out).join("summary.json"));
        assert_eq!(summary["actions"]["sent"], summary["actions"]["succeeded"]);
        assert_eq!(summary["gpus"][2]["worker"], worker.address().to_string());
    }
}
