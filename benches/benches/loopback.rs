//! `stressctl` over loopback beside a bare-socket controller, each on the first core while the
//! workers have the second. The parts are `rate`, `inputs`, `idle` and `scale`.

use std::{
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use benches::{
    bare::Connections,
    is_wanted, median,
    process::{self, Running, pin},
    reflector::Reflector,
};

const RESNET: (u64, u64) = (602_112, 4_000);
const WARMUP: Duration = Duration::from_millis(1500);
const MEASURED: Duration = Duration::from_secs(2);

/// How fast `counter` rises over the measured time, after the warm-up, while `work` passes the time.
fn per_second(counter: impl Fn() -> f64, work: impl FnOnce(&mut dyn FnMut() -> bool)) -> f64 {
    let (began, mut first) = (Instant::now(), None);
    work(&mut || {
        let elapsed = began.elapsed();
        if elapsed > WARMUP && first.is_none() {
            first = Some((counter(), Instant::now()));
        }
        elapsed > WARMUP + MEASURED
    });
    let (before, since) = first.unwrap();
    (counter() - before) / since.elapsed().as_secs_f64()
}

fn wait(is_done: &mut dyn FnMut() -> bool) {
    while !is_done() {
        sleep(Duration::from_millis(100));
    }
}

fn rate(workers: usize, gpus: u32, input_bytes: usize) {
    let pair = || {
        let reflector = Reflector::start(workers, gpus, RESNET);
        let actions = || reflector.actions() as f64;
        let controller = Running::controller(
            &reflector.addresses,
            if input_bytes > 0 { &["--send-inputs"] } else { &[] },
        );
        let ours = per_second(actions, wait);
        drop(controller);
        let mut bare = Connections::open(&reflector.addresses);
        (ours, per_second(actions, |is_done| bare.stress(gpus, input_bytes, is_done)))
    };
    let (ours, bare) = median(3, pair, |(ours, bare)| ours / bare);
    let inputs = if input_bytes > 0 { ", with inputs" } else { "" };
    println!(
        "{workers:4} x {gpus:4} GPUs{inputs}: {ours:9.0} actions/s, {:3.0}% of the bare {bare:.0}",
        100.0 * ours / bare
    );
}

fn idle() {
    let pair = || {
        pin(1);
        let (_simulator, workers) = Running::simulator(1, 2);
        pin(0);
        let controller = Running::controller(&workers, &[]);
        let ours = per_second(|| controller.cpu_seconds(), wait);
        drop(controller);
        let mut bare = Connections::open(&workers);
        bare.prepare("resnet50_v2", 2);
        (
            ours,
            per_second(
                || process::cpu_seconds(Path::new("/proc/thread-self")),
                |is_done| bare.stress(2, 0, is_done),
            ),
        )
    };
    let (ours, bare) = median(5, pair, |(ours, bare)| ours / bare);
    println!(
        "the default run: {:.2}% of a core, {:.2}x the bare loop's {:.2}%",
        100.0 * ours,
        ours / bare,
        100.0 * bare
    );
}

fn scale() {
    let reflector = Reflector::start(1000, 8, RESNET);
    let (began, controller) = (Instant::now(), Running::controller(&reflector.addresses, &[]));
    // Nothing but each worker's state and registration is sent until all of them are ready.
    for actions in [2 * 1000 + 4 * 8000, 10_000_000, 100_000_000] {
        while reflector.actions() < actions {
            assert!(began.elapsed() < Duration::from_secs(600), "it stalled");
            sleep(Duration::from_millis(5));
        }
        println!(
            "1000 x 8 GPUs: {actions:9} actions after {:.2?}, at {:.0} MiB",
            began.elapsed(),
            controller.resident_mib()
        );
    }
}

fn main() {
    process::stressctl();
    pin(0);
    if is_wanted("rate") {
        [(1, 2), (1, 64), (1, 1024), (1000, 8)]
            .into_iter()
            .for_each(|(workers, gpus)| rate(workers, gpus, 0));
    }
    if is_wanted("inputs") {
        rate(1, 2, RESNET.0 as usize);
    }
    if is_wanted("idle") {
        idle();
    }
    if is_wanted("scale") {
        scale();
    }
}
