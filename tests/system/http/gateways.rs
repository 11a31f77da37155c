//! Servers behind gateways, and servers that lack parts of the protocol.

use std::time::Duration;

use stress_controller::{
    findings::{Check, Kind, Thresholds},
    http::Servers,
    policies::{Arrival, OpenLoop},
    report::{Summary, Verdict},
};

use super::{
    churning, controller, cycle, failures, infer,
    mock::{Like, Mock},
};

/// 200 requests at once, for each of the mock's models in turn.
async fn offer(mock: &Mock, thresholds: Thresholds) -> Summary {
    let models = mock.state().models.len() as u32;
    let arrivals =
        (0..200).map(move |number| Arrival::after(Duration::ZERO).model(number % models));
    let builder = controller(mock, Servers::default()).thresholds(thresholds);
    let builder = builder.timeout(Duration::from_secs(600));
    builder.build().unwrap().run(OpenLoop::replaying(arrivals).build().unwrap()).await.unwrap().0
}

#[tokio::test]
async fn shed_load_is_a_miss_and_no_error() {
    for status in [429, 503] {
        let mock = Mock::start(Like::Triton, &["half-shed*"]);
        mock.state().shed_status = status;
        let summary = offer(&mock, Thresholds::default()).await;
        let requests = summary.requests.as_ref().unwrap();
        assert_eq!((requests.met, requests.missed, summary.actions.shed), (100, 100, 100));
        assert_eq!(summary.infer.errors, 0);
        assert_ne!(summary.checks[&Kind::ActionErrors], Check::Found, "{summary}");

        // With no requests to miss, it is an error still.
        let summary = infer(controller(&mock, Servers::default()), 4, 1).await;
        assert_eq!(failures(&summary), [(Kind::ActionErrors, None)]);
    }
}

#[tokio::test]
async fn a_model_that_is_always_turned_away_is_not_tested() {
    let mock = Mock::start(Like::Triton, &["a*", "all-shed*"]);
    mock.state().shed_status = 429;
    let summary = offer(&mock, Thresholds::default()).await;
    assert!(failures(&summary).contains(&(Kind::Incomplete, Some("all-shed"))), "{summary}");
}

#[tokio::test]
async fn a_server_that_stays_unavailable_is_not_shedding() {
    let mock = Mock::start(Like::Triton, &["all-shed*"]);
    mock.state().shed_status = 503;
    let mut thresholds = Thresholds::default();
    thresholds.stall = Duration::from_secs(1);
    let summary = offer(&mock, thresholds).await;
    assert_eq!(summary.checks[&Kind::ActionErrors], Check::Found, "{summary}");
}

#[tokio::test]
async fn a_server_with_no_index_is_unloaded_only_if_it_is_said_to_reload() {
    let mock = Mock::start(Like::KServe, &["a*"]);
    let summary = infer(controller(&mock, churning()).model("a", 1), 1, 1).await;
    assert!(summary.notes[0].contains("--can-reload") && mock.state().commands.is_empty());

    let summary = cycle(controller(&mock, churning().can_reload(true)).model("a", 1), 2).await;
    assert_eq!((summary.verdict, mock.loaded()), (Verdict::Pass, vec!["a".into()]));
    assert!(mock.state().models["a"].loads >= 2);
}

#[tokio::test]
async fn a_server_may_answer_an_unknown_url_with_400() {
    let mock = Mock::start(Like::OpenVino, &["a*"]);
    let summary = infer(controller(&mock, churning().can_reload(true)).model("a", 1), 9, 1).await;
    assert_eq!((summary.infer.count, summary.verdict), (9, Verdict::Pass));
    assert!(summary.notes[0].contains("gets Infers only"), "{:?}", summary.notes);
}

#[tokio::test]
async fn a_refused_input_gets_advice_that_names_the_flag() {
    let mock = Mock::start(Like::Triton, &["picky*"]);
    let summary = infer(controller(&mock, Servers::default()), 1, 1).await;
    assert!(summary.notes[0].contains("real requests with --input"), "{:?}", summary.notes);

    let handle = controller(&mock, Servers::default()).build().unwrap().connect().await.unwrap();
    let large = stress_controller::Action::infer(handle.models()[0]).input(vec![b' '; 65 << 20]);
    handle.submit(handle.gpus()[0], large).unwrap().await;
    let notes = handle.finish().await.notes;
    assert!(notes[0].contains("64 MiB unless --http-max-input-size"), "{notes:?}");
}
