//! A run says the same on several threads as on one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::Value;
use stress_controller::{
    Action, Builder, Completion, Context, GpuId, Observer, Policy, Refused, SimulatedServer,
    StartError, Threads,
    findings::{Conclusion, Detector, Kind, Verify},
    policies::{Arrival, HealthCheck, Level, OpenLoop, Stress},
    report::{Interval, Summary, Verdict},
};

use crate::support::{SECOND, Tape, found, simulate, simulator, ten_seconds, usual};

/// Unlike a [`Tape`], it leaves the engine its short way.
#[derive(Clone, Default)]
struct Intervals(Arc<Mutex<Vec<Value>>>);

impl Observer for Intervals {
    fn interval(&mut self, interval: &Interval) {
        self.0.lock().unwrap().push(serde_json::to_value(interval).unwrap());
    }

    fn checkpoint(&mut self, summary: &Summary) {
        self.0.lock().unwrap().push(serde_json::to_value(summary).unwrap());
    }
}

/// Every figure of every interval, of each checkpoint and of the summary must be equal.
fn assert_same(run: impl Fn(Builder) -> Summary, builder: Builder) -> Summary {
    let on = |threads| {
        let seen = Intervals::default();
        let summary = run(builder.clone().threads(Threads::Count(threads)).observer(seen.clone()));
        seen.0.lock().unwrap().push(serde_json::to_value(&summary).unwrap());
        let text = serde_json::to_string_pretty(&*seen.0.lock().unwrap()).unwrap();
        (summary, text)
    };
    let (summary, expected) = on(1);
    for threads in [2, 4] {
        let text = on(threads).1;
        for (line, (got, expected)) in text.lines().zip(expected.lines()).enumerate() {
            assert_eq!(got, expected, "line {line} on {threads} threads");
        }
        assert_eq!(text.len(), expected.len());
    }
    summary
}

/// Four workers of one GPU each, so that on four threads no card has a peer on its own.
fn fleet(faults: [&[&str]; 4]) -> [worker_sim::Builder; 4] {
    faults.map(|faults| simulator(1, faults))
}

fn blamed(summary: &Summary) -> Vec<(Kind, &str)> {
    summary.findings.iter().map(|it| (it.kind, it.worker.as_deref().unwrap_or(""))).collect()
}

#[test]
fn a_healthy_fleet_has_the_same_figures() {
    let workers = || [2; 5].map(|gpus| simulator(gpus, &[]));
    let builder = usual().model("resnet18_v2", 5).duration(6 * SECOND);
    let summary = assert_same(|it| simulate(it, workers(), Stress::default()).0, builder);
    assert_eq!((summary.verdict, found(&summary), summary.gpus.len()), (Verdict::Pass, vec![], 10));
}

#[test]
fn cards_are_held_to_peers_and_outvoted_across_threads() {
    let workers = || fleet([&[], &["throttle:from=2s"], &[], &["flip-bit:rate=100%"]]);
    let builder = usual().duration(6 * SECOND).verify(Verify::default());
    let summary = assert_same(|it| simulate(it, workers(), Stress::default()).0, builder);
    assert_eq!(blamed(&summary), [(Kind::CorruptOutput, "sim-3"), (Kind::Throttled, "sim-1")]);
}

#[test]
fn errors_disconnects_and_the_pauses_that_a_check_asks_for_are_the_same() {
    let workers = || {
        fleet([
            &["errors:rate=0.01"],
            &["disconnect:from=3s,for=2s"],
            &["interference:from=3s"],
            &[],
        ])
    };
    let summary = assert_same(|it| simulate(it, workers(), Stress::default()).0, usual());
    for fault in
        [(Kind::ActionErrors, "sim-0"), (Kind::Disconnect, "sim-1"), (Kind::Interference, "sim-2")]
    {
        assert!(blamed(&summary).contains(&fault), "{summary}");
    }
}

#[test]
fn a_health_check_is_the_same() {
    let check = HealthCheck::new(Level::Quick).lasting(12 * SECOND).unwrap();
    let workers = || fleet([&[], &[], &["slow"], &[]]);
    let builder = ten_seconds().health_check(&check);
    let summary = assert_same(|it| simulate(it, workers(), check.clone()).0, builder);
    assert!(blamed(&summary).iter().all(|&(_, worker)| worker == "sim-2"), "{summary}");
    assert_eq!(summary.verdict, Verdict::Fail);
}

#[test]
fn servers_are_the_same() {
    let run = |builder: Builder| {
        let servers = vec![SimulatedServer::default(); 4];
        builder.server_simulation(servers).unwrap().run(Stress::default()).unwrap().0
    };
    let summary = assert_same(run, ten_seconds().model("a", 1).model("b", 1));
    assert!(summary.infer.count > 1000 && summary.load.count > 10, "{summary}");
}

#[test]
fn cycles_end_when_the_slowest_thread_has_had_them() {
    let workers = || fleet([&[], &[], &[], &["slow"]]);
    let cycles = || Stress::builder().cycles(3).build().unwrap();
    let [one, four] = [1, 4].map(|count| {
        let builder = stress_controller::Controller::builder().model("resnet50_v2", 8);
        simulate(builder.threads(Threads::Count(count)), workers(), cycles()).0
    });
    assert_eq!(four.measured_ns, one.measured_ns);
    assert!(!found(&four).iter().any(|&(kind, _)| kind == Kind::Incomplete), "{four}");
}

#[test]
fn an_open_loop_offers_the_same_requests_in_proportion_to_each_threads_gpus() {
    for preloads in [false, true] {
        let [one, two] = [1, 2].map(|count| {
            let policy = OpenLoop::at_rate(400.0).preload(preloads).build().unwrap();
            let builder = ten_seconds().model("resnet50_v2", 4).threads(Threads::Count(count));
            simulate(builder, [simulator(1, &[]), simulator(3, &[])], policy).0
        });
        let [alone, shared] = [&one, &two].map(|summary| summary.requests.clone().unwrap());
        assert_eq!(
            (shared.offered, shared.met, shared.backlog),
            (alone.offered, alone.offered, Some(0))
        );
        assert!(one.notes.is_empty() && two.notes[0].contains("its own GPUs"), "{two}");
        let first_share = two.gpus[0].infer.count as f64 / two.infer.count as f64;
        assert!((first_share - 0.25).abs() < 0.005, "{first_share}");
    }
}

#[test]
fn a_trace_is_replayed_once_and_whole() {
    let trace = (0..3000).map(|ms| Arrival::after(Duration::from_millis(ms)).model(ms as u32));
    let builder = stress_controller::Controller::builder().model("resnet50_v2", 4);
    let policy = OpenLoop::replaying(trace).preload(true).build().unwrap();
    let workers = [2, 2, 2].map(|gpus| simulator(gpus, &[]));
    let summary = simulate(builder.threads(Threads::Count(3)), workers, policy).0;
    assert_eq!(summary.requests.map(|it| (it.offered, it.met)), Some((3000, 3000)));
}

/// Loads one model on each of its GPUs.
#[derive(Default)]
struct LoadOnce {
    forks: bool,
    loaded: Vec<String>,
    panics: bool,
}

impl Policy for LoadOnce {
    fn fork(&mut self) -> Option<Self> {
        self.forks.then(|| Self { panics: self.panics, ..Self::default() })
    }

    fn join(&mut self, fork: Self) {
        self.loaded.extend(fork.loaded);
    }

    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        assert!(self.forks || !self.panics, "a fork panicked");
        cx.set_figure("same", 1.0);
        cx.set_figure("share", cx.share().start);
        cx.submit(gpu, Action::load(cx.models().next().unwrap()))
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        self.loaded.push(format!("{} of {}", cx.gpu(done.gpu()).worker(), cx.gpus().len()));
        if self.loaded.len() == cx.gpus().len() {
            cx.finish();
        }
        Ok(())
    }
}

fn on_two_threads() -> Builder {
    stress_controller::Controller::builder().model("resnet50_v2", 1).threads(Threads::Count(2))
}

#[test]
fn a_policy_sees_the_whole_fleet_unless_it_forks() {
    let run = |forks| {
        simulate(on_two_threads(), fleet([&[]; 4]), LoadOnce { forks, ..Default::default() })
    };
    let (summary, policy) = run(false);
    assert_eq!(policy.loaded, ["sim-0 of 4", "sim-1 of 4", "sim-2 of 4", "sim-3 of 4"]);
    assert!(summary.notes.iter().any(|note| note.contains("does not fork")));
    let (summary, policy) = run(true);
    assert_eq!(policy.loaded, ["sim-0 of 2", "sim-1 of 2", "sim-2 of 2", "sim-3 of 2"]);
    assert_eq!(Vec::from_iter(summary.figures), [("same".into(), 1.0)]);
    assert!(summary.notes.iter().any(|note| note.contains("the figure share is left out")));
}

/// Passes a GPU of which it has seen an action.
#[derive(Default)]
struct Seen(Vec<GpuId>);

impl Detector for Seen {
    fn observe(&mut self, done: &Completion) {
        self.0.extend(Some(done.gpu()).filter(|gpu| !self.0.contains(gpu)));
    }

    fn conclude(&self, gpu: GpuId) -> Conclusion {
        if self.0.contains(&gpu) { Conclusion::Passed } else { Conclusion::NotTested("".into()) }
    }
}

#[test]
fn a_detector_and_the_action_log_cover_every_thread() {
    let tape = Tape::default();
    let builder = usual().duration(SECOND).detector(Seen::default).observer(tape.clone());
    let summary =
        simulate(builder.threads(Threads::Count(3)), fleet([&[]; 4]), Stress::default()).0;
    assert_eq!(summary.coverage[&Kind::Custom].tested, 4);
    let records = tape.records();
    assert_eq!(records.len() as u64, summary.actions.sent);
    assert!((0..4).all(|worker| records.iter().any(|record| record.worker == worker)));
}

fn listening(count: usize) -> (Vec<worker_sim::Server>, Builder) {
    let listen = |_| simulator(1, &[]).build().unwrap().listen("127.0.0.1:0").unwrap();
    let servers: Vec<_> = (0..count).map(listen).collect();
    let builder = on_two_threads().workers(servers.iter().map(|server| server.address().into()));
    (servers, builder)
}

fn forking() -> LoadOnce {
    LoadOnce { forks: true, ..Default::default() }
}

#[tokio::test]
async fn real_threads_start_and_end_together() {
    let (_servers, builder) = listening(3);
    let (summary, policy) = builder.build().unwrap().run(forking()).await.unwrap();
    assert_eq!((policy.loaded.len(), summary.gpus.len()), (3, 3));
    assert_eq!(summary.actions.sent, summary.actions.succeeded);
}

#[tokio::test]
async fn a_thread_whose_workers_are_all_missing_fails_the_start_or_holds_nothing_up() {
    // Bound, so that nobody else takes the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let missing = socket.local_addr().unwrap();
    let (_servers, builder) = listening(1);
    let builder = builder.worker(missing.into()).connect_timeout(2 * SECOND);
    let run =
        |ignores| builder.clone().ignore_worker_errors(ignores).build().unwrap().run(forking());
    let Err(StartError::Unreachable { workers, .. }) = run(false).await else {
        panic!("it started")
    };
    assert_eq!(Vec::from_iter(workers.into_iter().map(|it| it.0)), [missing.to_string()]);
    let (summary, policy) = run(true).await.unwrap();
    assert_eq!(policy.loaded.len(), 1);
    assert!(blamed(&summary).contains(&(Kind::MissingWorker, &missing.to_string())));
}

#[tokio::test]
async fn a_stopper_ends_every_thread() {
    struct StopAtInterval(Arc<Mutex<Option<stress_controller::Stopper>>>);
    impl Observer for StopAtInterval {
        fn interval(&mut self, _: &Interval) {
            self.0.lock().unwrap().iter().for_each(|stopper| stopper.stop());
        }
    }
    let ((_servers, builder), stopper) = (listening(2), Arc::default());
    let builder = builder.duration(3600 * SECOND).interval(SECOND / 10);
    let controller = builder.observer(StopAtInterval(Arc::clone(&stopper))).build().unwrap();
    *stopper.lock().unwrap() = Some(controller.stopper());
    let (summary, _) = controller.run(Stress::default()).await.unwrap();
    assert!(found(&summary).contains(&(Kind::Incomplete, None)));
    assert_eq!(summary.actions.sent, summary.actions.succeeded);
}

#[tokio::test]
#[should_panic = "a fork panicked"]
async fn a_panic_on_one_thread_reaches_the_caller() {
    let (_servers, builder) = listening(2);
    let _ = builder.build().unwrap().run(LoadOnce { panics: true, ..forking() }).await;
}
