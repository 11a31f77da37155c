//! The open-loop policy, in virtual time.

use std::time::Duration;

use stress_controller::{
    ActionKind, Builder, Controller,
    policies::{Arrival, Arrivals, OpenLoop, OpenLoopBuilder, Popularity},
    report::{Requests, Summary, Verdict},
};
use worker_sim::Simulator;

use crate::support::Tape;

/// resnet50_v2 at batch size 1, and the simulated network both ways.
const SERVICE_S: f64 = 2.73e-3;
const ROUND_TRIP_S: f64 = 50e-6;
const CAPACITY: f64 = 1.0 / SERVICE_S;
const RESNET_PAGES: u32 = 7;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn fleet(gpus: u32, faults: &[&str]) -> worker_sim::Builder {
    let builder = Simulator::builder().gpus(gpus);
    faults.iter().fold(builder, |builder, fault| builder.fault(fault.parse().unwrap()))
}

fn resnets(copies: u32, seconds: u64) -> Builder {
    let builder = Controller::builder().model("resnet50_v2", copies);
    builder.warmup(ms(1000)).duration(Duration::from_secs(seconds))
}

impl Tape {
    fn models_of(&self, kind: ActionKind) -> Vec<usize> {
        let records = &self.records();
        let of_kind = records.iter().filter(|record| record.kind == kind);
        of_kind.map(|record| record.model.unwrap().index()).collect()
    }
}

fn run(
    builder: Builder,
    fleet: worker_sim::Builder,
    policy: OpenLoopBuilder,
) -> (Summary, Requests) {
    let simulation = builder.simulation([fleet.build().unwrap()]).unwrap();
    let (summary, _) = simulation.run(policy.build().unwrap()).unwrap();
    let requests = summary.requests.clone().unwrap();
    assert_eq!(requests.offered, requests.met + requests.missed + requests.dropped);
    assert_eq!(requests.backlog, Some(0), "every request that arrived has ended");
    (summary, requests)
}

fn mean_wait_s(requests: &Requests) -> f64 {
    requests.latency_ns.as_ref().unwrap().mean / 1e9 - SERVICE_S - ROUND_TRIP_S
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not near {expected}");
}

/// One request every 100 ms, for these models.
fn asking_for(models: &'static [u32]) -> OpenLoopBuilder {
    let arrival = |(&model, step): (&u32, u64)| Arrival::after(ms(100 * step)).model(model);
    OpenLoop::replaying(models.iter().zip(0u64..).map(arrival))
}

#[test]
fn one_gpu_waits_as_an_m_d_1_queue_does() {
    for (load, seconds) in [(0.3, 400), (0.7, 600)] {
        let policy = OpenLoop::at_rate(load * CAPACITY);
        let (_, requests) = run(resnets(1, seconds), fleet(1, &[]), policy);
        assert_near(mean_wait_s(&requests), load * SERVICE_S / (2.0 * (1.0 - load)), 0.05);
    }
}

#[test]
fn constant_arrivals_never_wait_and_bursts_wait_longer() {
    let at = |arrivals| {
        run(resnets(1, 50), fleet(1, &[]), OpenLoop::at_rate(200.0).arrivals(arrivals)).1
    };
    let [constant, poisson, bursts] =
        [Arrivals::Constant, Arrivals::Poisson, Arrivals::Gamma(3.0)].map(at);
    assert_eq!((constant.offered, constant.met), (10_000, 10_000));
    assert!(mean_wait_s(&constant).abs() < 1e-6);
    assert_near(bursts.offered as f64, 10_000.0, 0.1);
    assert!(mean_wait_s(&bursts) > 5.0 * mean_wait_s(&poisson));
}

#[test]
fn zipf_asks_for_copies_by_rank() {
    let seen = Tape::default();
    let policy = OpenLoop::at_rate(300.0).popularity(Popularity::Zipf(1.0));
    run(resnets(4, 40).observer(seen.clone()), fleet(1, &[]), policy);
    let infers = seen.models_of(ActionKind::Infer);
    for rank in 1..=4 {
        let share =
            infers.iter().filter(|&&model| model == rank - 1).count() as f64 / infers.len() as f64;
        assert_near(share, 12.0 / 25.0 / rank as f64, 0.08);
    }
}

#[test]
fn a_stall_shows_in_the_tail() {
    let policy = OpenLoop::at_rate(100.0).arrivals(Arrivals::Constant);
    let (summary, requests) = run(resnets(1, 10), fleet(1, &["freeze:from=3s,for=2s"]), policy);
    assert_eq!(requests.met, 1000);
    assert!(requests.latency_ns.unwrap().p90.unwrap() > 1_000_000_000);
    assert!(
        summary.infer.e2e_ns.unwrap().p99.unwrap() < 10_000_000,
        "timed from sending, it hides"
    );
}

#[test]
fn a_backlog_at_the_end_is_served_but_is_not_throughput() {
    let seen = Tape::default();
    let policy = OpenLoop::at_rate(600.0).arrivals(Arrivals::Constant);
    let (_, requests) = run(resnets(1, 3).observer(seen.clone()), fleet(1, &[]), policy);
    assert_eq!((requests.offered, requests.met), (1800, 1800));
    assert_near(requests.achieved_per_second.unwrap(), CAPACITY, 0.01);
    let last = seen.intervals().pop().unwrap().requests.unwrap();
    assert_near(last.offered_per_second.unwrap(), 600.0, 0.01);
    assert_near(last.backlog.unwrap() as f64, 4.0 * (600.0 - CAPACITY), 0.02);
}

#[test]
fn what_overflows_the_backlog_is_dropped() {
    let (_, requests) =
        run(resnets(1, 5), fleet(1, &[]), OpenLoop::at_rate(1000.0).max_backlog(50));
    assert_eq!((requests.missed, requests.served), (0, requests.met));
    assert_near(requests.dropped as f64, 5.0 * (1000.0 - CAPACITY), 0.05);
    assert!(requests.latency_ns.unwrap().max as f64 <= 53.0 * SERVICE_S * 1e9);
}

#[test]
fn overload_is_shed_and_goodput_holds() {
    for (batch, capacity) in [(1, CAPACITY), (8, 700.0)] {
        let policy = OpenLoop::at_rate(3000.0).slo(ms(30)).batch(batch);
        let (summary, requests) = run(resnets(1, 3), fleet(1, &[]), policy);
        assert!(requests.goodput_per_second.unwrap() > 0.95 * capacity, "{requests:?}");
        assert_eq!((summary.verdict, requests.dropped), (Verdict::Pass, 0));
    }
}

#[test]
fn too_late_is_a_miss_and_no_fault() {
    let policy = OpenLoop::at_rate(300.0).slo(ms(8));
    let (summary, requests) = run(resnets(1, 5), fleet(1, &["jitter:by=80%"]), policy);
    assert!(summary.actions.failed > 0 && requests.missed >= summary.actions.failed / 2);
    assert_eq!((summary.verdict, summary.infer.errors), (Verdict::Pass, 0));
}

#[test]
fn a_hot_model_spreads_and_a_quiet_one_does_not() {
    let busy_gpus = |rate| {
        let policy = OpenLoop::at_rate(rate).arrivals(Arrivals::Constant).slo(ms(15));
        let (summary, requests) = run(resnets(1, 2), fleet(4, &[]), policy);
        assert_eq!(requests.missed, 0);
        summary.gpus.iter().filter(|gpu| gpu.infer.count > 0).count()
    };
    assert_eq!((busy_gpus(50.0), busy_gpus(3.5 * CAPACITY)), (1, 4));
}

#[test]
fn the_least_recently_used_model_makes_way() {
    let seen = Tape::default();
    let builder = Controller::builder().model("resnet50_v2", 5).observer(seen.clone());
    let cache = fleet(1, &[]).cache_pages(3 * RESNET_PAGES);
    let (_, requests) = run(builder, cache, asking_for(&[0, 1, 2, 0, 3, 2, 4, 4]));
    assert_eq!(seen.models_of(ActionKind::EvictWeights), [1, 0]);
    assert_eq!((requests.met, requests.cold_starts), (8, 5));
}

#[test]
fn only_as_many_are_evicted_as_needed() {
    // Of 3, 15 and 7 pages. The oldest is too small to help, and the next is enough alone.
    let seen = Tape::default();
    let builder = Controller::builder().model("resnet18_v2", 1).model("resnet152_v2", 1);
    let builder = builder.model("resnet50_v2", 1).observer(seen.clone());
    run(builder, fleet(1, &[]).cache_pages(18), asking_for(&[0, 1, 2]));
    assert_eq!(seen.models_of(ActionKind::EvictWeights), [1]);
}

#[test]
fn a_name_that_is_a_path_picks_that_model() {
    let seen = Tape::default();
    let builder = Controller::builder().model("resnet18_v2", 1).model("resnet50_v2", 1);
    let policy =
        asking_for(&[0, 1, 2]).model_names(["resnet50_v2", "a", "b"].map(String::from).into());
    run(builder.observer(seen.clone()), fleet(1, &[]), policy);
    assert_eq!(seen.models_of(ActionKind::Infer), [1, 0, 0]);
}

#[test]
fn more_models_than_fit_are_all_served() {
    let cache = fleet(2, &[]).cache_pages(5 * RESNET_PAGES);
    let (summary, requests) = run(resnets(40, 10), cache, OpenLoop::at_rate(200.0));
    assert_eq!((summary.verdict, summary.actions.failed, requests.missed), (Verdict::Pass, 0, 0));
    assert_near(requests.cold_starts as f64 / requests.offered as f64, 0.77, 0.06);
}

#[test]
fn preloading_comes_before_the_measured_period() {
    let policy = OpenLoop::at_rate(100.0).arrivals(Arrivals::Constant).preload(true);
    let (summary, requests) = run(resnets(40, 1).warmup(ms(0)), fleet(2, &[]), policy);
    assert_eq!((requests.met, requests.cold_starts, summary.load.count), (100, 0, 0));
    assert_eq!(summary.measured_ns, 1_000_000_000);
}

#[test]
fn faults_lose_no_request_and_service_resumes() {
    for fault in [
        "disconnect:from=2s,for=1s",
        "errors:rate=20%,for=3s",
        "drop:rate=5%,for=3s",
        "hang:gpu=0,from=2s,for=1s",
    ] {
        let seen = Tape::default();
        let builder = resnets(20, 8).timeout(ms(500)).observer(seen.clone());
        let policy = OpenLoop::at_rate(100.0).arrivals(Arrivals::Constant).slo(ms(50));
        let (summary, requests) = run(builder, fleet(2, &[fault]).cache_pages(50), policy);
        assert_eq!((summary.verdict, requests.offered), (Verdict::Fail, 800), "{fault}");
        assert!(requests.missed > 0, "{fault}");
        assert_eq!(seen.intervals().pop().unwrap().requests.unwrap().missed, 0, "{fault}");
    }
}
