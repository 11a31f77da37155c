//! `sweep broadcast` and `sweep fanout` against simulated workers, beside bare sockets at both ends
//! that move the same bytes. Each of our ends is also timed against a bare one, to tell their costs
//! apart. The controller has the first core, and the workers the second. The parts are
//! `broadcast` and `fanout`.

use std::{net::SocketAddr, process::Stdio};

use benches::{
    bare::{self, Connections},
    is_wanted, median,
    process::{self, Running, pin},
    reflector::Reflector,
};

const ROUNDS: usize = 15;

struct Case {
    sweep: &'static str,
    workers: usize,
    model: &'static str,
    payload_bytes: usize,
    steps: usize,
    /// The time to compare, from the last row of the sweep's CSV file.
    figure: fn(&[f64]) -> f64,
}

type Controller = fn(&Case, &[SocketAddr]) -> f64;

impl Case {
    fn sweep_ms(&self, workers: &[SocketAddr]) -> f64 {
        let addresses: Vec<_> = workers.iter().map(ToString::to_string).collect();
        let (folder, mut command) = (tempfile::tempdir().unwrap(), process::stressctl());
        command.args(["sweep", self.sweep, "--counts", &self.workers.to_string()]);
        command.args(["--workers", &addresses.join(","), "--out"]).arg(folder.path());
        assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
        let csv = std::fs::read_to_string(folder.path().join(format!("{}.csv", self.sweep)));
        let csv = csv.unwrap();
        let cells = csv.lines().last().unwrap().split(',');
        (self.figure)(&cells.map(|cell| cell.parse().unwrap_or(f64::NAN)).collect::<Vec<_>>())
    }

    fn bare_ms(&self, workers: &[SocketAddr]) -> f64 {
        let (mut bare, mut infer) =
            (Connections::open(workers), bare::infer(0, self.payload_bytes));
        bare.prepare(self.model, 1);
        let step = || {
            // As in the sweep, a step's input is not the one before, whose output could be kept.
            if let Some(last) = infer.last_mut().filter(|_| self.payload_bytes > 0) {
                *last = last.wrapping_add(1);
            }
            bare.step(&infer).as_secs_f64() * 1e3
        };
        median(self.steps, step, |&ms| ms)
    }

    fn on_simulator(&self, controller: Controller) -> f64 {
        pin(1);
        let (_simulator, addresses) = Running::simulator(self.workers, 1);
        pin(0);
        controller(self, &addresses)
    }

    fn on_reflector(&self, controller: Controller) -> f64 {
        let bytes = self.payload_bytes as u64;
        controller(self, &Reflector::start(self.workers, 1, (bytes, bytes)).addresses)
    }

    fn compare(&self, what: &str) {
        let round = |_| {
            [
                self.on_simulator(Self::sweep_ms),
                self.on_reflector(Self::bare_ms),
                self.on_reflector(Self::sweep_ms),
                self.on_simulator(Self::bare_ms),
            ]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        println!("{} to {}, {what}", self.sweep, self.workers);
        for (ends, index) in [("both ends ours", 0), ("the controller", 2), ("the simulator", 3)] {
            let mut pairs: Vec<_> = rounds.iter().map(|round| (round[index], round[1])).collect();
            pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
            let [low, middle, high] =
                [1, 2, 3].map(|quartile| pairs[ROUNDS * quartile / 4]).map(|(a, b)| a / b);
            let (ours, bare) = pairs[ROUNDS / 2];
            println!(
                "  {ends}: {ours:.3} ms, {middle:.2}x the bare {bare:.3} ms \
                 (quartiles {low:.2}x and {high:.2}x)"
            );
        }
    }
}

fn main() {
    process::stressctl();
    for workers in [2, 4].into_iter().filter(|_| is_wanted("broadcast")) {
        let (sweep, model, payload_bytes) = ("broadcast", "payload_64k", 64 << 10);
        Case { sweep, workers, model, payload_bytes, steps: 310, figure: |row| row[4] }
            .compare("p50 total");
    }
    if is_wanted("fanout") {
        let figure = |row: &[f64]| row[3] + row[4];
        Case { sweep: "fanout", workers: 1000, model: "zero", payload_bytes: 0, steps: 1, figure }
            .compare("dispatch and collection");
    }
}
