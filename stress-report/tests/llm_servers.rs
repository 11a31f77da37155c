//! Stored runs, searches and sweeps of simulated LLM servers, in virtual time.

use std::{fs, time::Duration};

use serde_json::Value;
use stress_controller::{
    Controller, SimulatedServer,
    policies::{Arrival, OpenLoop, OpenLoopBuilder, Stress},
    report::Verdict,
};
use stress_report::{Comparison, Curve, RunWriter, Search, SearchSettings};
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

const TTFT: Duration = Duration::from_millis(500);

/// It has 8 slots and takes 1.9 s, so it serves at most 4.2 requests a second.
fn eight_slots() -> SimulatedServer {
    SimulatedServer { slots: Some(8), ..server(100, 36) }
}

/// With what `search.json` holds.
fn search(
    server: &SimulatedServer,
    seed: u64,
    change: impl FnOnce(&mut SearchSettings),
    traffic: impl Fn(f64) -> OpenLoopBuilder,
) -> (Search, Value) {
    let mut settings = SearchSettings::default();
    (settings.slo_ttft, settings.lone_request) = (Some(TTFT), Some(Duration::from_millis(1900)));
    change(&mut settings);
    let mut search = Search::new(Duration::ZERO, &settings).unwrap();
    while let Some(probe) = search.next_probe() {
        let builder = probe.attach(Controller::builder().model("a", 1).seed(seed));
        let simulation = builder.server_simulation(vec![server.clone()]).unwrap();
        probe.stop_with(simulation.stopper());
        let policy = traffic(probe.rate()).slo_ttft(TTFT).build().unwrap();
        search.record(probe, &simulation.run(policy).unwrap().0);
    }
    let folder = tempfile::tempdir().unwrap();
    search.save(folder.path(), &Value::Null).unwrap();
    (search, stress_report::json::read(&folder.path().join("search.json")).unwrap())
}

fn seconds(probes: &[Value]) -> f64 {
    probes.iter().map(|probe| probe["measured_ns"].as_f64().unwrap() / 1e9).sum()
}

#[test]
fn a_search_of_a_slow_server_climbs_briefly_from_one_request_and_no_seed_misleads_it() {
    for seed in 0..6 {
        let (search, stored) = search(&eight_slots(), seed, |_| {}, OpenLoop::at_rate);
        let probes = stored["probes"].as_array().unwrap();
        assert!(probes[0]["rate"] == 0.2632 && probes[0]["brief"] == true, "{stored}");
        assert!(seconds(&probes[..3]) < 200.0, "{stored}");
        // By Erlang's formula, 1% wait too long at about 1.8 a second.
        assert!((1.3..2.0).contains(&search.rate().unwrap()), "seed {seed}: {search}");
        assert_eq!(search.verdict(), Verdict::Pass);
    }
}

#[test]
fn one_burst_of_misses_is_outweighed() {
    let frozen = Duration::from_secs(5)..Duration::from_secs(8);
    let server = SimulatedServer { frozen, slots: None, ..eight_slots() };
    let only_two = |it: &mut SearchSettings| (it.start_rate, it.max_rate) = (Some(2.0), 2.0);
    let evenly = |rate| OpenLoop::at_rate(rate).arrivals("constant".parse().unwrap());
    let (search, stored) = search(&server, 1, only_two, evenly);
    assert!(stored["probes"][0]["requests"]["missed"].as_u64() >= Some(5), "{stored}");
    assert_eq!(search.rate(), Some(2.0), "{stored}");
}

#[test]
fn a_search_that_runs_out_of_time_gives_the_bounds_that_it_has() {
    for (limit, verdict, words) in [
        (60, Verdict::Incomplete, "/s had no miss in "),
        (900, Verdict::Pass, "and then the time limit came; "),
    ] {
        let limited = |it: &mut SearchSettings| it.time_limit = Some(Duration::from_secs(limit));
        let (search, stored) = search(&eight_slots(), 1, limited, OpenLoop::at_rate);
        assert!(seconds(stored["probes"].as_array().unwrap()) <= limit as f64 + 1.0);
        assert_eq!(
            (search.verdict(), stored["limit"].as_str()),
            (verdict, Some("time")),
            "{search}"
        );
        assert!(search.to_string().contains(words), "{search}");
    }
}

#[test]
fn a_trace_passes_only_at_a_speed_at_which_its_busy_end_does() {
    // 900 requests at half a second apart, and then 100 that are ten times as close.
    let at =
        |index: u32| f64::from(index.min(900)) / 2.0 + f64::from(index.saturating_sub(900)) / 20.0;
    let own_rate = 1000.0 / at(1000);
    let replay = |rate: f64| {
        let due = move |index: u32| f64::from(index / 1000) * at(1000) + at(index % 1000);
        OpenLoop::replaying(
            (0..).map(move |it| Arrival::after(Duration::from_secs_f64(due(it) * own_rate / rate))),
        )
    };
    let (_, stored) = search(&eight_slots(), 1, |it| it.trace = Some((1000, own_rate)), replay);
    // The server's 4.2 a second is 0.21 of the 20 at the end.
    assert!((0.19..0.23).contains(&stored["speed"].as_f64().unwrap()), "{stored}");
}

fn sweep(server: SimulatedServer, ttft: Duration) -> (Curve, TempDir) {
    let (mut curve, folder) = (Curve::new(Some(99.0), Value::Null), tempfile::tempdir().unwrap());
    while let Some(count) = curve.next_concurrency() {
        let writer = RunWriter::create(Curve::point_folder(folder.path(), count), &()).unwrap();
        let builder = Controller::builder().model("a", 1).warmup(Duration::from_secs(20));
        let builder = builder.duration(Duration::from_secs(38)).observer(writer);
        let policy = Stress::builder().max_infers(count).slo_ttft(ttft).build().unwrap();
        curve.record(
            count,
            &builder.server_simulation(vec![server.clone()]).unwrap().run(policy).unwrap().0,
        );
    }
    curve.conclude();
    curve.save(folder.path()).unwrap();
    (curve, folder)
}

fn stored_curve(folder: &TempDir) -> (Vec<u64>, Value) {
    let stored: Value = stress_report::json::read(&folder.path().join("concurrency.json")).unwrap();
    let points = stored["points"].as_array().unwrap().iter();
    (points.map(|it| it["concurrency"].as_u64().unwrap()).collect(), stored)
}

#[test]
fn a_sweep_goes_past_the_knee_and_finds_the_best_point_between_two_doublings() {
    let (curve, folder) = sweep(eight_slots(), TTFT);
    let (counts, stored) = stored_curve(&folder);
    assert_eq!((counts, curve.verdict()), (vec![1, 2, 4, 8, 16], Verdict::Pass));
    assert_eq!([&stored["knee"], &stored["best"]], [8, 8]);
    let knee = &stored["points"][3];
    let rates =
        ["output_per_second", "output_per_second_per_user"].map(|key| knee[key].as_f64().unwrap());
    assert_eq!(rates.map(f64::round), [(8.0 * 51.0 / 1.9f64).round(), 28.0]);

    let (_, folder) = sweep(SimulatedServer { slots: Some(12), ..eight_slots() }, TTFT);
    let (counts, stored) = stored_curve(&folder);
    assert_eq!((counts, &stored["best"]), (vec![1, 2, 4, 8, 12, 16, 32], &12.into()));

    let (curve, _) = sweep(eight_slots(), Duration::from_millis(50));
    assert!(curve.verdict() == Verdict::Fail && curve.to_string().contains("no point passed"));
}

#[test]
fn a_sweep_is_worse_only_at_the_points_where_its_runs_are() {
    let servers = [eight_slots(), SimulatedServer { slots: Some(4), ..eight_slots() }];
    let [(_, before), (_, after)] = servers.map(|server| sweep(server, TTFT));
    let comparison = Comparison::read(&before, &after, 0.05).unwrap();
    assert!(comparison.to_string().ends_with("WORSE than A: concurrency 8"), "{comparison}");
    assert!(comparison.page().unwrap().contains("A: by concurrency"));
    assert!(!Comparison::read(&after, &before, 0.05).unwrap().is_worse());
}
