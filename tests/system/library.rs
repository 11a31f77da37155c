//! What someone who writes a controller of their own can do.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use stress_controller::{
    Action, Completion, Context, Controller, GpuEvent, GpuId, Policy, Refused, Time,
    findings::{Check, Conclusion, Detector, Finding, Kind},
    policies::Stress,
    report::{GpuStatus, Verdict},
};

use crate::support::*;

/// Finds any action that took over 20 ms on the device.
#[derive(Default)]
struct Spikes(BTreeMap<GpuId, Duration>);

impl Detector for Spikes {
    fn observe(&mut self, done: &Completion) {
        let longest = self.0.entry(done.gpu()).or_default();
        *longest = done.device_time().unwrap_or_default().max(*longest);
    }

    fn conclude(&self, gpu: GpuId) -> Conclusion {
        match self.0.get(&gpu) {
            Some(time) if time.as_millis() > 20 => Conclusion::Found(vec![Finding::new("a spike")]),
            _ => Conclusion::Passed,
        }
    }
}

#[test]
fn a_detector_of_ones_own_joins_the_verdict_and_cannot_pass_an_idle_gpu() {
    let builder = usual().detector(Spikes::default);
    let summary = stress(builder.clone(), simulator(2, &["slow:gpu=1,count=1,by=1000%,from=5s"]));
    assert_eq!((found(&summary), summary.verdict), (vec![(Kind::Custom, Some(1))], Verdict::Fail));
    assert_eq!(summary.gpus[1].status, GpuStatus::Fail);
    assert_eq!(stress(builder.clone(), simulator(2, &[])).checks[&Kind::Custom], Check::Passed);
    let hung = stress(builder, simulator(2, &["hang:gpu=1"]));
    assert_eq!(
        (hung.checks[&Kind::Custom], hung.coverage[&Kind::Custom].tested),
        (Check::NotTested, 1)
    );
}

#[test]
fn clones_of_a_builder_share_its_observers() {
    let tape = Tape::default();
    let builder = usual().duration(2 * SECOND).observer(tape.clone());
    assert_eq!(stress(builder.clone(), simulator(1, &[])), stress(builder, simulator(1, &[])));
    assert_eq!(tape.intervals().len(), 4);
}

#[test]
fn async_code_runs_in_virtual_time_and_hears_of_its_gpus() {
    let builder = Controller::builder()
        .model("resnet50_v2", 1)
        .require("figures.returns==2".parse().unwrap());
    let worker = simulator(1, &["disconnect:from=1h,for=1s"]).build().unwrap();
    let simulation = builder.simulation([worker]).unwrap();
    let (summary, mut events) = simulation
        .run_async(async |handle| {
            let (gpu, model, mut events) = (handle.gpus()[0], handle.models()[0], handle.events());
            assert_eq!(
                (handle.free_pages(gpu), &*handle.facts(gpu)["name"]),
                (Some(1376), "Simulated V100")
            );
            assert!(handle.submit(gpu, Action::load(model)).unwrap().await.is_ok());
            assert_eq!(handle.free_pages(gpu), Some(1369));
            handle.sleep_until(Time::ZERO + 60 * SECOND).await.unwrap();
            assert_eq!(handle.now().to_string(), "60.000s");
            assert_eq!(events.next().await, Some(GpuEvent::Lost(gpu)));
            assert_eq!(format!("{:.0}", handle.now()), "3600s");
            assert_eq!(events.next().await, Some(GpuEvent::Ready(gpu)));
            handle.set_figure("returns", 1.0);
            events
        })
        .unwrap();
    assert_eq!(
        (summary.figures["returns"], summary.checks[&Kind::Requirement]),
        (1.0, Check::Found)
    );
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(events.next()), None);
}

#[test]
fn a_sleep_ends_with_the_run() {
    let simulation = usual().simulation([simulator(1, &[]).build().unwrap()]).unwrap();
    let (_, slept) =
        simulation.run_async(async |handle| handle.sleep_until(Time::MAX).await).unwrap();
    assert_eq!(slept, Err(Refused::Stopping));
}

#[test]
fn timers_take_closures_and_can_be_cancelled_until_they_run() {
    struct Fired(Vec<u32>);
    impl Policy for Fired {
        fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
            let mut at = cx.now();
            at += SECOND;
            let note = |number| {
                move |me: &mut Self, _: &mut Context<'_, Self>| {
                    me.0.push(number);
                    Ok(())
                }
            };
            let (first, early) = (cx.set_timer_then(at, note(1))?, cx.set_timer_then(at, note(2))?);
            assert!(cx.cancel_timer(early) && !cx.cancel_timer(early));
            let later = Arc::new(Mutex::new(None));
            let known = later.clone();
            cx.set_timer_then(at, move |_, cx| {
                assert!(!cx.cancel_timer(first) && cx.cancel_timer(known.lock().unwrap().unwrap()));
                Ok(())
            })?;
            *later.lock().unwrap() = Some(cx.set_timer_then(at, note(3))?);
            cx.set_timer_then(at + SECOND, note(4)).map(drop)
        }
    }
    assert_eq!(simulate(usual(), [simulator(1, &[])], Fired(Vec::new())).1.0, [1, 4]);
}

#[test]
fn the_stress_policys_batch_needs_no_second_setting() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("wide.measurements"),
        "weights=1000000; b1=1000000; b64=9000000;",
    )
    .unwrap();
    let run = |model| {
        let worker = simulator(1, &[]).model_dir(folder.path()).build().unwrap();
        let simulation = ten_seconds().model(model, 4).simulation([worker]).unwrap();
        simulation.run(Stress::builder().batch(64).build().unwrap())
    };
    assert_eq!(run("wide").unwrap().0.infer.profiled_ns, Some(9e6));
    assert!(run("resnet50_v2").unwrap_err().to_string().contains("batches of up to 16, not 64"));
}
