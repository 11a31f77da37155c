//! Help, logs, and a stdout that cannot be written.

use std::{fs::File, process::Command};

use crate::{
    support::{stressctl, stressctl_with_log},
    trial_support::{PROGRAM, assert_has},
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
const BRIEF_RUN: &str = "--warmup 0s --duration 200ms";

#[test]
fn help_has_examples_and_the_kinds_of_finding() {
    for line in ["--help", "run -h"] {
        let help = stressctl(FIXTURES.as_ref(), line).expect(0).stdout;
        assert_has(
            &help,
            &[
                "Examples:",
                "\n  missing-worker",
                "\n *controller-bound  The controller",
                "--config",
            ],
        );
    }
}

#[test]
fn output_that_is_lost_is_an_error() {
    for line in [
        &format!("{BRIEF_RUN} --format jsonl"),
        &format!("{BRIEF_RUN} --format clockwork"),
        "compare healthy healthy-again",
        "find smoke --show",
        "start smoke --dry-run",
        "status e --trial local",
        "sweep fanout --counts 1",
    ] {
        let mut command = Command::new(PROGRAM);
        let full = File::options().write(true).open("/dev/full").unwrap();
        let ran =
            command.current_dir(FIXTURES).args(line.split(' ')).stdout(full).output().unwrap();
        assert_has(&String::from_utf8_lossy(&ran.stderr), &["error: cannot write to stdout"]);
        assert_eq!(ran.status.code(), Some(1), "{line}");
    }
}

#[test]
fn rust_log_sets_the_level_unless_the_flag_does() {
    for (rust_log, flags, has_debug, is_bad) in [
        ("", "", false, false),
        ("debug", "", true, false),
        ("stress_controller=debug", "", true, false),
        ("stress_launch=debug", "", false, false),
        ("debug", "--log-level warn", false, false),
        ("a=b", "--log-level debug", true, false),
        ("stress_controller=loud", "", false, true),
        ("degub", "", false, true),
    ] {
        let ran = stressctl_with_log(FIXTURES.as_ref(), rust_log, &format!("{BRIEF_RUN} {flags}"));
        let stderr = ran.expect(0).stderr;
        let seen = (stderr.contains(" DEBUG "), stderr.contains("is ignored: expected off, error"));
        assert_eq!(seen, (has_debug, is_bad), "{rust_log} {flags}: {stderr}");
    }
}
