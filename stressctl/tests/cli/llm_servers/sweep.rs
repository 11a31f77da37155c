//! `sweep concurrency` and a search over a trace, from flags to files.

use std::{collections::HashMap, fs, path::Path};

use super::mock::{Like, Mock};
use crate::support::{read_json, stressctl};

fn column(folder: &Path, name: &str) -> Vec<String> {
    let mut table = csv::Reader::from_path(folder.join("concurrency.csv")).unwrap();
    let rows = table.deserialize::<HashMap<String, String>>();
    rows.map(|row| row.unwrap().remove(name).unwrap()).collect()
}

#[test]
fn each_point_is_a_run_that_can_be_repeated_and_two_sweeps_are_drawn_together() {
    let (mock, folder) = (Mock::start(Like::Gateway, &["slow"]), tempfile::tempdir().unwrap());
    let line = format!(
        "sweep concurrency --workers {} --counts 4,1 --output-tokens 3 --warmup 0s --duration 2s \
         --stall-threshold 100s --slo-ttft 10s --log-requests log --out a",
        mock.url
    );
    let (folder, out) = (folder.path(), folder.path().join("a"));
    assert!(stressctl(folder, &line).expect(0).stdout.contains("the best within the SLO"));
    assert_eq!(mock.state().most_open_streams, 4);
    assert_eq!([column(&out, "concurrency"), column(&out, "verdict")], [["1", "4"], ["pass"; 2]]);
    let point = read_json(out.join("concurrency-4/summary.json"));
    let rate: f64 = column(&out, "output_per_second")[1].parse().unwrap();
    assert!((rate - point["tokens"]["output_per_second"].as_f64().unwrap()).abs() < 1e-5);
    let log = fs::read_to_string(folder.join("log")).unwrap();
    assert!(log.starts_with(r#"{"concurrency":1,"#) && log.contains(r#"{"concurrency":4,"#));

    assert!(stressctl(folder, &line).expect(2).stderr.contains("--overwrite"));
    stressctl(folder, "--config a/concurrency-4/summary.json --out again").expect(0);
    assert_eq!(read_json(folder.join("again/summary.json"))["settings"]["max-infers"], 4);
    let report = fs::read_to_string(out.join("report.html")).unwrap();
    stressctl(folder, "report a").expect(0);
    assert!(report == fs::read_to_string(out.join("report.html")).unwrap());
    stressctl(folder, "compare a a").expect(0);
    assert!(fs::read_to_string(folder.join("compare.html")).unwrap().contains("B: by concurrency"));
    assert!(stressctl(folder, "compare a again").expect(2).stderr.contains("a sweep with a sweep"));
}

#[test]
fn a_sweep_takes_any_worker_and_fails_with_its_points() {
    let folder = tempfile::tempdir().unwrap();
    let line = "sweep concurrency --counts 1,2 --copies 2 --warmup 0s --duration 1s --require infer.count<1 --out a";
    assert!(
        stressctl(folder.path(), line)
            .expect(1)
            .stdout
            .contains("concurrency 2 failed: requirement")
    );
    let out = folder.path().join("a");
    assert_eq!(
        [column(&out, "output_per_second"), column(&out, "verdict")],
        [[""; 2], ["fail"; 2]]
    );
    assert!(fs::read_to_string(out.join("concurrency.svg")).unwrap().contains("mean latency"));
}

#[test]
fn a_search_over_a_trace_gives_its_speed() {
    let (mock, folder) = (Mock::start(Like::Gateway, &["m"]), tempfile::tempdir().unwrap());
    let line =
        format!("search --workers {} --trace t --slo-tpot 10ms --percentile 50 --out s", mock.url);
    fs::write(folder.path().join("t"), "timestamp,output_tokens\n0,1\n0.2,1\n").unwrap();
    let ran = stressctl(folder.path(), &format!("{line} --start-rate 10 --max-rate 10")).expect(0);
    assert!(ran.stdout.contains("10.0/s (--speed 2) keeps"), "{}", ran.stdout);
    assert_eq!(read_json(folder.path().join("s/search.json"))["speed"], 2.0);
    assert_eq!(mock.state().requests.last().unwrap()["max_tokens"], 1);
}
