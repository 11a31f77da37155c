//! The test of the network from the command line. Its verdicts are tested in virtual time.

use std::fs;

use crate::{
    support::*,
    trial_support::{blamed, statuses},
};

#[test]
fn a_bad_port_is_in_every_output_and_a_retest_borrows_partners() {
    let folder = tempfile::tempdir().unwrap();
    let (sick, sound) = (worker(1, &["slow-port"]), [(); 4].map(|()| worker(1, &[])));
    let all = Vec::from_iter(sound.iter().chain([&sick]).map(|it| it.address().to_string()));
    let line = format!("check --tests network --out o --workers {}", all.join(","));
    let stdout = stressctl(folder.path(), &line).expect(1).stdout;
    assert!(stdout.contains("all-reduce at 10.0 GB/s with each of"), "{stdout}");

    let read = |name| fs::read_to_string(folder.path().join("o").join(name)).unwrap();
    let summary = read_json(folder.path().join("o/summary.json"));
    assert_eq!(
        (&summary["findings"][0]["port"], summary["findings"].get(1)),
        (&"mlx5_0".into(), None)
    );
    assert!(read("bad-gpus.txt").contains(&format!("{} port mlx5_0 (the node)", all[4])));
    for name in ["gpus.csv", "junit.xml", "report.html"] {
        assert!(read(name).contains("its port mlx5_0 runs at 100 Gb/s of 400"), "{name}");
    }
    assert!(
        read("report.html").contains("Pairs of nodes") && !folder.path().join("o/cards").exists()
    );

    let stdout = stressctl(folder.path(), "check --retest o --out again").expect(1).stdout;
    assert!(
        stdout.contains("with each of 3 partners") && stdout.contains("of 1 worker of 5"),
        "{stdout}"
    );
}

#[test]
fn what_cannot_work_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (line, says) in [
        ("--model burn/network", "check --tests network"),
        ("check --nccl absent", "there is no \"absent\""),
        ("check --nccl none --workers 127.0.0.1:1", "give it to the workers"),
    ] {
        let stderr = stressctl(folder.path(), line).expect(2).stderr;
        assert!(stderr.contains(says), "{stderr}");
    }
}

#[test]
#[ignore = "needs scripts/cluster/fabric.sh"]
fn over_ssh_a_cut_link_and_a_slow_one_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let line = "check --mode ssh --nodes gpu[1-3],inner --tests network --nccl /mnt/nccl --timeout 2s --out o";
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    // Without this setting, each node would offer the others its loopback address.
    command.current_dir(&folder).args(line.split(' ')).env("NCCL_SOCKET_IFNAME", "ib0");
    let ran = command.timeout(3 * PATIENCE).assert().code(1);
    let stdout = String::from_utf8_lossy(&ran.get_output().stdout);
    println!("{stdout}");

    let summary = read_json(folder.path().join("o/summary.json"));
    assert_eq!(blamed(&summary), "link-degraded gpu3, below-spec gpu2");
    let expected = [("gpu1", "pass"), ("gpu2", "fail"), ("gpu3", "fail"), ("inner", "pass")];
    assert_eq!(
        statuses(&summary),
        expected.map(|(node, it)| format!("{node} {it}, {node} {it}")).join(", ")
    );
    assert_eq!(summary["gpus"][0]["rates"]["network"]["transport"], "Socket");
}
