//! The async handle, the mailbox and the stopper, over real sockets.

use std::collections::HashSet;

use stress_controller::{
    Action, Builder, Controller, Outcome, Policy, Refused, Residency, findings::Kind,
    policies::Stress, report::Verdict,
};
use worker_sim::Server;

use crate::support::*;

fn serve(faults: &[&str]) -> (Server, impl Fn() -> Builder) {
    let server = simulator(1, faults).build().unwrap().listen("127.0.0.1:0").unwrap();
    let address = server.address();
    (server, move || Controller::builder().worker(address.into()).timeout(60 * SECOND))
}

#[tokio::test]
async fn a_later_run_adopts_its_own_models_and_evicts_the_rest() {
    let (_server, builder) = serve(&[]);
    let handle = builder()
        .model("zero", 2)
        .model("resnet18_v2", 1)
        .build()
        .unwrap()
        .connect()
        .await
        .unwrap();
    let gpu = handle.gpus()[0];
    for model in handle.models() {
        assert!(handle.submit(gpu, Action::load(model)).unwrap().await.is_ok());
    }
    let infer = Action::infer(handle.models()[0]).batch(2).input(vec![1; 128]);
    assert_eq!(handle.submit(gpu, infer.clone()).unwrap().await.output().len(), 128);
    assert_eq!(handle.finish().await.verdict, Verdict::Pass);
    assert_eq!(handle.submit(gpu, infer).unwrap_err(), Refused::Stopping);

    let handle = builder().model("zero", 3).build().unwrap().connect().await.unwrap();
    let held: Vec<_> =
        handle.models().into_iter().map(|model| handle.residency(gpu, model)).collect();
    assert_eq!(held, [Residency::Resident, Residency::Resident, Residency::Absent]);
    assert!(handle.finish().await.notes[0].contains("evicting models"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tasks_on_several_threads_each_get_their_own_results() {
    let (_server, builder) = serve(&[]);
    let handle = builder().model("zero", 1).build().unwrap().connect().await.unwrap();
    let (gpu, model) = (handle.gpus()[0], handle.models()[0]);
    assert!(handle.submit(gpu, Action::load(model)).unwrap().await.is_ok());
    let outputs_of = |input: u8| {
        let handle = handle.clone();
        tokio::spawn(async move {
            let mut outputs = HashSet::new();
            for _ in 0..200 {
                let infer = Action::infer(model).input(vec![input; 64]);
                outputs.insert(handle.submit(gpu, infer).unwrap().await.output().to_vec());
            }
            outputs
        })
    };
    let mut all = HashSet::new();
    for task in [1, 2, 3, 4, 5, 6, 7, 8].map(outputs_of) {
        let outputs = task.await.unwrap();
        assert_eq!(outputs.len(), 1);
        all.extend(outputs);
    }
    let actions = handle.finish().await.actions;
    assert_eq!((all.len(), actions.succeeded), (8, actions.sent));
}

#[tokio::test]
async fn a_future_completes_when_its_worker_dies() {
    let (server, builder) = serve(&["hang"]);
    let handle = builder().model("zero", 1).build().unwrap().connect().await.unwrap();
    let (gpu, load) = (handle.gpus()[0], Action::load(handle.models()[0]));
    let submitted = handle.submit(gpu, load.clone()).unwrap();
    drop(server);
    assert_eq!(submitted.await.outcome(), Outcome::Lost);
    assert_eq!(handle.submit(gpu, load).unwrap_err(), Refused::GpuGone);
    assert_eq!(found(&handle.finish().await)[0], (Kind::Disconnect, None));
}

#[test]
fn a_future_completes_when_the_controllers_runtime_is_dropped() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let ((_server, builder), first) = (serve(&["hang"]), runtime());
    let handle = first.block_on(builder().model("zero", 1).build().unwrap().connect()).unwrap();
    let submitted = handle.submit(handle.gpus()[0], Action::load(handle.models()[0])).unwrap();
    drop(first);
    assert_eq!(runtime().block_on(submitted).outcome(), Outcome::Lost);
    assert_eq!(runtime().block_on(handle.finish()).verdict, Verdict::Fail);
}

#[tokio::test]
async fn messages_reach_the_policy_in_order() {
    struct Collect(Vec<u32>);
    impl Policy for Collect {}

    let (_server, builder) = serve(&[]);
    let run = builder().model("zero", 1).build().unwrap().run(Collect(Vec::new()));
    let (mailbox, late) = (run.mailbox(), run.mailbox());
    std::thread::spawn(move || {
        for number in 0..100 {
            let message =
                move |policy: &mut Collect, cx: &mut stress_controller::Context<'_, Collect>| {
                    policy.0.push(number);
                    if number == 99 {
                        cx.finish();
                    }
                    Ok(())
                };
            mailbox.send(message).unwrap();
        }
    });
    assert_eq!(run.await.unwrap().1.0, (0..100).collect::<Vec<_>>());
    assert_eq!(late.send(|_, _| Ok(())), Err(Refused::Stopping));
}

#[tokio::test]
async fn a_timed_run_that_is_stopped_drains_and_is_incomplete() {
    let (_server, builder) = serve(&[]);
    let controller = builder().model("resnet50_v2", 4).duration(3600 * SECOND).build().unwrap();
    let (stopper, run) = (controller.stopper(), controller.run(Stress::default()));
    let stop = move |_: &mut Stress, _: &mut stress_controller::Context<'_, Stress>| {
        stopper.stop();
        Ok(())
    };
    run.mailbox().send(stop).unwrap();
    let (summary, _) = run.await.unwrap();
    assert!(found(&summary).contains(&(Kind::Incomplete, None)));
    assert!(summary.actions.sent >= 4 && summary.actions.succeeded == summary.actions.sent);
}
