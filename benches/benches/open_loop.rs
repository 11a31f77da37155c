//! How closely the open loop keeps its schedule, beside a thread that only sleeps, and how soon a
//! day's trace starts, beside a loop that only adds up its numbers.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Write},
    process::Stdio,
    time::{Duration, Instant},
};

use benches::{
    is_wanted, median,
    process::{self, Running, pin},
};
use serde_json::Value;

const RATE: u32 = 10_000;
const FUNCTIONS: u32 = 50_000;
const MINUTES: u32 = 1440;

/// The summary of a run against a simulated worker on the other core.
fn run(flags: &[&str]) -> Value {
    pin(1);
    let (_simulator, addresses) = Running::simulator(1, 8);
    pin(0);
    let (folder, mut command) = (tempfile::tempdir().unwrap(), process::stressctl());
    command.args(["--model", "zero", "--workers", &addresses[0].to_string()]).args(flags);
    command.arg("--out").arg(folder.path()).stdout(Stdio::null()).stderr(Stdio::null());
    assert!(command.status().unwrap().success());
    serde_json::from_slice(&std::fs::read(folder.path().join("summary.json")).unwrap()).unwrap()
}

fn pacing() {
    let lag_us = |summary: &Value, at| summary["requests"]["lag_ns"][at].as_f64().unwrap() / 1e3;
    let offer = || run(&["--rate", &RATE.to_string(), "--warmup", "0s", "--duration", "3s"]);
    let summary = median(3, offer, |summary| lag_us(summary, "p50"));
    let cpu_ns =
        ["cpu_user_ns", "cpu_system_ns"].map(|key| summary["controller"][key].as_f64().unwrap());

    let mut due = Instant::now();
    let sleep = || {
        due += Duration::from_secs(1) / RATE;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        due.elapsed().as_secs_f64() * 1e6
    };
    let (ours, bare) = (lag_us(&summary, "p50"), median(RATE as usize, sleep, |&us| us));
    println!(
        "pacing lag at {RATE}/s: p50 {ours:.1} us, {:.2}x a sleeping thread's {bare:.1} us; p99 {:.0} us; {:.0}% of a core",
        ours / bare,
        lag_us(&summary, "p99"),
        100.0 * cpu_ns.iter().sum::<f64>() / 3e9
    );
}

fn trace() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut csv = BufWriter::new(file.as_file());
    write!(csv, "HashOwner,HashApp,HashFunction,Trigger").unwrap();
    (1..=MINUTES).for_each(|minute| write!(csv, ",{minute}").unwrap());
    // No count is 0, which is harder than the real trace, where most are.
    for function in 0..FUNCTIONS {
        write!(csv, "\n{0:064x},{0:064x},{0:064x},http", function).unwrap();
        let most = if function % 100 == 0 { 1000 } else { 12 };
        (0..MINUTES)
            .for_each(|minute| write!(csv, ",{}", 1 + (function + 7 * minute) % most).unwrap());
    }
    csv.into_inner().unwrap();

    let began = Instant::now();
    let summary = run(&["--trace", file.path().to_str().unwrap(), "--duration", "10ms"]);
    let (ours, began) = (began.elapsed().as_secs_f64(), Instant::now());
    let row_sum =
        |row: String| row.split(',').skip(4).map(|cell| cell.parse::<u64>().unwrap()).sum::<u64>();
    let rows = BufReader::new(File::open(file.path()).unwrap()).lines().skip(1);
    let requests: u64 = rows.map(Result::unwrap).map(row_sum).sum();
    let bare = began.elapsed().as_secs_f64();
    println!(
        "a day of {FUNCTIONS} functions and {requests} requests: read and run for 10 ms in {ours:.2} s, {:.2}x the {bare:.2} s to add it up; {} MiB",
        ours / bare,
        summary["controller"]["max_rss_bytes"].as_u64().unwrap() >> 20
    );
}

fn main() {
    process::stressctl();
    if is_wanted("pacing") {
        pacing();
    }
    if is_wanted("trace") {
        trace();
    }
}
