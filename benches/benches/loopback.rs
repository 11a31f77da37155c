//! `stressctl` over loopback beside a bare-socket controller, each on the first core while the
//! workers have the second. The parts are `rate`, `inputs`, `idle`, `scale` and `threads`, which
//! takes more cores. With `BASELINE=path/to/stressctl`, the first two take turns with that build too.

use std::{
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use benches::{
    bare::Connections,
    is_wanted, median,
    process::{self, Running, pin, pin_to},
    reflector::Reflector,
};

const RESNET: (u64, u64) = (602_112, 4_000);
const ROUNDS: usize = 5;
const WARMUP: Duration = Duration::from_millis(1500);
const MEASURED: Duration = Duration::from_secs(2);

/// How fast each of `counters` rises over the measured time, after the warm-up, while `work`
/// passes the time.
fn per_second<const N: usize>(
    counters: impl Fn() -> [f64; N],
    work: impl FnOnce(&mut dyn FnMut() -> bool),
) -> [f64; N] {
    let (began, mut first) = (Instant::now(), None);
    work(&mut || {
        let elapsed = began.elapsed();
        if elapsed > WARMUP && first.is_none() {
            first = Some((counters(), Instant::now()));
        }
        elapsed > WARMUP + MEASURED
    });
    let ((before, since), after) = (first.unwrap(), counters());
    let seconds = since.elapsed().as_secs_f64();
    std::array::from_fn(|index| (after[index] - before[index]) / seconds)
}

fn wait(is_done: &mut dyn FnMut() -> bool) {
    while !is_done() {
        sleep(Duration::from_millis(100));
    }
}

fn rate(workers: usize, gpus: u32, input_bytes: usize) {
    let (flags, inputs): (&[_], _) =
        if input_bytes > 0 { (&["--send-inputs"], ", with inputs") } else { (&[], "") };
    let of_build = |command: Command| {
        let reflector = Reflector::start(workers, gpus, RESNET);
        let mut controller = Running::controller_from(command, &reflector.addresses, flags);
        let [rate] = per_second(|| [reflector.actions() as f64], wait);
        controller.assert_running();
        (rate, controller.resident_mib())
    };
    let of_bare = || {
        let reflector = Reflector::start(workers, gpus, RESNET);
        let mut bare = Connections::open(&reflector.addresses);
        per_second(
            || [reflector.actions() as f64],
            |is_done| _ = bare.stress(gpus, input_bytes, is_done),
        )[0]
    };
    // Ours is in the middle, next in time to both.
    let round = |_| (process::baseline().map(of_build), of_build(process::stressctl()), of_bare());
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();

    let mut pairs = rounds.iter().map(|&(_, (ours, _), bare)| (ours, bare));
    let (ours, bare) = median(ROUNDS, || pairs.next().unwrap(), |(ours, bare)| ours / bare);
    println!(
        "{workers:4} x {gpus:4} GPUs{inputs}: {ours:9.0} actions/s, {:3.0}% of the bare {bare:.0}",
        100.0 * ours / bare
    );
    let mut pairs: Vec<_> =
        rounds.iter().filter_map(|&(earlier, ours, _)| Some((ours, earlier?))).collect();
    let ratio = |((ours, _), (earlier, _)): &((f64, f64), (f64, f64))| ours / earlier;
    pairs.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    if let Some(middle @ ((ours, our_mib), (earlier, earlier_mib))) = pairs.get(ROUNDS / 2) {
        println!(
            "  {ours:.0} is {:.2}x BASELINE's {earlier:.0} (from {:.2}x to {:.2}x), \
             at {our_mib:.0} MiB against {earlier_mib:.0}",
            ratio(middle),
            ratio(&pairs[0]),
            ratio(&pairs[ROUNDS - 1])
        );
    }
}

/// Each end has as many cores as the controller has threads. On fewer than four cores, two threads
/// are still run, and share their cores with the workers.
fn threads() {
    let cores = process::cores();
    let counts: Vec<usize> =
        [1, 2, 4, 8, 16].into_iter().filter(|count| 2 * count <= cores.max(4)).collect();
    let run = |&count: &usize| {
        let reflector = Reflector::start_on(cores - count..cores, 1000, 8, RESNET);
        pin_to(0..count);
        let mut controller =
            Running::controller(&reflector.addresses, &["--threads", &count.to_string()]);
        pin(0);
        let [rate, cpu, workers_cpu] = per_second(
            || [reflector.actions() as f64, controller.cpu_seconds(), reflector.cpu_seconds()],
            wait,
        );
        controller.assert_running();
        [rate, cpu, workers_cpu, controller.resident_mib()]
    };
    let rounds: Vec<Vec<_>> = (0..ROUNDS).map(|_| counts.iter().map(run).collect()).collect();
    for (index, &count) in counts.iter().enumerate() {
        let mut runs = rounds.iter().map(|round| (round[index], round[index][0] / round[0][0]));
        let ([rate, cpu, workers_cpu, mib], gain) = if index == 0 {
            median(ROUNDS, || runs.next().unwrap(), |(run, _)| run[0])
        } else {
            median(ROUNDS, || runs.next().unwrap(), |&(_, gain)| gain)
        };
        let sharing = if 2 * count > cores { ", on the same cores" } else { "" };
        println!(
            "1000 x 8 GPUs, {count:2} threads: {rate:9.0} actions/s, {:3.0}% of linear, {:4.0} ns of \
             CPU an action, {mib:3.0} MiB; it uses {cpu:.2} cores and the workers {workers_cpu:.2}{sharing}",
            100.0 * gain / count as f64,
            1e9 * cpu / rate
        );
    }
}

fn idle() {
    let pair = || {
        pin(1);
        let (_simulator, workers) = Running::simulator(1, 2);
        pin(0);
        let controller = Running::controller(&workers, &[]);
        let [ours] = per_second(|| [controller.cpu_seconds()], wait);
        drop(controller);
        let mut bare = Connections::open(&workers);
        bare.prepare("resnet50_v2", 2);
        let [bare] = per_second(
            || [process::cpu_seconds(Path::new("/proc/thread-self"))],
            |is_done| _ = bare.stress(2, 0, is_done),
        );
        (ours, bare)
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
    if is_wanted("threads") {
        threads();
    }
}
