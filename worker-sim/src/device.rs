//! GPUs that take as long as a profile says, and the faults that lie in the card.

use bytes::Bytes;
use clockwork_proto::{ActionKind, Fact, Status, Timing};
use gpu_health::Test;
use rand::RngExt;
use twox_hash::XxHash3_64;
use worker_core::{Device, Done, Failure, Finished, Inputs, Job, Lane, ModelProfile};

use crate::{Simulator, burn, digests::Digester, fault::Kind, models, outputs, planted::Planted};

/// A V100's, as Clockwork's emulator reports it.
const CLOCK_MHZ: f64 = 1380.0;
/// What is left of the clock at the power limit.
const CAPPED_CLOCK_SHARE: f64 = 0.8;
const ON_OUTPUTS: [Kind; 6] = [
    Kind::WrongOutput,
    Kind::FlipBit,
    Kind::ZeroOutput,
    Kind::NanOutput,
    Kind::EmptyOutput,
    Kind::ShortOutput,
];

pub(crate) struct Model {
    /// Without the `slow-profile` fault.
    profile: ModelProfile,
    key: u64,
    test: Option<Test>,
}

impl Model {
    pub fn digester(&self) -> Digester {
        Digester { model_key: self.key, input_bytes: self.profile.input_bytes as usize }
    }

    pub fn takes(&self, batch_size: u32) -> bool {
        self.profile.padded(batch_size).is_some()
    }
}

#[derive(Clone, Default)]
pub(crate) struct SimulatedGpu {
    pub working_until_ns: u64,
    pub capped_until_ns: u64,
    pub memory_actions: u64,
    pub has_copied_to_peers: bool,
    pub degrees_over_idle: f64,
    pub read_at_ns: u64,
    loading_until_ns: u64,
    leaked_pages: u32,
    previous_output: Bytes,
}

pub(crate) struct SimulatedDevice {
    simulator: Simulator,
    pub worker: u32,
    /// Over TCP, what tells it from other simulators.
    pub id: Option<String>,
    pub cards: Vec<SimulatedGpu>,
    /// Those that are registered.
    pub tests: Vec<Test>,
    /// The GPU that last began a test of its links, and when that ends.
    pub links_in_use: (u32, u64),
    /// The cards that have been prepared for an all-reduce.
    pub prepared: Vec<u32>,
    pub planted: Planted,
    /// What other threads made of the blocks of the Infer that is being received.
    pub known_digests: Vec<Option<u64>>,
}

impl SimulatedDevice {
    pub fn new(simulator: Simulator, worker: u32, planted: Planted) -> Self {
        let cards = vec![SimulatedGpu::default(); simulator.gpus as usize];
        Self {
            cards,
            id: None,
            simulator,
            worker,
            planted,
            tests: Vec::new(),
            links_in_use: (0, 0),
            prepared: Vec::new(),
            known_digests: Vec::new(),
        }
    }

    fn register(&mut self, path: &str, now_ns: u64) -> Result<Done<Box<Model>>, Failure> {
        let key = XxHash3_64::oneshot(path.as_bytes());
        if let Some(test) = Test::of_model(path) {
            self.tests.retain(|&known| known != test);
            self.tests.push(test);
            let model = Model { profile: burn::profile(test), key, test: Some(test) };
            return Ok(Done::Registered(model.into(), burn::profile(test)));
        }
        let profile = models::find(path, self.simulator.model_dir.as_ref())?;
        let mut promised = profile.clone();
        // The protocol has one profile for all of a worker's GPUs, so it is the slowest one's.
        let slowdown = |gpu| {
            self.planted
                .active(Kind::SlowProfile, gpu, now_ns)
                .map(|fault| 1.0 + fault.by)
                .product()
        };
        let factor = (0..self.simulator.gpus).map(slowdown).fold(1.0, f64::max);
        if factor > 1.0 {
            let exec_ns = promised.exec_ns.iter_mut().map(|(_, time_ns)| time_ns);
            for time_ns in exec_ns.chain([&mut promised.load_ns]) {
                *time_ns = scaled(*time_ns, factor);
            }
        }
        Ok(Done::Registered(Model { profile, key, test: None }.into(), promised))
    }

    /// The share of its usual clock at which a GPU runs.
    pub fn clock_share(&self, gpu: u32, now_ns: u64) -> f64 {
        let kinds = [Kind::Throttle, Kind::SilentThrottle].into_iter();
        kinds
            .flat_map(|kind| self.planted.active(kind, gpu, now_ns))
            .map(|fault| 1.0 - fault.by)
            .product()
    }

    /// What a power cap leaves of that.
    fn capped_share(&self, gpu: u32, now_ns: u64) -> f64 {
        if now_ns < self.cards[gpu as usize].capped_until_ns { CAPPED_CLOCK_SHARE } else { 1.0 }
    }

    pub fn clock_mhz(&self, gpu: u32, now_ns: u64) -> u32 {
        ((CLOCK_MHZ * self.clock_share(gpu, now_ns) * self.capped_share(gpu, now_ns)) as u32).max(1)
    }

    pub fn timing(&mut self, gpu: u32, action: ActionKind, at_ns: u64, profiled_ns: u64) -> Timing {
        if self.planted.is_empty() {
            return Timing::lasting(at_ns, profiled_ns);
        }
        let is_infer = action == ActionKind::Infer;
        let mut factor = if is_infer { 1.0 / self.clock_share(gpu, at_ns) } else { 1.0 };
        let kinds = [
            Kind::Slow,
            Kind::SlowProfile,
            Kind::Drift,
            Kind::Jitter,
            Kind::Interference,
            Kind::Busy,
        ];
        for strike in self.planted.strikes(&kinds, gpu, action, at_ns) {
            let strength = match strike.kind {
                Kind::Drift => (strike.age_ns as f64 / strike.time_ns.max(1) as f64).min(1.0),
                Kind::Jitter => self.planted.random.random_range(-1.0..=1.0),
                Kind::Interference => {
                    f64::from(is_infer && at_ns <= self.cards[gpu as usize].loading_until_ns)
                }
                _ => 1.0,
            };
            factor *= 1.0 + strike.by * strength;
        }
        Timing::lasting(at_ns, scaled(profiled_ns, factor))
    }

    fn leak(&mut self, gpu: u32, at_ns: u64) {
        let total = self.simulator.cache_pages;
        for strike in self.planted.strikes(&[Kind::Leak], gpu, ActionKind::LoadWeights, at_ns) {
            let leaked = &mut self.cards[gpu as usize].leaked_pages;
            *leaked = (*leaked + total.div_ceil(100))
                .min((f64::from(total) * strike.by) as u32)
                .max(*leaked);
        }
    }

    fn output(&mut self, gpu: u32, at_ns: u64, model: &Model, digests: Bytes) -> Bytes {
        if digests.is_empty() {
            return Bytes::new();
        }
        let right = outputs::of(digests, model.profile.output_bytes as usize);
        if self.planted.is_empty() || right.is_empty() {
            return right;
        }
        let previous =
            std::mem::replace(&mut self.cards[gpu as usize].previous_output, right.clone());
        // `wrong-output` gets its chance only when it would change something.
        let can_swap = previous.len() == right.len() && previous != right;
        let kinds = &ON_OUTPUTS[usize::from(!can_swap)..];
        // It is cut last, since the other faults need the whole of it.
        let (mut output, mut length) = (right.to_vec(), right.len());
        for strike in self.planted.strikes(kinds, gpu, ActionKind::Infer, at_ns) {
            match strike.kind {
                Kind::WrongOutput => output.copy_from_slice(&previous),
                Kind::ZeroOutput => output.fill(0),
                Kind::NanOutput => output.as_chunks_mut().0.fill(f32::NAN.to_le_bytes()),
                Kind::EmptyOutput => length = 0,
                Kind::ShortOutput => length = length.saturating_sub(4),
                _ => {
                    let bit = self.planted.random.random_range(0..8 * output.len());
                    output[bit / 8] ^= 1 << (bit % 8);
                }
            }
        }
        output.truncate(length);
        output.into()
    }
}

fn scaled(time_ns: u64, factor: f64) -> u64 {
    ((time_ns as f64 * factor).round() as u64).max(1)
}

impl Device for SimulatedDevice {
    /// Boxed, since every job's outcome has room for one.
    type Model = Box<Model>;

    fn cache_pages(&self) -> Vec<u32> {
        vec![self.simulator.cache_pages; self.cards.len()]
    }

    fn facts(&mut self, gpu: u32, now_ns: u64) -> Vec<Fact> {
        self.read_facts(gpu, now_ns).to_wire()
    }

    fn rank_among_equals(&mut self, lane: Lane, now_ns: u64) -> u64 {
        let shuffles = self.planted.is_active(Kind::ShuffleEquals, lane.gpu(), now_ns);
        if shuffles { self.planted.random.random() } else { 0 }
    }

    fn keep_inputs(&mut self, model: &Self::Model, inputs: Inputs<'_>) -> Result<Bytes, Failure> {
        if model.test.is_some_and(Test::is_collective) {
            return inputs.expand();
        }
        model.digester().of_batch(inputs, &self.known_digests)
    }

    fn start(
        &mut self,
        lane: Lane,
        at_ns: u64,
        job: Job<'_, Self::Model>,
    ) -> Option<Finished<Self::Model>> {
        let gpu = lane.gpu();
        let (end_ns, outcome) = match job {
            Job::Register { path, .. } => (at_ns, self.register(path, at_ns)),
            _ if self.planted.is_active(Kind::Lost, gpu, at_ns) => {
                (at_ns, Err(Failure::new(Status::RUNTIME_ERROR, "the card has fallen off the bus")))
            }
            Job::Evict { .. } => (at_ns, Ok(Done::Weights(Timing::lasting(at_ns, 0)))),
            Job::Load { model, .. } => {
                let timing =
                    self.timing(gpu, ActionKind::LoadWeights, at_ns, model.profile.load_ns);
                self.cards[gpu as usize].loading_until_ns = timing.end;
                self.leak(gpu, at_ns);
                (timing.end, Ok(Done::Weights(timing)))
            }
            Job::Infer { model, input, .. }
                if let Some(test) = model.test.filter(|it| it.is_collective()) =>
            {
                self.collective(test, gpu, at_ns, &input)
            }
            Job::Infer { model, batch_size, input, .. } => {
                let (end_ns, exec) = match model.test {
                    Some(test) => self.burn(test, gpu, at_ns),
                    None => {
                        let mut time_ns = model.profile.padded(batch_size).map_or(0, |(_, ns)| ns);
                        if at_ns < self.cards[gpu as usize].capped_until_ns {
                            time_ns = scaled(time_ns, 1.0 / CAPPED_CLOCK_SHARE);
                        }
                        let exec = self.timing(gpu, ActionKind::Infer, at_ns, time_ns);
                        (exec.end, Ok(exec))
                    }
                };
                let clock_mhz = if self.planted.is_active(Kind::NoClock, gpu, at_ns) {
                    0
                } else {
                    self.clock_mhz(gpu, at_ns)
                };
                let done = exec.map(|exec| Done::Inferred {
                    copy_input: Timing::lasting(exec.begin, 0),
                    exec,
                    copy_output: Timing::lasting(exec.end, 0),
                    clock_mhz: (clock_mhz, clock_mhz),
                    output: self.output(gpu, at_ns, model, input),
                });
                (end_ns, done)
            }
        };
        if lane != Lane::Registry {
            let until_ns = &mut self.cards[gpu as usize].working_until_ns;
            *until_ns = end_ns.max(*until_ns);
        }
        Some(Finished { at_ns: end_ns, outcome })
    }

    fn lost_pages(&mut self, gpu: u32, now_ns: u64) -> u32 {
        let leaked = &mut self.cards[gpu as usize].leaked_pages;
        if *leaked > 0 && !self.planted.is_active(Kind::Leak, gpu, now_ns) {
            *leaked = 0;
        }
        *leaked
    }
}
