//! The burn-in tests as workloads. An Infer is one action of bounded length, with a checked result.

mod all_reduce;
mod arithmetic;
mod format;
mod functions;
mod memory;
mod modules;
mod on_chip;
mod patterns;
mod pcie;
mod peers;
mod problems;
mod products;
mod sms;
mod stopwatch;
mod vote;

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    thread,
    time::Duration,
};

use gpu_health::{
    Facts, Test, WRONG_ON_EVERY_SM, WRONG_RESULT,
    facts::{CommonAnswer, TestState},
};
use parking_lot::Mutex;
use worker_core::PAGE_BYTES;

pub use self::all_reduce::{Halt, Place, Rank, Seen};
use self::{
    arithmetic::Arithmetic, format::Format, functions::Functions, memory::Memory, modules::Modules,
    on_chip::OnChip, pcie::Pcie, peers::Peers, problems::Problems, products::Products,
};
use crate::{
    card::Card,
    driver::{self, Address},
    gpu::Gpu,
    lane::Submitted,
    messages::{Fault, Inferred, Interval, Peer, Profile, Run},
    resnet,
    workload::{Weights, Workload},
};

/// Keeps a controller from spinning on a test that is skipped.
const SKIPPED_PAUSE: Duration = Duration::from_millis(50);
/// One copy over a link: long enough that starting it takes about a hundredth of its time.
const TRANSFER_BYTES: u64 = 128 << 20;
/// Device memory that the tests take turns at. Copies over a link land there.
const SCRATCH_BYTES: u64 = TRANSFER_BYTES;
/// The copies each way, or from each peer, in one action.
const TRANSFERS: u64 = 4;

/// What sets one test apart from the others.
trait Check: Send {
    /// The operations or bytes that the time from [`run`](Self::run) is for.
    fn work(&self) -> u64;

    /// What it made of the problems that every card works, if the CPU cannot know those bits.
    fn common_answer(&self) -> Option<CommonAnswer> {
        None
    }

    /// How many SMs have taken part, if it is a test of each.
    fn sms_tested(&self) -> Option<usize> {
        None
    }

    /// Runs one action to its end, and gives its device time in nanoseconds.
    fn run(&mut self, card: &Card, action: &Action<'_>) -> Result<u64, Stop>;
}

struct Action<'a> {
    /// How many came before.
    number: u64,
    /// Of its problems, and of the next action's.
    seeds: [u32; 2],
    /// A bit is to be flipped, to show that the check can fail.
    plants_wrong_bit: bool,
    peers: &'a [Peer],
}

/// Why a test gave no time. The words do not repeat the test's name.
#[derive(Debug)]
enum Stop {
    Skipped(String),
    Wrong(String),
    /// The card's own memory was wrong, whichever test saw that.
    WrongMemory(String),
    Doubtful(String),
    Broken(Fault),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Broken(fault)
    }
}

/// Makes the CUDA calls that set a test up. Lack of memory says nothing against the card.
fn set_up<T>(card: &Card, calls: impl FnOnce() -> driver::Result<T>) -> Result<T, Stop> {
    card.attempt(|| match calls() {
        Err(error) if error.is_out_of_memory() => Ok(Err(Stop::Skipped(error.to_string()))),
        result => result.map(Ok),
    })?
}

/// The tests that have been asked for, and what they share.
pub struct Tests {
    gpu: &'static Gpu,
    opened: HashMap<Test, &'static Burn>,
    weights: Option<&'static Weights>,
    modules: Modules,
    scratch: Option<Address>,
    common_answers: Vec<CommonAnswer>,
    sms_tested: Arc<Mutex<HashMap<Test, usize>>>,
}

impl Tests {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self {
            gpu,
            opened: HashMap::new(),
            weights: None,
            modules: Modules::default(),
            scratch: None,
            common_answers: Vec::new(),
            sms_tested: Arc::default(),
        }
    }

    pub fn open(&mut self, test: Test) -> Result<&'static dyn Workload, Fault> {
        if let Some(&burn) = self.opened.get(&test) {
            return Ok(burn);
        }
        let gpu = self.gpu;
        let floats = || resnet::uniform("burn", -1.0..1.0, PAGE_BYTES as usize / 4);
        let weights = self.weights.map_or_else(|| Weights::pin(&gpu.card, &floats()), Ok)?;
        self.weights = Some(weights);

        let check = match self.prepare(test) {
            // The supervisor runs these, and needs only their weights to be loaded.
            _ if test.is_collective() => None,
            Ok(check) => {
                state(&gpu.card, test, TestState::Work(check.work()));
                if let Some(answer) = check.common_answer() {
                    self.common_answers.push(answer);
                    let common_answers = Some(self.common_answers.iter().copied().collect());
                    gpu.card.state(Facts { common_answers, ..Default::default() });
                }
                Some(check)
            }
            Err(stop) => conclude(&gpu.card, test, stop).map(|()| None)?,
        };
        let state = Mutex::new(State { check, actions: 0 });
        let (first_seed, sms_tested) =
            (RandomState::new().hash_one(test) as u32, self.sms_tested.clone());
        let burn = Box::leak(Box::new(Burn { gpu, test, weights, first_seed, sms_tested, state }));
        self.opened.insert(test, burn);
        Ok(burn)
    }

    fn prepare(&mut self, test: Test) -> Result<Box<dyn Check>, Stop> {
        let gpu = self.gpu;
        let card = &gpu.card;
        let mut scratch = || {
            let allocate = || set_up(card, || card.context.allocate(SCRATCH_BYTES));
            self.scratch.map_or_else(allocate, Ok).inspect(|&scratch| self.scratch = Some(scratch))
        };
        let mut arithmetic = |problems: &'static dyn Problems| {
            let module = self.modules.choose(card, test)?;
            Arithmetic::new(card, (test, problems), module, scratch()?).map(Box::new)
        };
        Ok(match test {
            Test::Bf16 => arithmetic(&Products::Tensor(Format::BF16))?,
            Test::Fp16 => arithmetic(&Products::Tensor(Format::FP16))?,
            Test::Fp8 => arithmetic(&Products::Tensor(Format::FP8))?,
            Test::Tf32 => arithmetic(&Products::Tensor(Format::TF32))?,
            Test::Fp32 => arithmetic(&Products::Scalar(Format::FP32))?,
            Test::Fp64 => arithmetic(&Products::Scalar(Format::FP64))?,
            Test::Fp64Tensor => arithmetic(&Products::Tensor(Format::FP64))?,
            Test::Int8 => arithmetic(&Products::Int8)?,
            Test::Functions => arithmetic(&Functions)?,
            Test::OnChip => {
                Box::new(OnChip::new(card, self.modules.choose(card, test)?, scratch()?)?)
            }
            Test::Memory => Box::new(Memory::new(card)?),
            Test::Pcie => Box::new(Pcie::new(card, scratch()?, true)?),
            Test::Nvlink => Box::new(Peers::new(gpu, scratch)?),
            Test::HostCopies if !gpu.neighbours.is_empty() => {
                Box::new(Pcie::new(card, scratch()?, false)?)
            }
            Test::HostCopies | Test::Allreduce | Test::Network => {
                return Err(Stop::Skipped("there is no other GPU".into()));
            }
        })
    }
}

fn state(card: &Card, test: Test, state: TestState) {
    card.state(Facts { tests: [(test, state)].into(), ..Default::default() });
}

/// Words a stop for the controller. A skip is a fact, and no failure.
fn conclude(card: &Card, test: Test, stop: Stop) -> Result<(), Fault> {
    let (status, test, what) = match stop {
        Stop::Skipped(why) => {
            state(card, test, TestState::Skipped(why));
            return Ok(());
        }
        Stop::Broken(fault) => return Err(fault),
        Stop::Wrong(what) => (WRONG_RESULT, test, what),
        Stop::WrongMemory(what) => (WRONG_RESULT, Test::Memory, what),
        Stop::Doubtful(what) => (WRONG_ON_EVERY_SM, test, what),
    };
    tracing::error!("GPU {}: {test}: {what}", card.id);
    Err(Fault::new(status, format!("{test}: {what}")))
}

struct Burn {
    gpu: &'static Gpu,
    test: Test,
    weights: &'static Weights,
    first_seed: u32,
    /// For each of the card's tests that has run on its SMs.
    sms_tested: Arc<Mutex<HashMap<Test, usize>>>,
    state: Mutex<State>,
}

struct State {
    /// None once it is skipped.
    check: Option<Box<dyn Check>>,
    actions: u64,
}

impl Burn {
    /// Gives the device time, which is 0 if the test is skipped.
    fn run(&self, peers: &[Peer]) -> Result<u64, Fault> {
        let (card, mut state) = (&self.gpu.card, self.state.lock());
        let number = state.actions;
        state.actions += 1;
        let plants_wrong_bit = self.gpu.settings.plant_wrong_bit && number == 1;
        let fresh = [number, number + 1].map(|it| self.first_seed.wrapping_add(it as u32));
        let seeds = self.gpu.settings.problem_seed.map_or(fresh, |seed| [seed; 2]);
        if let Some(check) = &mut state.check {
            match check.run(card, &Action { number, seeds, plants_wrong_bit, peers }) {
                Ok(device_ns) => {
                    check.sms_tested().into_iter().for_each(|count| self.note_sms(count));
                    return Ok(device_ns.max(1));
                }
                Err(stop) => conclude(card, self.test, stop)?,
            }
        }
        state.check = None;
        thread::sleep(SKIPPED_PAUSE);
        Ok(0)
    }

    fn note_sms(&self, count: usize) {
        let mut counts = self.sms_tested.lock();
        if counts.insert(self.test, count) != Some(count) {
            let sms_tested = counts.values().min().map(|&fewest| fewest as u64);
            self.gpu.card.state(Facts { sms_tested, ..Default::default() });
        }
    }
}

impl Workload for Burn {
    fn weights(&self) -> &'static Weights {
        self.weights
    }

    fn profile(&'static self, _max_batch: u32) -> Result<Profile, Fault> {
        Ok(Profile::of_test())
    }

    /// A test's next step depends on its last result, so it runs to its end here.
    fn submit(&'static self, run: Run, _slot: usize) -> Submitted<Inferred> {
        let clock = self.gpu.card.clock;
        let begin = clock.now_ns();
        let duration = self.run(&run.peers)?;
        let exec = Interval { begin, end: clock.now_ns(), duration };
        Ok(Box::new(move |timeline| {
            let exec = timeline.after_previous(exec);
            let [copy_input, copy_output] =
                [exec.begin, exec.end].map(|at| Interval::lasting(at, 0));
            Ok(Inferred { copy_input, exec, copy_output, output: Default::default() })
        }))
    }
}
