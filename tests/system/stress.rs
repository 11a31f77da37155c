//! The stress policy and its statistics, in virtual time.

use std::collections::BTreeSet;

use stress_controller::{
    ActionKind, Controller, Observer, StartError,
    policies::{Stress, StressBuilder},
    print::{Format, Printer},
    report::{Summary, Verdict},
};

use crate::support::*;

fn run(model: &str, copies: u32, pages: u32, policy: StressBuilder) -> Summary {
    let builder = Controller::builder().warmup(SECOND).duration(4 * SECOND).model(model, copies);
    let summary =
        simulate(builder, [simulator(1, &[]).cache_pages(pages)], policy.build().unwrap()).0;
    assert_eq!((summary.verdict, summary.actions.failed), (Verdict::Pass, 0), "{summary}");
    summary
}

#[test]
fn the_default_run_fills_both_lanes_and_its_figures_add_up() {
    let tape = Tape::default();
    let summary = stress(usual().observer(tape.clone()), simulator(2, &[]));
    assert_eq!(
        (summary.verdict, summary.measured_ns, found(&summary)),
        (Verdict::Pass, 10_000_000_000, vec![])
    );
    for (stats, time_ns) in [(&summary.load, 8.31e6), (&summary.infer, 2.73e6)] {
        assert!(
            (stats.per_second.unwrap() * time_ns / 2e9 - 1.0).abs() < 0.001
                && (stats.efficiency.unwrap() - 1.0).abs() < 0.001
        );
        assert_eq!(
            (stats.profiled_ns, stats.exec_ns.as_ref().unwrap().p99),
            (Some(time_ns), Some(time_ns as u64))
        );
        assert_eq!(
            stats.e2e_ns.as_ref().unwrap().mean,
            2.0 * time_ns,
            "two are always outstanding"
        );
    }
    let parts = summary.breakdown.infer.as_ref().unwrap();
    assert_eq!(
        (parts.network_ns, parts.queue_ns, parts.exec_ns),
        (Some(50e3), Some(2.68e6), 2.73e6)
    );

    let intervals = tape.intervals();
    assert_eq!(
        (intervals.len(), intervals.iter().map(|interval| interval.infer.count).sum::<u64>()),
        (10, summary.infer.count)
    );
    assert_eq!(
        summary.gpus.iter().map(|gpu| gpu.load.count).sum::<u64>(),
        summary.models[0].load.count
    );
    let models_of = |kind| {
        tape.records()
            .into_iter()
            .filter(move |record| record.kind == kind && record.gpu == Some(0))
            .map(|record| record.model.unwrap().index())
    };
    assert!(
        models_of(ActionKind::EvictWeights)
            .eq((0..40).cycle().take(models_of(ActionKind::EvictWeights).count())),
        "the oldest goes first"
    );
    assert_eq!(models_of(ActionKind::Infer).collect::<BTreeSet<_>>().len(), 40);
}

#[test]
fn the_clockwork_format_has_the_originals_lines() {
    let tape = Tape::default();
    stress(
        usual().timeout(20 * SECOND).observer(tape.clone()),
        simulator(2, &["hang:gpu=1,action=infer"]),
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    Printer::new(Format::Clockwork, file.reopen().unwrap()).interval(&tape.intervals()[0]);
    let text = std::fs::read_to_string(file.path()).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let load = "LoadWeights W0 GPU0 errors=0 profiled=8310000 min=8310000 max=8310000 mean=8310000.00 e2e=16620000.00 e2emax=16620000 throughput=120.00 efficiency=1.00";
    assert_eq!((lines.len(), lines[0], lines[3]), (4, load, "Infer W0 GPU1 errors=0 throughput=0"));
}

#[test]
fn a_single_copy_cycles_through_load_infers_and_evict() {
    let summary = run("resnet50_v2", 1, 1376, Stress::builder());
    assert!(summary.load.count > 280 && summary.load.count.abs_diff(summary.evict.count) <= 1);
    assert!(summary.infer.count.abs_diff(2 * summary.load.count) <= 2);
}

#[test]
fn neither_lane_starves_the_other() {
    // Infers far slower than loads, then far more of them outstanding than there are models.
    let slow_infers = run("resnet50_v2", 40, 1376, Stress::builder().batch(16).max_infers(8));
    let wide = run("resnet50_v2", 40, 1376, Stress::builder().max_infers(500));
    let few = run("resnet50_v2", 2, 1376, Stress::builder().max_infers(5).max_loads(9));
    for (summary, least_load) in [(slow_infers, 0.95), (wide, 0.9), (few, 0.3)] {
        assert!(
            summary.infer.efficiency > Some(0.98) && summary.load.efficiency > Some(least_load),
            "{summary}"
        );
    }
}

#[test]
fn a_small_cache_lowers_the_limit_and_says_so() {
    for (pages, note) in [(7, "from 20 to 0"), (14, "from 20 to 1"), (70, "from 20 to 8")] {
        let summary = run("resnet50_v2", 40, pages, Stress::builder());
        assert!(
            summary.notes[0].contains(note)
                && summary.load.count > 200
                && summary.infer.count > 400,
            "{summary}"
        );
    }
}

#[test]
fn each_lane_can_run_alone() {
    let loads = run("resnet50_v2", 40, 1376, Stress::builder().infers(false));
    assert!(
        loads.load.efficiency > Some(0.99)
            && loads.infer.count == 0
            && loads.infer.exec_ns.is_none()
    );
    let infers = run("resnet50_v2", 40, 70, Stress::builder().churn(false));
    assert!(infers.infer.efficiency > Some(0.99) && infers.load.count + infers.evict.count == 0);
}

#[test]
fn errors_are_retried_with_backoff_and_work_resumes() {
    let tape = Tape::default();
    let summary =
        stress(usual().observer(tape.clone()), simulator(1, &["errors:rate=1,from=2s,for=5s"]));
    assert!(summary.actions.failed < 150, "{summary}");
    assert!(tape.intervals().last().is_some_and(
        |last| last.infer.efficiency > Some(0.99) && last.load.efficiency > Some(0.99)
    ));
}

#[test]
fn what_cannot_run_does_not_start() {
    for (builder, worker, expected) in [
        (ten_seconds().model("vgg", 1), simulator(1, &[]), "refused model \"vgg\" with status 41"),
        (usual().largest_batch(17), simulator(1, &[]), "batches of up to 16, not 17"),
        (usual(), simulator(1, &[]).cache_pages(6), "has 6 cache pages on GPU 0"),
        (
            usual(),
            simulator(1, &["freeze"]),
            "cannot reach worker sim-0: it took the connection but did not answer",
        ),
    ] {
        let error: StartError = builder
            .simulation([worker.build().unwrap()])
            .unwrap()
            .run(Stress::default())
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    let trace = |seed| {
        let tape = Tape::default();
        stress(
            usual().duration(SECOND).observer(tape.clone()),
            simulator(2, &["jitter", "errors"]).seed(seed),
        );
        tape.records()
    };
    assert!(trace(1) == trace(1) && trace(1) != trace(2));
}

#[test]
fn a_window_that_cannot_drain_within_the_timeout_is_lowered() {
    let policy = Stress::builder().max_infers(1000).build().unwrap();
    let summary = simulate(usual().timeout(SECOND), [simulator(1, &[])], policy).0;
    assert!(
        summary.findings.is_empty() && summary.notes[0].contains("from 1000 to 183"),
        "{summary}"
    );
}

#[test]
fn the_summary_so_far_comes_early_and_then_each_minute() {
    struct Checkpoints(std::sync::mpsc::Sender<(u64, Verdict)>);
    impl Observer for Checkpoints {
        fn checkpoint(&mut self, summary: &Summary) {
            self.0.send((summary.measured_ns / 1_000_000_000, summary.verdict)).unwrap();
        }
    }
    let (sender, seen) = std::sync::mpsc::channel();
    stress(usual().duration(210 * SECOND).observer(Checkpoints(sender)), simulator(1, &[]));
    let expected = [5, 10, 20, 40, 80, 140, 200].map(|second| (second, Verdict::Incomplete));
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), expected);
}
