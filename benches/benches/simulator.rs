//! `worker-sim` under a bare controller, beside bare workers that answer at once and read no input.
//! With `BASELINE=path/to/stressctl`, it takes turns with that build too. The parts are `fleet` and
//! `lz4`.

use std::{
    net::SocketAddr,
    ops::Range,
    process::Command,
    sync::Barrier,
    time::{Duration, Instant},
};

use benches::{
    bare::{self, Connections},
    is_wanted, median,
    process::{self, Running, pin, pin_to},
    reflector::Reflector,
};
use clockwork_proto::{Action, Infer};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

const ROUNDS: usize = 3;
const MEASURED: Duration = Duration::from_millis(1500);
const IMAGE_FLOATS: usize = 3 * 224 * 224;
/// In a second, 500 loads, as many evicts and 1,500 Infers: about what an H200 does of ResNet-50.
const H200: &str = "weights = 2000000; b1 = 666667;";
const H200_ACTIONS_PER_SECOND: usize = 2500;
const INSTANT: &str = "weights = 1; b1 = 1; b4 = 1;";

/// What was done in a second, and the workers' CPU seconds for each.
type Figures = (f64, f64);
/// Is given the workers' addresses, and a reading of their CPU time.
type Drive<'a> = &'a dyn Fn(&[SocketAddr], &dyn Fn() -> f64) -> Figures;

struct Case<'a> {
    workers: usize,
    gpus: u32,
    cores: Range<usize>,
    measurements: &'a str,
    drive: Drive<'a>,
}

impl Case<'_> {
    fn on_simulator(&self, command: Command) -> Figures {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.measurements"), self.measurements).unwrap();
        let flags = ["--model-dir", folder.path().to_str().unwrap()];
        pin_to(self.cores.clone());
        let (simulator, addresses) =
            Running::simulator_from(command, self.workers, self.gpus, &flags);
        pin(0);
        (self.drive)(&addresses, &|| simulator.cpu_seconds())
    }

    fn on_reflector(&self) -> Figures {
        let cores =
            self.cores.start.max(self.cores.end.saturating_sub(self.workers))..self.cores.end;
        let sizes = (4 * IMAGE_FLOATS as u64, 4000);
        let reflector = Reflector::start_on(cores, self.workers, self.gpus, sizes);
        (self.drive)(&reflector.addresses, &|| reflector.cpu_seconds())
    }

    fn compare(&self, unit: &str) {
        let round = |_| {
            let earlier = process::baseline().map(|command| self.on_simulator(command));
            (self.on_simulator(process::stressctl()), [earlier, Some(self.on_reflector())])
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        for (index, name) in ["BASELINE's", "the bare"].into_iter().enumerate() {
            let pairs = rounds.iter().map(|(ours, others)| Some((*ours, others[index]?)));
            let Some(mut pairs) = pairs.collect::<Option<Vec<_>>>() else { continue };
            let ((rate, cpu), (other_rate, other_cpu)) =
                median(ROUNDS, || pairs.pop().unwrap(), |(ours, other)| ours.0 / other.0);
            println!(
                "  {rate:.0} {unit}/s, {:.2}x {name} {other_rate:.0}; {:.2} µs of CPU each against {:.2}",
                rate / other_rate,
                1e6 * cpu,
                1e6 * other_cpu
            );
        }
    }
}

fn measure(cpu_seconds: &dyn Fn() -> f64, work: impl FnOnce() -> u64) -> Figures {
    let (began, before) = (Instant::now(), cpu_seconds());
    let count = work() as f64;
    (count / began.elapsed().as_secs_f64(), (cpu_seconds() - before) / count)
}

/// The stress mix, with half the cores for each end.
fn fleet(workers: usize) {
    let (gpus, half) = (8, process::cores() / 2);
    let drive = |addresses: &[SocketAddr], cpu_seconds: &dyn Fn() -> f64| {
        let shares = addresses.chunks(workers.div_ceil(half));
        let ready = &Barrier::new(shares.len());
        let connect = |share| {
            let mut bare = Connections::open(share);
            bare.prepare("model", gpus);
            bare
        };
        let mut controllers: Vec<_> = shares.map(connect).collect();
        measure(cpu_seconds, || {
            std::thread::scope(|scope| {
                let threads = controllers.iter_mut().enumerate().map(|(core, bare)| {
                    scope.spawn(move || {
                        pin(core);
                        ready.wait();
                        let began = Instant::now();
                        bare.stress(gpus, 0, || began.elapsed() > MEASURED)
                    })
                });
                threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum()
            })
        })
    };
    let full_pace = workers * gpus as usize * H200_ACTIONS_PER_SECOND;
    println!("{workers} x {gpus} H200s, whose full pace is {full_pace} actions/s, on {half} cores");
    Case { workers, gpus, cores: half..2 * half, measurements: H200, drive: &drive }
        .compare("actions");
}

/// Like a photograph that was made ready for a network: floats of 256 values, which LZ4 turns into
/// a great many short copies.
fn compressed_image(random: &mut Xoshiro256PlusPlus) -> Vec<u8> {
    let mut level = 128u8;
    let pixels = (0..IMAGE_FLOATS).flat_map(|_| {
        level = level.saturating_add_signed(random.random_range(-6..=6));
        ((f32::from(level) / 255.0 - 0.45) / 0.225).to_le_bytes()
    });
    lz4_flex::block::compress(&pixels.collect::<Vec<_>>())
}

/// One connection to one worker, which may use every core. Clockwork's scheduler draws its inputs
/// from a fixed set; a real client's are `all_new`.
fn lz4(all_new: bool) {
    const BATCH: usize = 4;
    const WINDOW: usize = 16;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let batch = |_| {
        let blocks = [(); BATCH].map(|()| compressed_image(&mut random));
        let input_sizes: Vec<_> = blocks.iter().map(|block| block.len() as u32).collect();
        let infer = Infer {
            model_id: 1000,
            batch_size: BATCH as u32,
            input_sizes: input_sizes.clone(),
            input: blocks.concat().into(),
            ..Default::default()
        };
        (bare::frame(&Action::Infer(infer)), input_sizes)
    };
    let batches: Vec<_> = (0..25).map(batch).collect();
    let drive = |addresses: &[SocketAddr], cpu_seconds: &dyn Fn() -> f64| {
        let (mut bare, mut batches) = (Connections::open(addresses), batches.clone());
        bare.prepare("model", 1);
        batches.iter().for_each(|(frame, _)| _ = bare.step(frame));
        measure(cpu_seconds, || {
            let (began, mut sent, mut answered) = (Instant::now(), 0, 0);
            while began.elapsed() < MEASURED {
                let index = sent % batches.len();
                let (frame, sizes) = &mut batches[index];
                let mut end = frame.len();
                for &size in sizes.iter().rev().filter(|_| all_new) {
                    // A block ends in bytes that stand for themselves.
                    frame[end - 4..end].copy_from_slice(&(sent as u32).to_le_bytes());
                    end -= size as usize;
                }
                bare.send_all(frame);
                sent += 1;
                if sent - answered == WINDOW {
                    answered += bare.collect();
                }
            }
            while answered < sent {
                answered += bare.collect();
            }
            (answered * BATCH) as u64
        })
    };
    let (cores, kib) = (process::cores(), batches[0].0.len() / BATCH / 1024);
    let inputs = if all_new { "never the same" } else { "from a set of 100" };
    println!("LZ4 images of {kib} KiB, {inputs}, on {cores} cores");
    Case { workers: 1, gpus: 1, cores: 0..cores, measurements: INSTANT, drive: &drive }
        .compare("inputs");
}

fn main() {
    process::stressctl();
    pin(0);
    if is_wanted("fleet") {
        [20, 1000].into_iter().for_each(fleet);
    }
    if is_wanted("lz4") {
        [false, true].into_iter().for_each(lz4);
    }
}
