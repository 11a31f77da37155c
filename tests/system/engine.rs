//! What the engine promises to any policy.

use std::time::Duration;

use stress_controller::{
    Action, Completion, Context, Controller, GpuId, ModelId, Outcome, Policy, Refused, Request,
    Residency, Status, Time,
    findings::Kind,
    report::{Summary, Verdict},
};

use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);
type Start = fn(&mut Context<'_, Script>, GpuId, ModelId) -> Result<(), Refused>;

/// Does one thing at the start, and writes down what it hears.
struct Script {
    start: Option<Start>,
    heard: Vec<String>,
}

impl Policy for Script {
    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        let model = cx.models().next().unwrap();
        self.heard.push(format!("ready {:?}", cx.gpu(gpu).residency(model)));
        self.start.take().map_or(Ok(()), |start| start(cx, gpu, model))
    }

    fn gpu_lost(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.heard
            .push(format!("lost {:?}", cx.submit(gpu, Action::load(cx.models().next().unwrap()))));
        Ok(())
    }

    fn completed(&mut self, _: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        self.heard.push(format!("{} {:?}", done.tag(), done.outcome()));
        Ok(())
    }

    fn residency_changed(
        &mut self,
        cx: &mut Context<'_, Self>,
        gpu: GpuId,
        model: ModelId,
    ) -> Result<(), Refused> {
        self.heard.push(format!("now {:?}", cx.gpu(gpu).residency(model)));
        Ok(())
    }

    fn timer(&mut self, cx: &mut Context<'_, Self>, token: u64) -> Result<(), Refused> {
        self.heard.push(format!("timer {token} at {:?}", cx.now() - cx.measured_from()));
        cx.record(Request::met(cx.measured_from()));
        Ok(())
    }

    fn finished(&mut self, cx: &mut Context<'_, Self>) {
        let (gpu, model) = (cx.gpus().next().unwrap(), cx.models().next().unwrap());
        assert_eq!(cx.submit(gpu, Action::load(model)), Err(Refused::Stopping));
    }
}

fn run(faults: &[&str], start: Start) -> (Summary, Vec<String>) {
    let builder =
        Controller::builder().model("resnet50_v2", 1).timeout(SECOND).duration(3 * SECOND);
    let (summary, script) =
        simulate(builder, [simulator(1, faults)], Script { start: Some(start), heard: Vec::new() });
    assert_eq!(script.heard[0], "ready Absent");
    (summary, script.heard[1..].to_vec())
}

#[test]
fn callbacks_get_their_own_completions_whatever_the_order() {
    let (_, heard) = run(&[], |cx, gpu, model| {
        cx.submit_then(gpu, Action::load(model), |me, cx, done| {
            assert_eq!(
                (cx.gpu(done.gpu()).residency(done.model()), done.device_time()),
                (Residency::Resident, cx.gpu(done.gpu()).profile(done.model()).load_time())
            );
            me.heard.push("loaded".into());
            Ok(())
        })?;
        assert_eq!(
            (cx.gpu(gpu).residency(model), cx.gpu(gpu).free_pages()),
            (Residency::Loading, Some(1369))
        );
        cx.submit_then(gpu, Action::infer(model), |me, _, done| {
            assert_eq!(done.outcome(), Outcome::Failed(Status::WEIGHTS_MISSING));
            me.heard.push(done.error_message().unwrap().into());
            Ok(())
        })?;
        cx.submit(gpu, Action::infer(model).earliest(cx.now() + 2 * SECOND).tag(7))
    });
    assert_eq!(heard, ["model 0 is not resident on GPU 0", "loaded", "7 Succeeded"]);
}

#[test]
fn an_expected_too_late_is_no_finding() {
    let (summary, heard) = run(&[], |cx, gpu, model| {
        cx.submit(gpu, Action::load(model))?;
        cx.submit(gpu, Action::evict(model).latest(cx.now() + MILLISECOND).may_be_late().tag(1))
    });
    assert_eq!(heard, ["0 Succeeded", "1 Failed(Status(61))"]);
    assert_eq!(
        (summary.verdict, summary.evict.errors, summary.actions.failed),
        (Verdict::Pass, 0, 1)
    );
}

#[test]
fn after_a_timeout_the_worker_is_asked_what_it_holds() {
    for (fault, settled) in [("drop:count=1", "now Resident"), ("hang", "now Absent")] {
        assert_eq!(
            run(&[fault], |cx, gpu, model| cx.submit(gpu, Action::load(model))).1,
            ["0 TimedOut", settled]
        );
    }
}

#[test]
fn a_disconnect_loses_each_action_once_and_the_state_is_read_afresh() {
    let (_, heard) = run(&["disconnect:from=5ms"], |cx, gpu, model| {
        cx.submit(gpu, Action::load(model).tag(1))?;
        cx.submit(gpu, Action::evict(model).tag(2))
    });
    assert_eq!(heard, ["1 Lost", "2 Lost", "lost Err(GpuGone)", "ready Resident"]);
}

#[test]
fn the_drain_is_bounded_and_loses_what_is_left() {
    let (summary, heard) = run(&[], |cx, gpu, model| {
        cx.submit(gpu, Action::load(model).earliest(Time::ZERO + 3600 * SECOND))
    });
    assert_eq!(
        (heard, summary.actions.lost, found(&summary)[0].0),
        (vec!["0 Lost".to_owned()], 1, Kind::Timeout)
    );
}

#[test]
fn timers_fire_in_order_and_requests_are_counted() {
    let (summary, heard) = run(&[], |cx, _, _| {
        [(2, 1), (1, 2), (2, 0)]
            .into_iter()
            .try_for_each(|(ms, token)| cx.set_timer(cx.now() + ms * MILLISECOND, token))
    });
    assert_eq!(heard, ["timer 2 at 1ms", "timer 1 at 2ms", "timer 0 at 2ms"]);
    let requests = summary.requests.unwrap();
    assert_eq!(
        (requests.offered, requests.met, requests.latency_ns.unwrap().max),
        (3, 3, 2_000_000)
    );
}

#[test]
fn a_refusal_that_is_passed_on_ends_the_run_as_incomplete() {
    let (summary, _) = run(&[], |cx, gpu, model| cx.submit(gpu, Action::infer(model).batch(17)));
    assert!(
        summary
            .findings
            .iter()
            .any(|finding| finding.kind == Kind::Incomplete
                && finding.message.contains("batch size"))
    );
    let (summary, _) =
        run(&[], |cx, _, _| (0..).try_for_each(|token| cx.set_timer(Time::MAX, token)));
    assert!(summary.findings.iter().any(|finding| finding.message.contains("limit of 1048576")));
}

#[test]
fn an_evict_that_fails_with_a_loads_status_leaves_residency_in_doubt() {
    let (_, heard) = run(&["errors:rate=1,status=53,action=evict"], |cx, gpu, model| {
        cx.submit_then(gpu, Action::load(model), |_, cx, done| {
            cx.submit(done.gpu(), Action::evict(done.model()))
        })
    });
    assert_eq!(heard, ["0 Failed(Status(53))", "now Resident"]);
}
