//! LLM servers' figures and findings, in virtual time.

use std::time::Duration;

use stress_controller::{
    Builder, Controller, SimulatedServer,
    findings::{Check, Kind},
    policies::{Arrival, OpenLoop, OpenLoopBuilder, Stress, StressBuilder},
    report::{GpuStatus, Summary, Verdict},
};

use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Its answers have from 2 to 400 tokens, of 10 to 12 ms each.
fn llm(change: impl FnOnce(&mut SimulatedServer)) -> SimulatedServer {
    let mut server = SimulatedServer {
        tokens: Some((2, 400)),
        infer_time: 10 * MILLISECOND,
        ..Default::default()
    };
    change(&mut server);
    server
}

/// Its first token takes 20 ms, and each of the other 299 takes 10.
fn exact() -> SimulatedServer {
    llm(|server| (server.can_load, server.jitter, server.tokens) = (false, 0.0, Some((300, 300))))
}

fn a_minute() -> Builder {
    ten_seconds().duration(60 * SECOND).model("a", 1)
}

fn closed(builder: Builder, servers: &[SimulatedServer], streams: u32) -> Summary {
    let policy = Stress::builder().max_infers(streams).build().unwrap();
    builder.server_simulation(servers.into()).unwrap().run(policy).unwrap().0
}

fn open(builder: Builder, server: SimulatedServer, policy: OpenLoopBuilder) -> Summary {
    builder.server_simulation(vec![server]).unwrap().run(policy.build().unwrap()).unwrap().0
}

fn named(summary: &Summary) -> Vec<(Kind, &str)> {
    let mut named: Vec<_> =
        summary.findings.iter().map(|it| (it.kind, it.worker.as_deref().unwrap_or(""))).collect();
    named.dedup();
    named
}

#[test]
fn the_figures_are_the_servers_even_if_few_answers_fit_in_the_period() {
    let required =
        ["tokens.ttft.max==20ms", "model.tokens.tpot.p99==10ms", "gpu.tokens.itl.min==10ms"];
    let builder = required
        .iter()
        .fold(ten_seconds().model("a", 1), |it, text| it.require(text.parse().unwrap()));
    let summary = closed(builder, &[exact()], 8);
    let tokens = summary.tokens.as_ref().unwrap();
    assert_eq!(
        (summary.verdict, tokens.answers, tokens.output),
        (Verdict::Pass, 24, Some(7200)),
        "{summary}"
    );
    // Each stream has a token at 998 of the 1,001 steps of 10 ms. Those 24 alone would make it 720.
    assert!((tokens.output_per_second.unwrap() - 8.0 * 998.0 / 10.0).abs() < 1e-6, "{summary}");
}

#[test]
fn a_wait_in_the_controller_is_in_the_time_to_the_first_token() {
    let arrivals = [0, 0, 9].map(|at| Arrival::after(at * SECOND).output_tokens(100));
    let policy = OpenLoop::replaying(arrivals.into_iter()).max_infers(1);
    let summary = open(Controller::builder().model("a", 1), exact(), policy);
    let ttft = summary.tokens.unwrap().ttft_ns.unwrap();
    assert_eq!((ttft.min, ttft.max), (20_000_000, 1_030_000_000));
}

#[test]
fn a_trace_that_is_over_before_its_answers_are_has_still_done_work() {
    let policy = OpenLoop::replaying([Arrival::after(Duration::ZERO)].into_iter());
    let summary = open(Controller::builder().model("a", 1).duration(SECOND), exact(), policy);
    assert_eq!(
        (summary.verdict, summary.gpus[0].status),
        (Verdict::Pass, GpuStatus::Pass),
        "{summary}"
    );
}

#[test]
fn a_request_is_met_only_within_every_slo() {
    for (ttft, tpot, whole, is_met) in
        [(20, 10, 3010, true), (19, 10, 3010, false), (20, 9, 3010, false), (20, 10, 3009, false)]
    {
        let policy = OpenLoop::at_rate(30.0).slo(whole * MILLISECOND);
        let policy = policy.slo_ttft(ttft * MILLISECOND).slo_tpot(tpot * MILLISECOND);
        let requests = open(ten_seconds().model("a", 1), exact(), policy).requests.unwrap();
        assert!(requests.offered > 200 && requests.served == requests.offered);
        assert_eq!(requests.met, if is_met { requests.offered } else { 0 });
        assert_eq!(requests.goodput_per_second > Some(20.0), is_met);
    }
}

#[test]
fn healthy_servers_pass_however_their_answers_vary() {
    for seed in 0..12 {
        let healthy = llm(|server| {
            server.can_load = seed % 2 == 0;
            server.tokens = Some((1, [30, 2000][seed / 2 % 2]));
            server.load_time = 2 * SECOND;
        });
        let builder = a_minute().model("b", 1).seed(seed as u64);
        let summary = closed(builder, &vec![healthy; 1 + seed % 3], 1 + seed as u32);
        assert_eq!(named(&summary), [], "{seed}\n{summary}");
    }
}

#[test]
fn one_long_prompt_is_no_stall() {
    let arrival = |at: u32| {
        Arrival::after(at * 10 * SECOND).prompt_tokens(if at == 3 { 80_000 } else { 100 })
    };
    let summary = open(a_minute(), exact(), OpenLoop::replaying((0..6).map(arrival)));
    assert_eq!(
        (named(&summary), summary.tokens.clone().unwrap().ttft_ns.unwrap().max),
        (vec![], 8_010_000_000)
    );
}

#[test]
fn a_freeze_that_is_shorter_than_an_answer_makes_no_progress() {
    let frozen = SimulatedServer { frozen: 5 * SECOND..Duration::from_millis(7500), ..exact() };
    let summary = closed(a_minute(), &[frozen], 4);
    assert_eq!(named(&summary), [(Kind::NoProgress, "sim-0")], "{summary}");
    assert!(summary.tokens.unwrap().itl_ns.unwrap().max >= 2_500_000_000);
}

#[test]
fn a_replica_whose_tokens_take_a_quarter_longer_is_slow() {
    let sound = llm(|server| server.can_load = false);
    let slow = SimulatedServer { slowdown: (1.25, Duration::ZERO), ..sound.clone() };
    let summary = closed(a_minute(), &[sound.clone(), slow, sound], 8);
    assert_eq!(named(&summary), [(Kind::SlowGpu, "sim-1")], "{summary}");
}

#[test]
fn tokens_that_slow_with_each_reload_drift() {
    let slowing = llm(|server| server.slower_each_load = MILLISECOND / 4);
    assert_eq!(named(&closed(a_minute(), &[slowing], 8)), [(Kind::Drift, "sim-0")]);
}

#[test]
fn tokens_that_stall_beside_a_load_are_interference() {
    for (blocks, check) in [(false, Check::Passed), (true, Check::Found)] {
        let server =
            llm(|server| (server.blocks_while_loading, server.load_time) = (blocks, SECOND / 2));
        let summary = closed(a_minute().model("b", 1), &[server], 4);
        assert_eq!(summary.checks[&Kind::Interference], check, "{summary}");
        assert_eq!(named(&summary).len(), usize::from(blocks), "{summary}");
    }
}

#[test]
fn a_cold_start_in_the_warm_up_is_in_no_figure() {
    let cold = SimulatedServer { cold_until: 2 * SECOND, ..exact() };
    let slow_tokens = SimulatedServer { frozen: SECOND / 2..2 * SECOND, ..exact() };
    for server in [cold, slow_tokens] {
        let builder = ten_seconds().model("a", 1).warmup(3 * SECOND);
        let tokens = closed(builder, &[server], 4).tokens.unwrap();
        let longest = [tokens.ttft_ns, tokens.tpot_ns, tokens.itl_ns].map(|it| it.unwrap().max);
        assert_eq!(longest, [20_000_000, 10_000_000, 10_000_000]);
    }
}

#[test]
fn a_slow_first_token_counts_even_if_its_answer_ends_in_the_drain() {
    let frozen = SimulatedServer { frozen: Duration::from_millis(3015)..5 * SECOND, ..exact() };
    let builder = Controller::builder().model("a", 1).warmup(Duration::ZERO).duration(4 * SECOND);
    let ttft = closed(builder, &[frozen], 1).tokens.unwrap().ttft_ns.unwrap();
    assert!(ttft.max > 1_900_000_000, "{ttft:?}");
}

#[test]
fn first_tokens_that_come_ever_later_drift() {
    for (growth, check) in [(0.0, Check::Passed), (0.2, Check::Found)] {
        let server =
            SimulatedServer { first_token_growth: growth, tokens: Some((8, 8)), ..exact() };
        let summary = closed(ten_seconds().duration(8 * SECOND).model("a", 1), &[server], 2);
        assert_eq!(summary.checks[&Kind::Drift], check, "{summary}");
        assert_eq!(summary.to_string().contains("median first-token time"), growth > 0.0);
    }
}

#[test]
fn a_run_with_too_few_answers_for_drift_says_so() {
    let summary = closed(ten_seconds().model("a", 1), &[exact()], 2);
    let why = summary.coverage[&Kind::Drift].why.as_ref().unwrap();
    assert!(why.contains("too few Infers ended"), "{why}");
}

#[test]
fn short_answers_miss_only_where_the_server_otherwise_keeps_to_the_length() {
    for cut_share in [0.5, 1.0] {
        let arrival = |at: u32| Arrival::after(at * 10 * MILLISECOND).output_tokens(64);
        let policy = OpenLoop::replaying((0..100).map(arrival)).slo_ttft(SECOND);
        let builder = Controller::builder().model("a", 1).warmup(Duration::ZERO);
        let server = SimulatedServer { cut_share, ..exact() };
        let summary = open(builder.duration(10 * SECOND), server, policy);
        let (requests, short) = (summary.requests.unwrap(), summary.tokens.unwrap().short.unwrap());
        assert!(short.abs_diff((100.0 * cut_share) as u64) < 15, "{short}");
        let missed = if cut_share < 1.0 { short } else { 0 };
        assert_eq!((requests.met, requests.missed), (100 - missed, missed));
        assert_eq!(requests.goodput_per_second, Some(requests.met as f64 / 10.0));
    }
}

#[test]
fn input_tokens_a_second_and_p95_are_given() {
    let policy = OpenLoop::at_rate(10.0).arrivals("constant".parse().unwrap());
    let builder = ten_seconds().model("a", 1).require("tokens.ttft.p95==20ms".parse().unwrap());
    let summary = open(builder, exact(), policy);
    assert_eq!(summary.verdict, Verdict::Pass, "{summary}");
    assert_eq!(summary.tokens.unwrap().input_per_second, Some(1000.0));
}

#[test]
fn a_closed_loop_has_goodput_and_is_judged_as_before() {
    // Of three users on two slots, one in two waits for a whole answer.
    let server = SimulatedServer { slots: Some(2), tokens: Some((9, 9)), ..exact() };
    let run = |policy: StressBuilder| {
        let simulation = ten_seconds().model("a", 1).server_simulation(vec![server.clone()]);
        simulation.unwrap().run(policy.max_infers(3).build().unwrap()).unwrap().0
    };
    let (plain, held) = (run(Stress::builder()), run(Stress::builder().slo_ttft(50 * MILLISECOND)));
    let requests = held.requests.unwrap();
    let rates = [requests.achieved_per_second, requests.goodput_per_second];
    assert_eq!(rates.map(|rate| rate.unwrap().round()), [20.0, 10.0]);
    assert_eq!((plain.requests, plain.checks), (None, held.checks));
}
