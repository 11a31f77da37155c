//! Stored runs and searches of simulated LLM servers, in virtual time.

use std::{fs, time::Duration};

use stress_controller::{Controller, SimulatedServer, policies::Stress};
use stress_report::{Comparison, RunWriter};
use tempfile::TempDir;

/// Its answers have 51 tokens.
fn server(first_ms: u64, token_ms: u64) -> SimulatedServer {
    SimulatedServer {
        can_load: false,
        jitter: 0.0,
        tokens: Some((51, 51)),
        infer_time: Duration::from_millis(token_ms),
        prompt_token_time: Duration::from_millis(first_ms - token_ms) / 100,
        ..Default::default()
    }
}

fn stored(server: SimulatedServer) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let builder = Controller::builder().model("a", 1).duration(Duration::from_secs(20));
    let builder = builder.observer(RunWriter::create(&folder, &()).unwrap());
    builder.server_simulation(vec![server]).unwrap().run(Stress::default()).unwrap();
    folder
}

#[test]
fn a_later_first_token_is_worse_even_if_the_whole_answer_takes_as_long() {
    let [before, after] = [server(50, 20), server(300, 15)].map(stored);
    let comparison = Comparison::read(&before, &after, 0.05).unwrap().to_string();
    assert!(comparison.ends_with("B is WORSE than A: TTFT mean, TTFT p99"), "{comparison}");
    assert!(!Comparison::read(&before, &before, 0.05).unwrap().is_worse());
}

#[test]
fn the_table_of_servers_and_the_report_have_token_figures() {
    let folder = stored(server(50, 20));
    let mut table = csv::Reader::from_path(folder.path().join("gpus.csv")).unwrap();
    let row: std::collections::HashMap<String, String> =
        table.deserialize().next().unwrap().unwrap();
    assert_eq!([&row["ttft_p99_ns"], &row["tpot_mean_ns"]], ["50000000", "20000000"]);
    let report = fs::read_to_string(folder.path().join("report.html")).unwrap();
    assert!(report.find("TTFT p50").unwrap() < report.find(">Infers<").unwrap());
    assert!(report.contains("<h2>Servers</h2>") && !report.contains("VBIOS"));
}
