//! A fleet that is run whole, against the same fleet run in shares and merged, in virtual time.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use serde_json::{Value, json};
use stress_controller::{
    Builder, Controller, Observer, SimulatedServer, Stopper,
    findings::{Finding, Kind, Severity, Verify},
    policies::{HealthCheck, Level, OpenLoop, Stress},
    report::{GpuStatus, Interval, Summary, Verdict},
};
use stress_report::{Error, RunWriter, StoredRun, merge};
use tempfile::TempDir;
use worker_sim::Simulator;

const SECOND: Duration = Duration::from_secs(1);

fn worker(gpus: u32, faults: &[&str]) -> Simulator {
    let faults = faults.iter().map(|fault| fault.parse().unwrap());
    faults.fold(Simulator::builder().gpus(gpus), worker_sim::Builder::fault).build().unwrap()
}

fn usual() -> Builder {
    Controller::builder().model("resnet50_v2", 6).warmup(SECOND / 2).duration(3 * SECOND)
}

/// With the budget of so many shares.
fn verifying(shares: u64) -> Builder {
    let mut verify = Verify::default();
    verify.bytes_per_second = shares * 30_000_000;
    usual().verify(verify)
}

fn stress(builder: Builder, workers: &[Simulator]) -> Summary {
    builder.simulation(workers.to_vec()).unwrap().run(Stress::default()).unwrap().0
}

fn edit(path: impl AsRef<Path>, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// Stored runs, whose workers are numbered on from one to the next. In settings, `all-N` is the
/// whole fleet's worker N.
struct Shares {
    root: TempDir,
    folders: Vec<PathBuf>,
    workers: usize,
}

impl Shares {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), folders: Vec::new(), workers: 0 }
    }

    fn of(builder: impl Fn() -> Builder, shares: &[&[Simulator]]) -> Self {
        let mut all = Self::new();
        for workers in shares {
            all.add(json!({}), builder(), workers.len(), |builder| stress(builder, workers));
        }
        all
    }

    fn add(
        &mut self,
        settings: Value,
        builder: Builder,
        workers: usize,
        run: impl FnOnce(Builder) -> Summary,
    ) -> Summary {
        let folder = self.root.path().join(self.folders.len().to_string());
        let summary = run(builder.observer(RunWriter::create(&folder, &settings).unwrap()));
        for file in ["summary.json", "merge.json", "intervals.jsonl"].map(|it| folder.join(it)) {
            let rename = |text: String, own: usize| {
                text.replace(&format!("\"sim-{own}\""), &format!("\"sim-{}\"", self.workers + own))
            };
            let text = (0..workers).rev().fold(fs::read_to_string(&file).unwrap(), rename);
            fs::write(file, text.replace("\"all-", "\"sim-")).unwrap();
        }
        self.workers += workers;
        self.folders.push(folder);
        summary
    }

    fn merge(&self) -> Result<Summary, Error> {
        let out = self.root.path().join("merged");
        let summary = merge(&self.folders, &out, true)?.summary().unwrap().clone();
        assert_eq!(StoredRun::read(out)?.summary(), Some(&summary));
        Ok(summary)
    }

    #[track_caller]
    fn assert_refused(&self, expected: &str) {
        let error = self.merge().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert!(!self.root.path().join("merged").exists());
    }
}

/// Each finding's kind and worker.
fn blamed(summary: &Summary) -> Vec<String> {
    let name = |it: &Finding| format!("{} {}", it.kind, it.worker.as_deref().unwrap_or("-"));
    let mut all = Vec::from_iter(summary.findings.iter().map(name));
    all.sort();
    all.dedup();
    all
}

#[track_caller]
fn assert_judged_alike(merged: &Summary, whole: &Summary) {
    let judgement = |summary: &Summary| {
        let findings = summary.findings.iter();
        let findings =
            findings.map(|it| (it.worker.clone(), it.gpu, it.kind, it.severity, it.action));
        let mut findings = Vec::from_iter(findings);
        findings.sort();
        let gpus =
            summary.gpus.iter().map(|it| json!([it.worker, it.gpu, it.status, it.not_tested]));
        let Summary { verdict, checks, coverage, .. } = summary;
        json!([verdict, findings, checks, coverage, Vec::from_iter(gpus)])
    };
    assert_eq!(judgement(merged), judgement(whole), "{merged}\n\n{whole}");
}

/// Whole numbers must be equal, and others all but equal.
#[track_caller]
fn assert_close(path: &str, merged: &Value, whole: &Value) {
    match (merged, whole) {
        (Value::Object(own), Value::Object(other)) if own.len() == other.len() => {
            own.iter().for_each(|(key, it)| assert_close(&format!("{path}.{key}"), it, &other[key]))
        }
        (Value::Array(own), Value::Array(other)) if own.len() == other.len() => {
            own.iter().zip(other).for_each(|(own, other)| assert_close(path, own, other))
        }
        (Value::Number(own), Value::Number(other)) if own.is_f64() => {
            let [own, other] = [own, other].map(|it| it.as_f64().unwrap());
            // It is cut off at 1 in each run, which can lose one action's time.
            let slack = if path.ends_with("efficiency") { 3e-3 } else { 1e-9 };
            assert!((own - other).abs() <= slack * other, "{path}: {own} against {other}");
        }
        _ => assert_eq!(merged, whole, "{path}"),
    }
}

#[track_caller]
fn assert_figures_alike(merged: &Summary, whole: &Summary) {
    let [mut merged, mut whole] = [merged, whole].map(|it| serde_json::to_value(it).unwrap());
    for key in ["notes", "findings"] {
        (merged[key], whole[key]) = (Value::Null, Value::Null);
    }
    assert_close("", &merged, &whole);
}

#[derive(Clone, Default)]
struct Tape(Arc<parking_lot::Mutex<Vec<Interval>>>);

impl Observer for Tape {
    fn interval(&mut self, interval: &Interval) {
        self.0.lock().push(interval.clone());
    }
}

#[test]
fn every_figure_is_that_of_the_whole_fleet() {
    let builder = || usual().model("resnet18_v2", 6);
    let fleet = [
        worker(2, &["jitter:by=3%"]),
        worker(2, &["slow:by=50%,rate=2%", "errors:count=3"]),
        worker(1, &["slow:by=60%", "jitter:by=20%"]),
    ];
    let tape = Tape::default();
    let whole = stress(builder().observer(tape.clone()), &fleet);
    let shares = Shares::of(builder, &[&fleet[..2], &fleet[2..]]);
    let merged = shares.merge().unwrap();
    assert_figures_alike(&merged, &whole);
    assert_judged_alike(&merged, &whole);
    let p90 = |summary: &Summary| summary.infer.exec_ns.as_ref().unwrap().p90.unwrap();
    let own = shares.folders.iter().map(|it| p90(StoredRun::read(it).unwrap().summary().unwrap()));
    assert!(own.into_iter().all(|own| own != p90(&merged)));

    let mut expected = tape.0.lock().clone().into_iter();
    StoredRun::read_with(shares.root.path().join("merged"), |merged| {
        let whole = expected.next().unwrap();
        let figures = |it: &Interval| {
            let (infer, e2e) = (&it.infer, it.infer.e2e_ns.as_ref().unwrap());
            json!([it.end_ns, infer.count, infer.per_second, e2e.mean, e2e.max, it.gpus])
        };
        assert_close("interval", &figures(merged), &figures(&whole));
        assert_eq!(merged.infer.e2e_ns.as_ref().unwrap().p99, None);
    })
    .unwrap();
    assert!(expected.next().is_none());
}

#[test]
fn a_share_that_is_sick_throughout_is_held_to_the_others() {
    for (gpus, faults, kind) in [
        (2, &["slow-profile:by=30%"][..], Kind::SlowGpu),
        (2, &["delay:rate=1,action=infer,time=6ms"], Kind::SlowGpu),
        (2, &["throttle:by=30%,from=0s", "no-facts"], Kind::Throttled),
        (2, &["other-driver"], Kind::ConfigMismatch),
        (1, &[], Kind::MissingGpu),
    ] {
        let fleet = [worker(2, &[]), worker(2, &[]), worker(gpus, faults)];
        let shares = Shares::of(usual, &[&fleet[..2], &fleet[2..]]);
        let alone = StoredRun::read(&shares.folders[1]).unwrap();
        assert!(alone.summary().unwrap().findings.iter().all(|it| it.kind != kind), "{faults:?}");
        let merged = shares.merge().unwrap();
        assert_eq!(blamed(&merged), [format!("{kind} sim-2")], "{faults:?}\n{merged}");
        assert_judged_alike(&merged, &stress(usual(), &fleet));
    }
}

#[test]
fn what_a_share_found_by_itself_stands() {
    for fault in [
        "slow:from=1s,for=2200ms,by=11%",
        "drift:time=3s",
        "throttle:from=1s",
        "hang:from=1s,gpu=0",
        "lost:from=1s,gpu=1",
        "nan-output:gpu=1",
        "wrong-output:rate=20%,gpu=0",
        "power-limit",
        "busy",
    ] {
        let fleet = [worker(2, &[]), worker(2, &[fault])];
        let merged = Shares::of(|| verifying(1), &[&fleet[..1], &fleet[1..]]).merge().unwrap();
        assert!(fault == "busy" || !merged.findings.is_empty(), "{fault}");
        assert_judged_alike(&merged, &stress(verifying(2), &fleet));
    }
}

#[test]
fn a_card_with_no_peer_in_its_share_is_tested() {
    let builder = || usual().severity(Kind::MissingGpu, Severity::Failure);
    let fleet = [worker(1, &[]), worker(1, &[])];
    let shares = Shares::of(builder, &[&fleet[..1], &fleet[1..]]);
    let alone = StoredRun::read(&shares.folders[0]).unwrap().summary().unwrap().clone();
    let says_alone = |it: &Summary| it.notes.iter().any(|note| note.contains("no like GPU"));
    assert!(alone.verdict == Verdict::Fail && says_alone(&alone));
    let merged = shares.merge().unwrap();
    assert!(merged.verdict == Verdict::Pass && !says_alone(&merged), "{merged}");
    assert_judged_alike(&merged, &stress(builder(), &fleet));
}

#[test]
fn a_share_that_agrees_on_wrong_outputs_is_outvoted() {
    let fleet = [worker(2, &[]), worker(2, &[]), worker(2, &[])];
    let shares = Shares::of(|| verifying(1), &[&fleet[..2], &fleet[2..]]);
    assert_eq!(shares.merge().unwrap().verdict, Verdict::Pass);
    // No planted fault gives the same wrong answer on two GPUs.
    edit(shares.folders[1].join("merge.json"), |json| {
        for gpu in json["votes"][0]["gpus"].as_array_mut().unwrap() {
            for given in gpu["answers"].as_array_mut().unwrap() {
                given[1][0][0] = (given[1][0][0].as_u64().unwrap() ^ 1).into();
            }
        }
    });
    let merged = shares.merge().unwrap();
    assert_eq!(blamed(&merged), ["corrupt-output sim-2"]);
    let failed = merged.gpus.iter().filter(|gpu| gpu.status == GpuStatus::Fail);
    assert_eq!((merged.verdict, failed.count()), (Verdict::Fail, 2));
}

#[test]
fn burn_in_rates_are_held_to_the_whole_fleets() {
    let check = HealthCheck::new(Level::Quick).lasting(10 * SECOND).unwrap();
    let run = |builder: Builder, workers: &[Simulator]| {
        let simulation = builder.health_check(&check).simulation(workers.to_vec());
        simulation.unwrap().run(check.clone()).unwrap().0
    };
    for (fault, kind) in [("by=18%", Kind::SlowGpu), ("by=200%", Kind::BelowSpec)] {
        let fleet = [worker(2, &[]), worker(2, &[&format!("slow-test:test=fp32,{fault}")])];
        let mut shares = Shares::new();
        for workers in fleet.chunks(1) {
            let alone = shares.add(json!({}), verifying(1), 1, |builder| run(builder, workers));
            assert!(alone.findings.iter().all(|it| it.kind != Kind::SlowGpu));
        }
        let merged = shares.merge().unwrap();
        assert!(blamed(&merged).contains(&format!("{kind} sim-1")), "{merged}");
        let whole = run(verifying(2), &fleet);
        assert_judged_alike(&merged, &whole);
        assert_eq!(merged.gpus[3].rates, whole.gpus[3].rates);
        assert_eq!(merged.gpus[3].peak_power_w, whole.gpus[3].peak_power_w);
    }
}

#[test]
fn servers_have_their_tokens_merged_and_are_held_to_each_other() {
    let server = |millis| SimulatedServer {
        can_load: false,
        jitter: 0.0,
        tokens: Some((30, 30)),
        infer_time: Duration::from_millis(millis),
        ..Default::default()
    };
    let builder = || Controller::builder().model("a", 1).duration(12 * SECOND);
    let run = |builder: Builder, servers: &[SimulatedServer]| {
        builder.server_simulation(servers.into()).unwrap().run(Stress::default()).unwrap().0
    };
    let (fleet, mut shares) = ([server(10), server(17)], Shares::new());
    for servers in fleet.chunks(1) {
        assert_eq!(shares.add(json!({}), builder(), 1, |it| run(it, servers)).findings, []);
    }
    let (merged, whole) = (shares.merge().unwrap(), run(builder(), &fleet));
    assert_eq!(blamed(&merged), ["slow-gpu sim-1"]);
    assert_judged_alike(&merged, &whole);
    assert_figures_alike(&merged, &whole);
}

#[test]
fn requests_add_up_and_requirements_are_judged_on_the_sum() {
    let requiring = |text: &str| usual().require(text.parse().unwrap());
    for (requirement, own, of_both) in [
        ("requests.offered_per_second>250", Verdict::Fail, Verdict::Pass),
        ("requests.offered<700", Verdict::Pass, Verdict::Fail),
    ] {
        let (mut shares, mut latencies) = (Shares::new(), Vec::new());
        for rate in [100.0, 200.0] {
            let policy = OpenLoop::at_rate(rate).arrivals("constant".parse().unwrap());
            let alone = shares.add(json!({"rate": rate}), requiring(requirement), 1, |builder| {
                let simulation = builder.simulation([worker(1, &[])]).unwrap();
                simulation.run(policy.preload(true).build().unwrap()).unwrap().0
            });
            assert_eq!(alone.verdict, own, "{alone}");
            latencies.push(alone.requests.unwrap().latency_ns.unwrap().p99);
        }
        let merged = shares.merge().unwrap();
        assert_eq!(merged.verdict, of_both, "{merged}");
        let requests = merged.requests.unwrap();
        assert!((899..=902).contains(&requests.offered), "{requests:?}");
        assert_eq!(requests.latency_ns.unwrap().p99, latencies[1]);
        let stored = StoredRun::read(shares.root.path().join("merged")).unwrap();
        assert_eq!(stored.settings::<Value>().unwrap(), json!({"rate": 300.0}));
    }
}

struct StopAtOnce(Arc<OnceLock<Stopper>>);

impl Observer for StopAtOnce {
    fn interval(&mut self, _: &Interval) {
        self.0.get().unwrap().stop();
    }
}

#[test]
fn a_share_that_is_missing_killed_or_cut_short_never_passes() {
    let lenient = || usual().severity(Kind::Incomplete, Severity::Warning);
    let settings = |index| json!({"workers": ["all-0", "all-1"], "share": format!("{index}/2")});
    let workers = [worker(1, &[])];
    let mut shares = Shares::new();
    shares.add(settings(0), lenient(), 1, |builder| stress(builder, &workers));
    let fails = |shares: &Shares, says: &str, expected: &[&str]| {
        let merged = shares.merge().unwrap();
        assert_eq!(merged.verdict, Verdict::Fail);
        assert_eq!(blamed(&merged), expected);
        assert!(merged.findings[0].message.contains(says), "{merged}");
    };
    fails(&shares, "1 of the 2 shares stored no run", &["incomplete -", "incomplete sim-1"]);

    let stopper = Arc::<OnceLock<_>>::default();
    let stopped =
        shares.add(settings(1), lenient().observer(StopAtOnce(stopper.clone())), 1, |it| {
            let simulation = it.simulation(workers.clone()).unwrap();
            stopper.get_or_init(|| simulation.stopper());
            simulation.run(Stress::default()).unwrap().0
        });
    assert_eq!(stopped.verdict, Verdict::Pass);
    fails(&shares, "it was told to stop", &["incomplete -"]);

    fs::remove_file(shares.folders[1].join("merge.json")).unwrap();
    edit(shares.folders[1].join("summary.json"), |json| json["verdict"] = "incomplete".into());
    fails(&shares, "was killed", &["incomplete -", "incomplete sim-1"]);
    fs::remove_file(shares.folders[1].join("summary.json")).unwrap();
    fails(&shares, "was killed", &["incomplete -", "incomplete sim-1"]);
}

#[test]
fn rates_are_added_up_only_if_the_runs_overlapped() {
    let builder = || usual().require("infer.per_second>500".parse().unwrap());
    let workers = [worker(1, &[])];
    let shares = Shares::of(builder, &[&workers, &workers]);
    for (later_by_ms, caveat, has_rates) in [
        (100, None, true),
        (900, Some("all measured at once for 2.00 s of 3.00 s"), true),
        (5000, Some("never all measured at once"), false),
    ] {
        edit(shares.folders[1].join("merge.json"), |json| {
            let from = &mut json["measured_from_unix_ns"];
            *from = (from.as_u64().unwrap() + later_by_ms * 1_000_000).into();
        });
        let merged = shares.merge().unwrap();
        let note = merged.notes.iter().find(|note| note.contains("their own clocks"));
        assert_eq!(note.is_some(), caveat.is_some(), "{merged}");
        assert!(note.zip(caveat).is_none_or(|(note, caveat)| note.contains(caveat)), "{merged}");
        assert_eq!(merged.infer.per_second.is_some(), has_rates);
        assert_eq!(merged.verdict == Verdict::Pass, has_rates);
        assert!(merged.infer.e2e_ns.unwrap().p99.is_some());
    }
}

#[test]
fn runs_that_are_not_one_fleets_are_refused() {
    let (workers, brief) = ([worker(1, &[])], || usual().duration(SECOND / 5));
    let with_second = |settings: Value, builder: Builder| {
        let mut shares = Shares::of(brief, &[&workers]);
        shares.add(settings, builder, 1, |builder| stress(builder, &workers));
        shares
    };
    with_second(json!({}), brief().seed(7)).assert_refused("seed is 0 in ");
    with_second(json!({"copies": 4}), brief()).assert_refused("copies is null in ");
    with_second(json!({"share": "1/2"}), brief()).assert_refused("share is null in ");

    let mut shares = with_second(json!({}), brief());
    let second = shares.folders[1].clone();
    shares.folders.push(second.clone());
    shares.assert_refused("worker sim-1 is in both ");
    shares.folders.pop();
    let replacing = merge(&shares.folders, &second, true).unwrap_err();
    assert!(replacing.to_string().contains("would replace"), "{replacing}");

    let (file, sound) = (second.join("merge.json"), fs::read(second.join("merge.json")).unwrap());
    for (pointer, value, complaint) in [
        ("/format", json!(3), "it has format 3"),
        ("/measured_ns", json!(1), "does not belong"),
        ("/fleet/cards", json!([]), "does not belong"),
        ("/fleet/cards/0/worker", json!("another"), "does not belong"),
        ("/fleet/cards/0/concluded", json!(9), "cannot read"),
        ("/fleet/cards/0/device_times/0/model", json!(9), "does not belong"),
        ("/histograms/models", json!([]), "does not belong"),
        ("/histograms", json!(3), "cannot read"),
    ] {
        edit(&file, |json| *json.pointer_mut(pointer).unwrap() = value);
        shares.assert_refused(complaint);
        fs::write(&file, &sound).unwrap();
    }
    fs::remove_file(file).unwrap();
    shares.assert_refused("has no merge.json");
}
