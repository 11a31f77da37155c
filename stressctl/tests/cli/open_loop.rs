//! Load at a rate or from a trace, and the search for the highest rate.

use crate::support::{read_json, stressctl, worker};

#[test]
fn every_request_at_a_rate_is_accounted_for() {
    let folder = tempfile::tempdir().unwrap();
    let ran = stressctl(
        folder.path(),
        "--rate 100 --arrivals constant --slo 5s --copies 3 --warmup 0s --duration 2s --out run",
    )
    .expect(0);
    assert!(ran.stdout.contains("met: 200 of 200 requests"), "{}", ran.stdout);
    let summary = read_json(folder.path().join("run/summary.json"));
    assert_eq!(summary["requests"]["offered_per_second"], 100.0);
    assert!(summary["requests"]["cold_starts"].as_u64() >= Some(3));
    assert_eq!(summary["settings"]["arrivals"], "constant");
}

#[test]
fn a_trace_is_replayed_to_its_end_or_for_the_duration() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rows.csv"), "timestamp\n100\n0\n10\n20\n70\n").unwrap();
    std::fs::write(folder.path().join("counts.csv"), "HashFunction,1,2\nf,30,5\ng,0,7\n").unwrap();
    for (flags, offered) in [
        ("rows.csv --speed 50", 5),
        ("rows.csv --speed 50 --duration 1s", 3),
        ("rows.csv --speed 50 --warmup 100ms --duration 1h", 4),
        ("counts.csv --speed 60", 42),
    ] {
        stressctl(folder.path(), &format!("--trace {flags} --out run --overwrite")).expect(0);
        let requests = &read_json(folder.path().join("run/summary.json"))["requests"];
        assert_eq!(
            (&requests["offered"], &requests["met"]),
            (&offered.into(), &offered.into()),
            "{flags}"
        );
    }
}

#[test]
fn named_columns_are_reported_and_stored() {
    let folder = tempfile::tempdir().unwrap();
    let rows = "gmt_create,svc,n,region\n2024-03-01 9:00:00,a,3,x\n2024-03-01 9:01:00,b,4,x\n";
    std::fs::write(folder.path().join("t.csv"), rows).unwrap();
    let refusal = stressctl(folder.path(), "--trace t.csv").expect(2).stderr;
    assert!(refusal.contains("--time-column") && refusal.contains(r#""gmt_create", "svc", "n""#));

    let config = "trace = 't.csv'\nspeed = 120\ntime-column = 'gmt_create'\nmodel-column = 'svc'\n";
    std::fs::write(folder.path().join("t.toml"), config).unwrap();
    let understood = "the trace has 7 requests for 2 models over 2m, and takes 1s 1ms at this \
        speed: times from \"gmt_create\" (dates); models from \"svc\"; counts from \"n\", each \
        spread over 1m (--count-interval); columns left out: \"region\"\n";
    for flags in ["t.toml --count-column n", "run/summary.json"] {
        let ran =
            stressctl(folder.path(), &format!("--config {flags} --out run --overwrite")).expect(0);
        assert!(ran.stderr.contains(understood), "{}", ran.stderr);
        assert_eq!(read_json(folder.path().join("run/summary.json"))["requests"]["offered"], 7);
    }
}

#[test]
fn mistakes_are_named_before_anything_starts() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bad.csv"), "timestamp\n1\nlater\n").unwrap();
    for (flags, expected) in [
        ("--rate 0", "--rate: the rate must be"),
        ("--rate NaN", "--rate: the rate must be"),
        ("--rate 5 --arrivals gamma:0", "gamma:CV"),
        ("--rate 5 --popularity zipf", "zipf:S"),
        ("--rate 5 --slo 1m", "raise --timeout"),
        ("--rate 5 --max-resident 0", "--max-resident"),
        ("--rate 5 --speed 2", "--speed"),
        ("--time-column at", "--trace"),
        ("--arrivals constant", "add --rate or --trace"),
        ("--slo 15ms --no-infer", "an SLO is for Infers"),
        ("--trace bad.csv", "line 3: the timestamp \"later\""),
        ("--trace bad.csv --speed 0", "--speed must be"),
        ("--trace missing.csv", "cannot read it"),
        ("search", "needs an --slo"),
        ("search --slo 15ms --percentile 0.99", "from 50 to 99.999"),
        ("search --slo 1s --probe-cap 5s", "100 SLOs"),
        ("search --slo 15ms --min-rate 9 --max-rate 8", "--max-rate must be from 9"),
    ] {
        let ran = stressctl(folder.path(), &format!("{flags} --out run")).expect(2);
        assert!(ran.stderr.contains(expected), "{flags}: {}", ran.stderr);
        assert!(!folder.path().join("run").exists(), "{flags}");
    }
}

#[test]
fn a_search_never_passes_more_than_the_gpu_can_serve() {
    // Half of 600 a second would be in time, with the rest shed, on a GPU that serves 366. A
    // busy machine lowers the rate, so stress-report holds it to a lower bound in virtual time.
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(1, &[]));
    let flags =
        "--slo 40ms --percentile 50 --copies 2 --start-rate 150 --precision 100% --out found";
    let ran = stressctl(folder.path(), &format!("search --workers {} {flags}", worker.address()))
        .expect(0);
    let search = read_json(folder.path().join("found/search.json"));
    assert!(search["rate"].as_f64().unwrap() <= 366.0, "{}", ran.stdout);
    let probes = search["probes"].as_array().unwrap();
    assert!(probes.iter().all(|probe| probe["measured_ns"].as_u64() >= Some(4_000_000_000)));
    assert_eq!(ran.stdout.matches("/s  ").count(), probes.len(), "{}", ran.stdout);
    assert!(
        std::fs::read_to_string(folder.path().join("found/search.svg")).unwrap().contains("p99")
    );
}

#[test]
fn a_search_says_when_no_rate_passes() {
    let folder = tempfile::tempdir().unwrap();
    let line = "search --slo 1ms --copies 1 --min-rate 125 --out none";
    let ran = stressctl(folder.path(), line).expect(1);
    assert!(ran.stdout.contains("no rate passes") && ran.stderr.contains("cannot meet an SLO"));
    let search = read_json(folder.path().join("none/search.json"));
    assert!(search["rate"].is_null());
    assert_eq!(
        (&search["probes"][0]["rate"], &search["probes"][1]["rate"]),
        (&250.0.into(), &125.0.into())
    );
    assert!(stressctl(folder.path(), line).expect(2).stderr.contains("--overwrite"));
}

#[test]
fn a_search_says_when_the_controller_was_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let line =
        "search --slo 10ms --model zero --start-rate 1e7 --min-rate 1e7 --timeout 1s --out bound";
    let ran = stressctl(folder.path(), line).expect(1);
    assert!(ran.stdout.contains("the controller was the limit"), "{}", ran.stdout);
    assert_eq!(read_json(folder.path().join("bound/search.json"))["limit"], "controller");
}
