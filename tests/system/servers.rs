//! Inference servers, in virtual time.

use std::time::Duration;

use stress_controller::{
    Builder, Controller, SimulatedServer,
    findings::{Check, Kind, Severity},
    policies::{OpenLoop, Stress, StressBuilder},
    report::{Summary, Verdict},
};

use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);
const MIB: u64 = 1 << 20;

fn server(change: impl FnOnce(&mut SimulatedServer)) -> SimulatedServer {
    let mut server = SimulatedServer::default();
    change(&mut server);
    server
}

fn run(builder: Builder, servers: &[SimulatedServer], policy: StressBuilder) -> Summary {
    builder.server_simulation(servers.into()).unwrap().run(policy.build().unwrap()).unwrap().0
}

fn two_models() -> Builder {
    ten_seconds().model("a", 1).model("b", 1)
}

/// Each finding's kind and server.
fn named(summary: &Summary) -> Vec<(Kind, Option<&str>)> {
    let mut named: Vec<_> =
        summary.findings.iter().map(|found| (found.kind, found.worker.as_deref())).collect();
    named.dedup();
    named
}

#[test]
fn healthy_servers_pass_however_slow_their_models() {
    for seed in 0..40 {
        let healthy = server(|server| {
            server.can_load = seed % 2 == 0;
            server.infer_time = [1, 20, 3000, 5][seed / 2 % 4] * MILLISECOND;
            server.load_time = [50, 5000][seed / 8 % 2] * MILLISECOND;
        });
        let builder = two_models().duration(30 * SECOND).timeout(60 * SECOND).seed(seed as u64);
        let summary = run(
            builder,
            &vec![healthy; 1 + seed % 3],
            Stress::builder().max_infers(1 + seed as u32 % 5),
        );
        assert_eq!(found(&summary), [], "{seed}\n{summary}");
    }
}

#[test]
fn a_frozen_server_makes_no_progress() {
    for (can_load, from_ms) in
        [(false, 1500), (true, 1500), (true, 1650), (true, 1800), (false, 9000)]
    {
        let frozen = server(|server| {
            (server.can_load, server.frozen) =
                (can_load, from_ms * MILLISECOND..(from_ms + 9000) * MILLISECOND);
        });
        let summary = run(two_models(), &[frozen], Stress::builder());
        assert_eq!(
            (named(&summary), summary.verdict),
            (vec![(Kind::NoProgress, Some("sim-0"))], Verdict::Fail),
            "{summary}"
        );
    }
}

#[test]
fn a_server_is_held_to_its_peers_and_to_its_own_past() {
    for can_load in [false, true] {
        let sound = server(|server| server.can_load = can_load);
        let slow = SimulatedServer { slowdown: (40.0, Duration::ZERO), ..sound.clone() };
        let summary = run(two_models(), &[sound.clone(), slow, sound.clone()], Stress::builder());
        assert_eq!(named(&summary), [(Kind::SlowGpu, Some("sim-1"))], "{summary}");

        for from in [SECOND, 5 * SECOND] {
            let stepping = SimulatedServer { slowdown: (50.0, from), ..sound.clone() };
            let summary = run(two_models(), &[stepping], Stress::builder());
            assert_eq!(named(&summary), [(Kind::SlowGpu, Some("sim-0"))], "{summary}");
        }
    }
}

#[test]
fn a_queue_that_we_build_is_no_slow_server() {
    let policy = OpenLoop::at_rate(550.0).max_infers(64).build().unwrap();
    let servers = vec![server(|server| server.can_load = false)];
    let summary = two_models().server_simulation(servers).unwrap().run(policy).unwrap().0;
    assert_eq!(
        (found(&summary), summary.checks[&Kind::SlowGpu]),
        (vec![], Check::Passed),
        "{summary}"
    );
}

#[test]
fn cycles_that_are_too_few_to_show_a_leak_are_incomplete() {
    let leaking = server(|server| (server.load_time, server.leak) = (2 * SECOND, Some(20 * MIB)));
    for (cycles, kind) in [(4, Kind::Incomplete), (8, Kind::MemoryGrowth)] {
        let builder = Controller::builder().warmup(SECOND).model("a", 1);
        let summary =
            run(builder, std::slice::from_ref(&leaking), Stress::builder().cycles(cycles));
        assert_eq!((summary.findings.len(), summary.findings[0].kind), (1, kind), "{summary}");
        assert_eq!(summary.findings[0].message.contains("--cycles"), kind == Kind::Incomplete);
    }
    let fixed = server(|server| server.can_load = false);
    let summary = run(Controller::builder().model("a", 1), &[fixed], Stress::builder().cycles(2));
    assert_eq!(found(&summary), [(Kind::Incomplete, None)]);
}

#[test]
fn a_load_that_outlasts_the_drain_is_waited_for() {
    for (loads_fail_from, kinds) in [(Duration::MAX, &[][..]), (60 * SECOND, &[Kind::ActionErrors])]
    {
        let slow = server(|server| {
            (server.load_time, server.loads_fail_from) = (40 * SECOND, loads_fail_from)
        });
        let summary = run(two_models().duration(55 * SECOND), &[slow], Stress::builder());
        let failures: Vec<_> = summary.findings.iter().map(|finding| finding.kind).collect();
        assert_eq!((&failures[..], summary.actions.lost), (kinds, 0), "{summary}");
    }
}

#[test]
fn a_server_that_serves_nothing_while_it_loads_has_interference() {
    for blocks in [false, true] {
        let blocking =
            server(|server| (server.blocks_while_loading, server.load_time) = (blocks, 3 * SECOND));
        let builder =
            two_models().duration(120 * SECOND).severity(Kind::Interference, Severity::Failure);
        let summary = run(builder, &[blocking], Stress::builder());
        let expected = blocks.then_some((Kind::Interference, Some("sim-0")));
        assert_eq!(named(&summary), Vec::from_iter(expected), "{summary}");
    }
}

#[test]
fn a_model_that_slows_with_each_reload_drifts() {
    let slowing = server(|server| server.slower_each_load = 2 * MILLISECOND);
    let summary =
        run(Controller::builder().model("a", 1), &[slowing], Stress::builder().cycles(12));
    assert_eq!(named(&summary), [(Kind::Drift, Some("sim-0"))], "{summary}");
}
