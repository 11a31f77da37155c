//! A simulated inference server, which answers in the engine's own terms.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use clockwork_proto::{ActionKind, Status};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{LATENCY, VirtualLink};
use crate::{
    engine::Engine,
    types::{
        Answer, Capabilities, Ending, Extras, Gauge, Inventory, Job, LinkCommand, LinkFailure,
        ListedGpu, Observation, Order, Readings, Task, Time,
    },
};

/// A server that runs one Infer at a time, beside its loads. For our own tests: not a stable API.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SimulatedServer {
    /// Without it, every model is loaded.
    pub can_load: bool,
    pub load_time: Duration,
    pub infer_time: Duration,
    /// Each time is longer by up to this share.
    pub jitter: f64,
    /// Infers take this many times as long from this time on.
    pub slowdown: (f64, Duration),
    /// Each load of a model makes its Infers longer by this much.
    pub slower_each_load: Duration,
    /// What would end in this period ends after it.
    pub frozen: Range<Duration>,
    pub blocks_while_loading: bool,
    /// Loads that would end from then on fail.
    pub loads_fail_from: Duration,
    /// The bytes that each load leaks, if its memory is watched.
    pub leak: Option<u64>,
}

impl Default for SimulatedServer {
    fn default() -> Self {
        Self {
            can_load: true,
            load_time: Duration::from_millis(100),
            infer_time: Duration::from_micros(1500),
            jitter: 0.2,
            slowdown: (1.0, Duration::ZERO),
            slower_each_load: Duration::ZERO,
            frozen: Duration::ZERO..Duration::ZERO,
            blocks_while_loading: false,
            loads_fail_from: Duration::MAX,
            leak: None,
        }
    }
}

pub(crate) struct ServerLink {
    server: SimulatedServer,
    random: Xoshiro256PlusPlus,
    /// By model: whether it is loaded, and how often it has been.
    models: BTreeMap<i32, (bool, u32)>,
    free_at: Time,
    /// By when they arrive, and their ids.
    answers: BTreeMap<(Time, i32), Answer>,
}

impl ServerLink {
    pub fn new(server: SimulatedServer, seed: u64) -> Self {
        let (models, free_at, answers) = Default::default();
        Self { server, random: Xoshiro256PlusPlus::seed_from_u64(seed), models, free_at, answers }
    }

    fn memory(&self, leak: u64) -> Readings {
        let held = |&(is_loaded, loads): &(bool, u32)| {
            u64::from(is_loaded) * (1 << 30) + u64::from(loads) * leak
        };
        vec![(Gauge::Process, self.models.values().map(held).sum())]
    }

    fn run(&mut self, job: &Job, now: Time, extras: &mut Extras) -> (Time, Ending) {
        let before = self.server.leak.map(|leak| (self.memory(leak), leak));
        let (server, jitter) =
            (&self.server, 1.0 + self.server.jitter * self.random.random::<f64>());
        let (is_loaded, loads) = self.models.entry(job.model).or_insert((!server.can_load, 0));
        let end = match job.kind {
            ActionKind::Infer if !*is_loaded => {
                return (now, Ending::Failed(Status(404), "not loaded".into()));
            }
            ActionKind::Infer => {
                let (factor, from) = server.slowdown;
                let factor = if now >= Time::ZERO + from { factor } else { 1.0 };
                let time = server.infer_time + *loads * server.slower_each_load;
                self.free_at = self.free_at.max(now) + time.mul_f64(factor * jitter);
                self.free_at
            }
            ActionKind::LoadWeights => {
                let end = now + server.load_time.mul_f64(jitter);
                if end >= Time::ZERO + server.loads_fail_from {
                    return (end, Ending::Failed(Status(500), "out of memory".into()));
                }
                (*is_loaded, *loads) = (true, *loads + 1);
                if server.blocks_while_loading {
                    self.free_at = self.free_at.max(end);
                }
                end
            }
            _ => {
                *is_loaded = false;
                extras.memory = before.map(|(before, leak)| Ok([before, self.memory(leak)]));
                now
            }
        };
        (end, Ending::Done(Observation::default()))
    }
}

impl VirtualLink for ServerLink {
    fn command(&mut self, index: u32, command: LinkCommand, engine: &mut Engine) {
        self.answers.clear();
        if command == LinkCommand::Connect {
            engine.link_up(
                index,
                Capabilities { can_load: self.server.can_load, ..Capabilities::SERVER },
            );
        }
    }

    fn send(&mut self, _: u32, order: Order, engine: &mut Engine) -> Result<(), LinkFailure> {
        let (mut extras, now) = (Box::<Extras>::default(), engine.now + LATENCY);
        let (end, ending) = if let Task::Run(job) = &order.task {
            self.run(job, now, &mut extras)
        } else {
            let is_loaded =
                |id: &i32| self.models.get(id).map_or(!self.server.can_load, |model| model.0);
            let paths = engine.settings.models.iter().map(|model| model.path.clone());
            let gpu = ListedGpu {
                resident: (0..paths.len() as i32).filter(is_loaded).collect(),
                ..Default::default()
            };
            (
                now,
                Ending::Described(Box::new(Inventory::of_server(
                    gpu,
                    paths,
                    engine.settings.batch,
                ))),
            )
        };
        let frozen = &self.server.frozen;
        let end = if frozen.contains(&(end - Time::ZERO)) { Time::ZERO + frozen.end } else { end };
        let answer = Answer { extras: Some(extras), ..Answer::to(&order, ending) };
        self.answers.insert((end + LATENCY, order.id), answer);
        Ok(())
    }

    fn receive(&mut self, _: u32, engine: &mut Engine) -> Result<Option<Answer>, LinkFailure> {
        Ok(self
            .answers
            .first_entry()
            .filter(|first| first.key().0 <= engine.now)
            .map(|first| first.remove()))
    }

    fn due(&self) -> Time {
        self.answers.first_key_value().map_or(Time::MAX, |(&(arrives, _), _)| arrives)
    }
}
