//! The HTTP link, against a mock. Runs end on a count of actions, never on the clock.

mod gateways;
mod mock;

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use stress_controller::{
    Action, Builder, Controller, Outcome, StartError, Threads,
    findings::{Check, Evidence, Kind, Severity, Verify},
    http::Servers,
    policies::Stress,
    report::{Summary, Verdict},
};

use self::mock::{Like, MIB, Mock};

fn controller(mock: &Mock, servers: Servers) -> Builder {
    Controller::builder().worker(mock.url.parse().unwrap()).servers(servers)
}

fn churning() -> Servers {
    Servers::default().load_and_unload(true)
}

fn watching(mock: &Mock) -> Builder {
    controller(mock, churning().metrics(&format!("{}/metrics", mock.url)).unwrap())
}

async fn cycle(builder: Builder, cycles: u32) -> Summary {
    let policy = Stress::builder().cycles(cycles).build().unwrap();
    builder.build().unwrap().run(policy).await.unwrap().0
}

/// Sends each model this many Infers, one at a time.
async fn infer(builder: Builder, count: u32, batch: u32) -> Summary {
    let handle = builder.build().unwrap().connect().await.unwrap();
    for model in handle.models() {
        for _ in 0..count {
            handle.submit(handle.gpus()[0], Action::infer(model).batch(batch)).unwrap().await;
        }
    }
    handle.finish().await
}

fn failures(summary: &Summary) -> Vec<(Kind, Option<&str>)> {
    let failures = summary.findings.iter().filter(|finding| finding.severity == Severity::Failure);
    failures.map(|finding| (finding.kind, finding.model.as_deref())).collect()
}

#[tokio::test]
async fn every_model_serves_in_every_cycle_and_is_put_back_as_it_was() {
    for like in [Like::Triton, Like::MlServer] {
        let mock = Mock::start(like, &["a*", "b", "c%20d%2Fe*"]);
        let summary = cycle(controller(&mock, churning()), 2).await;
        assert_eq!(summary.verdict, Verdict::Pass, "{summary}");
        assert_eq!(summary.models[2].name, "c d/e");
        assert_eq!(mock.loaded(), ["a", "c%20d%2Fe"]);
        let state = mock.state();
        assert!(state.abuses.is_empty(), "{:?}", state.abuses);
        assert!(state.models.values().all(|model| model.loads >= 2 && !model.stays.contains(&0)));
        assert_eq!(summary.checks[&Kind::MemoryGrowth], Check::NotTested);
        assert!(
            summary.coverage[&Kind::MemoryGrowth]
                .why
                .as_ref()
                .unwrap()
                .contains("add --metrics or --pid")
        );

        let device = summary.infer.exec_ns.map(|times| (times.mean, times.p99));
        assert_eq!(device, (like == Like::Triton).then_some((7000.0, None)));
        assert_eq!((summary.load.exec_ns, summary.infer.profiled_ns), (None, None));
    }
}

#[tokio::test]
async fn one_named_model_churns_and_the_others_are_left_alone() {
    let mock = Mock::start(Like::Triton, &["a*", "b"]);
    let summary = cycle(controller(&mock, churning()).model("b", 40), 3).await;
    assert_eq!((summary.load.count, summary.evict.count, summary.verdict), (3, 3, Verdict::Pass));
    assert!(!mock.state().commands.iter().any(|command| command.ends_with(" a")));
    assert_eq!(
        (mock.loaded(), mock.state().models["b"].stays.contains(&0)),
        (vec!["a".into()], false)
    );
}

#[tokio::test]
async fn without_leave_nothing_is_loaded_or_unloaded_whatever_the_policy_asks() {
    let mock = Mock::start(Like::Triton, &["a*", "b"]);
    let handle = controller(&mock, Servers::default()).build().unwrap().connect().await.unwrap();
    let (gpu, &[model]) = (handle.gpus()[0], &handle.models()[..]) else { panic!("not only a") };
    let evicted = handle.submit(gpu, Action::evict(model)).unwrap().await;
    assert!(matches!(evicted.outcome(), Outcome::Failed(_)));
    handle.finish().await;
    assert!(mock.state().commands.is_empty());
}

#[tokio::test]
async fn a_server_that_cannot_load_gets_infers_and_a_note() {
    let mock = Mock::start(Like::Bare, &["a*"]);
    let summary = infer(controller(&mock, churning()).model("a", 1), 200, 1).await;
    assert_eq!((summary.infer.count, summary.verdict), (200, Verdict::Pass));
    assert!(summary.notes[0].contains("gets Infers only"), "{:?}", summary.notes);
    assert!(mock.state().connections < 20, "connections are reused");
}

#[tokio::test]
async fn a_leak_is_named_and_measured_and_growth_that_levels_off_is_not() {
    let mock = Mock::start(Like::Triton, &["a", "leaky", "levels-off*"]);
    let summary = cycle(watching(&mock), 7).await;
    assert_eq!(failures(&summary), [(Kind::MemoryGrowth, Some("leaky"))]);
    assert_eq!(summary.findings[0].evidence["bytes_per_reload"], Evidence::Integer(5 << 20));
    assert_eq!(summary.memory[0].samples.len() as u64, summary.evict.count);
}

#[tokio::test]
async fn on_threads_each_server_keeps_its_own_metrics_and_is_put_back() {
    let mocks = [(); 2].map(|()| Mock::start(Like::Triton, &["a*", "b"]));
    mocks[1].state().leak_per_infer = MIB;
    let servers = mocks.iter().fold(churning(), |servers, mock| {
        servers.metrics(&format!("{}/metrics", mock.url)).unwrap()
    });
    let builder = controller(&mocks[0], servers).worker(mocks[1].url.parse().unwrap());
    let summary = cycle(builder.threads(Threads::Count(2)), 7).await;
    let leaks = summary.findings.iter().filter(|it| it.kind == Kind::MemoryGrowth);
    let leaking = BTreeSet::from_iter(leaks.filter_map(|it| it.worker.as_ref()));
    assert_eq!(leaking, [&mocks[1].url].into(), "{summary}");
    assert!(summary.gpus.iter().all(|server| server.infer.count > 0 && server.load.count >= 14));
    assert!(mocks.iter().all(|mock| mock.loaded() == ["a"]));
}

#[tokio::test]
async fn memory_passes_only_once_there_are_cycles_enough_to_tell() {
    for (cycles, check) in [(4, Check::NotTested), (6, Check::Passed)] {
        let summary = cycle(watching(&Mock::start(Like::MlServer, &["levels-off"])), cycles).await;
        assert_eq!(summary.checks[&Kind::MemoryGrowth], check);
    }
}

#[tokio::test]
async fn models_that_load_side_by_side_leak_as_the_server() {
    let mock = Mock::start(Like::MlServer, &["a", "leaky"]);
    let policy = Stress::builder().max_resident(0).cycles(6).build().unwrap();
    let (summary, _) = watching(&mock).build().unwrap().run(policy).await.unwrap();
    assert_eq!(failures(&summary), [(Kind::MemoryGrowth, None)]);
    let per_reload = Evidence::Integer(5 * MIB as i64 / 2);
    assert_eq!(summary.findings[0].evidence["bytes_per_reload"], per_reload);
}

#[tokio::test]
async fn a_leak_in_every_infer_is_no_one_models() {
    let mock = Mock::start(Like::MlServer, &["a*", "b*", "c*"]);
    mock.state().leak_per_infer = MIB;
    let handle = watching(&mock).build().unwrap().connect().await.unwrap();
    for model in handle.models().repeat(6) {
        for action in [Action::evict(model), Action::load(model), Action::infer(model)] {
            assert!(handle.submit(handle.gpus()[0], action).unwrap().await.is_ok());
        }
    }
    assert_eq!(failures(&handle.finish().await), [(Kind::MemoryGrowth, None)]);
}

#[tokio::test]
async fn a_metrics_page_may_be_at_the_root() {
    let mock = Mock::start(Like::Triton, &["a"]);
    let summary = cycle(controller(&mock, churning().metrics(&mock.url).unwrap()), 1).await;
    assert!(!summary.memory[0].samples.is_empty(), "{summary}");
}

#[tokio::test]
async fn a_model_that_slows_while_another_loads_is_named() {
    let mock = Mock::start(Like::MlServer, &["disturbed*", "large"]);
    let builder = controller(&mock, churning()).warmup(Duration::ZERO);
    let handle = builder.build().unwrap().connect().await.unwrap();
    let (gpu, models) = (handle.gpus()[0], handle.models());
    let infer_25 = async || {
        for _ in 0..25 {
            assert!(handle.submit(gpu, Action::infer(models[0])).unwrap().await.is_ok());
        }
    };
    infer_25().await;
    mock.state().holds_loads = true;
    let load = handle.submit(gpu, Action::load(models[1])).unwrap();
    infer_25().await;
    mock.state().holds_loads = false;
    assert!(load.await.is_ok());
    let summary = handle.finish().await;
    let found = summary.findings.iter().filter(|finding| finding.kind == Kind::Interference);
    let named: Vec<_> = found.map(|finding| finding.model.as_deref()).collect();
    assert_eq!(named, [Some("disturbed")], "{summary}");
}

#[tokio::test]
async fn verifying_names_each_model_whose_outputs_differ_beyond_the_tolerance() {
    for (tolerance, named) in [(None, &["rounding", "wrong"][..]), (Some(0.001), &["wrong"])] {
        let mock = Mock::start(Like::MlServer, &["a*", "rounding*", "wrong*", "zeros*"]);
        let mut verify = Verify::default();
        verify.tolerance = tolerance;
        let summary = infer(controller(&mock, Servers::default()).verify(verify), 64, 1).await;
        let expected: Vec<_> =
            named.iter().map(|&name| (Kind::CorruptOutput, Some(name))).collect();
        assert_eq!(failures(&summary), expected);
    }
}

#[tokio::test]
async fn verifying_names_outputs_that_are_wrong_however_alike_they_are() {
    for (name, kind, cause) in [
        ("nan*", Kind::CorruptOutput, "NaN"),
        ("empty*", Kind::CorruptOutput, "empty"),
        ("short*", Kind::Protocol, "has 1 elements of \"y\", whose shape is [2]"),
        ("undersized*", Kind::Protocol, "the shape [1], and its model declares [2]"),
    ] {
        let mock = Mock::start(Like::MlServer, &[name]);
        let builder = controller(&mock, Servers::default()).verify(Verify::default());
        let summary = infer(builder, 32, 1).await;
        let finding = &summary.findings[0];
        assert!(finding.kind == kind && finding.message.contains(cause), "{summary}");
        assert_eq!(summary.verdict, Verdict::Fail);
    }
}

#[tokio::test]
async fn a_decoupled_model_that_shows_only_once_loaded_is_sent_no_infers() {
    let mock = Mock::start(Like::Triton, &["a", "decoupled"]);
    let summary = cycle(controller(&mock, churning()), 2).await;
    assert_eq!((summary.verdict, summary.models[1].infer.count), (Verdict::Pass, 0), "{summary}");
    assert!(summary.notes.iter().any(|note| note.contains("\"decoupled\" is decoupled")));
}

#[tokio::test]
async fn inputs_are_binary_only_where_that_is_advertised() {
    for like in [Like::Triton, Like::MlServer] {
        let mock = Mock::start(like, &["a*"]);
        infer(controller(&mock, Servers::default().dim_size(5)).largest_batch(2), 1, 2).await;
        let body = mock.state().last_infer.clone();
        let mut values = serde_json::Deserializer::from_slice(&body).into_iter::<Value>();
        assert_eq!(values.next().unwrap().unwrap()["inputs"][0]["shape"], json!([2, 3, 5]));
        assert_eq!(body.len() - values.byte_offset(), if like == Like::Triton { 120 } else { 0 });
    }
}

#[tokio::test]
async fn a_model_without_metadata_needs_sample_requests_and_is_sent_them() {
    let mock = Mock::start(Like::MlServer, &["shapeless*"]);
    let refused = controller(&mock, Servers::default()).send_inputs(true).build().unwrap();
    let error = refused.run(Stress::default()).await.unwrap_err();
    assert!(error.to_string().contains("needs sample requests"), "{error}");

    let request = r#"{"inputs":[{"name":"q","shape":[1],"datatype":"BYTES","data":["hi"]}]}"#;
    let servers = Servers::default().sample_requests(request).unwrap();
    assert_eq!(infer(controller(&mock, servers), 1, 1).await.verdict, Verdict::Pass);
    assert_eq!(mock.state().last_infer, request.as_bytes());
}

#[tokio::test]
async fn a_model_that_will_not_load_fails_the_run_and_holds_up_no_other() {
    let mock = Mock::start(Like::Triton, &["a", "b", "broken"]);
    let summary = cycle(controller(&mock, churning()), 2).await;
    assert_eq!(failures(&summary), [(Kind::ActionErrors, None)]);
    let message = &summary.findings[0].message;
    assert!(
        message.contains("HTTP 500") && message.contains("\"broken\": no weights"),
        "{message}"
    );
    assert!(mock.state().models["a"].stays.len() >= 2 && mock.loaded().is_empty());
}

#[tokio::test]
async fn a_model_that_cannot_be_put_back_fails_the_run() {
    let mock = Mock::start(Like::MlServer, &["broken*"]);
    let summary = cycle(controller(&mock, churning()), 1).await;
    let is_about_it = |message: &str| message.contains("\"broken\" could not be left loaded");
    assert!(summary.findings.iter().any(|finding| is_about_it(&finding.message)), "{summary}");
}

#[tokio::test]
async fn a_response_that_is_not_the_protocols_is_no_success() {
    let mock = Mock::start(Like::MlServer, &["garbled*"]);
    let summary = infer(controller(&mock, Servers::default()), 3, 1).await;
    assert_eq!((summary.infer.count, summary.checks[&Kind::Protocol]), (0, Check::Found));
}

#[tokio::test]
async fn a_server_that_dies_is_a_disconnect_and_its_cycles_are_incomplete() {
    let mock = Mock::start(Like::Triton, &["a"]);
    mock.state().dies_after = Some(5);
    let builder = controller(&mock, churning()).timeout(std::time::Duration::from_secs(5));
    let summary = cycle(builder, 1000).await;
    let checks = [Kind::Disconnect, Kind::Incomplete].map(|kind| summary.checks[&kind]);
    assert_eq!(checks, [Check::Found; 2], "{summary}");
}

#[tokio::test]
async fn what_cannot_work_is_refused_at_the_start() {
    let mock = Mock::start(Like::Triton, &["resnet"]);
    let elsewhere = format!("{}/elsewhere", mock.url);
    for (builder, cause) in [
        (controller(&mock, Servers::default()), "none of its 1 models loaded"),
        (controller(&mock, churning()).model("resnt", 1), "the nearest is \"resnet\""),
        (controller(&mock, churning().pid(u32::MAX)), "no process 4294967295"),
        (controller(&mock, churning().metrics(&elsewhere).unwrap()), "HTTP 404"),
        (Controller::builder().worker(elsewhere.parse().unwrap()), "does not speak"),
    ] {
        let error = builder.build().unwrap().run(Stress::default()).await.unwrap_err();
        assert!(
            matches!(error, StartError::Refused { .. }) && error.to_string().contains(cause),
            "{error}"
        );
    }
    let mixed = controller(&mock, churning()).worker("127.0.0.1:1".parse().unwrap());
    assert_eq!(mixed.build().err().unwrap().setting(), "workers");
}

#[test]
fn cycles_end_a_run_on_clockwork_workers_too() {
    let worker = worker_sim::Simulator::builder().gpus(2).build().unwrap();
    let simulation = Controller::builder().model("resnet50_v2", 5).simulation([worker]).unwrap();
    let (summary, _) = simulation.run(Stress::builder().cycles(3).build().unwrap()).unwrap();
    assert_eq!(summary.verdict, Verdict::Pass);
    assert!(summary.gpus.iter().all(|gpu| (15..25).contains(&gpu.load.count)), "{summary}");
}
