//! Searches and stored runs, against a simulated V100 that serves 366 Infers a second.

use std::time::Duration;

use stress_controller::{
    Controller,
    policies::{Arrivals, OpenLoop, Stress},
    report::Verdict,
};
use stress_report::{Error, RunWriter, Search, SearchSettings, StoredRun};
use worker_sim::Simulator;

fn highest_rate(slo_ms: u64, percentile: f64, arrivals: &str) -> f64 {
    let (slo, mut settings) = (Duration::from_millis(slo_ms), SearchSettings::default());
    (settings.percentile, settings.precision) = (percentile, 0.01);
    let mut search = Search::new(slo, &settings).unwrap();
    while let Some(probe) = search.next_probe() {
        assert_eq!(search.verdict(), Verdict::Incomplete);
        let arrivals: Arrivals = arrivals.parse().unwrap();
        let policy = OpenLoop::at_rate(probe.rate()).arrivals(arrivals).slo(slo).preload(true);
        let builder = Controller::builder().model("resnet50_v2", 2).warmup(Duration::from_secs(1));
        let worker = Simulator::builder().build().unwrap();
        let simulation = probe.attach(builder).simulation([worker]).unwrap();
        probe.stop_with(simulation.stopper());
        search.record(probe, &simulation.run(policy.build().unwrap()).unwrap().0);
    }
    assert_eq!(search.verdict(), Verdict::Pass, "{search}");
    search.rate().unwrap()
}

#[test]
fn a_search_ends_just_under_what_the_gpu_can_serve() {
    for (slo_ms, percentile, arrivals, bounds) in [
        // Even arrivals never queue below the GPU's own rate, and 1% may be shed above it.
        (15, 99.0, "constant", 363.0..=370.0),
        // Half of 600 a second would be in time, with the rest shed. That must not pass.
        (40, 50.0, "poisson", 362.0..=374.0),
        (15, 99.0, "poisson", 235.0..=260.0),
    ] {
        let rate = highest_rate(slo_ms, percentile, arrivals);
        assert!(bounds.contains(&rate), "{rate} for p{percentile} of {arrivals} in {slo_ms} ms");
    }
}

#[test]
fn a_search_refuses_settings_that_cannot_work() {
    type Change = fn(&mut SearchSettings);
    let changes: [(&str, Change); 5] = [
        ("percentile", |settings| settings.percentile = 0.99),
        ("confidence", |settings| settings.confidence = 100.0),
        ("precision", |settings| settings.precision = f64::NAN),
        ("max-rate", |settings| settings.max_rate = f64::NAN),
        ("probe-cap", |settings| settings.probe_cap = Some(Duration::ZERO)),
    ];
    for (expected, change) in changes {
        let mut settings = SearchSettings::default();
        change(&mut settings);
        let error = Search::new(Duration::from_millis(15), &settings).unwrap_err();
        assert!(matches!(error, Error::Setting { setting, .. } if setting == expected), "{error}");
    }
    assert!(Search::new(Duration::ZERO, &SearchSettings::default()).is_err());
}

#[test]
fn a_run_reads_back_as_it_was_and_is_replaced_only_when_asked() {
    let folder = tempfile::tempdir().unwrap();
    let run = |writer: RunWriter, seconds| {
        let builder = Controller::builder().model("resnet50_v2", 4).observer(writer);
        let builder = builder.duration(Duration::from_secs(seconds));
        let simulation = builder.simulation([Simulator::builder().build().unwrap()]).unwrap();
        simulation.run(Stress::default()).unwrap().0
    };
    run(RunWriter::create(&folder, &()).unwrap(), 1);
    assert!(matches!(RunWriter::create(&folder, &()), Err(Error::AlreadyThere { .. })));
    assert!(RunWriter::overwrite(&folder, &"no map").is_err());

    let summary = run(RunWriter::overwrite(&folder, &()).unwrap(), 2);
    let mut intervals = 0;
    let stored = StoredRun::read_with(&folder, |_| intervals += 1).unwrap();
    assert_eq!((stored.summary(), intervals), (Some(&summary), 2));
    assert!(
        stored.report_html() == std::fs::read_to_string(folder.path().join("report.html")).unwrap()
    );
}
