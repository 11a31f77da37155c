//! `sweep broadcast` and `sweep fanout` against simulated workers, beside bare sockets at both ends
//! that move the same bytes. The controller has the first core, and the workers the second.

use std::process::Stdio;

use benches::{
    bare::{self, Connections},
    median,
    process::{self, Running, pin},
    reflector::Reflector,
};

/// The last row of the sweep's CSV file, as numbers.
fn sweep(name: &str, workers: usize) -> Vec<f64> {
    pin(1);
    let (_simulator, addresses) = Running::simulator(workers, 1);
    pin(0);
    let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    let (folder, mut command) = (tempfile::tempdir().unwrap(), process::stressctl());
    command
        .args([
            "sweep",
            name,
            "--counts",
            &workers.to_string(),
            "--workers",
            &addresses.join(","),
            "--out",
        ])
        .arg(folder.path());
    assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
    let csv = std::fs::read_to_string(folder.path().join(format!("{name}.csv"))).unwrap();
    csv.lines().last().unwrap().split(',').map(|cell| cell.parse().unwrap_or(f64::NAN)).collect()
}

/// The median of `steps` steps, in milliseconds.
fn bare_ms(workers: usize, bytes: usize, steps: usize) -> f64 {
    let reflector = Reflector::start(workers, 1, (bytes as u64, bytes as u64));
    let (mut bare, infer) = (Connections::open(&reflector.addresses), bare::infer(0, bytes));
    bare.prepare("any", 1);
    median(steps, || bare.step(&infer).as_secs_f64() * 1e3, |&ms| ms)
}

fn compare(what: String, pair: impl FnMut() -> (f64, f64)) {
    let (ours, bare) = median(7, pair, |(ours, bare)| ours / bare);
    println!("{what}: {ours:.3} ms, {:.2}x the bare {bare:.3} ms", ours / bare);
}

fn main() {
    process::stressctl();
    for workers in [2, 4] {
        compare(format!("broadcast to {workers}, p50 total"), || {
            (sweep("broadcast", workers)[4], bare_ms(workers, 64 << 10, 310))
        });
    }
    compare("fanout to 1000, dispatch and collection".into(), || {
        (sweep("fanout", 1000)[3..].iter().sum(), bare_ms(1000, 0, 1))
    });
}
