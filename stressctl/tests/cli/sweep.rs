//! The three sweeps.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;

use crate::support::{PATIENCE, send, stressctl, worker};

fn rows(path: impl AsRef<Path>) -> Vec<Vec<String>> {
    std::fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| line.split(',').map(String::from).collect())
        .collect()
}

fn charts(folder: &Path) -> usize {
    let is_chart = |text: &String| text.starts_with("<svg") && text.contains("<polyline");
    std::fs::read_dir(folder)
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
        .filter(is_chart)
        .count()
}

#[test]
fn broadcast_has_a_row_for_each_count_and_phase() {
    let folder = tempfile::tempdir().unwrap();
    stressctl(folder.path(), "sweep broadcast --counts 1,3 --steps 5 --items 10 --out .").expect(0);
    let phases = rows(folder.path().join("broadcast.csv"));
    assert_eq!(phases[0].join(","), "workers,phase,mean_ms,std_ms,p50_ms,p95_ms,p99_ms,max_ms");
    let names: Vec<_> = phases[5..].iter().map(|row| row[..2].join(" ")).collect();
    assert_eq!(names, ["3 generate", "3 dispatch", "3 wait", "3 total"]);
    let [dispatch, wait, total] = [6, 7, 8].map(|row| phases[row][2].parse::<f64>().unwrap());
    assert!(dispatch > 0.0 && wait > 0.0 && (dispatch + wait - total).abs() < 1e-5);
    let throughput: f64 =
        rows(folder.path().join("broadcast-throughput.csv"))[2][1].parse().unwrap();
    assert!((throughput * total / 1e3 / 30.0 - 1.0).abs() < 0.01);
    assert_eq!(charts(folder.path()), 4);
    assert!(
        stressctl(folder.path(), "sweep broadcast --out .")
            .expect(2)
            .stderr
            .contains("--overwrite")
    );
}

#[test]
fn a_step_that_times_out_names_the_worker_and_keeps_the_earlier_points() {
    let (folder, sound, hung) =
        (tempfile::tempdir().unwrap(), worker(1, &[]), worker(1, &["hang:action=infer"]));
    let arguments = format!(
        "sweep broadcast --workers {},{} --steps 2 --timeout 3s --out .",
        sound.address(),
        hung.address()
    );
    let ran = stressctl(folder.path(), &arguments).expect(1);
    assert!(
        ran.stderr.contains(&format!("{} did not answer", hung.address()))
            && !ran.stderr.contains(&sound.address().to_string())
    );
    assert_eq!(rows(folder.path().join("broadcast.csv")).len(), 1 + 4);
}

#[test]
fn fanout_times_each_model_from_cold() {
    let folder = tempfile::tempdir().unwrap();
    stressctl(
        folder.path(),
        "sweep fanout --counts 1,20 --model zero --model resnet152_v2 --out .",
    )
    .expect(0);
    let points = rows(folder.path().join("fanout.csv"));
    assert_eq!(
        (points.len(), points[0].join(",").as_str()),
        (5, "workers,model,connect_ms,dispatch_ms,collect_ms")
    );
    let [connect, dispatch, collect] =
        [2, 3, 4].map(|column| points[4][column].parse::<f64>().unwrap());
    assert!(
        points[4][1] == "resnet152_v2" && connect >= 19.56 && dispatch + collect >= 8.21,
        "{:?}",
        points[4]
    );
    assert_eq!(charts(folder.path()), 1);
}

#[test]
fn cpu_measures_each_repeat_over_its_span() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "sweep cpu --actions 300 --fixed-workers 2 --counts 1,2 --fixed-actions 300 --span 200ms --repeat 2 --out .";
    assert!(
        stressctl(folder.path(), arguments)
            .expect(0)
            .stderr
            .contains("2 points, 2 times each, of 200ms: this will take about 1s")
    );
    let points = rows(folder.path().join("cpu.csv"));
    assert_eq!(points[0].join(","), "actions,workers,repeat,user_s,system_s,rss_bytes,wall_s");
    assert_eq!(
        points[1..].iter().map(|row| row[..3].join(" ")).collect::<Vec<_>>(),
        ["300 2 1", "300 2 2", "300 1 1", "300 1 2"]
    );
    for row in &points[1..] {
        let [user, system, rss, wall] =
            [3, 4, 5, 6].map(|column| row[column].parse::<f64>().unwrap());
        assert!(user + system > 0.0 && rss > 1e6 && wall >= 0.199, "{row:?}");
    }
    assert_eq!(charts(folder.path()), 2);
}

#[test]
fn more_workers_than_were_given_is_refused() {
    let ran =
        stressctl(&std::env::temp_dir(), "sweep fanout --workers 127.0.0.1:1 --counts 2").expect(2);
    assert!(ran.stderr.contains("--counts asks for 2 workers, and --workers lists 1"));
}

#[test]
fn a_worker_that_breaks_the_protocol_ends_the_sweep() {
    let worker = worker(1, &["duplicate:action=infer"]);
    let arguments = format!("sweep broadcast --workers {} --steps 2", worker.address());
    assert!(
        stressctl(&std::env::temp_dir(), &arguments).expect(1).stderr.contains("answered already")
    );
}

#[test]
fn an_interrupt_keeps_the_earlier_points() {
    let (folder, sound, hung) =
        (tempfile::tempdir().unwrap(), worker(1, &[]), worker(1, &["hang:action=infer"]));
    let workers = format!("{},{}", sound.address(), hung.address());
    let mut command = Command::new(env!("CARGO_BIN_EXE_stressctl"));
    command.args(["sweep", "fanout", "--counts", "1,2", "--workers", &workers, "--out", "."]);
    command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(progress.any(|line| line.starts_with("point 2 of 2")));
    send(child.id(), Signal::SIGINT);
    assert!(progress.any(|line| line.contains("interrupted")));
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(rows(folder.path().join("fanout.csv")).len(), 1 + 1);
}

#[test]
fn a_thousand_workers_raise_the_soft_limit_on_files_and_a_hard_one_is_explained() {
    let fanout_under = |limit: &str| {
        let script = format!(r#"ulimit {limit} && exec "$0" sweep fanout --counts 1000"#);
        let mut command = assert_cmd::Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_stressctl")]).timeout(PATIENCE).assert()
    };
    let passed = fanout_under("-Sn 128").code(0);
    assert!(String::from_utf8_lossy(&passed.get_output().stdout).contains("\n   1000 "));
    let refused = fanout_under("-n 128").code(3);
    let complaint = String::from_utf8_lossy(&refused.get_output().stderr);
    assert!(complaint.contains("the hard limit is 128: raise it with"), "{complaint}");
}
